"""The modules that `register_ani` registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from openmmtorchop._model.evaluator import Evaluator
from openmmtorchop._model.precision import unrounded

from .._centering import are_makers, centered
from .._molecules import ENERGIES, molecule_energies, read_molecules
from . import dispatch, torch_backend
from .inputs import Atoms, Basis, Networks, Pairs

if TYPE_CHECKING:
    from openmmtorchop._neighbors import Neighbors

_KJ_PER_MOL_PER_HARTREE = 2625.4996394799


_SCALARS = ("radial_cutoff", "radial_eta", "angular_cutoff", "angular_eta", "zeta")
_LISTS = ("radial_shifts", "angular_shifts", "section_angles")


class AniPotential(Evaluator):
    """An ANI ensemble for one system, in angstrom and hartree, without self energies.

    The settings are the floats of `Basis`, and the lists `radial_shifts`, `angular_shifts` and
    `section_angles`. The tensors are `weights.N` and `biases.N` for each layer, as in `Networks`,
    and `species`, which has an index into their first axis for each atom. For several molecules
    there are also the tensor `molecules` and the setting `molecule_offsets`.
    """

    family = "ani"
    version = 1
    per_atom = ("species", "molecules")

    weights: nn.Module
    biases: nn.Module
    species: Tensor
    molecules: Tensor | None
    molecule_offsets: Tensor
    order: Tensor
    counts: Tensor
    radial_shifts: Tensor
    angular_shifts: Tensor
    sections: Tensor
    _may_use_kernels = True

    def __init__(self, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__(settings, tensors)
        like = self._check()
        read_molecules(self, len(self.species))
        self._layers = tuple(map(str, range(len(list(self.weights.parameters())))))
        angles = torch.tensor(settings["section_angles"], dtype=torch.float64)
        derived = {
            "order": self.species.argsort(stable=True),
            "counts": self.species.bincount(minlength=len(like)),
            "radial_shifts": like.new_tensor(settings["radial_shifts"]),
            "angular_shifts": like.new_tensor(settings["angular_shifts"]),
            "sections": torch.stack([angles.cos(), angles.sin()]).to(like),
        }
        for name, tensor in derived.items():
            self.register_buffer(name, tensor, persistent=False)

    @classmethod
    def of(
        cls,
        species: list[int],
        constants: dict[str, Any],
        weights: list[Tensor],
        biases: list[Tensor],
    ) -> AniPotential:
        tensors = {f"weights.{layer}": weight for layer, weight in enumerate(weights)}
        tensors |= {f"biases.{layer}": bias for layer, bias in enumerate(biases)}
        return cls(constants, tensors | {"species": torch.tensor(species, device="cpu")})

    def _check(self) -> Tensor:
        """Check all that the kernels index with, and return the first layer's weights."""
        for key in (*_SCALARS, *_LISTS):
            value: Any = self.settings.get(key)
            if key in _SCALARS:
                is_valid = _is_number(value) and value > 0
            else:
                is_valid = isinstance(value, list) and bool(value) and all(map(_is_number, value))
            if not is_valid:
                raise ValueError(f"the setting {key!r} of the ani model is {value!r}")
        first = self.require("weights.0", None, None, None, None)
        elements, members = first.shape[:2]
        radial, shifts, sections = (len(self.settings[key]) for key in _LISTS)
        width = elements * radial + elements * (elements + 1) // 2 * shifts * sections
        # There is a hidden layer at least.
        layers = max(2, len(list(self.weights.parameters())))
        for layer in range(layers):
            outputs, shape = 1 if layer == layers - 1 else None, (elements, members)
            weight = self.require(f"weights.{layer}", *shape, width, outputs, dtype=first.dtype)
            width = weight.shape[3]
            self.require(f"biases.{layer}", *shape, width, dtype=first.dtype)
            if not weight.numel():
                raise ValueError(f"the tensor 'weights.{layer}' of the ani model is empty")
        self.require("species", None, below=elements)
        return first

    def backend_inputs(self) -> tuple[Atoms, Basis, Networks]:
        """Return the model in the form that the backends take."""
        scalars = (float(self.settings[key]) for key in _SCALARS)
        basis = Basis(self.radial_shifts, self.angular_shifts, self.sections, *scalars)
        weights = [getattr(self.weights, layer) for layer in self._layers]
        biases = [getattr(self.biases, layer) for layer in self._layers]
        # The kernels need contiguous rows, and torch's products do not.
        transposed = [w.mT.contiguous() if w.is_cuda else w.mT for w in weights[:-1]]
        return (
            Atoms(self.species, self.order, self.counts),
            basis,
            Networks(weights, biases, transposed),
        )

    @unrounded
    def forward(self, positions: Tensor, neighbors: Neighbors) -> dict[str, Tensor]:
        _check_atom_count(positions, self.species)
        pairs = Pairs(neighbors.edge_index, neighbors.vectors.detach(), neighbors.mask)
        backend = dispatch if self._may_use_kernels else torch_backend
        by_atom, outputs = self.molecules is not None, {}
        energies, forces = backend.evaluate(pairs, *self.backend_inputs(), by_atom)
        if by_atom:
            outputs[ENERGIES], energies = self._by_molecule(energies), energies.sum(1)
        outputs |= {"energy": energies.mean(), "forces": forces}
        if len(energies) > 1:
            outputs["energy_std"] = _spread(energies)
        return outputs

    def _by_molecule(self, energies: Tensor) -> Tensor:
        """Take each member's energy of each atom, with the atoms in their `order`."""
        assert self.molecules is not None
        molecules, offsets = self.molecules[self.order], self.molecule_offsets
        return molecule_energies(energies.mean(0), molecules, offsets, _KJ_PER_MOL_PER_HARTREE)

    def _without_kernels(self) -> Self:
        twin = type(self)(self.settings, self.tensors())
        twin._may_use_kernels = False
        return twin

    def fused(self) -> Callable[..., dict[str, Any]]:
        from . import triton_backend
        from .shared_layers import SharedLayers

        atoms, basis, own = self.backend_inputs()
        layers = SharedLayers.of(own)
        networks, pieces = layers.whole(own), layers.in_pieces(own)
        by_atom = self.molecules is not None
        triton_backend.compile_ahead(atoms, basis, networks, pieces, by_atom)

        def run(positions: Tensor, neighbors: Neighbors, box: Tensor | None) -> dict[str, Any]:
            _check_atom_count(positions, atoms.species)
            pairs = Pairs(neighbors.edge_index, neighbors.vectors, neighbors.mask)
            # This holds `layers`, so that later Contexts find them.
            model = atoms, basis, layers.whole(networks)
            results = triton_backend.run_kernels(pairs, *model, pieces=pieces, by_atom=by_atom)
            outputs: dict[str, Any] = {"energy": results.energy, "forces": results.forces}
            if len(results.parts) > 1:
                outputs["energy_std"] = lambda: _spread(results.member_energies())
            if by_atom:
                outputs[ENERGIES] = lambda: self._by_molecule(results.atom_energies())
            return outputs

        return run


class TorchaniPotential(nn.Module):
    """A torchani model that `AniPotential` cannot stand in for, run through torchani itself.

    Saved Systems hold its attributes.
    """

    atomic_numbers: Tensor
    model: Any

    def __init__(self, model: nn.Module, atomic_numbers: list[int]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("atomic_numbers", torch.tensor(atomic_numbers))

    @unrounded
    def forward(self, positions: Tensor, box: Tensor | None = None) -> dict[str, Tensor]:
        _check_atom_count(positions, self.atomic_numbers)
        dtype = self.model.energy_shifter.self_energies.dtype
        moves = are_makers([self.model, getattr(self.model, "neighborlist", None)], "torchani")
        positions, box, _ = centered(positions, box, dtype, moves=moves)
        periodic = None if box is None else torch.ones(3, dtype=torch.bool, device=box.device)
        result = self.model((self.atomic_numbers[None], positions[None]), box, periodic)
        outputs = {"energy": result.energies[0]}
        if hasattr(result, "atomic_charges"):
            outputs["charges"] = result.atomic_charges[0]
        return outputs


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _spread(energies: Tensor) -> Tensor:
    return energies.std() * _KJ_PER_MOL_PER_HARTREE


def _check_atom_count(positions: Tensor, per_atom: Tensor) -> None:
    # The kernels index with the neighbor list unchecked, so this also guards their memory.
    if len(positions) != len(per_atom):
        raise ValueError(
            f"This ANI model was registered for {len(per_atom)} atoms, but the force acts on "
            f"{len(positions)}. Select its atoms with TorchOpForce.setParticles()."
        )
