"""Compile a model's energy and forces, by the first route that gives the right results."""

import contextlib
import logging
import os
import threading
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from openmmtorchop import _torch_internals as internals
from openmmtorchop._errors import ModelError, is_interrupt, summarize
from openmmtorchop._model.evaluation import Evaluation
from openmmtorchop._model.inputs import Inputs
from openmmtorchop._model.outputs import Outputs
from openmmtorchop._model.relocation import frozen
from openmmtorchop._model.state import Elements, kept
from openmmtorchop._neighbors import Pairs
from openmmtorchop._quiet import quiet

from .carryover import carried_over, spell
from .code_cache import cached_code
from .folding import Refusal
from .placed_model import PlacedModel
from .stages import Form, Room
from .swallowing import Handlers
from .tracing import Trace, trace_with_forces
from .verification import Probes

_QUIET_SECONDS = 3
_LOG = logging.getLogger("openmmtorchop")


class CompileError(Exception):
    """No way of compiling the model worked. The message says why, for each."""


class _Job(NamedTuple):
    evaluation: Evaluation
    model: Any
    inputs: Inputs
    pairs: Pairs | None
    handlers: Handlers
    state: list[Elements]
    build: bool


def compile_model(
    placed: PlacedModel,
    probes: Probes,
    capacity: int | None,
    room: Room | None,
    *,
    any_pair_count: bool,
    build: bool = True,
) -> Form:
    """Return the first compiled form that gives the results of the probes.

    With `any_pair_count`, the code is meant to serve lists of other lengths too. Without
    `build`, the graph runs as it was traced, and no code is generated.
    """
    routes: dict[str, Callable[[_Job], Form]] = {
        "tracing": partial(_compile_with_forces, symbolic=False),
        "torch.compile": _compile_energy,
    }
    if any_pair_count:
        routes = {"symbolic tracing": partial(_compile_with_forces, symbolic=True), **routes}
    evaluation, stores, state = placed.evaluation, probes.carryover.stores, probes.carryover.tensors
    inputs = probes.inputs[0].map(torch.clone)
    if room is not None:
        inputs = room.select(inputs)[0]
    pairs = evaluation.find_pairs(inputs, capacity)
    failures: list[str] = []
    is_explained = False
    try:
        with quiet(), building(placed.name) if build else contextlib.nullcontext():
            with kept(stores):
                handlers = Handlers(lambda: evaluation(frozen(placed.model), inputs, pairs))
            for label, route in routes.items():
                try:
                    # Tracing can leave fake tensors in a model's caches, so each route gets a copy.
                    model = frozen(placed.model, for_tracing=True)
                    job = _Job(evaluation, model, inputs, pairs, handlers, state, build)
                    with kept(stores), internals.seen_as_compiling():
                        compiled = route(job)._replace(room=room)
                    difference = probes.compare(partial(compiled.evaluate, capacity=capacity))
                    if difference is None:
                        for failure in failures:
                            _LOG.info("%s is compiled by %s: %s", placed.name, label, failure)
                        return compiled
                    failures.append(f"{label} gave other results than eager: {difference}")
                except Refusal as error:
                    failures, is_explained = [f"tracing failed, because {error}"], True
                except Exception as error:
                    if isinstance(error, internals.MissingInternal) or is_interrupt(error):
                        raise
                    if not is_explained:
                        failures.append(f"{label} failed with {summarize(error)}")
    except (internals.MissingInternal, CompileError) as error:
        # No later route is tried, since its success would hide this.
        failures.append(str(error))
    except Exception as error:
        if is_interrupt(error):
            raise
        failures.append(f"starting the compiler failed with {summarize(error)}")
    raise CompileError("; ".join(failures))


@contextlib.contextmanager
def building(name: str) -> Iterator[None]:
    _make_cache_folder()
    with announce(name), internals.tuning_as_replayed(), internals.cached_by_default_dtype():
        yield


def _make_cache_folder() -> None:
    """torch makes it halfway through an import, which a failure would leave broken for good."""
    if folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise CompileError(
                f"its cache folder cannot be made ({error}); set TORCHINDUCTOR_CACHE_DIR to one "
                "that you can write"
            ) from None


@contextlib.contextmanager
def announce(name: str) -> Iterator[None]:
    message = "Compiling %s. This can take a minute; the result is cached on disk."
    timer = threading.Timer(_QUIET_SECONDS, _LOG.warning, (message, name))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _compile_with_forces(job: _Job, *, symbolic: bool) -> Form:
    evaluation, model, inputs, pairs, handlers, state, build = job
    with handlers.forbidding_others():
        trace = trace_with_forces(evaluation, model, inputs, pairs, symbolic=symbolic, state=state)
    call = compile_trace(trace, inputs, pairs, build=build)
    search = evaluation.find_pairs if trace.needs_pairs else None
    return Form(lambda *given: Outputs(*call(*given)), search, trace.wait, has_extras=False)


def compile_trace(
    trace: Trace, inputs: Inputs, pairs: Pairs | None, *, build: bool = True
) -> Callable[[Inputs, Pairs | None], list[Any]]:
    """Give a function that takes the pairs only if the trace needs them."""
    symbolic = trace.symbolic
    pairs, weights = pairs if trace.needs_pairs else None, trace.weights
    checks_indices = trace.checks_indices
    examples = [*inputs, *(pairs or ()), *weights]

    def generate() -> Callable[..., Any]:
        return internals.compile_graph(trace.graph, examples, symbolic=symbolic)

    code = cached_code(trace, inputs, pairs, generate) if build else trace.graph

    def run(inputs: Inputs, pairs: Pairs | None) -> list[Any]:
        if symbolic and pairs is not None:
            internals.mark_dynamic(pairs.edge_index, 1)
            internals.mark_dynamic(pairs.shifts, 0)
            internals.mark_dynamic(pairs.mask, 0)
        with internals.as_traced():
            results = list(code(*inputs, *(pairs or ()), *weights))
        is_out_of_range = checks_indices and results.pop()
        # A graph that is not built stands for the one on a GPU, which reads no such flag.
        if build and is_out_of_range:
            raise ModelError(
                "an index in the model is out of range. With compile=False, the error shows where"
            )
        return results

    if symbolic:
        # Dynamo compiles in the first call.
        run(inputs, pairs)
    return run


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _compile_energy(job: _Job) -> Form:
    """Compile the energy alone and leave autograd outside. This handles raw Triton kernels."""
    evaluation, model, inputs, pairs, _, state, build = job
    # Its gradient may redo a write on the value that the energy has left, and so be a call ahead.
    if state and (names := carried_over(state, lambda: evaluation(model, inputs, pairs))):
        raise CompileError(f"it cannot be trusted with {spell(names)}, written in place")
    # Dynamo limits how often one code object is compiled, so each model gets one of its own.
    entry = types.FunctionType(_call.__code__.replace(), {"__builtins__": __builtins__})
    # On several threads, an index out of range would end the process.
    options = internals.compiler_settings(threads=1)
    settings: dict[str, Any] = {"options": options} if build else {"backend": "eager"}
    compiled = torch.compile(entry, fullgraph=True, dynamic=False, **settings)
    forward = partial(compiled, evaluation.forward)

    def run(inputs: Inputs, pairs: Pairs | None) -> Outputs:
        return evaluation(model, inputs, pairs, forward)

    # A model that changes its own attributes would be compiled anew at every step.
    with internals.forbid_recompiling():
        for _ in range(2):
            run(inputs, pairs)
    return Form(run, evaluation.find_pairs)
