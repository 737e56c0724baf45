"""The benchmark suite runs, and refuses to time wrong forces. No test looks at a speed."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import contest
import embedding
import embedding_dynamics
import many_molecules
import outputs
import report
import running
import scenes
import startup
import suite
import targets
import worker
from ani_dynamics import Run
from cases import CASES, NAME
from openmmtorchop import unregister


def test_suite_writes_results_a_table_and_a_plot(tmp_path):
    arguments = "trivial network-20 --contenders eager ours"
    arguments += " --platform CPU --rounds 1 --jobs 2 --together 2"
    command = [sys.executable, Path(suite.__file__), *arguments.split(), "--out", tmp_path]
    output = subprocess.check_output(command, encoding="utf-8")
    assert (tmp_path / "results.md").read_text("utf-8") in output
    assert "## Narrow network, water, 20 atoms" in output
    for case in json.loads((tmp_path / "results.json").read_text())["cases"].values():
        ours = case["contenders"]["ours"]
        assert ours["force_error"] < 1e-5
        assert (
            min(ours[key] for key in ("step_us", "peak_mb", "cold_start_s", "cached_start_s")) > 0
        )
    labels = set(ElementTree.parse(tmp_path / "scaling.svg").getroot().itertext())
    assert {"TorchOpForce", "PythonForce, eager", "Atoms"} <= labels


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_forces_that_differ_are_not_timed(tmp_path, factor):
    entries = [contest.Entry("trivial", name, "CPU", tmp_path) for name in ("eager", "ours")]
    entries[0].started = {"forces": np.ones((2, 3))}
    entries[1].started = {"forces": factor * np.ones((2, 3)), "runs": ["step"]}
    assert not contest.check_forces(entries)
    contest.time_in_turns(entries, 1)
    assert "differ from those of eager" in entries[1].result["error"]
    assert "step_us" not in entries[1].result


def test_targets_are_met_missed_or_not_run():
    times = {"ours": {"step_us": 40, "graph_us": 5}, "captured": {"step_us": 600}}
    times["none"] = {"step_us": 20}
    results = {"platform": "CUDA", "cases": {"trivial": {"contenders": times}}}
    judged = [(figure, verdict) for _, figure, verdict in targets.verdicts(results)]
    assert [entry for entry in judged if entry != (None, "not run")] == [
        (15, "met"),
        (15, "missed"),
    ]


def test_overview_takes_the_fastest_peer_and_a_failure_misses_no_target(tmp_path):
    times = {"none": 10, "eager": 9000, "cuequivariance": 2000, "ours-eager": 900, "ours": 500}
    contenders = {name: {"step_us": us, "peak_mb": 1296} for name, us in times.items()}
    case = {"title": "MACE", "atoms": 5184, "series": None, "obstacle": None}
    failed = {"ours": {"error": "out of memory", "peak_mb": None}}
    cases = {
        "mace-medium-5184": case | {"contenders": contenders},
        "mace-medium-40000": case | {"contenders": failed},
    }
    text = report.write({"machine": "", "platform": "CUDA", "cases": cases}, tmp_path)
    assert f"| 5,184 | 500 | 0.25 | {worker.CONTENDERS['cuequivariance']} | 2,000 | 4 |" in text
    assert "| mace-medium-5184, speed-up over cuEquivariance | ≥ 2.5 | 4 | met |" in text
    assert "| mace-medium-40000, GB | ≤ 24 |  | not run |" in text


@pytest.mark.models
@pytest.mark.parametrize("key", ["aimnet2-d3", "mace", "tensornet"])
def test_the_makers_peer_sees_the_periodic_box(key):
    case, scene = CASES[key], scenes.water_lattice(192 if key == "tensornet" else 24)
    model = case.load(scene)
    ours, theirs = (
        running.model_forces(scene.context(worker._force(name, case, model, scene, "cpu"), "CPU"))
        for name in ("ours", "eager")
    )
    unregister(NAME)
    assert running.relative_error(ours, theirs) < case.tolerance


@pytest.mark.models
@pytest.mark.parametrize("platform", ["CPU", pytest.param("CUDA", marks=pytest.mark.cuda)])
def test_startup_times_each_kind_of_start(platform):
    row = startup.measure("ani", platform)
    assert row.keys() == {"key", *startup.COLUMNS} - {"error"}, row


_FUSED = [pytest.mark.cuda, pytest.mark.models]


@pytest.mark.parametrize(
    ("key", "platform"),
    [("own", "CPU"), *(pytest.param(key, "CUDA", marks=_FUSED) for key in ("ani", "aimnet2"))],
)
def test_a_read_is_timed_beside_a_step_and_held_against_eager(traced, caplog, key, platform):
    row = outputs.measure(key, platform, 1)
    assert row["compiled"] == "yes"
    assert row.keys() == outputs.COLUMNS.keys()
    assert row["error"] < outputs.TOLERANCE
    assert "are read" not in caplog.text


@pytest.mark.models
@pytest.mark.filterwarnings("ignore:Switching to DSF")
@pytest.mark.parametrize(
    ("part", "line"), [("speed", "| electrostatic, PythonForce |"), ("dynamics", "The drift is")]
)
def test_embedding_agrees_with_its_peer_and_runs(part, line, capsys):
    options = "--small --glycines 0 --box-size 1.5 --cutoff 0.7 --iterations 5 --steps 1"
    options += " --rounds 1 --npt-ps 0.002 --nve-ps 0.005 --runs 2 --platform CPU"
    assert embedding.main([part, *options.split()]) == 0
    assert line in capsys.readouterr().out


def test_the_ratio_of_drifts_has_the_error_of_its_scatter():
    random, times = np.random.default_rng(0), np.arange(200.0)

    def walks(slope):
        energies = -1e6 + slope * times + random.normal(size=(16, 200)).cumsum(1)
        return embedding_dynamics.drift_of([Run(times, each, times, 1) for each in energies])

    lines = [embedding_dynamics.describe_ratio(walks(0.6), walks(0.3)) for _ in range(100)]
    ratios, errors = np.array([re.findall(r"\d\.\d+", line) for line in lines], float).T
    assert ratios.mean() == pytest.approx(2, abs=0.05)
    assert errors.mean() == pytest.approx(ratios.std(), rel=0.25)
    assert "no ratio" in embedding_dynamics.describe_ratio(walks(0.6), walks(0))


@pytest.mark.models
@pytest.mark.parametrize("platform", ["CPU", pytest.param("CUDA", marks=pytest.mark.cuda)])
def test_many_molecules_are_timed_against_one(platform):
    row = many_molecules.measure("ani", platform, count=3, atoms=8, steps=1)
    unregister(NAME)
    assert row.keys() == many_molecules.COLUMNS.keys() - {"title", "error"}, row
    assert row["replayed"] == ("yes" if platform == "CUDA" else "no")
