"""One copy of the hidden layers on a GPU, for all the Contexts whose models have equal ones.

A step of a small system mostly reads weights. Those of one ensemble stay in the GPU's cache, where
a copy for each replica would drive the others out.
"""

import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from . import triton_backend
from .inputs import Networks


class SharedLayers:
    """Weights in each form that the kernels read. They are copies, so no model can change them."""

    def __init__(self, networks: Networks) -> None:
        self._weights = [weight.clone() for weight in networks.weights[:-1]]
        self._transposed = [weight.mT.contiguous() for weight in self._weights]
        pieces = triton_backend.in_pieces(_with(networks, self._weights, self._transposed))
        self._pieces = pieces and (pieces.weights[:-1], pieces.transposed_weights)
        if (first := self._weights[0]).is_cuda:
            # The next Context may read them on another stream.
            torch.cuda.current_stream(first.device).synchronize()

    @classmethod
    def of(cls, networks: Networks) -> "SharedLayers":
        """Others can share the result for as long as it is held."""
        with _lock:
            equal = next((each for each in _in_use if each._equals(networks.weights[:-1])), None)
            layers = equal or cls(networks)
            _in_use.add(layers)
            return layers

    def whole(self, networks: Networks) -> Networks:
        """Give the networks with these layers in place of their own."""
        return _with(networks, self._weights, self._transposed)

    def in_pieces(self, networks: Networks) -> Networks | None:
        """Give what `triton_backend.in_pieces` would."""
        return _with(networks, *self._pieces) if self._pieces else None

    def _equals(self, weights: Sequence[Tensor]) -> bool:
        return len(weights) == len(self._weights) and all(
            a.device == b.device and a.dtype == b.dtype and torch.equal(a, b)
            for a, b in zip(weights, self._weights, strict=True)
        )


_lock = threading.Lock()
_in_use: weakref.WeakSet[SharedLayers] = weakref.WeakSet()


def _with(networks: Networks, hidden: list[Tensor], transposed: list[Tensor]) -> Networks:
    return Networks([*hidden, networks.weights[-1]], networks.biases, transposed)
