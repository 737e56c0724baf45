"""Models whose own cost is small and known, in nm and kJ/mol. The weights are seeded and random."""

from typing import Any

import torch
from torch import Tensor, nn

RADIUS_NM = 0.5


def trivial(positions: Tensor) -> Tensor:
    return (positions**2).sum()


class Network(nn.Module):
    """Three layers of message passing between all pairs, or over a neighbor list."""

    def __init__(self, atoms: int, width: int = 64, basis: int = 16) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Parameter(torch.randn(atoms, width))
        self.centers = nn.Parameter(torch.linspace(0, RADIUS_NM, basis))
        self.filters = nn.ModuleList(nn.Linear(basis, width) for _ in range(3))
        self.updates = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(3)
        )
        self.readout = nn.Linear(width, 1)

    def forward(self, positions: Tensor, neighbors: Any = None) -> Tensor:
        vectors = positions[:, None] - positions if neighbors is None else neighbors.vectors
        distances = ((vectors**2).sum(-1, keepdim=True) + 1e-6).sqrt()
        envelope = (1 - (distances / RADIUS_NM).clamp(max=1) ** 2) ** 2
        expansion = torch.exp(-500 * (distances - self.centers) ** 2)
        features = self.features
        for filter, update in zip(self.filters, self.updates, strict=True):
            weights = filter(expansion) * envelope
            if neighbors is None:
                messages = (weights * features).sum(1)
            else:
                first, second = neighbors.edge_index
                messages = torch.zeros_like(features).index_add(
                    0, first, weights * features[second]
                )
            features = features + update(messages / 10)
        return self.readout(features).sum()
