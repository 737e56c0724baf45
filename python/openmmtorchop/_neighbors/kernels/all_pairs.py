"""The search for small systems: test every pair, in two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..results import Neighbors, allocate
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

_COUNTS_PER_STEP = tl.constexpr(512)
_SLOTS_PER_STEP = tl.constexpr(128)
# Programs beyond those that the atoms need share the padding of a long list.
_SLOTS_PER_PROGRAM = 1024


class AllPairs:
    """One search. Construction counts the pairs, and `fill` writes them."""

    def __init__(
        self, positions: Tensor, cutoff: float, box: Tensor | None, half: bool, tile: Tile | None
    ) -> None:
        self._positions, self._cutoff, self._box, self._half = positions, cutoff, box, half
        self._tile = tile or Tile(1, 128)
        # An atom's entry is its number of pairs, or an error code.
        self._counts = positions.new_empty(len(positions), dtype=torch.int32)
        self._launch(allocate(positions, 0, False), fill=False)

    def count(self) -> int:
        """Wait for the number of pairs, or an error code."""
        counts = self._counts.cpu()
        return int(counts.min() if counts.min() < 0 else counts.sum())

    def fill(self, out: Neighbors) -> None:
        """Write the list. Vectors are left out if `out` has no room for them."""
        self._launch(out, fill=True)

    def _launch(self, out: Neighbors, fill: bool) -> None:
        n, length = len(self._positions), len(out.mask)
        programs = max(triton.cdiv(n, self._tile.rows), length // _SLOTS_PER_PROGRAM)
        _search[(programs,)](
            self._positions,
            self._box,
            self._counts,
            *out,
            self._cutoff,
            padding_length(self._cutoff, self._positions.dtype),
            n,
            length,
            int(self._half),
            int(len(out.vectors) > 0),
            int(fill),
            self._tile.rows,
            self._tile.columns,
            num_warps=self._tile.warps,
            **OPTIONS,
        )


@kernel
def _search(
    positions: tl.tensor,
    box: tl.tensor,
    counts: tl.tensor,
    edge_index: tl.tensor,
    vectors: tl.tensor,
    shifts: tl.tensor,
    mask: tl.tensor,
    num_pairs: tl.tensor,
    cutoff: tl.float64,
    padding: tl.float64,
    n: tl.int32,
    length: tl.int64,
    half: tl.int32,
    keep_vectors: tl.int32,
    fill: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = positions.dtype.element_ty
    out = edge_index, vectors, shifts, mask, length, keep_vectors
    first = tl.program_id(0) * ROWS
    i = first + tl.arange(0, ROWS)[:, None]
    center = load_vector(positions, i, i < n)
    radius = tl.full((), cutoff, tl.float64)
    limit = (radius * radius).to(dtype)

    code = check_finite(center)
    if box is not None:
        lattice = load_box(box)
        inverse, reach, images, box_code = invert(lattice, radius)
        reciprocal = cast(inverse[0], dtype), cast(inverse[1], dtype), cast(inverse[2], dtype)
        window = _window(reach[0]), _window(reach[1]), _window(reach[2])
        code = tl.minimum(code, check_near(to_fractional(center, reciprocal)))
        code = tl.minimum(code, tl.minimum(box_code, check_crowding(n, images)))
    active = (first < n) & (tl.min(code) == 0)

    start = tl.zeros((ROWS, 1), tl.int64)
    if fill:
        before, total = _sum_counts(counts, first, n)
        own = tl.load(counts + i, i < n, 0)
        start += before + (tl.cumsum(own, 0) - own)
        active &= (total > 0) & (before < length)
        tl.store(num_pairs, total, tl.program_id(0) == 0)
        stride = tl.num_programs(0).to(tl.int64) * _SLOTS_PER_STEP
        for slot in range(tl.program_id(0).to(tl.int64) * _SLOTS_PER_STEP, length, stride):
            finish_slots(out, slot + tl.arange(0, _SLOTS_PER_STEP), total, n, padding)

    found = tl.zeros((ROWS, 1), tl.int32)
    for column in range(0, tl.where(active, n, 0), COLUMNS):
        j = column + tl.arange(0, COLUMNS)[None, :]
        delta = subtract(load_vector(positions, j, j < n), center)
        pair = i, j, (i < n) & (j < n), half
        if box is None:
            zero = tl.zeros((ROWS, COLUMNS), dtype)
            found = _visit(out, pair, delta, (zero, zero, zero), limit, start, found, fill)
        else:
            offset = to_fractional(delta, reciprocal)
            low = (
                _lowest_shift(offset[0], window[0]),
                _lowest_shift(offset[1], window[1]),
                _lowest_shift(offset[2], window[2]),
            )
            for x in range(window[0]):
                for y in range(window[1]):
                    for z in range(window[2]):
                        shift = low[0] + x, low[1] + y, low[2] + z
                        vector = add(delta, to_cartesian(shift, lattice))
                        found = _visit(out, pair, vector, shift, limit, start, found, fill)
    if fill == 0:
        tl.store(counts + i, tl.where(code < 0, code, found), i < n)


@triton.jit
def _window(reach: tl.tensor) -> tl.tensor:
    """Return how many consecutive shifts along an axis can be in reach, with room for rounding."""
    return (2 * reach + 1.001).to(tl.int32)


@triton.jit
def _lowest_shift(offset: tl.tensor, window: tl.tensor) -> tl.tensor:
    """Return the first of the `window` whole numbers nearest to ``-offset``."""
    return tl.floor((1 - 0.5 * window.to(offset.dtype)) - offset)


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
def _visit(
    out: tl.tuple,
    pair: tl.tuple,
    vector: tl.tuple,
    shift: tl.tuple,
    limit: tl.tensor,
    start: tl.tensor,
    found: tl.tensor,
    fill: tl.tensor,
) -> tl.tensor:
    """Test a tile of candidates, write those in reach if `fill`, and return the new counts."""
    i, j, valid, half = pair
    leading = tl.where(shift[0] != 0, shift[0], tl.where(shift[1] != 0, shift[1], shift[2]))
    direction = tl.where(i == j, leading, (j - i).to(leading.dtype))
    wanted = tl.where(half != 0, direction, tl.abs(direction)) > 0
    hit = valid & wanted & (dot(vector, vector) < limit)
    ones = hit.to(tl.int32)
    if fill:
        slot = start + (found + tl.cumsum(ones, 1) - 1)
        store_pairs(out, slot, hit & (slot < out[4]), i, j, vector, shift)
    return found + tl.sum(ones, 1, keep_dims=True)
