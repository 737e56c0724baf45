// TorchOpForce on the Reference platform, and on the CPU platform that derives from it.

#include "ReferencePlatform.h"
#include "TorchOpKernels.h"
#include "openmm/KernelFactory.h"

using namespace OpenMM;

namespace TorchOpPlugin {
namespace {

class ReferenceTorchOpKernel : public CalcTorchOpForceKernel {
public:
    using CalcTorchOpForceKernel::CalcTorchOpForceKernel;

    void initialize(ContextImpl& context, const TorchOpForce& force) override {
        op = std::make_unique<Operator>(force, context.getSystem().getNumParticles(), Placement());
        values.resize(3 * op->inputs.particles().size());
    }

    double execute(ContextImpl& context, bool includeForces, bool includeEnergy) override {
        auto& data = *static_cast<ReferencePlatform::PlatformData*>(context.getPlatformData());
        const std::vector<int>& particles = op->inputs.particles();
        for (size_t i = 0; i < values.size(); i++)
            values[i] = (*data.positions)[particles[i / 3]][i % 3];
        double energy = op->evaluateOnHost(context, includeForces, includeEnergy, values,
                                           *data.energyParameterDerivatives);
        for (size_t i = 0; includeForces && i < values.size(); i++)
            (*data.forces)[particles[i / 3]][i % 3] += values[i];
        return energy;
    }

private:
    void readPositions(ContextImpl& root, const std::vector<double>&,
                       std::vector<double>& rows) override {
        auto& data = *static_cast<ReferencePlatform::PlatformData*>(root.getPlatformData());
        for (int particle : op->inputs.particles())
            for (int axis = 0; axis < 3; axis++)
                rows.push_back((*data.positions)[particle][axis]);
    }

    std::vector<double> values;
};

class Factory : public KernelFactory {
    KernelImpl* createKernelImpl(std::string, const Platform& platform,
                                 ContextImpl&) const override {
        return new ReferenceTorchOpKernel(platform);
    }
};

} // namespace

extern "C" [[gnu::visibility("default")]] void registerKernelFactories() {
    for (int i = 0; i < Platform::getNumPlatforms(); i++)
        if (auto* platform = dynamic_cast<ReferencePlatform*>(&Platform::getPlatform(i)))
            platform->registerKernelFactory(CalcTorchOpForceKernel::Name(), new Factory());
}

} // namespace TorchOpPlugin
