"""Register a metatomic model, such as PET."""

from __future__ import annotations

import copy
import functools
import os
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from openmm.app import Topology
from torch import Tensor, nn

from openmmtorchop._model.potential import Switch
from openmmtorchop._neighbors import around_first, neighbor_list

from ._apart import Molecules
from ._charges import refuse_unused, whole_totals_of_each
from ._elements import atomic_numbers_of, check_count, check_elements
from ._makers import calling_makers, import_makers
from ._molecules import members_of, molecules_of, sum_by_molecule
from ._protocol import Adapted, register_adapter

# The inputs that are the same at every step, with their units.
_TOTALS = {"charge": "e", "spin_multiplicity": ""}
_PAIR_COLUMNS = ["first_atom", "second_atom", "cell_shift_a", "cell_shift_b", "cell_shift_c"]


def register_metatomic(
    name: str,
    model: Any,
    atomic_numbers: Topology | Iterable[Any],
    *,
    molecules: Iterable[int] | None = None,
    charge: float | Iterable[float] = 0,
    multiplicity: float | Iterable[float] = 1,
    variant: str | None = None,
    extensions_directory: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
    compile: Switch = "auto",
    cuda_graph: Switch = "auto",
    replace: bool = False,
) -> str:
    """Register a metatomic model, which runs eagerly, and return the operator's name.

    Args:
        name: The operator's name, as for `register`.
        model: An exported model's path, an `AtomisticModel`, or a `MetatomicCalculator`. The
            weights are copied.
        atomic_numbers: One per particle that the force acts on, or a Topology.
        molecules: One integer for each atom. Different molecules do not see each other, and the
            extra output `molecule_energies` has the energy of each, in kJ/mol. `charge` and
            `multiplicity` are then those of each molecule: one number, or one for each.
        charge, multiplicity: The total charge and 2S + 1, for a model that asks for them.
        variant: Which of its energies to use, such as "PBE". By default the calculator's.
        extensions_directory: Where the model's TorchScript extensions are, if not installed.
        device, compile, cuda_graph, replace: As for `register`. Neither speed-up can be True.
    """
    numbers = atomic_numbers_of(atomic_numbers)
    indices = molecules_of(molecules, len(numbers))
    given = whole_totals_of_each(charge, multiplicity, indices)
    totals = [dict(zip(_TOTALS, each, strict=True)) for each in given]
    makers = import_makers("metatomic.torch", "metatomic")
    if isinstance(model, import_makers("metatomic_ase", "metatomic").MetatomicCalculator):
        settings, model = model.parameters, model.model()
        if settings["non_conservative"] in (True, "forces"):
            raise ValueError("This calculator's forces are no gradient. Pass it to register_ase.")
        variant = variant or (settings["variants"] or {}).get("energy")
        extensions_directory = extensions_directory or settings["extensions_directory"]
    exported = Exported(_file_of(model), extensions_directory)
    loaded = exported.on(torch.device("cpu"))
    capabilities, wanted = loaded.capabilities(), loaded.requested_inputs(use_new_names=True)
    check_elements(numbers, capabilities.atomic_types, "metatomic")
    for key, request in wanted.items():
        if key not in _TOTALS or request.sample_kind != "system":
            raise ValueError(
                f"This model asks for the input {key!r}, which only its calculator provides. "
                "Pass that to register_ase."
            )
    for each in totals:
        if "charge" not in wanted:
            refuse_unused("metatomic", "charge", each.pop("charge"), 0)
        if "spin_multiplicity" not in wanted:
            refuse_unused("metatomic", "multiplicity", each.pop("spin_multiplicity"), 1)
    output = makers.pick_output("energy", capabilities.outputs, variant)

    def eager(_: str) -> Adapted:
        if indices is None:
            return Adapted(Metatomic(exported, numbers, totals[0], output), dtype=torch.float64)
        parts = [
            Metatomic(exported, [numbers[atom] for atom in atoms], own, output)
            for atoms, own in zip(members_of(indices), totals, strict=True)
        ]
        module = MetatomicMolecules(parts, Molecules(indices, "eV"))
        return Adapted(module, dtype=torch.float64, keeps_apart=True)

    return register_adapter(
        name,
        None,
        eager,
        atomic_numbers=numbers,
        molecules=indices,
        length_unit="angstrom",
        energy_unit="eV",
        device=device or (None if "cuda" in capabilities.supported_devices else "cpu"),
        compile=compile,
        cuda_graph=cuda_graph,
        replace=replace,
    )


@calling_makers()
def _file_of(model: Any) -> bytes:
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if path.suffix == ".ckpt":
            raise ValueError(
                f"{path} is a checkpoint. Pass the file that `mtt export` makes of it."
            )
        file = path.read_bytes()
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is not a file that a metatomic model was exported to.")
        return file
    if not isinstance(model, import_makers("metatomic.torch", "metatomic").AtomisticModel):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass an exported model's path, an AtomisticModel "
            "such as a metatrain model's export(), or a MetatomicCalculator."
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        # Saving moves a model to the CPU.
        copy.deepcopy(model).save(path)
        return path.read_bytes()


class Exported:
    """A model's file, loaded once for each device. Saved Systems hold this class by name."""

    def __init__(self, file: bytes, extensions: str | os.PathLike[str] | None) -> None:
        self.file = file
        self.extensions = extensions and os.path.abspath(extensions)
        # Moving a model must not find what this holds: only the makers' loader moves their labels.
        self.on = functools.cache(functools.partial(_load, file, self.extensions))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file, self.extensions)


def _load(file: bytes, extensions: str | os.PathLike[str] | None, device: torch.device) -> Any:
    load = import_makers("metatomic.torch", "metatomic").load_atomistic_model
    with calling_makers(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        path.write_bytes(file)
        return load(path, extensions).to(device)


class Metatomic:
    """Hand a model its atoms and our neighbor lists. Saved Systems hold this class by name.

    Its inputs are TorchScript objects whose labels are checked on the host, so it cannot be traced.
    """

    def __init__(
        self, exported: Exported, numbers: Sequence[int], totals: Mapping[str, int], output: str
    ) -> None:
        self.exported = exported
        self.numbers = tuple(numbers)
        self.totals = dict(totals)
        self.output = output

    def __call__(self, positions: Tensor, box: Tensor | None = None) -> Tensor:
        check_count(len(positions), len(self.numbers))
        block = self.energies([self.system(positions, box)], positions.device)
        energy: Tensor = block.values.sum(dtype=torch.float64)
        return energy

    def energies(self, systems: list[Any], device: torch.device) -> Any:
        """Give the block of the energies of any systems."""
        makers = import_makers("metatomic.torch", "metatomic")
        model = self.exported.on(device)
        # The sum over atoms is then ours, in float64.
        kind = model.capabilities().outputs[self.output].sample_kind
        request = {self.output: makers.ModelOutput(unit="eV", sample_kind=kind)}
        options = makers.ModelEvaluationOptions(length_unit="angstrom", outputs=request)
        return model(systems, options, check_consistency=False)[self.output].block()

    def system(self, positions: Tensor, box: Tensor | None) -> Any:
        model = self.exported.on(positions.device)
        makers = import_makers("metatomic.torch", "metatomic")
        tensors = import_makers("metatensor.torch", "metatomic")
        device, dtype = positions.device, getattr(torch, model.capabilities().dtype)

        def axis(name: str, size: int = 1) -> Any:
            return tensors.Labels.range(name, size).to(device)

        # A model may work out its own pair vectors, from positions in its own precision.
        at = positions - positions[:1].detach() if box is None else around_first(positions, box)[0]
        system = makers.System(
            torch.tensor(self.numbers, dtype=torch.int32, device=device),
            at.to(dtype),
            (at.new_zeros(3, 3) if box is None else box).to(dtype),
            torch.full((3,), box is not None, device=device),
        )
        for wanted in model.requested_neighbor_lists():
            found = neighbor_list(
                at, wanted.engine_cutoff("angstrom"), box, half=not wanted.full_list
            )
            rows = torch.cat([found.edge_index.T.int(), found.shifts.int()], 1)
            pairs = tensors.Labels(_PAIR_COLUMNS, rows, assume_unique=True)
            vectors = found.vectors.to(dtype)[..., None]
            block = tensors.TensorBlock(vectors, pairs, [axis("xyz", 3)], axis("distance"))
            system.add_neighbor_list(wanted, block)
        for key, value in self.totals.items():
            values = torch.full((1, 1), value, dtype=dtype, device=device)
            block = tensors.TensorBlock(values, axis("system"), [], axis(key))
            total = tensors.TensorMap(axis("_"), [block])
            total.set_info("unit", _TOTALS[key])
            system.add_data(key, total)
        return system


class MetatomicMolecules(nn.Module):
    """Hand a model one system for each molecule. Saved Systems hold this class by name."""

    def __init__(self, parts: list[Metatomic], molecules: Molecules) -> None:
        super().__init__()
        self.parts, self.molecules = parts, molecules

    def forward(self, positions: Tensor, box: Tensor | None = None) -> dict[str, Tensor]:
        check_count(len(positions), len(self.molecules.indices))
        grouped = positions[self.molecules.indices.argsort(stable=True)]
        groups = zip(self.parts, grouped.split([len(p.numbers) for p in self.parts]), strict=True)
        systems = [part.system(own, box) for part, own in groups]
        block = self.parts[0].energies(systems, positions.device)
        owners = block.samples.column("system").long()
        return self.molecules.results(sum_by_molecule(block.values[:, 0], owners, len(systems)))
