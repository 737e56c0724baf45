"""ANI on a GPU: the launches of the Triton kernels. No shape depends on the positions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from openmmtorchop._launching import compiling, launch

from .._kernels.products import Matrix
from . import feature_kernels, network_kernels
from .inputs import Atoms, Basis, Networks, Pairs

# Small systems need many small tiles to fill a GPU; large ones gain from reuse.
_SMALL = {"TILE_ATOMS": 16, "TILE_OUTPUTS": 32, "TILE_INPUTS": 32, "num_warps": 2}
_LARGE = {"TILE_ATOMS": 64, "TILE_OUTPUTS": 64, "TILE_INPUTS": 32, "num_warps": 4, "num_stages": 2}
# Left alone, the assembler takes 150 registers where the widths are no constants. Only three
# programs then fit a multiprocessor, where four can.
_LARGE["maxnreg"] = 128
_IN_PIECES = _LARGE | {"num_stages": 3, "maxnreg": 168}
_MIN_ATOMS_FOR_LARGE = 1000
_MIN_ATOMS_FOR_PIECES = 512
_BLOCK = 512


class Results(NamedTuple):
    """The members' mean energy in float64 and its forces, and the terms of each member's energy."""

    energy: Tensor
    forces: Tensor
    parts: Tensor
    # The same terms for each atom, if they were asked for.
    atom_parts: Tensor | None

    def member_energies(self) -> Tensor:
        return self.parts.sum(dim=(1, 2))

    def atom_energies(self) -> Tensor:
        assert self.atom_parts is not None
        return self.atom_parts.sum(dim=1, dtype=torch.float64)


def evaluate(
    pairs: Pairs, atoms: Atoms, basis: Basis, networks: Networks, by_atom: bool = False
) -> tuple[Tensor, Tensor]:
    """Give the results of `dispatch.evaluate`."""
    results = run_kernels(pairs, atoms, basis, networks, by_atom=by_atom)
    return results.atom_energies() if by_atom else results.member_energies(), results.forces


def in_pieces(networks: Networks) -> Networks | None:
    """Give the hidden layers in pieces, for large systems, on a GPU where that is faster."""
    forward, backward = (
        [cut for weight in weights if (cut := Matrix.of(weight).pieces) is not None]
        for weights in (networks.weights[:-1], networks.transposed_weights)
    )
    return (
        Networks([*forward, networks.weights[-1]], networks.biases, backward) if forward else None
    )


def compile_ahead(
    atoms: Atoms, basis: Basis, networks: Networks, pieces: Networks | None, by_atom: bool = False
) -> None:
    """Compile, side by side, the kernels for systems of any size."""
    like = networks.weights[0]
    if not like.is_cuda:
        return
    mask = like.new_empty(2, dtype=torch.bool)
    pairs = Pairs(atoms.order.new_empty(2, 2), like.new_empty(2, 3), mask)
    with compiling(like.device) as rehearse:
        for tiling in (_SMALL, _LARGE):
            rehearse(run_kernels, pairs, atoms, basis, networks, tiling, pieces, by_atom)


def run_kernels(
    pairs: Pairs,
    atoms: Atoms,
    basis: Basis,
    networks: Networks,
    tiling: dict[str, int] | None = None,
    pieces: Networks | None = None,
    by_atom: bool = False,
) -> Results:
    centers, neighbors = pairs.edge_index.contiguous().unbind()
    vectors = pairs.vectors.contiguous()
    num_atoms, num_pairs = atoms.species.shape[0], vectors.shape[0]
    elements, members, width, _ = networks.weights[0].shape
    angular_blocks = elements * (elements + 1) // 2

    features = vectors.new_empty(num_atoms, width)
    spans = centers.new_empty(num_atoms, elements, 4, dtype=torch.int64)
    close = vectors.new_empty(num_pairs, 6)
    close_atoms = torch.empty_like(neighbors)
    forces = centers.new_empty(num_atoms, 3, dtype=torch.int64)

    shared = {
        "elements": elements,
        "width": width,
        "RADIAL_SHIFTS": basis.radial_shifts.shape[0],
        "num_warps": 1,
    }
    radial = {"RADIAL_CUTOFF": basis.radial_cutoff, "RADIAL_ETA": basis.radial_eta}
    angular = {
        "ANGULAR_SHIFTS": basis.angular_shifts.shape[0],
        "SECTIONS": basis.sections.shape[1],
        "ANGULAR_ETA": basis.angular_eta,
        "ZETA": basis.zeta,
    }

    launch(
        feature_kernels.radial_features,
        (num_atoms, elements),
        centers,
        neighbors,
        vectors,
        pairs.mask.contiguous(),
        num_pairs,
        atoms.species,
        atoms.order,
        basis.radial_shifts,
        features,
        spans,
        close,
        close_atoms,
        forces,
        ANGULAR_CUTOFF=basis.angular_cutoff,
        **shared,
        **radial,
    )
    launch(
        feature_kernels.angular_features,
        (num_atoms, angular_blocks),
        spans,
        close,
        basis.angular_shifts,
        basis.sections,
        features,
        **shared,
        **angular,
    )
    least = _MIN_ATOMS_FOR_LARGE if pieces is None else _MIN_ATOMS_FOR_PIECES
    tiling = tiling or (_SMALL if num_atoms < least else _LARGE)
    if tiling is _LARGE and pieces is not None:
        networks, tiling = pieces, _IN_PIECES
    parts, atom_parts, gradient = _run_networks(features, atoms.counts, networks, tiling, by_atom)
    launch(
        feature_kernels.feature_forces,
        (num_atoms, elements + angular_blocks),
        neighbors,
        vectors,
        atoms.species,
        atoms.order,
        spans,
        close,
        close_atoms,
        basis.radial_shifts,
        basis.angular_shifts,
        basis.sections,
        gradient,
        gradient.stride(0),
        forces,
        MEMBERS=members,
        **shared,
        **radial,
        **angular,
    )
    results = Results(parts.new_empty(()), vectors.new_empty(num_atoms, 3), parts, atom_parts)
    sums = parts, parts.numel(), members, results.energy
    grid = (3 * num_atoms // _BLOCK + 1,)
    launch(network_kernels.finish, grid, forces, results.forces, 3 * num_atoms, *sums, _BLOCK)
    return results


def _run_networks(
    features: Tensor, counts: Tensor, networks: Networks, tiling: dict[str, Any], by_atom: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the two kinds of parts of `Results`, and each member's gradient by the features."""
    num_atoms = features.shape[0]
    elements, members = networks.weights[0].shape[:2]
    hidden_layers = len(networks.weights) - 1
    tiling = tiling | {"SLOTS": -(-elements // 8) * 8}
    if features.dtype == torch.float64:
        tiling.pop("maxnreg", None)
    # Every element but the last may end in a tile that is not full.
    atom_tiles = -(-num_atoms // tiling["TILE_ATOMS"]) + elements - 1

    def grid(width: int) -> tuple[int, int, int]:
        return atom_tiles, -(-width // tiling["TILE_OUTPUTS"]), members

    energies = features.new_empty(grid(networks.weights[-1].shape[2])[::-1], dtype=torch.float64)
    atom_parts = features.new_empty(*energies.shape[:2], num_atoms) if by_atom else None
    values = [features]
    for layer in range(hidden_layers):
        inputs, outputs = networks.weights[layer].shape[-2:]
        values.append(features.new_empty(members, num_atoms, outputs))
        launch(
            network_kernels.forward_layer,
            grid(outputs),
            values[-2],
            networks.weights[layer],
            networks.biases[layer],
            networks.weights[-1],
            networks.biases[-1],
            counts,
            num_atoms,
            values[-1],
            energies,
            elements,
            inputs,
            outputs,
            atom_parts if layer == hidden_layers - 1 else None,
            FIRST=layer == 0,
            LAST=layer == hidden_layers - 1,
            **tiling,
        )

    gradient = values.pop()
    for layer in reversed(range(hidden_layers)):
        inputs, outputs = networks.transposed_weights[layer].shape[-2:]
        result = features.new_empty(members, num_atoms, outputs)
        launch(
            network_kernels.backward_layer,
            grid(outputs),
            gradient,
            networks.transposed_weights[layer],
            values.pop(),
            counts,
            num_atoms,
            result,
            elements,
            inputs,
            outputs,
            FIRST=layer == 0,
            **tiling,
        )
        gradient = result
    return energies, atom_parts, gradient
