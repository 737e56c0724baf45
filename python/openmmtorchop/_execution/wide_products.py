"""Put a large float32 matrix product on the tensor cores, at nearly the precision of float32.

Each number is cut into two float16 pieces, and its row is scaled to their range. One product of
three times the depth then adds up all the terms that are larger than float32's rounding.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

aten = torch.ops.aten

_MIN_ROWS = 1024
_MIN_WIDTH = 256
_MIN_TERMS = 2**30
# cuBLAS has its fast kernels for rows of a multiple of 16 bytes.
_ALIGNMENT = 8

_FRACTION_BITS = 23
_DROPPED_BITS = 13
_EXPONENT_BIAS = 127
# A row's largest number is brought to between this power of two and the next.
_TOP_EXPONENT = 14

Emit = Callable[..., Node]


def pays(device: torch.device, rows: int, depth: int, columns: int) -> bool:
    """Only on Hopper, whose tensor cores are 15 times as fast as its float32 units."""
    is_wide = all(size >= _MIN_WIDTH and size % _ALIGNMENT == 0 for size in (depth, columns))
    is_large = is_wide and rows >= _MIN_ROWS and rows * depth * columns >= _MIN_TERMS
    return (
        is_large
        and device.type == "cuda"
        and torch.cuda.get_device_capability(device) == (9, 0)
        and torch.backends.cuda.matmul.fp32_precision != "tf32"
    )


def in_pieces(emit: Emit, left: Node, right: Node) -> Node:
    """Add `left @ right` to a graph. The compiler fuses the cuts with the work before them."""
    high, low, of_rows = _cut(emit, left)
    # The small terms come first, because tensor cores truncate each sum.
    left = emit(aten.cat.default, [low, high, high], 1)
    high, low, of_columns = _cut(emit, emit(aten.t.default, right))
    right = emit(aten.cat.default, [high, low, high], 1)
    product = emit(torch.ops.openmmtorchop._half_product.default, left, right)
    product = emit(aten.mul.Tensor, product, emit(aten.t.default, of_columns))
    return emit(aten.mul.Tensor, product, of_rows)


def _cut(emit: Emit, matrix: Node) -> tuple[Node, Node, Node]:
    """Give the high and the low pieces, and the power of two that each row was divided by."""

    def bits_of(numbers: Node) -> Node:
        return emit(aten.view.dtype, numbers, torch.int32)

    def power_of_two(exponent: Node) -> Node:
        return emit(aten.view.dtype, emit(aten.__lshift__.Scalar, exponent, _FRACTION_BITS), single)

    single = torch.float32
    largest = emit(aten.amax.default, emit(aten.abs.default, matrix), [1], True)
    largest = bits_of(emit(aten.clamp_min.default, largest, 1e-30))
    exponent = emit(aten.__rshift__.Scalar, largest, _FRACTION_BITS)
    exponent = emit(aten.sub.Tensor, exponent, _TOP_EXPONENT)
    inverse = power_of_two(emit(aten.rsub.Scalar, exponent, 2 * _EXPONENT_BIAS))
    # The compiler would leave out a cast to float16 and back, so the bits are rounded.
    high = emit(aten.add.Tensor, bits_of(matrix), 1 << (_DROPPED_BITS - 1))
    high = emit(aten.view.dtype, emit(aten.bitwise_and.Scalar, high, -1 << _DROPPED_BITS), single)
    # Scaled last, the pieces are written by the kernel that finds the scale.
    high, low = (
        emit(aten.to.dtype, emit(aten.mul.Tensor, piece, inverse), torch.float16)
        for piece in (high, emit(aten.sub.Tensor, matrix, high))
    )
    return high, low, power_of_two(exponent)


@torch.library.custom_op("openmmtorchop::_half_product", mutates_args=())
def _half_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right.T, out_dtype=torch.float32)


@_half_product.register_fake
def _(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[0], dtype=torch.float32)
