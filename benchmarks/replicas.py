"""Time many Contexts on one GPU, replica exchange, and the interpolated step.

    python benchmarks/replicas.py               every row, each in a new process
    python benchmarks/replicas.py nvt npt       some of them

Run it alone on the GPU, since memory is that of the whole device, and with a core for each Context.
ANI-1x has trained weights, and TensorNet random ones. The exit status is 1 if a row fails, or if
the Contexts that it compares differ in their forces. A missed target is only printed.
"""

import argparse
import copy
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openmm
import torch
from openmm import app, unit

import report
import running
from cases import CASES
from contest import in_new_process
from makers import trained_ani1x
from many_molecules import conformers
from openmmtorchop import PerformanceWarning, ReplicaExchangeSampler, TorchOpForce

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import ligand_in_water

Options = argparse.Namespace
Row = dict[str, Any]
LAMBDA = "lambda_interpolate"
TOLERANCE = 1e-3
COLUMNS = {
    "title": "",
    "us": "µs per replica step",
    "ratio": "Ratio",
    "target": "Target",
    "verdict": "",
    "mb": "MB per replica",
}
FORMS = {False: "Plain ML/MM", "scaled": 'interpolate="scaled"', True: "interpolate=True"}


def simulation_of(system: openmm.System, start: Any, options: Options) -> app.Simulation:
    """Give a Simulation with a model of its own, at a State or at positions."""
    properties = {"Precision": "mixed"} if options.platform == "CUDA" else {"Threads": "1"}
    platform = openmm.Platform.getPlatform(options.platform)
    integrator = ligand_in_water.make_integrator()
    simulation = app.Simulation(
        app.Topology(), copy.deepcopy(system), integrator, platform, properties
    )
    context = simulation.context
    (context.setState if isinstance(start, openmm.State) else context.setPositions)(start)
    return simulation


def solvated(
    options: Options, forms: Sequence[Any], barostat: bool
) -> tuple[list[openmm.System], openmm.State]:
    """Give the ML/MM System for each value of `interpolate`, and a start that suits them all."""
    from openmmml import MLPotential

    force_field = app.ForceField("amber14-all.xml", "amber14/tip3p.xml")
    modeller = ligand_in_water.solvated_ligand(force_field, options.box_size)
    system = force_field.createSystem(modeller.topology, app.PME, 0.9 * unit.nanometer)
    if barostat:
        system.addForce(openmm.MonteCarloBarostat(1 * unit.bar, ligand_in_water.TEMPERATURE))
    classical = simulation_of(system, modeller.positions, options)
    classical.minimizeEnergy(maxIterations=max(10, options.steps))
    classical.context.setVelocitiesToTemperature(ligand_in_water.TEMPERATURE)
    classical.step(options.steps)
    ligand = [atom.index for atom in next(modeller.topology.chains()).atoms()]
    potential = MLPotential("torchop-ani", modelPath=trained_ani1x())
    mix = partial(potential.createMixedSystem, modeller.topology, system, ligand)
    start = classical.context.getState(positions=True, velocities=True)
    return [mix(interpolate=form) for form in forms], start


def megabytes_in_use(options: Options) -> float:
    if options.platform != "CUDA":
        return np.nan
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6


def microseconds(work: Callable[[], Any], steps: int, options: Options) -> float:
    """Give the median time for each of the `steps` replica steps in `work`, after a warm-up."""
    times = []
    for _ in range(1 + options.rounds):
        began = time.perf_counter()
        work()
        times.append(1e6 * (time.perf_counter() - began) / steps)
    return statistics.median(times[1:])


def time_steps(
    simulations: Sequence[app.Simulation],
    options: Options,
    mapping: Callable[..., Iterable[Any]] = map,
) -> float:
    contexts = [simulation.context for simulation in simulations]
    advance = partial(running.advance, steps=options.steps)
    steps = options.steps * len(contexts)
    return microseconds(lambda: list(mapping(advance, contexts)), steps, options)


def check_forces(context: openmm.Context, reference: openmm.Context) -> None:
    """`reference` is moved to where `context` is."""
    state = context.getState(positions=True, forces=True)
    reference.setState(state)
    found, expected = (
        each.getForces(asNumpy=True).value_in_unit_system(unit.md_unit_system)
        for each in (state, reference.getState(forces=True))
    )
    if not (error := running.relative_error(found, expected)) < TOLERANCE:
        raise RuntimeError(f"the forces of two Contexts differ by {error:.1e}")


def judged(ratio: float, bound: float, is_upper: bool = False) -> Row:
    is_met = ratio <= bound if is_upper else ratio >= bound
    target = f"{'≤' if is_upper else '≥'} {bound:.3g}"
    return {"ratio": ratio, "target": target, "verdict": "met" if is_met else "missed"}


def many_contexts(system: openmm.System, start: Any, target: float, options: Options) -> list[Row]:
    """The ratio is throughput over that of one Context, but in the last row."""
    simulations = [simulation_of(system, start, options)]
    alone, before = time_steps(simulations, options), megabytes_in_use(options)
    most = max(options.contexts)
    simulations += [simulation_of(system, start, options) for _ in range(most - 1)]
    # These come first, since a Context keeps its own stream for a while after threads have run.
    in_turn = time_steps(simulations, options)
    rows: list[Row] = [
        {"title": "1 Context", "us": alone},
        {"title": f"{most} in turn", "us": in_turn, "ratio": alone / in_turn},
    ]
    for count in sorted(set(options.contexts)):
        with ThreadPoolExecutor(count) as pool:
            us = time_steps(simulations[:count], options, pool.map)
        verdict = judged(alone / us, target) if count == 16 else {"ratio": alone / us}
        rows.append({"title": f"{count} in threads", "us": us} | verdict)
    rows[-1]["mb"] = (megabytes_in_use(options) - before) / (most - 1)
    slowest = max(row["us"] for row in rows[2:])
    title = "The slowest in threads, against in turn"
    rows.append({"title": title, "us": slowest} | judged(in_turn / slowest, 1))
    for simulation in simulations[1:]:
        check_forces(simulation.context, simulations[0].context)
    return rows


def in_vacuum(key: str, target: float, options: Options) -> list[Row]:
    case, scene = CASES[key], conformers(1, 40)
    scene.system.addForce(TorchOpForce(case.ours(case.load(scene), scene, replace=True)))
    return many_contexts(scene.system, scene.positions, target, options)


def in_water(barostat: bool, target: float, options: Options) -> list[Row]:
    (system,), start = solvated(options, [False], barostat)
    return many_contexts(system, start, target, options)


def exchange(options: Options) -> list[Row]:
    """The ratio is throughput over the first row's. Exchanges and all their energies count."""
    (nested, scaled), start = solvated(options, [True, "scaled"], True)
    states = [{LAMBDA: value} for value in np.linspace(0, 1, options.windows)]
    stock, rows, contexts = app.ReplicaExchangeSampler, [], []
    for title, kind, system in [
        (f"OpenMM's sampler, {FORMS[True]}", stock, nested),
        (f"OpenMM's sampler, {FORMS['scaled']}", stock, scaled),
        (f"Concurrent sampler, {FORMS['scaled']}", ReplicaExchangeSampler, scaled),
    ]:
        sampler = kind(states, simulation_of(system, start, options), options.steps)
        running.advance(sampler.simulation.context, options.steps)
        before = megabytes_in_use(options)
        us = microseconds(partial(sampler.simulate, 1), options.steps * len(states), options)
        rows.append({"title": title, "us": us, "ratio": rows[0]["us"] / us if rows else None})
        contexts.append(sampler.simulation.context)
    rows[-1] |= judged(rows[-1]["ratio"], 3)
    rows[-1]["mb"] = (megabytes_in_use(options) - before) / (len(states) - 1)
    for simulation in sampler.simulations:
        contexts[0].setParameter(LAMBDA, simulation.context.getParameter(LAMBDA))
        check_forces(simulation.context, contexts[0])
    return rows


def interpolation(options: Options) -> list[Row]:
    """The ratio is time over the first row's."""
    systems, start = solvated(options, list(FORMS), False)
    plain, scaled, nested = simulations = [simulation_of(each, start, options) for each in systems]
    check_forces(scaled.context, plain.context)
    for simulation in (scaled, nested):
        simulation.context.setParameter(LAMBDA, 0.5)
    check_forces(scaled.context, nested.context)
    times = [time_steps([simulation], options) for simulation in simulations]
    rows = [
        {"title": title, "us": us, "ratio": us / times[0]}
        for title, us in zip(FORMS.values(), times, strict=True)
    ]
    rows[1] |= judged(rows[1]["ratio"], 1.3, is_upper=True)
    return rows


ROWS: dict[str, tuple[str, Callable[[Options], list[Row]]]] = {
    "ani": ("ANI-1x, 40 atoms", partial(in_vacuum, "ani", 3.2)),
    "tensornet": ("TensorNet, 40 atoms", partial(in_vacuum, "tensornet", 2.5)),
    "nvt": ("ANI-1x ligand in water, NVT", partial(in_water, False, 1.8)),
    "npt": ("ANI-1x ligand in water, NPT", partial(in_water, True, 1.6)),
    "exchange": ("Replica exchange of that ligand, NPT", exchange),
    "interpolation": ("One interpolated step of that ligand, NVT", interpolation),
}


def measure(key: str, options: Options) -> str:
    rows = ROWS[key][1](options)
    if options.platform != "CUDA":
        for row in rows:
            row |= {"mb": None, "target": None, "verdict": None}
    return report.records(rows, COLUMNS)


def _measure_quietly(key: str, options: Options) -> str:
    # The makers' packages warn on import. Without a speed-up, a time would mean nothing.
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", PerformanceWarning)
    return measure(key, options)


def parse_options(arguments: list[str] | None = None) -> Options:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="row", help=", ".join(ROWS))
    parser.add_argument("--platform", choices=["CUDA", "CPU"], default=running.default_platform())
    parser.add_argument("--contexts", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--windows", type=int, default=12)
    parser.add_argument("--box-size", type=float, default=3.0, help="around the ligand, in nm")
    parser.add_argument("--steps", type=int, help="in a turn or an iteration: 500 on CUDA, else 2")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns")
    options = parser.parse_args(arguments)
    if options.steps is None:
        options.steps = 500 if options.platform == "CUDA" else 2
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown rows {sorted(unknown)}; choose from {', '.join(ROWS)}")
    if min(*options.contexts, options.windows) < 2 or min(options.steps, options.rounds) < 1:
        parser.error("it takes at least 2 Contexts, 2 windows, 1 step and 1 round")
    return options


def main() -> int:
    options, failed = parse_options(), False
    print(running.describe_machine(options.platform))
    for key in options.rows or ROWS:
        print(f"\n## {ROWS[key][0]}\n", flush=True)
        try:
            print(in_new_process(_measure_quietly, key, options), flush=True)
        except Exception as error:
            print(f"Failed: {type(error).__name__}: {error}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
