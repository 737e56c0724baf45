"""Mixed Systems: what embedding and interpolation cost, and whether embedded dynamics is sound.

    python benchmarks/embedding.py speed       a 40-atom ligand in 23,000 atoms of PME water
    python benchmarks/embedding.py dynamics    100 ps at 300 K and 1 bar, then the drift in NVE

ANI-1x has trained weights, and AIMNet2 random ones. The exit status is 1 if forces disagree with
the PythonForce's, a run does not stay finite, or a ligand's bond breaks.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openmm
from openmm import app, unit
from openmmml import MLPotential

import architectures
import embedding_peer
import running
import scenes
from ani_dynamics import LONGEST_BOND, NVE_STEP, simulate
from makers import trained_ani1x
from openmmtorchop import TorchOpForce, models

EMBEDDED = {"embedding": "torchop-electrostatic"}
VARIANTS = {
    "mechanical": {},
    "electrostatic": EMBEDDED,
    "mechanical, interpolate='scaled'": {"interpolate": "scaled"},
    "mechanical, interpolate=True": {"interpolate": True},
}
PEER = "electrostatic, PythonForce"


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
    scene.positions = _positions_of(context)
    return Solvated(modeller.topology, scene)


def _positions_of(context: openmm.Context) -> scenes.Array:
    positions = context.getState(positions=True).getPositions(asNumpy=True)
    return np.array(positions.value_in_unit(unit.nanometer))


def _report_lost_speed_ups(label: str, context: openmm.Context) -> None:
    """Asking compiles at once. OpenMM-ML nests the model as a first collective variable."""
    for force in context.getSystem().getForces():
        force = force.getCollectiveVariable(0) if isinstance(force, openmm.CustomCVForce) else force
        if TorchOpForce.isinstance(force):
            reasons = force.getExecutionInfo(context).reasons
            if reasons and context.getPlatform().getName() == "CUDA":
                print(f"{label}, {force.getOperatorName()}: {dict(reasons)}")


def time_model(
    title: str, name: str, model: embedding_peer.Model, case: Solvated, options: argparse.Namespace
) -> bool:
    systems = {label: case.mixed(name, **keywords) for label, keywords in VARIANTS.items()}
    device = running.torch_device(options.platform)

    def with_peer(coupled: bool) -> openmm.System:
        system = copy.deepcopy(systems["mechanical"])
        system.removeForce(system.getNumForces() - 1)
        system.addForce(
            embedding_peer.python_force(model, case.scene, options.cutoff, device, coupled=coupled)
        )
        return system

    systems[PEER] = with_peer(coupled=True)
    contexts = {label: case.context(system, options.platform) for label, system in systems.items()}
    for label, context in contexts.items():
        _report_lost_speed_ups(label, context)
    ours, peer, plain = (
        running.model_forces(contexts[label]) for label in ("electrostatic", PEER, "mechanical")
    )
    plain_peer = running.model_forces(case.context(with_peer(coupled=False), options.platform))
    # The model's forces are far larger than the coupling's, and each side rounds them in its own
    # way. So each side's own are taken off.
    own = running.relative_error(plain, plain_peer)
    error = running.relative_error(ours - plain, peer - plain_peer)
    print(
        f"\n{title}: forces differ from the PythonForce's by {own:.1e} of the model's, and by "
        f"{error:.1e} of the coupling's"
    )
    if not (own < 1e-2 and error < 1e-3):
        return False

    def time(label: str) -> float:
        steps = max(options.steps // 20, 1) if label == PEER else options.steps
        return running.microseconds_per_step(contexts[label], steps, 1)

    rounds = [{label: time(label) for label in contexts} for _ in range(options.rounds)]
    times = {label: statistics.median(each[label] for each in rounds) for label in contexts}
    print("\n| System | µs per step | Over mechanical |\n|---|---|---|")
    for label, microseconds in times.items():
        print(f"| {label} | {microseconds:,.0f} | {microseconds / times['mechanical']:.2f} |")
    return True


def speed(case: Solvated, options: argparse.Namespace) -> bool:
    scene, device = case.scene, running.torch_device(options.platform)
    for particle in scene.particles:
        # Random weights would tear the ligand apart.
        scene.system.setParticleMass(particle, scenes.HEAVY)
    with tempfile.TemporaryDirectory() as folder:
        file = architectures.save_aimnet2(Path(folder, "aimnet2.pt"), small=options.small)
        families: dict[str, tuple[str, Any, Callable[..., str], Callable[..., Any]]] = {
            "ani": ("ANI-1x", trained_ani1x(), models.register_ani, embedding_peer.ani),
            "aimnet2": ("AIMNet2 with D3", file, models.register_aimnet2, embedding_peer.aimnet2),
        }
        agree = []
        for key in options.models:
            title, source, register, peer = families[key]
            name = register(f"embedding::{key}", source, scene.numbers, compile=options.compile)
            agree.append(time_model(title, name, peer(source, scene, device), case, options))
    return all(agree)


def run_dynamics(label: str, system: openmm.System, case: Solvated, options: Any) -> float | None:
    """Return the drift in kJ/mol/ps, or None for a run that has failed."""
    system.addForce(openmm.MonteCarloBarostat(1, 300))
    freedom = 3 * system.getNumParticles() - system.getNumConstraints() - 3
    thermostat = openmm.LangevinMiddleIntegrator(300, 1, 2 * NVE_STEP)
    thermostat.setRandomNumberSeed(1)
    context = case.context(system, options.platform, thermostat)
    _report_lost_speed_ups(label, context)
    openmm.LocalEnergyMinimizer.minimize(context, 10, options.iterations)
    context.setVelocitiesToTemperature(300, 1)
    run = simulate(context, options.npt_ps, max(1, round(10 * options.npt_ps)), freedom)
    positions, ligand = _positions_of(context), set(case.scene.particles)
    longest = max(
        np.linalg.norm(positions[first.index] - positions[second.index])
        for first, second in case.topology.bonds()
        if first.index in ligand
    )
    print(
        f"{label}, NPT, 1 fs steps: {run.picoseconds[-1]:g} ps, {run.ns_per_day:.3g} ns/day, "
        f"{run.temperature[len(run.temperature) // 2 :].mean():.1f} K in the second half, and at "
        f"the end no ligand bond above {longest:.3f} nm",
        flush=True,
    )
    if not (np.isfinite(run.energy).all() and longest < LONGEST_BOND):
        return None

    end = context.getState(positions=True, velocities=True)
    system = copy.deepcopy(system)
    system.removeForce(system.getNumForces() - 1)
    integrator = openmm.VerletIntegrator(NVE_STEP)
    integrator.setConstraintTolerance(1e-8)
    context = case.context(system, options.platform, integrator)
    context.setPeriodicBoxVectors(*end.getPeriodicBoxVectors())
    context.setPositions(end.getPositions())
    context.setVelocities(end.getVelocities())
    _report_lost_speed_ups(label, context)
    run = simulate(context, options.nve_ps, max(1, round(options.nve_ps / NVE_STEP / 200)), freedom)
    if not np.isfinite(run.energy).all():
        return None
    times, energies = run.picoseconds, run.energy - run.energy[0]
    drift = float(np.polyfit(times, energies, 1)[0])
    parts = [np.polyfit(times[k], energies[k], 1)[0] for k in _fifths(len(times))]
    print(
        f"{label}, NVE, 0.5 fs steps: {times[-1]:g} ps, drift {drift:+.4f} ± "
        f"{statistics.stdev(parts) / len(parts) ** 0.5:.4f} kJ/mol/ps, standard deviation of the "
        f"energy {energies.std():.3f} kJ/mol",
        flush=True,
    )
    return drift


def _fifths(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), 5)


def dynamics(case: Solvated, options: argparse.Namespace) -> bool:
    model = trained_ani1x()
    model, numbers = model[0] if options.small else model, case.scene.numbers
    name = models.register_ani("embedding::dynamics", model, numbers, compile=options.compile)
    print(f"ANI-1x, trained, {'1 network' if options.small else '8 networks'}")
    embedded, plain = (
        run_dynamics(label, case.mixed(name, **VARIANTS[label]), case, options)
        for label in ("electrostatic", "mechanical")
    )
    if embedded is None or plain is None:
        print("A run has failed.")
        return False
    ratio = abs(embedded / plain)
    print(f"The drift is {ratio:.2f} times the mechanical run's, if both exceed their errors.")
    return True


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=("speed", "dynamics"))
    parser.add_argument("--platform", default=running.default_platform())
    parser.add_argument("--glycines", type=int, default=4, help="in the ligand")
    parser.add_argument("--box-size", type=float, help="in nm: 6.2 for speed and 3.2 for dynamics")
    parser.add_argument("--cutoff", type=float, default=0.9, help="in nm")
    parser.add_argument("--iterations", type=int, default=200, help="of the minimizer")
    parser.add_argument("--small", action="store_true", help="smaller networks, for a CPU")
    parser.add_argument(
        "--compile", action="store_const", const=True, default="auto", help="on a CPU too"
    )
    keys = ("ani", "aimnet2")
    parser.add_argument("--models", nargs="+", choices=keys, default=keys, help="to time")
    parser.add_argument("--steps", type=int, default=500, help="in a timed round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--npt-ps", type=float, default=100)
    parser.add_argument("--nve-ps", type=float, default=50)
    options = parser.parse_args(arguments)
    options.box_size = options.box_size or (6.2 if options.part == "speed" else 3.2)

    print(running.describe_machine(options.platform))
    case = solvated(options)
    print(f"A ligand of {len(case.scene.numbers)} among {len(case.scene.positions):,} atoms")
    return 0 if (speed if options.part == "speed" else dynamics)(case, options) else 1


if __name__ == "__main__":
    sys.exit(main())
