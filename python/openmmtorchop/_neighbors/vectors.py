"""Differentiable pair vectors, in plain tensor operations that a compiler can fuse."""

import math

import torch
from torch import Tensor

from .results import Neighbors, Pairs


def padding_length(cutoff: float, dtype: torch.dtype) -> float:
    """Return the cutoff plus the few roundings by which a model's own norm may come out short."""
    return cutoff * (1 + 4 * torch.finfo(dtype).eps)


def with_vectors(
    pairs: Pairs, positions: Tensor, cutoff: float, box: Tensor | None = None
) -> Neighbors:
    """Add vectors to `pairs`, differentiable to any order in `positions` and `box`."""
    edge_index, shifts, mask, num_pairs = pairs
    if positions.shape[0] == 0:
        # Padding needs an atom to index.
        positions = torch.nn.functional.pad(positions, (0, 0, 0, 1))
    vectors = positions.index_select(0, edge_index[1]) - positions.index_select(0, edge_index[0])
    if box is not None:
        # A matrix product would not fuse, and TF32 or autocast would round the box.
        vectors = vectors + (shifts.unsqueeze(2) * box.to(positions.dtype)).sum(1)
    x_axis = (torch.arange(3, device=positions.device) == 0).to(positions.dtype)
    padding = (x_axis * padding_length(cutoff, positions.dtype)).masked_fill(
        num_pairs < 0, math.nan
    )
    vectors = torch.where(mask.unsqueeze(1), vectors, padding)
    return Neighbors(edge_index, vectors, shifts, mask, num_pairs)
