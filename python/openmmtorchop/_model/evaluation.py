"""One evaluation of a model: arguments in, then energy, forces and derivatives out."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from openmmtorchop._errors import ModelError, tolerating_errors
from openmmtorchop._neighbors import Pairs, precise_pairs, why_no_kernels

from .inputs import ENVIRONMENT, NEIGHBORS, Inputs, Layout
from .outputs import Outputs, extra_outputs, read_results
from .potential import Potential
from .precision import Precision, takes_unrounded
from .reach import Reach
from .scenes import scenes
from .signature import Call, Signature, bind_by_name, bind_by_position
from .state import Snapshot, kept
from .surroundings import Surroundings, beside, directions


class Evaluation:
    """How one force calls its model. It holds no model, so that any copy can be passed in."""

    def __init__(
        self, potential: Potential, signature: Signature, dtype: torch.dtype, layout: Layout
    ) -> None:
        self.cutoff = potential.cutoff
        self._molecules = potential.molecules
        self._placed_molecules: dict[torch.device, Tensor] = {}
        self.dtype = dtype
        listed = None if signature.is_canonical else self.cutoff
        has_environment = layout.environment is not None
        self.precision = Precision(dtype, listed, takes_unrounded(potential.model), has_environment)
        self.surroundings: Surroundings | None = None
        if layout.environment is not None:
            reach = layout.environment.cutoff_nm / potential.length_unit
            self.surroundings = Surroundings(reach, layout.periodic, self.precision.list_dtype)
        self.layout = layout
        self._is_canonical = signature.is_canonical
        # Inputs that autograd cannot reach, and that the energy has been seen not to depend on.
        self._irrelevant: set[str] = set()
        available = layout.arguments(with_neighbors=self.cutoff is not None)
        if signature.is_canonical:
            self._call = Call(signature.arguments[0], signature.arguments[1:])
        else:
            bind = bind_by_position if potential.positional else bind_by_name
            self._call = bind(signature, available)
        if has_environment and not self._call.takes(ENVIRONMENT):
            raise ModelError(
                "the force has an environment, but the model has no argument 'environment'"
            )
        # A wrapper of ours takes any keyword, and knows which of them its model takes.
        takes = getattr(type(potential.model), "_torchop_takes", lambda model, name: True)
        names = [column.name for column in layout.per_particle]
        if unused := [n for n in names if not (self._call.takes(n) and takes(potential.model, n))]:
            message = f"The model has no argument for the per-particle parameters {unused}."
            warnings.warn(message, stacklevel=1)

    @property
    def arguments(self) -> set[str]:
        """Name what the model is given after the positions."""
        return {argument.name for argument in self._call.positional + self._call.keywords}

    def molecules_at(self, positions: Tensor) -> Tensor | None:
        """Give each particle's molecule, if there are any. Only a device's first call uploads."""
        if (labels := self._molecules) is None:
            return None
        if len(labels) != len(positions):
            raise ModelError(
                f"molecules has {len(labels)} labels, but the force acts on {len(positions)} "
                "particles. Give one for each, or select the particles with setParticles()"
            )
        if (device := positions.device) not in self._placed_molecules:
            self._placed_molecules[device] = torch.tensor(labels, device=device)
        return self._placed_molecules[device]

    def restricted(self, atoms: Tensor) -> "Evaluation":
        """Give the same evaluation for some of the particles."""
        part = copy.copy(self)
        if self._molecules is not None:
            part._molecules = tuple(self._molecules[atom] for atom in atoms.tolist())
            part._placed_molecules = {}
        return part

    def find_pairs(self, inputs: Inputs, capacity: int | None = None) -> Pairs | None:
        if self.cutoff is None:
            return None
        if inputs.positions.is_cuda and why_no_kernels():
            pairs = self.find_pairs(inputs.map(Tensor.cpu), capacity)
            return pairs and Pairs(*(field.to(inputs.positions.device) for field in pairs))
        box = inputs.box if self.layout.periodic else None
        dtype, molecules = self.precision.list_dtype, self.molecules_at(inputs.positions)
        return precise_pairs(inputs.positions, self.cutoff, box, capacity, dtype, molecules)

    def with_images(self, inputs: Inputs) -> Inputs:
        """Select the environment, unless a fast form has, with the length that it is made for."""
        if self.surroundings is None or len(inputs.images):
            return inputs
        return self.surroundings.select_all(inputs)

    def __call__(
        self,
        model: Any,
        inputs: Inputs,
        pairs: Pairs | None,
        forward: Callable[..., dict[str, Any]] | None = None,
    ) -> Outputs:
        """Evaluate, with grad mode on. `forward` may be a compiled form of the method."""
        device = inputs.positions.device
        if self._is_canonical:
            return Outputs.on(device, *model(inputs.positions, inputs.box, inputs.parameters))
        inputs = self.with_images(inputs)
        values = self.precision.arguments(inputs, self.layout)
        results = (forward or self.forward)(model, values, pairs)
        energy, forces = results["energy"], results.get("forces")

        wanted = ["positions"] * (forces is None) + [ENVIRONMENT] * (self.surroundings is not None)
        wanted += self.layout.derivatives
        slopes = _descend(energy, [values[name] for name in wanted])
        for index, name in enumerate(wanted):
            if slopes[index] is None:
                self._check_irrelevant(name, model, inputs, pairs)
                slopes[index] = torch.zeros_like(values[name])
        if forces is None:
            forces = slopes.pop(0)
        if self.surroundings is not None:
            forces = torch.cat([forces.to(slopes[0]), slopes.pop(0)])
        if slopes:
            derivatives = -torch.cat([slope.reshape(-1) for slope in slopes])
        else:
            derivatives = inputs.parameters.new_empty(0)
        extras = partial(extra_outputs, results)
        return Outputs.on(device, energy, forces, derivatives, results.get("overflow"), extras)

    def results(self, model: Any, inputs: Inputs, pairs: Pairs | None) -> dict[str, Any]:
        """Give what the model returns by name, and take no gradient. An operator names nothing."""
        if self._is_canonical:
            return {}
        values = self.precision.arguments(self.with_images(inputs), self.layout)
        return self.forward(model, values, pairs)

    def forward(self, model: Any, values: dict[str, Any], pairs: Pairs | None) -> dict[str, Any]:
        """Call the model, and return its results by name with their shapes checked."""
        positions = values["positions"]
        if pairs is not None and self.cutoff is not None:
            values = {**values, NEIGHBORS: self.precision.neighbors(pairs, values)}
        if self.surroundings is not None:
            environment = self.precision.environment(values, self.surroundings.cutoff)
            values = {**values, ENVIRONMENT: environment}
        return read_results(self._call(model, positions, values), positions)

    def scenes(
        self, inputs: Inputs, *, within_cutoff: bool = False
    ) -> Iterator[tuple[Inputs, Pairs | None]]:
        return scenes(inputs, self.cutoff, self.precision.list_dtype, within_cutoff=within_cutoff)

    def doubt_zero_gradients(self) -> None:
        """Have the next call look again at any input that autograd cannot reach."""
        self._irrelevant.clear()

    def _check_irrelevant(self, name: str, model: Any, inputs: Inputs, pairs: Pairs | None) -> None:
        """Tell a true zero derivative from one that the model has cut off from autograd."""
        if name == ENVIRONMENT and self.surroundings and not len(inputs.environment):
            return
        if name in self._irrelevant or not (name == "positions" or self._call.takes(name)):
            return
        with kept(Reach(model).stores) as state:
            # The far probes find a model that is flat only here.
            cases: list[Any] = [(inputs, pairs, (0.01, 100.0, -100.0, math.nan))]
            cases += [(*scene, (0.01, math.nan)) for scene in self.scenes(inputs)]
            if name == ENVIRONMENT and self.surroundings is not None:
                # None of it may be near at first.
                near = (beside(inputs, way, self.surroundings.cutoff / 3) for way in directions())
                cases += [(each, pairs, (0.01,)) for each in near]
            if any(self._is_cut_off(name, model, state, *case) for case in cases):
                advice = "Return the forces too, or keep" if name == "positions" else "Keep"
                raise ModelError(
                    f"the energy depends on '{name}', but autograd finds no gradient. {advice} "
                    "the energy differentiable: no detach(), no_grad() or NumPy on the way, and "
                    "an autograd formula for each custom operator"
                )
        self._irrelevant.add(name)

    def _is_cut_off(
        self,
        name: str,
        model: Any,
        state: Snapshot,
        inputs: Inputs,
        pairs: Pairs | None,
        steps: tuple[float, ...],
    ) -> bool:
        """Tell whether a step in one input changes the energy, with no gradient to show for it."""
        values = self.precision.arguments(inputs, self.layout)
        value = values[name].detach()
        noise = torch.arange(1, value.numel() + 1).sin().to(value).reshape(value.shape)
        energies = []
        for step in (0.0, *steps):
            state.restore()
            leaf = (value + step * noise).requires_grad_()
            with tolerating_errors():
                energy = self.forward(model, {**values, name: leaf}, pairs)["energy"]
                if _descend(energy, [leaf])[0] is None:
                    energies.append(energy.detach().double())
        return not all(e.allclose(energies[0], rtol=0, atol=0, equal_nan=True) for e in energies)


def _descend(energy: Tensor, leaves: list[Tensor]) -> list[Any]:
    """Give minus the gradient for each leaf, or None."""
    if not leaves or not energy.requires_grad:
        return [None] * len(leaves)
    # The model may have left grad mode off.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        # A seed of -1 saves a kernel, but has torch import SymPy, which a short job would notice.
        if not torch.compiler.is_compiling():
            return list(torch.autograd.grad(-energy, leaves, allow_unused=True))
        seed = torch.full_like(energy, -1)
        return list(torch.autograd.grad(energy, leaves, seed, allow_unused=True))
