"""The modules that `register_ani` registers.

Saved Systems name these classes by their import path and hold their state. Neither may change
in a way that an older file cannot follow.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import dispatch
from .inputs import Atoms, Basis, Networks, Pairs

if TYPE_CHECKING:
    from openmmtorchop._neighbors import Neighbors

_STATE_VERSION = 1
_KJ_PER_MOL_PER_HARTREE = 2625.4996394799


class AniPotential(nn.Module):
    """An ANI ensemble for one system, in angstrom and hartree, without self energies.

    `species` has an index into the first axis of the weights for each atom. `constants` has the
    floats of `Basis`, and `radial_shifts`, `angular_shifts` and `section_angles` as lists.
    `weights` and `biases` are those of `Networks`. These four arguments are all that is saved.
    """

    species: Tensor
    order: Tensor
    counts: Tensor
    radial_shifts: Tensor
    angular_shifts: Tensor
    sections: Tensor

    def __init__(
        self,
        species: list[int],
        constants: dict[str, Any],
        weights: list[Tensor],
        biases: list[Tensor],
    ) -> None:
        super().__init__()
        self.constants = constants
        self.weights = _frozen(weights)
        self.biases = _frozen(biases)
        self.transposed_weights = _frozen([weight.mT for weight in weights[:-1]])

        like = weights[0]
        indices = torch.tensor(species, device=like.device)
        angles = torch.tensor(constants["section_angles"], dtype=torch.float64)
        self.register_buffer("species", indices)
        self.register_buffer("order", indices.argsort(stable=True))
        self.register_buffer("counts", indices.bincount(minlength=len(like)))
        self.register_buffer("radial_shifts", like.new_tensor(constants["radial_shifts"]))
        self.register_buffer("angular_shifts", like.new_tensor(constants["angular_shifts"]))
        self.register_buffer("sections", torch.stack([angles.cos(), angles.sin()]).to(like))

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _STATE_VERSION,
            "species": self.species.tolist(),
            "constants": self.constants,
            "weights": list(self.weights),
            "biases": list(self.biases),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _STATE_VERSION:
            raise ValueError(
                f"This ANI model was saved in format {state['version']}, and this release reads "
                f"formats up to {_STATE_VERSION}. Upgrade openmm-torchop."
            )
        AniPotential.__init__(
            self, state["species"], state["constants"], state["weights"], state["biases"]
        )

    def backend_inputs(self) -> tuple[Atoms, Basis, Networks]:
        """Return the model in the form that the backends take."""
        basis = Basis(
            self.radial_shifts,
            self.angular_shifts,
            self.sections,
            self.constants["radial_cutoff"],
            self.constants["radial_eta"],
            self.constants["angular_cutoff"],
            self.constants["angular_eta"],
            self.constants["zeta"],
        )
        networks = Networks(list(self.weights), list(self.biases), list(self.transposed_weights))
        return Atoms(self.species, self.order, self.counts), basis, networks

    def forward(self, positions: Tensor, neighbors: Neighbors) -> dict[str, Tensor]:
        _check_atom_count(positions, self.species)
        pairs = Pairs(neighbors.edge_index, neighbors.vectors.detach(), neighbors.mask)
        energies, forces = dispatch.evaluate(pairs, *self.backend_inputs())
        outputs = {"energy": energies.mean(), "forces": forces}
        if len(energies) > 1:
            outputs["energy_std"] = energies.std() * _KJ_PER_MOL_PER_HARTREE
        return outputs


class TorchaniPotential(nn.Module):
    """A torchani model that `AniPotential` cannot stand in for, run through torchani itself."""

    atomic_numbers: Tensor

    def __init__(self, model: nn.Module, atomic_numbers: list[int]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("atomic_numbers", torch.tensor(atomic_numbers))

    def forward(self, positions: Tensor, box: Tensor | None = None) -> dict[str, Tensor]:
        _check_atom_count(positions, self.atomic_numbers)
        periodic = None if box is None else torch.ones(3, dtype=torch.bool, device=box.device)
        result = self.model((self.atomic_numbers[None], positions[None]), box, periodic)
        outputs = {"energy": result.energies[0]}
        if hasattr(result, "atomic_charges"):
            outputs["charges"] = result.atomic_charges[0]
        return outputs


def _frozen(tensors: list[Tensor]) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(t.contiguous(), requires_grad=False) for t in tensors)


def _check_atom_count(positions: Tensor, per_atom: Tensor) -> None:
    # The kernels index with the neighbor list unchecked, so this also guards their memory.
    if len(positions) != len(per_atom):
        raise ValueError(
            f"This ANI model was registered for {len(per_atom)} atoms, but the force acts on "
            f"{len(positions)}. Select its atoms with TorchOpForce.setParticles()."
        )
