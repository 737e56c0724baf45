"""Time the model adapters on paclitaxel beside the same models under PythonForce.

    python benchmarks/models.py                     the whole table
    python benchmarks/models.py mace tensornet      some rows
    python benchmarks/models.py mace --compile-only ours     fill the compile cache and stop

Forces are compared before anything is timed. Only ANI-1x has trained weights. The others have
random ones, so their atoms are tethered, in the same way for both forces.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import openmm
import torch

import architectures
import vacuum
from molecules import paclitaxel
from openmmtorchop import TorchOpForce, models

TOLERANCE = 1e-4
NUMBERS, POSITIONS = paclitaxel()


@dataclass
class Row:
    """One model, registered through its adapter and wrapped in PythonForce."""

    title: str
    ours: Callable[[], str]
    peer: Callable[[str], openmm.Force] | None
    peer_title: str = "eager"
    target: float | None = None
    trained: bool = False


def trained_ani1x() -> Any:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import ani_weights

    return ani_weights.trained_ani1x()


def ani_peer(device: str) -> openmm.Force:
    model = trained_ani1x().to(device)
    numbers = torch.tensor([NUMBERS], device=device)
    return vacuum.python_force(lambda x: model((numbers, x[None])).energies, vacuum.HARTREE, device)


def aimnet2_peer(device: str) -> openmm.Force:
    model = architectures.aimnet2().to(device)
    inputs = {"numbers": torch.tensor([NUMBERS]).to(device), "charge": torch.zeros(1).to(device)}
    return vacuum.python_force(
        lambda x: model({"coord": x[None], **inputs})["energy"], vacuum.EV, device
    )


def aimnet2_with_dispersion() -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = architectures.save_aimnet2(Path(folder, "model.pt"))
        return models.register_aimnet2("benchmark::aimnet2_d3", path, NUMBERS)


def mace_peer(device: str) -> openmm.Force:
    model = architectures.mace().to(device)
    from mace.data.neighborhood import get_neighborhood

    cutoff = float(model.r_max)
    constants = {
        "node_attrs": (torch.tensor(NUMBERS).to(device)[:, None] == model.atomic_numbers).float(),
        "batch": torch.zeros(len(NUMBERS), dtype=torch.long, device=device),
        "ptr": torch.tensor([0, len(NUMBERS)], device=device),
        "cell": torch.eye(3, device=device),
    }

    def compute(state: openmm.State) -> tuple[float, vacuum.Array]:
        # As in OpenMM-ML and in the makers' calculator, the neighbor list is made on the host.
        positions = state.getPositions(asNumpy=True).value_in_unit(openmm.unit.angstrom)
        edges, shifts, *_ = get_neighborhood(positions, cutoff, (False,) * 3, np.eye(3))
        inputs = {
            "positions": torch.tensor(positions, dtype=torch.float32, device=device),
            "shifts": torch.tensor(shifts, dtype=torch.float32, device=device),
            "edge_index": torch.tensor(edges, dtype=torch.long, device=device),
        }
        outputs = model(constants | inputs)
        forces = outputs["forces"].detach().cpu().numpy()
        return outputs["interaction_energy"].item() * vacuum.EV, forces * (10 * vacuum.EV)

    return openmm.PythonForce(compute)


def tensornet_peer(device: str) -> openmm.Force:
    # OpenMM-ML's settings: room for 64 neighbors per atom, one eager call, then reduce-overhead.
    model = architectures.tensornet(static_shapes=True).to(device)
    numbers = torch.tensor(NUMBERS, device=device)
    inputs = {"z": numbers, "batch": torch.zeros_like(numbers), "q": torch.zeros(1, device=device)}
    model(pos=torch.tensor(POSITIONS, dtype=torch.float32, device=device), **inputs)
    compiled = torch.compile(model, dynamic=False, fullgraph=True, mode="reduce-overhead")
    return vacuum.python_force(lambda x: compiled(pos=x, **inputs)[0], vacuum.EV, device)


ROWS = {
    "ani": Row(
        "ANI-1x, 8 networks",
        lambda: models.register_ani("benchmark::ani", trained_ani1x(), NUMBERS),
        ani_peer,
        target=80,
        trained=True,
    ),
    "aimnet2": Row(
        "AIMNet2, Coulomb",
        lambda: models.register_aimnet2("benchmark::aimnet2", architectures.aimnet2(), NUMBERS),
        aimnet2_peer,
        target=30,
    ),
    "aimnet2-d3": Row("AIMNet2, Coulomb and D3", aimnet2_with_dispersion, None),
    "mace": Row(
        "MACE, 96x0e",
        lambda: models.register_mace("benchmark::mace", architectures.mace(), NUMBERS),
        mace_peer,
        target=22,
    ),
    "tensornet": Row(
        "TensorNet, 2 x 128",
        lambda: models.register_torchmdnet("benchmark::tn", architectures.tensornet(), NUMBERS),
        tensornet_peer,
        peer_title="reduce-overhead",
        target=1.6,
    ),
}


def started(force: openmm.Force, row: Row, platform: str) -> tuple[openmm.Context, float]:
    """Return a Context that has taken a step, and the seconds that took."""
    start = time.perf_counter()
    context = vacuum.make_context(force, NUMBERS, POSITIONS, platform, tethered=not row.trained)
    context.getIntegrator().step(1)
    return context, time.perf_counter() - start


def measure(row: Row, platform: str, steps: int, peer_steps: int) -> dict[str, Any]:
    force = TorchOpForce(row.ours())
    context, first_step = started(force, row, platform)
    result: dict[str, Any] = {"model": row.title, "trained": row.trained, "start_s": first_step}
    if row.peer is not None:
        peer, _ = started(row.peer(vacuum.torch_device(platform)), row, platform)
        error = vacuum.force_error(context, peer)
        if not error < TOLERANCE:
            raise SystemExit(f"{row.title}: forces differ by {error:.1e}, above {TOLERANCE}.")
        result.update(force_error=error, peer=row.peer_title, target=row.target)
        result["peer_us"] = vacuum.microseconds_per_step(peer, peer_steps)
    result["us"] = vacuum.microseconds_per_step(context, steps)
    if not np.isfinite(vacuum.model_forces(context)).all():
        raise SystemExit(f"{row.title}: the run did not stay finite.")
    info = force.getExecutionInfo(context)
    return result | {"compiled": info.compiled, "cuda_graph": info.cuda_graph}


def table_line(result: dict[str, Any]) -> str:
    fast = [key for key in ("compiled", "cuda_graph") if result[key]]
    cells = [
        result["model"],
        "trained" if result["trained"] else "random",
        ", ".join(fast) or "eager",
        f"{result['start_s']:.1f}",
        f"{result['us']:.0f}",
    ]
    if "peer" in result:
        cells.append(f"{result['peer_us']:.0f} ({result['peer']})")
        cells.append(f"{result['peer_us'] / result['us']:.1f}x (target {result['target']}x)")
        cells.append(f"{result['force_error']:.1e}")
    return "| " + " | ".join(cells + [""] * (8 - len(cells))) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="model", help=", ".join(ROWS))
    parser.add_argument("--platform", default=vacuum.default_platform())
    parser.add_argument("--steps", type=int, default=500, help="per repeat, of three")
    parser.add_argument("--peer-steps", type=int, default=25)
    parser.add_argument("--compile-only", choices=["ours", "peer"])
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown models {sorted(unknown)}; choose from {', '.join(ROWS)}")
    rows = [ROWS[key] for key in options.rows or ROWS]
    platform = options.platform

    if options.compile_only:
        for row in rows:
            if options.compile_only == "ours":
                force = TorchOpForce(row.ours())
            elif row.peer is not None:
                force = row.peer(vacuum.torch_device(platform))
            else:
                continue
            print(f"{row.title}: first step after {started(force, row, platform)[1]:.1f} s")
        return

    print(vacuum.describe_machine(platform))
    print(
        "| Model | Weights | Runs as | First step, s | TorchOpForce, us | PythonForce, us "
        "| Speed-up | Force error |\n" + "|---" * 8 + "|"
    )
    results = []
    for row in rows:
        results.append(measure(row, platform, options.steps, options.peer_steps))
        print(table_line(results[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
