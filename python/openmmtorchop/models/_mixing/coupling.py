"""The energy of a region's atoms among the charges around them. docs/embedding.md has the terms."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from openmmtorchop._model.evaluator import Evaluator
from openmmtorchop._model.precision import unrounded
from openmmtorchop._neighbors import Environment

from .field_operator import Fields, has_kernels
from .force_field import COULOMB


@dataclass(frozen=True)
class Coupling:
    """Saved Systems hold these fields. Lengths are in nm, and the units in nm and kJ/mol."""

    cutoff: float | None
    damping: float
    induction_scale: float
    length_unit: float = 1.0
    energy_unit: float = 1.0

    def __post_init__(self) -> None:
        sizes = self.length_unit, self.energy_unit, 1.0 if self.cutoff is None else self.cutoff
        if not (
            all(0 < size < math.inf for size in sizes)
            and 0 <= self.damping < (self.cutoff or math.inf)
            and 0 <= self.induction_scale < math.inf
        ):
            raise ValueError(f"a setting of the embedding is out of range in {self}")

    def __call__(
        self, positions: Tensor, environment: Environment, polarizabilities: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Give the potential at each atom and the energy of induction, in the model's units."""
        dtype = torch.promote_types(polarizabilities.dtype, torch.float32)
        factor = COULOMB / self.energy_unit
        # Eager calls keep to the plain form, so the checks of a trace compare the kernels with it.
        is_traced = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
        if is_traced and has_kernels(positions) and not environment.charges.requires_grad:
            settings = [self.length_unit, factor, self.damping, self.cutoff or 0.0]
            potential, fields = Fields.apply(positions, *environment[:2], settings, dtype)
        else:
            potential, fields = self._sum_up(positions, environment, dtype)
            potential = factor * potential
        induction = (polarizabilities * fields.square().sum(1)).sum()
        return potential, -self.induction_scale * factor * induction

    def _sum_up(
        self, positions: Tensor, environment: Environment, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Give the potential and the field at each atom, in nm and without Coulomb's constant."""
        # Far from the origin, rounding the positions themselves would cost digits.
        origin = positions[0].detach()
        inner, outer = (
            ((points - origin) * self.length_unit).to(dtype)
            for points in (positions, environment.positions)
        )
        vectors = inner[:, None] - outer
        squares = vectors.square().sum(2)
        potential, field = _of_ball(squares, self.damping)
        if self.cutoff is not None:
            # An opposite charge that fills the cutoff's sphere cancels both beyond it.
            opposite = _of_ball(squares, self.cutoff)
            potential, field = potential - opposite[0], field - opposite[1]
        charges = environment.charges.to(dtype)
        return (charges * potential).sum(1), ((charges * field)[..., None] * vectors).sum(1)


def _of_ball(squares: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """Give the potential, and the field over the distance, of a unit charge spread over a ball.

    Its density falls as 1 - (r / radius)^2, so the field's slope is continuous too.
    """
    if radius == 0:
        return squares.rsqrt(), squares.rsqrt() ** 3
    is_inside = squares < radius**2
    inverse = torch.where(is_inside, radius**2, squares).rsqrt()
    ratio = torch.where(is_inside, squares / radius**2, 1.0)
    return inverse * (1.875 + ratio * (0.375 * ratio - 1.25)), inverse**3 * (2.5 - 1.5 * ratio)


class Induction(Evaluator):
    """The whole coupling of a model that has no charges. Its settings are those of `Coupling`."""

    family = "induction"
    version = 1

    def __init__(self, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__(settings, tensors)
        Coupling(**self.settings)

    @unrounded
    def forward(
        self, positions: Tensor, environment: Environment, polarizabilities: Tensor
    ) -> dict[str, Tensor]:
        _, induction = Coupling(**self.settings)(positions, environment, polarizabilities)
        return {"energy": induction, "induction_energy": induction}
