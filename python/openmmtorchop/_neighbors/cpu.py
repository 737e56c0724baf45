"""The search on the host, through vesin."""

import os

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import limits
from .results import Pairs

Array = NDArray[np.float64]

# vesin's arrays, our copies of them and the vectors are all alive at the peak.
_BYTES_PER_PAIR = 128


def search(
    positions: Tensor, cutoff: float, box: Tensor | None, max_pairs: int | None, half: bool
) -> Pairs:
    """Find the pairs in float64, and return them on the CPU."""
    import vesin

    points = positions.cpu().double().numpy()
    cell = None if box is None else box.cpu().double().numpy()
    check_values(points, cutoff, cell)
    _check_memory(max_pairs or 0)
    if len(points) == 0:
        return _padded(np.empty((0, 2)), np.empty((0, 3)), positions, max_pairs)
    calculator = vesin.NeighborList(
        cutoff=cutoff, full_list=not half, sorted=True, n_threads=torch.get_num_threads()
    )
    indices, shifts = calculator.compute(
        points, np.zeros((3, 3)) if cell is None else cell, cell is not None, "PS", copy=False
    )
    return _padded(indices, shifts, positions, max_pairs)


def check_values(points: Array, cutoff: float, cell: Array | None) -> None:
    """Raise for the input to which the kernels answer with a negative count."""
    if cell is not None:
        with np.errstate(all="ignore"):
            volume = abs(np.linalg.det(cell))
            edges = np.linalg.norm(cell, axis=1).prod()
        if not limits.MIN_RELATIVE_VOLUME * edges < volume < np.inf:
            raise limits.invalid_input(limits.BAD_BOX, f"The box is {cell.tolist()}.")
        inverse = np.linalg.inv(cell)
        spans = 2 * cutoff * np.linalg.norm(inverse, axis=0)
        if (
            np.floor(spans + 1).prod() > limits.MAX_IMAGES
            or len(points) ** 2 * spans.prod() > limits.MAX_CANDIDATES
        ):
            detail = f"The cutoff is {cutoff} and the box of {len(points)} atoms {cell.tolist()}."
            raise limits.invalid_input(limits.TOO_MANY_IMAGES, detail)
    _check_atoms(np.isfinite(points), points, limits.BAD_POSITIONS)
    if cell is not None:
        _check_atoms(abs(points @ inverse) <= limits.MAX_WRAPS, points, limits.TOO_FAR)


def _check_atoms(valid: NDArray[np.bool_], points: Array, code: int) -> None:
    if not valid.all():
        atom = valid.all(axis=1).argmin()
        raise limits.invalid_input(code, f"Atom {atom} is at {points[atom].tolist()}.")


def _check_memory(pairs: float) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits.check_memory(pairs, _BYTES_PER_PAIR, memory, torch.device("cpu"))


def _padded(
    indices: NDArray[np.generic], shifts: NDArray[np.generic], like: Tensor, max_pairs: int | None
) -> Pairs:
    """Copy the pairs into a list of length `max_pairs`."""
    count = len(indices)
    length = count if max_pairs is None else max_pairs
    kept = min(count, length)
    slots = np.arange(length)
    edge_index = np.empty((2, length), dtype=np.int64)
    edge_index[:, :kept] = indices[:kept].T
    edge_index[:, kept:] = (slots[kept:] + np.array([[0], [1]])) % max(len(like), 1)
    all_shifts = torch.zeros((length, 3), dtype=like.dtype, device="cpu")
    all_shifts.numpy()[:kept] = shifts[:kept]
    return Pairs(
        torch.from_numpy(edge_index),
        all_shifts,
        torch.from_numpy(slots < kept),
        torch.tensor(count, device="cpu"),
    )
