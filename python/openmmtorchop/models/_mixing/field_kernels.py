"""The potential and the field of an environment at a region's atoms, and their gradient.

`coupling.py` has the plain form. Every sum is taken within one program, so results are repeatable.
"""

import triton
import triton.language as tl

from openmmtorchop._neighbors.kernels.launching import kernel


@triton.jit
def _point(
    pointer: tl.tensor, index: tl.tensor, origin: tl.tensor, unit: tl.float64, DTYPE: tl.constexpr
) -> tl.tuple:
    """Give a position in nm from the origin. Rounding the position itself would cost digits."""
    scale = tl.full((), unit, tl.float64)
    x = (tl.load(pointer + 3 * index) - tl.load(origin)) * scale
    y = (tl.load(pointer + 3 * index + 1) - tl.load(origin + 1)) * scale
    z = (tl.load(pointer + 3 * index + 2) - tl.load(origin + 2)) * scale
    return x.to(DTYPE), y.to(DTYPE), z.to(DTYPE)


@triton.jit
def _of_ball(squares: tl.tensor, radius: tl.float64) -> tl.tuple:
    """Give the potential, and twice in turn the slope of the last over minus the distance."""
    edge = tl.full((), radius, tl.float64).to(squares.dtype)
    is_inside = squares < edge * edge
    inverse = tl.rsqrt(tl.where(is_inside, edge * edge, squares))
    ratio = tl.where(is_inside, squares * inverse * inverse, 1.0)
    cube = inverse * inverse * inverse
    potential = inverse * (1.875 + ratio * (0.375 * ratio - 1.25))
    return potential, cube * (2.5 - 1.5 * ratio), 3 * cube * inverse * inverse


@triton.jit
def _terms(
    squares: tl.tensor, damping: tl.float64, cutoff: tl.float64, HAS_CUTOFF: tl.constexpr
) -> tl.tuple:
    potential, field, slope = _of_ball(squares, damping)
    if HAS_CUTOFF:
        first, second, third = _of_ball(squares, cutoff)
        is_near = squares < tl.full((), cutoff * cutoff, tl.float64).to(squares.dtype)
        potential = tl.where(is_near, potential - first, 0.0)
        field = tl.where(is_near, field - second, 0.0)
        slope = tl.where(is_near, slope - third, 0.0)
    return potential, field, slope


@kernel
def sum_fields(
    positions: tl.tensor,
    others: tl.tensor,
    charges: tl.tensor,
    potentials: tl.tensor,
    fields: tl.tensor,
    images: tl.tensor,
    unit: tl.float64,
    factor: tl.float64,
    damping: tl.float64,
    cutoff: tl.float64,
    HAS_CUTOFF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program serves one atom."""
    kind: tl.constexpr = fields.dtype.element_ty
    atom = tl.program_id(0)
    x, y, z = _point(positions, atom, positions, unit, kind)
    total = tl.zeros((BLOCK,), kind)
    fx, fy, fz = total, total, total
    for first in range(0, images, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        ox, oy, oz = _point(others, tl.minimum(rows, images - 1), positions, unit, kind)
        charge = tl.load(charges + rows, rows < images, 0.0).to(kind)
        dx, dy, dz = x - ox, y - oy, z - oz
        potential, field, _slope = _terms(dx * dx + dy * dy + dz * dz, damping, cutoff, HAS_CUTOFF)
        total += charge * potential
        fx, fy, fz = fx + charge * field * dx, fy + charge * field * dy, fz + charge * field * dz
    tl.store(potentials + atom, tl.sum(total, 0) * tl.full((), factor, tl.float64))
    tl.store(fields + 3 * atom, tl.sum(fx, 0))
    tl.store(fields + 3 * atom + 1, tl.sum(fy, 0))
    tl.store(fields + 3 * atom + 2, tl.sum(fz, 0))


@kernel
def sum_slopes(
    positions: tl.tensor,
    others: tl.tensor,
    charges: tl.tensor,
    by_potentials: tl.tensor,
    by_fields: tl.tensor,
    by_positions: tl.tensor,
    by_others: tl.tensor,
    atoms: tl.tensor,
    images: tl.tensor,
    unit: tl.float64,
    factor: tl.float64,
    damping: tl.float64,
    cutoff: tl.float64,
    HAS_CUTOFF: tl.constexpr,
    HAS_POTENTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    IMAGES: tl.constexpr,
) -> None:
    """The first programs serve one atom each, and the others `IMAGES` images."""
    tensors = positions, others, charges, by_potentials, by_fields
    settings = unit, factor, damping, cutoff
    program, scale = tl.program_id(0), tl.full((), unit, tl.float64)
    kind: tl.constexpr = by_fields.dtype.element_ty
    if program < atoms:
        ax = tl.zeros((BLOCK,), kind)
        ay, az = ax, ax
        for first in range(0, images, BLOCK):
            rows = first + tl.arange(0, BLOCK)
            x, y, z = _slopes(
                program, rows, atoms, images, tensors, settings, HAS_CUTOFF, HAS_POTENTIALS
            )
            ax, ay, az = ax + x, ay + y, az + z
        tl.store(by_positions + 3 * program, tl.sum(ax, 0) * scale)
        tl.store(by_positions + 3 * program + 1, tl.sum(ay, 0) * scale)
        tl.store(by_positions + 3 * program + 2, tl.sum(az, 0) * scale)
    else:
        own = (program - atoms) * IMAGES + tl.arange(0, IMAGES)
        bx = tl.zeros((IMAGES, BLOCK // IMAGES), kind)
        by, bz = bx, bx
        for begin in range(0, atoms, BLOCK // IMAGES):
            columns = begin + tl.arange(0, BLOCK // IMAGES)[None, :]
            u, v, w = _slopes(
                columns, own[:, None], atoms, images, tensors, settings, HAS_CUTOFF, HAS_POTENTIALS
            )
            bx, by, bz = bx - u, by - v, bz - w
        tl.store(by_others + 3 * own, tl.sum(bx, 1) * scale, own < images)
        tl.store(by_others + 3 * own + 1, tl.sum(by, 1) * scale, own < images)
        tl.store(by_others + 3 * own + 2, tl.sum(bz, 1) * scale, own < images)


@triton.jit
def _slopes(
    atom: tl.tensor,
    image: tl.tensor,
    atoms: tl.tensor,
    images: tl.tensor,
    tensors: tl.tuple,
    settings: tl.tuple,
    HAS_CUTOFF: tl.constexpr,
    HAS_POTENTIALS: tl.constexpr,
) -> tl.tuple:
    """Give each pair's gradient by the atom's position in nm, and 0 beyond either count."""
    positions, others, charges, by_potentials, by_fields = tensors
    unit, factor, damping, cutoff = settings
    kind: tl.constexpr = by_fields.dtype.element_ty
    i, j = tl.minimum(atom, atoms - 1), tl.minimum(image, images - 1)
    x, y, z = _point(positions, i, positions, unit, kind)
    ox, oy, oz = _point(others, j, positions, unit, kind)
    dx, dy, dz = x - ox, y - oy, z - oz
    _potential, field, slope = _terms(dx * dx + dy * dy + dz * dz, damping, cutoff, HAS_CUTOFF)
    pointer = by_fields + 3 * i
    gx, gy, gz = tl.load(pointer), tl.load(pointer + 1), tl.load(pointer + 2)
    along = slope * (gx * dx + gy * dy + gz * dz)
    if HAS_POTENTIALS:
        along += field * (tl.load(by_potentials + i) * tl.full((), factor, tl.float64).to(kind))
    charge = tl.where((atom < atoms) & (image < images), tl.load(charges + j).to(kind), 0.0)
    field, along = charge * field, charge * along
    return field * gx - along * dx, field * gy - along * dy, field * gz - along * dz
