"""Time the neighbor list on a GPU, beside torchmd-net's Triton list if that is installed.

Atoms are uniformly random at the density of liquid water, in float32, with a 5 Å cutoff and a full
list that has 10% of spare room. A time is the median for one replay of a CUDA graph.

    python benchmarks/neighbors.py [--atoms 1000 33000] [--layouts periodic clusters]
"""

import argparse
import importlib.util
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import report
from openmmtorchop import neighbor_list

CUTOFF = 5.0
ATOMS_PER_CUBIC_ANGSTROM = 0.1
SIZES = (1000, 33_000, 131_000, 1_000_000)
LAYOUTS = ("periodic", "open", "clusters", "sparse")
# torchmd-net's all-pairs search is far behind its cell list from here on.
MAX_ATOMS_FOR_BRUTE_FORCE = 20_000


def make_system(atoms: int, layout: str) -> tuple[Tensor, Tensor | None]:
    edge = (atoms / ATOMS_PER_CUBIC_ANGSTROM) ** (1 / 3)
    generator = torch.Generator("cuda").manual_seed(atoms)
    positions = edge * torch.rand(atoms, 3, device="cuda", generator=generator)
    box = edge * torch.eye(3, device="cuda")
    if layout == "open":
        return positions, None
    if layout == "clusters":
        # Two dense halves, far apart in a box that is otherwise empty.
        positions[positions[:, 0] > edge / 2] += 40 * edge
        return positions, 100 * box
    if layout == "sparse":
        return 20 * positions, 20 * box
    return positions, box


def replay_microseconds(function: Callable[[], object]) -> float:
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()

    def time(replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end) / replays

    replays = max(2, round(5000 / time(3)))
    return statistics.median(time(replays) for _ in range(5))


def time_torchmdnet(positions: Tensor, box: Tensor, pairs: int, max_pairs: int) -> float:
    """Return the time of the faster of torchmd-net's two strategies."""
    from torchmdnet.extensions.ops import get_neighbor_pairs_kernel

    batch = torch.zeros(len(positions), dtype=torch.int64, device="cuda")
    cells = max(3, int(box[0, 0] / CUTOFF)) ** 3

    def time_strategy(strategy: str) -> float:
        def search() -> tuple[Tensor, ...]:
            return get_neighbor_pairs_kernel(
                strategy, positions, batch, box, True, 0.0, CUTOFF, max_pairs, False, True, cells
            )

        found = int(search()[3])
        # Rounding decides a few pairs at the cutoff.
        if abs(found - pairs) > 2 + 1e-5 * pairs:
            raise RuntimeError(f"torchmd-net's {strategy} list has {found} pairs, ours {pairs}.")
        return replay_microseconds(search)

    brute = ["brute"] if len(positions) <= MAX_ATOMS_FOR_BRUTE_FORCE else []
    return min(time_strategy(strategy) for strategy in ["cell", *brute])


def measure(atoms: int, layout: str) -> dict[str, Any]:
    positions, box = make_system(atoms, layout)
    pairs = int(neighbor_list(positions, CUTOFF, box, max_pairs=0).num_pairs)
    max_pairs = round(1.1 * pairs)

    def search() -> object:
        return neighbor_list(positions, CUTOFF, box, max_pairs=max_pairs)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    search()
    megabytes = (torch.cuda.max_memory_allocated() - before) / 1e6
    row = {"layout": layout, "atoms": atoms, "pairs": pairs, "peak_mb": megabytes}
    row["us"] = replay_microseconds(search)
    if layout == "periodic" and box is not None and importlib.util.find_spec("torchmdnet"):
        row["torchmdnet_us"] = time_torchmdnet(positions, box, pairs, max_pairs)
    return row


def measure_all(
    sizes: Sequence[int] = SIZES, layouts: Sequence[str] = LAYOUTS[:1]
) -> list[dict[str, Any]]:
    return [measure(atoms, layout) for layout in layouts for atoms in sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--atoms", type=int, nargs="+", default=SIZES)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(report.records(measure_all(arguments.atoms, arguments.layouts), report.NEIGHBOR_COLUMNS))


if __name__ == "__main__":
    main()
