#pragma once

#include "openmm/Integrator.h"
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace TorchOpPlugin {

class Model;

/** A check of a model's output that the GPU makes while the host runs ahead. */
class DeferredCheck {
public:
    virtual ~DeferredCheck() = default;
    /** Wait for the GPU, and return the step at which the output was first bad, if it was. */
    virtual std::optional<long long> findFaultyStep() = 0;
    /** Put the Context back to the start of that step, and return the error message. */
    virtual std::string rollBack() = 0;
    /** Forget the fault, and any that follows from it. */
    virtual void dismiss() = 0;
};

/**
 * Says, while it lives, what this thread is asking OpenMM to do. OpenMM does not tell a force why
 * it is being evaluated or serialized. The Python package sets this by itself. A C++ program may:
 *
 *     TorchOpActivity minimizing(TorchOpActivity::Minimizing);
 *     LocalEnergyMinimizer::minimize(context);
 */
class TorchOpActivity {
public:
    enum Kind {
        /** Output is checked at once, and serializing a force saves its model. */
        Plain,
        /**
         * Running an integrator whose whole state is positions, velocities and time. Checks do not
         * wait for the GPU, so settle() must follow, even if step() throws.
         */
        Stepping,
        /** Non-finite output at a trial point counts as infinite energy. Clones share models. */
        Minimizing,
        /** Making a Context. The clones of nested forces share their models. */
        Building,
        /** Making a deep copy. Clones get copies of their models. */
        Copying
    };

    /** Stepping applies only to the Context of `integrator`, not to others that a force may use. */
    explicit TorchOpActivity(Kind kind, const OpenMM::Integrator* integrator = nullptr);
    ~TorchOpActivity();
    TorchOpActivity(const TorchOpActivity&) = delete;
    TorchOpActivity& operator=(const TorchOpActivity&) = delete;

    /** Complete the deferred checks. On a fault, roll the Context back to it and throw. */
    void settle();

    /** The innermost activity of this thread, which is Plain if none was set. */
    static TorchOpActivity& current();

    const Kind kind;
    const OpenMM::Integrator* const integrator;
    /** No other activity has the same id. */
    const uint64_t id;
    std::vector<DeferredCheck*> deferredChecks;
    /** The models of forces that are between serialize and deserialize in a clone. */
    std::vector<std::shared_ptr<Model>> modelsInTransit;

private:
    TorchOpActivity* const outer;
};

} // namespace TorchOpPlugin
