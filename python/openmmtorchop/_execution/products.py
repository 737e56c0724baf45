"""Rewrite those matrix products of a traced graph that cuBLAS is slow at."""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import wide_products
from .wide_products import Emit

aten = torch.ops.aten

# The bounds were measured on an H100.
_MAX_THIN_DEPTH = 4
_MAX_OUTPUTS_TO_SPLIT = 2**17
_MAX_PARTS = 8
_MIN_PART_DEPTH = 32
_LARGE_PRIME = 2**31 - 1


def rewrite_products(graph: torch.fx.Graph) -> None:
    """Leave small products to the compiler, which fuses them, and large ones to tensor cores."""

    def emit(function: Any, *arguments: Any) -> Node:
        return graph.call_function(function, arguments)

    for target in (aten.mm.default, aten.addmm.default, aten.bmm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            with graph.inserting_before(node):
                result = None if node.kwargs else _product(emit, *node.args[-2:])
                if result is None:
                    continue
                if target == aten.addmm.default:
                    result = emit(aten.add.Tensor, result, node.args[0])
            result.meta = node.meta
            node.replace_all_uses_with(result)
            graph.erase_node(node)


def _product(emit: Emit, left: Node, right: Node) -> Node | None:
    first, second = left.meta.get("val"), right.meta.get("val")
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return None
    if first.dtype not in (torch.float32, torch.float64):
        return None
    # A size that varies is taken to be large.
    sizes = first.shape[0] if first.dim() == 3 else 1, *first.shape[-2:], second.shape[-1]
    batch, rows, depth, columns = (
        size if isinstance(size, int) else _LARGE_PRIME for size in sizes
    )
    if 0 in (batch, rows, depth, columns):
        return None

    if depth <= _MAX_THIN_DEPTH or rows == 1 or columns == 1:
        factors = emit(aten.unsqueeze.default, left, -1), emit(aten.unsqueeze.default, right, -3)
        return emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, *factors), [-2])

    is_single = first.dim() == 2 and first.dtype == torch.float32
    if is_single and wide_products.pays(first.device, rows, depth, columns):
        return wide_products.in_pieces(emit, left, right)

    # With too few outputs to fill the GPU, cuBLAS either leaves it idle, or splits the sum and
    # takes another kernel to add up the parts.
    counts = range(min(_MAX_PARTS, depth // _MIN_PART_DEPTH), 1, -1)
    parts = next((count for count in counts if depth % count == 0), None)
    if parts is None or batch * rows * columns > _MAX_OUTPUTS_TO_SPLIT:
        return None
    if batch > 1 and not (first.mT.is_contiguous() and second.is_contiguous()):
        # Splitting would take a copy.
        return None
    reshape = partial(emit, aten.reshape.default)
    left = emit(aten.transpose.int, reshape(left, [batch, rows, parts, -1]), 1, 2)
    left = reshape(left, [batch * parts, rows, -1])
    each = emit(aten.bmm.default, left, reshape(right, [batch * parts, -1, columns]))
    each = reshape(each, [batch] * (first.dim() - 2) + [parts, rows, columns])
    terms = [emit(aten.select.int, each, -3, part) for part in range(parts)]
    return reduce(partial(emit, aten.add.Tensor), terms)
