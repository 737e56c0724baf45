#pragma once

#include "TorchOpForce.h"
#include "internal/Operator.h"
#include "openmm/KernelImpl.h"

namespace TorchOpPlugin {

/** What a platform does for a TorchOpForce: gather positions, call the operator, scatter forces. */
class CalcTorchOpForceKernel : public OpenMM::KernelImpl {
public:
    static std::string Name() { return "CalcTorchOpForce"; }
    explicit CalcTorchOpForceKernel(const OpenMM::Platform& platform)
        : KernelImpl(Name(), platform) {}

    virtual void initialize(OpenMM::ContextImpl& context, const TorchOpForce& force) = 0;

    /** Return the energy, unless the platform adds it later in the same evaluation. */
    virtual double execute(OpenMM::ContextImpl& context, bool includeForces,
                           bool includeEnergy) = 0;

    /**
     * Give an evaluation's numbers (see Inputs) as they are now in `root`, the outermost Context.
     * An inner Context has new positions only while it is evaluated.
     */
    std::vector<double> readInputs(OpenMM::ContextImpl& root) {
        std::vector<double> numbers, values;
        op->inputs.readValues(root, values);
        readPositions(root, {values.begin(), values.begin() + 9}, numbers);
        numbers.insert(numbers.end(), values.begin(), values.end());
        return numbers;
    }

    /** Start again from the model's current weights. */
    virtual void refresh() { getOperator().refresh(); }

    /**
     * Tell a nested force where its true positions are: those in `source`, unwrapped as in `root`.
     * Only platforms that wrap positions need to know.
     */
    virtual void setEnclosingContexts(OpenMM::ContextImpl& /*source*/,
                                      OpenMM::ContextImpl& /*root*/) {}

    Operator& getOperator() { return *op; }

protected:
    /** Fill the empty `rows` with the positions of the inputs' particles, as a State has them. */
    virtual void readPositions(OpenMM::ContextImpl& root, const std::vector<double>& box,
                               std::vector<double>& rows) = 0;

    std::unique_ptr<Operator> op;
};

} // namespace TorchOpPlugin
