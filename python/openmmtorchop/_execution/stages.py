"""The stages that a model goes through in a Context. None changes; preparing returns another."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from openmmtorchop._errors import ModelError
from openmmtorchop._model.inputs import Inputs
from openmmtorchop._model.outputs import Outputs
from openmmtorchop._model.surroundings import Surroundings, checked
from openmmtorchop._neighbors import Neighbors, Pairs, check_count

from .capture import Graph
from .verification import Probes

# Each option of `register` that stands for a speed-up, and what the model then is.
SPEED_UPS = {"compile": "compiled", "cuda_graph": "captured in a CUDA graph"}


class Room(NamedTuple):
    """The length of the environment that a form is made for."""

    surroundings: Surroundings
    length: int

    def select(self, inputs: Inputs) -> tuple[Inputs, torch.Tensor, torch.Tensor]:
        return self.surroundings.select(inputs, self.length)


class Form(NamedTuple):
    """A way to evaluate a model, and the search for the list that it takes, if it takes one."""

    run: Callable[[Inputs, Any], Outputs]
    search: Callable[[Inputs, int | None], Pairs | Neighbors | None] | None
    # Why it cannot be captured, if tracing has shown that. Compiled code names no line of its own.
    wait: str | None = None
    room: Room | None = None
    # The trace of a step leaves out whatever only an extra output needs.
    has_extras: bool = True

    def find_pairs(self, inputs: Inputs, capacity: int | None) -> Pairs | Neighbors | None:
        return None if self.search is None else self.search(inputs, capacity)

    def evaluate(self, inputs: Inputs, capacity: int | None = None) -> Outputs:
        if self.room is not None:
            inputs = self.room.select(inputs)[0]
        return self.run(inputs, self.find_pairs(inputs, capacity))


@dataclass(frozen=True)
class Stage:
    """`reasons` says why each speed-up that is ruled out, or has failed, is off."""

    reasons: Mapping[str, str]

    @property
    def speed_ups(self) -> set[str]:
        """Those that are on."""
        return set()

    @property
    def pair_capacity(self) -> int | None:
        return None


class Waiting(Stage):
    """Compiling is wanted, but the job may yet be too short to repay it. The model runs eagerly."""


class Pending(Stage):
    """A speed-up is wanted. The next evaluation prepares it."""


class Outgrown(Pending):
    """The neighbor list or the environment has become too short."""


class Eager(Stage):
    """The model runs as it was given, on a list of the exact length."""


@dataclass(frozen=True)
class Refuted(Stage):
    """A required speed-up gave wrong results in a run. Checks at other inputs cannot clear it."""

    message: str


@dataclass(frozen=True)
class Static(Stage):
    """A checked form on a padded list, so that no shape changes. It can be captured."""

    form: Form
    capacity: int | None
    probes: Probes

    @property
    def pair_capacity(self) -> int | None:
        return self.capacity

    @property
    def may_outgrow(self) -> bool:
        return self.capacity is not None or self.form.room is not None

    def fits(self, count: int) -> bool:
        try:
            check_count(count)
        except ValueError as error:
            raise ModelError(str(error)) from None
        return count <= (self.capacity or 0)

    def evaluate(self, inputs: Inputs) -> Outputs | None:
        """None means that a list has to grow first."""
        if (room := self.form.room) is not None:
            inputs, count, _ = room.select(inputs)
            if checked(count) > room.length:
                return None
        pairs = self.form.find_pairs(inputs, self.capacity)
        if pairs is not None and not self.fits(int(pairs.num_pairs)):
            return None
        return self.form.run(inputs, pairs).checked()

    def without_graph(self, reason: str) -> Stage:
        reasons = {**self.reasons, "cuda_graph": reason}
        return dataclasses.replace(self, reasons=reasons) if self.speed_ups else Eager(reasons)


class Compiled(Static):
    """The form is code that the compiler wrote."""

    @property
    def speed_ups(self) -> set[str]:
        return {"compile"}


class Fused(Compiled):
    """The form is an evaluator's own kernels."""


@dataclass(frozen=True)
class Recording(Stage):
    """A capture is under way, so an evaluation must not wait for the GPU."""

    source: Static
    graph: Graph

    def evaluate(self, inputs: Inputs) -> Outputs:
        form, capacity = self.source.form, self.source.capacity or 0
        pairs = form.find_pairs(inputs, self.source.capacity)
        terms = [] if pairs is None else [pairs.num_pairs]
        if form.room is not None:
            # The host reads one number, so a fault of the environment counts as too many pairs.
            inputs, _, penalty = form.room.select(inputs)
            terms.append(penalty)
        if not terms:
            return form.run(inputs, pairs)
        first, second = terms[0], terms[1] if len(terms) == 2 else 0
        # One kernel both adds and writes to the host.
        torch.add(first.reshape(1), second, out=self.graph.mailbox)
        states = [tensor.owner.data for tensor in self.source.probes.carryover.tensors]
        before = [state.clone() for state in states]
        outputs = form.run(inputs, pairs)
        # A replay whose list overflows is done again, and so must not count.
        for state, old in zip(states, before, strict=True):
            state.copy_(torch.where(first + second <= capacity, state, old))
        return outputs


@dataclass(frozen=True)
class Captured(Stage):
    """A static stage, replayed as a CUDA graph that reads `inputs`."""

    source: Static
    graph: Graph
    inputs: Inputs

    @property
    def speed_ups(self) -> set[str]:
        return self.source.speed_ups | {"cuda_graph"}

    @property
    def pair_capacity(self) -> int | None:
        return self.source.capacity

    def load(self, values: Inputs) -> None:
        with torch.inference_mode(self.inputs.positions.is_inference()):
            self.inputs.copy_from(values)

    def evaluate(self, inputs: Inputs) -> Outputs | None:
        """Replay the graph from Python. None means that a list has to grow first."""
        return self.checked(self.replay(inputs))

    def replay(self, inputs: Inputs) -> Outputs:
        """Wait for nothing. The outputs count only once they are `checked`."""
        self.load(inputs)
        return self.graph.replay()

    def checked(self, outputs: Outputs) -> Outputs | None:
        if self.source.may_outgrow and not self.source.fits(self.graph.read_mailbox()):
            return None
        return outputs.checked()
