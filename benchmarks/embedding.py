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
from typing import Any

import openmm

import architectures
import embedding_peer
import running
import scenes
from embedding_dynamics import dynamics
from embedding_scene import VARIANTS, Solvated, report_lost_speed_ups, solvated
from makers import trained_ani1x
from openmmtorchop import models

PEER = "electrostatic, PythonForce"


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
        report_lost_speed_ups(label, context)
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
    parser.add_argument("--nve-ps", type=float, default=50, help="of each run")
    parser.add_argument("--nve-fs", type=float, nargs="+", default=[0.5, 1], help="step sizes")
    parser.add_argument("--runs", type=int, default=16, help="at constant energy, in threads")
    options = parser.parse_args(arguments)
    if options.runs < 2 or not min(options.nve_fs) > 0:
        parser.error("it takes at least 2 runs, and positive step sizes")
    options.box_size = options.box_size or (6.2 if options.part == "speed" else 3.2)

    print(running.describe_machine(options.platform))
    case = solvated(options)
    print(f"A ligand of {len(case.scene.numbers)} among {len(case.scene.positions):,} atoms")
    return 0 if (speed if options.part == "speed" else dynamics)(case, options) else 1


if __name__ == "__main__":
    sys.exit(main())
