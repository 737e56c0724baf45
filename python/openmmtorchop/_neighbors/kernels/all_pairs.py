"""The search for small systems: test every pair, in two launches.

The first launch also notes which atoms have an image in reach, so the second tests only those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..results import Neighbors
from ..vectors import padding_length
from .geometry import (
    add,
    cast,
    check_crowding,
    check_finite,
    check_near,
    dot,
    invert,
    load_box,
    load_vector,
    subtract,
    to_cartesian,
    to_fractional,
)
from .launching import OPTIONS, Tile, kernel
from .output import finish_slots, store_pairs

_COUNT_TILE = Tile(1, 256, warps=1)
_FILL_TILE = Tile(1, 64, warps=2)
_COUNTS_PER_STEP = tl.constexpr(1024)
_SLOTS_PER_STEP = tl.constexpr(64)
# Programs beyond those that the atoms need share the padding of a long list.
_SLOTS_PER_PROGRAM = 256


class AllPairs:
    """One search of fewer than 2**15 atoms. Construction counts the pairs; `fill` writes them."""

    def __init__(
        self, positions: Tensor, cutoff: float, box: Tensor | None, half: bool, tile: Tile | None
    ) -> None:
        self._positions, self._cutoff, self._tile = positions, cutoff, tile
        n = len(positions)
        # An atom's count is its number of pairs, or an error code.
        self._counts, num_partners = positions.new_empty((2, n), dtype=torch.int32)
        partners = positions.new_empty((n, n), dtype=torch.int16)
        self._shared = positions, box, self._counts, num_partners, partners, cutoff, n, int(half)
        rows, columns, warps = tile or _COUNT_TILE
        _count[(triton.cdiv(n, rows),)](*self._shared, rows, columns, num_warps=warps, **OPTIONS)

    def count(self) -> int:
        """Wait for the number of pairs, or an error code."""
        counts = self._counts.cpu()
        return int(counts.min() if counts.min() < 0 else counts.sum())

    def fill(self, out: Neighbors) -> None:
        """Write the list. Vectors are left out if `out` has no room for them."""
        length = len(out.mask)
        rows, columns, warps = self._tile or _FILL_TILE
        _fill[(max(triton.cdiv(len(self._positions), rows), length // _SLOTS_PER_PROGRAM),)](
            *self._shared,
            *out,
            padding_length(self._cutoff, self._positions.dtype),
            length,
            int(len(out.vectors) > 0),
            rows,
            columns,
            num_warps=warps,
            **OPTIONS,
        )


@kernel
def _count(
    positions: tl.tensor,
    box: tl.tensor,
    counts: tl.tensor,
    num_partners: tl.tensor,
    partners: tl.tensor,
    cutoff: tl.float64,
    n: tl.int32,
    half: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = positions.dtype.element_ty
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    center = load_vector(positions, i, i < n)
    radius = tl.full((), cutoff, tl.float64)
    limit = (radius * radius).to(dtype)
    code = check_finite(center)
    if box is not None:
        lattice, reciprocal, window, box_code = _read_box(box, radius, n)
        code = tl.minimum(tl.minimum(code, box_code), check_near(to_fractional(center, reciprocal)))

    found = tl.zeros((ROWS, COLUMNS), tl.int32)
    listed = tl.zeros((ROWS, 1), tl.int32)
    for column in range(0, tl.where(tl.min(code) < 0, 0, n), COLUMNS):
        j = column + tl.arange(0, COLUMNS)[None, :]
        delta = subtract(load_vector(positions, j, j < n), center)
        if box is None:
            hits = _is_pair(i, j, delta, _zeros(delta), limit, half).to(tl.int32)
        else:
            hits = tl.zeros((ROWS, COLUMNS), tl.int32)
            low = _lowest_shift(delta, reciprocal, window)
            for x in range(window[0]):
                for y in range(window[1]):
                    for z in range(window[2]):
                        shift = add(low, (x, y, z))
                        vector = add(delta, to_cartesian(shift, lattice))
                        hits += _is_pair(i, j, vector, shift, limit, half).to(tl.int32)
        hits = tl.where((i < n) & (j < n), hits, 0)
        found += hits
        ones = tl.minimum(hits, 1)
        tl.store(partners + (i * n + listed + tl.cumsum(ones, 1) - 1), j, hits > 0)
        listed += tl.sum(ones, 1, keep_dims=True)
    tl.store(counts + i, tl.where(code < 0, code, tl.sum(found, 1, keep_dims=True)), i < n)
    tl.store(num_partners + i, listed, i < n)


@kernel
def _fill(
    positions: tl.tensor,
    box: tl.tensor,
    counts: tl.tensor,
    num_partners: tl.tensor,
    partners: tl.tensor,
    cutoff: tl.float64,
    n: tl.int32,
    half: tl.int32,
    edge_index: tl.tensor,
    vectors: tl.tensor,
    shifts: tl.tensor,
    mask: tl.tensor,
    num_pairs: tl.tensor,
    padding: tl.float64,
    length: tl.int64,
    keep_vectors: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = positions.dtype.element_ty
    out = edge_index, vectors, shifts, mask, length, keep_vectors
    program = tl.program_id(0)
    i = program * ROWS + tl.arange(0, ROWS)[:, None]
    center = load_vector(positions, i, i < n)
    own = tl.load(counts + i, i < n, 0)
    listed = tl.load(num_partners + i, i < n, 0)
    radius = tl.full((), cutoff, tl.float64)
    limit = (radius * radius).to(dtype)
    if box is not None:
        lattice, reciprocal, window, _ = _read_box(box, radius, n)
    before, total = _sum_counts(counts, program * ROWS, n)

    slot = before + (tl.cumsum(own, 0) - own).to(tl.int64)
    for column in range(0, tl.where(total < 0, 0, tl.max(listed)), COLUMNS):
        k = column + tl.arange(0, COLUMNS)[None, :]
        j = tl.load(partners + (i * n + k), k < listed, 0).to(tl.int32)
        delta = subtract(load_vector(positions, j, k < listed), center)
        if box is None:
            slot = _append(out, slot, k < listed, i, j, delta, _zeros(delta))
        else:
            low = _lowest_shift(delta, reciprocal, window)
            for x in range(window[0]):
                for y in range(window[1]):
                    for z in range(window[2]):
                        shift = add(low, (x, y, z))
                        vector = add(delta, to_cartesian(shift, lattice))
                        hit = (k < listed) & _is_pair(i, j, vector, shift, limit, half)
                        slot = _append(out, slot, hit, i, j, vector, shift)

    tl.store(num_pairs, total, program == 0)
    stride = tl.num_programs(0).to(tl.int64) * _SLOTS_PER_STEP
    for first in range(program.to(tl.int64) * _SLOTS_PER_STEP, length, stride):
        finish_slots(out, first, total, n, padding, _SLOTS_PER_STEP)


@triton.jit
def _read_box(box: tl.tensor, cutoff: tl.tensor, n: tl.tensor) -> tl.tuple:
    """Return the box, its reciprocal, how many consecutive shifts along each axis can be in reach,
    and zero or an error code.
    """
    dtype: tl.constexpr = box.dtype.element_ty
    lattice = load_box(box)
    inverse, reach, images, code = invert(lattice, cutoff)
    reciprocal = cast(inverse[0], dtype), cast(inverse[1], dtype), cast(inverse[2], dtype)
    # The extra thousandth leaves room for rounding in the fractional coordinates.
    window = cast((2 * reach[0] + 1.001, 2 * reach[1] + 1.001, 2 * reach[2] + 1.001), tl.int32)
    return lattice, reciprocal, window, tl.minimum(code, check_crowding(n, images))


@triton.jit
def _lowest_shift(delta: tl.tuple, reciprocal: tl.tuple, window: tl.tuple) -> tl.tuple:
    """Return, for each axis, the first of the `window` shifts that bring `delta` nearest to 0."""
    offset = to_fractional(delta, reciprocal)
    width = cast(window, offset[0].dtype)
    return (
        tl.floor((1 - 0.5 * width[0]) - offset[0]),
        tl.floor((1 - 0.5 * width[1]) - offset[1]),
        tl.floor((1 - 0.5 * width[2]) - offset[2]),
    )


@triton.jit
def _zeros(like: tl.tuple) -> tl.tuple:
    zero = tl.zeros_like(like[0])
    return zero, zero, zero


@triton.jit
def _is_pair(
    i: tl.tensor, j: tl.tensor, vector: tl.tuple, shift: tl.tuple, limit: tl.tensor, half: tl.tensor
) -> tl.tensor:
    # An atom pairs with its own images, and in a half list with half of them.
    leading = tl.where(shift[0] != 0, shift[0], tl.where(shift[1] != 0, shift[1], shift[2]))
    image = tl.where(half != 0, leading, tl.abs(leading)) > 0
    return (dot(vector, vector) < limit) & (j >= i * half) & ((i != j) | image)


@triton.jit
def _sum_counts(counts: tl.tensor, first: tl.tensor, n: tl.tensor) -> tl.tuple:
    """Return the pairs of the atoms before `first`, and those of all atoms or an error code."""
    before = tl.zeros((), tl.int64)
    total = tl.zeros((), tl.int64)
    code = tl.zeros((), tl.int32)
    for step in range(0, n, _COUNTS_PER_STEP):
        atom = step + tl.arange(0, _COUNTS_PER_STEP)
        count = tl.load(counts + atom, atom < n, 0)
        before += tl.sum(tl.where(atom < first, count, 0).to(tl.int64))
        total += tl.sum(count.to(tl.int64))
        code = tl.minimum(code, tl.min(count))
    return before, tl.where(code < 0, code.to(tl.int64), total)


@triton.jit
def _append(
    out: tl.tuple,
    start: tl.tensor,
    hit: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    vector: tl.tuple,
    shift: tl.tuple,
) -> tl.tensor:
    """Write each row's hits from its slot `start` on, and return the next free slots."""
    _, _, _, _, length, _ = out
    ones = hit.to(tl.int32)
    slot = start + (tl.cumsum(ones, 1) - 1)
    store_pairs(out, slot, hit & (slot < length), i, j, vector, shift)
    return start + tl.sum(ones, 1, keep_dims=True)
