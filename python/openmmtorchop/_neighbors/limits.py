"""What a search refuses, and the negative counts by which a GPU reports it."""

import math

import torch
from torch import Tensor

# Where several apply, the lowest code is reported.
TOO_FAR = -1
BAD_POSITIONS = -2
TOO_MANY_IMAGES = -3
BAD_BOX = -4

# A box is singular below this ratio of its volume to the product of its edge lengths.
MIN_RELATIVE_VOLUME = 1e-12
# These two bound the time of a search: the images of one atom that can be within the cutoff of
# another, and the pairs to test if the atoms fill the box evenly.
MAX_IMAGES = 2**17
MAX_CANDIDATES = 2**36
# Box lengths from the origin to an atom. The cell list holds a shift in 21 bits.
MAX_WRAPS = 2**18
# Indices are 32 bits wide inside the kernels.
MAX_ATOMS = 2**28

_PROBLEMS = {
    TOO_FAR: (
        f"an atom is more than {MAX_WRAPS} box lengths from the origin. Check that the simulation "
        "has not blown up, and that the positions and the box are in the same unit"
    ),
    BAD_POSITIONS: (
        "a position is NaN or infinite. Check that the simulation has not blown up: minimize the "
        "energy first, or take a shorter time step"
    ),
    TOO_MANY_IMAGES: (
        "the cutoff spans too many periodic images of the box. Check that the cutoff and the box "
        "are in the same unit, and reduce a box that is strongly skewed or nearly singular"
    ),
    BAD_BOX: (
        "the box is singular or not finite. Give three independent vectors as its rows, or "
        "box=None for a system that is not periodic"
    ),
}


def invalid_input(code: int, detail: str = "") -> ValueError:
    """Make the error for a negative count. `detail` is a sentence with the offending value."""
    problem = _PROBLEMS.get(code, f"the search returned the unknown code {code}")
    return ValueError(f"Cannot build the neighbor list: {problem}. {detail}".rstrip())


def check_count(count: int) -> None:
    """Raise the ValueError that a negative ``num_pairs`` stands for."""
    if count < 0:
        raise invalid_input(count)


def check_memory(pairs: float, bytes_per_pair: int, memory: int, device: torch.device) -> None:
    """Raise MemoryError if a list is larger than the `memory` bytes that `device` has."""
    if pairs * bytes_per_pair > memory:
        raise MemoryError(
            f"A neighbor list of {pairs:.3g} pairs needs {pairs * bytes_per_pair / 2**30:.3g} GiB, "
            f"but {device} has {memory / 2**30:.3g} GiB. Lower the cutoff or max_pairs, and check "
            "that the cutoff is in the unit of the positions and that the atoms do not coincide."
        )


def check_arguments(
    positions: Tensor, cutoff: float, box: Tensor | None, max_pairs: int | None
) -> None:
    """Check all that is known without reading a tensor's values."""
    if not isinstance(positions, Tensor):
        raise TypeError(f"positions must be a torch.Tensor, got {type(positions).__name__}.")
    if positions.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"positions must be float32 or float64, got {positions.dtype}.")
    if positions.ndim != 2 or positions.shape[1] != 3:
        raise ValueError(f"positions must have shape (n, 3), got {tuple(positions.shape)}.")
    if not 0 < cutoff < math.inf:
        raise ValueError(f"cutoff must be positive and finite, got {cutoff}.")
    if max_pairs is not None and max_pairs < 0:
        raise ValueError(f"max_pairs must be None or at least 0, got {max_pairs}.")
    if box is None:
        return
    if not isinstance(box, Tensor):
        raise TypeError(f"box must be a torch.Tensor or None, got {type(box).__name__}.")
    if box.shape != (3, 3):
        raise ValueError(
            f"box must have shape (3, 3), with the vectors as rows, got {tuple(box.shape)}."
        )
    if box.device != positions.device:
        raise ValueError(
            f"box is on {box.device} but positions are on {positions.device}. "
            "Move them to one device."
        )
