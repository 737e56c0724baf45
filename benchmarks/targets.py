"""The project's speed targets, as functions of the suite's results."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Results = dict[str, Any]


class Target(NamedTuple):
    """A figure, and the bound that it has to reach (`at_least`) or stay within."""

    title: str
    figure: Callable[[Results], float]
    bound: float
    at_least: bool = False


def _us(results: Results, key: str, contender: str = "ours", run: str = "step") -> Any:
    return results["cases"][key]["contenders"][contender][f"{run}_us"]


def _speed_up(title: str, key: str, peer: str, bound: float, ours: str = "ours") -> Target:
    return Target(title, lambda r: _us(r, key, peer) / _us(r, key, ours), bound, at_least=True)


def _above_graph(results: Results, key: str) -> Any:
    return _us(results, key) - _us(results, key, run="graph")


def _above_floor(key: str) -> Callable[[Results], float]:
    return lambda r: _above_graph(r, key) - _us(r, key, "none")


def _over_slower_part(results: Results) -> Any:
    parts = _us(results, "pme", "none"), _us(results, "pme", run="graph")
    return _us(results, "pme") / max(parts)


def _cached_start(key: str) -> Target:
    return Target(
        f"First step from the compile cache, {key}, s",
        lambda r: r["cases"][key]["contenders"]["ours"]["cached_start_s"],
        10,
    )


def _neighbor_targets(atoms: int, microseconds: float) -> Iterator[Target]:
    def row(results: Results) -> Any:
        return {row["atoms"]: row for row in results["neighbors"]}[atoms]

    yield Target(f"Neighbor list, {atoms:,} atoms, µs", lambda r: row(r)["us"], microseconds)
    yield Target(
        f"Neighbor list, {atoms:,} atoms, speed-up over torchmd-net",
        lambda r: row(r)["torchmdnet_us"] / row(r)["us"],
        1.5,
        at_least=True,
    )


def _uncaptured(ours: str) -> Iterator[Target]:
    for key in ("trivial", "network"):
        yield _speed_up(f"Not captured, {key}, speed-up over eager", key, "eager", 1, ours)


_STORAGE = [
    Target("XML size over weights", lambda r: r["storage"][0]["size_ratio"], 1.4),
    Target(
        "Slowest of saving, loading and copying 10 MB, s",
        lambda r: max(r["storage"][0][f"{action}_s"] for action in ("save", "load", "copy")),
        1,
    ),
]
_ON_CPU = [*_uncaptured("ours"), *_STORAGE]
_ON_CUDA = [
    _speed_up("Trivial operator, speed-up over a graph by hand", "trivial", "captured", 12),
    Target("Small network, µs above its graph", lambda r: _above_graph(r, "network"), 20),
    Target("Trivial operator, µs above its graph plus no model", _above_floor("trivial"), 10),
    Target("Small network, µs above its graph plus no model", _above_floor("network"), 10),
    _speed_up("PME box, speed-up over a graph by hand", "pme", "captured", 2.2),
    Target("PME box, over the slower of its two parts", _over_slower_part, 1.5),
    *_uncaptured("ours-eager"),
    Target(
        "Overflow check, µs", lambda r: _above_graph(r, "list") - _above_graph(r, "network"), 10
    ),
    *_neighbor_targets(1000, 30),
    *_neighbor_targets(33_000, 300),
    *_neighbor_targets(131_000, 1000),
    _speed_up("ANI-1x, speed-up over eager", "ani", "eager", 100),
    _speed_up("AIMNet2, speed-up over eager", "aimnet2", "eager", 45),
    _speed_up("MACE, speed-up over eager", "mace", "eager", 22),
    _speed_up("TensorNet, speed-up over reduce-overhead", "tensornet", "reduce-overhead", 2.2),
    *map(_cached_start, ("network", "ani", "aimnet2", "mace", "tensornet")),
    *_STORAGE,
]


def verdicts(results: Results) -> Iterator[tuple[Target, float | None, str]]:
    """Yield each target with its figure, which is None if the run did not include it."""
    for target in _ON_CUDA if results["platform"] == "CUDA" else _ON_CPU:
        try:
            figure = target.figure(results)
        except KeyError:
            yield target, None, "not run"
        else:
            met = figure >= target.bound if target.at_least else figure <= target.bound
            yield target, figure, "met" if met else "missed"
