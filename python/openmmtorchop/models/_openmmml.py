"""OpenMM-ML's potentials, each adding a TorchOpForce where the stock one adds a PythonForce.

Each class extends the stock one, which knows the released models' names and which of them have
long-range terms. Keywords and defaults are the stock ones.
"""

from __future__ import annotations

import difflib
import functools
import inspect
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import openmm
import torch
from openmm import unit
from openmm.app import Atom, Topology
from openmmml.mlpotential import Embedding, MLPotentialImpl
from openmmml.models.aimnet2potential import AIMNet2PotentialImpl
from openmmml.models.anipotential import ANIPotentialImpl
from openmmml.models.macepotential import MACEPotentialImpl
from openmmml.models.torchmdnetpotential import TorchMDNetPotentialImpl

from openmmtorchop import TorchOpForce, models, register
from openmmtorchop._model.potential import HandedOn
from openmmtorchop._model.registry import registered
from openmmtorchop._neighbors import molecule_indices

from ._aimnet2 import adapter as _aimnet2
from ._ani import loading as _ani
from ._atom_order import check_atoms
from ._charges import is_about, total_of
from ._elements import atomic_numbers_of
from ._mace import adapter as _mace
from ._mace.loading import load_foundation_model, load_mace
from ._makers import calling_makers, import_makers
from ._mixing import electrostatic, interpolation
from ._mixing.mechanical import embed_mechanically, forces_left_whole
from ._mixing.region import region_of
from ._molecules import several
from ._torchmdnet import adapter as _torchmdnet

_PREFIX = "torchop-"
# An embedding passes its own keywords on to the potential.
_EMBEDDING_KEYWORDS = ("mlLongRange", "linkAtomDistances", *electrostatic.KEYWORDS)
# OpenMM-ML acts on these itself, so a potential cannot hold defaults for them.
_MIXING_KEYWORDS = ("embedding", "forceGroup", "interpolate", "removeConstraints", "returnInfo")
_TOTALS = {"charge": 0, "multiplicity": 1}
_ANI = {"ani1x": "ANI1x", "ani1ccx": "ANI1ccx", "ani2x": "ANI2x"}
_CALLERS = ("openmmml", "openmmtorchop", "_openmmtorchop_entry")
_DTYPES = {"single": torch.float32, "double": torch.float64}


def create(name: str, **args: Any) -> MLPotentialImpl:
    """Return the potential for an entry point's name and the keywords of `MLPotential`."""
    if name == "torchop":
        return OwnModel(**args)
    stock = name.removeprefix(_PREFIX)
    families = {"aimnet": AimNet2, "mace": Mace, "ani": Ani}
    kind = next((kind for start, kind in families.items() if stock.startswith(start)), TorchMdNet)
    return kind(stock, args)


class ElectrostaticEmbedding(Embedding):
    def createMixedSystem(
        self,
        potential: MLPotentialImpl,
        topology: Topology,
        system: openmm.System,
        atoms: list[int],
        forceGroup: int,
        interpolate: bool | str,
        returnInfo: bool = False,
        **args: Any,
    ) -> Any:
        if not isinstance(potential, _Potential):
            raise ValueError(
                f"The embedding {electrostatic.NAME!r} needs a potential whose name starts with "
                "'torchop', such as 'torchop-ani2x' in place of 'ani2x'."
            )
        return potential.createMixedSystem(
            topology, system, atoms, forceGroup, interpolate, electrostatic.NAME, returnInfo, **args
        )


class _Potential:
    """What all the potentials share: everything but making the force.

    A keyword of `MLPotential` is the default for each System that the potential makes.
    """

    make_force: Callable[..., TorchOpForce]
    # The keywords that `make_force` passes on.
    passed_on: tuple[str, ...] = ("device", "compile", "cuda_graph", "molecules")

    def __init__(self, name: str, defaults: dict[str, Any]) -> None:
        self.name = name
        self.defaults = self._known(defaults)

    def getSupportedEmbeddings(self) -> list[str]:
        return ["mechanical"]

    def createMixedSystem(
        self,
        topology: Topology,
        system: openmm.System,
        atoms: list[int],
        forceGroup: int,
        interpolate: bool | str,
        embedding: str,
        returnInfo: bool = False,
        **args: Any,
    ) -> Any:
        atoms = region_of(atoms, system)
        is_electrostatic = embedding == electrostatic.NAME
        is_scaled = interpolation.asks_for_scaling(interpolate)
        is_scaled |= is_electrostatic and bool(interpolate)
        for keyword in () if is_electrostatic else electrostatic.KEYWORDS:
            if (value := args.get(keyword)) is not None:
                _warn(
                    f"{keyword}={value!r} has no effect without embedding={electrostatic.NAME!r}."
                )
        # To interpolate, OpenMM-ML shows `addForces` an empty System in place of this one.
        args = self.defaults | args | {"_mm_system": system}
        is_nested = bool(interpolate) and not is_scaled
        mixed = embed_mechanically(self, topology, system, atoms, forceGroup, is_nested, args)
        if is_electrostatic:
            electrostatic.embed_electrostatically(mixed, args, _warn)
        elif kept := forces_left_whole(system):
            _warn(
                f"OpenMM-ML removes no terms from {' and '.join(kept)}, so those among the model's "
                "atoms count beside the model's own."
            )
        if is_scaled:
            interpolation.interpolate(mixed, _warn)
        info = {"system": mixed.system, "topology": mixed.topology, "oldToNew": mixed.old_to_new}
        return info if returnInfo else mixed.system

    def addForces(
        self,
        topology: Topology,
        system: openmm.System,
        atoms: Iterable[int] | None,
        forceGroup: int,
        _mm_system: openmm.System | None = None,
        **args: Any,
    ) -> None:
        everything = list(topology.atoms())
        particles = list(range(len(everything)) if atoms is None else atoms)
        if not particles:
            raise ValueError("The list of atoms is empty. A model needs at least one atom.")
        periodic = self.is_periodic(topology, _mm_system or system)
        keywords = self.defaults | self._known(args)
        options = {key: value for key, value in keywords.items() if key not in _EMBEDDING_KEYWORDS}
        force = self.make_force([everything[index] for index in particles], periodic, **options)
        force.setForceGroup(forceGroup)
        force.setUsesPeriodicBoundaryConditions(periodic)
        if atoms is not None:
            force.setParticles(particles)
        if system.getNumParticles() == 0:
            # The embedding keeps a deep copy of what is put in the empty System.
            own = force._cpp.getOwnModel()
            if (potential := own or registered(force.getOperatorName())) is not None:
                force._own(HandedOn(**vars(potential), original=own), replace=True)
        system.addForce(force)

    def is_periodic(self, topology: Topology, system: openmm.System) -> bool:
        has_box = topology.getPeriodicBoxVectors() is not None
        return has_box or bool(system.usesPeriodicBoundaryConditions())

    def _owning(
        self, adapter: Callable[..., str], *arguments: Any, **keywords: Any
    ) -> TorchOpForce:
        """Give a force that owns its model, which is then freed along with the System."""
        force = TorchOpForce("openmmml::" + re.sub(r"\W", "_", self.name))
        adapter(force, *arguments, **keywords)
        return force

    def _known(self, args: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords that `make_force` or the embedding takes.

        The stock potentials ignore the others, and scripts rely on it. So only one that looks like
        a typing mistake is an error.
        """
        parameters = inspect.signature(self.make_force).parameters.values()
        known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        known += (*self.passed_on, *_EMBEDDING_KEYWORDS)
        for keyword in sorted(set(args) - set(known)):
            if keyword in _TOTALS:
                self._if_used(keyword, args[keyword], lambda: False)
            elif keyword in _MIXING_KEYWORDS:
                _warn(
                    f"{keyword}={args[keyword]!r} has no effect here. Pass it to createMixedSystem."
                )
            elif close := difflib.get_close_matches(keyword, known, 1, 0.8):
                raise TypeError(f"{self.name} has no keyword {keyword!r}. Use {close[0]!r}.")
            else:
                self._warn_ignored(keyword, args[keyword])
        return {keyword: value for keyword, value in args.items() if keyword in known}

    def _if_used(self, keyword: str, value: Any, is_used: Callable[[], bool]) -> Any:
        """Return a charge or multiplicity, or warn and return its default if it has no use."""
        values = several(keyword, value)
        totals = [total_of(keyword, each) for each in ([value] if values is None else values)]
        if all(is_about(total, _TOTALS[keyword]) for total in totals) or is_used():
            return value
        self._warn_ignored(keyword, value)
        return _TOTALS[keyword]

    def _warn_ignored(self, keyword: str, value: Any) -> None:
        _warn(f"{keyword}={value!r} has no effect on {self.name}.")

    def _source(self, path: Any, published: Iterable[str]) -> Any:
        """Return the file if one is given, and else the model's name."""
        if path is None and self.name not in published:
            raise ValueError(f"Pass the file: MLPotential('{_PREFIX}{self.name}', modelPath=...).")
        return self.name if path is None else path


def _warn(message: str) -> None:
    """Warn at the user's line, however deep in OpenMM-ML this is."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals["__name__"].partition(".")[0] in _CALLERS:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _dtype(precision: str | None, dtype: torch.dtype | None) -> torch.dtype | None:
    """Join OpenMM-ML's keyword with the adapters'."""
    if precision is None:
        return dtype
    if precision not in _DTYPES:
        raise ValueError(f"precision is {precision!r}. It must be 'single' or 'double'.")
    if dtype not in (None, _DTYPES[precision]):
        raise ValueError(f"precision={precision!r} contradicts dtype={dtype}. Pass only one.")
    return _DTYPES[precision]


class AimNet2(_Potential, AIMNet2PotentialImpl):
    passed_on = (*_Potential.passed_on, "max_neighbors")

    def is_periodic(self, topology: Topology, system: openmm.System) -> bool:
        # The stock potential looks at the Topology alone.
        return topology.getPeriodicBoxVectors() is not None

    def make_force(
        self,
        atoms: list[Atom],
        periodic: bool,
        *,
        modelPath: Any = None,
        modelIndex: int = 0,
        charge: float = 0,
        multiplicity: float = 1,
        **options: Any,
    ) -> TorchOpForce:
        source = self._source(modelPath, self.KNOWN_MODELS)
        members = 4 if modelPath is None else 1
        if modelIndex not in range(members):
            raise ValueError(f"modelIndex is {modelIndex}. {source} has 0 to {members - 1}.")
        if modelPath is None:
            source = f"{self.KNOWN_MODELS[source]}_{modelIndex}"
        calculator = _aimnet2.load_aimnet2(source)
        options["multiplicity"] = self._if_used(
            "multiplicity", multiplicity, lambda: calculator.is_nse
        )
        return self._owning(models.register_aimnet2, calculator, atoms, charge=charge, **options)


class Mace(_Potential, MACEPotentialImpl):
    def make_force(
        self,
        atoms: list[Atom],
        periodic: bool,
        *,
        modelPath: Any = None,
        precision: str | None = None,
        dtype: torch.dtype | None = None,
        returnEnergyType: str | None = None,
        self_energies: bool | None = None,
        head: str | None = None,
        charge: float = 0,
        multiplicity: float = 1,
        **options: Any,
    ) -> TorchOpForce:
        dtype = _dtype(precision, dtype)
        if returnEnergyType not in (None, "interaction_energy", "energy"):
            raise ValueError(
                f"returnEnergyType is {returnEnergyType!r}. "
                "It must be 'interaction_energy' or 'energy'."
            )
        if self_energies is None:
            self_energies = returnEnergyType == "energy"
        elif returnEnergyType and self_energies != (returnEnergyType == "energy"):
            raise ValueError(
                f"returnEnergyType={returnEnergyType!r} contradicts "
                f"self_energies={self_energies}. Pass only one."
            )
        source = self._source(modelPath, self.KNOWN_MODELS)
        model = self._download() if modelPath is None else load_mace(source)
        if head is None:
            head = getattr(source, "head", None) or _mace.default_head(model)
        if head is None:
            # The stock potential takes the first, and scripts rely on it.
            head, *others = _mace.heads_of(model)
            _warn(f"The model has no default head, so {head!r} is used, not {others}. Pass head=.")
        for keyword, value in (("charge", charge), ("multiplicity", multiplicity)):
            is_used = functools.partial(_mace.takes_input, model, keyword)
            options[keyword] = self._if_used(keyword, value, is_used)
        options |= {"head": head, "self_energies": self_energies, "dtype": dtype}
        return self._owning(models.register_mace, model, atoms, **options)

    def _download(self) -> Any:
        loader, key, licence, _ = self.KNOWN_MODELS[self.name]
        model = load_foundation_model(loader, key)
        if licence is not None:
            logging.getLogger(__name__).warning(
                "%s comes under the %s licence, which rules out commercial use.", self.name, licence
            )
        return model


class TorchMdNet(_Potential, TorchMDNetPotentialImpl):
    def make_force(
        self,
        atoms: list[Atom],
        periodic: bool,
        *,
        modelPath: Any = None,
        lengthScale: float | None = None,
        length_unit: Any = None,
        energyScale: float | None = None,
        energy_unit: Any = None,
        charge: float | Iterable[float] = 0,
        coulomb_cutoff: Any = None,
        useCoulombCutoff: bool | None = None,
        remove_ref_energy: bool = True,
        batch: Sequence[int] | None = None,
        # Our list sizes itself, and graphs are on by default.
        max_num_neighbors: int | None = None,
        cudaGraphs: bool | None = None,
        **options: Any,
    ) -> TorchOpForce:
        if batch is not None:
            if options.get("molecules") is not None:
                raise ValueError("Pass either molecules or batch, not both.")
            labels = molecule_indices(batch)
            if any(labels) or isinstance(charge, list | tuple):
                options["molecules"] = labels
        for kind, given, scale, stock, size in (
            ("length", length_unit, lengthScale, 0.1, unit.nanometer),
            ("energy", energy_unit, energyScale, 96.4916, unit.kilojoule_per_mole),
        ):
            if given is not None and scale is not None:
                raise ValueError(f"Pass either {kind}_unit or {kind}Scale, not both.")
            options[f"{kind}_unit"] = _or(given, _or(scale, stock) * size)
        cutoff = None
        if _or(useCoulombCutoff, periodic):
            length = _or(coulomb_cutoff, 1.2)
            length = length if unit.is_quantity(length) else length * unit.nanometer
            cutoff = _torchmdnet.in_unit(length, options["length_unit"])
        model = _torchmdnet.load_torchmdnet(
            self._source(modelPath, self.KNOWN_MODELS),
            remove_ref_energy=remove_ref_energy,
            coulomb_cutoff=cutoff,
        )
        options["coulomb_cutoff"] = cutoff if _torchmdnet.has_coulomb(model) else None
        if coulomb_cutoff is not None and cutoff is None and _torchmdnet.has_coulomb(model):
            _warn(f"coulomb_cutoff={coulomb_cutoff} has no effect without useCoulombCutoff=True.")
        is_used = functools.partial(_torchmdnet.takes_charge, model)
        options["charge"] = self._if_used("charge", charge, is_used)
        return self._owning(models.register_torchmdnet, model, atoms, **options)


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value


class Ani(_Potential, ANIPotentialImpl):
    passed_on = (*_Potential.passed_on, "self_energies")

    def make_force(
        self,
        atoms: list[Atom],
        periodic: bool,
        *,
        modelPath: Any = None,
        modelIndex: int | None = None,
        precision: str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> TorchOpForce:
        dtype = _dtype(precision, dtype)
        if modelPath is None and self.name in _ANI:
            with calling_makers():
                model = getattr(import_makers("torchani.models", "ani"), _ANI[self.name])()
        else:
            model = _ani.load_model(self._source(modelPath, _ANI))
        if modelIndex is not None:
            members = len(model)
            if modelIndex not in range(-members, members):
                raise ValueError(f"modelIndex is {modelIndex}. The model has 0 to {members - 1}.")
            model = model[modelIndex] if members > 1 else model
        return self._owning(models.register_ani, model, atoms, dtype=dtype, **options)


class OwnModel(_Potential, MLPotentialImpl):
    """`MLPotential("torchop", model=...)` or `MLPotential("torchop", build=...)`.

    Args:
        model: Anything that `register` accepts, or the name of an operator.
        build: In place of `model`, a function that makes it from the atomic numbers of the atoms
            that it will see, link atoms included.
        keywords: Passed to `register`.
    """

    passed_on = tuple(inspect.signature(register).parameters)[2:]

    def __init__(
        self, model: Any = None, build: Callable[[list[int]], Any] | None = None, **keywords: Any
    ) -> None:
        if (model is None) == (build is None):
            raise TypeError("MLPotential('torchop') needs either model=... or build=..., not both.")
        # Here no stock potential has ignored a keyword, so any unknown one is an error.
        for_register = set(keywords) - set(_EMBEDDING_KEYWORDS)
        inspect.signature(register).bind("name", model, **dict.fromkeys(for_register))
        super().__init__("torchop", keywords)
        self.model = model
        self.build = build

    def make_force(self, atoms: list[Atom], periodic: bool, **keywords: Any) -> TorchOpForce:
        model = self.model if self.build is None else self.build(atomic_numbers_of(atoms))
        check_atoms(model, atoms)
        if not isinstance(model, str):
            return self._owning(register, model, **keywords)
        if keywords:
            raise TypeError(
                f"{model!r} is already an operator, so {sorted(keywords)} cannot apply. "
                "Pass them to register."
            )
        return TorchOpForce(model)
