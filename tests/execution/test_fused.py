"""An evaluator's fused form is run in place of its plain one, wherever it stands for that.

The fused form here is torch code, which the CPU runs once Triton's interpreter is switched on.
"""

import sys

import numpy as np
import openmm
import pytest
import torch
from openmm import OpenMMException

from harness import (
    CUDA,
    REFERENCE,
    assert_same,
    energy_of,
    lattice,
    positions_of,
    python_calls_in_steps,
    results_of,
    system_of,
)
from openmmtorchop import PerformanceWarning, _torch_internals, neighbor_list
from openmmtorchop._execution import review
from openmmtorchop.models import Evaluator

CUTOFF = 0.8
calls = []


class Bumps(Evaluator):
    family, version = "test-bumps", 1

    def __init__(self, settings=(), tensors=None):
        super().__init__(settings, tensors or {"height": torch.tensor(3.0, dtype=torch.float64)})

    def forward(self, positions, neighbors):
        calls.append("plain")
        gaps = (CUTOFF**2 - neighbors.vectors.square().sum(1)) * neighbors.mask
        return {"energy": self.height * gaps.square().sum(), "gaps": gaps.sum()}

    def fused(self):
        calls.append("fused()")
        height = self.height.clone()

        def run(positions, neighbors, box):
            assert torch.is_grad_enabled() and not neighbors.vectors.requires_grad
            gaps = (CUTOFF**2 - neighbors.vectors.square().sum(1)) * neighbors.mask
            pulls = -8 * height * gaps[:, None] * neighbors.vectors
            return {
                "energy": height * gaps.square().sum(),
                "forces": torch.zeros_like(positions).index_add(0, neighbors.edge_index[0], pulls),
                "gaps": lambda: calls.append("lazy") or gaps.sum(),
            }

        return run


@pytest.fixture(params=[REFERENCE, pytest.param(CUDA, marks=pytest.mark.cuda)], ids=str)
def where(request, monkeypatch):
    calls.clear()
    if not request.param.is_cuda:
        # Triton reads the switch as it is imported, and other tests need its compiler.
        __import__("triton")
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    # These tests are about which form runs, so a traced graph runs as it is.
    monkeypatch.setattr(_torch_internals, "compile_graph", lambda graph, *_, **__: graph)
    return request.param


def expected(context, height=3.0):
    force = openmm.CustomNonbondedForce(f"2*{height}*({CUTOFF}^2-r^2)^2")
    force.setNonbondedMethod(force.CutoffPeriodic)
    force.setCutoffDistance(CUTOFF)
    for _ in range(64):
        force.addParticle([])
    box = context.getState().getPeriodicBoxVectors()
    return results_of(REFERENCE.context(system_of(64, force, box=box), positions_of(context)))


def start(where, force_of, model, **options):
    force = force_of(model, cutoff=CUTOFF, periodic=True, **{"compile": True, **options})
    return force, where.context(system_of(64, force, box=3), lattice(4, 0.75))


def test_fused_form_alone_runs_while_the_list_grows(where, force_of):
    force, context = start(where, force_of, Bumps())
    capacities = []
    for spacing in (0.75, 0.55, 0.42):
        context.setPeriodicBoxVectors(*np.eye(3) * 4 * spacing)
        context.setPositions(lattice(4, spacing))
        context.getIntegrator().step(3)
        assert_same(results_of(context), expected(context))
        info = force.getExecutionInfo(context)
        assert (info.compiled, info.cuda_graph) == (True, where.is_cuda)
        capacities.append(info.pair_capacity)
    assert capacities[0] < capacities[1] < capacities[2]
    assert calls == ["fused()"]
    if where.is_cuda:
        assert python_calls_in_steps(context, 20) == python_calls_in_steps(context, 1)


def test_outputs_come_from_the_fused_form_even_before_a_step(where, force_of):
    force, context = start(where, force_of, Bumps())
    outputs = force.getOutputs(context)
    assert_same(results_of(context), expected(context))
    assert calls == ["fused()", "lazy"]
    torch.testing.assert_close(force.getOutputs(context), outputs)
    assert "plain" not in calls
    plain, context = start(where, force_of, Bumps(), compile=False)
    torch.testing.assert_close(outputs, plain.getOutputs(context))


def test_a_read_is_one_run_of_the_steps_form(where, force_of):
    force, context = start(where, force_of, Bumps())
    plain, reference = start(REFERENCE, force_of, Bumps(), compile=False)
    energy_of(context)
    for _ in range(2):
        force.getOutputs(context)
    # The last is beyond the list that the steps have needed.
    for seed, spacing in enumerate((0.75, 0.76, 0.42), 1):
        for each in (context, reference):
            each.setPositions(lattice(4, spacing, seed))
        calls.clear()
        outputs = force.getOutputs(context)
        # A replay is read before it is known to have overflowed.
        assert calls == ["lazy"] * (2 if where.is_cuda and seed == 3 else 1)
        torch.testing.assert_close(outputs, plain.getOutputs(reference), rtol=1e-5, atol=0)
    assert_same(results_of(context), expected(context))


class Counting(Bumps):
    """Its fused form has an output that counts the padding."""

    def fused(self):
        run = super().fused()
        return lambda *inputs: run(*inputs) | {"pairs": torch.ones_like(inputs[1].mask).sum()}


def test_an_output_that_padding_changes_gets_an_exact_list(where, force_of, caplog):
    force, context = start(where, force_of, Counting())
    energy_of(context)
    x = torch.tensor(positions_of(context))
    count = neighbor_list(x, CUTOFF, 3 * torch.eye(3, dtype=x.dtype)).num_pairs
    assert [force.getOutputs(context)["pairs"] for _ in range(3)] == [count] * 3
    assert "has to ignore padding" in caplog.text
    assert "plain" not in calls


def test_an_update_fuses_the_new_weights(where, force_of):
    model = Bumps()
    force, context = start(where, force_of, model)
    energy_of(context)
    model.height.fill_(5)
    force.updateParametersInContext(context)
    assert_same(results_of(context), expected(context, 5))


class Scaled(Bumps):
    def forward(self, positions, neighbors, scale):
        return scale * super().forward(positions, neighbors)["energy"]

    def fused(self):
        return super().fused()


class Doubled(Bumps):
    def forward(self, positions, neighbors):
        return 2 * super().forward(positions, neighbors)["energy"]


def hooked():
    model = Bumps()
    model.register_forward_hook(lambda module, arguments, results: 2 * results["energy"])
    return model


@pytest.mark.parametrize("make", [Scaled, Doubled, hooked])
def test_plain_form_serves_what_the_fused_one_leaves_out(where, force_of, make):
    force, context = start(where, force_of, make(), parameters={"scale": 2})
    assert_same(results_of(context), expected(context, 6))
    assert force.getExecutionInfo(context).compiled
    assert "fused()" not in calls


def test_derivative_by_a_parameter_that_the_model_does_not_take(where, force_of):
    force = force_of(Bumps(), cutoff=CUTOFF, compile=True, parameters={"other": 2})
    force.addEnergyParameterDerivative("other")
    state = where.evaluating(force, lattice(4, 0.5)).getState(parameterDerivatives=True)
    assert state.getEnergyParameterDerivatives()["other"] == 0
    assert calls == ["fused()"]


class NoTriton(Bumps):
    def fused(self):
        raise ModuleNotFoundError("No module named 'triton'")


class BadKernel(Bumps):
    def fused(self):
        def run(positions, neighbors, box):
            raise RuntimeError("out of shared memory")

        return run


class CountsPadding(Bumps):
    def fused(self):
        run = super().fused()
        return lambda *inputs: run(*inputs) | {"energy": inputs[1].vectors.square().sum()}


FAILURES = {NoTriton: "'triton'", BadKernel: "shared memory", CountsPadding: "ignore padding"}


@pytest.mark.parametrize("broken", FAILURES)
def test_a_fused_form_that_fails_is_a_lost_speed_up(where, force_of, broken):
    with pytest.raises(OpenMMException, match=f"compile=True.*{FAILURES[broken]}"):
        energy_of(start(where, force_of, broken())[1])
    if where.is_cuda:
        force, context = start(where, force_of, broken(), compile="auto")
        with pytest.warns(PerformanceWarning, match=FAILURES[broken]):
            assert_same(results_of(context), expected(context))
        info = force.getExecutionInfo(context)
        assert (info.compiled, info.cuda_graph) == (False, True)


def test_bad_positions_cost_no_speed_up(where, force_of):
    force, context = start(where, force_of, Bumps())
    context.setPositions(np.full((64, 3), np.nan))
    with pytest.raises(OpenMMException, match="NaN or infinite"):
        energy_of(context)
    context.setPositions(lattice(4, 0.75))
    assert_same(results_of(context), expected(context))
    assert force.getExecutionInfo(context).compiled
    assert "plain" not in calls


@pytest.mark.cuda
def test_without_triton_the_model_runs_and_says_why_it_is_slow(force_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    _, context = start(CUDA, force_of, Bumps(), compile="auto")
    with pytest.warns(PerformanceWarning, match="Triton is not installed"):
        assert_same(results_of(context), expected(context))


class Drifting(Bumps):
    """Its fused form is wrong where atoms are closer than at the start."""

    def fused(self):
        run = super().fused()

        def wrong(positions, neighbors, box):
            results = run(positions, neighbors, box)
            is_dense = (neighbors.vectors.norm(dim=1) < 0.55).any()
            return results | {"forces": results["forces"] * (1 + 0.01 * is_dense)}

        return wrong


@pytest.mark.parametrize("plain_atoms", [64, 20], ids=["whole", "part"])
def test_the_fused_form_is_held_against_the_plain_one(where, force_of, monkeypatch, plain_atoms):
    monkeypatch.setattr(review, "_PLAIN_ATOMS", plain_atoms)
    monkeypatch.setattr(Drifting, "per_atom", ())
    force, context = start(where, force_of, Drifting(), parameters={"k": 0})
    context.getIntegrator().step(101)
    # On a GPU, a routine review has to wait for its share of the time.
    assert ("plain" in calls) != where.is_cuda
    calls.clear()
    context.setParameter("k", 1)
    assert_same(results_of(context), expected(context))
    assert "plain" in calls
    assert force.getExecutionInfo(context).cuda_graph == where.is_cuda

    positions = lattice(4, 0.75)
    positions[1] = positions[0] + [0, 0, 0.4]
    context.setPositions(positions)
    context.setParameter("k", 2)
    for _ in range(2):
        with pytest.raises(OpenMMException, match=r"compile=True.*other results than eager"):
            energy_of(context)
