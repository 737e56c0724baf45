"""Cut the rows of a float32 matrix into float16 pieces. This imports Triton."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from openmmtorchop._launching import launch

_ELEMENTS_AT_ONCE = 2048


def cut(matrix: Tensor, *, is_left: bool) -> tuple[Tensor, Tensor]:
    """Give rows of three times the length, and the scale that each was divided by.

    A left row is (low, high, high) and a right one (high, low, high). Their dot product so has
    the small terms first, which matters because tensor cores truncate each sum.
    """
    rows, depth = matrix.shape
    pieces = matrix.new_empty(rows, 3 * depth, dtype=torch.float16)
    scales = matrix.new_empty(rows)
    width = min(triton.next_power_of_2(depth), _ELEMENTS_AT_ONCE // 2)
    height = _ELEMENTS_AT_ONCE // width
    grid = (triton.cdiv(rows, height),)
    launch(_cut, grid, matrix.contiguous(), pieces, scales, rows, depth, is_left, height, width)
    return pieces, scales


@triton.jit(do_not_specialize=["rows"])
def _cut(
    matrix,
    pieces,
    scales,
    rows,
    depth,
    IS_LEFT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    source, target = matrix + row * depth + column, pieces + row * 3 * depth + column
    largest = tl.full([HEIGHT, WIDTH], 1e-30, tl.float32)
    for done in range(0, depth, WIDTH):
        inside = (row < rows) & (done + column < depth)
        largest = tl.maximum(largest, tl.abs(tl.load(source + done, inside, 0.0)))
    # Powers of two, which bring the row's largest number to between 2**14 and 2**15.
    exponent = (tl.max(largest, 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23) - 14
    tl.store(scales + row, (exponent << 23).to(tl.float32, bitcast=True), row < rows)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    for done in range(0, depth, WIDTH):
        inside = (row < rows) & (done + column < depth)
        scaled = tl.load(source + done, inside, 0.0) * inverse
        high = scaled.to(tl.float16)
        low = (scaled - high.to(tl.float32)).to(tl.float16)
        tl.store(target + done, low if IS_LEFT else high, inside)
        tl.store(target + done + depth, high if IS_LEFT else low, inside)
        tl.store(target + done + 2 * depth, high, inside)
