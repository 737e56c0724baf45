"""ANI on a GPU: the launches of the Triton kernels. No shape depends on the positions."""

from typing import Any

import torch
import triton
from torch import Tensor

from . import feature_kernels, network_kernels
from .inputs import Atoms, Basis, Networks, Pairs

# From version 3.10 Triton fuses multiplication and addition only on request.
_OPTIONS = {"enable_fp_fusion": True}


def evaluate(pairs: Pairs, atoms: Atoms, basis: Basis, networks: Networks) -> tuple[Tensor, Tensor]:
    """Return each member's energy, `[members]` in float64, and the forces of their mean."""
    centers, neighbors = (row.contiguous() for row in pairs.edge_index)
    vectors = pairs.vectors.contiguous()
    num_atoms, num_pairs = len(atoms.species), len(vectors)
    elements, members, width, _ = networks.weights[0].shape
    angular_blocks = elements * (elements + 1) // 2

    features = vectors.new_empty(num_atoms, width)
    spans = centers.new_empty(num_atoms, elements, 4, dtype=torch.int64)
    close = vectors.new_empty(num_pairs, 6)
    close_atoms = torch.empty_like(neighbors)
    forces = centers.new_empty(num_atoms, 3, dtype=torch.int64)

    shared = {
        "ELEMENTS": elements,
        "WIDTH": width,
        "RADIAL_SHIFTS": len(basis.radial_shifts),
        "num_warps": 1,
        **_OPTIONS,
    }
    radial = {"RADIAL_CUTOFF": basis.radial_cutoff, "RADIAL_ETA": basis.radial_eta}
    angular = {
        "ANGULAR_SHIFTS": len(basis.angular_shifts),
        "SECTIONS": basis.sections.shape[1],
        "ANGULAR_ETA": basis.angular_eta,
        "ZETA": basis.zeta,
    }

    feature_kernels.radial_features[num_atoms, elements](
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
    feature_kernels.angular_features[num_atoms, angular_blocks](
        spans, close, basis.angular_shifts, basis.sections, features, **shared, **angular
    )
    energies, gradient = _run_networks(features, atoms.counts, networks)
    feature_kernels.feature_forces[num_atoms, elements + angular_blocks](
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
    return energies, forces.to(vectors.dtype) / feature_kernels.FORCE_SCALE.value


def _tiling(num_atoms: int) -> dict[str, Any]:
    """Small systems need many small tiles to fill a GPU; large ones gain from reuse."""
    if num_atoms < 1000:
        return {"TILE_ATOMS": 16, "TILE_OUTPUTS": 32, "TILE_INPUTS": 32, "num_warps": 2}
    return {
        "TILE_ATOMS": 64,
        "TILE_OUTPUTS": 64,
        "TILE_INPUTS": 32,
        "num_warps": 4,
        "num_stages": 2,
    }


def _run_networks(features: Tensor, counts: Tensor, networks: Networks) -> tuple[Tensor, Tensor]:
    """Return the members' energies and each one's part of the mean's gradient by the features."""
    num_atoms = len(features)
    elements, members = networks.weights[0].shape[:2]
    hidden_layers = len(networks.weights) - 1
    tiling = _tiling(num_atoms) | _OPTIONS
    # Every element but the last may end in a tile that is not full.
    atom_tiles = triton.cdiv(num_atoms, tiling["TILE_ATOMS"]) + elements - 1

    def grid(width: int) -> tuple[int, int, int]:
        return atom_tiles, triton.cdiv(width, tiling["TILE_OUTPUTS"]), members

    energies = features.new_empty(grid(networks.weights[-1].shape[2])[::-1], dtype=torch.float64)
    values = [features]
    for layer in range(hidden_layers):
        inputs, outputs = networks.weights[layer].shape[2:]
        values.append(features.new_empty(members, num_atoms, outputs))
        network_kernels.forward_layer[grid(outputs)](
            values[-2],
            networks.weights[layer],
            networks.biases[layer],
            networks.weights[-1],
            networks.biases[-1],
            counts,
            num_atoms,
            values[-1],
            energies,
            ELEMENTS=elements,
            INPUTS=inputs,
            OUTPUTS=outputs,
            FIRST=layer == 0,
            LAST=layer == hidden_layers - 1,
            **tiling,
        )

    gradient = values.pop()
    for layer in reversed(range(hidden_layers)):
        inputs, outputs = networks.transposed_weights[layer].shape[2:]
        result = features.new_empty(members, num_atoms, outputs)
        network_kernels.backward_layer[grid(outputs)](
            gradient,
            networks.transposed_weights[layer],
            values.pop(),
            counts,
            num_atoms,
            result,
            ELEMENTS=elements,
            INPUTS=inputs,
            OUTPUTS=outputs,
            FIRST=layer == 0,
            **tiling,
        )
        gradient = result
    return energies.sum(dim=(1, 2)), gradient
