"""Train a collective variable, and bias it in metadynamics.

python examples/learned_variable.py [--steps N]

A particle has two basins with a barrier of 12 kT between them. A small network learns to tell the
basins apart from two short runs, and metadynamics along its output then crosses the barrier.
"""

import argparse

import numpy as np
import openmm
import torch
from openmm import app, unit

from openmmtorchop import TorchOpForce, register

PLATFORM = "CUDA" if torch.cuda.is_available() else "Reference"


def two_basins() -> openmm.System:
    force = openmm.CustomExternalForce("30*(((x+y)/0.4)^2-1)^2 + 200*((x-y)^2+z^2)")
    force.addParticle(0)
    system = openmm.System()
    system.addParticle(12.0)
    system.addForce(force)
    return system


def simulation_of(system: openmm.System, side: float) -> app.Simulation:
    integrator = openmm.LangevinMiddleIntegrator(300, 10, 0.005)
    integrator.setRandomNumberSeed(1)
    platform = openmm.Platform.getPlatformByName(PLATFORM)
    simulation = app.Simulation(app.Topology(), system, integrator, platform)
    simulation.context.setPositions([[0.2 * side, 0.2 * side, 0]])
    return simulation


def position_in(simulation: app.Simulation) -> np.ndarray:
    state = simulation.context.getState(positions=True)
    return state.getPositions(asNumpy=True).value_in_unit(unit.nanometer)[0]


def train_variable() -> torch.nn.Module:
    """Fit a network that gives -1 in one basin and 1 in the other."""
    samples, labels = [], []
    for side in (-1.0, 1.0):
        simulation = simulation_of(two_basins(), side)
        for _ in range(200):
            simulation.step(20)
            samples.append(position_in(simulation))
            labels.append([side])
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02, weight_decay=1e-3)
    inputs, targets = torch.tensor(np.array(samples), dtype=torch.float32), torch.tensor(labels)
    for _ in range(300):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(network(inputs), targets).backward()
        optimizer.step()
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000)
    steps = parser.parse_args().steps

    # The force's "energy" is the value of the variable.
    variable = TorchOpForce(register("example::variable", train_variable()))
    system = two_basins()
    bias = app.BiasVariable(variable, -2.5, 2.5, 0.2, gridWidth=101)
    metadynamics = app.Metadynamics(system, [bias], 300, 10, 1.5, 50)
    simulation = simulation_of(system, -1.0)

    side, crossings = -1, 0
    for _ in range(steps // 50):
        metadynamics.step(simulation, 50)
        if side * position_in(simulation)[:2].sum() < -0.3:
            side, crossings = -side, crossings + 1
    surface = metadynamics.getFreeEnergy().value_in_unit(unit.kilojoule_per_mole)
    print(f"Crossings: {crossings}")
    print(f"Barrier: {surface[40:61].max() - surface.min():.0f} kJ/mol; the true one is 30")


if __name__ == "__main__":
    main()
