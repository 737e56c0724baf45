"""Let a model that is being traced read the values that are the same at every step.

`int(batch[-1])`, `one_hot(z)` and `x[z == 8]` need values, which a trace does not have. Those that
follow from the model's own tensors are worked out and frozen. All else that is computed from its
tensors stays in the graph, and so sees them change.

The model's tensors are real in a trace, so a read of one that each call changes, as in
`table[self.step]`, would succeed and stay at its present value. That is refused.
"""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from openmmtorchop import _torch_internals as internals
from openmmtorchop._errors import locate
from openmmtorchop._model.state import Elements

from .constants import STATE, Causes, Constants

_aten = torch.ops.aten
_READERS = (_aten._local_scalar_dense, _aten.is_nonzero, _aten.equal, _aten.allclose)
# The shape of their results depends on values.
_SELECTORS = (
    *(_aten.nonzero, _aten.bincount, _aten._unique, _aten._unique2, _aten.unique_dim),
    *(_aten.unique_consecutive, _aten.unique_dim_consecutive),
)
_INDEXERS = (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default)
# These read values without an operator: of a tensor, of the tensors in a list, and of each of
# those for a constructor such as `torch.Tensor([...])`, which is itself out of sight.
_EXPORTERS = (Tensor.numpy, Tensor.__array__)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_SUBSCRIPTS = (Tensor.__getitem__, Tensor.__setitem__)
_NUMBERS = (Tensor.__float__, Tensor.__index__, Tensor.__int__, Tensor.__bool__)
# It calls no operator, so the graph would go on with the old values.
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__

_READS = (
    "{} hands Python a value that depends on {}, and so can change at every step. Keep it in "
    "tensors: use torch.where in place of if, and index_select in place of an index"
)
_SELECTS = (
    "{} picks out atoms or pairs, whose number depends on {}, and so can change at every step. "
    "Keep them all, and multiply by a mask; for pairs, register with cutoff= and use neighbors.mask"
)
_SETS_DATA = (
    "{} assigns to a tensor's data in a way that a trace cannot record. Use a new tensor, or "
    "data.copy_()"
)


class Refusal(RuntimeError):
    """Tracing cannot go on. The message names the line, the cause and the remedy."""


class Folding(TorchFunctionMode):
    """Serves one trace, whose inputs are what `inputs` names. Each call writes to `state`.

    Attributes:
        obstacles: For each line that needs a value that varies, why the host has to wait there.
    """

    def __init__(self, inputs: list[str], state: Sequence[Elements]) -> None:
        super().__init__()
        self._inputs, self._state = inputs, state
        self._frozen: dict[Node, str] = {}
        self._arrays: dict[Node, str] = {}
        self.obstacles: list[str] = []

    @property
    def rules(self) -> dict[Any, Callable[..., Any]]:
        """What to trace in place of these operators. NotImplemented leaves one as it is."""
        rules: dict[Any, Any] = {packet.default: self._read for packet in _READERS}
        rules |= {packet.default: self._select for packet in _SELECTORS}
        rules |= dict.fromkeys(_INDEXERS, self._index)
        rules[_aten.repeat_interleave.Tensor] = self._repeat
        rules[_aten.masked_select.default] = self._masked_select
        return {target: functools.partial(rule, target) for target, rule in rules.items()}

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Enclose all that is traced."""
        self._constants = Constants(internals.current_tracer(), self._inputs, self._state)
        self._depth = len(traceback.extract_stack()) - 2
        try:
            with self:
                yield
        except internals.value_errors() as error:
            if self.obstacles:
                raise Refusal(self.obstacles[-1]) from error
            raise
        for node, line in self._frozen.items():
            if self._constants.follows_state(node):
                raise Refusal(_READS.format(line, STATE))
        # A true array would show what is written to its tensor later.
        for node, line in self._arrays.items():
            if causes := self._constants.look_up(node)[1]:
                raise Refusal(_explain(_READS, line, causes))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == _SET_DATA:
            # After an obstacle, the tracer may remember what it has read of the old values.
            if self.obstacles or not internals.set_traced_data(*args):
                raise Refusal(_SETS_DATA.format(self._line()))
            return None
        kwargs = kwargs or {}
        if function in _EXPORTERS:
            return self._export(function, *args, **kwargs)
        if function is Tensor.tolist or (function in _NUMBERS and internals.are_modes_hidden()):
            if (values := self._values(args, _READS)) is not None:
                with internals.outside_trace():
                    return function(*values)
        elif function in _FROM_LISTS:
            args = map(self._read_list, args)
            kwargs = {key: self._read_list(value) for key, value in kwargs.items()}
        elif function in _SUBSCRIPTS and type(args[1]) is tuple:
            args = args[0], tuple(map(self._read_list, args[1])), *args[2:]
        return function(*args, **kwargs)

    def _export(self, function: Any, tensor: Tensor, *rest: Any, **keywords: Any) -> Any:
        value = self._constant(tensor)
        with internals.outside_trace():
            array = function(value.clone(), *rest, **keywords)
        # A write would not reach the tensor that the array stands for.
        array.flags.writeable = False
        self._arrays[internals.node_of(tensor)] = self._line()
        return array

    def _read_list(self, items: Any) -> Any:
        """Put real tensors in place of those in a list, at any depth."""
        if not isinstance(items, (list, tuple)):
            return items
        read = [self._constant(i) if isinstance(i, Tensor) else self._read_list(i) for i in items]
        return items if all(new is old for new, old in zip(read, items, strict=True)) else read

    def _constant(self, tensor: Tensor) -> Any:
        if (values := self._values([tensor], _READS)) is None:
            raise Refusal(self.obstacles[-1])
        return values[0]

    def _line(self) -> str:
        # The frames around the trace are not the model's.
        frames = traceback.StackSummary.from_list(traceback.extract_stack()[self._depth :])
        return f"the line [{found}]" if (found := locate(frames)) else "the model"

    def _values(self, arguments: Any, complaint: str) -> list[Any] | None:
        """Give the arguments with real tensors. If any varies, note that as an obstacle."""
        line = self._line()
        if internals.current_tracer() is not self._constants.tracer:
            self.obstacles.append(complaint.format(line, "a branch of torch.cond"))
            return None
        values, nodes, causes = list(arguments), [], Causes()
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                nodes.append(internals.node_of(argument))
                values[index], more = self._constants.look_up(nodes[-1])
                causes |= more
        if not causes:
            self._frozen |= dict.fromkeys(nodes, line)
            return values
        self.obstacles.append(_explain(complaint, line, causes))
        if STATE in causes and complaint is _READS:
            # The tracer takes the model's tensors for constants, and would freeze some numbers.
            raise Refusal(self.obstacles[-1])
        return None

    def _read(self, target: Any, *arguments: Any, **keywords: Any) -> Any:
        if (values := self._values(arguments, _READS)) is None:
            return NotImplemented
        with internals.outside_trace():
            return target(*values, **keywords)

    def _select(self, target: Any, *arguments: Any, **keywords: Any) -> Any:
        if (values := self._values(arguments, _SELECTS)) is None:
            return NotImplemented
        with internals.outside_trace():
            results = target(*values, **keywords)
        # The model may write to its result, and must get a fresh one at every step.
        return results.clone() if isinstance(results, Tensor) else tuple(map(torch.clone, results))

    def _repeat(self, target: Any, repeats: Tensor, *, output_size: Any = None) -> Any:
        return self._select(target, repeats) if output_size is None else NotImplemented

    def _masked_select(self, _: Any, source: Tensor, mask: Tensor) -> Any:
        source, mask = torch.broadcast_tensors(source, mask)
        return _aten.index.Tensor(source.reshape(-1), [mask.reshape(-1)])

    def _index(self, target: Any, source: Tensor, indices: Any, *rest: Any, **keywords: Any) -> Any:
        """Turn constant masks into indices, and leave no wait in a write of one value."""
        masks = [each for each in indices if _is_mask(each)]
        if rest and rest[0].dim() == 0:
            if rest[0].device != source.device:
                # As an operator of its own, the copy from the host is made once and for all.
                return target(source, indices, rest[0].to(source.device), *rest[1:], **keywords)
            if masks and len(indices) == 1:
                filled = _fill(source, *masks, *rest, **keywords)
                return source.copy_(filled) if target is _aten.index_put_.default else filled
        if not masks or (values := self._values(masks, _SELECTS)) is None:
            return NotImplemented
        plain: list[Tensor | None] = []
        for index in indices:
            with internals.outside_trace():
                if _is_mask(index):
                    plain += [t.to(source.device, copy=True) for t in torch.where(values.pop(0))]
                else:
                    plain.append(index)
        return target(source, plain, *rest, **keywords)


def _explain(complaint: str, line: str, causes: Causes) -> str:
    message = complaint.format(line, " and ".join(sorted(c for c in causes if isinstance(c, str))))
    if names := sorted(cause.name for cause in causes if isinstance(cause, Elements)):
        message += f". It reads '{names[0]}', which each call changes"
    return message


def _fill(source: Tensor, mask: Tensor, value: Tensor, accumulate: bool = False) -> Tensor:
    mask = mask.to(source.device, torch.bool)[(..., *[None] * (source.dim() - mask.dim()))]
    value = value.to(source.dtype)
    return torch.where(mask, source + value if accumulate else value, source)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
