#pragma once

#include "internal/Tensor.h"

namespace TorchOpPlugin {

/** A tensor as the kernels in resident.cu take it. */
struct TensorView {
    explicit TensorView(const Tensor& tensor)
        : data(tensor.data), rowStride(tensor.strides.empty() ? 0 : tensor.strides[0]),
          columnStride(tensor.strides.size() < 2 ? 0 : tensor.strides[1]),
          isDouble(tensor.isDouble) {}
    void* data;
    int rowStride, columnStride, isDouble;
};

} // namespace TorchOpPlugin
