"""Atomic numbers from what users have at hand, checked against what a model knows."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from typing import Any

from openmm.app import Element, Topology


def atomic_numbers_of(atomic_numbers_or_topology: Topology | Iterable[Any]) -> list[int]:
    """Return one atomic number per atom of a Topology, a sequence, an array or a tensor."""
    source = atomic_numbers_or_topology
    if isinstance(source, Topology):
        numbers = [_number_of_atom(atom) for atom in source.atoms()]
    else:
        values = source.tolist() if hasattr(source, "tolist") else source
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(
                f"atomic_numbers is {source!r}. Pass a sequence of integers or a Topology."
            )
        numbers = [_checked_number(index, value) for index, value in enumerate(values)]
    if not numbers:
        raise ValueError("atomic_numbers is empty. A model needs at least one atom.")
    return numbers


def atomic_numbers_in(topology: Topology, particles: Iterable[int] | None) -> list[int]:
    """Return the atomic numbers of some atoms of a Topology, or of all of them."""
    if particles is None:
        return atomic_numbers_of(topology)
    atoms = list(topology.atoms())
    return atomic_numbers_of([_number_of_atom(atoms[index]) for index in particles])


def check_elements(numbers: Iterable[int], supported: Collection[int], model: str) -> None:
    """Raise ValueError if `numbers` holds an element that is not in `supported`."""
    unknown = sorted(set(numbers) - set(supported))
    if unknown:
        raise ValueError(
            f"This {model} model does not support {_symbols(unknown)}. It supports "
            f"{_symbols(sorted(supported))}. Use another model, or leave those atoms to a force "
            "field with TorchOpForce.setParticles()."
        )


def check_count(particles: int, atoms: int) -> None:
    """Raise ValueError unless a force hands a model as many particles as it was made for."""
    if particles != atoms:
        raise ValueError(
            f"The model was registered for {atoms} atoms, but the force acts on {particles} "
            "particles. Select the model's atoms with TorchOpForce.setParticles()."
        )


def _number_of_atom(atom: Any) -> int:
    if atom.element is None:
        raise ValueError(
            f"Atom {atom.index} ({atom.name}) of the Topology has no element. Pass the atomic "
            "numbers of the real atoms, and select them with TorchOpForce.setParticles()."
        )
    return int(atom.element.atomic_number)


def _checked_number(index: int, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"atomic_numbers[{index}] is {value!r}. Pass one integer per atom, or a Topology."
        ) from None
    if not 1 <= number <= 118:
        raise ValueError(f"atomic_numbers[{index}] is {number}. It must be from 1 to 118.")
    return number


def _symbols(numbers: Iterable[int]) -> str:
    def symbol(number: int) -> str:
        try:
            return str(Element.getByAtomicNumber(number).symbol)
        except KeyError:
            return f"Z={number}"

    return ", ".join(symbol(number) for number in numbers)
