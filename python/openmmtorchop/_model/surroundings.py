"""Select one force's environment, into a list whose length changes only when it has to grow."""

import math

import torch
from torch import Tensor

from openmmtorchop._errors import ModelError
from openmmtorchop._neighbors import check_count, select_images

from .inputs import Inputs


class Surroundings:
    """`cutoff` is in the model's unit, and distances are compared in `dtype`.

    Attributes:
        room: The length that has served every call so far.
    """

    def __init__(self, cutoff: float, periodic: bool, dtype: torch.dtype) -> None:
        self.cutoff, self._periodic, self._dtype = cutoff, periodic, dtype
        self.room = 0

    def select(self, inputs: Inputs, room: int) -> tuple[Inputs, Tensor, Tensor]:
        """Give the inputs with their `images`, and the count and penalty of `select_images`."""
        box = inputs.box if self._periodic else None
        images, count, penalty = select_images(
            inputs.positions, inputs.environment, box, self.cutoff, room, self._dtype
        )
        return inputs._replace(images=images), count, penalty

    def select_all(self, inputs: Inputs) -> Inputs:
        """Grow if need be."""
        selected, count, _ = self.select(inputs, max(self.room, 1))
        needed = checked(count)
        if self.room and needed <= self.room:
            return selected
        # A count of a few hundred swings by a tenth, and a longer list means compiling again.
        wanted = math.ceil(1.25 * needed) + 32
        step = 2 ** max(wanted.bit_length() - 3, 5)
        self.room = -(-wanted // step) * step
        if not self._periodic:
            self.room = min(self.room, max(len(inputs.environment), 2))
        return self.select(inputs, self.room)[0]


def directions() -> Tensor:
    return torch.cat([torch.eye(3), -torch.eye(3)])


def beside(inputs: Inputs, direction: Tensor, distance: float) -> Inputs:
    """Put the most charged particle beyond the model's outermost one, and first in the list."""
    positions, environment = inputs.positions.detach(), inputs.environment.detach().clone()
    # The charges are the last of the reals.
    row = int(inputs.reals[-len(environment) :].abs().argmax())
    direction = direction.to(positions)
    environment[row] = positions[(positions @ direction).argmax()] + distance * direction
    others = inputs.images[inputs.images[:, 0] != row]
    images = torch.cat([others.new_tensor([[row, 0, 0, 0]]), others])
    return inputs._replace(environment=environment, images=images)


def checked(count: Tensor) -> int:
    """Wait for a count, and raise the error that a negative one stands for."""
    try:
        check_count(number := int(count))
    except ValueError as error:
        raise ModelError(str(error).replace("neighbor list", "environment")) from None
    return number
