#include "internal/TorchAbi.h"
#include "openmm/OpenMMException.h"
#include <dlfcn.h>

namespace TorchOpPlugin {

/** Python loads torch's libraries privately, so they are found by name. They stay loaded. */
template <class Function>
static bool resolve(Function& function, const char* name, const char* library = "libtorch_cpu.so") {
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    function = reinterpret_cast<Function>(dlsym(handle != nullptr ? handle : RTLD_DEFAULT, name));
    return function != nullptr;
}

static TorchAbi resolveAll() {
    TorchAbi abi{};
#define TORCHOP_RESOLVE(name, ...)                                                                 \
    if (!resolve(abi.name, #name))                                                                 \
        throw OpenMM::OpenMMException("TorchOpForce needs torch 2.10 or later to be loaded in "    \
                                      "this process, but cannot find its function " #name);
    TORCHOP_TORCH_FUNCTIONS(TORCHOP_RESOLVE)
    resolve(abi.aoti_torch_get_current_cuda_stream, "aoti_torch_get_current_cuda_stream",
            "libtorch_cuda.so");
    resolve(abi.torch_exception_get_what_without_backtrace,
            "torch_exception_get_what_without_backtrace");
    return abi;
}

const TorchAbi& TorchAbi::get() {
    static const TorchAbi abi = resolveAll();
    return abi;
}

} // namespace TorchOpPlugin
