#include "CommonTorchOpKernel.h"
#include "kernels/transfer.h"
#include "openmm/common/ContextSelector.h"

using namespace OpenMM;

namespace TorchOpPlugin {

class CommonTorchOpKernel::BeginHook : public ComputeContext::ForcePreComputation {
public:
    explicit BeginHook(CommonTorchOpKernel& kernel) : kernel(kernel) {}
    void computeForceAndEnergy(bool, bool, int groups) override {
        if (groups & kernel.groupMask)
            kernel.updateAndBegin();
    }

private:
    CommonTorchOpKernel& kernel;
};

class CommonTorchOpKernel::FinishHook : public ComputeContext::ForcePostComputation {
public:
    explicit FinishHook(CommonTorchOpKernel& kernel) : kernel(kernel) {}
    double computeForceAndEnergy(bool includeForces, bool includeEnergy, int groups) override {
        return groups & kernel.groupMask ? kernel.finish(includeForces, includeEnergy) : 0.0;
    }

private:
    CommonTorchOpKernel& kernel;
};

Placement CommonTorchOpKernel::getPlacement() const {
    Placement placement;
    placement.doublePrecision = cc->getUseDoublePrecision();
    return placement;
}

void CommonTorchOpKernel::initialize(ContextImpl& context, const TorchOpForce& force) {
    cc = &getComputeContext(context);
    groupMask = 1U << force.getForceGroup();
    op = std::make_unique<Operator>(force, context.getSystem().getNumParticles(), getPlacement());
    ContextSelector selector(*cc);
    particleMap = std::make_unique<ParticleMap>(*cc, op->inputs.particles());
    int wide = cc->getSupportsDoublePrecision() ? sizeof(double) : sizeof(float);
    values.initialize(*cc, op->inputs.countValues(), wide, "torchOpValues");
    rows.initialize(*cc, 3 * op->inputs.particles().size(), wide, "torchOpRows");
    for (int i = 0; i < force.getNumEnergyParameterDerivatives(); i++)
        cc->addEnergyParameterDerivative(force.getEnergyParameterDerivativeName(i));
}

void CommonTorchOpKernel::setEnclosingContexts(ContextImpl& source, ContextImpl& root) {
    particleMap->setEnclosingContexts(getComputeContext(source), getComputeContext(root));
}

double CommonTorchOpKernel::execute(ContextImpl&, bool includeForces, bool includeEnergy) {
    if (hasHooks)
        return 0.0;
    ContextSelector selector(*cc);

    // With several devices the hooks run on worker threads, where Python could wait for ever for
    // the GIL that the caller holds.
    if (cc->getNumContexts() > 1) {
        // The worker may have yet to clear the forces, or have switched to the stream for PME.
        cc->getWorkThread().flush();
        updateAndBegin();
        return finish(includeForces, includeEnergy);
    }

    updateAndBegin();
    // Added this late, the hooks follow OpenMM's own: PME is collected before an error is thrown.
    cc->addPreComputation(new BeginHook(*this));
    cc->addPostComputation(new FinishHook(*this));
    hasHooks = true;
    return 0.0;
}

void CommonTorchOpKernel::updateAndBegin() {
    particleMap->update();
    op->inputs.readValues(*cc->getContextImpl(), newValues);
    if (newValues != lastValues) {
        values.upload(newValues, true);
        lastValues = newValues;
    }
    begin();
}

void CommonTorchOpKernel::readPositions(ContextImpl& root, const std::vector<double>& box,
                                        std::vector<double>& positions) {
    ComputeContext& outermost = getComputeContext(root);
    ContextSelector selector(outermost);
    if (!readout)
        readout.emplace(outermost, op->inputs.particles());
    readout->read(box, positions);
}

void CommonTorchOpKernel::begin() {
    int numRows = op->inputs.particles().size();
    if (!gather) {
        ComputeProgram program = cc->compileProgram(KernelSources::transfer);
        gather = program->createKernel("gatherForHost");
        for (ArrayInterface* array : particleMap->getSourceArrays())
            gather->addArg(*array);
        gather->addArg(values);
        gather->addArg(numRows);
        gather->addArg(rows);
        scatter = program->createKernel("scatterFromHost");
        scatter->addArg(cc->getLongForceBuffer());
        scatter->addArg(cc->getPaddedNumAtoms());
        scatter->addArg(particleMap->targets);
        scatter->addArg(numRows);
        scatter->addArg(rows);
    }
    gather->execute(numRows);
    rows.download(hostRows, true);
}

double CommonTorchOpKernel::finish(bool includeForces, bool includeEnergy) {
    double energy = op->evaluateOnHost(*cc->getContextImpl(), includeForces, includeEnergy,
                                       hostRows, cc->getEnergyParamDerivWorkspace(), ForceLimit);
    if (includeForces) {
        rows.upload(hostRows, true);
        scatter->execute(hostRows.size());
    }
    return energy;
}

} // namespace TorchOpPlugin
