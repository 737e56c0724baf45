"""Electrostatic embedding under a PythonForce: the makers' model, and the terms in eager torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import openmm
import torch
from openmm import unit
from torch import Tensor

import makers
from openmmtorchop.models._aimnet2.adapter import load_aimnet2
from openmmtorchop.models._aimnet2.eager import MakersCalculator
from peers import ANGSTROM, EV
from scenes import MODEL_GROUP, Scene

COULOMB = 138.935458
# The defaults of docs/embedding.md. Polarizabilities are in bohr^3.
DAMPING, SCALE = 0.15, 0.25
POLARIZABILITIES = {1: 3.08, 6: 11.3, 7: 7.4, 8: 5.3}
BOHR = 0.0529177211

# From positions and the potential at them, in OpenMM's units, to the energy, its gradient at that
# fixed potential, and the charges. A model with charges adds their energy in the potential.
Model = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor | None]]


def ani(model: Any, scene: Scene, device: str) -> Model:
    plain = makers.plain_ani(model, scene, device)

    def evaluate(positions: Tensor, potential: Tensor) -> tuple[Tensor, Tensor, None]:
        energy, gradient = plain(positions / ANGSTROM)
        return energy.double() * plain.energy_unit, gradient * (plain.energy_unit / ANGSTROM), None

    return evaluate


def aimnet2(path: str, scene: Scene, device: str) -> Model:
    """The makers' calculator detaches its charges, so the potential has to go in with the call."""
    model = MakersCalculator(load_aimnet2(path), scene.numbers, 0.0, 1.0).to(device)
    box = scene.box_tensor(device, ANGSTROM)

    def evaluate(positions: Tensor, potential: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs = model._in_potential(positions / ANGSTROM, None, box, potential / EV)
        return (
            outputs["energy"].sum() * EV,
            outputs["forces"] * (-EV / ANGSTROM),
            outputs["charges"],
        )

    return evaluate


def _ball(r: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """The potential, and the field over r."""
    x, inside = r / radius, r < radius
    return (
        torch.where(inside, (15 - 10 * x**2 + 3 * x**4) / (8 * radius), 1 / r),
        torch.where(inside, (5 - 3 * x**2) / (2 * radius**3), r**-3),
    )


def python_force(
    model: Model, scene: Scene, cutoff: float, device: str, *, coupled: bool = True
) -> openmm.PythonForce:
    """The ligand is the first particles, and the box a fixed cube."""
    assert scene.box is not None
    count, side = len(scene.numbers), float(scene.box[0, 0])
    (source,) = (f for f in scene.system.getForces() if isinstance(f, openmm.NonbondedForce))
    values = [source.getParticleParameters(k)[0]._value for k in range(source.getNumParticles())]
    charges = torch.tensor(values, device=device) * coupled
    alphas = torch.tensor([POLARIZABILITIES[n] * BOHR**3 for n in scene.numbers], device=device)

    def nearest(vectors: Tensor) -> Tensor:
        return vectors - side * (vectors / side).round()

    def compute(state: openmm.State) -> tuple[float, np.ndarray]:
        nanometers = state.getPositions(asNumpy=True).value_in_unit(unit.nanometer)
        everything = torch.tensor(nanometers, dtype=torch.float32, device=device)
        own, others = everything.requires_grad_().split([count, len(everything) - count])
        near = nearest(own[:, None] - others).detach().norm(dim=2).amin(0) < cutoff
        vectors, outside = nearest(own[:, None] - others[near]), charges[count:][near]
        r = vectors.norm(dim=2)
        kernel, slope = (a - b for a, b in zip(_ball(r, DAMPING), _ball(r, cutoff), strict=True))
        potential = COULOMB * (outside * kernel).sum(1)
        fields = ((outside * slope)[..., None] * vectors).sum(1)
        coupling = -SCALE * COULOMB * (alphas * fields.square().sum(1)).sum()
        energy, gradient, own_charges = model(own.detach(), potential.detach())
        energy = energy + coupling
        if own_charges is not None:
            energy = energy - (charges[:count] * potential).sum()
            coupling = coupling + ((own_charges - charges[:count]) * potential).sum()
        (total,) = torch.autograd.grad(coupling, everything)
        total[:count] += gradient
        return energy.item(), -total.cpu().numpy()

    force = openmm.PythonForce(compute)
    force.setForceGroup(MODEL_GROUP)
    return force
