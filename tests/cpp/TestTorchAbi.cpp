// This compiles only if the plugin's declarations of torch's stable ABI match torch's own.

#define USE_CUDA
#include "internal/TorchAbi.h"
#include <torch/csrc/stable/c/shim.h>
#include <type_traits>

#define TORCHOP_CHECK(name, ...)                                                                   \
    static_assert(std::is_same_v<decltype(TorchOpPlugin::TorchAbi::name), decltype(&::name)>);

TORCHOP_TORCH_FUNCTIONS(TORCHOP_CHECK)
TORCHOP_CHECK(aoti_torch_get_current_cuda_stream)
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 13
TORCHOP_CHECK(torch_exception_get_what_without_backtrace)
#endif
static_assert(TorchOpPlugin::TorchAbi::version == TORCH_VERSION_2_10_0);
