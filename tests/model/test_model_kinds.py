"""Every kind of callable that can be a model, and how its inputs and outputs are bound."""

import collections
import functools

import numpy as np
import pytest
import torch
from openmm import OpenMMException, XmlSerializer
from torch.jit._trace import trace

from harness import (
    REFERENCE,
    TWO_POINTS,
    Network,
    assert_matches,
    assert_same,
    energy_of,
    oracle,
    points,
    results_of,
    save_for_torchforce,
    script,
    system_of,
    well,
)
from openmmtorchop import PerformanceWarning, TorchOpForce, register

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
EXAMPLE = torch.tensor(points(5), dtype=torch.float32)


class Wrapper:
    """Not a module, and nothing that TorchScript accepts."""

    def __init__(self, network):
        self.parts = {"main": [network]}

    def __call__(self, x, *unused, **more):
        try:
            return sum(part(x) for parts in self.parts.values() for part in parts)
        finally:
            del unused, more


def differentiating(network):
    def model(x):
        energy = network(x)
        return energy, -torch.autograd.grad(energy, x)[0]

    return model


def normalized(network):
    torch.nn.utils.parametrizations.weight_norm(network.inner)
    return network


Named = collections.namedtuple("Named", ["energy", "dipoles"])
KINDS = {
    "module": lambda network: network,
    "closure": lambda network: lambda x: network(x),
    "method": lambda network: network.forward,
    "partial": lambda network: functools.partial(lambda model, x: model(x), network),
    "object": Wrapper,
    "own autograd": differentiating,
    "mapping": lambda network: lambda x: {"energy": network(x).reshape(1, 1), "extra": x},
    "named tuple": lambda network: lambda x: Named(network(x), dipoles=x),
    "parametrized": normalized,
    "compiled module": lambda network: torch.compile(network, backend="aot_eager"),
    "compiled function": lambda network: torch.compile(lambda x: network(x), backend="aot_eager"),
    "scripted": script,
    "traced": lambda network: trace(network, EXAMPLE),
    "exported": lambda network: torch.export.export(network, (EXAMPLE,)),
    "exported module": lambda network: torch.export.export(network, (EXAMPLE,)).module(),
}


@pytest.mark.filterwarnings("error:.*cannot be pickled")
@pytest.mark.parametrize("kind", KINDS)
def test_kinds_run_and_travel(route, force_of, kind):
    force = force_of(KINDS[kind](Network()))
    loaded = XmlSerializer.deserialize(XmlSerializer.serialize(force))
    for each in (force, loaded):
        context = route.evaluating(each, points(5, seed=1))
        assert_matches(context, Network())
        assert each.getExecutionInfo(context).cuda_graph == route.is_cuda


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_set_the_dtype(backend, force_of, dtype):
    """The platform's precision does not matter, and the user's model is left as it was."""
    model = Network(dtype=dtype)
    force = force_of(model)
    context = backend.evaluating(force, points(5))
    assert_matches(context, model, tolerance=1e-4 if dtype == torch.float32 else 1e-6)
    assert force.getExecutionInfo(context).dtype == dtype
    assert all(p.device.type == "cpu" and p.requires_grad for p in model.parameters())
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_dtype_option(route, force_of, dtype):
    def model(x):
        assert x.dtype == dtype
        return well(x)

    assert energy_of(route.evaluating(force_of(model, dtype=dtype), TWO_POINTS)) == 14


@pytest.mark.filterwarnings("ignore::openmmtorchop.PerformanceWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda f: f.cpu(),
        lambda f: f.T.contiguous().T,
        lambda f: torch.stack([f, f], -1)[..., 1],
        lambda f: f.half(),
        lambda f: f.double(),
        lambda f: f.detach().cpu().numpy(),
    ],
    ids=["cpu", "transposed", "strided", "half", "double", "numpy"],
)
def test_forces_in_any_layout(route, force_of, change):
    """A model's own forces are read right whatever their strides and dtype."""
    context = route.evaluating(force_of(lambda x: (well(x), change(-2 * x))), points(4))
    assert_matches(context, well, tolerance=1e-3)


def test_closure_that_brings_its_input_to_its_own_device(route, force_of):
    sites = torch.tensor(points(4, seed=3))

    def model(x):
        return well(x.cpu() - sites)

    context = route.evaluating(force_of(model, compile=False, cuda_graph=False), points(4))
    assert_matches(context, model)


def test_arguments_bind_by_name(force_of):
    def model(coordinates, skipped=7.0, a=0.0, *, b, box=None, **others):
        assert box is None
        return well(coordinates) * 0 + skipped + 10 * a + 100 * b + 1000 * others["lambda"]

    force = force_of(model, parameters={"b": 2, "lambda": 3, "a": 1})
    assert energy_of(REFERENCE.evaluating(force, TWO_POINTS)) == 3217


def test_exported_keywords(force_of):
    class Scaled(torch.nn.Module):
        def forward(self, x, k):
            return k * well(x)

    program = torch.export.export(Scaled(), (torch.ones(2, 3),), {"k": torch.tensor(1.0)})
    force = force_of(program, parameters={"k": 2}, dtype=torch.float32)
    assert energy_of(REFERENCE.evaluating(force, TWO_POINTS)) == 28


def test_file_written_for_torchforce(route, force_of, tmp_path):
    save_for_torchforce(tmp_path / "model.pt")
    force = force_of(tmp_path / "model.pt", periodic=True, parameters={"k": 2}, positional=True)
    context = route.context(system_of(2, force, box=3), TWO_POINTS)
    assert_same(results_of(context), (31, -4 * TWO_POINTS))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x, q: 0, {"parameters": {"k": 1}}, r"argument 'q'. Available: positions, k\."),
        (lambda x, box: 0, {}, "setUsesPeriodicBoundaryConditions"),
        (lambda x, neighbors: 0, {}, "cutoff="),
        (well, {"cutoff": 1}, "has no argument 'neighbors'"),
        (well, {"parameters": {"box": 1}}, "cannot name a global parameter"),
        (well, {"parameters": {"k": 1}, "positional": True}, r"force provides \['k'\]"),
        (well, {"cuda_graph": True}, "cuda_graph=True needs a GPU"),
        (well, {"device": "cuda:99"}, "cannot use cuda:99"),
    ],
)
def test_unusable_models_are_refused(force_of, model, options, message):
    force = force_of(model, **options)
    with pytest.raises(OpenMMException, match=f"{force.getOperatorName()}.*{message}"):
        REFERENCE.evaluating(force, TWO_POINTS)


def test_constant_energy_gives_zero_forces(route, force_of):
    context = route.evaluating(force_of(lambda x: x.new_ones(())), TWO_POINTS)
    assert_same(results_of(context), (1, np.zeros((2, 3))))


def test_model_that_is_constant_in_places(force_of):
    context = REFERENCE.evaluating(
        force_of(lambda x: well(x) - 14 if well(x) > 14 else torch.zeros(())), TWO_POINTS
    )
    assert_same(results_of(context), (0, np.zeros((2, 3))))
    context.setPositions(2 * TWO_POINTS)
    assert_same(results_of(context), (42, -4 * TWO_POINTS))


def test_the_box_is_never_dropped_silently(force_of):
    def model(x, box=None):
        return well(x) * (1 if box is None else box[0, 0])

    wrapped = force_of(lambda *arguments, **keywords: model(*arguments, **keywords), periodic=True)
    assert energy_of(REFERENCE.evaluating(wrapped, TWO_POINTS)) == 28
    with pytest.warns(UserWarning, match=r"no argument 'box'. If one of \['cell'\]"):
        REFERENCE.evaluating(force_of(lambda x, cell=None: well(x), periodic=True), TWO_POINTS)


def test_registered_model_is_an_operator(define):
    def model(x, box, k):
        return k * ((x @ box) ** 2).sum()

    name = define(model, length_unit="angstrom", energy_unit="kcal/mol", energy_offset=1)
    operator = getattr(torch.ops.test, name.partition("::")[2])
    values = (points(4), np.diag([1.0, 2, 3]), 0.5)
    energy, forces = oracle(lambda x, box, k: 4.184 * (model(10 * x, 10 * box, k) + 1), *values)
    inputs = [torch.tensor(value, dtype=torch.float64) for value in values]
    with torch.inference_mode():
        assert_same(operator(*(tensor.clone() for tensor in inputs)), (energy, forces), 1e-10)
    assert_same(
        torch.compile(operator, backend="aot_eager", fullgraph=True)(*inputs), (energy, forces)
    )
    torch.library.opcheck(operator.default, inputs)
    leaves = [tensor.requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(lambda *given: operator(*given)[0], leaves)


@torch.library.custom_op("foreign::with_forces", mutates_args=())
def with_forces(positions: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return k * well(positions), -2 * k * positions


@with_forces.register_fake
def _(positions, k):
    return positions.new_empty(()), torch.empty_like(positions)


@torch.library.custom_op("foreign::with_formula", mutates_args=())
def with_formula(positions: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    return k * well(positions)


with_formula.register_fake(lambda positions, k: positions.new_empty(()))
with_formula.register_autograd(
    lambda ctx, seed: (2 * seed * ctx.saved_tensors[1] * ctx.saved_tensors[0], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

library = torch.library.Library("foreign", "FRAGMENT")
for schema, kernel in {
    "composite(Tensor x, Tensor? box, Tensor k) -> Tensor": lambda x, box, k: k * well(x),
    "number(Tensor x, float k) -> Tensor": lambda x, k: k * well(x),
    "canonical(Tensor x, Tensor box, Tensor parameters) -> (Tensor, Tensor, Tensor)": (
        lambda x, box, k: (k[0] * well(x), -2 * k[0] * x, k[:0])
    ),
    "wordy(Tensor x, str k) -> Tensor": lambda x, k: well(x),
    "silent(Tensor x) -> ()": lambda x: None,
}.items():
    library.impl(library.define(schema), kernel, "CompositeImplicitAutograd")
library.define("no_gradient(Tensor x) -> Tensor")
library.impl("no_gradient", lambda x: well(x.detach()), "CompositeExplicitAutograd")


@pytest.mark.parametrize("name", ["with_forces", "with_formula", "composite", "canonical"])
def test_foreign_operators(route, name):
    force = TorchOpForce(f"foreign::{name}")
    force.addGlobalParameter("k", 3)
    force = XmlSerializer.deserialize(XmlSerializer.serialize(force))
    context = route.evaluating(force, TWO_POINTS)
    assert_same(results_of(context), (42, -6 * TWO_POINTS))
    assert force.getExecutionInfo(context).cuda_graph == route.is_cuda


@pytest.mark.filterwarnings("ignore", category=PerformanceWarning)
def test_parameter_taken_as_a_number_is_not_frozen(route):
    force = TorchOpForce("foreign::number")
    force.addGlobalParameter("k", 3)
    context = route.evaluating(force, TWO_POINTS)
    assert energy_of(context) == 42
    context.setParameter("k", 1)
    assert energy_of(context) == 14


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("foreign::wordy", "unusable: nothing can provide 'k', of type str"),
        ("foreign::silent", "unusable: it must return the energy"),
        ("foreign::no_gradient", "autograd finds no gradient"),
        ("foreign::with_force", "unknown operator.*Did you mean 'foreign::with_forces'"),
        ("composite", "unknown operator.*Did you mean 'foreign::composite'"),
    ],
)
def test_unusable_foreign_operators(route, name, message):
    with pytest.raises(OpenMMException, match=f"{name}.*{message}"):
        energy_of(route.evaluating(TorchOpForce(name), TWO_POINTS))


def test_foreign_names_are_not_taken_over():
    with pytest.raises(ValueError, match="not made by register"):
        register("foreign::composite", well, replace=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_callers_grad_mode_does_not_matter(route, force_of, mode):
    with mode():
        context = route.evaluating(force_of(lambda x: (x**4).sum()), TWO_POINTS)
        assert_same(results_of(context), (98, -4 * TWO_POINTS**3))
    assert_same(results_of(context), (98, -4 * TWO_POINTS**3))


def test_a_model_may_leave_grad_mode_off(force_of):
    def model(x):
        energy = (x**4).sum()
        torch.set_grad_enabled(False)
        return energy

    with torch.enable_grad():
        context = REFERENCE.evaluating(force_of(model), TWO_POINTS)
        for _ in range(2):
            assert_same(results_of(context), (98, -4 * TWO_POINTS**3))


def test_the_force_calls_through_the_dispatcher(force_of):
    force = force_of(well)
    context = REFERENCE.evaluating(force, TWO_POINTS)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        energy_of(context)
    label = force.getOperatorName().replace(":", "_")
    assert any(event.name.startswith(f"openmmtorchop_bound::{label}") for event in profile.events())
