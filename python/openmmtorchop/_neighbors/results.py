"""The tuples that a neighbor search returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._torch_internals import name_for_export


class Neighbors(NamedTuple):
    """A list of ``P`` pairs sorted by first atom: the real ones, then padding.

    Attributes:
        edge_index: ``[2, P]`` int64, the atoms ``i`` and ``j`` of each pair. Padding has valid
            indices.
        vectors: ``[P, 3]``, ``positions[j] - positions[i] + shifts @ box``. Padding is a constant
            vector as long as the cutoff.
        shifts: ``[P, 3]``, whole numbers of box vectors, in the dtype of the positions.
        mask: ``[P]`` bool, true for a real pair.
        num_pairs: 0-d int64, the number of pairs within the cutoff. It exceeds ``P`` if the list
            overflowed, and is negative if a GPU found the input invalid.
    """

    edge_index: Tensor
    vectors: Tensor
    shifts: Tensor
    mask: Tensor
    num_pairs: Tensor


class Pairs(NamedTuple):
    """The fields of `Neighbors` that carry no gradient."""

    edge_index: Tensor
    shifts: Tensor
    mask: Tensor
    num_pairs: Tensor


def allocate(positions: Tensor, length: int | torch.SymInt, vectors: bool = True) -> Neighbors:
    """Make an unwritten list like `positions`, with or without room for `vectors`."""
    return Neighbors(
        positions.new_empty((2, length), dtype=torch.int64),
        positions.new_empty((length if vectors else 0, 3)),
        positions.new_empty((length, 3)),
        positions.new_empty((length,), dtype=torch.bool),
        positions.new_empty((), dtype=torch.int64),
    )


def without_vectors(neighbors: Neighbors) -> Pairs:
    return Pairs(neighbors.edge_index, neighbors.shifts, neighbors.mask, neighbors.num_pairs)


# Saved programs hold these names, so they must not change.
name_for_export(Neighbors, "openmmtorchop.Neighbors")
name_for_export(Pairs, "openmmtorchop.Pairs")
