"""The rows of the suite: a scene, and one model as this plugin and as its peers are given it."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import architectures
import scenes
from networks import RADIUS_NM, Network, trivial
from openmmtorchop import models, neighbor_list, register
from peers import ANGSTROM, EV, HARTREE, Plain
from scenes import Scene

SIZES = (20, 192, 1029, 10_125, 100_000)
NAME = "benchmark::model"


@dataclass(frozen=True)
class Case:
    """`load` makes the model, which `ours` registers and `plain` turns into a function."""

    title: str
    scene: Callable[[], Scene]
    load: Callable[[Scene], Any]
    ours: Callable[..., str]
    plain: Callable[[Any, Scene, str], Plain] | None
    # Why the plain function cannot be compiled or captured.
    obstacle: str | None = None
    # The curve of the plot that the case is a point of.
    series: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


def _register(model: Any, scene: Scene, **options: Any) -> str:
    return register(NAME, model, dtype=torch.float32, **options)


def _adapter(function: Callable[..., str]) -> Callable[..., str]:
    return lambda model, scene, **options: function(NAME, model, scene.numbers, **options)


def _network(scene: Scene, width: int = 64) -> Network:
    return Network(len(scene.numbers), width).requires_grad_(False)


def _box(scene: Scene, device: str, length_unit: float = 1.0) -> Tensor | None:
    if scene.box is None:
        return None
    return torch.tensor(scene.box / length_unit, dtype=torch.float32, device=device)


def _as_is(model: Any, scene: Scene, device: str) -> Plain:
    return Plain(model.to(device) if isinstance(model, torch.nn.Module) else model, device)


def _on_our_list(model: Network, scene: Scene, device: str) -> Plain:
    """The peers get the same neighbor list, and do not check it for overflow."""
    model, box = model.to(device), _box(scene, device)
    start = torch.tensor(scene.positions, dtype=torch.float32, device=device)
    room = round(1.1 * int(neighbor_list(start, RADIUS_NM, box).num_pairs))
    return Plain(lambda x: model(x, neighbor_list(x, RADIUS_NM, box, max_pairs=room)), device)


def trained_ani1x() -> Any:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import ani_weights

    return ani_weights.trained_ani1x()


def plain_ani(model: Any, scene: Scene, device: str) -> Plain:
    from torchani.neighbors import AdaptiveList

    numbers, box = torch.tensor([scene.numbers], device=device), _box(scene, device, ANGSTROM)
    periodic = None if box is None else torch.ones(3, dtype=torch.bool, device=device)
    if len(scene.numbers) > 1000:
        model.neighborlist = AdaptiveList()
    model.to(device)
    return Plain(
        lambda x: model((numbers, x[None]), box, periodic).energies, device, ANGSTROM, HARTREE
    )


def plain_aimnet2(model: Any, scene: Scene, device: str) -> Plain:
    model.to(device)
    numbers, charge = torch.tensor([scene.numbers], device=device), torch.zeros(1, device=device)

    def energy(positions: Tensor) -> Any:
        return model({"coord": positions[None], "numbers": numbers, "charge": charge})["energy"]

    return Plain(energy, device, ANGSTROM, EV)


def _aimnet2_with_dispersion(model: None, scene: Scene, **options: Any) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = architectures.save_aimnet2(Path(folder, "model.pt"))
        return models.register_aimnet2(NAME, path, scene.numbers, **options)


def _plain_mace(model: Any, scene: Scene, device: str) -> Plain:
    from mace.data.neighborhood import get_neighborhood

    model.to(device)
    cutoff, numbers = float(model.r_max), torch.tensor(scene.numbers, device=device)
    constants = {
        "node_attrs": (numbers[:, None] == model.atomic_numbers).float(),
        "batch": torch.zeros_like(numbers),
        "ptr": torch.tensor([0, len(numbers)], device=device),
        "cell": torch.eye(3, device=device),
    }

    def energy(positions: Tensor) -> Any:
        # As in OpenMM-ML and in the makers' calculator, the neighbor list is made on the host.
        points = positions.detach().cpu().double().numpy()
        edges, shifts, *_ = get_neighborhood(points, cutoff, (False,) * 3, np.eye(3))
        inputs = {
            "positions": positions,
            "shifts": torch.tensor(shifts, dtype=torch.float32, device=device),
            "edge_index": torch.tensor(edges, dtype=torch.long, device=device),
        }
        return model(constants | inputs, compute_force=False)["interaction_energy"]

    return Plain(energy, device, ANGSTROM, EV)


def _plain_tensornet(model: Any, scene: Scene, device: str) -> Plain:
    model.to(device)
    numbers = torch.tensor(scene.numbers, device=device)
    inputs = {"z": numbers, "batch": torch.zeros_like(numbers), "q": torch.zeros(1, device=device)}
    return Plain(lambda x: model(pos=x, **inputs)[0], device, ANGSTROM, EV)


_heavy_molecule = partial(scenes.molecule, scenes.HEAVY)
_on_a_list = partial(Case, ours=_register, plain=_on_our_list, options={"cutoff": RADIUS_NM})
_ani = partial(
    Case,
    load=lambda scene: trained_ani1x(),
    ours=_adapter(models.register_ani),
    plain=plain_ani,
    obstacle="torchani's shapes depend on the positions",
)

CASES = {
    "trivial": Case("Trivial operator", _heavy_molecule, lambda scene: trivial, _register, _as_is),
    "network": Case("Small network", _heavy_molecule, _network, _register, _as_is),
    "list": _on_a_list("Small network on a neighbor list", _heavy_molecule, _network),
    "pme": Case(
        "Small network on 48 atoms, PME", scenes.droplet_in_pme_water, _network, _register, _as_is
    ),
    "ani": _ani("ANI-1x, trained", scenes.molecule),
    "aimnet2": Case(
        "AIMNet2",
        scenes.tethered_molecule,
        lambda scene: architectures.aimnet2(),
        _adapter(models.register_aimnet2),
        plain_aimnet2,
    ),
    # The makers' D3 lives in their calculator, so this row is checked against our eager form.
    "aimnet2-d3": Case(
        "AIMNet2 with D3",
        scenes.tethered_molecule,
        lambda scene: None,
        _aimnet2_with_dispersion,
        None,
    ),
    "mace": Case(
        "MACE, 96x0e",
        scenes.tethered_molecule,
        lambda scene: architectures.mace(),
        _adapter(models.register_mace),
        _plain_mace,
        obstacle="the makers' neighbor list is made on the host",
    ),
    # OpenMM-ML's setting: fixed shapes, with room for 64 neighbors per atom.
    "tensornet": Case(
        "TensorNet, 2 x 128",
        scenes.tethered_molecule,
        lambda scene: architectures.tensornet(static_shapes=True),
        _adapter(models.register_torchmdnet),
        _plain_tensornet,
    ),
}
for size in SIZES:
    water = partial(scenes.water_lattice, size)
    for key, make, title in (
        ("network", partial(_on_a_list, load=partial(_network, width=16)), "Narrow network, water"),
        ("ani", _ani, "ANI-1x, trained, water"),
    ):
        CASES[f"{key}-{size}"] = make(title, water, series=title)
