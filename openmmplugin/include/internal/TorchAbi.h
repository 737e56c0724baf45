#pragma once

// The part of torch's stable C ABI that the plugin uses. It is resolved at run time from the torch
// in the process, so one binary serves every torch from 2.10 on and the build needs none.
// tests/cpp/TestTorchAbi.cpp checks these declarations against torch's own headers.

#include <cstdint>

struct AtenTensorOpaque;

// X(name, result, parameters...)
#define TORCHOP_TORCH_FUNCTIONS(X)                                                                 \
    X(torch_call_dispatcher, int32_t, const char*, const char*, uint64_t*, uint64_t)               \
    X(aoti_torch_empty_strided, int32_t, int64_t, const int64_t*, const int64_t*, int32_t,         \
      int32_t, int32_t, AtenTensorOpaque**)                                                        \
    X(aoti_torch_new_tensor_handle, int32_t, AtenTensorOpaque*, AtenTensorOpaque**)                \
    X(aoti_torch_delete_tensor_object, int32_t, AtenTensorOpaque*)                                 \
    X(aoti_torch_get_data_ptr, int32_t, AtenTensorOpaque*, void**)                                 \
    X(aoti_torch_get_dim, int32_t, AtenTensorOpaque*, int64_t*)                                    \
    X(aoti_torch_get_sizes, int32_t, AtenTensorOpaque*, int64_t**)                                 \
    X(aoti_torch_get_strides, int32_t, AtenTensorOpaque*, int64_t**)                               \
    X(aoti_torch_get_dtype, int32_t, AtenTensorOpaque*, int32_t*)                                  \
    X(aoti_torch_get_device_type, int32_t, AtenTensorOpaque*, int32_t*)                            \
    X(aoti_torch_get_device_index, int32_t, AtenTensorOpaque*, int32_t*)                           \
    X(aoti_torch_dtype_float32, int32_t, void)                                                     \
    X(aoti_torch_dtype_float64, int32_t, void)                                                     \
    X(aoti_torch_device_type_cpu, int32_t, void)                                                   \
    X(aoti_torch_device_type_cuda, int32_t, void)

namespace TorchOpPlugin {

struct TorchAbi {
#define TORCHOP_DECLARE(name, result, ...) result (*name)(__VA_ARGS__);
    TORCHOP_TORCH_FUNCTIONS(TORCHOP_DECLARE)
#undef TORCHOP_DECLARE

    /** Null in a torch without CUDA. */
    int32_t (*aoti_torch_get_current_cuda_stream)(int32_t, void**);
    /** Null before torch 2.13. */
    const char* (*torch_exception_get_what_without_backtrace)();

    /** The ABI version that the declarations above are written for. */
    static constexpr uint64_t version = (2ULL << 56) | (10ULL << 48);

    /** Throws if the process has no torch, or too old a one. */
    static const TorchAbi& get();
};

} // namespace TorchOpPlugin
