"""A capped chain of glycines in PME water, and its mixed Systems."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

import numpy as np
import openmm
from openmm import app, unit
from openmmml import MLPotential

import scenes
from ani_dynamics import NVE_STEP
from openmmtorchop import TorchOpForce

EMBEDDED = {"embedding": "torchop-electrostatic"}
VARIANTS = {
    "mechanical": {},
    "electrostatic": EMBEDDED,
    "mechanical, interpolate='scaled'": {"interpolate": "scaled"},
    "mechanical, interpolate=True": {"interpolate": True},
}


class Solvated(NamedTuple):
    topology: app.Topology
    scene: scenes.Scene

    def mixed(self, name: str, **keywords: Any) -> openmm.System:
        keywords |= {"forceGroup": scenes.MODEL_GROUP, "mlLongRange": False}
        potential, scene = MLPotential("torchop", model=name), self.scene
        return potential.createMixedSystem(self.topology, scene.system, scene.particles, **keywords)

    def context(
        self, system: openmm.System, platform: str, integrator: openmm.Integrator | None = None
    ) -> openmm.Context:
        integrator = integrator or openmm.LangevinMiddleIntegrator(300, 1, NVE_STEP)
        properties = {"Precision": "mixed"} if platform == "CUDA" else {}
        context = openmm.Context(
            system, integrator, openmm.Platform.getPlatform(platform), properties
        )
        context.setPositions(self.scene.positions)
        return context


def _zigzag(glycines: int) -> app.Modeller:
    """The heavy atoms of a capped chain. With four glycines it has 40 atoms in all."""
    topology, positions, place = app.Topology(), [], -1
    chain = topology.addChain()
    for name, atoms in [("ACE", "CH3 C O"), *[("GLY", "N CA C O")] * glycines, ("NME", "N C")]:
        residue = topology.addResidue(name, chain)
        for atom in atoms.split():
            topology.addAtom(atom, app.Element.getBySymbol(atom[0]), residue)
            place += atom != "O"
            side = (-1) ** place * (0.16 if atom == "O" else 0.037)
            positions.append(openmm.Vec3(0.122 * place, side, 0))
    topology.createStandardBonds()
    return app.Modeller(topology, positions * unit.nanometer)


def solvated(options: argparse.Namespace) -> Solvated:
    field = app.ForceField("amber14/protein.ff14SB.xml", "amber14/tip3p.xml")
    modeller = _zigzag(options.glycines)
    modeller.addHydrogens(field, platform=openmm.Platform.getPlatform("Reference"))
    numbers = [atom.element.atomic_number for atom in modeller.topology.atoms()]
    modeller.addSolvent(field, boxSize=openmm.Vec3(1, 1, 1) * options.box_size)
    # The switch keeps the force field's own drift small.
    system = field.createSystem(
        modeller.topology, app.PME, options.cutoff, switchDistance=options.cutoff - 0.1
    )
    positions = np.array(modeller.positions.value_in_unit(unit.nanometer))
    box = options.box_size * np.eye(3)
    scene = scenes.Scene(system, positions, numbers, list(range(len(numbers))), box)
    context = scene.context(None, options.platform)
    openmm.LocalEnergyMinimizer.minimize(context, 10, options.iterations)
    scene.positions = positions_of(context)
    return Solvated(modeller.topology, scene)


def positions_of(context: openmm.Context) -> scenes.Array:
    positions = context.getState(positions=True).getPositions(asNumpy=True)
    return np.array(positions.value_in_unit(unit.nanometer))


def report_lost_speed_ups(label: str, context: openmm.Context) -> None:
    """Asking compiles at once. OpenMM-ML nests the model as a first collective variable."""
    for force in context.getSystem().getForces():
        force = force.getCollectiveVariable(0) if isinstance(force, openmm.CustomCVForce) else force
        if TorchOpForce.isinstance(force):
            reasons = force.getExecutionInfo(context).reasons
            if reasons and context.getPlatform().getName() == "CUDA":
                print(f"{label}, {force.getOperatorName()}: {dict(reasons)}")
