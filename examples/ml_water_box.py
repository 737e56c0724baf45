"""A periodic box of water in which ANI provides all of the energy.

    python examples/ml_water_box.py

This needs torchani, which downloads the weights once.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import openmm
from openmm import app, unit

from openmmtorchop import TorchOpForce
from openmmtorchop.models import register_ani

TEMPERATURE = 300 * unit.kelvin


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ANI2x", help="a torchani model's name, or a file")
    parser.add_argument("--box-size", type=float, default=2.0, help="in nm")
    parser.add_argument("--iterations", type=int, default=100, help="of the minimizer")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--interval", type=int, default=200, help="steps between frames")
    parser.add_argument("--output", type=Path, default=Path("ml_water_box"))
    options = parser.parse_args()

    # The force field only places the molecules.
    water = app.Modeller(app.Topology(), [])
    water.addSolvent(app.ForceField("tip3p.xml"), boxSize=openmm.Vec3(1, 1, 1) * options.box_size)

    system = openmm.System()
    system.setDefaultPeriodicBoxVectors(*water.topology.getPeriodicBoxVectors())
    for atom in water.topology.atoms():
        system.addParticle(atom.element.mass)
    force = TorchOpForce(register_ani("example::water", options.model, water.topology))
    force.setUsesPeriodicBoundaryConditions(True)
    system.addForce(force)

    integrator = openmm.LangevinMiddleIntegrator(
        TEMPERATURE, 5 / unit.picosecond, 0.5 * unit.femtosecond
    )
    simulation = app.Simulation(water.topology, system, integrator)
    simulation.context.setPositions(water.positions)
    simulation.minimizeEnergy(maxIterations=options.iterations)
    simulation.context.setVelocitiesToTemperature(TEMPERATURE)

    options.output.mkdir(parents=True, exist_ok=True)
    app.PDBFile.writeFile(water.topology, water.positions, str(options.output / "start.pdb"))
    simulation.reporters += [
        # The System has no bonds, so wrapping would move single atoms and split the molecules.
        app.DCDReporter(
            str(options.output / "trajectory.dcd"), options.interval, enforcePeriodicBox=False
        ),
        app.StateDataReporter(
            sys.stdout,
            options.interval,
            step=True,
            potentialEnergy=True,
            temperature=True,
            speed=True,
        ),
    ]
    simulation.step(options.steps)

    print(force.getExecutionInfo(simulation.context))
    outputs = force.getOutputs(simulation.context)
    if "energy_std" in outputs:
        print(f"Spread of the ensemble: {float(outputs['energy_std']):.1f} kJ/mol")


if __name__ == "__main__":
    main()
