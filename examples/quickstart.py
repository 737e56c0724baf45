"""A short ML/MM simulation that needs no download: a model-driven solute in PME water.

python examples/quickstart.py [--steps N] [--output trajectory.dcd] [--platform NAME]

The solute is a ring of six united atoms, and all its internal energy comes from the PyTorch module
below. That is an analytic potential, so that it needs no trained weights.
"""

import argparse
import math
import sys
import time

import openmm
import torch
from openmm import app, unit

from openmmtorchop import TorchOpForce, register

RING = 6


class Ring(torch.nn.Module):
    """Morse bonds, harmonic angles and threefold torsions. Works in ångström and kcal/mol."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = torch.nn.Parameter(torch.tensor(83.0))
        self.bending = torch.nn.Parameter(torch.tensor(70.0))
        self.twisting = torch.nn.Parameter(torch.tensor(1.4))

    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        bonds = positions.roll(-1, 0) - positions
        lengths = bonds.norm(dim=1)
        directions = bonds / lengths[:, None]
        cos_angle = -(directions * directions.roll(1, 0)).sum(1)
        normals = torch.nn.functional.normalize(torch.linalg.cross(bonds, bonds.roll(1, 0)))
        cos_torsion = (normals * normals.roll(1, 0)).sum(1)
        return (
            self.depth * (1 - torch.exp(-1.9 * (lengths - 1.53))) ** 2
            + self.bending * (cos_angle - math.cos(math.radians(111))) ** 2
            + self.twisting * (1 + 4 * cos_torsion**3 - 3 * cos_torsion)
        ).sum()


def solvated_ring() -> tuple[app.Modeller, openmm.System]:
    """Make a box of water, and put the ring, with no forces of its own yet, in a hole in it."""
    forcefield = app.ForceField("tip3p.xml")
    modeller = app.Modeller(app.Topology(), [])
    modeller.addSolvent(forcefield, boxSize=openmm.Vec3(2.2, 2.2, 2.2))
    modeller.delete(
        water
        for water in modeller.topology.residues()
        if unit.norm(modeller.positions[next(water.atoms()).index]) < 0.42 * unit.nanometer
    )
    system = forcefield.createSystem(
        modeller.topology, nonbondedMethod=app.PME, nonbondedCutoff=0.9 * unit.nanometer
    )
    nonbonded = next(f for f in system.getForces() if isinstance(f, openmm.NonbondedForce))

    ring = app.Topology()
    residue = ring.addResidue("RNG", ring.addChain())
    first, positions = system.getNumParticles(), []
    for index in range(RING):
        ring.addAtom(f"C{index + 1}", app.element.carbon, residue)
        system.addParticle(14.027)
        nonbonded.addParticle(0, 0.39, 0.49)
        for other in range(index):
            nonbonded.addException(first + index, first + other, 0, 1, 0)
        angle = 2 * math.pi * index / RING
        positions.append(
            openmm.Vec3(math.cos(angle), math.sin(angle), 0.17 * (-1) ** index) * 0.145
        )
    modeller.add(ring, positions * unit.nanometer)
    return modeller, system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="by default 20,000 on CUDA, else 1,000")
    parser.add_argument("--output", default="trajectory.dcd")
    parser.add_argument("--platform", default="CUDA" if torch.cuda.is_available() else "CPU")
    arguments = parser.parse_args()
    steps = arguments.steps or (20_000 if arguments.platform == "CUDA" else 1000)

    modeller, system = solvated_ring()
    count = system.getNumParticles()

    # These four lines are all that the plugin asks for.
    name = register("example::ring", Ring(), length_unit="angstrom", energy_unit="kcal/mol")
    force = TorchOpForce(name)
    force.setParticles(range(count - RING, count))
    system.addForce(force)

    integrator = openmm.LangevinMiddleIntegrator(300, 5, 2 * unit.femtosecond)
    platform = openmm.Platform.getPlatformByName(arguments.platform)
    simulation = app.Simulation(modeller.topology, system, integrator, platform)
    simulation.context.setPositions(modeller.positions)
    print(f"{count:,} atoms, {RING} of them in the model, on {platform.getName()}")
    print(force.getExecutionInfo(simulation.context))
    simulation.minimizeEnergy(maxIterations=100)
    simulation.context.setVelocitiesToTemperature(300)

    interval = max(steps // 10, 1)
    columns = {"step": True, "potentialEnergy": True, "temperature": True, "progress": True}
    simulation.reporters += [
        app.StateDataReporter(sys.stdout, interval, totalSteps=steps, separator="\t", **columns),
        app.DCDReporter(arguments.output, interval, enforcePeriodicBox=False),
    ]
    start = time.perf_counter()
    simulation.step(steps)
    seconds = (time.perf_counter() - start) / steps
    print(f"{1e6 * seconds:,.0f} microseconds per step, {2e-6 * 86400 / seconds:,.1f} ns/day")
    print(f"The trajectory is in {arguments.output}")


if __name__ == "__main__":
    main()
