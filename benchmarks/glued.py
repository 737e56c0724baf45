"""Published models that have no adapter, at their usual sizes with random weights.

Each function takes the atoms and a device. It gives the glue, its keywords for `register` besides
the units, which are Å and eV, and a calculator that runs the same weights in the makers' own way.
"""

import ast
import collections
import copy
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ase
import torch
from ase.calculators.calculator import Calculator
from torch import Tensor

from openmmtorchop import Neighbors, pair_graph

Glued = tuple[torch.nn.Module, dict[str, Any], Calculator]
PAGE = Path(__file__).parents[1] / "docs" / "bring-a-model.md"


def from_the_manual(**names: Any) -> dict[str, Any]:
    """The functions and classes of the page on glue, without running its examples."""
    code = ast.parse("".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)))
    code.body = [node for node in code.body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    names.update(__name__=__name__, torch=torch, pair_graph=pair_graph)
    exec(compile(code, PAGE.name, "exec"), names)
    return names


class Call(Calculator):
    """A calculator around the makers' call, which gives the forces on the atoms."""

    implemented_properties = ("forces",)

    def __init__(self, forces: Callable[[ase.Atoms], Tensor]) -> None:
        super().__init__()
        self.call = forces

    def calculate(self, atoms: ase.Atoms, *request: Any) -> None:
        super().calculate(atoms, *request)
        self.results = {"forces": self.call(atoms).numpy(force=True)}


def painn(atoms: ase.Atoms, device: str) -> Glued:
    import schnetpack as spk

    model = spk.model.NeuralNetworkPotential(
        spk.representation.PaiNN(128, 3, spk.nn.GaussianRBF(20, 5.0), spk.nn.CosineCutoff(5.0)),
        input_modules=[spk.atomistic.PairwiseDistances()],
        output_modules=[spk.atomistic.Atomwise(128, output_key="energy"), spk.atomistic.Forces()],
    )
    glue = from_the_manual(spk=spk)["SchNetPack"](copy.deepcopy(model), atoms.numbers)
    search = spk.transform.MatScipyNeighborList(5.0)
    calculator = spk.interfaces.SpkCalculator(model, search, energy_unit="eV", device=device)
    return glue, {"cutoff": 5.0}, calculator


def schnet(atoms: ase.Atoms, device: str) -> Glued:
    from torch_geometric.nn.models import SchNet

    if atoms.pbc.any():
        raise SystemExit("The makers' SchNet takes no box. Choose a --scene in vacuum.")
    page = from_the_manual()
    model = SchNet(128, 128, num_interactions=6, cutoff=5.0, interaction_graph=page["all_pairs"])
    glue = page["GeometricSchNet"](copy.deepcopy(model), atoms.numbers)
    model.to(device).eval()
    numbers = torch.tensor(atoms.numbers, device=device)

    def forces(atoms: ase.Atoms) -> Tensor:
        pos = torch.tensor(atoms.positions, dtype=torch.float32, device=device, requires_grad=True)
        return -torch.autograd.grad(model(numbers, pos), pos)[0]

    return glue, {"cutoff": 5.0}, Call(forces)


class DeePMD(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, types: list[int]) -> None:
        super().__init__()
        self.model = model.eval()
        self.register_buffer("types", torch.tensor([types]))

    def forward(self, positions: Tensor, box: Tensor | None = None) -> tuple[Tensor, Tensor]:
        results = self.model(positions[None], self.types, None if box is None else box[None])
        return results["energy"].sum(), results["force"][0]


def _deepmd(atoms: ase.Atoms, device: str, descriptor: dict, **fitting: Any) -> Glued:
    # The package chooses its device as it is imported.
    os.environ["DEVICE"] = device
    from deepmd.calculator import DP
    from deepmd.pt.model.model import get_model
    from deepmd.pt.train.wrapper import ModelWrapper

    elements = sorted(atoms.symbols.species())
    fitting.update(neuron=[240, 240, 240], resnet_dt=True, seed=0)
    sizes = {"type_map": elements, "descriptor": {**descriptor, "seed": 0}, "fitting_net": fitting}
    model = get_model(copy.deepcopy(sizes))
    with tempfile.TemporaryDirectory() as folder:
        torch.save(ModelWrapper(model, model_params=sizes).state_dict(), f"{folder}/model.pt")
        calculator = DP(f"{folder}/model.pt")
    glue = DeePMD(model, [elements.index(symbol) for symbol in atoms.symbols]).to(device)
    return glue, {"dtype": torch.float64}, calculator


def deepmd(atoms: ase.Atoms, device: str) -> Glued:
    """`se_e2_a`, in the makers' default float64."""
    limits = [92 if element == "H" else 46 for element in sorted(atoms.symbols.species())]
    sizes = {"sel": limits, "rcut": 6.0, "rcut_smth": 0.5, "neuron": [25, 50, 100]}
    return _deepmd(atoms, device, {"type": "se_e2_a", "axis_neuron": 16, **sizes})


def dpa3(atoms: ase.Atoms, device: str) -> Glued:
    """Six layers in float32, as the makers train it on water."""
    layers = {"nlayers": 6, "n_dim": 128, "update_residual": 0.1, "smooth_edge_update": True}
    pairs = {"e_dim": 64, "e_sel": 120, "e_rcut": 6.0, "e_rcut_smth": 5.3}
    pairs |= {"edge_init_use_dist": True, "use_exp_switch": True}
    angles = {"a_dim": 32, "a_sel": 30, "a_rcut": 4.0, "a_rcut_smth": 3.5}
    angles |= {"a_compress_rate": 1, "a_compress_e_rate": 2, "a_compress_use_split": True}
    both = {"precision": "float32", "activation_function": "silut:10.0"}
    descriptor = {"type": "dpa3", "repflow": layers | pairs | angles, **both}
    return _deepmd(atoms, device, descriptor, **both)


class UMA(torch.nn.Module):
    def __init__(self, backbone: torch.nn.Module, head: torch.nn.Module, atoms: ase.Atoms) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        backbone.otf_graph = False
        self.register_buffer("atomic_numbers", torch.tensor(atoms.numbers))
        self.register_buffer("natoms", torch.tensor([len(atoms)]))
        self.register_buffer("charge", torch.tensor([atoms.info["charge"]]))
        self.register_buffer("spin", torch.tensor([atoms.info["spin"]]))

    def forward(
        self, positions: Tensor, neighbors: Neighbors, box: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        graph = pair_graph(positions, neighbors, box)
        # The makers call `get` with a keyword, which a dict refuses.
        data = collections.UserDict(
            self.named_buffers(recurse=False),
            dataset=["omol"],
            batch=graph.batch,
            pos=graph.positions,
            cell=graph.cell[None],
            edge_index=graph.edge_index.flip(0),
            cell_offsets=graph.shifts,
        )
        results = self.head(data, self.backbone(data))
        return results["energy"], results["forces"]


def uma(atoms: ase.Atoms, device: str) -> Glued:
    """UMA-S as it is once its experts are merged for one system."""
    from fairchem.core.datasets.atomic_data import AtomicData
    from fairchem.core.models.uma.escn_md import MLP_EFS_Head, eSCNMDBackbone

    backbone = eSCNMDBackbone(
        cutoff=6.0,
        num_layers=4,
        num_distance_basis=64,
        ff_type="spectral",
        chg_spin_emb_type="rand_emb",
        dataset_mapping={"omol": "omol"},
        direct_forces=False,
        otf_graph=True,
        always_use_pbc=False,
    )
    head = MLP_EFS_Head(backbone, wrap_property=False)
    parts = torch.nn.ModuleList([backbone, head]).eval().requires_grad_(False)
    glue = UMA(*copy.deepcopy(parts), atoms)
    parts.to(device)

    def forces(atoms: ase.Atoms) -> Tensor:
        data = AtomicData.from_ase(atoms, task_name="omol", r_data_keys=["charge", "spin"])
        data = data.to(device)
        return head(data, backbone(data))["forces"]

    return glue, {"cutoff": 6.0}, Call(forces)


MODELS = {make.__name__: make for make in (painn, schnet, deepmd, dpa3, uma)}
