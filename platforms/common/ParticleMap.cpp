#include "ParticleMap.h"

using namespace OpenMM;

namespace TorchOpPlugin {

ParticleMap::ParticleMap(ComputeContext& cc, const std::vector<int>& particles)
    : particles(particles), own{&cc, {}}, source{&cc, {}}, root{&cc, {}},
      hostSources(particles.size(), mm_int4(0, 0, 0, -1)) {
    sources.initialize<mm_int4>(cc, particles.size(), "torchOpSources");
    targets.initialize<int>(cc, particles.size(), "torchOpTargets");
}

void ParticleMap::setEnclosingContexts(ComputeContext& sourceContext, ComputeContext& rootContext) {
    source = {&sourceContext, {}};
    root = {&rootContext, {}};
}

bool ParticleMap::update(Slots& slots) const {
    const std::vector<int>& order = slots.context->getAtomIndex();
    bool valid = !slots.ofRow.empty();
    for (size_t row = 0; valid && row < particles.size(); row++)
        valid = order[slots.ofRow[row]] == particles[row];
    if (valid)
        return false;
    std::vector<int> slotOfParticle(slots.context->getNumAtoms());
    for (size_t slot = 0; slot < slotOfParticle.size(); slot++)
        slotOfParticle[order[slot]] = slot;
    slots.ofRow.clear();
    for (int particle : particles)
        slots.ofRow.push_back(slotOfParticle[particle]);
    return true;
}

void ParticleMap::update() {
    if (update(own))
        targets.upload(own.ofRow);
    update(source);
    update(root);
    const std::vector<mm_int4>& offsets = root.context->getPosCellOffsets();
    bool changed = false;
    for (size_t row = 0; row < particles.size(); row++) {
        mm_int4 now = offsets[root.ofRow[row]];
        now.w = source.ofRow[row];
        mm_int4& last = hostSources[row];
        changed |= now.x != last.x || now.y != last.y || now.z != last.z || now.w != last.w;
        last = now;
    }
    if (changed)
        sources.upload(hostSources);
}

std::array<ArrayInterface*, 3> ParticleMap::getSourceArrays() {
    ComputeContext& cc = *source.context;
    return {&cc.getPosq(), cc.getUseMixedPrecision() ? &cc.getPosqCorrection() : &cc.getPosq(),
            &sources};
}

} // namespace TorchOpPlugin
