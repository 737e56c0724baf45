"""Extra outputs are read through a fast form, against NumPy, and a read changes nothing."""

import dataclasses
import logging
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openmm
import pytest
import torch

from fast_path import is_fast
from harness import (
    CUDA,
    REFERENCE,
    TWO_POINTS,
    energy_of,
    lattice,
    points,
    positions_of,
    python_calls_in_steps,
    system_of,
    well,
)
from openmmtorchop import _torch_internals
from openmmtorchop._execution import extras
from openmmtorchop._execution.stages import Captured

CUTOFF = 0.5


def prepared(where, force, positions):
    """A Context on the fast path, whose next read is fast too."""
    context = where.evaluating(force, positions)
    assert is_fast(force, context)
    for _ in range(2):
        force.getOutputs(context)
    return context


def read(force, context, model):
    """Give the outputs, and tell whether reading them ran the model's Python."""
    codes, outer = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, argument: codes.add(frame.f_code))
    try:
        outputs = force.getOutputs(context)
    finally:
        sys.setprofile(outer)
    return outputs, getattr(model, "forward", model).__code__ in codes


def read_fast(force, context, model):
    outputs, is_eager = read(force, context, model)
    assert not is_eager
    return outputs


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def distances(x):
    return np.linalg.norm(x[:, None] - x, axis=2) + np.diag(np.full(len(x), np.inf))


def coordination(x):
    return (np.clip(1 - distances(x) ** 2 / CUTOFF**2, 0, None) ** 2).sum(1)


def crowding(x, neighbors):
    terms = (1 - neighbors.vectors.square().sum(1) / CUTOFF**2) ** 2 * neighbors.mask
    rows = x.new_zeros(len(x)).index_add(0, neighbors.edge_index[0], terms)
    return {"energy": rows.sum(), "rows": rows, "pairs": neighbors.mask.sum()}


def tethered(x, neighbors):
    """Its steps need no list."""
    return crowding(x, neighbors) | {"energy": well(x)}


def test_a_read_follows_every_input_and_leaves_out_the_scale(anywhere, force_of):
    def model(x, box, k, sites, kinds):
        terms = k * kinds * (x - sites).square().sum(1)
        parts = {"box": box.diagonal(), "both": (kinds, [x[0], None]), "unit": "kJ/mol", "n": 3}
        return {"energy": terms.sum(), "terms": terms, "parts": parts}

    rows, parameters = [4, 0, 2], {"scale": 0.5, "k": 2}
    force = force_of(model, periodic=True, particles=rows, parameters=parameters)
    force.setScaleParameter("scale")
    force.addPerParticleParameter("sites", points(3, 1))
    force.addPerParticleParameter("kinds", [1, 2, 3])
    context = prepared(anywhere, force, points(5))
    first = read_fast(force, context, model)
    x, sites, kinds = points(5, 2), points(3, 3), np.array([5, 0, 7])
    context.setPositions(x)
    context.setPeriodicBoxVectors(*np.diag([3, 4, 5]))
    context.setParameter("k", 3)
    context.setParameter("scale", 0)
    force.setPerParticleParameterValues("sites", sites)
    force.setPerParticleParameterValues("kinds", kinds)
    force.updateParametersInContext(context)
    outputs = read_fast(force, context, model)
    close(outputs["terms"], 3 * kinds * ((x[rows] - sites) ** 2).sum(1))
    parts = outputs["parts"]
    close(parts["box"], [3, 4, 5])
    close(parts["both"][1][0], x[4])
    assert parts["both"][0].tolist() == [5, 0, 7]
    assert (parts["both"][1][1], parts["unit"], parts["n"]) == (None, "kJ/mol", 3)
    close(first["terms"], [2, 4, 6] * ((points(5)[rows] - points(3, 1)) ** 2).sum(1))


@pytest.mark.parametrize("model", [crowding, tethered])
@pytest.mark.parametrize("steps", [0, 1], ids=["scan", "run"])
def test_the_list_grows(where, force_of, model, steps):
    force = force_of(model, cutoff=CUTOFF)
    context = prepared(where, force, lattice(3, 0.6))
    for spacing in (0.42, 0.25):
        context.setPositions(lattice(3, spacing))
        context.getIntegrator().step(steps)
        x = positions_of(context)
        for _ in range(2):
            outputs, is_eager = read(force, context, model)
            close(outputs["rows"], coordination(x))
            assert outputs["pairs"] == (distances(x) < CUTOFF).sum()
        assert not is_eager


def test_the_environment_grows_and_its_charges_change(where, force_of):
    def model(x, environment):
        squares = (environment.positions - x[:, None]).square().sum(2) / CUTOFF**2
        potential = (environment.charges * (1 - squares).clamp(min=0) ** 3).sum(1)
        return {"energy": potential.sum(), "potential": potential}

    def assert_right(outputs):
        x = positions_of(context)
        weights = np.clip(1 - distances(x)[own][:, others] ** 2 / CUTOFF**2, 0, None) ** 3
        close(outputs["potential"], weights @ charges)

    own, others = [62, 63], [*range(62), *range(64, 125)]
    force, charges = force_of(model, particles=own), points(41).ravel()
    force.setEnvironment(others, charges, CUTOFF)
    context = prepared(where, force, lattice(5, 0.4))
    charges = charges[::-1]
    force.setEnvironment(others, charges, CUTOFF)
    force.updateParametersInContext(context)
    assert_right(read_fast(force, context, model))
    room = force._binding(context)._runner._evaluation.surroundings.room
    context.setPositions(lattice(5, 0.15))
    assert_right(force.getOutputs(context))
    assert force._binding(context)._runner._evaluation.surroundings.room == room < 123
    context.getIntegrator().step(1)
    assert_right(force.getOutputs(context))
    assert_right(read_fast(force, context, model))


class Steered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("t", torch.zeros((), dtype=torch.float64))

    def advance(self):
        self.t += 1

    def forward(self, x, neighbors):
        self.advance()
        return crowding(x, neighbors) | {"energy": well(x - 0.1 * self.t), "t": self.t}


class Rebinding(Steered):
    def advance(self):
        self.t = self.t + 1


class InArray(Steered):
    def __init__(self):
        super().__init__()
        self.count = np.zeros(1)

    def forward(self, x, neighbors):
        self.count += 1
        return {"energy": well(x - 0.1 * self.count[0]), "t": self.count}


EAGER = {"compile": False, "cuda_graph": False}
STATEFUL = {
    "fast": (Steered, {}),
    "not compiled": (Steered, {"compile": False}),
    "eager": (Steered, EAGER),
    "rebinding": (Rebinding, EAGER),
    "array": (InArray, EAGER),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_reading_changes_neither_the_state_nor_the_run(where, force_of, kind):
    make, options = STATEFUL[kind]
    forces = [force_of(make(), cutoff=CUTOFF, **options) for _ in range(2)]
    watched, alone = (where.evaluating(force, lattice(2, 0.4)) for force in forces)
    for step in range(10):
        assert forces[0].getOutputs(watched)["t"].item() == step + 1
        watched.getIntegrator().step(1)
    alone.getIntegrator().step(10)
    np.testing.assert_array_equal(positions_of(watched), positions_of(alone))


def test_new_weights_are_read(where, force_of):
    weight = torch.ones(2)

    def model(x):
        return {"energy": well(x), "weight": weight, "product": weight * well(x)}

    force = force_of(model)
    context = prepared(where, force, TWO_POINTS)
    weight += 1
    force.updateParametersInContext(context)
    for _ in range(3):
        energy_of(context)
        outputs, is_eager = read(force, context, model)
        assert (outputs["weight"].tolist(), outputs["product"].tolist()) == ([2, 2], [28, 28])
    assert not is_eager


def test_one_look_and_a_model_without_outputs_compile_nothing(where, force_of, monkeypatch):
    forces = [force_of(crowding, cutoff=CUTOFF), force_of(well)]
    context = where.context(system_of(8, *forces), lattice(2, 0.4))
    assert all(is_fast(force, context) for force in forces)
    traces = []
    monkeypatch.setattr(_torch_internals, "trace", lambda *given, **_: traces.append(given))
    close(forces[0].getOutputs(context)["rows"], coordination(lattice(2, 0.4)))
    assert [read(forces[1], context, well) for _ in range(3)][-1] == ({}, False)
    assert not traces


def test_what_torch_compile_has_made_serves_reads_too(where, force_of, monkeypatch, caplog):
    def untraceable(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(_torch_internals, "trace", untraceable)
    force = force_of(crowding, cutoff=CUTOFF)
    context = prepared(where, force, lattice(3, 0.42))
    for spacing in (0.45, 0.25):
        context.setPositions(lattice(3, spacing))
        close(force.getOutputs(context)["rows"], coordination(lattice(3, spacing)))
    assert "are read" not in caplog.text


def lengths(neighbors):
    return neighbors.vectors.norm(dim=1)


def in_range(x):
    return distances(x)[distances(x) < CUTOFF]


# The output, its value, the first spacing, and the reason.
SLOW = {
    "for each pair": (lambda x, n: lengths(n), in_range, 0.4, r"the shape \(\d+,\) when eager"),
    "mean": (lambda x, n: lengths(n).mean(), lambda x: in_range(x).mean(), 0.4, "ignore padding"),
    "hidden": (
        lambda x, n: (lengths(n) * n.mask).sum() / max(len(n.mask), 1),
        lambda x: in_range(x).mean(),
        1.0,
        "in a made-up scene",
    ),
    "item": (lambda x, n: well(x).item(), well, 0.4, "Return the tensor"),
    "array": (lambda x, n: np.ones(2), lambda x: [1, 1], 0.4, "'value' is a ndarray"),
}


@pytest.mark.parametrize("kind", SLOW)
def test_what_no_fast_form_gives_is_read_eagerly(where, force_of, caplog, kind):
    output, oracle, spacing, reason = SLOW[kind]
    force = force_of(
        lambda x, neighbors: crowding(x, neighbors) | {"value": output(x, neighbors)}, cutoff=CUTOFF
    )
    context = prepared(where, force, lattice(2, spacing))
    context.setPositions(x := lattice(2, 0.41))
    close(np.sort(force.getOutputs(context)["value"], None), np.sort(oracle(x), None))
    (record,) = (r for r in caplog.records if "are read eagerly" in r.getMessage())
    assert record.levelno == logging.WARNING
    assert re.search(reason, record.getMessage())
    assert is_fast(force, context)


def test_a_later_check_finds_a_model_that_was_changed(where, force_of, caplog):
    settings = {"factor": 1}
    force = force_of(lambda x: {"energy": well(x), "size": settings["factor"] * well(x)})
    context = prepared(where, force, TWO_POINTS)
    settings["factor"] = 2
    assert [float(force.getOutputs(context)["size"]) for _ in range(7)] == [14] * 5 + [28] * 2
    assert "holds 28 when eager, and else 14. Earlier outputs may be wrong too" in caplog.text


def test_bad_positions_are_an_error_and_cost_no_speed(where, force_of):
    force = force_of(crowding, cutoff=CUTOFF)
    context = prepared(where, force, lattice(2, 0.4))
    context.setPositions(np.full((8, 3), np.nan))
    with pytest.raises(openmm.OpenMMException, match="NaN or infinite"):
        force.getOutputs(context)
    context.setPositions(x := lattice(2, 0.41))
    force.getOutputs(context)
    close(read_fast(force, context, crowding)["rows"], coordination(x))


def test_generated_code_passes_with_a_sum_that_cancels(force_of):
    def model(x, neighbors):
        rows = crowding(x, neighbors)["rows"]
        charges = rows - rows.mean()
        return {"energy": well(x), "charges": charges, "total": charges.sum(), "x": x}

    where = CUDA if torch.cuda.is_available() else REFERENCE
    force = force_of(model, cutoff=CUTOFF, compile=True, dtype=torch.float32)
    context = prepared(where, force, lattice(3, 0.4))
    context.setPositions(x := lattice(3, 0.41, seed=1))
    outputs = read_fast(force, context, model)
    close(outputs["charges"], coordination(x) - coordination(x).mean())
    close(outputs["total"], 0)
    close(outputs["x"], x)


class Rerun:
    """Stands in for a CUDA graph, by running again what it was given."""

    def __init__(self, device):
        self.mailbox, self.is_open = torch.zeros(1, dtype=torch.int64), True

    def read_mailbox(self):
        return int(self.mailbox)

    def capture(self, run):
        self.replay = run
        run()

    def close(self):
        self.is_open = False


def test_the_graph_of_a_second_trace_goes_with_its_list_and_its_stage(
    traced, force_of, monkeypatch
):
    graphs, model = [], Steered()
    monkeypatch.setattr(extras, "Graph", lambda device: graphs.append(Rerun(device)) or graphs[-1])
    force = force_of(model, cutoff=CUTOFF)
    context = REFERENCE.evaluating(force, lattice(3, 0.6))
    assert is_fast(force, context)
    runner = force._binding(context)._runner
    runner.stage = Captured({}, runner.stage, Rerun(None), runner.stage.probes.inputs[0])
    for spacing in (0.6, 0.61, 0.62, 0.3, 0.31):
        context.setPositions(lattice(3, spacing))
        outputs, is_eager = read(force, context, model)
        close(outputs["rows"], coordination(lattice(3, spacing)))
        assert (outputs["t"], is_eager) == (2, spacing not in (0.62, 0.31))
    assert [graph.is_open for graph in graphs] == [False, True]
    force.updateParametersInContext(context)
    assert not graphs[1].is_open


def test_checking_a_read_leaves_the_values_that_the_steps_graph_holds(traced, force_of):
    def model(x, k):
        return {"energy": k @ x.square().sum(1), "k": k}

    force = force_of(model)
    force.addPerParticleParameter("k", [2.0, 3.0])
    context = REFERENCE.evaluating(force, TWO_POINTS)
    assert is_fast(force, context)
    binding, graph = force._binding(context), Rerun(None)
    runner, stage = binding._runner, binding._runner.stage
    held = binding._complete(*(tensor.clone() for tensor in stage.probes.inputs[0][:3]))
    graph.capture(lambda: runner._placed.eager(held))
    stage = dataclasses.replace(stage, form=stage.form._replace(has_extras=True))
    runner.stage = Captured({}, stage, graph, held)
    for _ in range(3):
        assert force.getOutputs(context)["k"].tolist() == [2, 3]
    assert runner._reader._fast is not None
    assert energy_of(context) == 28


def test_the_graph_of_a_second_trace_shares_the_held_values(traced, force_of, monkeypatch):
    def model(x, k):
        return {"energy": k @ x.square().sum(1), "k": k}

    monkeypatch.setattr(extras, "Graph", Rerun)
    force = force_of(model)
    force.addPerParticleParameter("k", [2.0, 3.0])
    context = REFERENCE.evaluating(force, TWO_POINTS)
    assert is_fast(force, context)
    runner = force._binding(context)._runner
    source = runner.stage
    runner.stage = Captured({}, source, Rerun(None), source.probes.inputs[0])
    assert [force.getOutputs(context)["k"].tolist() for _ in range(3)] == [[2, 3]] * 3
    force.setPerParticleParameterValues("k", [4.0, 5.0])
    force.updateParametersInContext(context)
    assert read_fast(force, context, model)["k"].tolist() == [4, 5]
    runner.stage = source
    assert energy_of(context) == 56


def test_contexts_are_read_in_threads(anywhere, force_of):
    def run(force, context):
        for _ in range(20):
            context.getIntegrator().step(2)
            close(force.getOutputs(context)["rows"], coordination(positions_of(context)))

    forces = [force_of(tethered, cutoff=CUTOFF) for _ in range(2)]
    contexts = [prepared(anywhere, f, lattice(2, 0.4, seed)) for seed, f in enumerate(forces)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, forces, contexts))


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [True, False])
def test_a_read_is_a_replay_and_steps_stay_replays(force_of, monkeypatch, compile):
    force = force_of(crowding, cutoff=CUTOFF, compile=compile, cuda_graph=True)
    context = CUDA.evaluating(force, lattice(3, 0.42))
    context.getIntegrator().step(1)
    for _ in range(2):
        force.getOutputs(context)
    replays, replay = [], extras.Graph.replay
    monkeypatch.setattr(extras.Graph, "replay", lambda graph: replays.append(0) or replay(graph))
    assert python_calls_in_steps(context, 20) == python_calls_in_steps(context, 1)
    close(read_fast(force, context, crowding)["rows"], coordination(positions_of(context)))
    assert len(replays) == 1


@pytest.mark.cuda
def test_outputs_that_cannot_be_captured_are_compiled(force_of, caplog):
    def model(x):
        return {"energy": well(x), "size": well(x).cpu()}

    force = force_of(model)
    context = prepared(CUDA, force, TWO_POINTS)
    context.setPositions(2 * TWO_POINTS)
    assert read_fast(force, context, model)["size"] == energy_of(context) == 56
    assert "read without a CUDA graph" in caplog.text
