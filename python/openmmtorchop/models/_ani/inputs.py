"""What a backend needs to evaluate an ANI model."""

from typing import NamedTuple

from torch import Tensor


class Pairs(NamedTuple):
    """A full neighbor list, sorted by its first row, with any padding at the end."""

    edge_index: Tensor  # [2, pairs]
    vectors: Tensor  # [pairs, 3], angstrom
    mask: Tensor  # [pairs]


class Atoms(NamedTuple):
    """The element of each atom, as an index into the elements that the system holds."""

    species: Tensor  # [atoms]
    order: Tensor  # [atoms], the atoms sorted by species
    counts: Tensor  # [elements]


class Basis(NamedTuple):
    """The constants of the features: equations 3 and 4 of Smith et al., Chem. Sci. 8, 3192.

    An atom's features are one radial block for each element, then one angular block
    `[angular shifts, sections]` for each unordered pair of elements, in `triu_indices` order.
    """

    radial_shifts: Tensor  # angstrom
    angular_shifts: Tensor  # angstrom
    sections: Tensor  # [2, sections], the cosine and the sine of each section's angle
    radial_cutoff: float
    radial_eta: float
    angular_cutoff: float
    angular_eta: float
    zeta: float


class Networks(NamedTuple):
    """One perceptron for each element and ensemble member, padded with zeros to equal widths."""

    weights: list[Tensor]  # [elements, members, inputs, outputs] for each layer
    biases: list[Tensor]  # [elements, members, outputs] for each layer
    transposed_weights: list[Tensor]  # [elements, members, outputs, inputs] for each hidden layer


# Constants of the trained models that the paper's equations leave out.
RADIAL_SCALE = 0.25
COSINE_SCALE = 0.95
CELU_ALPHA = 0.1

# Angular forces grow as 1 / distance. This floor, in angstrom, keeps them finite and within fixed
# point when two atoms coincide.
MIN_DISTANCE = 1e-4
