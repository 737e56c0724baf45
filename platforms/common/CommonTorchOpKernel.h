#pragma once

#include "ParticleMap.h"
#include "Readout.h"
#include "TorchOpKernels.h"

namespace TorchOpPlugin {

/**
 * TorchOpForce on a GPU platform. An evaluation begins before OpenMM queues its own forces and
 * finishes after, so that both run at once. This class passes the data through host memory.
 */
class CommonTorchOpKernel : public CalcTorchOpForceKernel {
public:
    using CalcTorchOpForceKernel::CalcTorchOpForceKernel;
    void initialize(OpenMM::ContextImpl& context, const TorchOpForce& force) override;
    double execute(OpenMM::ContextImpl& context, bool includeForces, bool includeEnergy) override;
    void setEnclosingContexts(OpenMM::ContextImpl& source, OpenMM::ContextImpl& root) override;

    /** OpenMM's fixed-point forces overflow at 2^31. Its minimizer moves to the CPU above 2^30. */
    static constexpr double ForceLimit = 2e9;

protected:
    /** The ComputeContext of a Context's first device. */
    virtual OpenMM::ComputeContext& getComputeContext(OpenMM::ContextImpl& context) const = 0;
    virtual Placement getPlacement() const;
    /** Gather the inputs, and start whatever can run without the host. */
    virtual void begin();
    /** Add the forces, and return the energy. */
    virtual double finish(bool includeForces, bool includeEnergy);

    OpenMM::ComputeContext* cc = nullptr;
    std::unique_ptr<ParticleMap> particleMap;
    /** What Inputs::readValues gives, on the device. */
    OpenMM::ComputeArray values;

private:
    class BeginHook;
    class FinishHook;
    void updateAndBegin();
    void readPositions(OpenMM::ContextImpl& root, const std::vector<double>& box,
                       std::vector<double>& positions) override;

    unsigned groupMask = 0;
    bool hasHooks = false;
    std::vector<double> newValues, lastValues, hostRows;
    /** Positions on their way to the host, and then forces on their way back. */
    OpenMM::ComputeArray rows;
    OpenMM::ComputeKernel gather, scatter;
    std::optional<Readout> readout;
};

} // namespace TorchOpPlugin
