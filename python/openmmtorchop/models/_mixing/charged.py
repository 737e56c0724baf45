"""Models whose own charges meet the environment, in one force so that gradients reach them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from openmmtorchop._model.evaluator import Evaluator, code_of
from openmmtorchop._model.outputs import read_results
from openmmtorchop._model.precision import takes_unrounded, unrounded
from openmmtorchop._model.signature import bind_by_name, bind_by_position, read_signature
from openmmtorchop._neighbors import Environment, Neighbors

from .._aimnet2.eager import MakersCalculator
from .._aimnet2.evaluator import AimNet2, AimNet2WithModules
from .._aimnet2.polarization import energy_and_charges
from .._molecules import ENERGIES
from .aimnet2_operator import in_potential
from .coupling import Coupling

_PART = "model."


def is_aimnet2(model: Any) -> bool:
    """Tell whether `_in_potential` stands for the model. It runs no hook and no other `forward`."""
    return type(model) in (AimNet2, AimNet2WithModules, MakersCalculator) and not code_of(model)


def embedded(model: Any, coupling: Coupling, *, positional: bool, is_fixed: bool) -> nn.Module:
    """Give a model with the coupling added, which is data if it can be."""
    settings = dataclasses.asdict(coupling)
    if type(model) is not AimNet2 or any(map(code_of, model.modules())):
        return Embedded(model, settings, positional, is_fixed)
    return EmbeddedAimNet2(
        {"coupling": settings, "model": model.settings, "model_version": model.version},
        {_PART + name: tensor for name, tensor in model.tensors().items()},
    )


class EmbeddedAimNet2(Evaluator):
    """The settings are a `Coupling`'s and the model's. The tensors are the model's."""

    family = "embedded-aimnet2"
    version = 1

    def __init__(self, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        Coupling(**settings["coupling"])
        own = {name.removeprefix(_PART): tensor for name, tensor in tensors.items()}
        model = AimNet2._from_data(settings["model_version"], settings["model"], own)
        super().__init__({**settings, "model": model.settings, "model_version": model.version}, {})
        self.model = model
        self._tensor_names = tuple(_PART + name for name in model.tensors())

    @unrounded
    def forward(
        self,
        positions: Tensor,
        neighbors: Neighbors,
        environment: Environment,
        polarizabilities: Tensor,
        reference_charges: Tensor,
        box: Tensor | None = None,
    ) -> dict[str, Tensor]:
        if not is_aimnet2(self.model):
            raise ValueError(
                "the AIMNet2 within an embedding has been hooked or replaced, which the embedding "
                "would pass over. Put a hook on the force's getModel() itself"
            )
        coupling = Coupling(**self.settings["coupling"])
        potential, induction = coupling(positions, environment, polarizabilities)
        outputs = in_potential(self.model, positions, neighbors, box, potential)
        return _from_aimnet2(outputs, positions, potential, induction, reference_charges)


class Embedded(nn.Module):
    """Any other model that returns `charges`. Saved Systems hold this class by name.

    Attributes:
        positional: The model takes its arguments in order, as for `register`.
        is_fixed: Its charges have been seen not to follow the positions.
    """

    def __init__(
        self, model: Any, coupling: dict[str, Any], positional: bool, is_fixed: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.coupling = coupling
        self.positional = positional
        self.is_fixed = is_fixed

    @unrounded
    def forward(
        self,
        positions: Tensor,
        environment: Environment,
        polarizabilities: Tensor,
        reference_charges: Tensor,
        **values: Any,
    ) -> dict[str, Any]:
        potential, induction = Coupling(**self.coupling)(positions, environment, polarizabilities)
        if is_aimnet2(self.model):
            arguments = positions, values.get("neighbors"), values.get("box"), potential
            outputs = self.model._in_potential(*arguments)
            return _from_aimnet2(outputs, positions, potential, induction, reference_charges)

        outputs = self._call(positions, values, polarizabilities.dtype)
        charges = self._charges_in(outputs, positions)
        static = ((charges - reference_charges) * potential).sum()
        outputs["energy"] = outputs["energy"].double() + static + induction
        if outputs.get("forces") is not None and positions.requires_grad:
            (slope,) = torch.autograd.grad(static + induction, positions, retain_graph=True)
            outputs["forces"] = outputs["forces"] - slope
        return outputs | {"static_energy": static, "induction_energy": induction}

    def _torchop_takes(self, name: str) -> bool:
        """Tell whether a value of this name reaches the coupling or the model."""
        signature = read_signature(self.model)
        arguments = (*read_signature(self).arguments[1:], *signature.arguments[1:])
        is_named = any(argument.name == name for argument in arguments)
        return is_named or self.positional or signature.takes_any_keyword

    def _call(
        self, positions: Tensor, values: dict[str, Any], dtype: torch.dtype
    ) -> dict[str, Any]:
        if not takes_unrounded(self.model):
            positions = positions.to(dtype)
            if "box" in values:
                values["box"] = values["box"].to(dtype)
            if "neighbors" in values:
                values["neighbors"] = _following(values["neighbors"], positions)
        bind = bind_by_position if self.positional else bind_by_name
        call = bind(read_signature(self.model), list(values))
        return read_results(call(self.model, positions, values), positions)

    def _charges_in(self, outputs: Mapping[str, Any], positions: Tensor) -> Tensor:
        charges = torch.as_tensor(check_charges(outputs.get("charges"), len(positions)))
        if positions.requires_grad and not (self.is_fixed or _reaches(charges, positions)):
            raise ValueError(
                "autograd finds no gradient of the model's charges, so the forces would be wrong. "
                "Work them out from the positions as they are given, with no detach(), no_grad() "
                "or NumPy on the way, or pass modelCharges=False to keep the force field's. If "
                "they are constant, add 0 * positions.sum() to them"
            )
        return charges.to(positions.device).reshape(-1)


def _following(neighbors: Neighbors, positions: Tensor) -> Neighbors:
    """Send the vectors' gradient through the rounded positions, by which a model may derive."""
    first, second = neighbors.edge_index
    zeros = (positions - positions.detach()).to(neighbors.vectors.dtype)
    moves = (zeros.index_select(0, second) - zeros.index_select(0, first)) * neighbors.mask[:, None]
    return neighbors._replace(vectors=neighbors.vectors.detach() + moves)


def _reaches(result: Tensor, leaf: Tensor) -> bool:
    """A result may want a gradient for weights alone, or for a detached copy of the leaf."""
    # Dynamo has no autograd graph to look into, and comes after an eager call that had.
    if torch.compiler.is_dynamo_compiling() or not result.requires_grad:
        return result.requires_grad
    goal, start = (torch.autograd.graph.get_gradient_edge(each).node for each in (leaf, result))
    seen, pending = {start}, [start]
    while pending and goal not in seen:
        sources = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= sources
        pending += sources
    return goal in seen


def check_charges(charges: Any, count: int) -> Any:
    shape = getattr(charges, "shape", None)
    if shape is None or tuple(shape) not in ((count,), (count, 1), (1, count)):
        found = type(charges).__name__ if shape is None else f"the shape {tuple(shape)}"
        raise ValueError(
            f"The embedding needs the model to return 'charges' of the shape ({count},), and got "
            f"{found}. To keep the force field's charges, pass modelCharges=False."
        )
    return charges


def _from_aimnet2(
    outputs: Mapping[str, Any],
    positions: Tensor,
    potential: Tensor,
    induction: Tensor,
    reference_charges: Tensor,
) -> dict[str, Tensor]:
    energy, charges = energy_and_charges(outputs, positions, potential)
    reference = (reference_charges * potential).sum(dtype=torch.float64)
    results = {
        "energy": energy - reference + induction,
        "charges": charges,
        "static_energy": ((charges - reference_charges) * potential.detach()).sum(),
        "induction_energy": induction,
    }
    return results | {key: outputs[key] for key in ("spin_charges", ENERGIES) if key in outputs}
