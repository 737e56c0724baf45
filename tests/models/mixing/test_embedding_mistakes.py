"""Charges, settings and force fields that the embedding has to refuse or to warn of."""

import math
import warnings

import numpy as np
import openmm
import pytest
import torch
from openmm import unit

from embedding_cases import EMBEDDED, coupling_of, fixed, flowing, in_droplet, point_charges
from harness import REFERENCE, assert_same, points, results_of
from mixing_cases import AMBER, forces_of, peptide, solvated, springs

pytestmark = [
    pytest.mark.models,
    pytest.mark.filterwarnings(
        "ignore:Switching to DSF", "ignore:Unknown hyperparameter", "ignore:Old-format"
    ),
]


def test_whose_charges_are_used():
    def needs_more(positions, strength):
        return flowing(positions) | {"energy": strength * springs(positions)}

    case = solvated()
    with_charges, without = (coupling_of(case, model=model)() for model in (flowing, springs))
    assert abs(with_charges[0] - without[0]) > 0.1
    assert_same(coupling_of(case, model=flowing, options={"modelCharges": False})(), without, 1e-7)
    with pytest.raises(ValueError, match=r"Pass modelCharges=True or False.*'strength'"):
        case.mixed(model=needs_more, **EMBEDDED)
    system = case.mixed(model=needs_more, modelCharges=True, **EMBEDDED)
    system.getForces()[-1].addGlobalParameter("strength", 1)
    expected = results_of(case.context(case.mixed(model=flowing, **EMBEDDED), REFERENCE))
    assert_same(results_of(case.context(system, REFERENCE)), expected, 1e-9)


def test_charges_that_would_give_wrong_results():
    def detached(positions):
        return {"energy": springs(positions), "charges": flowing(positions.detach())["charges"]}

    def on_a_copy(positions):
        results = flowing(leaf := positions.detach().requires_grad_())
        return results | {"forces": -torch.autograd.grad(results["energy"], leaf)[0]}

    case = solvated()
    for model in (detached, on_a_copy):
        with pytest.raises(openmm.OpenMMException, match="no gradient of the model's charges"):
            results_of(case.context(case.mixed(model=model, **EMBEDDED), REFERENCE))
    with pytest.raises(ValueError, match=r"of the shape \(22,\), and got the shape \(3,\)"):
        case.mixed(model=fixed([1.0, 0, 0]), **EMBEDDED)
    with pytest.raises(ValueError, match="and got NoneType"):
        case.mixed(model=springs, modelCharges=True, **EMBEDDED)
    with pytest.warns(UserWarning, match="add up to 2.20, and the force field's to -?0.00"):
        case.mixed(model=fixed([0.1] * 22), **EMBEDDED)
    with pytest.raises(ValueError, match="the model cannot be periodic"):
        in_droplet()._replace(topology=case.topology).mixed(model=flowing, **EMBEDDED)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"embeddingCutoff": 9 * unit.angstrom},
            "0.9 nm, which is more than half of the box's 1.6",
        ),
        ({"embeddingCutoff": 1 * unit.kelvin}, "embeddingCutoff must be a length"),
        ({"embeddingDamping": 1.5}, "below the cutoff"),
        ({"embeddingDamping": -1}, "at least 0"),
        ({"inductionScale": math.nan}, "inductionScale is nan"),
        ({"polarizabilities": {"C": 1.7}}, "1.7 nm.3, outside"),
        ({"polarizabilities": [0.001] * 3}, "each of the 22 atoms"),
        ({"polarizabilities": 0.01 * unit.nanometer}, "must be volumes"),
        ({"modelCharges": "yes"}, "True, False or None"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings(keywords, message):
    case = point_charges([0] * 22 + [1], points(23), 22)
    forces_of(case.system, openmm.NonbondedForce)[0].setNonbondedMethod(2)
    case.system.setDefaultPeriodicBoxVectors(*1.6 * np.eye(3))
    with pytest.raises(ValueError, match=message):
        case.mixed(model=springs, **{"embeddingCutoff": 0.7} | keywords, **EMBEDDED)


def add_offset(system):
    system.getForce(0).addGlobalParameter("growth", 1)
    system.getForce(0).addParticleParameterOffset("growth", 1, 0.5, 0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda system: system.addForce(openmm.GBSAOBCForce()), "implicit solvent"),
        (lambda system: system.addForce(openmm.AmoebaMultipoleForce()), "multipoles"),
        (lambda system: system.addForce(openmm.DrudeForce()), "induced dipoles"),
        (lambda system: system.removeForce(0), "has 0 forces"),
        (add_offset, "charge of particle 1 by the parameter 'growth'"),
        (lambda system: system.getForce(0).addException(0, 1, 0, 1, 0), r"particles \(0, 1\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_force_fields_that_it_cannot_treat(change, message):
    case = point_charges([0.5, -0.5], points(2), 1)
    change(case.system)
    with pytest.raises(ValueError, match=message):
        case.mixed(model=springs, **EMBEDDED)


def test_other_mistakes():
    case = point_charges([2, -1], points(2), 1, "Zn")
    with pytest.raises(ValueError, match="no default polarizability for Zn"):
        case.mixed(model=springs, **EMBEDDED)
    with pytest.raises(ValueError, match="needs a potential whose name starts with 'torchop'"):
        case.mixed("ani2x", **EMBEDDED)
    with pytest.warns(UserWarning, match="inductionScale=0.5 has no effect without embedding="):
        case.mixed(model=springs, inductionScale=0.5)


@pytest.mark.parametrize("keywords", [{}, {"interpolate": "scaled"}, EMBEDDED], ids=str)
@pytest.mark.parametrize("kind", [torch.tensor, np.array, tuple])
def test_atoms_in_any_container(kind, keywords):
    case = peptide(AMBER)
    systems = [
        each.mixed(model=springs, **keywords)
        for each in (case, case._replace(atoms=kind(case.atoms)))
    ]
    expected, found = map(openmm.XmlSerializer.serialize, systems)
    assert found == expected


def test_atoms_that_cannot_be_read():
    case = solvated()
    for atoms, kind, message in [
        (torch.tensor(case.atoms), TypeError, r"Tensor.*constraints.*tolist\(\)"),
        (list(case.topology.atoms())[:22], TypeError, r"<Atom 0 .*each atom\.index"),
        ([0, 1, 10**6], ValueError, "hold 1000000, but the System has particles 0 to"),
        ([-1], ValueError, "hold -1, but"),
    ]:
        with pytest.raises(kind, match=message):
            case._replace(atoms=atoms).mixed(model=springs)


def test_a_mixing_keyword_that_is_given_to_the_potential():
    from openmmml import MLPotential

    with pytest.warns(UserWarning, match="no effect here. Pass it to createMixedSystem"):
        MLPotential("torchop-ani2x", **EMBEDDED)


@pytest.mark.parametrize(("name", "unused"), [("sites", []), ("site", ["['site']."])])
def test_a_per_particle_parameter_that_an_embedded_model_lacks(name, unused):
    case = solvated()
    system = case.mixed(model=lambda x, sites=None: flowing(x), **EMBEDDED)
    system.getForces()[-1].addPerParticleParameter(name, np.ones(22))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results_of(case.context(system, REFERENCE))
    messages = [str(each.message) for each in caught]
    assert [text.split()[-1] for text in messages if "per-particle" in text] == unused
