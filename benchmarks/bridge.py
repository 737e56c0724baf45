"""Time the plugin against PythonForce, with models whose own cost is small and known.

python benchmarks/bridge.py [--cpu] [--json FILE]

The networks have seeded random weights. Forces are compared before anything is timed.
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import openmm
import torch
from openmm import app, unit
from torch import Tensor, nn

from molecules import paclitaxel
from openmmtorchop import TorchOpForce, register

Model = Callable[[Tensor], Tensor]
RADIUS_NM = 0.5


def trivial(positions: Tensor) -> Tensor:
    return (positions**2).sum()


class Network(nn.Module):
    """Three layers of message passing between all pairs, or over a neighbor list."""

    def __init__(self, atoms: int, width: int = 64, basis: int = 16) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Parameter(torch.randn(atoms, width))
        self.centers = nn.Parameter(torch.linspace(0, RADIUS_NM, basis))
        self.filters = nn.ModuleList(nn.Linear(basis, width) for _ in range(3))
        self.updates = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(3)
        )
        self.readout = nn.Linear(width, 1)

    def forward(self, positions: Tensor, neighbors: Any = None) -> Tensor:
        vectors = positions[:, None] - positions if neighbors is None else neighbors.vectors
        distances = ((vectors**2).sum(-1, keepdim=True) + 1e-6).sqrt()
        envelope = (1 - (distances / RADIUS_NM).clamp(max=1) ** 2) ** 2
        expansion = torch.exp(-500 * (distances - self.centers) ** 2)
        features = self.features
        for filter, update in zip(self.filters, self.updates, strict=True):
            weights = filter(expansion) * envelope
            if neighbors is None:
                messages = (weights * features).sum(1)
            else:
                first, second = neighbors.edge_index
                messages = torch.zeros_like(features).index_add(
                    0, first, weights * features[second]
                )
            features = features + update(messages / 10)
        return self.readout(features).sum()


def energy_and_forces(model: Model, positions: Tensor) -> tuple[Tensor, Tensor]:
    positions = positions.detach().requires_grad_()
    energy = model(positions)
    return energy.detach(), -torch.autograd.grad(energy, positions)[0]


class HandCaptured:
    """What a careful user writes: the compiled model and its gradient in one CUDA graph."""

    def __init__(self, model: Model, positions: np.ndarray) -> None:
        compiled = torch.compile(model, fullgraph=True, dynamic=False)
        self.input = torch.tensor(positions, dtype=torch.float32, device="cuda")
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            for _ in range(3):
                energy_and_forces(compiled, self.input)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.outputs = energy_and_forces(compiled, self.input)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        self.input.copy_(positions)
        self.graph.replay()
        return self.outputs


def python_force(evaluate: Any, device: str, particles: list[int]) -> openmm.Force:
    def compute(state: openmm.State) -> tuple[float, np.ndarray]:
        positions = state.getPositions(asNumpy=True).value_in_unit(unit.nanometer)
        energy, forces = evaluate(torch.tensor(positions, dtype=torch.float32, device=device))
        return energy.item(), forces.cpu().numpy()

    return openmm.PythonForce(compute, {}, particles)


def plugin_force(model: Model, particles: list[int], **options: Any) -> TorchOpForce:
    force = TorchOpForce(
        register("bench::model", model, dtype=torch.float32, replace=True, **options)
    )
    force.setParticles(particles)
    return force


def molecule() -> tuple[openmm.System, np.ndarray]:
    """Paclitaxel with very heavy atoms, so that random weights do not tear it apart."""
    positions = paclitaxel()[1] / 10
    system = openmm.System()
    for _ in positions:
        system.addParticle(1e6)
    return system, positions


def water() -> tuple[openmm.System, np.ndarray]:
    forcefield = app.ForceField("tip3p.xml")
    modeller = app.Modeller(app.Topology(), [])
    modeller.addSolvent(forcefield, boxSize=openmm.Vec3(6.2, 6.2, 6.2))
    system = forcefield.createSystem(
        modeller.topology, nonbondedMethod=app.PME, nonbondedCutoff=0.9 * unit.nanometer
    )
    # PythonForce unwraps a subset wrongly, so the middle of the water must be that of the box.
    return system, np.array(modeller.positions.value_in_unit(unit.nanometer)) + 3.1


class Workload:
    """One System with each of several model forces, timed in turns so that drift hits all alike."""

    def __init__(self, system: openmm.System, positions: np.ndarray, platform: str) -> None:
        self.system, self.positions, self.platform = system, positions, platform
        self._runs: dict[str, Callable[[int], None]] = {}
        self._expected: np.ndarray | None = None

    def add(self, label: str, force: openmm.Force | None) -> None:
        system = copy.deepcopy(self.system)
        if force is not None:
            force.setForceGroup(1)
            system.addForce(force)
        integrator = openmm.LangevinMiddleIntegrator(300, 1, 0.001)
        properties = {"Precision": "mixed"} if self.platform == "CUDA" else {}
        platform = openmm.Platform.getPlatformByName(self.platform)
        context = openmm.Context(system, integrator, platform, properties)
        context.setPositions(self.positions)
        if force is not None:
            self._check(label, context.getState(forces=True, groups={1}).getForces(True)._value)

        def run(count: int) -> None:
            integrator.step(count)
            context.getState(positions=True)

        self._runs[label] = run
        if isinstance(force, TorchOpForce) and force.getExecutionInfo(context).cuda_graph:
            # The very graph that the plugin replays, which is the floor for its step.
            self.add_graph(f"{label}, its graph alone", force._binding(context)._runner.graph)

    def add_graph(self, label: str, graph: Any) -> None:
        def run(count: int) -> None:
            for _ in range(count):
                graph.replay()
            torch.cuda.synchronize()

        self._runs[label] = run

    def microseconds(self) -> dict[str, float]:
        """The median time per step over eleven rounds, in which each row runs for about 80 ms."""

        def once(label: str, count: int) -> float:
            start = time.perf_counter()
            self._runs[label](count)
            return (time.perf_counter() - start) / count

        counts = {}
        for label in self._runs:
            once(label, 10)
            counts[label] = max(10, int(0.08 / once(label, 30)))
        rounds = [{label: once(label, counts[label]) for label in counts} for _ in range(11)]
        return {label: 1e6 * statistics.median(row[label] for row in rounds) for label in counts}

    def _check(self, label: str, forces: np.ndarray) -> None:
        if self._expected is None:
            self._expected = forces
        error = np.linalg.norm(forces - self._expected) / np.linalg.norm(self._expected)
        if not error < 1e-4:
            raise RuntimeError(f"{label}: the forces differ from the first row's by {error:.2g}")


def compare(workload: Workload, model: Model, particles: list[int]) -> dict[str, float]:
    device = "cuda" if workload.platform == "CUDA" else "cpu"
    if isinstance(model, nn.Module):
        model.to(device).requires_grad_(False)
    workload.add("no model", None)
    eager = python_force(lambda x: energy_and_forces(model, x), device, particles)
    workload.add("PythonForce, eager", eager)
    off = {"compile": False, "cuda_graph": False}
    workload.add("TorchOpForce, eager", plugin_force(model, particles, **off))
    if device == "cuda":
        captured = HandCaptured(model, workload.positions[particles or slice(None)])
        workload.add_graph("hand-captured graph alone", captured.graph)
        workload.add("PythonForce, hand-captured", python_force(captured, device, particles))
        workload.add("TorchOpForce", plugin_force(model, particles))
    return workload.microseconds()


def with_neighbor_list() -> dict[str, float]:
    """The cost of the overflow check is the step less its graph, beside the same without a list."""
    workload = Workload(*molecule(), "CUDA")
    workload.add("TorchOpForce", plugin_force(Network(113), [], cutoff=RADIUS_NM))
    return workload.microseconds()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="time the CPU platform, not CUDA")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    arguments = parser.parse_args()
    results = {}

    def report(title: str, times: dict[str, float]) -> None:
        results[title] = times
        print(f"\n{title} (µs per step)")
        print(
            "\n".join(f"  {label:<34}{value:10.1f}" for label, value in times.items()), flush=True
        )

    platform = "CPU" if arguments.cpu else "CUDA"
    for title, model in (("trivial", trivial), ("network", Network(113))):
        times = compare(Workload(*molecule(), platform), model, [])
        report(f"{platform}, {title}, 113 atoms", times)
    if not arguments.cpu:
        system, positions = water()
        # The 16 waters nearest the middle of the box.
        nearest = np.linalg.norm(positions[::3] - positions.mean(0), axis=1).argsort()[:16]
        particles = [int(3 * water + atom) for water in nearest for atom in range(3)]
        times = compare(Workload(system, positions, "CUDA"), Network(48), particles)
        report(f"CUDA, network on 48 of {len(positions):,} atoms, PME", times)
        report("CUDA, network on a neighbor list, 113 atoms", with_neighbor_list())
        print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
