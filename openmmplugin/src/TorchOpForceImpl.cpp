#include "internal/TorchOpForceImpl.h"
#include "openmm/internal/ContextImpl.h"

using namespace OpenMM;

namespace TorchOpPlugin {

TorchOpForceImpl::TorchOpForceImpl(const TorchOpForce& owner) : owner(owner) {
    forceGroup = owner.getForceGroup();
}

void TorchOpForceImpl::initialize(ContextImpl& context) {
    kernel = context.getPlatform().createKernel(CalcTorchOpForceKernel::Name(), context);
    getKernel().initialize(context, owner);
}

double TorchOpForceImpl::calcForcesAndEnergy(ContextImpl& context, bool includeForces,
                                             bool includeEnergy, int groups) {
    if ((groups & (1U << forceGroup)) == 0)
        return 0.0;
    return getKernel().execute(context, includeForces, includeEnergy);
}

std::map<std::string, double> TorchOpForceImpl::getDefaultParameters() {
    std::map<std::string, double> defaults;
    for (int i = 0; i < owner.getNumGlobalParameters(); i++)
        defaults[owner.getGlobalParameterName(i)] = owner.getGlobalParameterDefaultValue(i);
    return defaults;
}

} // namespace TorchOpPlugin
