"""What a search refuses, and the negative counts by which a GPU reports it."""

import torch

# Where several apply, the lowest code is reported.
TOO_MANY_PAIRS = -1
TOO_FAR = -2
BAD_POSITIONS = -3
TOO_MANY_IMAGES = -4
BAD_BOX = -5
# Added to a count of pairs, or to a code, this exceeds any capacity.
PENALTY = 2**62

# A box is singular below this ratio of its volume to the product of its edge lengths.
MIN_RELATIVE_VOLUME = 1e-12
# These two bound the time of a search: the images of one atom that can be within the cutoff of
# another, and the pairs to test among the atoms of one cell and their images.
MAX_IMAGES = 2**17
MAX_CANDIDATES = 2**33
# The same for an environment, whose selection takes a round for each image that it finds.
MAX_ENVIRONMENT_IMAGES = 2**10
# Box lengths from the origin to an atom. Up to here float32 rounds and holds every shift exactly.
MAX_WRAPS = 2**21
# Indices are 32 bits wide inside the kernels.
MAX_ATOMS = 2**28
# Cells along one axis. Without a box, the grid has this many, centered on the origin.
MAX_CELLS = 2**29
# Cells are wider than the cutoff by this factor, so that rounding cannot hide a pair.
CELL_MARGIN = 1.0001

_PROBLEMS = {
    TOO_MANY_PAIRS: (
        "so many atoms or images lie within one cutoff that the list cannot fit in memory. Check "
        "that the cutoff is in the unit of the positions and that the atoms do not coincide, and "
        "reduce a box that is strongly skewed"
    ),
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
