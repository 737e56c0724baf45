"""The inputs that a force gives its model. `Inputs` is the one list of them on the Python side.

The model's arguments and the probes of a check follow from that list. A new input is a subclass of
`Input` and a field of `Inputs`, and is empty where it is unused.
"""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from openmmtorchop._errors import ModelError

# The argument that gets the neighbor list, which is made from the inputs.
NEIGHBORS = "neighbors"
ENVIRONMENT = "environment"
# Where these are kept among a call's values. No argument can have such a name.
CHARGES, IMAGES = "the environment's charges", "the environment's images"
# The arguments of an operator of the canonical schema.
CANONICAL = ("positions", "box", "parameters")
# How to provide an argument that is missing. Only these inputs have names of their own.
ADVICE = {
    "positions": "",
    "box": " Call setUsesPeriodicBoundaryConditions(True) to provide 'box'.",
    NEIGHBORS: " Register the model with cutoff= to provide 'neighbors'.",
}


# The per-particle parameters in order, and then the charges of an environment.
Values = list[np.ndarray]


class Column(NamedTuple):
    """A per-particle parameter. Its `dtype` is int64, bool, or None for the model's own."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None

    @staticmethod
    def of(name: str, values: Tensor) -> "Column":
        whole = torch.bool if values.dtype == torch.bool else torch.int64
        return Column(name, tuple(values.shape), None if values.is_floating_point() else whole)


class EnvironmentLayout(NamedTuple):
    particles: Sequence[int]
    cutoff_nm: float


class Layout(NamedTuple):
    """What a force declares, which fixes what its inputs hold. No particles means all."""

    periodic: bool
    parameters: Sequence[str]
    derivatives: Sequence[str] = ()
    particles: Sequence[int] = ()
    per_particle: Sequence[Column] = ()
    environment: EnvironmentLayout | None = None

    @property
    def passed(self) -> tuple[str, ...]:
        """Name the inputs that C++ passes. The binding holds the others."""
        return CANONICAL + (ENVIRONMENT,) * (self.environment is not None)

    def arguments(self, with_neighbors: bool) -> list[str]:
        """Name the arguments on offer after the positions, in the order of a positional call."""
        own = [column.name for column in self.per_particle]
        surroundings = [ENVIRONMENT] * (self.environment is not None)
        for kind, names in (("global", self.parameters), ("per-particle", own)):
            if reserved := {*ADVICE, *surroundings}.intersection(names):
                message = f"'{reserved.pop()}' is an input, and cannot name a {kind} parameter"
                raise ModelError(message)
        first = ["box"] * self.periodic + list(self.parameters)
        return first + own + surroundings + [NEIGHBORS] * with_neighbors


class Input(abc.ABC):
    """One tensor of an evaluation, and the arguments of the model that it holds."""

    is_length = False
    # What messages call it.
    label: str

    @abc.abstractmethod
    def split(self, tensor: Tensor, layout: Layout) -> dict[str, Tensor]:
        """Give the arguments by name."""

    @abc.abstractmethod
    def join(self, arguments: Mapping[str, Tensor], layout: Layout) -> Tensor:
        """Undo `split`, given all of a model's arguments."""

    @abc.abstractmethod
    def nudge(self, tensor: Tensor, length: float) -> Tensor:
        """Give valid values that all differ a little. Atoms move by up to `length`."""


class _Positions(Input):
    is_length = True
    label = "the positions"

    def split(self, tensor: Tensor, layout: Layout) -> dict[str, Tensor]:
        return {"positions": tensor}

    def join(self, arguments: Mapping[str, Tensor], layout: Layout) -> Tensor:
        return arguments["positions"]

    def nudge(self, tensor: Tensor, length: float) -> Tensor:
        noise = np.random.default_rng(0).uniform(-1, 1, tensor.shape)
        return tensor + length * torch.from_numpy(noise).to(tensor)


class _Box(Input):
    is_length = True
    label = "the box"

    def split(self, tensor: Tensor, layout: Layout) -> dict[str, Tensor]:
        return {"box": tensor} if layout.periodic else {}

    def join(self, arguments: Mapping[str, Tensor], layout: Layout) -> Tensor:
        return arguments["box"] if layout.periodic else arguments["positions"].new_zeros(3, 3)

    def nudge(self, tensor: Tensor, length: float) -> Tensor:
        return tensor * 1.002


class _Parameters(Input):
    label = "the parameters"

    def split(self, tensor: Tensor, layout: Layout) -> dict[str, Tensor]:
        return {name: tensor[index] for index, name in enumerate(layout.parameters)}

    def join(self, arguments: Mapping[str, Tensor], layout: Layout) -> Tensor:
        like = arguments["positions"]
        values = [arguments[name].to(like).reshape(1) for name in layout.parameters]
        return torch.cat([like.new_empty(0), *values])

    def nudge(self, tensor: Tensor, length: float) -> Tensor:
        # Toward one half, so that a coupling parameter stays between 0 and 1.
        return tensor + (0.47 - tensor) * 0.03


class _Environment(_Positions):
    label = "the environment"

    def split(self, tensor: Tensor, layout: Layout) -> dict[str, Tensor]:
        return {} if layout.environment is None else {ENVIRONMENT: tensor}

    def join(self, arguments: Mapping[str, Tensor], layout: Layout) -> Tensor:
        if layout.environment is None:
            return arguments["positions"].new_empty(0, 3)
        return arguments[ENVIRONMENT]


class _Packed(Input):
    """The per-particle values of one type, end to end. They are read from the binding."""

    label = "the per-particle values"

    def __init__(self, is_real: bool) -> None:
        self._is_real = is_real

    def _columns(self, layout: Layout) -> list[Column]:
        columns = list(layout.per_particle)
        if layout.environment is not None:
            columns.append(Column(CHARGES, (len(layout.environment.particles),), None))
        return [column for column in columns if (column.dtype is None) == self._is_real]

    def split(self, tensor: Tensor, layout: Layout) -> dict[str, Tensor]:
        arguments, first = {}, 0
        for name, shape, dtype in self._columns(layout):
            part = tensor[first : (first := first + math.prod(shape))].reshape(shape)
            # A model may write to its arguments, and these must last.
            arguments[name] = part.to(dtype or part.dtype, copy=name != CHARGES)
        return arguments

    def join(self, arguments: Mapping[str, Tensor], layout: Layout) -> Tensor:
        like = arguments["positions"].new_empty(0, dtype=None if self._is_real else torch.int64)
        return torch.cat(
            [like, *(arguments[c.name].to(like).flatten() for c in self._columns(layout))]
        )

    def nudge(self, tensor: Tensor, length: float) -> Tensor:
        # Signs and zeros may have a meaning, and integers may be indices.
        return tensor * 0.998 if self._is_real else tensor.clone()


class _Images(Input):
    """Empty until `Surroundings` has selected them."""

    label = "the environment"

    def split(self, tensor: Tensor, layout: Layout) -> dict[str, Tensor]:
        return {} if layout.environment is None else {IMAGES: tensor}

    def join(self, arguments: Mapping[str, Tensor], layout: Layout) -> Tensor:
        return arguments["positions"].new_empty(0, 4, dtype=torch.int64)

    def nudge(self, tensor: Tensor, length: float) -> Tensor:
        return tensor.clone()


def pack(values: Values) -> tuple[Tensor, Tensor]:
    """Give the `reals` and the `integers` of `Inputs`, on the CPU."""
    reals = [np.empty(0), *(a.ravel() for a in values if a.dtype.kind == "f")]
    integers = [np.empty(0, np.int64), *(a.ravel() for a in values if a.dtype.kind != "f")]
    return torch.from_numpy(np.concatenate(reals)), torch.from_numpy(np.concatenate(integers))


class Inputs(NamedTuple):
    """Lengths are in the model's unit. `environment` is all of its particles, near or far."""

    positions: Annotated[Tensor, _Positions()]
    box: Annotated[Tensor, _Box()]
    parameters: Annotated[Tensor, _Parameters()]
    environment: Annotated[Tensor, _Environment()]
    reals: Annotated[Tensor, _Packed(is_real=True)]
    integers: Annotated[Tensor, _Packed(is_real=False)]
    images: Annotated[Tensor, _Images()]

    @staticmethod
    def labels() -> list[str]:
        return [kind.label for kind in _KINDS]

    @staticmethod
    def join(arguments: Mapping[str, Tensor], layout: Layout) -> "Inputs":
        return Inputs(*(kind.join(arguments, layout) for kind in _KINDS))

    def split(self, layout: Layout) -> dict[str, Tensor]:
        arguments: dict[str, Tensor] = {}
        for kind, tensor in zip(_KINDS, self, strict=True):
            arguments |= kind.split(tensor, layout)
        return arguments

    def in_unit(self, length_unit: float) -> "Inputs":
        """Convert from nm."""
        pairs = zip(_KINDS, self, strict=True)
        return Inputs(*(t / length_unit if kind.is_length else t for kind, t in pairs))

    def nudged(self, length: float) -> "Inputs":
        pairs = zip(_KINDS, self, strict=True)
        return Inputs(*(kind.nudge(t.cpu(), length).to(t.device) for kind, t in pairs))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(*(function(tensor) for tensor in self))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Inputs":
        return self.map(lambda t: t.to(device, dtype if t.is_floating_point() else t.dtype))

    def copy_from(self, sources: "Inputs") -> None:
        """Fill a graph's inputs. CUDA has read a source in pageable memory when this returns."""
        for target, source in zip(self, sources, strict=True):
            if target is not source and target.numel():
                target.copy_(source, non_blocking=True)


_KINDS: list[Input] = [hint.__metadata__[0] for hint in Inputs.__annotations__.values()]
