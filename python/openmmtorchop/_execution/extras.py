"""Read a model's extra outputs as fast as its steps run, and leave the model as it was.

| The stage                                    | A read                                       |
|----------------------------------------------|----------------------------------------------|
| Is fused, not compiled, or by torch.compile  | runs its form, or replays its graph          |
| Is a trace, which holds no extra output      | runs a second trace, or replays that one's   |
| Is eager                                     | calls the model                              |
"""

import copy
import dataclasses
import logging
from collections.abc import Callable
from functools import partial

import torch

from openmmtorchop._errors import ModelError, is_interrupt, summarize
from openmmtorchop._host_memory import no_full_collections
from openmmtorchop._model.inputs import NEIGHBORS, Inputs
from openmmtorchop._model.outputs import Extras, extra_outputs
from openmmtorchop._model.reach import Reach
from openmmtorchop._model.scenes import padded
from openmmtorchop._model.state import kept
from openmmtorchop._model.surroundings import checked
from openmmtorchop._neighbors import Pairs

from .capture import Graph, preparation_lock
from .comparison import NUDGE_NM
from .compilation import CompileError
from .extras_comparison import difference, why_not_plain
from .extras_tracing import compile_extras
from .placed_model import PlacedModel
from .stages import Captured, Fused, Recording, Stage, Static

# Its inputs may be on the host, from where they go straight into a graph's.
# None means that only an exact list, or the model itself, can answer at these inputs.
_Read = Callable[[Inputs], Extras | None]
_LOG = logging.getLogger("openmmtorchop")


class _Slow(Exception):
    """No fast form can give these outputs. The message says why."""


class Reader:
    """Follows one runner's stages. Its methods need grad mode and torch's context."""

    def __init__(self, warned: set[str]) -> None:
        self._warned = warned
        self._count = self.preparations = 0
        # A single look is not worth a compile.
        self._next_check = 2
        self._has_prepared = self._is_slow = False
        # The stage that `_fast` has been checked for, and the graph of a second trace.
        self._stage: Stage | None = None
        self._fast: _Read | None = None
        self._graph: Graph | None = None

    def read(self, placed: PlacedModel, stage: Stage, inputs: Inputs) -> Extras:
        try:
            if isinstance(stage, Static | Captured):
                return self._read_prepared(placed, stage, inputs)
            inputs = _on_device(placed, inputs)
            is_opaque = hasattr(type(placed.model), "_keeps_own_state")
            with kept(() if is_opaque else Reach(placed.model).stores):
                return _call_model(placed, inputs, placed.evaluation.find_pairs(inputs))
        finally:
            # The next step may run on another stream, and must find the state put back.
            if placed.device.type == "cuda":
                torch.cuda.current_stream(placed.device).synchronize()

    def forget(self) -> None:
        """Let go of all that was made for a stage."""
        graph, self._stage, self._fast, self._graph = self._graph, None, None, None
        if graph is not None:
            graph.close()

    def _read_prepared(
        self, placed: PlacedModel, stage: Static | Captured, inputs: Inputs
    ) -> Extras:
        source = _source_of(stage)
        self._count += 1
        if stage is not self._stage:
            self.forget()
        if self._fast is not None and self._count < self._next_check:
            if (extras := self._fast(inputs)) is not None:
                return extras
            # A second trace has a list of its own, which no step makes longer.
            if not source.form.has_extras:
                self.forget()
        inputs = _on_device(placed, inputs)
        extras = _read_exactly(placed, source, inputs)
        is_due = self._count >= self._next_check or (self._has_prepared and self._fast is None)
        if is_due and not self._is_slow and _has_room(source, inputs):
            with preparation_lock:
                self._renew(placed, stage, inputs, extras)
        return extras

    def _renew(
        self, placed: PlacedModel, stage: Static | Captured, inputs: Inputs, expected: Extras
    ) -> None:
        """Prepare a fast read if there is none, and compare it with the model."""
        source = _source_of(stage)
        try:
            if problem := why_not_plain(expected):
                raise _Slow(problem)
            if (fast := self._fast) is None:
                self.preparations += 1
                with no_full_collections():
                    fast = self._prepare(placed, stage, inputs, expected)
            if fast(inputs) is None:
                self.forget()
                return
            cases = [inputs]
            if fast is not self._fast:
                cases.append(inputs.nudged(NUDGE_NM / placed.potential.length_unit))
            exact = partial(_read_exactly, placed, source)
            for case in cases:
                if problem := difference(exact, fast, case, source.probes.comparison):
                    raise _Slow(f"{problem}. {self._advice(placed)}")
            if expected and not self._has_prepared:
                _check_padding(placed, source, inputs)
        except BaseException as error:
            self.forget()
            if is_interrupt(error):
                raise
            self._is_slow = True
            _explain(placed, self._warned, "read eagerly", error)
        else:
            self._stage, self._fast, self._has_prepared = stage, fast, True
            if self._count >= self._next_check:
                self._next_check = 4 * self._count

    def _advice(self, placed: PlacedModel) -> str:
        if self._fast is not None:
            return (
                "Earlier outputs may be wrong too. If the model was changed, call "
                "updateParametersInContext"
            )
        if NEIGHBORS in placed.evaluation.arguments:
            return "An output has to ignore padding in the neighbor list, as the energy does"
        return "An output has to be repeatable, as the energy is"

    def _prepare(
        self, placed: PlacedModel, stage: Static | Captured, inputs: Inputs, expected: Extras
    ) -> _Read:
        source = _source_of(stage)
        if not expected:
            return lambda _: {}
        if source.form.has_extras:
            return partial(_read_fast, placed.device, stage)
        form, capacity = compile_extras(placed, source, inputs, has_grown=self._has_prepared)
        second: Static | Captured = dataclasses.replace(source, form=form, capacity=capacity)
        if isinstance(stage, Captured):
            try:
                second = self._capture(_source_of(second), inputs)
            except Exception as error:
                if is_interrupt(error):
                    raise
                self.forget()
                _explain(placed, self._warned, "read without a CUDA graph", error)
        return partial(_read_fast, placed.device, second)

    def _capture(self, source: Static, inputs: Inputs) -> Captured:
        self._graph = graph = Graph(inputs.positions.device)
        # It shares the held values, as the steps' graph does, so that no read has to copy them.
        held = inputs.map(torch.clone)._replace(reals=inputs.reals, integers=inputs.integers)
        recording = Recording(source.reasons, source, graph)
        with kept(source.probes.carryover.stores):
            graph.capture(partial(recording.evaluate, held))
        return Captured(source.reasons, source, graph, held)


def _source_of(stage: Static | Captured) -> Static:
    return stage.source if isinstance(stage, Captured) else stage


def _has_room(source: Static, inputs: Inputs) -> bool:
    room = source.form.room
    return room is None or checked(room.select(inputs)[1]) <= room.length


def _on_device(placed: PlacedModel, inputs: Inputs) -> Inputs:
    return inputs.to(placed.device, inputs.positions.dtype)


def _read_fast(device: torch.device, stage: Static | Captured, inputs: Inputs) -> Extras | None:
    try:
        with kept(_source_of(stage).probes.carryover.stores):
            if isinstance(stage, Captured):
                return _replay(stage, inputs)
            # A model may write to the inputs that it is given.
            outputs = stage.evaluate(inputs.map(lambda tensor: tensor.to(device, copy=True)))
            return None if outputs is None else outputs.extras()
    except ModelError:
        return None


def _replay(stage: Captured, inputs: Inputs) -> Extras | None:
    """Each step writes its graph's inputs anew, but for the held values, which only updates do."""
    held = stage.inputs.reals
    before = held.clone() if inputs.reals is not held and held.numel() else None
    try:
        outputs = stage.replay(inputs)
        # Checking waits for the GPU, so what the extra outputs launch is queued before it.
        extras = outputs.extras()
        return None if stage.checked(outputs) is None else extras
    finally:
        if before is not None:
            held.copy_(before)


def _read_exactly(placed: PlacedModel, source: Static, inputs: Inputs) -> Extras:
    """The plain form of an evaluator takes many times the memory, so its kernels answer."""
    if isinstance(source, Fused):
        inputs = _with_images(placed, inputs)
        return source.form.run(inputs, source.form.find_pairs(inputs, None)).extras()
    return _on_list(placed, source, placed.evaluation.find_pairs(inputs), inputs)


def _on_list(placed: PlacedModel, source: Static, pairs: Pairs | None, inputs: Inputs) -> Extras:
    with kept(source.probes.carryover.stores):
        return _call_model(placed, inputs.map(torch.clone), pairs)


def _call_model(placed: PlacedModel, inputs: Inputs, pairs: Pairs | None) -> Extras:
    inputs = _with_images(placed, inputs)
    return extra_outputs(placed.evaluation.results(placed.model, inputs, pairs))


def _with_images(placed: PlacedModel, inputs: Inputs) -> Inputs:
    """A copy selects, so that the length which the steps have needed stays as it is."""
    surroundings = placed.evaluation.surroundings
    return inputs if surroundings is None else copy.copy(surroundings).select_all(inputs)


def _check_padding(placed: PlacedModel, source: Static, inputs: Inputs) -> None:
    """Look in made-up scenes for an effect of padding that these inputs hide."""
    if isinstance(source, Fused) or NEIGHBORS not in placed.evaluation.arguments:
        return
    for scene, pairs in placed.evaluation.scenes(inputs, within_cutoff=True):
        assert pairs is not None
        lists = pairs, padded(pairs, len(inputs.positions))
        exact, longer = (partial(_on_list, placed, source, each) for each in lists)
        if problem := difference(exact, longer, scene, source.probes.comparison):
            raise _Slow(
                f"{problem}, in a made-up scene. An output has to ignore padding in the neighbor "
                "list, as the energy does"
            )


def _explain(placed: PlacedModel, warned: set[str], how: str, error: BaseException) -> None:
    if how not in warned:
        warned.add(how)
        is_worded = isinstance(error, _Slow | CompileError)
        reason = error if is_worded else f"preparing failed with {summarize(error)}"
        _LOG.warning("The extra outputs of %s are %s: %s.", placed.name, how, reason)
