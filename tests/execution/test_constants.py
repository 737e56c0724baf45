"""A model may read values that depend on nothing but its own tensors."""

import warnings

import numpy as np
import pytest
import torch
from openmm import OpenMMException
from torch.nn.functional import batch_norm, one_hot

from fast_path import is_fast
from harness import (
    REFERENCE,
    assert_matches,
    assert_same,
    energy_of,
    lattice,
    points,
    results_of,
    well,
)
from openmmtorchop import PerformanceWarning
from openmmtorchop._execution.tracing import trace_call
from openmmtorchop._model.inputs import Inputs

NUMBERS = [8, 1, 1, 6, 1, 8, 7, 1]


class Molecule(torch.nn.Module):
    def __init__(self, energy, numbers=NUMBERS):
        super().__init__()
        self.energy = energy
        self.register_buffer("z", torch.tensor(numbers))
        self.weights = torch.nn.Parameter(torch.linspace(1, 2, 9))

    def forward(self, x):
        return self.energy(self, x)


def by_molecule(self, x):
    batch = torch.zeros_like(x[:, 0], dtype=torch.long)
    batch[4:] += self.z[0]
    sums = x.new_zeros(int(batch[-1]) + 1, 3).index_add(0, batch, x)
    return well(sums) * len(sums)


def by_element(self, x):
    energies = x.new_zeros(len(x))
    for element in self.z.unique().tolist():
        rows = self.z == element
        energies[rows] = self.weights[element] * (x[rows] ** 2).sum(1)
    return energies.sum()


def with_a_result_changed_in_place(self, x):
    rows = (self.z == 1).nonzero()[:, 0]
    rows -= 1
    return well(x[rows])


def with_single_values_written(self, x):
    table = x.clone()
    table[self.z == 7] = x[0, 1]
    table[x > 0.9] = 2
    table[self.z[:2] - 1, 1] = 3
    return well(table.index_put((x[:, 0] < 0,), self.weights[2].to(x), accumulate=True))


CONSTANT = {
    "single values": with_single_values_written,
    "batch": by_molecule,
    "elements": by_element,
    "one_hot": lambda self, x: well(one_hot(self.z).to(x).T @ x),
    "branch": lambda self, x: well(x) * (2 if (self.z == 7).any() else 3),
    "numpy": lambda self, x: well(x) * float(np.median(self.z.cpu().numpy())),
    "repeat": lambda self, x: well(x.repeat_interleave(self.z, dim=0)),
    "counts": lambda self, x: well(x * self.z.bincount()[self.z, None]),
    "masked_select": lambda self, x: well(x.masked_select(self.z[:, None] > 1)),
    "weight": lambda self, x: well(x) * self.weights[3].item(),
    "in a list": lambda self, x: well(x) * x.new_tensor([[self.z.sum(), 1]]).sum(),
    "fresh": with_a_result_changed_in_place,
}


@pytest.mark.parametrize("kind", CONSTANT)
def test_constants_are_folded_and_follow_an_update(where, force_of, kind):
    model = Molecule(CONSTANT[kind])
    force = force_of(model)
    context = where.evaluating(force, points(8))
    for seed in (1, 2):
        assert is_fast(force, context)
        context.setPositions(points(8, seed))
        assert_matches(context, model)
        model.z.copy_(torch.tensor([6, 6, 1, 6, 1, 1, 6, 6]))
        model.weights.data *= 2
        force.updateParametersInContext(context)


def test_a_float_written_among_integers_leaves_the_others_whole(force_of, traced, monkeypatch):
    """float32 cannot hold these keys. The other route, torch.compile, would hide a failure."""
    monkeypatch.delattr(torch, "compile")

    def energy(self, x):
        keys = self.z + 2**40
        keys[x[:, 0] > 0.5] = torch.tensor(2.0)
        return well(x * (keys % 16)[:, None])

    model = Molecule(energy)
    assert_matches(REFERENCE.evaluating(force_of(model, compile=True), points(8)), model)


@pytest.mark.parametrize("read", ["tolist", "numpy"])
def test_a_subclass_of_tensor_is_read(force_of, traced, monkeypatch, read):
    """The other route, torch.compile, would hide a failure to trace."""
    monkeypatch.delattr(torch, "compile")
    z = torch.tensor(NUMBERS).as_subclass(type("Numbers", (torch.Tensor,), {}))

    def model(x):
        return well(x) * int(getattr(z, read)()[3])

    assert_matches(REFERENCE.evaluating(force_of(model, compile=True), points(8)), model)


def test_contexts_that_share_code_keep_their_own_constants(where, force_of):
    """The first two have the same graph, with other indices."""
    models = [Molecule(by_element, z) for z in (NUMBERS, NUMBERS[::-1], [1] * 7 + [8])]
    contexts = [where.evaluating(force_of(model, compile=True), points(8)) for model in models]
    for context, model in 2 * list(zip(contexts, models, strict=True)):
        assert_matches(context, model)


def test_a_change_in_place_is_followed_or_reported(force_of, traced):
    model = Molecule(by_element)
    context = REFERENCE.evaluating(force_of(model), points(8))
    energy_of(context)
    model.weights.data *= 2
    assert_matches(context, model)
    model.z[0] = 1
    with pytest.warns(PerformanceWarning, match="updateParametersInContext"):
        context.getIntegrator().step(100)
    assert_matches(context, model)


def test_constants_with_a_list_that_grows(where, force_of):
    z = torch.tensor(NUMBERS)

    def model(x, neighbors):
        batch = x.new_zeros(x.shape[0], dtype=torch.long) + z
        slots = int(torch.ones_like(neighbors.mask).sum())
        terms = (0.5 - neighbors.vectors.norm(dim=1)).clamp(min=0) ** 2
        return int(batch.max()) * terms.mean().nan_to_num() * slots + well(x[z == 1])

    force = force_of(model, cutoff=0.5)
    context = where.evaluating(force, lattice(2, 2.0))
    assert is_fast(force, context)
    context.setPositions(lattice(2, 0.2))
    eager = REFERENCE.evaluating(force_of(model, cutoff=0.5, compile=False), lattice(2, 0.2))
    assert_same(results_of(context), results_of(eager))
    assert is_fast(force, context)


def through_a_view(x, box, k, neighbors):
    flags = torch.zeros(2)
    flags[:1].add_(x.detach().max() > 50)
    return well(x) * (2 if flags.sum() > 0 else 1)


VARYING = {
    "positions": (through_a_view, "hands Python a value that depends on the positions"),
    "box": (lambda x, box, k, neighbors: well(x) * (2 if box[0, 0] > 50 else 1), "on the box"),
    "parameter": (lambda x, box, k, neighbors: well(x) * (2 if k > 50 else 1), "on the parameters"),
    "pairs": (
        lambda x, box, k, neighbors: well(x) * (2 if neighbors.mask.sum() > 500 else 1),
        "on the neighbor list.*torch.where",
    ),
    "selection": (
        lambda x, box, k, neighbors: well(x) * (2 if len(x[x[:, 0] > 50]) else 1),
        "picks out atoms or pairs, whose number depends on the positions.*multiply by a mask",
    ),
}


@pytest.mark.parametrize("kind", VARYING)
def test_what_varies_is_refused_with_the_line_and_the_cause(force_of, traced, kind):
    model, cause = VARYING[kind]
    force = force_of(model, compile=True, cutoff=0.5, periodic=True, parameters={"k": 1})
    with pytest.raises(OpenMMException, match=rf"test_constants.py:\d+: .*{cause}"):
        energy_of(REFERENCE.evaluating(force, points(8)))


@pytest.mark.parametrize("reads_first", [True, False])
def test_state_is_no_constant(force_of, traced, reads_first):
    """The write changes nothing at first, and leaves the tensor's version as it is."""
    count = torch.zeros(())

    def model(x):
        factor = 2 if reads_first and count + 0 > 0 else 1
        count.data.add_(x.detach().max() > 50)
        return well(x) * (2 if not reads_first and count > 0 else factor)

    with pytest.raises(OpenMMException, match="state that the model changes"):
        energy_of(REFERENCE.evaluating(force_of(model, compile=True), points(8)))


def through_an_array(x):
    flag = torch.zeros(1)
    array = flag.numpy()
    flag += x.detach().max() > 50
    return well(x) * (2 if array[0] else 1)


def through_shared_memory(x):
    flag = torch.zeros(1, dtype=x.dtype)
    x.detach()[0, :1].clone().set_(flag).add_(x.detach().max() > 50)
    return well(x) * (2 if flag else 1)


def through_data(x):
    y = x.clone()
    y.data = y.data.clamp(max=50)
    return well(y)


@pytest.mark.parametrize("model", [through_an_array, through_shared_memory, through_data])
def test_a_hidden_write_is_not_lost(force_of, traced, model):
    """None has an effect at the first inputs."""
    with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
        context = REFERENCE.evaluating(force_of(model), points(8))
        energy_of(context)
    context.setPositions(points(8) + 100)
    eager = REFERENCE.evaluating(force_of(model, compile=False), points(8) + 100)
    assert_same(results_of(context), results_of(eager))


def wrapping(x):
    x.data = x.data % 50
    return well(x)


def after_its_use(x):
    """Autograd has saved both the old values and the tensor."""
    y = (x / 50).exp()
    energy = (y * y).sum()
    y.data = y.data.clamp(max=2)
    return energy + well(y)


@pytest.mark.parametrize("model", [through_data, wrapping, after_its_use])
def test_an_assignment_to_data_is_traced(force_of, monkeypatch, traced, model):
    monkeypatch.delattr(torch, "compile")
    context = REFERENCE.evaluating(force_of(model, compile=True), points(8) + 2)
    energy_of(context)
    context.setPositions(points(8) + 100)
    assert_matches(context, model)


def test_running_means_are_no_constants(force_of, traced):
    mean, variance = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)

    def model(x):
        return well(batch_norm(x, mean, variance, training=True)) + well(x) * len(x[:, mean < 50].T)

    with pytest.raises(OpenMMException, match="state that the model changes"):
        energy_of(REFERENCE.evaluating(force_of(model, compile=True), points(8)))


def test_what_a_branch_only_reads_is_a_constant(force_of, traced):
    def energy(self, x):
        branches = (lambda y: well(y) * self.z.sum(), well)
        return torch.cond(x.sum() > 50, *branches, (x,)) * len(self.z.unique().tolist())

    model = Molecule(energy)
    context = REFERENCE.evaluating(force_of(model, compile=True), points(8))
    energy_of(context)
    context.setPositions(points(8) + 100)
    assert_matches(context, model)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_constants_inside_a_transform(force_of, traced, monkeypatch, transform):
    """The other route, torch.compile, would hide a failure to trace."""
    monkeypatch.delattr(torch, "compile")
    z = torch.tensor(NUMBERS)

    def model(x):
        return well(transform(lambda y: (y**3).sum() * z.tolist()[0])(x))

    assert_matches(REFERENCE.evaluating(force_of(model, compile=True), points(8)), model)


def test_no_written_number_is_copied_from_the_host_in_a_step():
    """The device "meta" stands in for a GPU."""

    def call(inputs, _):
        x = inputs.positions.detach().requires_grad_()
        table = x.clone()
        # On a GPU, this is what `table[index] = 2` comes to.
        for index in (x > 0.9, x[:2, 0].long()):
            table.index_put_((index,), torch.tensor(2.0))
        return list(torch.autograd.grad(well(table), x))

    inputs = Inputs(*(torch.zeros(8, 3, device="meta") for _ in Inputs._fields))
    trace = trace_call(call, inputs, None, symbolic=False, state=())
    assert "cpu" not in trace.graph.code
    assert {weight.device.type for weight in trace.weights} == {"meta"}
