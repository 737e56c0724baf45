"""Put a large float32 matrix product on the tensor cores, at the precision of float32.

Each number is cut into two float16 pieces, after its row has been scaled to their range. One
product of three times the depth then adds up all the terms that are larger than its rounding.
"""

import torch
from torch import Tensor

_MIN_ROWS = 1024
_MIN_WIDTH = 256
_MIN_TERMS = 2**30
# cuBLAS has its fast kernels for rows of a multiple of 16 bytes.
_ALIGNMENT = 8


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


@torch.library.custom_op("openmmtorchop::wide_product", mutates_args=())
def wide_product(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give `left @ right.T`, still to be multiplied by the scales of its rows and its columns."""
    from .wide_kernel import cut

    left, row_scales = cut(left, is_left=True)
    right, column_scales = cut(right, is_left=False)
    return torch.mm(left, right.T, out_dtype=torch.float32), row_scales, column_scales


@wide_product.register_fake
def _(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = left.shape[0], right.shape[0]
    return left.new_empty(rows, columns), left.new_empty(rows), left.new_empty(columns)
