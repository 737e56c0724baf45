#pragma once

// CustomCVForce and ATMForce evaluate clones of their forces in inner Contexts. These functions
// find TorchOpForces at any depth.

#include "internal/TorchOpForceImpl.h"
#include "openmm/Platform.h"
#include "openmm/System.h"

namespace TorchOpPlugin {

OpenMM::ContextImpl& implOf(OpenMM::Context& context);

/** Every TorchOpForce in a System. */
std::vector<const TorchOpForce*> findForces(const OpenMM::System& system);
bool holdsTorchOpForce(const OpenMM::System& system);

/** Every instance of any TorchOpForce in a Context. */
std::vector<TorchOpForceImpl*> findInstances(OpenMM::Context& context);

/** The instances of one force: two inside an ATMForce, else one. Throws if there is none. */
std::vector<TorchOpForceImpl*> findInstances(OpenMM::ContextImpl& context,
                                             const TorchOpForce& force);
std::vector<TorchOpForceImpl*> findInstances(OpenMM::Context& context, const TorchOpForce& force);

/** Have a platform call setEnclosingContexts() on each nested kernel as Contexts are made. */
void linkNestedKernels(OpenMM::Platform& platform);

} // namespace TorchOpPlugin
