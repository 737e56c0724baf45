#pragma once

#include "TorchOpForce.h"
#include "internal/Host.h"
#include "internal/Tensor.h"
#include "openmm/Vec3.h"
#include "openmm/internal/ContextImpl.h"
#include <limits>

namespace TorchOpPlugin {

/** Something wrong with an operator's output. GPU kernels write this struct too. */
struct Fault {
    enum Kind : int { None, Overflow, Force, Energy, Derivative, Range };
    Kind kind = None;
    /** The row of the forces, or the index of the derivative. */
    int index = 0;
};

/** The operator of one force in one Context: calls it, and judges what comes back. */
class Operator {
public:
    struct Inputs {
        Tensor positions, box, parameters;
    };
    struct Outputs {
        Tensor energy, forces, derivatives;
    };

    Operator(const TorchOpForce& force, int numSystemParticles, const Placement& placement);

    const Convention& getConvention() const { return binding->convention; }
    Binding& getBinding() { return *binding; }
    void refresh() { binding->refresh(); }
    void checkSettingsUnchanged(const TorchOpForce& force) const;

    /** The nine components of the box, followed by the global parameters. */
    void readScalars(OpenMM::ContextImpl& context, std::vector<double>& scalars) const;

    /** Allocate inputs where the convention wants them. */
    Inputs allocateInputs() const;
    /** Call the operator by name. The outputs have the right shapes and the inputs' device. */
    Outputs call(const Inputs& inputs);

    /**
     * Do a whole evaluation through host memory, in OpenMM's units, and return the energy.
     * `values` holds the positions of `particles` on entry, and their forces, which are at most
     * `forceLimit`, on return. Parameter derivatives are added to `derivatives`.
     */
    double evaluateOnHost(OpenMM::ContextImpl& context, bool includeForces, bool includeEnergy,
                          std::vector<double>& values, std::map<std::string, double>& derivatives,
                          double forceLimit = std::numeric_limits<double>::infinity());

    /** Convert the operator's energy to kJ/mol, or throw if the fault cannot be tolerated. */
    double conclude(double energy, Fault fault, bool includeEnergy);
    std::string describe(Fault fault) const;

    const std::string name;
    /** The System index of each row of the positions. */
    const std::vector<int> particles;
    const std::vector<std::string> parameterNames, derivativeNames;

private:
    [[noreturn]] void fail(const std::string& cause) const;
    std::string prefix() const { return "TorchOpForce '" + name + "': "; }

    const bool isSubset, isPeriodic;
    const int cudaDevice;
    std::unique_ptr<Binding> binding;
    std::vector<double> scalars;
    /** The minimization whose starting point is already behind. */
    uint64_t activityUnderWay;
    bool hasWarnedOfRange = false;
};

} // namespace TorchOpPlugin
