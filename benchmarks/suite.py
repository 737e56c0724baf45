"""Run the benchmarks, and write results.json, results.md and scaling.svg.

    python benchmarks/suite.py                      everything that the machine can run
    python benchmarks/suite.py network ani          some rows
    python benchmarks/suite.py --jobs 8             compile in parallel, and time one by one

The exit status is 1 if forces disagree or a TorchOpForce fails. A missed target is only reported.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import neighbors
import report
import running
import storage
import worker
from cases import CASES

CPU_CASES = ("trivial", "network", "list", "ani", "network-20", "network-192", "network-1029")
TOLERANCE = 1e-4
TF32_TOLERANCE = 1e-2
SECONDS_PER_TURN = 0.08
MIN_STEPS_PER_TURN = 3


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Entry:
    """One contender for one case, with a compile cache that starts empty."""

    def __init__(self, key: str, contender: str, platform: str, cache: Path) -> None:
        self.key, self.contender = key, contender
        self.result: dict[str, Any] = {}
        self.started: dict[str, Any] = {}
        self._arguments = key, contender, platform, str(cache / key / contender)
        self._process = _new_process()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function in this entry's process. A failure ends the entry and not the suite."""
        if "error" not in self.result:
            try:
                return self._process.submit(function, *arguments).result()
            except Exception as error:
                self.fail(f"{type(error).__name__}: {error}")
        return None

    def fail(self, reason: str) -> None:
        print(f"{self.key}, {self.contender}: {reason}", file=sys.stderr, flush=True)
        self.result["error"] = reason.strip().splitlines()[0]

    def start(self) -> None:
        self.started = self.call(worker.start, *self._arguments) or {}
        if self.started:
            self.result["cold_start_s"] = self.started["first_step_s"]
            self.result["lost"] = self.started.get("lost", {})

    def restart(self) -> None:
        """Start again in a new process, from the cache that the first one filled."""
        self._process = _new_process()
        if started := self.call(worker.start, *self._arguments):
            self.result["cached_start_s"] = started["first_step_s"]
        self.close()

    def close(self) -> None:
        self._process.shutdown()


def check_forces(entries: list[Entry]) -> bool:
    """Compare with the first entry's forces. One that differs is not timed."""
    reference, *others = [entry for entry in entries if "forces" in entry.started] or [None]
    agree = True
    for entry in others:
        error = running.relative_error(entry.started["forces"], reference.started["forces"])
        entry.result["force_error"] = error
        if not error < (TF32_TOLERANCE if entry.contender == "ours-tf32" else TOLERANCE):
            entry.fail(f"its forces differ from those of {reference.contender} by {error:.1e}")
            agree = False
    return agree


def time_in_turns(entries: list[Entry], rounds: int) -> None:
    """Record each run's median time. Turns let a drift in the machine's speed hit all alike."""
    counts = {}
    for entry in entries:
        for run in entry.started.get("runs", ()):
            count = MIN_STEPS_PER_TURN
            for _ in range(3):
                seconds = entry.call(worker.seconds_each, run, count) or 1
                count = max(MIN_STEPS_PER_TURN, min(30 * count, int(SECONDS_PER_TURN / seconds)))
            counts[entry, run] = count
    turns = [
        {(e, run): e.call(worker.seconds_each, run, count) for (e, run), count in counts.items()}
        for _ in range(rounds)
    ]
    for entry, run in counts:
        if "error" not in entry.result:
            entry.result[f"{run}_us"] = 1e6 * statistics.median(t[entry, run] for t in turns)


def run_case(key: str, options: argparse.Namespace, cache: Path) -> dict[str, Any]:
    case, platform = CASES[key], options.platform
    entries = [
        Entry(key, contender, platform, cache)
        for contender in worker.CONTENDERS
        if contender in options.contenders and worker.applies(contender, case, platform)
    ]
    with ThreadPoolExecutor(options.jobs) as pool, contextlib.ExitStack() as stack:
        for entry in entries:
            stack.callback(entry.close)
        list(pool.map(Entry.start, entries))
        agree = check_forces(entries)
        time_in_turns(entries, options.rounds)
        for entry in entries:
            entry.result["peak_mb"] = entry.call(worker.peak_megabytes, platform)
        stack.close()
        if options.restart:
            list(pool.map(Entry.restart, entries))
    failed = any("error" in e.result for e in entries if e.contender.startswith("ours"))
    return {
        "title": case.title,
        "atoms": max((entry.started.get("atoms", 0) for entry in entries), default=0),
        "series": case.series,
        "obstacle": case.obstacle,
        "passed": agree and not failed,
        "contenders": {entry.contender: entry.result for entry in entries},
    }


def run_parts(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the results so far after each part, so that an interrupted run keeps them."""
    with _new_process() as process:
        machine = process.submit(running.describe_machine, options.platform).result()
    results: dict[str, Any] = {"machine": machine, "platform": options.platform, "cases": {}}
    for key in options.parts:
        print(f"Running {key}", flush=True)
        if key in CASES:
            with tempfile.TemporaryDirectory() as cache:
                results["cases"][key] = run_case(key, options, Path(cache))
        else:
            with _new_process() as process:
                measure = neighbors.measure_all if key == "neighbors" else storage.measure_all
                results[key] = process.submit(measure).result()
        yield results


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = [*CASES, "neighbors", "storage"]
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(known))
    parser.add_argument("--platform", default=running.default_platform())
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=worker.CONTENDERS,
        metavar="NAME",
        default=list(worker.CONTENDERS),
        help=", ".join(worker.CONTENDERS),
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes that start at one time")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--no-restart",
        dest="restart",
        action="store_false",
        help="leave out the second start, from the compile cache",
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(known):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(known)}")
    if min(options.jobs, options.rounds) < 1:
        parser.error("--jobs and --rounds must be at least 1")
    if "neighbors" in options.parts and options.platform != "CUDA":
        parser.error("the part neighbors needs the CUDA platform")
    options.parts = options.parts or (
        known if options.platform == "CUDA" else [*CPU_CASES, "storage"]
    )
    return options


def main() -> int:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    for results in run_parts(options):
        (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(report.write(results, options.out))
    return 0 if all(case["passed"] for case in results["cases"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
