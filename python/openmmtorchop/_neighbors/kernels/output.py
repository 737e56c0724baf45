"""Writing pairs and padding from inside a kernel.

`out` is the tuple ``(edge_index, vectors, shifts, mask, length, keep_vectors)``.
"""

import triton
import triton.language as tl

_COUNTS_PER_STEP = tl.constexpr(1024)


@triton.jit
def first_slots(counts: tl.tensor, i: tl.tensor, n: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Return where the pairs of this program's atoms start, and the total or an error code.

    Each program sums every count in `dtype`, which for few atoms is faster than another launch.
    """
    own = tl.load(counts + i, i < n, 0)
    before = tl.zeros((), dtype)
    total = tl.zeros((), dtype)
    code = tl.zeros((), tl.int32)
    for step in range(0, n, _COUNTS_PER_STEP):
        atom = step + tl.arange(0, _COUNTS_PER_STEP)
        count = tl.load(counts + atom, atom < n, 0)
        before += tl.sum(tl.where(atom < tl.program_id(0) * i.shape[0], count, 0).to(dtype))
        total += tl.sum(count.to(dtype))
        code = tl.minimum(code, tl.min(count))
    return before + (tl.cumsum(own, 0) - own), tl.where(code < 0, code, total).to(tl.int64)


@triton.jit
def store_pairs(
    out: tl.tuple,
    slot: tl.tensor,
    valid: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    vector: tl.tuple,
    shift: tl.tuple,
) -> None:
    edge_index, vectors, shifts, _, length, keep_vectors = out
    tl.store(edge_index + slot, i.to(tl.int64), valid)
    tl.store(edge_index + length + slot, j.to(tl.int64), valid)
    for axis in tl.static_range(3):
        tl.store(shifts + 3 * slot + axis, shift[axis], valid)
    if keep_vectors:
        for axis in tl.static_range(3):
            tl.store(vectors + 3 * slot + axis, vector[axis], valid)


@triton.jit
def finish_slots(
    out: tl.tuple,
    first: tl.tensor,
    total: tl.tensor,
    n: tl.tensor,
    padding: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """Write the mask of `SLOTS` slots, and padding in those past the `total` pairs found."""
    _, vectors, _, mask, length, _ = out
    slot = first + tl.arange(0, SLOTS).to(tl.int64)
    tl.store(mask + slot, slot < total, slot < length)
    if first + SLOTS > total:
        dtype: tl.constexpr = vectors.dtype.element_ty
        i = ((first % n).to(tl.int32) + tl.arange(0, SLOTS)) % n
        j = tl.where(i + 1 == n, 0, i + 1)
        zero = tl.zeros((SLOTS,), dtype)
        blank = zero + tl.where(total < 0, float("nan"), 0.0).to(dtype)
        vector = blank + tl.full((), padding, tl.float64).to(dtype), blank, blank
        store_pairs(out, slot, (slot >= total) & (slot < length), i, j, vector, (zero, zero, zero))
