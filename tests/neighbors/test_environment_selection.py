"""The selection of an environment's images, against a loop over all shifts."""

import itertools

import numpy as np
import pytest
import torch

from kernel_checks import compiled_hashes, on
from openmmtorchop._neighbors import limits, select_images

BOX = np.array([[2.0, 0, 0], [0.9, 1.8, 0], [-0.8, 0.7, 1.7]])
FORMS = ["host", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def selection(device, positions, others, box, cutoff, room, dtype):
    tensors = [None if a is None else torch.tensor(a) for a in (positions, others, box)]
    if device == "cpu":
        from openmmtorchop._neighbors.kernels.environment import select

        cell = tensors[0] if box is None else tensors[2]
        images, count, penalty = select(*tensors[:2], cell, box is not None, cutoff, room, dtype)
    else:
        tensors = [t if t is None or device == "host" else t.cuda() for t in tensors]
        images, count, penalty = select_images(*tensors, cutoff, room, dtype)
    assert int(penalty) == (0 if 0 <= count <= room else limits.PENALTY)
    return images.cpu().numpy(), int(count)


def selected(form, positions, others, box, cutoff, room=2000, dtype=torch.float32):
    arguments = positions, others, box, cutoff, room, dtype
    return selection(form, *arguments) if form == "host" else on(form, selection, *arguments)


def all_images(positions, others, box, cutoff):
    found = set()
    for position in positions:
        vectors = others - position
        nearest = np.zeros_like(others) if box is None else -np.round(vectors @ np.linalg.inv(box))
        for step in [(0, 0, 0)] if box is None else itertools.product(range(-3, 4), repeat=3):
            shifts = nearest + step
            moved = vectors if box is None else vectors + shifts @ box
            rows = np.flatnonzero(np.linalg.norm(moved, axis=1) < cutoff)
            found |= {(row, *map(int, shifts[row])) for row in rows}
    return found


def scene(atoms, others, boxes_apart, seed=0):
    rng = np.random.default_rng(seed)
    cells = rng.integers(-boxes_apart, boxes_apart + 1, (atoms + others, 3))
    cells[atoms:] += rng.integers(-9, 9, (others, 3)) * (boxes_apart > 0)
    x = np.concatenate([rng.uniform(0, 0.8, (atoms, 3)), rng.uniform(-1, 2, (others, 3))])
    return np.split(x + cells @ BOX + 300, [atoms])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("box", "atoms", "others", "boxes_apart", "cutoff", "dtype"),
    [
        (None, 19, 70, 0, 0.7, torch.float32),
        (BOX, 19, 70, 0, 0.7, torch.float32),
        (BOX, 5, 40, 4000, 0.6, torch.float32),
        (BOX, 2, 9, 3, 1.3, torch.float64),
        (4 * BOX, 70, 300, 0, 0.7, torch.float32),
        (BOX, 3, 9, 0, 1.9, torch.float64),
        (BOX, 1, 1, 0, 1.2, torch.float64),
    ],
    ids=["vacuum", "triclinic", "far-apart", "apart-and-long", "compact", "long-cutoff", "one"],
)
def test_each_image_is_listed_once(form, box, atoms, others, boxes_apart, cutoff, dtype):
    positions, others = scene(atoms, others, boxes_apart)
    expected = all_images(positions, others, box, cutoff)
    images, count = selected(form, positions, others, box, cutoff, dtype=dtype)
    assert 0 < count == len(expected)
    assert set(map(tuple, images[:count])) == expected
    assert (images[count:] == -1).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("boxes_apart", [0, 50])
def test_a_short_list_gives_the_whole_count(form, boxes_apart):
    positions, others = scene(4, 300, boxes_apart)
    expected = all_images(positions, others, BOX, 0.7)
    images, count = selected(form, positions, others, BOX, 0.7, room=7)
    assert count == len(expected) > 7
    assert len(set(map(tuple, images)) & expected) == 7


@pytest.mark.parametrize("form", FORMS)
def test_few_images_among_many_particles(form):
    positions, others = scene(3, 34000 if form == "cuda" else 1500, 0)
    others[20:-20] += 3
    expected = all_images(positions, others, 5 * BOX, 1.0)
    images, count = selected(form, positions, others, 5 * BOX, 1.0, room=300)
    assert 0 < count == len(expected)
    assert set(map(tuple, images[:count])) == expected
    assert (images[count:] == -1).all()


@pytest.mark.parametrize("form", FORMS)
def test_bad_input_gives_its_code(form):
    positions, others = scene(4, 70, 0)
    assert selected(form, positions, others, BOX, 40.0)[1] == limits.TOO_MANY_IMAGES
    for array, value in ((others, np.nan), (positions, np.inf)):
        before, array[3, 1] = array[3, 1], value
        for box in (BOX, None):
            assert selected(form, positions, others, box, 0.7)[1] == limits.BAD_POSITIONS
        array[3, 1] = before


def every_variant():
    from openmmtorchop._neighbors.kernels.environment import select

    for box, dtype in ((BOX, torch.float32), (BOX, torch.float64), (None, torch.float32)):
        positions, others = map(torch.tensor, scene(4, 70, 0))
        select(positions, others, torch.tensor(BOX), box is not None, 0.7, 8, dtype)


def test_the_kernel_compiles_for_a_gpu():
    assert len(compiled_hashes(every_variant, chips=(90,))) == 9
