"""Select the images of some particles that are near others. `environment.py` says what that means.

There are three launches: one program describes the model, the next kernel counts each particle's
images, and the last writes them. A thread serves one particle of the environment, in one of two
ways:

- If the model is compact, few images of a particle can lie in its bounding box, widened by the
  cutoff. Mostly it is one. Each is tested by plain distances, and leaves a bit for the last kernel.
- If it is scattered over many boxes, a round over the model's particles finds the next image, in
  the order of the shifts. So an image that is near several is listed once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from openmmtorchop._launching import launch

from .. import limits
from .launching import OPTIONS, Tile, kernel

_TILE = Tile(rows=128, columns=8, warps=4)
# The model's particles, and the programs' totals, that are read at a time.
_ATOMS, _TOTALS = tl.constexpr(64), tl.constexpr(256)
# A model that fills its box has this many, at a cutoff of half the box. Each takes a bit.
_MAX_CANDIDATES = tl.constexpr(27)
# The frame has three numbers each for the bounding box's center, its half widths with the cutoff,
# the inverse of the box's diagonal, and the candidates along each axis, which are 0 for a scattered
# model. Then come the distance that is too far, and the code of a problem.
_CENTER, _WIDTHS, _INVERSE, _CANDIDATES, _FAR, _PROBLEM = map(tl.constexpr, (0, 3, 6, 9, 12, 13))
# A shift is packed into 21 bits for each axis, and so is less than half of that from zero.
_SPAN = tl.constexpr(2**21)
_REACH = tl.constexpr(2**20)
_NO_SHIFT = tl.constexpr(2**62 + 2**41 + 2**20)
_NONE = tl.constexpr(2**63 - 1)
_MARGIN = tl.constexpr(limits.CELL_MARGIN)
_PENALTY = tl.constexpr(limits.PENALTY)
_BAD_POSITIONS = tl.constexpr(limits.BAD_POSITIONS)
_TOO_FAR = tl.constexpr(limits.TOO_FAR)
_TOO_MANY_IMAGES = tl.constexpr(limits.TOO_MANY_IMAGES)
_MAX_IMAGES = tl.constexpr(limits.MAX_ENVIRONMENT_IMAGES)


def select(
    positions: Tensor,
    others: Tensor,
    box: Tensor,
    periodic: bool,
    cutoff: float,
    room: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """The tensors are contiguous float64, and distances are compared in `dtype`."""
    atoms, blocks = len(positions), triton.cdiv(len(others), _TILE.rows)
    # The last particle is repeated to the end of a chunk, so that no loop over them needs a mask.
    length = triton.cdiv(atoms, _ATOMS.value) * _ATOMS.value
    frame = others.new_empty(_PROBLEM.value + 1)
    points = others.new_empty((length, 3), dtype=dtype)
    starts = others.new_empty(length, dtype=torch.int64)
    model = frame, points, starts, box, atoms, cutoff
    launch(_describe, (1,), positions, *model, PERIODIC=periodic, num_warps=1, **OPTIONS)

    # For each particle, the number of its images and the bits of the candidates that they are.
    found = others.new_empty((len(others), 2), dtype=torch.int32)
    totals = others.new_empty(blocks, dtype=torch.int64)
    shared = others, len(others), *model, found, totals
    options = {"ROWS": _TILE.rows, "PERIODIC": periodic, "num_warps": _TILE.warps, **OPTIONS}
    launch(_count_images, (blocks,), *shared, COLUMNS=_TILE.columns, **options)

    images = others.new_empty((room, 4), dtype=torch.int64)
    count, penalty = (others.new_empty((), dtype=torch.int64) for _ in range(2))
    launch(_write_images, (blocks,), *shared, images, room, count, penalty, **options)
    return images, count, penalty


@triton.jit
def _three(pointer: tl.tensor) -> tl.tuple:
    return tl.load(pointer), tl.load(pointer + 1), tl.load(pointer + 2)


@triton.jit
def _store_three(pointer: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> None:
    tl.store(pointer, x)
    tl.store(pointer + 1, y)
    tl.store(pointer + 2, z)


@triton.jit
def _from_center(others: tl.tensor, rows: tl.tensor, frame: tl.tensor) -> tl.tuple:
    x, y, z = _three(others + 3 * rows)
    cx, cy, cz = _three(frame + _CENTER)
    return x - cx, y - cy, z - cz


@triton.jit
def _problems(x: tl.tensor, y: tl.tensor, z: tl.tensor, far: tl.tensor) -> tl.tensor:
    size = tl.abs(x) + tl.abs(y) + tl.abs(z)
    return tl.where(size < float("inf"), tl.where(size < far, 0, _TOO_FAR), _BAD_POSITIONS)


@triton.jit
def _wrap(x: tl.tensor, y: tl.tensor, z: tl.tensor, box: tl.tensor) -> tl.tuple:
    """Move points next to the origin, and give the box vectors that were added."""
    c = -tl.floor(z / tl.load(box + 8) + 0.5)
    x, y, z = x + c * tl.load(box + 6), y + c * tl.load(box + 7), z + c * tl.load(box + 8)
    b = -tl.floor(y / tl.load(box + 4) + 0.5)
    x, y = x + b * tl.load(box + 3), y + b * tl.load(box + 4)
    a = -tl.floor(x / tl.load(box) + 0.5)
    return x + a * tl.load(box), y, z, a.to(tl.int64), b.to(tl.int64), c.to(tl.int64)


@triton.jit
def _bounds(positions: tl.tensor, atoms: tl.tensor) -> tl.tuple:
    """Give the center of the bounding box, and its half widths."""
    x0, y0, z0 = _three(positions + 3 * tl.minimum(tl.arange(0, _ATOMS), atoms - 1))
    x1, y1, z1 = x0, y0, z0
    for first in range(_ATOMS, atoms, _ATOMS):
        x, y, z = _three(positions + 3 * tl.minimum(first + tl.arange(0, _ATOMS), atoms - 1))
        x0, y0, z0 = tl.minimum(x0, x), tl.minimum(y0, y), tl.minimum(z0, z)
        x1, y1, z1 = tl.maximum(x1, x), tl.maximum(y1, y), tl.maximum(z1, z)
    x, y, z = tl.min(x0, 0), tl.min(y0, 0), tl.min(z0, 0)
    hx, hy, hz = (tl.max(x1, 0) - x) / 2, (tl.max(y1, 0) - y) / 2, (tl.max(z1, 0) - z) / 2
    return x + hx, y + hy, z + hz, hx, hy, hz


@kernel
def _describe(
    positions: tl.tensor,
    frame: tl.tensor,
    points: tl.tensor,
    starts: tl.tensor,
    box: tl.tensor,
    atoms: tl.tensor,
    cutoff: tl.float64,
    PERIODIC: tl.constexpr,
) -> None:
    """Write the frame, and the model's positions from its center."""
    cx, cy, cz, hx, hy, hz = _bounds(positions, atoms)
    _store_three(frame + _CENTER, cx, cy, cz)
    far = tl.full((), float("inf"), tl.float64)
    problems = tl.zeros((_ATOMS,), tl.int32)
    if PERIODIC:
        reach = tl.full((), cutoff, tl.float64)
        ax, by, bz = tl.load(box), tl.load(box + 4), tl.load(box + 8)
        far = tl.minimum(tl.minimum(ax, by), bz) * (_REACH // 8)
        tries = tl.floor(2 * reach / ax + 1) * tl.floor(2 * reach / by + 1)
        problems += tl.where(
            tries * tl.floor(2 * reach / bz + 1) <= _MAX_IMAGES, 0, _TOO_MANY_IMAGES
        )
        wx, wy, wz = (hx + reach) * _MARGIN, (hy + reach) * _MARGIN, (hz + reach) * _MARGIN
        ia, ib, ic = 1 / ax, 1 / by, 1 / bz
        na, nb, nc = tl.floor(2 * wx * ia + 1), tl.floor(2 * wy * ib + 1), tl.floor(2 * wz * ic + 1)
        is_compact = na * nb * nc <= _MAX_CANDIDATES
        _store_three(frame + _WIDTHS, wx, wy, wz)
        _store_three(frame + _INVERSE, ia, ib, ic)
        _store_three(frame + _CANDIDATES, tl.where(is_compact, na, 0.0), nb, nc)
    for first in range(0, atoms, _ATOMS):
        mine = first + tl.arange(0, _ATOMS)
        x, y, z = _three(positions + 3 * tl.minimum(mine, atoms - 1))
        x, y, z = x - cx, y - cy, z - cz
        problems = tl.minimum(problems, _problems(x, y, z, far))
        if PERIODIC:  # noqa: SIM102 (Triton decides this one as it compiles.)
            if not is_compact:
                # The particles may be many boxes apart, which would cost digits.
                x, y, z, a, b, c = _wrap(x, y, z, box)
                tl.store(starts + mine, -(c * _SPAN + b) * _SPAN - a + _NO_SHIFT)
        _store_three(points + 3 * mine, x, y, z)
    tl.store(frame + _FAR, far)
    tl.store(frame + _PROBLEM, tl.min(problems, 0))


@triton.jit
def _count_candidates(frame: tl.tensor) -> tl.tensor:
    na, nb, nc = _three(frame + _CANDIDATES)
    return tl.where(na > 0, na * nb * nc, 0.0).to(tl.int32)


@triton.jit
def _candidate(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, index: tl.tensor, frame: tl.tensor, box: tl.tensor
) -> tl.tuple:
    """Give an image that may lie in the widened bounding box, and the box vectors added for it."""
    wx, wy, wz = _three(frame + _WIDTHS)
    ia, ib, ic = _three(frame + _INVERSE)
    na, nb = (
        tl.load(frame + _CANDIDATES).to(tl.int32),
        tl.load(frame + _CANDIDATES + 1).to(tl.int32),
    )
    # The box is lower triangular, so each axis in turn limits the multiples of one vector.
    c = tl.ceil((-wz - z) * ic) + index // na // nb
    x, y, z = x + c * tl.load(box + 6), y + c * tl.load(box + 7), z + c * tl.load(box + 8)
    b = tl.ceil((-wy - y) * ib) + index // na % nb
    x, y = x + b * tl.load(box + 3), y + b * tl.load(box + 4)
    a = tl.ceil((-wx - x) * ia) + index % na
    return x + a * tl.load(box), y, z, a.to(tl.int64), b.to(tl.int64), c.to(tl.int64)


@triton.jit
def _is_near(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    points: tl.tensor,
    atoms: tl.tensor,
    radius: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    ex, ey, ez = x.to(radius.dtype), y.to(radius.dtype), z.to(radius.dtype)
    least = tl.full(x.shape, float("inf"), radius.dtype)
    for first in range(0, atoms, COLUMNS):
        chunk = points + 3 * first
        for column in tl.static_range(COLUMNS):
            px, py, pz = _three(chunk + 3 * column)
            dx, dy, dz = ex - px, ey - py, ez - pz
            least = tl.minimum(least, tl.fma(dx, dx, tl.fma(dy, dy, dz * dz)))
    return least < radius * radius


@triton.jit
def _next_key(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    last: tl.tensor,
    points: tl.tensor,
    starts: tl.tensor,
    box: tl.tensor,
    atoms: tl.tensor,
    radius: tl.tensor,
) -> tl.tensor:
    """Give the least packed shift above `last` that brings a wrapped point near the model."""
    kind: tl.constexpr = radius.dtype
    ex, ey, ez = x.to(kind), y.to(kind), z.to(kind)
    ax, by, cz = tl.load(box).to(kind), tl.load(box + 4).to(kind), tl.load(box + 8).to(kind)
    bx, cx, cy = tl.load(box + 3).to(kind), tl.load(box + 6).to(kind), tl.load(box + 7).to(kind)
    least = tl.full(x.shape, _NONE, tl.int64)
    for k in range((2 * radius / cz).to(tl.int32) + 1):
        for j in range((2 * radius / by).to(tl.int32) + 1):
            for i in range((2 * radius / ax).to(tl.int32) + 1):
                for atom in range(atoms):
                    px, py, pz = _three(points + 3 * atom)
                    c = tl.ceil((pz - ez - radius) / cz) + k
                    dx, dy, dz = ex - px + c * cx, ey - py + c * cy, ez - pz + c * cz
                    b = tl.ceil((-radius - dy) / by) + j
                    dx, dy = dx + b * bx, dy + b * by
                    a = tl.ceil((-radius - dx) / ax) + i
                    dx += a * ax
                    key = (c.to(tl.int64) * _SPAN + b.to(tl.int64)) * _SPAN + a.to(tl.int64)
                    key += tl.load(starts + atom)
                    is_new = (dx * dx + dy * dy + dz * dz < radius * radius) & (key > last)
                    least = tl.where(is_new, tl.minimum(least, key), least)
    return least


@kernel
def _count_images(
    others: tl.tensor,
    num_others: tl.tensor,
    frame: tl.tensor,
    points: tl.tensor,
    starts: tl.tensor,
    box: tl.tensor,
    atoms: tl.tensor,
    cutoff: tl.float64,
    found: tl.tensor,
    totals: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PERIODIC: tl.constexpr,
) -> None:
    """Write `found`, and the program's total or the code of its problem."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_row = rows < num_others
    x, y, z = _from_center(others, tl.minimum(rows, num_others - 1), frame)
    radius = tl.full((), cutoff, tl.float64).to(points.dtype.element_ty)
    problem = tl.load(frame + _PROBLEM).to(tl.int32)
    problems = tl.minimum(_problems(x, y, z, tl.load(frame + _FAR)), problem)
    counts = tl.zeros((ROWS,), tl.int32)
    bits = tl.zeros((ROWS,), tl.int32)
    if PERIODIC:
        candidates = _count_candidates(frame)
        for index in range(tl.where(problem == 0, candidates, 0)):
            ex, ey, ez, _a, _b, _c = _candidate(x, y, z, index, frame, box)
            is_near = _is_near(ex, ey, ez, points, atoms, radius, COLUMNS).to(tl.int32)
            counts += is_near
            bits |= is_near << index
        if (problem == 0) & (candidates == 0):
            wx, wy, wz, _wa, _wb, _wc = _wrap(x, y, z, box)
            key = tl.where(problems == 0, -1, tl.full((ROWS,), _NONE, tl.int64))
            while tl.min(key, 0) != _NONE:
                key = _next_key(wx, wy, wz, key, points, starts, box, atoms, radius)
                counts += (key != _NONE).to(tl.int32)
    else:
        counts = _is_near(x, y, z, points, atoms, radius, COLUMNS).to(tl.int32)
    tl.store(found + 2 * rows, counts, is_row)
    tl.store(found + 2 * rows + 1, bits, is_row)
    problem = tl.min(problems, 0)
    total = tl.sum(tl.where(is_row, counts, 0).to(tl.int64), 0)
    tl.store(totals + tl.program_id(0), tl.where(problem < 0, problem, total))


@triton.jit
def _store_image(
    images: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    mask: tl.tensor,
) -> None:
    tl.store(images + 4 * slots, rows, mask)
    tl.store(images + 4 * slots + 1, a, mask)
    tl.store(images + 4 * slots + 2, b, mask)
    tl.store(images + 4 * slots + 3, c, mask)


@triton.jit
def _add_up(totals: tl.tensor) -> tl.tuple:
    """Give the total of the programs before this one, and that of all or the code of a problem."""
    before = tl.zeros((_TOTALS,), tl.int64)
    whole, least = before, before
    for first in range(0, tl.num_programs(0), _TOTALS):
        blocks = first + tl.arange(0, _TOTALS)
        each = tl.load(totals + blocks, blocks < tl.num_programs(0), 0)
        before += tl.where(blocks < tl.program_id(0), each, 0)
        whole += each
        least = tl.minimum(least, each)
    problem = tl.min(least, 0)
    return tl.sum(before, 0), tl.where(problem < 0, problem, tl.sum(whole, 0))


@kernel
def _write_images(
    others: tl.tensor,
    num_others: tl.tensor,
    frame: tl.tensor,
    points: tl.tensor,
    starts: tl.tensor,
    box: tl.tensor,
    atoms: tl.tensor,
    cutoff: tl.float64,
    found: tl.tensor,
    totals: tl.tensor,
    images: tl.tensor,
    room: tl.tensor,
    count: tl.tensor,
    penalty: tl.tensor,
    ROWS: tl.constexpr,
    PERIODIC: tl.constexpr,
) -> None:
    """Write the images in the order of their rows, and the padding. Bad input gives no image."""
    block = tl.program_id(0)
    rows = block * ROWS + tl.arange(0, ROWS)
    counts = tl.load(found + 2 * rows, rows < num_others, 0).to(tl.int64)
    bits = tl.load(found + 2 * rows + 1, rows < num_others, 0)
    x, y, z = _from_center(others, tl.minimum(rows, num_others - 1), frame)
    own = tl.load(totals + block)
    if (own <= 0) & (block * ROWS > room):
        return
    before, total = _add_up(totals)
    if block == 0:
        tl.store(count, total)
        tl.store(penalty, ((total < 0) | (total > room)).to(tl.int64) * _PENALTY)
    for first in range(block * ROWS, room, tl.num_programs(0) * ROWS):
        spare = first + tl.arange(0, ROWS)
        _store_image(images, spare, -1, -1, -1, -1, (spare >= total) & (spare < room))
    if (own <= 0) | (total < 0):
        return

    slots = before + tl.cumsum(counts, 0) - counts
    if PERIODIC:
        candidates = _count_candidates(frame)
        for index in range(candidates):
            _x, _y, _z, a, b, c = _candidate(x, y, z, index, frame, box)
            is_near = (bits >> index) & 1
            _store_image(images, slots, rows, a, b, c, (is_near != 0) & (slots < room))
            slots += is_near
        if candidates == 0:
            radius = tl.full((), cutoff, tl.float64).to(points.dtype.element_ty)
            wx, wy, wz, wa, wb, wc = _wrap(x, y, z, box)
            key = tl.full((ROWS,), -1, tl.int64)
            for turn in range(tl.max(counts, 0)):
                key = _next_key(wx, wy, wz, key, points, starts, box, atoms, radius)
                ka, kb = key % _SPAN - _REACH + wa, key // _SPAN % _SPAN - _REACH + wb
                kc = key // _SPAN // _SPAN - _REACH + wc
                fits = (turn < counts) & (slots + turn < room)
                _store_image(images, slots + turn, rows, ka, kb, kc, fits)
    else:
        _store_image(images, slots, rows, 0, 0, 0, (counts > 0) & (slots < room))
