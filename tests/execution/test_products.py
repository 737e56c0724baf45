"""Rewritten matrix products give what torch's own give."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.passes.shape_prop import ShapeProp

from harness import CUDA, REFERENCE, assert_matches, lattice, points
from openmmtorchop import _torch_internals
from openmmtorchop._execution import wide_products
from openmmtorchop._execution.products import rewrite_products


def rewritten(function, *tensors, symbolic=False):
    graph = _torch_internals.trace(function, list(tensors), symbolic=symbolic)
    rewrite_products(graph.graph)
    graph.recompile()
    return graph


def draw(*shape, transposed=False):
    generator = torch.Generator().manual_seed(sum(shape))
    tensor = torch.randn(shape, generator=generator, dtype=torch.float64)
    return tensor.mT.contiguous().mT if transposed else tensor


@settings(max_examples=150)
@given(
    batch=st.sampled_from([(), (0,), (1,), (3,)]),
    rows=st.integers(0, 5),
    depth=st.sampled_from([0, 1, 4, 5, 64, 96, 258, 733]),
    columns=st.integers(0, 5),
    transposed=st.tuples(st.booleans(), st.booleans()),
    scale=st.sampled_from([1, 2]),
)
def test_any_product_keeps_its_value(batch, rows, depth, columns, transposed, scale):
    def function(left, right, bias):
        return left @ right if batch else torch.addmm(bias, left, right, alpha=scale)

    left = draw(*batch, rows, depth, transposed=transposed[0])
    tensors = left, draw(*batch, depth, columns, transposed=transposed[1]), draw(columns)
    torch.testing.assert_close(rewritten(function, *tensors)(*tensors), function(*tensors))


@pytest.mark.parametrize(
    ("left", "right", "batches"),
    [
        (draw(7, 3), draw(3, 9), []),
        (draw(5, 1, 16), draw(5, 16, 9), []),
        (draw(7, 258), draw(258, 9), [6]),
        (draw(5, 7, 452, transposed=True), draw(5, 452, 9), [20]),
        (draw(5, 7, 452), draw(5, 452, 9), [5]),
    ],
)
def test_thin_products_go_and_deep_ones_are_split(left, right, batches):
    graph = rewritten(lambda a, b: a @ b, left, right)
    result = ShapeProp(graph).propagate(left, right)
    products = [node for node in graph.graph.nodes if str(node.target).endswith("mm.default")]
    assert [node.meta["tensor_meta"].shape[0] for node in products] == batches
    torch.testing.assert_close(result, left @ right)


def test_sizes_that_vary_are_not_frozen():
    narrow, wide = draw(64, 1), draw(64, 6)

    def function(rows):
        return rows @ narrow, rows @ wide, rows.T @ rows

    graph = rewritten(function, draw(96, 64), symbolic=True)
    torch.testing.assert_close(graph(draw(35, 64)), function(draw(35, 64)))


@pytest.mark.parametrize("where", [REFERENCE, pytest.param(CUDA, marks=pytest.mark.cuda)], ids=str)
def test_a_compiled_model_with_each_kind_of_product(where, force_of):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Parameter(draw(3, 96).float())
            self.second = torch.nn.Parameter(draw(96, 64).float() / 10)

        def forward(self, x):
            hidden = ((x @ self.first).sin() @ self.second).tanh().unflatten(0, (2, -1))
            return (hidden.mT @ hidden.square()).sin().sum()

    assert_matches(where.evaluating(force_of(Model(), compile=True), points(128)), Model())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(37, 264, 272), (21, 1288, 16)])
def test_a_compiled_wide_product_keeps_its_digits(device, rows, depth, columns, monkeypatch):
    """Each output's error is taken against its own row and column, which span 30 decades."""
    left = draw(rows, depth) * torch.logspace(-25, 5, rows)[:, None]
    right = draw(depth, columns, transposed=depth > columns) * torch.logspace(-6, 6, columns)
    left[3] = 0
    tensors = [each.float().to(device) for each in (torch.zeros(columns), left, right)]
    monkeypatch.setattr(wide_products, "pays", lambda *_: True)
    graph = rewritten(lambda a, b, c: [torch.addmm(a, b, c)], *tensors)
    assert "_half_product" in graph.code
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    graph.recompile()
    code = _torch_internals.compile_graph(graph, tensors, symbolic=False)
    if device == "cpu":
        # Only a GPU has this product.
        monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: a.float() @ b.float())
    (result,) = code(*tensors)
    error = (result - torch.addmm(*(each.double() for each in tensors))).cpu()
    scale = left.norm(dim=1).clamp(min=1e-99)[:, None] * right.norm(dim=0) / depth**0.5
    # TF32 would give 4e-4.
    assert (error / scale).square().mean().sqrt() < 3e-6


@pytest.mark.cuda
def test_a_compiled_model_with_wide_layers(force_of, caplog):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Parameter(draw(3, 512).float())
            self.second = torch.nn.Parameter(draw(512, 768).float() / 20)

        def forward(self, x):
            pairs = (x[:, None] - x).flatten(0, 1)
            return ((pairs @ self.first).sin() @ self.second).tanh().square().mean(1).sum()

    caplog.set_level("INFO", "openmmtorchop")
    force = force_of(Model(), compile=True, cuda_graph=True)
    context = CUDA.evaluating(force, lattice(4, 0.3))
    context.setPositions(points(64))
    assert_matches(context, Model())
    assert "is compiled by" not in caplog.text
