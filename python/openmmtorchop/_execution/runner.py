"""Run one model on one device, as fast as it can be shown to run correctly."""

import functools
import logging
import warnings
from collections.abc import Callable

import torch

from openmmtorchop import _torch_internals as internals
from openmmtorchop._errors import ModelError, PerformanceWarning
from openmmtorchop._host_memory import keep_freed_memory, no_full_collections
from openmmtorchop._model.evaluation import Evaluation
from openmmtorchop._model.inputs import Inputs
from openmmtorchop._model.outputs import Extras, Outputs
from openmmtorchop._model.potential import Potential
from openmmtorchop._model.reach import Reach
from openmmtorchop._model.state import Snapshot, kept

from . import preparation, review
from .capture import Graph, preparation_lock
from .carryover import spell
from .extras import Reader
from .patience import Patience
from .placed_model import PlacedModel
from .review import Verdict
from .stages import (
    SPEED_UPS,
    Captured,
    Eager,
    Fused,
    Outgrown,
    Pending,
    Recording,
    Refuted,
    Stage,
    Static,
    Waiting,
)


class Runner:
    """Holds the current stage, and answers for the speed-ups that a new one has lost.

    Its methods need grad mode and torch's context.
    """

    def __init__(
        self,
        name: str,
        potential: Potential,
        evaluation: Evaluation,
        device: torch.device,
        warned: set[str],
        patience: Patience,
    ) -> None:
        self._name = name
        self._potential = potential
        self._evaluation = evaluation
        self._device = device
        self._warned = warned
        self._budget = review.Budget()
        self._patience = patience
        self._reader = Reader(warned)
        # How the model was whenever it was copied or compiled. None if it has differed, and for a
        # force with no values to update, whose every update is meant for the model.
        self._as_used: Snapshot | None = None
        if evaluation.layout.per_particle or evaluation.layout.environment is not None:
            self._as_used = Snapshot(Reach(potential.model).stores)
        if device.type == "cpu":
            keep_freed_memory()
        reasons = {o: reason for o in SPEED_UPS if (reason := _rule_out(self._placed, o))}
        self.stage: Stage = (Eager if len(reasons) == len(SPEED_UPS) else Pending)(reasons)
        # Capturing alone is quick, and so are an evaluator's own kernels.
        is_optional = potential.compile is not True and potential.cuda_graph is not True
        is_slow = "compile" not in reasons and not self._placed.may_fuse
        if is_optional and is_slow and not patience.is_over:
            self.stage = Waiting(reasons)

    @functools.cached_property
    def _placed(self) -> PlacedModel:
        self.is_current()
        return PlacedModel(self._name, self._potential, self._evaluation, self._device)

    def is_current(self) -> bool:
        """Tell whether the model is as it was at each call of this, which precedes any copy."""
        if self._as_used is not None and self._as_used.changes():
            self._as_used = None
        return self._as_used is not None

    @property
    def graph(self) -> Graph | None:
        return self.stage.graph if isinstance(self.stage, Captured) else None

    @property
    def is_fused(self) -> bool:
        stage = self.stage
        return isinstance(stage.source if isinstance(stage, Captured) else stage, Fused)

    def wants(self, option: str) -> bool:
        """A speed-up that is required is tried again after it has failed, and raises again."""
        return option not in self.stage.reasons or getattr(self._potential, option) is True

    def evaluate(self, inputs: Inputs) -> Outputs:
        """Evaluate without a graph, or record the evaluation in the one being captured."""
        if isinstance(self.stage, Waiting):
            outputs = self._patience.spend_on(lambda: self._placed.without_compiling(inputs))
            if self._patience.is_over:
                self.stop_waiting()
            return outputs
        if isinstance(self.stage, Pending):
            self._prepare(inputs)
        if isinstance(self.stage, Refuted):
            raise ModelError(self.stage.message)
        if not isinstance(self.stage, (Static, Recording)):
            return self._placed.eager(inputs)
        if (fast := self.stage.evaluate(inputs)) is not None:
            return fast
        self.stage = Outgrown(self.stage.reasons)
        return self.evaluate(inputs)

    def stop_waiting(self) -> None:
        """Have the next evaluation prepare the speed-ups."""
        self._patience.end()
        if isinstance(self.stage, Waiting):
            self.stage = Pending(self.stage.reasons)

    def rehearse(self, inputs: Inputs) -> None:
        """Do what `evaluate` would to the stage, and nothing to the model's state."""
        if isinstance(self.stage, Pending):
            self._prepare(inputs)
        if isinstance(stage := self.stage, Static):
            with kept(stage.probes.carryover.stores):
                if stage.evaluate(inputs) is not None:
                    return
            self.stage = Outgrown(stage.reasons)
            self.rehearse(inputs)

    def capture(self, inputs: Inputs, run: Callable[[], Outputs]) -> None:
        """Capture `run`, which calls `evaluate` on these inputs, once that or `rehearse` has."""
        self.drop_graph()
        source = self.stage
        if not (isinstance(source, Static) and self.wants("cuda_graph")):
            return
        with preparation_lock:
            self.stage = recording = Recording(source.reasons, source, Graph(self._device))
            try:
                stage = preparation.capture(recording, inputs, run)
            finally:
                self.stage = source
            self._adopt(stage)

    def needs_review(self, event: str) -> bool:
        """Take note that a review is due, and tell whether there is anything to compare."""
        self._evaluation.doubt_zero_gradients()
        if self.is_fused and self._device.type == "cuda" and not event:
            return self._budget.allows_another
        return isinstance(self.stage, (Static, Captured))

    def review(self, inputs: Inputs, evaluation: int, event: str) -> Verdict:
        """Compare the fast form with the model, and give it up if they differ."""
        stage = self.stage
        assert isinstance(stage, (Static, Captured))
        # While another thread compiles, the model would see `torch.compiler.is_compiling()`.
        if not preparation_lock.acquire(blocking=False):
            return Verdict.POSTPONED
        try:
            with self._budget.spending():
                difference = review.find_difference(self._placed, stage, inputs)
        except review.Postponed:
            return Verdict.POSTPONED
        finally:
            try:
                if self._device.type == "cuda":
                    torch.cuda.current_stream(self._device).synchronize()
                    torch.cuda.empty_cache()
            finally:
                preparation_lock.release()
        if difference is None:
            return Verdict.PASSED
        occasion = f"at evaluation {evaluation}" + f", {event}," * bool(event)
        self._give_up(f"{occasion} its fast form gave other results than eager: {difference}")
        return Verdict.FAILED

    def _give_up(self, reason: str) -> None:
        self.drop_graph()
        self._as_used = None
        if self.is_fused:
            self._placed.give_up_kernels()
        reasons = dict.fromkeys(SPEED_UPS, reason) | dict(self.stage.reasons)
        advice = (
            "Earlier results may be wrong too. If the model was changed, call "
            "updateParametersInContext"
        )
        for option in SPEED_UPS:
            if getattr(self._potential, option) is True:
                self.stage = Refuted(reasons, f"{option}=True, but {reason}. {advice}")
                return
        self.stage = Eager(reasons)
        message = f"{self._name} runs eagerly from now on: {reason}. {advice}."
        warnings.warn(message, PerformanceWarning, stacklevel=1)

    def drop_graph(self) -> None:
        if isinstance(stage := self.stage, Captured):
            self.stage = stage.source
            self._reader.forget()
            stage.graph.close()

    def extras(self, inputs: Inputs) -> Extras:
        """The inputs may be on the host."""
        placed = self._placed
        if isinstance(self.stage, Pending) and self.wants("compile") and placed.may_fuse:
            self._prepare(inputs.to(self._device, inputs.positions.dtype))
        before = self._reader.preparations
        extras = self._reader.read(placed, self.stage, inputs)
        if self._reader.preparations != before:
            self.is_current()
        return extras

    def forget_model(self) -> None:
        """Copy the model anew at its next use, so that a fix that follows an error takes effect."""
        if isinstance(self.stage, (Waiting, Pending, Eager)):
            vars(self).pop("_placed", None)

    def _prepare(self, inputs: Inputs) -> None:
        reasons = {k: v for k, v in self.stage.reasons.items() if not self.wants(k)}
        has_grown = isinstance(self.stage, Outgrown)
        self.is_current()
        with preparation_lock, no_full_collections():
            self._adopt(preparation.prepare(self._placed, inputs, reasons, has_grown))
        records = self.stage.probes.carryover.records if isinstance(self.stage, Static) else []
        if records and "records" not in self._warned:
            self._warned.add("records")
            logging.getLogger("openmmtorchop").warning(
                "%s writes %s in each call, which its fast form leaves out. Its own results do not "
                "depend on that. If another force or a reporter reads it, pass compile=False and "
                "cuda_graph=False.",
                self._name,
                spell(records),
            )

    def _adopt(self, stage: Stage) -> None:
        """Move on. Raise if the stage lacks a speed-up that is required, and else warn once."""
        lost = [option for option in SPEED_UPS if option in stage.reasons and self.wants(option)]
        messages = {o: f"cannot be {SPEED_UPS[o]}: {stage.reasons[o]}" for o in lost}
        for option in lost:
            if getattr(self._potential, option) is True:
                retry = Pending({**self.stage.reasons, option: stage.reasons[option]})
                self.stage = stage if stage.speed_ups else retry
                raise ModelError(f"{option}=True, but the model {messages[option]}")
        self.stage = stage
        for option in lost:
            if option not in self._warned:
                self._warned.add(option)
                warnings.warn(
                    f"{self._name} {messages[option]}. It runs without; pass {option}=False to "
                    "say so.",
                    PerformanceWarning,
                    stacklevel=1,
                )


def _rule_out(placed: PlacedModel, option: str) -> str | None:
    setting, device = getattr(placed.potential, option), placed.device
    if setting is False:
        return f"the model is registered with {option}=False"
    if device.type == "cuda":
        return None
    if option == "compile":
        model = placed.potential.model
        if setting is True:
            return None
        if placed.model is model and internals.uncompiled(model) is not model:
            return "the model is used as torch.compile left it"
        return f"the model runs on {device}, where it takes compile=True"
    if setting is True:
        raise ModelError(f"cuda_graph=True needs a GPU, but the model runs on {device}")
    return f"the model runs on {device}, not on a GPU"
