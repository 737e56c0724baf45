"""The ANI evaluator without torchani. All weights here are random."""

import copy
import gc
import itertools
import math
import os
import pickle
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from kernel_checks import compiled_hashes, on, products_in_pieces
from openmmtorchop._neighbors import neighbor_list
from openmmtorchop.models._ani import dispatch, torch_backend
from openmmtorchop.models._ani.inputs import Pairs
from openmmtorchop.models._ani.potential import AniPotential

# No count is a power of two, so that every mask in the kernels matters.
CONSTANTS = {
    "radial_cutoff": 4.0,
    "radial_eta": 3.0,
    "radial_shifts": [0.9, 1.5, 2.1, 2.7, 3.3],
    "angular_cutoff": 3.2,
    "angular_eta": 2.0,
    "angular_shifts": [0.9, 1.7, 2.5],
    "section_angles": [0.3, 0.9, 1.5, 2.1, 2.7],
    "zeta": 6.5,
}


def random_state(species, hidden=(40, 24), members=2):
    """Return the arguments of `AniPotential.of`."""
    generator = torch.Generator().manual_seed(0)
    elements = max(species) + 1
    widths = [5 * elements + 15 * elements * (elements + 1) // 2, *hidden, 1]

    def draw(*shape):
        return torch.randn(elements, members, *shape, generator=generator, dtype=torch.float64)

    return {
        "species": species,
        "constants": CONSTANTS,
        "weights": [draw(n, m) / n for n, m in itertools.pairwise(widths)],
        "biases": [0.1 * draw(m) for m in widths[1:]],
    }


def load(state):
    return AniPotential.of(**state)


def cloud(count, size):
    generator = torch.Generator().manual_seed(count)
    return size * torch.rand(count, 3, generator=generator, dtype=torch.float64)


def energy_by_the_equations(state, positions):
    """Sum the published equations term by term."""
    c, species = state["constants"], state["species"]
    elements = max(species) + 1
    blocks = list(itertools.combinations_with_replacement(range(elements), 2))

    def envelope(r, cutoff):
        return (1 + math.cos(math.pi * r / cutoff)) / 2 if r < cutoff else 0.0

    total = 0.0
    for i, element in enumerate(species):
        radial, angular = np.zeros((elements, 5)), np.zeros((len(blocks), 3, 5))
        vectors = positions - positions[i]
        r = np.linalg.norm(vectors, axis=1)
        others = [j for j in range(len(species)) if j != i]
        for j in others:
            gaussians = np.exp(-c["radial_eta"] * (r[j] - np.array(c["radial_shifts"])) ** 2)
            radial[species[j]] += gaussians * envelope(r[j], c["radial_cutoff"]) / 4
        for j, k in itertools.combinations(others, 2):
            angle = math.acos(0.95 * vectors[j] @ vectors[k] / (r[j] * r[k]))
            offsets = (r[j] + r[k]) / 2 - np.array(c["angular_shifts"])
            term = np.outer(
                np.exp(-c["angular_eta"] * offsets**2),
                2 ** (1 - c["zeta"])
                * (1 + np.cos(angle - np.array(c["section_angles"]))) ** c["zeta"],
            )
            term *= envelope(r[j], c["angular_cutoff"]) * envelope(r[k], c["angular_cutoff"])
            angular[blocks.index(tuple(sorted((species[j], species[k]))))] += term
        values = np.concatenate([radial.ravel(), angular.ravel()])[None]
        for weight, bias in zip(state["weights"], state["biases"], strict=True):
            linear = values @ weight[element].numpy() + bias[element, :, None].numpy()
            values = np.where(linear > 0, linear, 0.1 * np.expm1(10 * np.minimum(linear, 0)))
        total += linear.mean()
    return total


def test_the_data_gives_the_published_equations():
    state = random_state([2, 0, 1, 0, 2, 1, 0])
    positions = cloud(7, 3.5)
    outputs = load(state)(positions, neighbor_list(positions, 4.0))
    expected = energy_by_the_equations(state, positions.numpy())
    assert outputs["energy"].item() == pytest.approx(expected, abs=1e-12)

    direction = np.random.default_rng(0).normal(size=(7, 3))
    ahead, behind = (
        energy_by_the_equations(state, positions.numpy() + step * direction)
        for step in (1e-6, -1e-6)
    )
    work = (outputs["forces"].numpy() * direction).sum()
    assert work == pytest.approx((behind - ahead) / 2e-6, rel=1e-5)


def test_pickle_holds_the_weights_once_and_nothing_derived():
    state = random_state([0, 1, 2], hidden=(160, 128))
    module = load(state)
    size = sum(tensor.nbytes for tensor in state["weights"] + state["biases"])
    assert len(pickle.dumps(module)) < 1.05 * size
    for copied in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        torch.testing.assert_close(copied.state_dict(), module.state_dict(), rtol=0, atol=0)


def test_wrong_atom_count_is_refused():
    positions = cloud(4, 3.0)
    with pytest.raises(ValueError, match="registered for 3 atoms, but the force acts on 4"):
        load(random_state([0, 0, 0]))(positions, neighbor_list(positions, 4.0))


def arguments(module, positions, box=None, padding=0):
    count = len(neighbor_list(positions, 4.0, box).mask)
    found = neighbor_list(positions, 4.0, box, max_pairs=count + padding if padding else None)
    atoms, basis, networks = module.backend_inputs()
    transposed = [weight.contiguous() for weight in networks.transposed_weights]
    pairs = Pairs(found.edge_index, found.vectors, found.mask)
    return pairs, atoms, basis, networks._replace(transposed_weights=transposed)


def cases():
    scattered = cloud(19, 9.0)
    scattered[-1] += 50
    coincident = cloud(3, 2.0)
    coincident[1] = coincident[0]
    box = torch.tensor([[2.4, 0, 0], [0.5, 2.6, 0], [-0.4, 0.7, 2.5]], dtype=torch.float64)
    return {
        # Each atom has more than a warp of neighbors, its own images among them.
        "crowded": arguments(load(random_state([2, 0, 1, 0])), cloud(4, 2.4), box, padding=37),
        # One element fills more than a tile of atoms, and the last atom has no neighbor.
        "scattered": arguments(load(random_state([0] * 9 + [1] + [0] * 9, (9,), 1)), scattered),
        "coincident": arguments(load(random_state([0, 0, 0], (9,), 1)), coincident),
        "no pairs": arguments(load(random_state([0], (9,), 1)), cloud(1, 1.0)),
    }


def assert_matches_torch(result, inputs, tolerance):
    energies, forces = torch_backend.evaluate(*inputs)
    torch.testing.assert_close(result[0].cpu(), energies, rtol=tolerance, atol=tolerance)
    scale = max(forces.abs().max().item(), 1e-3)
    torch.testing.assert_close(result[1].cpu().double(), forces, rtol=0, atol=tolerance * scale)


def test_kernels_match_torch_in_the_interpreter():
    # Triton chooses between compiling and interpreting when it is imported.
    script = (
        "import pickle, sys, torch\n"
        "from openmmtorchop.models._ani.triton_backend import evaluate\n"
        "torch.use_deterministic_algorithms(True)  # Fills new tensors with NaN.\n"
        "pickle.dump([evaluate(*x) for x in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)"
    )
    inputs = list(cases().values())
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        input=pickle.dumps(inputs),
        env=os.environ | {"TRITON_INTERPRET": "1"},
    )
    for result, case in zip(pickle.loads(output), inputs, strict=True):
        assert_matches_torch(result, case, 1e-7)


def fused_results(device, state, positions, box, padding):
    module, positions, box = load(state).to(device), positions.to(device), box.to(device)
    length = len(neighbor_list(positions, 4.0, box).mask) + padding
    outputs = module.fused()(positions, neighbor_list(positions, 4.0, box, max_pairs=length), box)
    outputs["energy_std"] = outputs["energy_std"]()
    return {name: value.cpu() for name, value in outputs.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_fused_form_matches_the_plain_one(device):
    state, positions = random_state([2, 0, 1, 0], members=3), cloud(4, 3.0)
    box = 5 * torch.eye(3, dtype=torch.float64)
    expected = load(state)(positions, neighbor_list(positions, 4.0, box))
    actual = on(device, fused_results, state, positions, box, 5)
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)


def results_of_replicas(device, states, positions):
    """Give each model's forces, which first layer it read, and how many outlive their forms."""
    from openmmtorchop.models._ani import triton_backend

    modules, positions = [load(state).to(device) for state in states], positions.to(device)
    runs = [module.fused() for module in modules]
    modules[0].weights.get_parameter("0").zero_()
    read, run_kernels = [], triton_backend.run_kernels

    def spy(*inputs, **options):
        read.append(weakref.ref(inputs[3].weights[0]))
        return run_kernels(*inputs, **options)

    neighbors = neighbor_list(positions, 4.0)
    with mock.patch.object(triton_backend, "run_kernels", spy):
        forces = [run(positions, neighbors, None)["forces"].cpu() for run in runs]
    addresses = [layer().data_ptr() for layer in read]
    del runs
    gc.collect()
    return forces, [*map(addresses.index, addresses)], sum(each() is not None for each in read)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_models_share_hidden_layers_only_if_those_are_equal(device):
    states, positions = [random_state([0, 1], (12, 8), 1) for _ in range(3)], cloud(2, 2.0)
    states[1]["species"].reverse()
    states[1]["biases"][0] *= 2
    states[1]["weights"][-1] *= 2
    states[2]["weights"][1][1, 0, 3, 5] += 1
    forces, owners, left = on(device, results_of_replicas, states, positions)
    assert (owners, left) == ([0, 0, 2], 0)
    for state, actual in zip(states, forces, strict=True):
        expected = load(state)(positions, neighbor_list(positions, 4.0))["forces"]
        torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7)


def results_in_pieces(device, state, positions):
    from openmmtorchop.models._ani import triton_backend

    module, positions = load(state).to(device, torch.float32), positions.to(device, torch.float32)
    with products_in_pieces(), mock.patch.object(triton_backend, "_MIN_ATOMS_FOR_PIECES", 0):
        outputs = module.fused()(positions, neighbor_list(positions, 4.0), None)
    return {name: outputs[name].cpu().double() for name in ("energy", "forces")}


@pytest.mark.parametrize(
    ("device", "atoms"), [("cpu", 4), pytest.param("cuda", 300, marks=pytest.mark.cuda)]
)
def test_the_products_of_large_systems(device, atoms):
    state = random_state([index % 3 for index in range(atoms)], members=2)
    positions = cloud(atoms, 2 * atoms ** (1 / 3))
    expected = load(state)(positions, neighbor_list(positions, 4.0))
    for name, value in on(device, results_in_pieces, state, positions).items():
        assert (value - expected[name]).abs().max() < 5e-5 * expected[name].abs().max()


def energies_by_atom(device, state, positions):
    from openmmtorchop.models._ani import triton_backend

    inputs = arguments(load(state).to(device, torch.float32), positions.to(device, torch.float32))
    with products_in_pieces():
        large = triton_backend._LARGE, triton_backend.in_pieces(inputs[3])
        return triton_backend.run_kernels(*inputs, *large, by_atom=True).atom_energies().cpu()


@pytest.mark.parametrize(
    ("device", "atoms"), [("cpu", 3), pytest.param("cuda", 300, marks=pytest.mark.cuda)]
)
def test_each_atom_s_energy_in_large_systems(device, atoms):
    state = random_state([1 - index % 2 for index in range(atoms)], hidden=(70,))
    positions = cloud(atoms, 2 * atoms ** (1 / 3))
    expected = torch_backend.evaluate(*arguments(load(state), positions), by_atom=True)[0]
    actual = on(device, energies_by_atom, state, positions)
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5 * expected.abs().max())


def launch_for(species, hidden, by_atom=False):
    """As in the trained models, every block of features and every layer is a multiple of 16."""
    from openmmtorchop.models._ani import triton_backend

    grid = {"radial_shifts": 16, "angular_shifts": 4, "section_angles": 8}
    constants = CONSTANTS | {key: np.linspace(0.5, 3, n).tolist() for key, n in grid.items()}
    elements = max(species) + 1
    widths = [16 * elements * (elements + 2), *hidden, 1]
    weights = [torch.zeros(elements, 2, *shape) for shape in itertools.pairwise(widths)]
    module = AniPotential.of(species, constants, weights, [w[:, :, 0] for w in weights])
    inputs = arguments(module, cloud(len(species), 3.0).float())
    for tiling in (triton_backend._SMALL, triton_backend._LARGE):
        triton_backend.run_kernels(*inputs, tiling, triton_backend.in_pieces(inputs[3]), by_atom)


def test_kernels_compile_once_for_any_atoms_and_elements():
    systems = [([0], (128, 96)), ([0, 1, 2, 1, 0], (160, 112)), ([*range(7)] * 3, (256, 192))]
    first, *others = (compiled_hashes(launch_for, *system, chips=[90]) for system in systems)
    assert len(first) == 4 + 2 * 4
    assert others == [first, first]


def test_only_the_last_layer_compiles_again_to_give_each_atom_s_energy():
    plain, by_atom = (
        compiled_hashes(launch_for, [0], (128, 96), each, chips=[90]) for each in (False, True)
    )
    assert len(by_atom - plain) == 2


def test_kernels_fit_every_chip():
    compiled_hashes(launch_for, [0], (128, 96))


def test_operator_follows_torchs_rules():
    flat = tuple(itertools.chain(*cases()["crowded"]))
    checks = ("test_schema", "test_faketensor")
    results = torch.library.opcheck(torch.ops.openmmtorchop._ani.default, flat, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def on_gpu(inputs, dtype):
    def move(value):
        if isinstance(value, list):
            return [move(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        return value.to("cuda", dtype if value.is_floating_point() else value.dtype)

    return [type(group)(*map(move, group)) for group in inputs]


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-5), (torch.float64, 1e-7)])
def test_kernels_match_torch_on_the_gpu(dtype, tolerance):
    # The large system takes the larger tiles.
    species = [index % 7 % 3 for index in range(3000)]
    box = 32 * torch.eye(3, dtype=torch.float64)
    large = arguments(load(random_state(species)), cloud(3000, 32.0), box, padding=1000)
    small = cases()
    for inputs in (small["crowded"], small["coincident"], small["no pairs"], large):
        moved = on_gpu(inputs, dtype)
        result = dispatch.evaluate(*moved)
        assert_matches_torch(result, inputs, tolerance)
        torch.testing.assert_close(dispatch.evaluate(*moved), result, rtol=0, atol=0)
