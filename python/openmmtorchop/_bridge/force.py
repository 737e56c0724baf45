"""The Python face of the C++ TorchOpForce."""

import contextlib
import copy
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self
from xml.sax.saxutils import escape

import numpy as np
import openmm
from openmm import unit

from openmmtorchop import _native
from openmmtorchop._errors import describe
from openmmtorchop._execution.binding import Binding
from openmmtorchop._execution.info import ExecutionInfo
from openmmtorchop._model.arrays import as_charges, as_cutoff
from openmmtorchop._model.names import qualify
from openmmtorchop._model.potential import Potential
from openmmtorchop._model.registry import registered, resolve

from . import particle_values, quantities

_EMPTY_FORCE = """<Force type="TorchOpForce" version="1" operator="{}" name="TorchOpForce"
forceGroup="0" usesPeriodic="0" embedModel="1"><Particles/><GlobalParameters/>
<EnergyParameterDerivatives/><Model/></Force>"""


class TorchOpForce(openmm.Force):  # type: ignore[misc]
    """A force that a torch operator computes.

    Args:
        name: What `register` returned, or the name of any other operator in the dispatcher. It is
            looked up when a Context is made, unless `register` has given this force a model.
    """

    # All state is in C++. `_owner` keeps alive the System or force that a wrapper came from.
    _LINKS = ("this", "_handle", "_owner")

    def __init__(self, name: str) -> None:
        if not qualify(name).partition("::")[2]:
            raise ValueError(f"the operator's name is empty: {name!r}")
        # Only SWIG can make a wrapper that OpenMM accepts, and deserializing has it make one.
        xml = _EMPTY_FORCE.format(escape(qualify(name), {'"': "&quot;"}))
        with _native.Activity(_native.Kind.BUILDING):
            self._adopt(openmm._openmm.XmlSerializer__deserializeForce(xml))

    def __setstate__(self, xml: str) -> None:
        self._adopt(openmm.XmlSerializer.deserialize(xml))

    def __copy__(self) -> Self:
        duplicate = openmm.XmlSerializer.clone(self)
        duplicate.__class__ = type(self)
        others = {key: value for key, value in vars(self).items() if key not in self._LINKS}
        vars(duplicate).update(copy.deepcopy(others))
        return duplicate  # type: ignore[no-any-return]

    def _adopt(self, force: openmm.Force) -> None:
        self.this = force.this  # type: ignore[misc]
        self._handle = _native.handle_of(int(force.this))

    @property
    def _cpp(self) -> Any:
        return self._handle.get()

    def _own(self, potential: Potential, replace: bool) -> None:
        if not replace and self._cpp.getOwnModel() is not None:
            raise ValueError(
                f"the force '{self.getOperatorName()}' already owns a model; pass replace=True"
            )
        self._cpp.setOwnModel(potential)

    @staticmethod
    def isinstance(force: Any) -> bool:
        """Tell whether a force is a TorchOpForce, whatever the class of its wrapper."""
        return isinstance(force, openmm.Force) and _native.handle_of(int(force.this)) is not None

    @staticmethod
    def cast(force: Any) -> "TorchOpForce":
        """Give the same force as a TorchOpForce."""
        if isinstance(force, TorchOpForce):
            return force
        if not TorchOpForce.isinstance(force):
            raise TypeError(f"a {type(force).__name__} is not a TorchOpForce")
        wrapper = object.__new__(TorchOpForce)
        wrapper._adopt(force)
        return wrapper

    def getOperatorName(self) -> str:
        """Get the qualified name of the operator."""
        return str(self._cpp.getOperatorName())

    def getModel(self) -> Any:
        """Get the model that a new Context would run. A loaded or copied force has its own."""
        with _naming_errors(self.getOperatorName()):
            return (self._cpp.getOwnModel() or resolve(self.getOperatorName())).model

    def setUsesPeriodicBoundaryConditions(self, periodic: bool) -> None:
        """Set whether the model is periodic, and so is given `box` and periodic `neighbors`."""
        self._cpp.setUsesPeriodicBoundaryConditions(bool(periodic))

    def setParticles(self, particles: Iterable[int]) -> None:
        """Set the particles that the model sees, in that order. An empty list means all."""
        self._cpp.setParticles(_indices(particles))

    def getParticles(self) -> list[int]:
        """Get the particles that the model sees. An empty list means all."""
        return list(self._cpp.getParticles())

    def addGlobalParameter(self, name: str, defaultValue: Any) -> int:
        """Add a Context parameter, which goes to the model's argument of that name."""
        index = int(self._cpp.addGlobalParameter(name, quantities.in_openmm_units(defaultValue)))
        self._check_unit(name, defaultValue)
        return index

    def getNumGlobalParameters(self) -> int:
        """Get the number of global parameters."""
        return int(self._cpp.getNumGlobalParameters())

    def getGlobalParameterName(self, index: int) -> str:
        """Get the name of a global parameter."""
        return str(self._cpp.getGlobalParameterName(index))

    def setGlobalParameterName(self, index: int, name: str) -> None:
        """Set the name of a global parameter."""
        self._cpp.setGlobalParameterName(index, name)

    def getGlobalParameterDefaultValue(self, index: int) -> float:
        """Get the value that a global parameter has in a new Context."""
        return float(self._cpp.getGlobalParameterDefaultValue(index))

    def setGlobalParameterDefaultValue(self, index: int, defaultValue: Any) -> None:
        """Set the value that a global parameter has in a new Context."""
        self._cpp.setGlobalParameterDefaultValue(index, quantities.in_openmm_units(defaultValue))
        self._check_unit(self.getGlobalParameterName(index), defaultValue)

    def _check_unit(self, parameter: str, value: Any) -> None:
        if not unit.is_quantity(value):
            return
        name = self.getOperatorName()
        if (potential := self._cpp.getOwnModel() or registered(name)) is None:
            quantities.check_later(name, self._handle, parameter, value)
        else:
            quantities.check(name, potential, parameter, value)

    def addEnergyParameterDerivative(self, name: str) -> None:
        """Ask for the derivative of the energy with respect to a global parameter."""
        self._cpp.addEnergyParameterDerivative(name)

    def getNumEnergyParameterDerivatives(self) -> int:
        """Get the number of parameter derivatives."""
        return int(self._cpp.getNumEnergyParameterDerivatives())

    def getEnergyParameterDerivativeName(self, index: int) -> str:
        """Get the name of the parameter of a derivative."""
        return str(self._cpp.getEnergyParameterDerivativeName(index))

    def setScaleParameter(self, name: str) -> None:
        """Multiply the force by one of its global parameters, which the model is then not given."""
        self._cpp.setScaleParameter(name)

    def getScaleParameter(self) -> str:
        """Get the name of the parameter that multiplies the force. It is empty for none."""
        return str(self._cpp.getScaleParameter())

    def addPerParticleParameter(self, name: str, values: Any) -> int:
        """Give the model's argument of that name a tensor with a row for each of its particles.

        Integers and booleans keep their type, and other numbers get the model's.
        """
        parameter, largest = particle_values.to_parameter(name, values)
        index = int(self._cpp.addPerParticleParameter(parameter))
        self._check_unit(name, largest)
        return index

    def getNumPerParticleParameters(self) -> int:
        """Get the number of per-particle parameters."""
        return int(self._cpp.getNumPerParticleParameters())

    def getPerParticleParameterName(self, index: int) -> str:
        """Get the name of a per-particle parameter."""
        return str(self._cpp.getPerParticleParameter(index).name)

    def getPerParticleParameterValues(self, name: str) -> np.ndarray:
        """Get a copy of a per-particle parameter's values."""
        return particle_values.values_of(self._per_particle(name))

    def setPerParticleParameterValues(self, name: str, values: Any) -> None:
        """Replace them. `updateParametersInContext` takes them to a Context."""
        parameter, largest = particle_values.to_parameter(name, values, self._per_particle(name))
        self._cpp.setPerParticleParameter(parameter)
        self._check_unit(name, largest)

    def _per_particle(self, name: str) -> Any:
        if not isinstance(name, str):
            raise TypeError(
                f"a per-particle parameter goes by its name, not by {name!r}. "
                "getPerParticleParameterName gives the name for an index"
            )
        return self._cpp.getPerParticleParameter(self._cpp.getPerParticleParameterIndex(name))

    def setEnvironment(self, particles: Iterable[int], charges: Any, cutoff: Any) -> None:
        """Give the model's argument `environment` those of some other particles that are near.

        Args:
            particles: Indices in the System, none of which is among the model's own.
            charges: One for each of them, in elementary charges or as a Quantity.
            cutoff: In nm whatever the model's unit, or a Quantity.
        """
        array, reach = as_charges(charges), as_cutoff(cutoff)
        self._cpp.setEnvironment(_native.Environment(_indices(particles), array, reach))

    def getEnvironment(self) -> tuple[list[int], np.ndarray, float] | None:
        """Get the particles, their charges and the cutoff in nm, or None if there are none."""
        found = self._cpp.getEnvironment()
        return found and (found.particles, found.charges, found.cutoff)

    def setEmbedModel(self, embed: bool) -> None:
        """Set whether saved XML holds the model, which is the default, or only its name."""
        self._cpp.setEmbedModel(bool(embed))

    def getEmbedModel(self) -> bool:
        """Get whether saved XML holds the model."""
        return bool(self._cpp.getEmbedModel())

    def updateParametersInContext(self, context: openmm.Context) -> None:
        """Make a Context use the current weights, attributes, per-particle values and charges."""
        self._cpp.updateParametersInContext(_address(context))
        if self._is_rebound(context):
            warnings.warn(
                f"'{self.getOperatorName()}' has been registered anew since this Context was made. "
                "The Context keeps the old model until you call "
                "context.reinitialize(preserveState=True).",
                stacklevel=2,
            )

    def _is_rebound(self, context: openmm.Context) -> bool:
        latest = self._cpp.getOwnModel() or registered(self.getOperatorName())
        return latest is not None and not latest.is_like(self._binding(context).potential)

    def getExecutionInfo(self, context: openmm.Context) -> ExecutionInfo:
        """Get how the model runs in a Context. If need be, this evaluates and so compiles it."""
        binding = self._binding(context)
        for each in _native.bindings_in(_address(context)):
            each.stop_waiting()
        if not binding.is_prepared:
            try:
                context.getState(energy=True)
            except openmm.OpenMMException:
                if _can_evaluate(context):
                    raise
        return binding.info()

    def getOutputs(self, context: openmm.Context) -> dict[str, Any]:
        """Get the model's extra outputs at the current positions, on the CPU, in its own units."""
        return read_outputs(self._binding(context), context)

    def _binding(self, context: openmm.Context) -> Binding:
        binding: Binding = self._cpp.getBindings(_address(context))[0]
        return binding


def _indices(particles: Iterable[int]) -> list[int]:
    indices = [operator.index(particle) for particle in particles]
    if indices and abs(extreme := max(indices, key=abs)) >= 2**31:
        raise openmm.OpenMMException(f"TorchOpForce: particle index {extreme} is out of range")
    return indices


def forces_among(forces: Iterable[openmm.Force]) -> Iterator[TorchOpForce]:
    """Find them at any depth. Python cannot look into a nesting force that an ATMForce returns."""
    for force in forces:
        if isinstance(force, TorchOpForce):
            yield force
        elif isinstance(force, openmm.CustomCVForce):
            indices = range(force.getNumCollectiveVariables())
            yield from forces_among(map(force.getCollectiveVariable, indices))
        elif isinstance(force, openmm.ATMForce):
            yield from forces_among(map(force.getForce, range(force.getNumForces())))


def read_outputs(binding: Binding, context: openmm.Context) -> dict[str, Any]:
    passed = _native.read_inputs(_address(context), binding)
    with _naming_errors(binding.setting.name):
        return binding.extras(passed)


@contextlib.contextmanager
def _naming_errors(name: str) -> Iterator[None]:
    try:
        with _native.TextLocale():
            yield
    except Exception as error:
        raise openmm.OpenMMException(describe(name, error)) from None


def _address(context: openmm.Context) -> int:
    if not isinstance(context, openmm.Context):
        raise TypeError(f"expected an openmm.Context, not {type(context).__name__}")
    return int(context.this)


def _can_evaluate(context: openmm.Context) -> bool:
    """OpenMM does not say whether a Context has positions, but without them refuses even this."""
    try:
        context.getState(forces=True, groups=0)
    except openmm.OpenMMException:
        return False
    return True
