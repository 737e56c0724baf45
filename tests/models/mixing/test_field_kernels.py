"""The kernels of the environment's potential and field, against the plain form in float64."""

from unittest import mock

import openmm
import pytest
import torch

import model_checks as checks
from embedding_cases import EMBEDDED, flowing
from harness import REFERENCE, assert_same, results_of
from kernel_checks import compiled_hashes, on
from mixing_cases import solvated, springs
from openmmtorchop import TorchOpForce, _torch_internals
from openmmtorchop._neighbors import Environment
from openmmtorchop.models._mixing import field_kernels
from openmmtorchop.models._mixing.coupling import Coupling

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def results(device, coupling, dtype, terms, is_traced, atoms=35, images=530):
    """Give the potential, the induction, and the gradients of some terms made from them."""
    generator = torch.Generator().manual_seed(0)
    inner, outer, rest = torch.rand(3, images, 3, generator=generator).double().to(device)
    positions, others = (
        ((points + 300) / coupling.length_unit).requires_grad_()
        for points in (0.5 * inner[:atoms], 2 * outer - 0.7)
    )
    environment = Environment(others, rest[:, 0] - 0.5, rest[:, 0] >= 0)
    with mock.patch("torch.compiler.is_compiling", lambda: is_traced):
        potential, induction = coupling(positions, environment, 1e-3 * rest[:atoms, 1].to(dtype))
    energies = {"static": (potential * rest[:atoms, 2].to(dtype)).sum(), "induction": induction}
    slopes = torch.autograd.grad(sum(energies[term] for term in terms), [positions, others])
    assert is_traced == ("Fields" in potential.grad_fn.name())
    return [tensor.detach().double().cpu() for tensor in (potential, induction, *slopes)]


@devices
@pytest.mark.parametrize(
    ("coupling", "dtype", "terms"),
    [
        (Coupling(0.9, 0.15, 0.25), torch.float32, ["induction"]),
        (Coupling(0.9, 0.15, 0.25, 0.1, 96.5), torch.float64, ["static", "induction"]),
        (Coupling(None, 0, 0.25), torch.float64, ["static"]),
    ],
    ids=["induction", "both", "static"],
)
def test_they_give_what_the_plain_form_does(device, coupling, dtype, terms):
    actual = on(device, results, coupling, dtype, terms, True)
    expected = results("cpu", coupling, torch.float64, terms, False)
    for ours, plain in zip(actual, expected, strict=True):
        tolerance = (2e-5 if dtype == torch.float32 else 1e-12) * plain.abs().max().item()
        torch.testing.assert_close(ours, plain, rtol=0, atol=tolerance)


def through_kernels(device, xml, positions):
    """In the interpreter the traced graph runs as it is, which saves compiling C++."""
    system = openmm.XmlSerializer.deserialize(xml)
    *_, force = filter(TorchOpForce.isinstance, system.getForces())
    compile_graph = _torch_internals.compile_graph if device == "cuda" else lambda g, *_, **__: g
    slopes = field_kernels.sum_slopes
    with (
        mock.patch.object(_torch_internals, "compile_graph", compile_graph),
        mock.patch.object(slopes, "run", wraps=slopes.run) as run,
    ):
        platform = "CUDA" if device == "cuda" else "Reference"
        context = checks.make_context(system, 10 * positions, platform)
        actual = results_of(context, {1})
        if device == "cuda":
            checks.assert_replayed(force, context)
    return actual, run.call_count


@devices
@pytest.mark.parametrize("model", [springs, flowing])
def test_they_run_within_compiled_code(device, model):
    case = solvated()._replace(atoms=[22, 23, 24])
    options = {"model": model, "forceGroup": 1, **EMBEDDED}
    xml = openmm.XmlSerializer.serialize(case.mixed(compile=True, **options))
    actual, launches = on(device, through_kernels, xml, case.positions)
    assert launches > 0
    assert_same(actual, results_of(case.context(case.mixed(**options), REFERENCE), {1}))


def every_variant():
    with mock.patch("openmmtorchop.models._mixing.coupling.has_kernels", lambda _: True):
        results("cpu", Coupling(0.9, 0.15, 0.25), torch.float32, ["induction"], True)
        results("cpu", Coupling(None, 0.15, 0.25), torch.float64, ["static"], True)


def test_they_compile_for_a_gpu():
    assert len(compiled_hashes(every_variant, chips=(90,))) == 4
