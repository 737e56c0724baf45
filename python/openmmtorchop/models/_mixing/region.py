"""Read the atoms that a user gives to `createMixedSystem`."""

from __future__ import annotations

import operator
from typing import Any

import openmm


def region_of(atoms: list[Any], system: openmm.System) -> list[int]:
    """Give plain indices. OpenMM-ML looks them up in sets, where a tensor equals nothing."""
    indices = [_index(atom, system.getNumParticles()) for atom in atoms]
    # OpenMM-ML removes constraints afterwards, by the user's own objects.
    if not set(atoms).issuperset(indices) and _has_constraints(system, set(indices)):
        raise TypeError(
            f"The atoms are of type {type(atoms[0]).__name__}, with which OpenMM-ML cannot find "
            "the constraints among them. Pass a list of integers, such as atoms.tolist()."
        )
    return indices


def _index(atom: Any, count: int) -> int:
    try:
        index = operator.index(atom)
    except TypeError:
        raise TypeError(
            f"The atoms hold {atom!r}. They must be integers, such as each atom.index."
        ) from None
    if not 0 <= index < count:
        raise ValueError(f"The atoms hold {index}, but the System has particles 0 to {count - 1}.")
    return index


def _has_constraints(system: openmm.System, region: set[int]) -> bool:
    constraints = map(system.getConstraintParameters, range(system.getNumConstraints()))
    return any(first in region and second in region for first, second, _ in constraints)
