"""Simulate and time one molecule in vacuum, with a TorchOpForce or with a PythonForce."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import openmm
import torch
from numpy.typing import NDArray
from openmm import app, unit

EV = (unit.ev / unit.item).conversion_factor_to(unit.kilojoule_per_mole)
HARTREE = (unit.hartree / unit.item).conversion_factor_to(unit.kilojoule_per_mole)
MODEL_GROUP = 1
TETHER = 2e5  # kJ/mol/nm^2

Array = NDArray[np.float64]


def default_platform() -> str:
    """Return "CUDA" if torch sees a GPU, and "CPU" if not."""
    return "CUDA" if torch.cuda.is_available() else "CPU"


def torch_device(platform: str) -> str:
    """Return the device on which a model runs beside this platform."""
    return "cuda" if platform == "CUDA" else "cpu"


def python_force(
    energy: Callable[[torch.Tensor], torch.Tensor], energy_unit: float, device: str
) -> openmm.PythonForce:
    """Wrap a function of float32 positions in angstrom the way OpenMM-ML does."""

    def compute(state: openmm.State) -> tuple[float, Array]:
        angstroms = state.getPositions(asNumpy=True).value_in_unit(unit.angstrom)
        positions = torch.tensor(angstroms, dtype=torch.float32, device=device, requires_grad=True)
        value = energy(positions).sum()
        (gradient,) = torch.autograd.grad(value, positions)
        return value.item() * energy_unit, gradient.cpu().numpy() * (-10 * energy_unit)

    return openmm.PythonForce(compute)


def make_context(
    force: openmm.Force,
    numbers: Sequence[int],
    positions: Array,
    platform: str,
    *,
    integrator: openmm.Integrator | None = None,
    tethered: bool = False,
) -> openmm.Context:
    """Return a Context at `positions`, in angstrom. By default it runs Langevin dynamics.

    Random weights do not hold a molecule together. `tethered` ties each atom to where it starts,
    so the number of neighbors stays that of the real molecule.
    """
    system = openmm.System()
    for number in numbers:
        system.addParticle(app.Element.getByAtomicNumber(number).mass)
    force.setForceGroup(MODEL_GROUP)
    system.addForce(force)
    if tethered:
        tether = openmm.CustomExternalForce(f"{TETHER / 2}*((x-x0)^2+(y-y0)^2+(z-z0)^2)")
        for name in ("x0", "y0", "z0"):
            tether.addPerParticleParameter(name)
        for index, site in enumerate(positions):
            tether.addParticle(index, 0.1 * site)
        system.addForce(tether)
    if integrator is None:
        integrator = openmm.LangevinMiddleIntegrator(300, 1, 0.0005)
        integrator.setRandomNumberSeed(1)
    properties = {"Precision": "mixed"} if platform == "CUDA" else {}
    context = openmm.Context(system, integrator, openmm.Platform.getPlatform(platform), properties)
    context.setPositions(0.1 * positions)
    return context


def model_forces(context: openmm.Context) -> Array:
    """Return the model's share of the forces, in kJ/mol/nm."""
    forces = context.getState(forces=True, groups={MODEL_GROUP}).getForces(asNumpy=True)
    return np.array(forces.value_in_unit(unit.kilojoule_per_mole / unit.nanometer))


def force_error(context: openmm.Context, reference: openmm.Context) -> float:
    """Return the norm of the force difference over the norm of the reference forces.

    Both are evaluated where `context` is, and `reference` is moved there.
    """
    reference.setPositions(context.getState(positions=True).getPositions())
    expected = model_forces(reference)
    return float(np.linalg.norm(model_forces(context) - expected) / np.linalg.norm(expected))


def microseconds_per_step(context: openmm.Context, steps: int, repeats: int = 3) -> float:
    """Return the median over `repeats` runs of `steps` steps, after a warm-up."""
    integrator = context.getIntegrator()
    integrator.step(min(steps, 10))
    times = []
    for _ in range(repeats):
        # Reading positions waits for the GPU and does not evaluate the model.
        context.getState(positions=True)
        start = time.perf_counter()
        integrator.step(steps)
        context.getState(positions=True)
        times.append((time.perf_counter() - start) / steps * 1e6)
    return statistics.median(times)


def describe_machine(platform: str) -> str:
    """Return one line with the hardware and the versions."""
    hardware = torch.cuda.get_device_name() if platform == "CUDA" else "CPU"
    return (
        f"{hardware}, OpenMM {openmm.__version__} ({platform}), torch {torch.__version__}, "
        f"float32 matmul precision {torch.get_float32_matmul_precision()!r}"
    )
