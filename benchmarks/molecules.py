"""The molecules that benchmarks and tests run on."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from openmm.app import Element

_DATA = Path(__file__).parent / "data"


def paclitaxel() -> tuple[list[int], NDArray[np.float64]]:
    """Return the atomic numbers and the positions, `[113, 3]` in angstrom, of C47H51NO14."""
    rows = [line.split() for line in (_DATA / "paclitaxel.xyz").read_text("utf-8").splitlines()[2:]]
    atomic_numbers = [Element.getBySymbol(row[0]).atomic_number for row in rows]
    return atomic_numbers, np.array([row[1:] for row in rows], dtype=np.float64)
