"""The search as operators in the torch dispatcher."""

import torch
from torch import Tensor

from . import cpu
from .limits import check_arguments

_library = torch.library.Library("openmmtorchop", "FRAGMENT")
_library.define(
    "find_pairs(Tensor positions, float cutoff, Tensor? box, SymInt? max_pairs, bool half)"
    " -> (Tensor edge_index, Tensor shifts, Tensor mask, Tensor num_pairs)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
find_pairs = torch.ops.openmmtorchop.find_pairs.default


def _find_pairs(
    positions: Tensor, cutoff: float, box: Tensor | None, max_pairs: int | None, half: bool
) -> tuple[Tensor, ...]:
    # An exported program comes here without passing through the checks of the Python function.
    check_arguments(positions, cutoff, box, max_pairs)
    box = None if box is None else box.detach().to(positions.dtype)
    pairs = cpu.search(positions.detach(), cutoff, box, max_pairs, half)
    return tuple(field.to(positions.device) for field in pairs)


def _find_pairs_fake(
    positions: Tensor, cutoff: float, box: Tensor | None, max_pairs: int | None, half: bool
) -> tuple[Tensor, ...]:
    length = torch.library.get_ctx().new_dynamic_size() if max_pairs is None else max_pairs
    return (
        positions.new_empty((2, length), dtype=torch.int64),
        positions.new_empty((length, 3)),
        positions.new_empty((length,), dtype=torch.bool),
        positions.new_empty((), dtype=torch.int64),
    )


_library.impl("find_pairs", _find_pairs, "CompositeExplicitAutograd")
# No output has a gradient, so autograd has nothing to record.
_library.impl("find_pairs", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(find_pairs, _find_pairs_fake, lib=_library)
