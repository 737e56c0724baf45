#include "internal/Nesting.h"
#include "openmm/KernelFactory.h"
#include "openmm/OpenMMException.h"
#include "openmm/internal/ATMForceImpl.h"
#include "openmm/internal/CustomCVForceImpl.h"
#include "openmm/kernels.h"

using namespace OpenMM;

namespace TorchOpPlugin {
namespace {

// OpenMM has no accessor for these private members. An explicit instantiation may name them in
// standard C++, and the build fails if one is renamed.
template <class Tag, auto member>
struct Expose {
    friend constexpr auto pointerTo(Tag) { return member; }
};
#define TORCHOP_EXPOSE(Tag, member)                                                                \
    struct Tag {};                                                                                 \
    constexpr auto pointerTo(Tag);                                                                 \
    template struct Expose<Tag, &member>;
TORCHOP_EXPOSE(ATMInner0, ATMForceImpl::innerContext0)
TORCHOP_EXPOSE(ATMInner1, ATMForceImpl::innerContext1)
TORCHOP_EXPOSE(Factories, Platform::kernelFactories)

/** Null for a force whose turn to be initialized has not come. */
Context* innerContextOf(CustomCVForceImpl& force) {
    // OpenMM then returns a null reference, which the compiler would assume cannot be.
    Context* volatile inner = &force.getInnerContext();
    return inner;
}

std::vector<const Force*> childrenOf(const Force& force) {
    std::vector<const Force*> children;
    if (auto* cv = dynamic_cast<const CustomCVForce*>(&force))
        for (int i = 0; i < cv->getNumCollectiveVariables(); i++)
            children.push_back(&cv->getCollectiveVariable(i));
    if (auto* atm = dynamic_cast<const ATMForce*>(&force))
        for (int i = 0; i < atm->getNumForces(); i++)
            children.push_back(&atm->getForce(i));
    return children;
}

void collect(const Force& force, std::vector<const TorchOpForce*>& found) {
    if (auto* ours = dynamic_cast<const TorchOpForce*>(&force))
        found.push_back(ours);
    for (const Force* child : childrenOf(force))
        collect(*child, found);
}

/** A running force, with the force that the user made and the Context that holds its positions. */
struct Instance {
    TorchOpForceImpl* impl;
    const Force* original;
    ContextImpl* source;
    bool isNested;
};

void collect(ForceImpl& impl, const Force* original, ContextImpl& source, bool isNested,
             std::vector<Instance>& found) {
    if (auto* ours = dynamic_cast<TorchOpForceImpl*>(&impl))
        found.push_back({ours, original, &source, isNested});
    std::vector<Context*> inner;
    if (auto* cv = dynamic_cast<CustomCVForceImpl*>(&impl))
        inner = {innerContextOf(*cv)};
    auto* atm = dynamic_cast<ATMForceImpl*>(&impl);
    if (atm != nullptr)
        inner = {atm->*pointerTo(ATMInner0{}), atm->*pointerTo(ATMInner1{})};
    // A force that was removed from its System is gone, so it is read only when it has to be.
    std::vector<const Force*> children;
    if (original != nullptr && !inner.empty())
        children = childrenOf(*original);
    for (Context* context : inner) {
        if (context == nullptr)
            continue;
        // ATMForce displaces positions. CustomCVForce only copies them, and its copy is shifted by
        // box vectors whenever the inner Context reorders, so those are read further out.
        const std::vector<ForceImpl*>& impls = implOf(*context).getForceImpls();
        for (size_t i = 0; i < impls.size(); i++)
            collect(*impls[i], i < children.size() ? children[i] : nullptr,
                    atm ? implOf(*context) : source, true, found);
    }
}

std::vector<Instance> collect(ContextImpl& context, bool withOriginals = false) {
    std::vector<Instance> found;
    for (ForceImpl* impl : context.getForceImpls())
        collect(*impl, withOriginals ? &impl->getOwner() : nullptr, context, false, found);
    return found;
}

/** A nesting force makes its kernel just after its inner Contexts, and the outermost comes last. */
class LinkingFactory : public KernelFactory {
public:
    explicit LinkingFactory(const KernelFactory& stock) : stock(stock) {}
    KernelImpl* createKernelImpl(std::string name, const Platform& platform,
                                 ContextImpl& context) const override {
        for (const Instance& instance : collect(context))
            if (instance.isNested)
                instance.impl->getKernel().setEnclosingContexts(*instance.source, context);
        return stock.createKernelImpl(name, platform, context);
    }

private:
    const KernelFactory& stock;
};

} // namespace

ContextImpl& implOf(Context& context) {
    // OpenMM offers this to any subclass of Force.
    struct Subclass : Force {
        using Force::getContextImpl;
        ForceImpl* createImpl() const override { return nullptr; }
    };
    return Subclass().getContextImpl(context);
}

std::vector<const TorchOpForce*> findForces(const System& system) {
    std::vector<const TorchOpForce*> found;
    for (int i = 0; i < system.getNumForces(); i++)
        collect(system.getForce(i), found);
    return found;
}

bool holdsTorchOpForce(const System& system) {
    return !findForces(system).empty();
}

std::vector<TorchOpForceImpl*> findInstances(Context& context) {
    std::vector<TorchOpForceImpl*> impls;
    for (const Instance& instance : collect(implOf(context)))
        impls.push_back(instance.impl);
    return impls;
}

std::vector<TorchOpForceImpl*> findInstances(ContextImpl& context, const TorchOpForce& force) {
    std::vector<TorchOpForceImpl*> impls;
    for (const Instance& instance : collect(context, true))
        if (instance.original == &force)
            impls.push_back(instance.impl);
    if (impls.empty())
        throw OpenMMException("TorchOpForce '" + force.getOperatorName() +
                              "' is not in this Context. Use the force of the Context's own "
                              "System, and reinitialize the Context after adding one");
    return impls;
}

std::vector<TorchOpForceImpl*> findInstances(Context& context, const TorchOpForce& force) {
    return findInstances(implOf(context), force);
}

void linkNestedKernels(Platform& platform) {
    for (const std::string& name : {CalcCustomCVForceKernel::Name(), CalcATMForceKernel::Name()}) {
        KernelFactory* stock = (platform.*pointerTo(Factories{})).at(name);
        if (dynamic_cast<LinkingFactory*>(stock) == nullptr)
            platform.registerKernelFactory(name, new LinkingFactory(*stock));
    }
}

} // namespace TorchOpPlugin
