"""Correct a force field's hydration free energy to ANI's, with replica exchange and MBAR.

    python examples/ml_correction.py                      alanine dipeptide, 12 windows of 100 ps
    python examples/ml_correction.py --iterations 400     the same run, continued to 200 ps

The ligand's own energy goes from Amber's to ANI's, in water and in vacuum. The difference between
those two legs is what to add to Amber's hydration free energy. It needs openmmml, torchani, pymbar
and matplotlib, and writes convergence.png.
"""

from __future__ import annotations

import argparse
import logging
import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openmm
from matplotlib.figure import Figure
from numpy.typing import NDArray
from openmm import app, unit
from openmmml import MLPotential

from ligand_in_water import TEMPERATURE, make_integrator, solvated_ligand
from openmmtorchop import ReplicaExchangeSampler

# pymbar logs pages of advice as it is imported.
logging.getLogger("pymbar").setLevel(logging.ERROR)
# It uses JAX where that is installed, which would take three quarters of the GPU's memory.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
import pymbar  # noqa: E402

KT = (unit.MOLAR_GAS_CONSTANT_R * TEMPERATURE).value_in_unit(unit.kilojoule_per_mole)
SAMPLERS = {"concurrent": ReplicaExchangeSampler, "stock": app.ReplicaExchangeSampler}
FEWEST_ITERATIONS = 10
# The usual lower bound on MBAR's overlap between neighboring windows.
LEAST_OVERLAP = 0.03


class Samples(NamedTuple):
    """Energies over kT as [iteration, replica, window], and each replica's window at the time."""

    energies: NDArray[np.float64]
    windows: NDArray[np.int64]

    def first(self, iterations: int) -> Samples:
        return Samples(self.energies[:iterations], self.windows[:iterations])


class Estimate(NamedTuple):
    """The free energy from MM to ML and its standard error, in kJ/mol."""

    value: float
    error: float
    independent_iterations: int
    overlap: float


def build(folder: Path, in_water: bool, options: argparse.Namespace) -> None:
    """Save one leg's System, whose `lambda_interpolate` goes from MM at 0 to ML/MM at 1."""
    force_field = app.ForceField("amber14-all.xml", "amber14/tip3p.xml")
    modeller = solvated_ligand(force_field, options.box_size)
    if in_water:
        system = force_field.createSystem(modeller.topology, app.PME, 0.9 * unit.nanometer)
        system.addForce(openmm.MonteCarloBarostat(1 * unit.bar, TEMPERATURE))
    else:
        modeller.deleteWater()
        modeller.topology.setPeriodicBoxVectors(None)
        system = force_field.createSystem(modeller.topology)
    ligand = [atom.index for atom in next(modeller.topology.chains()).atoms()]
    potential = MLPotential("torchop-ani", modelPath=options.model)
    system = potential.createMixedSystem(modeller.topology, system, ligand, interpolate="scaled")
    folder.mkdir(parents=True, exist_ok=True)
    app.PDBFile.writeFile(modeller.topology, modeller.positions, str(folder / "start.pdb"))
    (folder / "system.xml").write_text(openmm.XmlSerializer.serialize(system))


def sample(folder: Path, options: argparse.Namespace) -> None:
    """Run the leg that is saved in `folder`, or continue it, until it has all its iterations."""
    start = app.PDBFile(str(folder / "start.pdb"))
    system = openmm.XmlSerializer.deserialize((folder / "system.xml").read_text())
    platform = openmm.Platform.getPlatform(options.platform)
    # In single precision, ANI's self energies would round the total to 0.1 kJ/mol.
    properties = {"Threads": "1"} if options.platform == "CPU" else {"Precision": "mixed"}
    simulation = app.Simulation(start.topology, system, make_integrator(), platform, properties)
    simulation.context.setPositions(start.positions)
    samples = folder / "samples"
    resume = (samples / "checkpoint_0.xml").exists()
    if not resume:
        # A run that ended within its first iteration has left these, with no sample in them.
        for name in ("log.csv", "energy.csv"):
            (samples / name).unlink(missing_ok=True)
        simulation.minimizeEnergy(maxIterations=options.minimization)
        simulation.context.setVelocitiesToTemperature(TEMPERATURE)

    states = [{"lambda_interpolate": value} for value in np.linspace(0, 1, options.windows)]
    sampler = SAMPLERS[options.sampler](states, simulation, options.steps)
    reporter = app.ReplicaExchangeReporter(
        str(samples), 1, sampler, energy=True, checkpoints=True, resume=resume
    )
    first, began = sampler.currentIteration, time.perf_counter()

    def show_progress(sampler: app.ReplicaExchangeSampler) -> None:
        done, total = sampler.currentIteration, options.iterations
        if done in (first + 1, total) or done % max(1, total // 20) == 0:
            left = (total - done) * (time.perf_counter() - began) / (done - first)
            print(f"{folder.name}: iteration {done} of {total}, {left:.0f} s left", flush=True)

    sampler.reporters += [reporter, show_progress]
    sampler.simulate(options.iterations - first)


def read_samples(folder: Path) -> Samples:
    """Read a leg's reports. The energies lack the pressure's term, which cancels."""
    rows = np.loadtxt(folder / "samples" / "energy.csv", delimiter=",", ndmin=2)
    log = np.loadtxt(folder / "samples" / "log.csv", np.int64, delimiter=",", skiprows=1, ndmin=2)
    count = round(rows.shape[1] ** 0.5)
    return Samples(rows.reshape(-1, count, count), log[:, -count:])


def solve(energies: NDArray[np.float64], windows: NDArray[np.int64]) -> pymbar.MBAR:
    count = energies.shape[-1]
    # MBAR needs the number of samples from each window, and not which they are.
    drawn = np.bincount(windows.ravel(), minlength=count)
    return pymbar.MBAR(energies.reshape(-1, count).T, drawn, solver_protocol="robust")


def error_between_replicas(energies: NDArray[np.float64], windows: NDArray[np.int64]) -> float:
    """Return the jackknife's standard error over kT, from leaving out each replica in turn.

    A replica can stay in one conformation for longer than the run. That shows as no correlation in
    time, so MBAR's own error misses it.
    """
    count = windows.shape[1]
    fits = [solve(np.delete(energies, i, 1), np.delete(windows, i, 1)).f_k for i in range(count)]
    return float(np.sqrt((count - 1) * np.var([fit[-1] - fit[0] for fit in fits])))


def estimate(samples: Samples) -> Estimate:
    """Run MBAR on the iterations that are past equilibration and independent of each other."""
    # MBAR converges badly on the half a million kT between the ends, so that is added afterwards.
    energies = samples.energies - samples.energies[..., :1]
    offsets = energies.mean((0, 1))
    energies -= offsets
    series = energies[..., -1].sum(1)
    first, inefficiency, _ = pymbar.timeseries.detect_equilibration(series)
    kept = pymbar.timeseries.subsample_correlated_data(series[first:], g=inefficiency)
    energies, windows = energies[first:][kept], samples.windows[first:][kept]
    mbar = solve(energies, windows)
    result = mbar.compute_free_energy_differences()
    value = result["Delta_f"][0, -1] + offsets[-1]
    error = max(result["dDelta_f"][0, -1], error_between_replicas(energies, windows))
    overlap = np.diag(mbar.compute_overlap()["matrix"], 1).min()
    return Estimate(KT * value, KT * error, len(kept), overlap)


def plot_convergence(legs: dict[str, Samples], path: Path) -> None:
    """Draw the correction from ever more of the run. It has converged where it is level."""
    total = min(len(leg.energies) for leg in legs.values())
    counts = np.unique(np.linspace(max(FEWEST_ITERATIONS, total / 10), total, 10).astype(int))
    water, vacuum = (
        np.array([estimate(legs[name].first(count)) for count in counts])
        for name in ("water", "vacuum")
    )
    values, errors = water[:, 0] - vacuum[:, 0], np.hypot(water[:, 1], vacuum[:, 1])
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhspan(values[-1] - errors[-1], values[-1] + errors[-1], alpha=0.2)
    axes.errorbar(counts, values, errors, marker="o", capsize=3)
    axes.set(xlabel="Iterations", ylabel="Correction to the hydration free energy (kJ/mol)")
    figure.savefig(path, dpi=150)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    count = openmm.Platform.getNumPlatforms()
    present = {openmm.Platform.getPlatform(index).getName() for index in range(count)}
    platforms = [name for name in ("CUDA", "CPU", "OpenCL") if name in present]
    parser.add_argument("--platform", choices=platforms, default=platforms[0])
    parser.add_argument("--model", default="ANI2x", help="a torchani model's name, or a file")
    parser.add_argument("--box-size", type=float, default=3.0, help="in nm")
    parser.add_argument("--minimization", type=int, default=500, help="the most iterations")
    parser.add_argument("--windows", type=int, default=12)
    parser.add_argument("--steps", type=int, default=500, help="of 1 fs, between exchanges")
    parser.add_argument("--iterations", type=int, default=200, help="in all, earlier runs included")
    parser.add_argument("--sampler", choices=SAMPLERS, default="concurrent")
    parser.add_argument("--output", type=Path, default=Path("ml_correction"))
    options = parser.parse_args(arguments)
    if options.windows < 2 or options.steps < 1 or options.iterations < FEWEST_ITERATIONS:
        parser.error(f"it takes at least 2 windows, 1 step and {FEWEST_ITERATIONS} iterations")
    return options


def main() -> None:
    options, legs = parse_options(), {}
    record = options.output / "options.txt"
    fixed = f"--model {options.model} --box-size {options.box_size} --windows {options.windows}"
    if not (record.exists() and (options.output / "water/samples/checkpoint_0.xml").exists()):
        for name in ("water", "vacuum"):
            build(options.output / name, name == "water", options)
        record.write_text(fixed)
    elif record.read_text() != fixed:
        raise SystemExit(f"This run began with {record.read_text()}. Pass that or a new --output.")
    for name in ("water", "vacuum"):
        sample(options.output / name, options)
        legs[name] = read_samples(options.output / name)

    water, vacuum = results = [estimate(samples) for samples in legs.values()]
    for name, leg in zip(legs, results, strict=True):
        print(
            f"MM to ML in {name}: {leg.value:.2f} +- {leg.error:.2f} kJ/mol, from "
            f"{leg.independent_iterations} independent iterations, with overlap {leg.overlap:.2f}"
        )
        if leg.overlap < LEAST_OVERLAP or leg.independent_iterations < 50:
            print("    That is too little to trust the error. Use more windows or iterations.")
    value, error = water.value - vacuum.value, np.hypot(water.error, vacuum.error)
    print(f"Correction to the hydration free energy: {value:.2f} +- {error:.2f} kJ/mol")
    plot_convergence(legs, options.output / "convergence.png")


if __name__ == "__main__":
    main()
