"""Trace a model's energy and forces as one graph, and make that fit to compile."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from openmmtorchop import _torch_internals as internals
from openmmtorchop._model.evaluation import Evaluation
from openmmtorchop._model.inputs import Inputs
from openmmtorchop._model.state import Elements
from openmmtorchop._neighbors import Pairs

from .constants import PAIRS
from .folding import Folding
from .index_checks import check_indices
from .products import rewrite_products


class Trace(NamedTuple):
    """A graph that takes the inputs, then the pairs if it reads them, and then the weights."""

    graph: torch.fx.GraphModule
    weights: list[Tensor]
    needs_pairs: bool
    # Whether it serves lists of any length.
    symbolic: bool
    # Whether its last output says that an index was out of range.
    checks_indices: bool
    # Why the host has to wait in the middle of it, if the model gives a cause.
    wait: str | None


def trace_with_forces(
    evaluation: Evaluation,
    model: Any,
    inputs: Inputs,
    pairs: Pairs | None,
    *,
    symbolic: bool,
    state: Sequence[Elements] = (),
) -> Trace:
    """Make one graph of the energy and its gradient, so that the compiler fuses across both."""

    def call(values: Inputs, listed: Pairs | None) -> list[Tensor]:
        return [tensor for tensor in evaluation(model, values, listed)[:4] if tensor is not None]

    return trace_call(call, inputs, pairs, symbolic=symbolic, state=state)


def trace_call(
    call: Callable[[Inputs, Pairs | None], list[Tensor]],
    inputs: Inputs,
    pairs: Pairs | None,
    *,
    symbolic: bool,
    state: Sequence[Elements],
) -> Trace:
    """Make a graph of what a call's results need. `state` is the tensors that it writes to."""
    count = len(inputs)
    names = inputs.labels() + [PAIRS] * len(pairs or ())
    folding = Folding(names, state)

    def evaluate(*tensors: Tensor) -> list[Tensor]:
        listed = Pairs(*tensors[count:]) if pairs else None
        with folding.applied():
            return call(Inputs(*tensors[:count]), listed)

    graph = internals.trace(evaluate, [*inputs, *(pairs or ())], folding.rules, symbolic=symbolic)
    graph.graph.eliminate_dead_code()
    for node in graph.graph.nodes:
        # The compiler makes its own symbols for sizes that depend on values, by the same names.
        node.meta.pop("unbacked_bindings", None)
    # The compiler may choose other strides, under which what was a view takes a copy.
    for view in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        for node in graph.graph.find_nodes(op="call_function", target=view):
            node.target = torch.ops.aten.reshape.default
    if inputs.positions.is_cuda:
        rewrite_products(graph.graph)
    checks_indices = not inputs.positions.is_cuda and check_indices(graph.graph)
    _fold_transfers(graph)
    weights = _lift_constants(graph)
    needs_pairs = pairs is not None and not _drop_if_unused(graph.graph, count, len(pairs))
    graph.recompile()
    wait = next(iter(folding.obstacles), None)
    return Trace(graph, weights, needs_pairs, symbolic, checks_indices, wait)


def _drop_if_unused(graph: torch.fx.Graph, first: int, count: int) -> bool:
    """Remove a run of a graph's inputs if it reads none of them, and tell whether it did."""
    nodes = graph.find_nodes(op="placeholder")[first : first + count]
    if any(node.users for node in nodes):
        return False
    for node in nodes:
        graph.erase_node(node)
    return True


def _fold_transfers(module: torch.fx.GraphModule) -> None:
    """Copy constants to the device once, now. A copy from the host cannot be captured."""
    graph, aten = module.graph, torch.ops.aten
    copies = (aten.lift_fresh_copy.default, aten._to_copy.default, aten.detach.default)
    constants = {n: operator.attrgetter(n.target)(module) for n in graph.find_nodes(op="get_attr")}
    # Autograd makes one of these on the host for each `x[mask] = number`.
    for node in graph.find_nodes(op="call_function", target=aten.zeros.default):
        if not node.args[0]:
            constants[node] = aten.zeros.default(*node.args, **node.kwargs)
    for node in list(graph.nodes):
        # A source with a second user may have been written to.
        source: Any = node.args[0] if node.target in copies else None
        if source not in constants or (source.op != "get_attr" and len(source.users) > 1):
            continue
        value = constants[node] = node.target(constants[source], **node.kwargs)
        if value.device != constants[source].device:
            setattr(module, f"folded_{node.name}", value)
            with graph.inserting_before(node):
                node.args = (graph.create_node("get_attr", f"folded_{node.name}"),)
            node.target, node.kwargs = aten.clone.default, {}
    graph.eliminate_dead_code()


def _lift_constants(module: torch.fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that a graph holds into further inputs, and return them."""
    graph = module.graph
    # Plain positional inputs and outputs, in place of the tracer's wrapping of both.
    graph.set_codegen(torch.fx.graph.CodeGen())
    last = graph.find_nodes(op="placeholder")[-1]
    inputs: dict[str, torch.fx.Node] = {}
    tensors: list[Tensor] = []
    for node in graph.find_nodes(op="get_attr"):
        if node.target not in inputs:
            value = operator.attrgetter(node.target)(module)
            if not isinstance(value, Tensor):
                continue
            with graph.inserting_after(last):
                last = inputs[node.target] = graph.placeholder(f"weight_{len(tensors)}")
            tensors.append(value.detach())
        node.replace_all_uses_with(inputs[node.target])
        graph.erase_node(node)
    for target in inputs:
        if "." not in target:
            delattr(module, target)
    return tensors
