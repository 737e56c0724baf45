#pragma once

#include "TorchOpKernels.h"
#include "openmm/Kernel.h"
#include "openmm/internal/ForceImpl.h"

namespace TorchOpPlugin {

/** A TorchOpForce in one Context. */
class TorchOpForceImpl : public OpenMM::ForceImpl {
public:
    explicit TorchOpForceImpl(const TorchOpForce& owner);
    void initialize(OpenMM::ContextImpl& context) override;
    const TorchOpForce& getOwner() const override { return owner; }
    void updateContextState(OpenMM::ContextImpl&, bool&) override {}
    double calcForcesAndEnergy(OpenMM::ContextImpl& context, bool includeForces, bool includeEnergy,
                               int groups) override;
    std::map<std::string, double> getDefaultParameters() override;
    std::vector<std::string> getKernelNames() override { return {CalcTorchOpForceKernel::Name()}; }
    CalcTorchOpForceKernel& getKernel() { return kernel.getAs<CalcTorchOpForceKernel>(); }

private:
    const TorchOpForce& owner;
    OpenMM::Kernel kernel;
};

} // namespace TorchOpPlugin
