"""Alanine dipeptide in water as ML/MM: ANI for the ligand's own energy, Amber for the rest.

    python examples/ligand_in_water.py              minimize, then run at 300 K and 1 bar
    python examples/ligand_in_water.py --restart    continue from the saved files

The first command needs torchani, which downloads the weights once. The second needs neither,
because the saved System holds the model.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

import openmm
from openmm import app, unit

from openmmtorchop import TorchOpForce
from openmmtorchop.models import register_ani

# Residue, atom and position in angstrom. Modeller adds the hydrogens.
HEAVY_ATOMS = [
    ("ACE", "CH3", (-3.47, 0.54, -0.14)),
    ("ACE", "C", (-2.29, -0.29, 0.27)),
    ("ACE", "O", (-2.40, -1.27, 1.01)),
    ("ALA", "N", (-1.09, 0.13, -0.23)),
    ("ALA", "CA", (0.18, -0.51, 0.11)),
    ("ALA", "CB", (0.40, -1.77, -0.72)),
    ("ALA", "C", (1.31, 0.51, -0.13)),
    ("ALA", "O", (1.12, 1.57, -0.72)),
    ("NME", "N", (2.54, 0.14, 0.37)),
    ("NME", "C", (3.71, 0.95, 0.16)),
]
TEMPERATURE = 300 * unit.kelvin


def solvated_ligand(force_field: app.ForceField, box_size: float) -> app.Modeller:
    """Return the ligand, as the first chain, in a cube of water `box_size` nm wide."""
    topology = app.Topology()
    chain = topology.addChain()
    for residue_name, atoms in itertools.groupby(HEAVY_ATOMS, key=lambda atom: atom[0]):
        residue = topology.addResidue(residue_name, chain)
        for _, name, _ in atoms:
            topology.addAtom(name, app.Element.getBySymbol(name[0]), residue)
    topology.createStandardBonds()
    positions = [openmm.Vec3(*position) for _, _, position in HEAVY_ATOMS] * unit.angstrom
    modeller = app.Modeller(topology, positions)
    modeller.addHydrogens(force_field, platform=openmm.Platform.getPlatform("Reference"))
    modeller.addSolvent(force_field, boxSize=openmm.Vec3(box_size, box_size, box_size))
    return modeller


def remove_internal_terms(system: openmm.System, ligand: list[int]) -> None:
    """Switch off the force field within the ligand. Its interaction with the water stays."""
    inside = set(ligand).issuperset
    for force in system.getForces():
        if isinstance(force, openmm.HarmonicBondForce):
            # The bonds remain, without stiffness, so OpenMM still treats this as one molecule.
            for index in range(force.getNumBonds()):
                *atoms, length, _ = force.getBondParameters(index)
                if inside(atoms):
                    force.setBondParameters(index, *atoms, length, 0)
        elif isinstance(force, openmm.HarmonicAngleForce):
            for index in range(force.getNumAngles()):
                *atoms, angle, _ = force.getAngleParameters(index)
                if inside(atoms):
                    force.setAngleParameters(index, *atoms, angle, 0)
        elif isinstance(force, openmm.PeriodicTorsionForce):
            for index in range(force.getNumTorsions()):
                *atoms, periodicity, phase, _ = force.getTorsionParameters(index)
                if inside(atoms):
                    force.setTorsionParameters(index, *atoms, periodicity, phase, 0)
        elif isinstance(force, openmm.NonbondedForce):
            for first, second in itertools.combinations(ligand, 2):
                force.addException(first, second, 0, 1, 0, replace=True)


def mixed_system(model: Any, box_size: float) -> tuple[app.Modeller, openmm.System]:
    """Return the solvated ligand and its System, with a barostat and with ANI as the last force."""
    force_field = app.ForceField("amber14-all.xml", "amber14/tip3p.xml")
    modeller = solvated_ligand(force_field, box_size)
    system = force_field.createSystem(
        modeller.topology, nonbondedMethod=app.PME, nonbondedCutoff=0.9 * unit.nanometer
    )
    system.addForce(openmm.MonteCarloBarostat(1 * unit.bar, TEMPERATURE))

    ligand = list(next(modeller.topology.chains()).atoms())
    indices = [atom.index for atom in ligand]
    remove_internal_terms(system, indices)
    name = register_ani("example::ligand", model, [atom.element.atomic_number for atom in ligand])
    # The model sees unwrapped positions, in which the ligand stays whole, so it needs no box.
    force = TorchOpForce(name)
    force.setParticles(indices)
    system.addForce(force)
    return modeller, system


def make_integrator() -> openmm.Integrator:
    """Return the thermostat. The ligand's bonds to hydrogen are free, which limits the step."""
    return openmm.LangevinMiddleIntegrator(TEMPERATURE, 1 / unit.picosecond, 1 * unit.femtosecond)


def start(options: argparse.Namespace) -> app.Simulation:
    """Build, minimize and save the system."""
    modeller, system = mixed_system(options.model, options.box_size)
    simulation = app.Simulation(modeller.topology, system, make_integrator())
    simulation.context.setPositions(modeller.positions)
    simulation.minimizeEnergy(maxIterations=options.iterations)
    simulation.context.setVelocitiesToTemperature(TEMPERATURE)

    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "system.xml").write_text(openmm.XmlSerializer.serialize(system))
    positions = simulation.context.getState(positions=True).getPositions()
    app.PDBFile.writeFile(modeller.topology, positions, str(options.output / "minimized.pdb"))
    return simulation


def restart(options: argparse.Namespace) -> app.Simulation:
    """Pick up where the last run saved its checkpoint."""
    topology = app.PDBFile(str(options.output / "minimized.pdb")).topology
    system = openmm.XmlSerializer.deserialize((options.output / "system.xml").read_text())
    simulation = app.Simulation(topology, system, make_integrator())
    simulation.loadCheckpoint(str(options.output / "state.chk"))
    return simulation


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="ANI2x", help="a torchani model's name, or a file")
    parser.add_argument("--box-size", type=float, default=3.0, help="in nm")
    parser.add_argument("--iterations", type=int, default=500, help="of the minimizer")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--interval", type=int, default=500, help="steps between frames")
    parser.add_argument("--output", type=Path, default=Path("ligand_in_water"))
    parser.add_argument("--restart", action="store_true")
    options = parser.parse_args()

    simulation = restart(options) if options.restart else start(options)
    trajectory = str(options.output / "trajectory.dcd")
    checkpoint = str(options.output / "state.chk")
    simulation.reporters += [
        app.DCDReporter(trajectory, options.interval, append=options.restart),
        app.CheckpointReporter(checkpoint, options.interval),
        app.StateDataReporter(
            sys.stdout,
            options.interval,
            step=True,
            potentialEnergy=True,
            temperature=True,
            density=True,
            speed=True,
        ),
    ]
    simulation.step(options.steps)
    simulation.saveCheckpoint(checkpoint)
    print(simulation.system.getForces()[-1].getExecutionInfo(simulation.context))


if __name__ == "__main__":
    main()
