"""Compare the stability and the drift of electrostatic and mechanical embedding.

The total energy walks at random, so one run's slope is mostly chance. The drift is the mean slope
of independent runs, and its error comes from their scatter.
"""

from __future__ import annotations

import argparse
import copy
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import openmm

from ani_dynamics import LONGEST_BOND, Run, simulate
from embedding_scene import VARIANTS, Solvated, positions_of, report_lost_speed_ups
from makers import trained_ani1x
from openmmtorchop import models


class Drift(NamedTuple):
    """A mean slope and its standard error, in kJ/mol/ps."""

    value: float
    error: float


class Unstable(Exception):
    pass


def drift_of(runs: list[Run]) -> Drift:
    slopes = [np.polyfit(run.picoseconds, run.energy - run.energy[0], 1)[0] for run in runs]
    return Drift(np.mean(slopes), np.std(slopes, ddof=1) / np.sqrt(len(slopes)))


def describe_ratio(embedded: Drift, plain: Drift) -> str:
    if abs(plain.value) < 3 * plain.error:
        return "The drift is given no ratio, since the mechanical one is within 3 errors of zero."
    ratio = abs(embedded.value / plain.value)
    error = np.hypot(embedded.error, ratio * plain.error) / abs(plain.value)
    return f"The drift is {ratio:.2f} ± {error:.2f} times the mechanical one."


def _freedom(system: openmm.System) -> int:
    return 3 * system.getNumParticles() - system.getNumConstraints() - 3


def equilibrate(
    label: str, system: openmm.System, case: Solvated, options: argparse.Namespace
) -> list[openmm.State]:
    """Run at 300 K and 1 bar, and then give a start for each run at constant energy."""
    system = copy.deepcopy(system)
    system.addForce(openmm.MonteCarloBarostat(1, 300))
    thermostat = openmm.LangevinMiddleIntegrator(300, 1, 0.001)
    thermostat.setRandomNumberSeed(1)
    context = case.context(system, options.platform, thermostat)
    report_lost_speed_ups(label, context)
    openmm.LocalEnergyMinimizer.minimize(context, 10, options.iterations)
    context.setVelocitiesToTemperature(300, 1)
    stride = max(1, round(10 * options.npt_ps))
    run = simulate(context, options.npt_ps, stride, _freedom(system))
    positions, ligand = positions_of(context), set(case.scene.particles)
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
        raise Unstable(f"{label}, NPT")
    starts = []
    for _ in range(options.runs):
        thermostat.step(stride)
        starts.append(context.getState(positions=True, velocities=True))
    return starts


def conserve(
    label: str, contexts: list[openmm.Context], starts: list[openmm.State], fs: float, ps: float
) -> Drift:
    def run_one(context: openmm.Context, start: openmm.State) -> Run:
        context.getIntegrator().setStepSize(fs / 1000)
        context.setState(start)
        return simulate(context, ps, max(1, round(5 * ps / fs)), _freedom(context.getSystem()))

    with ThreadPoolExecutor(len(contexts)) as pool:
        runs = list(pool.map(run_one, contexts, starts))
    if not all(np.isfinite(run.energy).all() for run in runs):
        raise Unstable(f"{label}, NVE, {fs:g} fs steps")
    drift = drift_of(runs)
    print(
        f"{label}, NVE, {fs:g} fs steps: {len(runs)} runs of {runs[0].picoseconds[-1]:g} ps, drift "
        f"{drift.value:+.4f} ± {drift.error:.4f} kJ/mol/ps, standard deviation of the energy "
        f"{np.mean([run.energy.std() for run in runs]):.3f} kJ/mol",
        flush=True,
    )
    return drift


def drifts(label: str, name: str, case: Solvated, options: argparse.Namespace) -> list[Drift]:
    """Give the drift at each step size."""
    system = case.mixed(name, **VARIANTS[label])
    starts, contexts = equilibrate(label, system, case, options), []
    for _ in starts:
        integrator = openmm.VerletIntegrator(0.001)
        integrator.setConstraintTolerance(1e-8)
        contexts.append(case.context(system, options.platform, integrator))
        report_lost_speed_ups(label, contexts[-1])
    return [conserve(label, contexts, starts, fs, options.nve_ps) for fs in options.nve_fs]


def dynamics(case: Solvated, options: argparse.Namespace) -> bool:
    model = trained_ani1x()
    model, numbers = model[0] if options.small else model, case.scene.numbers
    name = models.register_ani("embedding::dynamics", model, numbers, compile=options.compile)
    print(f"ANI-1x, trained, {'1 network' if options.small else '8 networks'}")
    try:
        both = [drifts(label, name, case, options) for label in ("electrostatic", "mechanical")]
    except Unstable as error:
        print(f"A run has failed: {error}.")
        return False
    for fs, embedded, plain in zip(options.nve_fs, *both, strict=True):
        print(f"Steps of {fs:g} fs. {describe_ratio(embedded, plain)}")
    return True
