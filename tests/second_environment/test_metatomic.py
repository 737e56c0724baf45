"""`register_metatomic` against the makers' calculator, on PET with seeded random weights."""

import copy

import ase
import numpy as np
import openmm
import pytest
import second_cases as cases
import torch
from metatomic_ase import MetatomicCalculator
from second_cases import NUMBERS, POSITIONS, SMALL

import model_checks as checks
from model_checks import new_name
from openmmtorchop import check_model, neighbor_list, saved
from openmmtorchop._model.relocation import moved
from openmmtorchop.models import register_metatomic

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:The TorchScript type system")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("pet") / "pet.pt"
    cases.pet().save(path)
    return path


@pytest.fixture(scope="module")
def calculator(path):
    return MetatomicCalculator(path, device="cpu")


def test_an_exported_file(path, calculator):
    name = register_metatomic(new_name(), str(path), NUMBERS)
    cases.assert_matches_anywhere(name, calculator)
    report = check_model(name, 0.1 * POSITIONS, box=0.1 * SMALL)
    assert report.ok, report


def test_a_calculator_survives_saving_and_copying(calculator):
    system, _ = checks.make_system(register_metatomic(new_name(), calculator, NUMBERS), NUMBERS)
    expected = cases.calculate(calculator, NUMBERS, POSITIONS)
    checks.assert_same(checks.energy_and_forces(checks.make_context(system, POSITIONS)), expected)
    loaded = openmm.XmlSerializer.deserialize(openmm.XmlSerializer.serialize(system))
    for each in (loaded, copy.deepcopy(system)):
        checks.assert_same(checks.energy_and_forces(checks.make_context(each, POSITIONS)), expected)


def test_a_lone_atom(path, calculator):
    name, positions = register_metatomic(new_name(), path, [8]), np.ones((1, 3))
    energy, forces = checks.evaluate(name, [8], positions)
    assert energy == pytest.approx(cases.calculate(calculator, [8], positions)[0], abs=1e-4)
    assert not forces.any()


def test_charge_and_multiplicity_reach_a_model_that_asks_for_them():
    model = cases.pet(system_conditioning=True)
    energies = set()
    for charge, multiplicity in ((0, 1), (-1, 1), (-1, 2)):
        atoms = ase.Atoms(NUMBERS, POSITIONS, info={"charge": charge, "spin": multiplicity})
        atoms.calc = MetatomicCalculator(model, device="cpu")
        name = register_metatomic(
            new_name(), model, NUMBERS, charge=charge, multiplicity=multiplicity
        )
        expected = atoms.get_potential_energy(), atoms.get_forces()
        checks.assert_same(checks.evaluate(name, NUMBERS, POSITIONS), expected)
        energies.add(round(expected[0], 2))
    assert len(energies) == 3


def test_a_variant_is_the_calculator_s_or_the_one_named():
    model = cases.pet(outputs=("energy", "energy/other"))
    default = cases.calculate(MetatomicCalculator(model, device="cpu"), NUMBERS, POSITIONS)
    other = MetatomicCalculator(model, device="cpu", variants={"energy": "other"})
    expected = cases.calculate(other, NUMBERS, POSITIONS)
    assert abs(expected[0] - default[0]) > 0.01
    for source, keywords in ((other, {}), (model, {"variant": "other"})):
        name = register_metatomic(new_name(), source, NUMBERS, **keywords)
        checks.assert_same(checks.evaluate(name, NUMBERS, POSITIONS), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"charge": 1}, ValueError, "no input for it"),
        ({"multiplicity": 3}, ValueError, "no input for it"),
        ({"atomic_numbers": [26]}, ValueError, "Fe"),
        ({"variant": "PBE"}, ValueError, "PBE"),
        ({"compile": True}, ValueError, "no fast path"),
        ({"model": "pet.ckpt"}, ValueError, "mtt export"),
        ({"model": "missing.pt"}, FileNotFoundError, "missing.pt"),
        ({"model": __file__}, ValueError, "test_metatomic.py"),
        ({"model": 3}, TypeError, "AtomisticModel"),
    ],
)
def test_bad_arguments(path, changes, error, message):
    with pytest.raises(error, match=message):
        register_metatomic(new_name(), **{"model": path, "atomic_numbers": NUMBERS} | changes)


def test_moving_leaves_the_loaded_model_to_its_makers(path):
    exported = saved.find("metatomic.file")(path.read_bytes(), None)
    assert exported.on(torch.device("cpu")) is exported.on(torch.device("cpu"))
    assert moved(exported, torch.device("meta")) is exported


@pytest.mark.cuda
def test_on_a_gpu(path, calculator):
    name = register_metatomic(new_name(), path, NUMBERS)
    system, force = checks.make_system(name, NUMBERS, SMALL)
    context = checks.make_context(system, POSITIONS, "CUDA")
    expected = cases.calculate(calculator, NUMBERS, POSITIONS, SMALL)
    checks.assert_same(checks.energy_and_forces(context), expected)
    assert force.getExecutionInfo(context).device.type == "cuda"


def test_the_vesin_that_metatomic_needs_survives_atoms_that_are_far_apart():
    random = np.random.default_rng(0)
    for _ in range(300):
        positions = random.uniform(0, 2, (8, 3))
        positions[0] += random.integers(0, 2, 3) * 10 ** random.uniform(0, 8, 3)
        within = np.linalg.norm(positions[:, None] - positions, axis=2) < 1
        assert neighbor_list(torch.tensor(positions), 1.0).num_pairs == within.sum() - 8


def test_the_names_and_attributes_in_saved_systems_are_still_read(path, calculator):
    """A whole saved System would hold the makers' TorchScript source."""
    model = object.__new__(saved.find("metatomic"))
    exported = saved.find("metatomic.file")(path.read_bytes(), None)
    vars(model).update(exported=exported, numbers=tuple(NUMBERS), totals={}, output="energy")
    expected = cases.calculate(calculator, NUMBERS, POSITIONS)[0]
    assert model(torch.tensor(POSITIONS)).item() == pytest.approx(expected, abs=1e-4)

    parts = object.__new__(saved.find("metatomic.molecules"))
    torch.nn.Module.__init__(parts)
    parts.parts = [model, model]
    parts.molecules = saved.find("molecules")(len(NUMBERS) * [0, 1], "eV")
    twice = torch.tensor(POSITIONS).repeat_interleave(2, 0)
    assert parts(twice)["energy"].item() == pytest.approx(2 * expected, abs=2e-4)
