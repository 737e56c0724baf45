"""Each form of each adapter keeps its digits far from the origin. All weights are random."""

import copy
import functools
import warnings

import numpy as np
import pytest
import torch

import aimnet2_cases
import architectures
import mace_cases
import model_checks as checks
import torchmdnet_oracle
from kernel_checks import interpreted
from openmmtorchop import TorchOpForce, models
from openmmtorchop._neighbors import constant_neighbors

pytestmark = pytest.mark.models

NUMBERS = [8, 1, 1] * 2
WATERS = np.vstack([aimnet2_cases.WATER, 1.03 * aimnet2_cases.WATER[:, ::-1] + [0.3, 1.9, 1.7]])
IMAGES = np.repeat([[700, -300, 90], [-800, 5, 600]], 3, 0)
DTYPES = torch.float32, torch.float64
HARTREE = 27.211386245988


@functools.cache
def ani(eager):
    from torchani.arch import simple_ani

    torch.manual_seed(0)
    options = {"cutoff_fn": "cosine", "activation": "gelu" if eager else "celu", "repulsion": False}
    model = simple_ani(["H", "O"], "b973c-def2mtzvp", **options)

    def oracle(positions, box):
        x = torch.tensor(positions, requires_grad=True)
        cell = () if box is None else (torch.tensor(box), torch.ones(3, dtype=torch.bool))
        energy = copy.deepcopy(model).double()((torch.tensor([NUMBERS]), x[None]), *cell).energies
        return -HARTREE * torch.autograd.grad(energy, x)[0].numpy()

    return functools.partial(models.register_ani, model=model), oracle


@functools.cache
def aimnet2(eager):
    from aimnet.modules.core import SRRep

    case = aimnet2_cases.Case(NUMBERS, WATERS, cutoff=6.0)
    calculator, wide = (aimnet2_cases.calculator_of(case, dtype) for dtype in DTYPES)
    for each in (calculator, wide) if eager else ():
        each.model.outputs["repulsion"] = SRRep(key_out="energy", cutoff_fn="exp_cutoff", rc=4.0)

    def oracle(positions, box):
        moved = case._replace(positions=positions, box=box)
        return aimnet2_cases.makers_in_float64(copy.deepcopy(wide), moved)["forces"].numpy()

    return functools.partial(models.register_aimnet2, model=calculator), oracle


@functools.cache
def mace(eager):
    model = mace_cases.build("one-layer")

    def oracle(positions, box):
        return mace_cases.makers(mace_cases.model("one-layer"), NUMBERS, positions, box)[1]

    def register(name, **options):
        if not eager:
            return models.register_mace(name, model, **options)
        return models.register_mace(name, scripted(model), **options)

    return register, oracle


def scripted(model):
    from e3nn.util import jit

    return jit.compile(copy.deepcopy(model))


@functools.cache
def torchmdnet(eager):
    changes = {"cutoff_lower": 0.5} if eager else {"model": "tensornet2", "coulomb_cutoff": 5.1}
    model = architectures.tensornet(small=True, **changes)
    wide = architectures.tensornet(small=True, precision=64, **changes)
    wide.load_state_dict(model.state_dict())

    options = {} if eager else {"coulomb_cutoff": 5.1}

    def oracle(positions, box):
        if eager or getattr(wide.output_model, "cutoff", None) is not None:
            return torchmdnet_oracle.makers(wide, NUMBERS, positions, box)[1]
        # Before torchmd-net 3 the makers' Coulomb term has no cutoff.
        name = models.register_torchmdnet(checks.new_name(), wide, NUMBERS, **options)
        return checks.evaluate(name, NUMBERS, positions, box)[1]

    return functools.partial(models.register_torchmdnet, model=model, **options), oracle


def errors(family, form, box, platform="Reference"):
    """Give the force error near the origin, and then at each far place."""
    register, oracle = family(form == "eager")
    with warnings.catch_warnings(record=True, action="always") as caught:
        switch = {"compile": True} if form == "fused" else {}
        name = register(checks.new_name(), atomic_numbers=NUMBERS, **switch)
    assert any("eagerly" in str(warning.message) for warning in caught) == (form == "eager")
    context = checks.make_context(checks.make_system(name, NUMBERS, box)[0], WATERS, platform)

    def error(positions, expected):
        context.setPositions(0.1 * positions)
        return np.linalg.norm(checks.energy_and_forces(context)[1] - expected)

    expected = oracle(WATERS, box)
    found = [error(WATERS + move, expected) for move in (0, -10_003)]
    if box is not None:
        found.append(error(WATERS + 1001 + IMAGES @ box, expected))
    elif form != "eager" or family is mace:
        apart = WATERS + np.repeat([[10_003], [-777]], 3, 0)
        # MACE's own search would fill the space between the two with cells.
        near = WATERS + np.repeat([[9], [-9]], 3, 0)
        found.append(error(apart, oracle(near if family is mace else apart, None)))
    return np.array(found) / np.linalg.norm(expected)


def assert_flat(found):
    assert found[0] < 2e-5
    # Rounding alone scatters the error tenfold, up to 5e-6, at any distance from the origin.
    assert found.max() < max(2 * found[0], 1e-5), found


families = pytest.mark.parametrize("family", [ani, aimnet2, mace, torchmdnet])
both_boxes = pytest.mark.parametrize("box", [None, checks.TRICLINIC], ids=["vacuum", "periodic"])


@families
@both_boxes
@pytest.mark.parametrize("form", ["plain", "eager"])
def test_on_the_cpu(family, form, box):
    assert_flat(errors(family, form, box))


def fused_forces(model, positions, box):
    positions, box = (x if x is None else torch.tensor(x) for x in (positions, box))
    neighbors = constant_neighbors(positions, 6.0, box, None, torch.float32)
    return model.fused()(positions, neighbors, box)["forces"].numpy()


@pytest.mark.parametrize(("family", "box"), [(aimnet2, None), (torchmdnet, checks.TRICLINIC)])
def test_kernels_over_all_pairs_in_the_interpreter(family, box):
    register, oracle = family(False)
    model = TorchOpForce(register(checks.new_name(), atomic_numbers=NUMBERS)).getModel()
    far = WATERS - 10_003 + (0 if box is None else IMAGES @ box)
    expected = oracle(WATERS, box)
    error = interpreted(fused_forces, model, far, box) - expected
    assert np.linalg.norm(error) < 5e-6 * np.linalg.norm(expected)


@pytest.mark.cuda
@families
@both_boxes
def test_fused(family, box):
    assert_flat(errors(family, "fused", box, "CUDA"))


def test_a_users_own_prior_sees_the_true_positions():
    from torchmdnet.priors.base import BasePrior

    class Field(BasePrior):
        def post_reduce(self, y, z, pos, *arguments):
            return y + pos[:, 0].square().sum()

    model = architectures.tensornet(small=True)
    model.prior_model = torch.nn.ModuleList([Field()])
    with pytest.warns(RuntimeWarning, match="eagerly"):
        name = models.register_torchmdnet(checks.new_name(), model, NUMBERS)
    expected = torchmdnet_oracle.makers(model, NUMBERS, WATERS + 3)
    checks.assert_same(checks.evaluate(name, NUMBERS, WATERS + 3), expected)


def test_a_prior_that_ignores_the_box_sees_the_true_images():
    from torchmdnet.priors import D2

    model = architectures.tensornet(small=True)
    units = {"distance_scale": 1e-10, "energy_scale": 1.602e-19}
    model.prior_model = torch.nn.ModuleList([D2(20.0, 32, atomic_number=list(range(9)), **units)])
    with pytest.warns(RuntimeWarning, match="eagerly"):
        name = models.register_torchmdnet(checks.new_name(), model, NUMBERS)
    positions = WATERS + np.repeat([[0], [1]], 3, 0) * checks.TRICLINIC[0]
    expected = torchmdnet_oracle.makers(model, NUMBERS, positions, checks.TRICLINIC)
    checks.assert_same(checks.evaluate(name, NUMBERS, positions, checks.TRICLINIC), expected)
