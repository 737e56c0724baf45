"""Time `getOutputs` beside a step, and beside the same read of the eager model.

    python benchmarks/outputs.py [ROW ...] [--platform NAME] [--reads N]

"Step and copy" is one step and then the positions, which any reporter waits for. Only ANI-1x has
trained weights. On the CPU only the own model is compiled. The exit status is 1 if the outputs
differ from the eager ones, or if a read on the fast path takes over 1.5 times a step and its copy.
"""

import argparse
import dataclasses
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import openmm
import torch
from torch import Tensor

import report
import running
import scenes
from cases import CASES, NAME
from networks import RADIUS_NM, Network
from openmmtorchop import Neighbors, TorchOpForce, unregister

COLUMNS = {
    "title": "",
    "atoms": "Atoms",
    "compiled": "Compiled",
    "step_us": "Step, µs",
    "copied_us": "Step and copy, µs",
    "read_us": "Read, µs",
    "ratio": "Read over step and copy",
    "eager_us": "Eager read, µs",
    "error": "Error",
}
TOLERANCE = 1e-3
LIMIT = 1.5


class Ensemble(torch.nn.Module):
    """Two networks, with their spread and each atom's number of neighbors as outputs."""

    def __init__(self, atoms: int) -> None:
        super().__init__()
        self.members = torch.nn.ModuleList(Network(atoms, width) for width in (16, 24))

    def forward(self, positions: Tensor, neighbors: Neighbors) -> dict[str, Tensor]:
        energies = torch.stack([member(positions, neighbors) for member in self.members])
        weights = (1 - neighbors.vectors.norm(dim=1) / RADIUS_NM) * neighbors.mask
        counts = weights.new_zeros(len(positions)).index_add(0, neighbors.edge_index[0], weights)
        return {"energy": energies.mean(), "spread": energies.std(), "coordination": counts}


ROWS = {
    "own": dataclasses.replace(
        CASES["list"],
        title="Two small networks",
        load=lambda scene: Ensemble(len(scene.numbers)).requires_grad_(False),
        options={"cutoff": RADIUS_NM, "compile": True},
    ),
    **{key: CASES[key] for key in ("ani", "ani-1029", "aimnet2", "aimnet2-d3-1029")},
    "ani-pme": dataclasses.replace(
        CASES["ani"],
        title="ANI-1x, trained, in 23,000 atoms of PME water",
        scene=scenes.droplet_in_pme_water,
    ),
}


def _microseconds(call: Callable[[], object], count: int) -> float:
    """The median leaves out the reads that prepare or check the fast form."""
    times = []
    for _ in range(count + 2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[2:])


def measure(key: str, platform: str, reads: int) -> dict[str, Any]:
    case = ROWS[key]
    scene = case.scene()
    model = case.load(scene)

    def start(**options: Any) -> tuple[TorchOpForce, openmm.Context]:
        force = TorchOpForce(case.ours(model, scene, **{**case.options, **options}))
        force.setParticles(scene.particles)
        force.setUsesPeriodicBoundaryConditions(scene.box is not None)
        context = scene.context(force, platform)
        unregister(NAME)
        return force, context

    force, context = start()
    row: dict[str, Any] = {"title": case.title, "atoms": len(scene.numbers)}
    row["compiled"] = "yes" if force.getExecutionInfo(context).compiled else "no"
    row["step_us"] = running.microseconds_per_step(context, reads)
    row["copied_us"] = _microseconds(lambda: running.advance(context, 1), reads)
    row["read_us"] = _microseconds(lambda: force.getOutputs(context), reads)
    row["ratio"] = row["read_us"] / row["copied_us"]

    eager, reference = start(compile=False, cuda_graph=False)
    row["eager_us"] = _microseconds(lambda: eager.getOutputs(reference), min(reads, 10))
    running.advance(context, 10)
    reference.setPositions(context.getState(positions=True).getPositions())
    ours, theirs = force.getOutputs(context), eager.getOutputs(reference)
    errors = [running.relative_error(ours[name].numpy(), theirs[name].numpy()) for name in theirs]
    return row | {"error": float(torch.tensor(errors).max())}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--platform", default=running.default_platform())
    parser.add_argument("--reads", type=int, default=100)
    options = parser.parse_args()
    if unknown := [key for key in options.rows if key not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}, only {', '.join(ROWS)}")
    print(running.describe_machine(options.platform))
    rows = [measure(key, options.platform, max(options.reads, 1)) for key in options.rows or ROWS]
    print(report.records(rows, COLUMNS))
    is_slow = any(row["compiled"] == "yes" and row["ratio"] > LIMIT for row in rows)
    return int(is_slow or not all(row["error"] < TOLERANCE for row in rows))


if __name__ == "__main__":
    sys.exit(main())
