"""Geometries and comparisons that the tests of the model adapters share."""

import itertools
import subprocess
import sys
from unittest import mock

import numpy as np
import openmm
import torch
from openmm import app, unit

from molecules import paclitaxel
from openmmtorchop import TorchOpForce, _torch_internals

EV = 96.48533212331002
# In angstrom. It is wide enough for a 5 angstrom cutoff to meet each atom once.
TRICLINIC = np.array([[10.6, 0.0, 0.0], [1.5, 10.9, 0.0], [-2.0, 1.0, 10.4]])

_serial_numbers = itertools.count()


def new_name():
    return f"adapter_test::model_{next(_serial_numbers)}"


def fragment(count=30):
    """Return the atoms of paclitaxel that are closest to its nitrogen: 9 angstrom across."""
    numbers, positions = paclitaxel()
    order = np.argsort(np.linalg.norm(positions - positions[numbers.index(7)], axis=1))[:count]
    return [numbers[index] for index in order], positions[order]


def scattered(positions, box):
    """Move each atom by whole box vectors."""
    return positions + np.random.default_rng(0).integers(-1, 2, positions.shape) @ box


def make_system(name, numbers, box=None):
    system = openmm.System()
    for number in numbers:
        system.addParticle(app.Element.getByAtomicNumber(number).mass)
    force = TorchOpForce(name)
    if box is not None:
        system.setDefaultPeriodicBoxVectors(*(0.1 * box))
        force.setUsesPeriodicBoundaryConditions(True)
    system.addForce(force)
    return system, force


def make_context(system, positions, platform="Reference", integrator=None):
    properties = {"Precision": "mixed"} if platform == "CUDA" else {}
    integrator = integrator or openmm.VerletIntegrator(0.0005)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatform(platform), properties)
    context.setPositions(0.1 * positions)
    return context


def energy_and_forces(context):
    """Return eV and eV/angstrom."""
    state = context.getState(energy=True, forces=True)
    energy = state.getPotentialEnergy().value_in_unit(unit.kilojoule_per_mole)
    forces = state.getForces(asNumpy=True).value_in_unit(unit.kilojoule_per_mole / unit.angstrom)
    return energy / EV, np.array(forces) / EV


def geometry(context):
    """Return the positions and the box in angstrom."""
    state = context.getState(positions=True)
    values = state.getPositions(asNumpy=True), state.getPeriodicBoxVectors(asNumpy=True)
    return tuple(np.array(value.value_in_unit(unit.angstrom)) for value in values)


def evaluate(name, numbers, positions, box=None):
    return energy_and_forces(make_context(make_system(name, numbers, box)[0], positions))


def evaluate_traced(name, numbers, positions, box=None):
    """Evaluate a model registered with compile=True from its traced graph, on a padded list.

    Generating code from the graph is slow on a CPU, and is left to the tests on a GPU.
    """
    with mock.patch.object(
        _torch_internals, "compile_graph", side_effect=lambda graph, *inputs, **options: graph
    ) as compiler:
        results = evaluate(name, numbers, positions, box)
    compiler.assert_called_once()
    assert isinstance(compiler.call_args.args[0], torch.fx.GraphModule)
    return results


def assert_same(actual, expected, energy_tolerance=1e-4, force_tolerance=1e-4):
    """Compare energies in eV, and each force relative to the largest."""
    np.testing.assert_allclose(actual[0], expected[0], rtol=0, atol=energy_tolerance)
    largest = np.abs(expected[1]).max()
    np.testing.assert_allclose(actual[1], expected[1], rtol=0, atol=force_tolerance * largest)


def assert_replayed(force, context):
    info = force.getExecutionInfo(context)
    assert info.compiled and info.cuda_graph, str(info)


_LOAD_AND_EVALUATE = """
import sys
for package in sys.argv[1:]:
    sys.modules[package] = None
import numpy, openmm, openmmtorchop
system = openmm.XmlSerializer.deserialize(open("system.xml").read())
platform = openmm.Platform.getPlatform("Reference")
context = openmm.Context(system, openmm.VerletIntegrator(0.001), platform)
context.setPositions(numpy.load("positions.npy"))
state = context.getState(energy=True, forces=True)
numpy.savez("out", energy=state.getPotentialEnergy()._value, forces=state.getForces(True)._value)
"""


def evaluate_in_new_process(system, positions, folder, without=()):
    """Evaluate a saved System where the packages in `without` cannot be imported."""
    (folder / "system.xml").write_text(openmm.XmlSerializer.serialize(system))
    np.save(folder / "positions.npy", 0.1 * positions)
    script = f"import os; os.chdir({str(folder)!r})\n" + _LOAD_AND_EVALUATE
    subprocess.run([sys.executable, "-c", script, *without], check=True)
    saved = np.load(folder / "out.npz")
    return float(saved["energy"]) / EV, saved["forces"] / (10 * EV)
