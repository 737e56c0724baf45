"""Take a model to its next stage, and check that against the last. Nothing here warns."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from openmmtorchop._errors import is_interrupt, summarize
from openmmtorchop._model.inputs import NEIGHBORS, Inputs
from openmmtorchop._model.outputs import Outputs
from openmmtorchop._model.relocation import frozen
from openmmtorchop._model.state import Elements, Store, kept
from openmmtorchop._neighbors import Pairs, compiling_searches, why_no_kernels

from .carryover import Carryover, Stateful, changed_by, changes_nothing, study
from .comparison import NUDGE_NM, Comparison, Evaluate, computes_in_float32, tolerance_for
from .compilation import CompileError, announce, compile_model
from .placed_model import PlacedModel
from .stages import (
    SPEED_UPS,
    Captured,
    Compiled,
    Eager,
    Form,
    Fused,
    Recording,
    Room,
    Stage,
    Static,
)
from .verification import Probes

_WHAT_A_GRAPH_NEEDS = (
    "A graph cannot hold a line that waits for the GPU or copies to it, as .item(), x[mask] and "
    "torch.tensor(...) do: use torch.where, a mask that multiplies, and buffers"
)


def prepare(
    placed: PlacedModel, inputs: Inputs, reasons: Mapping[str, str], has_grown: bool
) -> Stage:
    """Size the neighbor list and compile, for the speed-ups that `reasons` does not rule out."""
    searches = placed.evaluation.cutoff is not None or placed.evaluation.surroundings is not None
    searches_on_gpu = placed.device.type == "cuda" and searches
    if searches_on_gpu and (cause := why_no_kernels()):
        obstacle = f"the neighbor search runs on the CPU, because {cause}"
        return Eager(dict.fromkeys(SPEED_UPS, obstacle) | dict(reasons))
    if "compile" not in reasons and placed.may_fuse:
        try:
            if (stage := _fuse(placed, inputs, reasons, has_grown)) is not None:
                return stage
        except CompileError as error:
            # If the input is at fault, and not the kernels, the plain form raises that.
            return _prepare_plain(placed, inputs, {**reasons, "compile": str(error)}, has_grown)
    return _prepare_plain(placed, inputs, reasons, has_grown)


def capture(stage: Recording, inputs: Inputs, run: Callable[[], Outputs]) -> Stage:
    """Capture `run`, which evaluates the stage on these inputs. A graph that fails is closed."""
    source, graph = stage.source, stage.graph
    original = inputs.map(torch.clone)
    reasons = {k: v for k, v in source.reasons.items() if k != "cuda_graph"}
    captured = Captured(reasons, source, graph, inputs)

    def replay(values: Inputs) -> Outputs:
        captured.load(values)
        return graph.replay()

    result: Stage = source
    try:
        with kept(source.probes.carryover.stores):
            graph.capture(run)
        if difference := source.probes.compare(replay):
            result = source.without_graph(f"a replay gave other results than eager: {difference}")
        else:
            result = captured
    except Exception as error:
        if is_interrupt(error):
            raise
        if isinstance(error, torch.OutOfMemoryError):
            reason = f"the capture failed with {summarize(error)}"
        elif source.form.wait is not None:
            reason = f"the capture failed, because {source.form.wait}"
        else:
            reason = f"the capture failed with {summarize(error)}. {_WHAT_A_GRAPH_NEEDS}"
        result = source.without_graph(reason)
    finally:
        if not isinstance(result, Captured):
            graph.close()
        captured.load(original)
    return result


def _fuse(
    placed: PlacedModel, inputs: Inputs, reasons: Mapping[str, str], has_grown: bool
) -> Fused | None:
    """The plain form takes many times the memory, so the kernels are their own reference."""
    molecules = placed.evaluation.molecules_at(inputs.positions)
    try:
        with announce(placed.name):
            with compiling_searches(inputs.positions, placed.evaluation.dtype, molecules):
                fused = placed.fused
            if fused is None:
                return None
            form = Form(fused.run, fused.search)
            dtype = placed.evaluation.dtype
            probes = _probe(
                placed, lambda x: form.evaluate(x).checked(), inputs, Carryover(), dtype
            )
        capacity = choose_capacity(placed, form, probes, has_grown)
        # Kernels are compiled for what the search writes, so made-up lists are a last resort.
        is_sparse = not has_grown and int(fused.search(inputs, None).num_pairs) == 0
        in_scenes = fused.run_on_pairs if is_sparse else None
        obstacle = find_obstacle(placed, form, probes, capacity, in_scenes)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if is_interrupt(error):
            raise
        raise CompileError(f"its kernels failed with {summarize(_root_cause(error))}") from error
    if obstacle is not None:
        raise CompileError(f"in its fused form, {obstacle}")
    return Fused(reasons, form, capacity, probes)


def _root_cause(error: BaseException) -> BaseException:
    """Triton wraps an error once for each function that it was compiling, and names only a line."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = getattr(error, "error_message", None)
    return RuntimeError(message) if message else error


def _prepare_plain(
    placed: PlacedModel, inputs: Inputs, reasons: Mapping[str, str], has_grown: bool
) -> Stage:
    evaluation = placed.evaluation
    try:
        carryover = find_carryover(placed, inputs)
    except Stateful as error:
        return Eager(dict.fromkeys(SPEED_UPS, str(error)) | dict(reasons))
    twin = frozen(placed.model)
    carryover = carryover.including(_find_dormant(placed, twin, inputs), inputs.positions.device)
    probes = probe_plain(placed, placed.eager, inputs, carryover)
    form = Form(partial(evaluation, twin), evaluation.find_pairs, room=choose_room(placed))
    capacity = choose_capacity(placed, form, probes, has_grown)
    in_scenes = form.run if NEIGHBORS in evaluation.arguments and not has_grown else None
    if (obstacle := find_obstacle(placed, form, probes, capacity, in_scenes)) is not None:
        return Eager(dict.fromkeys(SPEED_UPS, obstacle) | dict(reasons))
    if "compile" not in reasons:
        try:
            is_open = has_grown and capacity is not None and form.room is None
            compiled = compile_model(placed, probes, capacity, form.room, any_pair_count=is_open)
            return Compiled(reasons, compiled, capacity if compiled.search else None, probes)
        except CompileError as error:
            reasons = {**reasons, "compile": str(error)}
    return Eager(reasons) if "cuda_graph" in reasons else Static(reasons, form, capacity, probes)


def find_carryover(placed: PlacedModel, inputs: Inputs) -> Carryover:
    twin = frozen(placed.model)
    form = Form(partial(placed.evaluation, twin), placed.evaluation.find_pairs)
    if changes_nothing(twin, lambda: form.evaluate(inputs.map(torch.clone)).on_host()):
        return Carryover()
    return study(placed.candidates, placed.eager, inputs, NUDGE_NM / placed.potential.length_unit)


def _find_dormant(placed: PlacedModel, twin: Any, inputs: Inputs) -> list[Store]:
    """Find state that the checks would advance, though it stands still at these inputs.

    A sum does while its rate is zero or no pair is in range, and an average that starts here.
    """
    evaluation, nudge = placed.evaluation, NUDGE_NM / placed.potential.length_unit

    def run(values: Inputs, pairs: Pairs | None, model: Any) -> None:
        evaluation(model, values.map(torch.clone), pairs).on_host()

    nudged, in_scene = partial(run, inputs.nudged(nudge), evaluation.find_pairs(inputs)), None
    if NEIGHBORS in evaluation.arguments:
        *_, scene = evaluation.scenes(inputs, within_cutoff=True)
        in_scene = partial(run, *scene)
    # The copy comes first, since other threads do not write to it.
    if not (in_twin := changed_by(twin, nudged, in_scene)):
        return []
    # Its tensors share their memory with the model's.
    in_twin = [store for store in in_twin if not isinstance(store, Elements)]
    return changed_by(placed.model, nudged, in_scene) + in_twin


def probe_plain(
    placed: PlacedModel, eager: Evaluate, inputs: Inputs, carryover: Carryover
) -> Probes:
    """Take the results that faster forms must give, to the precision that the model has."""
    dtype = placed.evaluation.dtype
    if dtype == torch.float64:
        with kept(carryover.stores):
            if computes_in_float32(lambda: eager(inputs.map(torch.clone))):
                dtype = torch.float32
    return _probe(placed, eager, inputs, carryover, dtype)


def _probe(
    placed: PlacedModel,
    reference: Evaluate,
    inputs: Inputs,
    carryover: Carryover,
    dtype: torch.dtype,
) -> Probes:
    tolerance = tolerance_for(dtype, placed.device)
    units = placed.potential.length_unit, placed.potential.energy_unit
    return Probes(reference, inputs, Comparison(tolerance, *units), carryover)


def find_obstacle(
    placed: PlacedModel,
    form: Form,
    probes: Probes,
    capacity: int | None,
    in_scenes: Callable[[Inputs, Pairs], Outputs] | None,
) -> str | None:
    """Say why a form cannot be repeated on a padded list, if it cannot.

    `in_scenes` runs it on a made-up list, where padding shows that these inputs hide.
    """
    if probes.why_not_repeatable is not None or capacity is None:
        return probes.why_not_repeatable
    difference = probes.compare(partial(form.evaluate, capacity=capacity))
    if difference is None and in_scenes is not None:
        difference = probes.compare_padding(in_scenes, placed.evaluation)
    return difference and (
        f"the model does not ignore padding in its neighbor list ({difference}); "
        "multiply each pair's term by neighbors.mask, and count pairs by it. If it takes indices "
        "and shifts, give it those of openmmtorchop.pair_graph, with spare_atom=True if a pair at "
        "the cutoff still counts"
    )


def choose_room(placed: PlacedModel) -> Room | None:
    """Take the length that the eager calls so far have needed, which has room to spare."""
    surroundings = placed.evaluation.surroundings
    return None if surroundings is None else Room(surroundings, surroundings.room)


def choose_capacity(placed: PlacedModel, form: Form, probes: Probes, has_grown: bool) -> int | None:
    return capacity_for(placed, form, probes.inputs, has_grown)


def capacity_for(
    placed: PlacedModel, form: Form, cases: list[Inputs], has_grown: bool
) -> int | None:
    """Leave a little room at first, and more once the count has been seen to rise."""
    lists = (form.find_pairs(inputs, None) for inputs in cases)
    counts = [int(pairs.num_pairs) for pairs in lists if pairs is not None]
    if not counts:
        return None
    wanted = math.ceil(max(counts) * (1.25 if has_grown else 1.1)) + 32
    # Few distinct sizes, so that similar runs find their code in the cache on disk.
    step = 2 ** max(wanted.bit_length() - 5, 4)
    capacity = -(-wanted // step) * step
    if placed.evaluation.layout.periodic:
        return capacity
    atoms = len(cases[0].positions)
    return min(capacity, atoms * (atoms - 1) + 2)
