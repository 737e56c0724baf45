"""Thin wrappers around OpenMM's Python methods, for what its plugin interface does not offer.

None of them changes anything for a System without a TorchOpForce.
"""

import contextlib
import functools
import inspect
import locale
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import openmm
from openmm import unit

from openmmtorchop import _native
from openmmtorchop._errors import take_interrupt
from openmmtorchop._quiet import quiet

from . import host, lost_derivatives, periodicity, quantities, signals
from .force import TorchOpForce
from .xml import check_structure

_Kind = _native.Kind
_Method = Callable[..., Any]


def install() -> None:
    serializer = openmm.XmlSerializer
    loading_a_force = inspect.unwrap(serializer._deserializeForce).__code__
    _wrap(openmm.Context, "reinitialize", _rehearsed)
    # TorchOpActivity.h says what each kind changes.
    for integrator in ("Verlet", "LangevinMiddle", "Brownian"):
        _wrap(getattr(openmm, f"{integrator}Integrator"), "step", _stepping)
    _wrap(openmm.LocalEnergyMinimizer, "minimize", _minimizing)
    for name in ("__init__", "reinitialize"):
        _wrap(openmm.Context, name, _building)
    _wrap(openmm.System, "__copy__", _as(_Kind.COPYING))
    for name in ("_cloneSystem", "_cloneForce"):
        _wrap(serializer, name, _as(_Kind.COPYING))
    # A minimization reporter may save or load.
    for name in ("serializeSystem", "_serializeForce", "deserializeSystem", "_deserializeForce"):
        _wrap(serializer, name, _as(_Kind.PLAIN))

    for name in ("deserializeSystem", "_deserializeForce"):
        _wrap(serializer, name, _refusing_broken_xml)
    _wrap(openmm.Context, "setParameter", _checking_unit)

    # SWIG returns a bare Force for any type that it does not know.
    _wrap(openmm.System, "getForce", _casting)
    _wrap(openmm.ATMForce, "getForce", _casting)
    _wrap(openmm.CustomCVForce, "getCollectiveVariable", _casting)
    _wrap(serializer, "_deserializeForce", _casting)
    _wrap(serializer, "_cloneForce", _casting)
    _cast_under_way(loading_a_force)

    _wrap(openmm.OpenMMException, "__init__", _passing_interrupts)


def _wrap(owner: type, name: str, wrapper: Callable[[_Method], _Method]) -> None:
    method = getattr(owner, name)
    wrapped = functools.wraps(method)(wrapper(method))
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)


def _as(kind: Any) -> Callable[[_Method], _Method]:
    def wrapper(method: _Method) -> _Method:
        def call(*arguments: Any, **keywords: Any) -> Any:
            with _native.Activity(kind):
                return method(*arguments, **keywords)

        return call

    return wrapper


def _stepping(method: _Method) -> _Method:
    def call(integrator: Any, *arguments: Any, **keywords: Any) -> Any:
        with _native.Activity(_Kind.STEPPING, int(integrator.this)):
            return method(integrator, *arguments, **keywords)

    return call


def _building(method: _Method) -> _Method:
    def call(context: Any, *arguments: Any, **keywords: Any) -> Any:
        system = context.getSystem() if hasattr(context, "this") else next(iter(arguments), None)
        keeping = _keeping_locale() if _holds_force(system) else contextlib.nullcontext()
        with keeping, host.inheriting([]), _native.Activity(_Kind.BUILDING):
            method(context, *arguments, **keywords)
        if isinstance(system, openmm.System):
            context._torchop_contents = contents_of(system)
        if _holds_force(system):
            periodicity.check(context)
            lost_derivatives.check(context.getSystem())

    return call


def contents_of(system: openmm.System) -> dict[str, int]:
    """Count what may be added to a System without its Contexts taking notice."""
    return {"forces": system.getNumForces(), "constraints": system.getNumConstraints()}


@contextlib.contextmanager
def _keeping_locale() -> Iterator[None]:
    """PME on the OpenCL platform sets the C locale, in which Python reads text files as ASCII."""
    before = locale.setlocale(locale.LC_ALL)
    try:
        yield
    finally:
        if before != "C" and locale.setlocale(locale.LC_ALL) == "C":
            locale.setlocale(locale.LC_ALL, before)


def _minimizing(method: _Method) -> _Method:
    def call(context: Any, *arguments: Any, **keywords: Any) -> Any:
        is_context = isinstance(context, openmm.Context)
        bindings = _native.bindings_in(int(context.this)) if is_context else []
        with host.inheriting(bindings), _native.Activity(_Kind.MINIMIZING):
            return method(context, *arguments, **keywords)

    return call


def _casting(method: _Method) -> _Method:
    def call(*arguments: Any, **keywords: Any) -> Any:
        force = method(*arguments, **keywords)
        if type(force) is not openmm.Force or not TorchOpForce.isinstance(force):
            return force
        force = TorchOpForce.cast(force)
        if not force.thisown:
            force._owner = arguments[0]
        return force

    return call


def _cast_under_way(loading_a_force: CodeType) -> None:
    """Cast the result of a call that began before it was wrapped, as one that imports us does.

    Such a call has one step left at which Python runs: SWIG sets `this` on a new bare Force.
    """
    threads = {
        thread
        for thread, top in sys._current_frames().items()
        if any(frame.f_code is loading_a_force for frame, _ in traceback.walk_stack(top))
    }

    def set_attribute(force: Any, name: str, value: Any) -> None:
        object.__setattr__(force, name, value)
        thread = threading.get_ident()
        if thread in threads and sys._getframe(1).f_code is loading_a_force:
            threads.remove(thread)
            if TorchOpForce.isinstance(force):
                force.__class__ = TorchOpForce
                force._adopt(force)
            if not threads:
                with contextlib.suppress(AttributeError):
                    del openmm.Force.__setattr__

    if threads:
        openmm.Force.__setattr__ = set_attribute


def _refusing_broken_xml(method: _Method) -> _Method:
    """OpenMM's parser reads past the end of a text that was cut off, as large files can be."""

    def call(inputString: Any) -> Any:
        if isinstance(inputString, str) and "TorchOpForce" in inputString:
            check_structure(inputString)
        return method(inputString)

    return call


def _rehearsed(method: _Method) -> _Method:
    """A Context that fails to reinitialize is beyond use, so raise beforehand or afterwards."""

    def call(context: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _holds_force(context.getSystem()):
            return method(context, *arguments, **keywords)
        _native.rehearse_reinitialize(int(context.this))
        # The rehearsal has given the warnings, which a filter may turn into errors.
        with signals.deferred(), quiet():
            return method(context, *arguments, **keywords)

    return call


def _holds_force(system: Any) -> bool:
    return isinstance(system, openmm.System) and _native.holds_force(int(system.this))


def _checking_unit(method: _Method) -> _Method:
    def check(context: Any, name: str, value: unit.Quantity) -> None:
        for binding in _native.bindings_in(int(context.this)):
            if name in binding.setting.layout.parameters:
                quantities.check(binding.setting.name, binding.potential, name, value)

    def call(context: Any, name: str, value: Any) -> None:
        method(context, name, value)
        if unit.is_quantity(value):
            check(context, name, value)

    return call


def _passing_interrupts(method: _Method) -> _Method:
    """Let Ctrl-C through. SWIG makes an OpenMMException of whatever leaves C++."""

    def call(*arguments: Any) -> None:
        if (interrupt := take_interrupt()) is not None:
            raise interrupt
        method(*arguments)

    return call
