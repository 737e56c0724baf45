"""A model bound to one Context: what C++ and the force ask of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from openmmtorchop._model.evaluation import Evaluation
from openmmtorchop._model.inputs import Inputs, Layout, Values
from openmmtorchop._model.outputs import Extras, Outputs
from openmmtorchop._model.potential import Potential
from openmmtorchop._model.precision import Precision
from openmmtorchop._model.relocation import weights_dtype
from openmmtorchop._model.signature import read_signature

from .bound_operator import BoundOperator
from .cuda_driver import torch_context
from .devices import choose_device
from .held_values import HeldValues
from .info import ExecutionInfo
from .patience import Patience
from .remote import RemoteReplay
from .review import Verdict
from .runner import Runner
from .slow_doubles import warn_if_slow
from .stages import SPEED_UPS, Captured, Waiting


@dataclass(frozen=True)
class Setting:
    """What the force and its Context fix for the life of a binding."""

    name: str
    layout: Layout
    double_precision: bool
    # The Context's GPU, on the CUDA platform.
    context_device: torch.device | None
    unshared_reason: str


class Replay(NamedTuple):
    """The addresses that C++ needs to replay a graph. See `Replay` in Host.h."""

    graph: int
    stream: int
    overflow: int
    pair_count: int
    pair_capacity: int


class Binding:
    """The Python side of `Binding` in Host.h."""

    def __init__(self, setting: Setting, potential: Potential, values: Values) -> None:
        self.setting = setting
        self.potential = potential
        self.device = choose_device(setting.name, potential.device, setting.context_device)
        self._on_device = self.device == setting.context_device
        self._warned: set[str] = set()
        self._patience = Patience()
        self._use(*self._make_runner(values))
        is_chosen = potential.dtype is not None or setting.double_precision
        if self._precision.dtype == torch.float64 and not is_chosen:
            warn_if_slow(setting.name, self.device)
        self._operator = BoundOperator(
            setting.name, setting.layout.passed, self._complete, self._evaluate
        )

    def _make_runner(self, values: Values) -> tuple[Precision, Runner, HeldValues]:
        setting, potential = self.setting, self.potential
        precision = torch.float64 if setting.double_precision else torch.float32
        dtype = potential.dtype or weights_dtype(potential.model) or precision
        evaluation = Evaluation(potential, read_signature(potential.model), dtype, setting.layout)
        with torch_context(self.device), torch.inference_mode(False):
            runner = Runner(
                setting.name, potential, evaluation, self.device, self._warned, self._patience
            )
            place = self.device if self._on_device else torch.device("cpu")
            held = HeldValues(values, place, evaluation.precision.input_dtype)
        return evaluation.precision, runner, held

    def _use(self, precision: Precision, runner: Runner, held: HeldValues) -> None:
        self._precision, self._runner, self._held = precision, runner, held
        is_local = self._on_device or self.device.type == "cpu"
        self._route = runner if is_local else RemoteReplay(runner, self.device)

    def _complete(self, *passed: torch.Tensor) -> Inputs:
        return self._held.complete(*passed)

    def _evaluate(self, inputs: Inputs) -> Outputs:
        try:
            return self._route.evaluate(inputs)
        except BaseException:
            self._runner.forget_model()
            raise

    def convention(self) -> tuple[str, bool, bool, float, float, float]:
        return (
            self._operator.name,
            self._precision.input_dtype == torch.float64,
            self._on_device,
            self.potential.length_unit,
            self.potential.energy_unit,
            self.potential.energy_offset * self.potential.energy_unit,
        )

    def molecules(self) -> tuple[int, ...]:
        return self.potential.molecules or ()

    def is_waiting(self) -> bool:
        return isinstance(self._runner.stage, Waiting)

    def stop_waiting(self) -> None:
        self._runner.stop_waiting()

    def capture(self, call: Callable[[], None]) -> Replay | None:
        """Capture `call`, which is C++ calling this binding's operator through the dispatcher."""
        runner = self._runner
        runner.drop_graph()
        if not runner.wants("cuda_graph"):
            return None
        inputs = self._read_inputs(call, runner.rehearse)
        with torch.inference_mode(False):
            runner.capture(inputs, lambda: self._operator.intercept(call)[1])
        if not isinstance(stage := runner.stage, Captured):
            return None
        torch.cuda.current_stream(self.device).synchronize()
        graph = stage.graph
        overflow = graph.outputs.overflow
        return Replay(
            graph.handle,
            graph.stream.cuda_stream,
            0 if overflow is None else overflow.data_ptr(),
            graph.mailbox.data_ptr() if stage.source.may_outgrow else 0,
            stage.pair_capacity or 0,
        )

    def review(self, call: Callable[[], None], evaluation: int, event: str) -> Verdict:
        """Compare the fast form with the model, at the inputs that `call` passes."""
        if not self._runner.needs_review(event):
            return Verdict.PASSED
        inputs = self._read_inputs(call, lambda _: None)
        with torch_context(self.device), torch.inference_mode(False):
            inputs = inputs.map(lambda tensor: tensor.to(self.device, copy=True))
            return self._runner.review(inputs, evaluation, event)

    def _read_inputs(self, call: Callable[[], None], use: Callable[[Inputs], None]) -> Inputs:
        """Have `call` pass its inputs to `use`, and evaluate nothing. C++ checks only shapes."""

        def instead(inputs: Inputs) -> Outputs:
            try:
                use(inputs)
            except BaseException:
                self._runner.forget_model()
                raise
            rows = len(inputs.positions) + len(inputs.environment)
            empty = inputs.positions.new_empty
            return Outputs(empty(()), empty(rows, 3), empty(len(self.setting.layout.derivatives)))

        return self._operator.intercept(call, instead)[0]

    def rethrow(self) -> None:
        self._operator.rethrow()

    def is_like(self, other: "Binding") -> bool:
        """Tell whether both give the same results for the same positions."""
        is_same_model = self.setting == other.setting and self.potential.is_like(other.potential)
        ours, theirs = ([v.tobytes() for v in each._held.values] for each in (self, other))
        return is_same_model and ours == theirs

    def update_values(self, values: Values) -> bool:
        with torch_context(self.device):
            self._held.update(values)
            return self._runner.is_current()

    def refresh(self) -> None:
        parts = self._make_runner(self._held.values)
        self._drop_graph()
        self._use(*parts)

    def close(self) -> None:
        self._operator.close()
        self._drop_graph()
        # A traceback may keep this object, which must not keep the model.
        vars(self).clear()

    def _drop_graph(self) -> None:
        with torch_context(self.device):
            self._runner.drop_graph()

    @property
    def is_prepared(self) -> bool:
        """Whether each speed-up is on, or off for a reason."""
        stage = self._runner.stage
        return SPEED_UPS.keys() <= stage.speed_ups | stage.reasons.keys()

    @property
    def is_fused(self) -> bool:
        return self._runner.is_fused

    def info(self) -> ExecutionInfo:
        stage = self._runner.stage
        reasons = {
            field: stage.reasons.get(option, "the model has not been evaluated yet")
            for option, field in (("compile", "compiled"), ("cuda_graph", "cuda_graph"))
            if option not in stage.speed_ups
        }
        if self.setting.unshared_reason:
            reasons["shared_context"] = self.setting.unshared_reason
        elif not self._on_device:
            reasons["shared_context"] = f"the model runs on {self.device}, not on the Context's GPU"
        return ExecutionInfo(
            self.device,
            self._precision.dtype,
            "compiled" not in reasons,
            "cuda_graph" not in reasons,
            "shared_context" not in reasons,
            reasons,
            stage.pair_capacity,
        )

    def extras(self, passed: list[np.ndarray]) -> Extras:
        """Give the model's extra outputs, at the inputs that C++ would pass."""
        with torch_context(self.device), torch.inference_mode(False):
            return self._runner.extras(self._complete(*map(torch.from_numpy, passed)))
