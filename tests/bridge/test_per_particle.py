"""Values that differ between the model's particles."""

import copy
import importlib
import pickle
import sys
import types

import numpy as np
import openmm
import pandas as pd
import pytest
import torch
from openmm import unit

from fast_path import is_fast
from harness import REFERENCE, assert_same, points, results_of, system_of
from openmmtorchop import TorchOpForce, check_model
from openmmtorchop._execution import preparation

KINDS, HELD = [2, 0, 1, 2], [True, False, True, True]


class Restraint(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stiffness = torch.nn.Parameter(torch.tensor([1.0, 3.0, 7.0]))

    def forward(self, x, sites, kinds, held):
        assert (sites.dtype, kinds.dtype, held.dtype) == (x.dtype, torch.int64, torch.bool)
        terms = self.stiffness[kinds] * ((x - sites) ** 2).sum(1)
        return {"energy": torch.where(held, terms, 0).sum(), "terms": terms}


def by_hand(x, sites, kinds=KINDS, held=HELD, stiffness=(1, 3, 7)):
    k = (np.array(stiffness)[kinds] * held)[:, None]
    return (k * (x - sites) ** 2).sum(), -2 * k * (x - sites)


def restrained(force_of, model=None, **options):
    force = force_of(model or Restraint(), **options)
    force.addPerParticleParameter("sites", points(4, 1))
    force.addPerParticleParameter("kinds", KINDS)
    force.addPerParticleParameter("held", HELD)
    return force


def weighted(x, q):
    return (q * x[:, 0]).sum()


def test_rows_follow_the_models_particles(backend, force_of):
    x, order = points(6), [5, 0, 3, 1]
    context = backend.evaluating(restrained(force_of, particles=order), x)
    energy, forces = results_of(context)
    assert_same((energy, forces[order]), by_hand(x[order], points(4, 1)))
    assert not forces[[2, 4]].any()


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_update_prepares_nothing_anew(anywhere, force_of, monkeypatch, is_nested):
    force = outer = restrained(force_of)
    if is_nested:
        outer = openmm.CustomCVForce("inner")
        outer.addCollectiveVariable("inner", force)
    x = points(4)
    context = anywhere.evaluating(outer, x)
    assert is_fast(force, context)
    for name in ("prepare", "capture"):
        monkeypatch.setattr(preparation, name, None)
    for seed, kinds in ((2, [0, 0, 2, 1]), (3, [1, 2, 2, 0])):
        before = results_of(context)
        force.setPerParticleParameterValues("sites", points(4, seed))
        force.setPerParticleParameterValues("kinds", kinds)
        assert_same(results_of(context), before)
        force.updateParametersInContext(context)
        assert_same(results_of(context), by_hand(x, points(4, seed), kinds))
        terms = force.getOutputs(context)["terms"]
        assert terms.sum() == pytest.approx(by_hand(x, points(4, seed), kinds, [1] * 4)[0], 1e-5)
    assert is_fast(force, context)


def test_a_library_outside_the_environment_is_no_part_of_the_model(
    where, force_of, monkeypatch, tmp_path
):
    (folder := tmp_path / "site-packages").mkdir()
    source = "def dot(a, b):\n    return verbose or a @ b\n\n\nverbose = False\n"
    (folder / "shared_library.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "shared_library", importlib.import_module("shared_library"))

    def model(x, q):
        import shared_library

        return shared_library.dot(q, x[:, 0])

    force, x = force_of(model), points(2)
    force.addPerParticleParameter("q", [1.0, 2.0])
    context = where.evaluating(force, x)
    assert is_fast(force, context)
    monkeypatch.setattr(preparation, "prepare", None)
    sys.modules["shared_library"].verbose = None
    force.setPerParticleParameterValues("q", [3.0, 0.0])
    force.updateParametersInContext(context)
    assert results_of(context)[0] == pytest.approx(3 * x[0, 0], 1e-5)


def test_an_update_still_takes_up_a_changed_model(where, force_of):
    class Model(Restraint):
        factor = 1.0

        def forward(self, x, sites, kinds, held):
            factor = self.factor * float(self.stiffness[0].detach())
            return factor * super().forward(x, sites, kinds, held)["energy"]

    model, x = Model(), points(4)
    force = restrained(force_of, model)
    context = where.evaluating(force, x)
    assert is_fast(force, context)
    model.stiffness.data[0] = 2
    force.setPerParticleParameterValues("sites", points(4, 2))
    force.updateParametersInContext(context)
    assert_same(results_of(context), by_hand(x, points(4, 2), stiffness=(4, 6, 14)))
    model.factor = 0.5
    force.updateParametersInContext(context)
    assert_same(results_of(context), by_hand(x, points(4, 2), stiffness=(2, 3, 7)))


def test_an_update_takes_up_a_change_that_was_undone(where, force_of):
    model = types.SimpleNamespace(factor=1.0)
    force = force_of(lambda x, q: model.factor * weighted(x, q))
    force.addPerParticleParameter("q", [1.0, 2.0])
    context = where.evaluating(force, points(2))
    model.factor = 5.0
    assert is_fast(force, context)
    model.factor = 1.0
    force.updateParametersInContext(context)
    np.testing.assert_allclose(results_of(context)[1][:, 0], [-1, -2])


def test_reading_outputs_leaves_them_as_they_are(route, force_of):
    force = restrained(force_of, compile=False)
    context = route.evaluating(force, points(4))
    for _ in range(4):
        assert_same(results_of(context), by_hand(points(4), points(4, 1)), 1e-5)
        force.getOutputs(context)


def test_a_table_gives_its_rows(force_of):
    force = force_of(Restraint())
    force.addPerParticleParameter("sites", pd.DataFrame(points(3)))
    np.testing.assert_array_equal(force.getPerParticleParameterValues("sites"), points(3))


def test_a_model_that_writes_to_them_gets_them_fresh(route, force_of):
    force = force_of(lambda x, q: weighted(x, q.mul_(2)), compile=False)
    force.addPerParticleParameter("q", [1.0, 2.0])
    context = route.evaluating(force, points(2))
    for _ in range(3):
        np.testing.assert_allclose(results_of(context)[1][:, 0], [-2, -4])


def test_one_model_serves_many_molecules(route, define):
    name = define(lambda x, atomic_numbers: weighted(x, atomic_numbers))
    for numbers in ([8, 1, 1], [6, 1, 1, 1, 1]):
        force = TorchOpForce(name)
        force.addPerParticleParameter("atomic_numbers", numbers)
        forces = results_of(route.evaluating(force, points(len(numbers))))[1]
        np.testing.assert_allclose(-forces[:, 0], numbers)
    operator = getattr(torch.ops.test, name.partition("::")[2])
    assert operator(torch.ones(3, 3), torch.tensor([8, 1, 1]))[0] == 10


@pytest.mark.parametrize(
    "values",
    [
        (0.5, -1, 2),
        np.array([0.5, -1, 2], np.float32),
        np.array([2, 9, -1, 9, 0.5])[::-2],
        torch.tensor([0.5, -1, 2], requires_grad=True).bfloat16(),
        list(torch.tensor([0.5, -1, 2])),
        [0.5, -1, 2] * unit.elementary_charge,
        [q * unit.elementary_charge for q in (0.5, -1, 2)],
        {"a": 0.5, "b": -1, "c": 2}.values(),
    ],
    ids=lambda values: type(values).__name__,
)
def test_any_form_gives_the_same_values(force_of, values):
    force = force_of(weighted)
    assert force.addPerParticleParameter("q", values) == 0
    assert force.getPerParticleParameterValues("q").tolist() == [0.5, -1, 2]


def test_a_unit_that_the_model_would_misread_draws_a_warning(force_of):
    force = force_of(Restraint(), length_unit="angstrom")
    with pytest.warns(UserWarning, match="sites = .* nm as 0.3.*it is 3"):
        force.addPerParticleParameter("sites", [openmm.Vec3(1, 2, 3)] * 2 * unit.angstrom)
    with pytest.warns(UserWarning, match="radii = .* nm as 0.2.*it is 2"):
        force.addPerParticleParameter("radii", iter([0, 2 * unit.angstrom]))


def test_they_are_saved_and_copied_exactly(force_of):
    force = restrained(force_of)
    system = system_of(4, force)
    xml = openmm.XmlSerializer.serialize(system)
    for other in (pickle.loads(pickle.dumps(system)), copy.deepcopy(system)):
        assert openmm.XmlSerializer.serialize(other) == xml
        for index, name in enumerate(["sites", "kinds", "held"]):
            assert other.getForce(0).getPerParticleParameterName(index) == name
            loaded, given = (
                f.getPerParticleParameterValues(name) for f in (other.getForce(0), force)
            )
            np.testing.assert_array_equal(loaded, given, strict=True)
    for damage, cause in [("2 0 1 x", "item 3 of 'values'"), ("2 0 1", "3 values")]:
        with pytest.raises(openmm.OpenMMException, match=cause):
            openmm.XmlSerializer.deserialize(xml.replace('"2 0 1 2"', f'"{damage}"'))


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("sites", [[0, 0, 0], [0, 0]], "rows of .*'sites' differ in length"),
        ("sites", [0, 1, np.nan], "'sites' is not finite in row 2"),
        ("sites", [], "a row of values for each particle"),
        ("sites", 1.0, "a value for each particle"),
        ("kinds", ["C", "H"], "must hold real numbers"),
        ("kinds", [0, 0.5, 0, 0], "added with integers, but row 1"),
        ("kinds", [2**53 + 1], "2\\^53"),
        ("held", [0, 2, 0, 0], "added with booleans"),
        (0, [0], "goes by its name, not by 0"),
        ("site", [0], "unknown per-particle parameter 'site'; the force has 'sites', 'kinds'"),
    ],
)
def test_bad_values_are_named_and_change_nothing(force_of, name, values, cause):
    force = restrained(force_of)
    with pytest.raises((openmm.OpenMMException, TypeError, ValueError), match=cause):
        force.setPerParticleParameterValues(name, values)
    context = REFERENCE.evaluating(force, points(4))
    assert_same(results_of(context), by_hand(points(4), points(4, 1)))


def test_the_advice_of_each_error_works(force_of):
    force = force_of(weighted)
    system = system_of(3, force)
    with pytest.raises(openmm.OpenMMException, match=r"argument 'q'.*addPerParticleParameter"):
        REFERENCE.context(system)
    force.addPerParticleParameter("q", [1.0, 2.0])
    with pytest.raises(openmm.OpenMMException, match="already a per-particle parameter 'q'"):
        force.addGlobalParameter("q", 0)
    with pytest.raises(openmm.OpenMMException, match=r"2 rows, but the model has 3.*setParticles"):
        REFERENCE.context(system)
    force.setParticles([2, 0])
    context = REFERENCE.context(system, points(3))
    force.setPerParticleParameterValues("q", [1, 2, 3])
    with pytest.raises(openmm.OpenMMException, match="3 rows, but the model has 2"):
        force.updateParametersInContext(context)
    np.testing.assert_allclose(results_of(context)[1][:, 0], [-2, 0, -1])
    force.setPerParticleParameterValues("q", [3, 4])
    force.addPerParticleParameter("typo", [0, 0])
    with pytest.raises(openmm.OpenMMException, match=r"set of per-particle.*reinitialize"):
        force.updateParametersInContext(context)
    with pytest.warns(UserWarning, match=r"no argument for .*'typo'"):
        context.reinitialize(preserveState=True)
    np.testing.assert_allclose(results_of(context)[1][:, 0], [-4, 0, -3])


def test_check_model_takes_them():
    parameters = {"sites": points(4, 1), "kinds": KINDS, "held": HELD}
    report = check_model(Restraint(), points(4), parameters=parameters)
    assert report.ok
    assert f"{by_hand(points(4), points(4, 1))[0]:.5g}"[:5] in str(report)
