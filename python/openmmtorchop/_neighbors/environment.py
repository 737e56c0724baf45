"""The images of other particles that lie within a cutoff of a model's own.

A selection is `[M, 4]` int64: for each image the particle's row, and the three box vectors that are
added to it. Padding is -1. Pairs within the environment are never looked at.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._torch_internals import name_for_export
from . import limits
from .cuda import why_no_kernels
from .images import in_space

# The host looks at this many pairs at a time.
_CHUNK = 2**18


class Environment(NamedTuple):
    """``M`` images of the environment's particles, in no fixed order, and then padding.

    Attributes:
        positions: ``[M, 3]``, in the frame and the unit of the model's own positions. Padding lies
            beyond the cutoff of all of those.
        charges: ``[M]``, in elementary charges. Padding has none.
        mask: ``[M]`` bool, true for a real image.
    """

    positions: Tensor
    charges: Tensor
    mask: Tensor


# Saved programs hold this name, so it must not change.
name_for_export(Environment, "openmmtorchop.Environment")


def select_images(
    positions: Tensor,
    others: Tensor,
    box: Tensor | None,
    cutoff: float,
    room: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Give a selection of the length `room`, the number of images, and a penalty.

    The number may be more than `room`, and is negative for bad input. In both cases the penalty is
    `limits.PENALTY`, and else 0. The tensors are float64, and the box is in OpenMM's reduced form.
    On a GPU distances are compared in `dtype`, and the host does not wait.
    """
    if len(others) == 0:
        images = positions.new_full((room, 4), -1, dtype=torch.int64)
        return images, images.new_zeros(()), images.new_zeros(())
    if positions.is_cuda and not why_no_kernels():
        from .kernels.environment import select

        tensors = (positions, others, positions if box is None else box)
        mine, theirs, cell = (tensor.detach().contiguous() for tensor in tensors)
        return select(mine, theirs, cell, box is not None, cutoff, room, dtype)
    arrays = positions.numpy(force=True), others.numpy(force=True)
    found, count = _select_on_host(*arrays, None if box is None else box.numpy(force=True), cutoff)
    table = np.full((room, 4), -1)
    table[: len(found)] = found[:room]
    images = torch.from_numpy(table).to(positions.device)
    penalty = 0 if 0 <= count <= room else limits.PENALTY
    return images, images.new_tensor(count), images.new_tensor(penalty)


def _select_on_host(
    positions: np.ndarray, others: np.ndarray, box: np.ndarray | None, cutoff: float
) -> tuple[np.ndarray, int]:
    nothing = np.empty((0, 4), np.int64)
    if not (np.isfinite(positions).all() and np.isfinite(others).all()):
        return nothing, limits.BAD_POSITIONS
    if (
        box is not None
        and (2 * cutoff // box.diagonal() + 1).prod() > limits.MAX_ENVIRONMENT_IMAGES
    ):
        return nothing, limits.TOO_MANY_IMAGES
    # First the images that are near the model as a whole, unless its particles lie boxes apart.
    center = (positions.min(0) + positions.max(0)) / 2
    radius = np.linalg.norm(positions - center, axis=1).max() + cutoff
    if box is None or radius < box.diagonal().min():
        candidates = _near(center[None], others, box, radius * limits.CELL_MARGIN)
        points = others[candidates[:, 0]] + (0 if box is None else candidates[:, 1:] @ box)
        found = candidates[_near(positions, points, None, cutoff)[:, 0]]
    else:
        found = _near(positions, others, box, cutoff)
    return found, len(found)


def _near(
    positions: np.ndarray, others: np.ndarray, box: np.ndarray | None, cutoff: float
) -> np.ndarray:
    """List the images from all distances."""
    parts, step = [np.empty((0, 4), np.int64)], max(_CHUNK // len(positions), 1)
    for first in range(0, len(others), step):
        vectors = others[first : first + step, None] - positions
        if box is None:
            rows = np.flatnonzero((_squares(vectors) < cutoff**2).any(1))
            parts.append(np.pad(first + rows[:, None], ((0, 0), (0, 3))))
            continue
        for offsets in itertools.product(*(range(int(2 * cutoff / a) + 1) for a in box.diagonal())):
            moved, shifts = vectors.copy(), np.empty_like(vectors)
            # The box is lower triangular, so each axis in turn limits the multiples of one vector.
            for axis in (2, 1, 0):
                lowest = np.ceil((-cutoff - moved[..., axis]) / box[axis, axis])
                shifts[..., axis] = lowest + offsets[axis]
                moved += shifts[..., axis, None] * box[axis]
            rows, columns = np.nonzero(_squares(moved) < cutoff**2)
            parts.append(np.column_stack([first + rows, shifts[rows, columns]]).astype(np.int64))
    found = np.concatenate(parts)
    return found if box is None or len(positions) == 1 else np.unique(found, axis=0)


def _squares(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ijk,ijk->ij", vectors, vectors))


def environment_of(
    images: Tensor,
    positions: Tensor,
    others: Tensor,
    charges: Tensor,
    box: Tensor | None,
    cutoff: float,
) -> Environment:
    """Look up a selection, in the dtype of `positions` and with a gradient to `others`."""
    mask, rows = images[:, 0] >= 0, images[:, 0].clamp(min=0)
    # Padding is spread out, for a model that takes distances within the environment.
    steps = torch.arange(len(images), dtype=others.dtype, device=others.device)[:, None]
    far = positions.detach().amax(0).to(others.dtype) + cutoff * (2 + steps / len(images))
    if len(others) == 0:
        return Environment(far.to(positions.dtype), positions.new_zeros(len(images)), mask)
    points = others.index_select(0, rows)
    if box is not None:
        points = points + in_space(images[:, 1:].to(others.dtype), box)
    return Environment(
        torch.where(mask[:, None], points, far).to(positions.dtype),
        torch.where(mask, charges.index_select(0, rows), 0).to(positions.dtype),
        mask,
    )
