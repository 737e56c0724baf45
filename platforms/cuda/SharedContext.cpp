// OpenMM has no option for its CUDA context, and frees its kernels and some arrays only by
// destroying that context. So eight calls inside its CUDA library are redirected here. For a System
// without a TorchOpForce, each goes straight on to the real function.

#include "SharedContext.h"
#include "Driver.h"
#include "ImportTable.h"
#include "StreamGroup.h"
#include "internal/Nesting.h"
#include "internal/NewContextHook.h"
#include <atomic>
#include <dlfcn.h>
#include <mutex>
#include <utility>

using namespace OpenMM;

namespace TorchOpPlugin {
namespace {

constexpr const char* Switch = "OPENMM_TORCHOP_SHARE_CONTEXT";
class Tenancy;

/** Never destroyed, because Contexts may outlive static objects at exit. */
struct Registry {
    std::recursive_mutex mutex;
    std::map<CUdevice, CUcontext> primaries;
    std::map<const CudaContext*, Tenancy*> tenants;
    /** For each device, how many tenants want blocking waits, and the flags before the first. */
    std::map<CUdevice, std::pair<int, unsigned>> blocking;
}& registry = *new Registry;

enum class Table { Untouched, Redirected, Unsupported };
std::atomic<Table> importTable{Table::Untouched};

/** The tenancy of the CudaContext that this thread is constructing, if that is to share. */
thread_local Tenancy* arriving = nullptr;

/** What a CudaContext has done to the primary context, undone when it goes. */
class Tenancy : public ComputeContext::ReorderListener {
public:
    explicit Tenancy(const CudaContext* tenant) : tenant(tenant) {
        std::lock_guard lock(registry.mutex);
        registry.tenants[tenant] = this;
        arriving = this;
    }
    ~Tenancy() override {
        if (!modules.empty()) {
            ContextScope scope(context);
            for (CUmodule module : modules)
                cuModuleUnload(module);
        }
        std::lock_guard lock(registry.mutex);
        registry.tenants.erase(tenant);
        if (blockingDevice && --registry.blocking[*blockingDevice].first == 0)
            cuDevicePrimaryCtxSetFlags(*blockingDevice, registry.blocking[*blockingDevice].second);
        if (arriving == this)
            arriving = nullptr;
    }
    // A CudaContext owns its listeners, which is the only reason to be one.
    void execute() override {}

    CUresult enter(CUcontext* result, unsigned flags, CUdevice device) {
        try {
            *result = getPrimaryContext(device);
        } catch (const OpenMMException&) {
            return CUDA_ERROR_INVALID_DEVICE;
        }
        if (flags & CU_CTX_SCHED_BLOCKING_SYNC) {
            std::lock_guard lock(registry.mutex);
            auto& [count, before] = registry.blocking[device];
            int active;
            if (count++ == 0)
                cuDevicePrimaryCtxGetState(device, &before, &active);
            before &= CU_CTX_SCHED_MASK;
            cuDevicePrimaryCtxSetFlags(device, CU_CTX_SCHED_BLOCKING_SYNC);
            blockingDevice = device;
        }
        return cuCtxPushCurrent(*result);
    }

    CUcontext context = nullptr;
    std::vector<CUmodule> modules;

private:
    const CudaContext* tenant;
    std::optional<CUdevice> blockingDevice;
};

bool isPrimary(CUcontext context) {
    std::lock_guard lock(registry.mutex);
    for (const auto& [device, primary] : registry.primaries)
        if (context == primary)
            return true;
    return false;
}

bool isSwitchedOff() {
    const char* value = std::getenv(Switch);
    return value != nullptr && std::string(value) == "0";
}

void constructContext(CudaContext* self, const System& system, int deviceIndex, bool blocking,
                      const std::string& precision, const std::string& tempDir,
                      CudaPlatform::PlatformData& data, CudaContext* linked) {
    // Of several devices, only the first runs the model.
    bool share = linked != nullptr
                     ? isPrimary(linked->getContext())
                     : data.contexts.empty() && !isSwitchedOff() && holdsTorchOpForce(system);
    std::unique_ptr<Tenancy> tenancy = share ? std::make_unique<Tenancy>(self) : nullptr;
    new (self) CudaContext(system, deviceIndex, blocking, precision, tempDir, data, linked);
    arriving = nullptr;
    if (share) {
        self->addReorderListener(tenancy.release());
        StreamGroup::enroll(*self, linked);
    }
}

CUmodule createModule(CudaContext* self, std::string source,
                      const std::map<std::string, std::string>& defines, const char* flags) {
    CUmodule module = self->createModule(source, defines, flags);
    std::lock_guard lock(registry.mutex);
    if (auto tenant = registry.tenants.find(self); tenant != registry.tenants.end()) {
        tenant->second->context = self->getContext();
        tenant->second->modules.push_back(module);
    }
    return module;
}

/** A CudaContext marks itself invalid before its own arrays go, and they then free nothing. */
void destroyArray(CudaArray* self) {
    if (self->isInitialized()) {
        auto& owner = static_cast<CudaContext&>(self->getContext());
        if (!owner.getContextIsValid() && isPrimary(owner.getContext())) {
            ContextScope scope(owner.getContext());
            cuMemFree(std::exchange(self->getDevicePointer(), 0));
        }
    }
    self->CudaArray::~CudaArray();
}

/**
 * A blocking copy goes on the default stream, where it waits for every Context and holds them all
 * back. On a Context's own stream it has the same place in that Context's work.
 */
template <class Copy>
void copyOnOwnStream(CudaArray& array, bool blocking, Copy copy) {
    if (!blocking || !array.isInitialized() || !StreamGroup::isOnOwnStream(array.getContext()))
        return copy(blocking);
    CUstream stream = static_cast<CudaContext&>(array.getContext()).getCurrentStream();
    // Pageable memory passes through the driver's buffers, which the long wait should not occupy.
    check(cuStreamSynchronize(stream), "finish the work before a copy");
    copy(false);
    check(cuStreamSynchronize(stream), "copy an array");
}

void uploadArray(CudaArray* self, const void* data, int offset, int elements, bool blocking) {
    copyOnOwnStream(*self, blocking, [&](bool waits) {
        self->CudaArray::uploadSubArray(data, offset, elements, waits);
    });
}

void downloadArray(CudaArray* self, void* data, bool blocking) {
    copyOnOwnStream(*self, blocking, [&](bool waits) { self->CudaArray::download(data, waits); });
}

/** OpenMM's CUDA 12 build calls version 2 of cuCtxCreate, and its CUDA 13 build version 4. */
template <class... Arguments>
CUresult callDriver(const char* symbol, Arguments... arguments) {
    static void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    auto function = reinterpret_cast<CUresult (*)(Arguments...)>(dlsym(driver, symbol));
    return function != nullptr ? function(arguments...) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult createContext2(CUcontext* context, unsigned flags, CUdevice device) {
    return arriving ? arriving->enter(context, flags, device)
                    : callDriver("cuCtxCreate_v2", context, flags, device);
}

CUresult createContext4(CUcontext* context, void* options, unsigned flags, CUdevice device) {
    return arriving ? arriving->enter(context, flags, device)
                    : callDriver("cuCtxCreate_v4", context, options, flags, device);
}

CUresult destroyContext(CUcontext context) {
    return isPrimary(context) ? CUDA_SUCCESS : cuCtxDestroy(context);
}

/** OpenMM's preference for shared memory would take L1 cache from all of torch's kernels. */
CUresult setCacheConfig(CUfunc_cache config) {
    return arriving ? CUDA_SUCCESS : cuCtxSetCacheConfig(config);
}

Table redirectCalls() {
    const std::string text = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
    ImportTable table(reinterpret_cast<void*>(&CudaContext::ensureCudaInitialized));
    auto redirect = [&](const std::string& symbol, auto* replacement) {
        return table.redirect(symbol, reinterpret_cast<void*>(replacement));
    };
    // The constructor comes last: until it is redirected, the others change nothing.
    bool done = (redirect("cuCtxCreate_v4", createContext4) ||
                 redirect("cuCtxCreate_v2", createContext2)) &&
                redirect("cuCtxDestroy_v2", destroyContext) &&
                redirect("cuCtxSetCacheConfig", setCacheConfig) &&
                redirect("_ZN6OpenMM9CudaArrayD1Ev", destroyArray) &&
                redirect("_ZN6OpenMM11CudaContext12createModuleE" + text +
                             "RKSt3mapIS6_S6_St4lessIS6_ESaISt4pairIKS6_S6_EEEPKc",
                         createModule) &&
                redirect("_ZN6OpenMM11CudaContextC1ERKNS_6SystemEibRK" + text +
                             "SB_RNS_12CudaPlatform12PlatformDataEPS0_",
                         constructContext);
    if (!done)
        return Table::Unsupported;
    // Without these two, Contexts only overlap less.
    redirect("_ZN6OpenMM9CudaArray14uploadSubArrayEPKviib", uploadArray);
    redirect("_ZNK6OpenMM9CudaArray8downloadEPvb", downloadArray);
    return Table::Redirected;
}

void redirectUnlessSwitchedOff() {
    static std::once_flag once;
    if (!isSwitchedOff())
        std::call_once(once, [] { importTable = redirectCalls(); });
}

} // namespace

void enableContextSharing() {
    redirectUnlessSwitchedOff();
    NewContextHook::set(redirectUnlessSwitchedOff);
}

CUcontext getPrimaryContext(CUdevice device) {
    std::lock_guard lock(registry.mutex);
    if (registry.primaries.count(device) == 0) {
        CUcontext context;
        check(cuDevicePrimaryCtxRetain(&context, device), "open the primary context");
        registry.primaries[device] = context;
    }
    return registry.primaries[device];
}

std::string explainUnshared(CudaContext& cu) {
    if (isPrimary(cu.getContext()))
        return "";
    std::string cause = "it is nested in an unknown kind of force";
    if (isSwitchedOff())
        cause = std::string(Switch) + " is 0";
    else if (importTable == Table::Unsupported)
        cause = "this build of OpenMM's CUDA library cannot be moved to torch's context";
    return cause + ", so each step is slower by a switch between two CUDA contexts";
}

} // namespace TorchOpPlugin
