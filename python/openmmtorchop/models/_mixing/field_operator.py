"""The environment's potential and field as two operators, which stand for the sums in a trace."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from openmmtorchop._neighbors import why_no_kernels

# The pairs that a program takes at a time, the images that one serves, and its warps.
_BLOCK, _IMAGES, _WARPS = 512, 16, 8


def has_kernels(like: Tensor) -> bool:
    return not why_no_kernels() if like.is_cuda else os.getenv("TRITON_INTERPRET") == "1"


class Fields(torch.autograd.Function):
    """Give the potential at each atom times a factor, and the field, with no gradient to charges.

    The settings are the unit of length, that factor, the damping, and the cutoff or else 0.
    """

    @staticmethod
    def forward(
        ctx: Any,
        positions: Tensor,
        others: Tensor,
        charges: Tensor,
        settings: list[float],
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(positions, others, charges)
        ctx.settings = settings
        results: tuple[Tensor, Tensor]
        results = torch.ops.openmmtorchop._fields(positions, others, charges, settings, dtype)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, by_potentials: Tensor | None, by_fields: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if by_fields is None:
            if by_potentials is None:
                return (None,) * 5
            by_fields = by_potentials.new_zeros(len(by_potentials), 3)
        arguments = *ctx.saved_tensors, by_potentials, by_fields, ctx.settings
        return *torch.ops.openmmtorchop._field_slopes(*arguments), None, None, None


def _new_fields(
    positions: Tensor, others: Tensor, charges: Tensor, settings: list[float], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    atoms = positions.shape[0]
    return positions.new_empty(atoms, dtype=dtype), positions.new_empty((atoms, 3), dtype=dtype)


def _new_slopes(positions: Tensor, others: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return positions.new_empty(positions.shape), others.new_empty(others.shape)


def _fields(
    positions: Tensor, others: Tensor, charges: Tensor, settings: list[float], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    from openmmtorchop._launching import launch

    from .field_kernels import sum_fields

    results = _new_fields(positions, others, charges, settings, dtype)
    tensors = [tensor.contiguous() for tensor in (positions, others, charges)]
    options = {"HAS_CUTOFF": settings[3] > 0, "BLOCK": _BLOCK, "num_warps": _WARPS}
    launch(sum_fields, (len(positions),), *tensors, *results, len(others), *settings, **options)
    return results


def _field_slopes(
    positions: Tensor,
    others: Tensor,
    charges: Tensor,
    by_potentials: Tensor | None,
    by_fields: Tensor,
    settings: list[float],
) -> tuple[Tensor, Tensor]:
    from openmmtorchop._launching import launch

    from .field_kernels import sum_slopes

    results, counts = _new_slopes(positions, others), (len(positions), len(others))
    seeds = by_fields if by_potentials is None else by_potentials, by_fields
    tensors = [tensor.contiguous() for tensor in (positions, others, charges, *seeds)]
    switches = {"HAS_CUTOFF": settings[3] > 0, "HAS_POTENTIALS": by_potentials is not None}
    sizes = {"BLOCK": _BLOCK, "IMAGES": _IMAGES, "num_warps": _WARPS}
    grid = (len(positions) + -(-len(others) // _IMAGES),)
    launch(sum_slopes, grid, *tensors, *results, *counts, *settings, **switches, **sizes)
    return results


_library = torch.library.Library("openmmtorchop", "FRAGMENT")
_library.define(
    "_fields(Tensor positions, Tensor others, Tensor charges, float[] settings, ScalarType dtype)"
    " -> (Tensor, Tensor)",
    tags=torch.Tag.needs_contiguous_strides,
)
_library.define(
    "_field_slopes(Tensor positions, Tensor others, Tensor charges, Tensor? by_potentials,"
    " Tensor by_fields, float[] settings) -> (Tensor, Tensor)",
    tags=torch.Tag.needs_contiguous_strides,
)
_library.impl("_fields", _fields, "CompositeExplicitAutograd")
_library.impl("_field_slopes", _field_slopes, "CompositeExplicitAutograd")
torch.library.register_fake("openmmtorchop::_fields", _new_fields, lib=_library)
torch.library.register_fake("openmmtorchop::_field_slopes", _new_slopes, lib=_library)
