"""AIMNet2's kernels as an operator, so that the coupling around them can be traced and compiled."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from openmmtorchop._neighbors import Neighbors

from .._aimnet2.evaluator import AimNet2
from .._molecules import ENERGIES, OFFSETS
from .field_operator import has_kernels

_Kernels = Callable[..., Mapping[str, Any]]
# For the memory of a model's tensors: each set of values that it has held, with its kernels. The
# latest in use is the last. A graph may still replay the others, so they last as long as the model.
_fused: weakref.WeakKeyDictionary[Any, list[tuple[Tensor, _Kernels]]] = weakref.WeakKeyDictionary()


def in_potential(
    model: AimNet2, positions: Tensor, neighbors: Neighbors, box: Tensor | None, potential: Tensor
) -> dict[str, Tensor]:
    """Do what `model._in_potential` does, through the kernels in code that is compiled.

    Eager calls keep to the plain form, so the checks of compiled code compare the kernels with it.
    """
    if not (has_kernels(positions) and torch.compiler.is_compiling()):
        return model._in_potential(positions, neighbors, box, potential)
    tensors = model.tensors()
    energy, forces, charges, spins, each = torch.ops.openmmtorchop._aimnet2(
        positions.detach(),
        [field.detach() for field in neighbors],
        box if box is None else box.detach(),
        potential.detach(),
        list(tensors.values()),
        json.dumps([model.settings, list(tensors)]),
    )
    outputs = {"energy": energy, "forces": forces, "charges": charges}
    outputs |= {ENERGIES: each} if OFFSETS in model.settings else {}
    return outputs | ({"spin_charges": spins} if tensors["totals"].shape[-1] == 2 else {})


def _kernels(tensors: list[Tensor], description: str) -> _Kernels:
    known = _fused.setdefault(tensors[0].untyped_storage(), [])
    # A capture cannot wait for a comparison, and follows a call that has made one.
    if known and tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return known[-1][1]
    values = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
    index = next((k for k, (old, _) in enumerate(known) if torch.equal(old, values)), None)
    if index is None:
        settings, names = json.loads(description)
        # This copies the tensors, so the kernels do not keep their own key alive.
        kernels = AimNet2(settings, dict(zip(names, tensors, strict=True))).fused()
        assert kernels is not None
        known.append((values, kernels))
    else:
        known.append(known.pop(index))
    return known[-1][1]


def _run(
    positions: Tensor,
    neighbors: list[Tensor],
    box: Tensor | None,
    potential: Tensor,
    tensors: list[Tensor],
    description: str,
) -> tuple[Tensor, ...]:
    # The kernels find their forces with autograd, whatever the mode of the code around them.
    with (
        torch.enable_grad(),
        torch.cuda.device_of(positions),
        torch.autocast(positions.device.type, enabled=False),
        torch.autograd.set_multithreading_enabled(False),
    ):
        outputs = _kernels(tensors, description)(positions, Neighbors(*neighbors), box, potential)
    charges = outputs["charges"]
    spins = outputs["spin_charges"]() if "spin_charges" in outputs else torch.empty_like(charges)
    each = outputs[ENERGIES]() if ENERGIES in outputs else outputs["energy"].new_empty(1)
    return outputs["energy"], outputs["forces"].contiguous(), charges, spins, each


def _fake(positions: Tensor, neighbors: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
    new, count = Neighbors(*neighbors).vectors.new_empty, positions.shape[0]
    settings, _ = json.loads(others[-1])
    energy, molecules = new((), dtype=torch.float64), len(settings.get(OFFSETS, [0]))
    return energy, new(count, 3), new(count), new(count), energy.new_empty(molecules)


_library = torch.library.Library("openmmtorchop", "FRAGMENT")
_library.define(
    "_aimnet2(Tensor positions, Tensor[] neighbors, Tensor? box, Tensor potential,"
    " Tensor[] tensors, str description) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=torch.Tag.needs_contiguous_strides,
)
_library.impl("_aimnet2", _run, "CompositeExplicitAutograd")
# Any other kernel for autograd would turn it off for the call.
_library.impl("_aimnet2", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("openmmtorchop::_aimnet2", _fake, lib=_library)
