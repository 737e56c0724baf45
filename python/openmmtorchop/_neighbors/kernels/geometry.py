"""Box arithmetic inside a kernel. A vector is a tuple of three tensors, a matrix three vectors.

The box is read on the device at every launch, so it may change between replays of a CUDA graph.
"""

import triton
import triton.language as tl

from .. import limits

_TOO_MANY_PAIRS = tl.constexpr(limits.TOO_MANY_PAIRS)
_TOO_FAR = tl.constexpr(limits.TOO_FAR)
_BAD_POSITIONS = tl.constexpr(limits.BAD_POSITIONS)
_TOO_MANY_IMAGES = tl.constexpr(limits.TOO_MANY_IMAGES)
_BAD_BOX = tl.constexpr(limits.BAD_BOX)
_MIN_RELATIVE_VOLUME = tl.constexpr(limits.MIN_RELATIVE_VOLUME)
_MAX_IMAGES = tl.constexpr(limits.MAX_IMAGES)
_MAX_CANDIDATES = tl.constexpr(float(limits.MAX_CANDIDATES))
_MAX_WRAPS = tl.constexpr(limits.MAX_WRAPS)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def load_vector(rows: tl.tensor, index: tl.tensor, valid: tl.tensor) -> tl.tuple:
    first = rows + 3 * index
    return tl.load(first, valid, 0), tl.load(first + 1, valid, 0), tl.load(first + 2, valid, 0)


@triton.jit
def load_box(box: tl.tensor) -> tl.tuple:
    return (
        (tl.load(box), tl.load(box + 1), tl.load(box + 2)),
        (tl.load(box + 3), tl.load(box + 4), tl.load(box + 5)),
        (tl.load(box + 6), tl.load(box + 7), tl.load(box + 8)),
    )


@triton.jit
def cast(v: tl.tuple, dtype: tl.constexpr) -> tl.tuple:
    return v[0].to(dtype), v[1].to(dtype), v[2].to(dtype)


@triton.jit
def add(u: tl.tuple, v: tl.tuple) -> tl.tuple:
    return u[0] + v[0], u[1] + v[1], u[2] + v[2]


@triton.jit
def subtract(u: tl.tuple, v: tl.tuple) -> tl.tuple:
    return u[0] - v[0], u[1] - v[1], u[2] - v[2]


@triton.jit
def _scale(v: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return v[0] * factor, v[1] * factor, v[2] * factor


@triton.jit
def dot(u: tl.tuple, v: tl.tuple) -> tl.tensor:
    return tl.fma(u[2], v[2], tl.fma(u[1], v[1], u[0] * v[0]))


@triton.jit
def _cross(u: tl.tuple, v: tl.tuple) -> tl.tuple:
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]


@triton.jit
def to_cartesian(v: tl.tuple, box: tl.tuple) -> tl.tuple:
    a, b, c = box
    return dot(v, (a[0], b[0], c[0])), dot(v, (a[1], b[1], c[1])), dot(v, (a[2], b[2], c[2]))


@triton.jit
def to_fractional(v: tl.tuple, reciprocal: tl.tuple) -> tl.tuple:
    return dot(v, reciprocal[0]), dot(v, reciprocal[1]), dot(v, reciprocal[2])


@triton.jit
def invert(box: tl.tuple, cutoff: tl.tensor) -> tl.tuple:
    """Return, in float64, the reciprocal vectors, the cutoff in box heights along each axis, and
    the images of one atom that can be within the cutoff of another; then zero or an error code.
    """
    a, b, c = cast(box[0], tl.float64), cast(box[1], tl.float64), cast(box[2], tl.float64)
    volume = dot(a, _cross(b, c))
    edges = tl.sqrt(dot(a, a) * dot(b, b) * dot(c, c))
    regular = (tl.abs(volume) > edges * _MIN_RELATIVE_VOLUME) & (tl.abs(volume) < _INFINITY)
    factor = 1 / volume
    u, v, w = (
        _scale(_cross(b, c), factor),
        _scale(_cross(c, a), factor),
        _scale(_cross(a, b), factor),
    )
    reach = _scale((tl.sqrt(dot(u, u)), tl.sqrt(dot(v, v)), tl.sqrt(dot(w, w))), cutoff)
    images = tl.floor(2 * reach[0] + 1) * tl.floor(2 * reach[1] + 1) * tl.floor(2 * reach[2] + 1)
    code = tl.where(regular, tl.where(images <= _MAX_IMAGES, 0, _TOO_MANY_IMAGES), _BAD_BOX)
    return (u, v, w), reach, images, code


@triton.jit
def check_finite(position: tl.tuple) -> tl.tensor:
    return tl.where(_all_below(position, _INFINITY), 0, _BAD_POSITIONS)


@triton.jit
def check_near(fractional: tl.tuple) -> tl.tensor:
    return tl.where(_all_below(fractional, _MAX_WRAPS), 0, _TOO_FAR)


@triton.jit
def check_crowding(atoms: tl.tensor, images: tl.tensor) -> tl.tensor:
    atoms = atoms.to(tl.float32)
    return tl.where(atoms * atoms * images <= _MAX_CANDIDATES, 0, _TOO_MANY_PAIRS)


@triton.jit
def _all_below(v: tl.tuple, limit: tl.constexpr) -> tl.tensor:
    return (tl.abs(v[0]) < limit) & (tl.abs(v[1]) < limit) & (tl.abs(v[2]) < limit)
