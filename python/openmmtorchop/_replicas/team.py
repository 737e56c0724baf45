"""The Contexts of a sampler: the Simulation's own, and copies that keep up with it."""

import contextlib
import copy
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any

import openmm
from openmm import app

from . import copies, placement, sameness, wrappers

# How long a thread may step before it looks whether it should stop.
_PATIENCE_SECONDS = 0.5
# It outlives a sampler, as the generator of the Context itself does.
_copies_made: weakref.WeakKeyDictionary[openmm.Context, int] = weakref.WeakKeyDictionary()


@dataclass
class Worker:
    """A Context, and OpenMM's object that puts it in each thermodynamic state."""

    simulation: app.Simulation
    states: Any
    steps_at_once: int = 1

    def step(self, steps: int, stopping: threading.Event) -> None:
        """Step in parts, since nothing stops a thread within `step`."""
        while steps > 0:
            if stopping.is_set():
                raise CancelledError
            part, start = min(steps, self.steps_at_once), time.perf_counter()
            self.simulation.integrator.step(part)
            # A GPU may only have queued the steps, so one quick part proves little.
            fitting = part * _PATIENCE_SECONDS / (time.perf_counter() - start)
            self.steps_at_once = max(1, min(int(fitting), max(4 * part, self.steps_at_once)))
            steps -= part


class Team:
    """The workers, and which of them each thread has."""

    devices: list[str | None]
    limit: int

    def __init__(self) -> None:
        self.original = Worker(None, None)
        self.workers: list[Worker] = []
        self.stopping = threading.Event()
        self._thread = threading.local()
        self._made_from: tuple[Any, ...] = ()

    @property
    def assigned(self) -> Worker | None:
        """The worker of this thread, if it runs replicas."""
        return getattr(self._thread, "worker", None)

    @contextlib.contextmanager
    def assigning(self, number: int) -> Iterator[None]:
        """Give this thread a worker, and keep it from the others."""
        self._thread.worker = worker = self.workers[number]
        others = [each.simulation for each in (self.original, *self.workers) if each is not worker]
        try:
            with wrappers.keeping_from(others):
                yield
        finally:
            del self._thread.worker

    def prepare(self, conformations: Sequence[openmm.State], iteration: int) -> None:
        """Make the copies, or bring them up to date."""
        own = self.original.simulation
        if not self.workers or self._made_from != self._source():
            # The old copies go first, to make room.
            self.workers = []
            try:
                self.workers = self._make_workers(conformations, iteration)
            finally:
                self.hand_back(conformations)
        copies.follow(own, [each.simulation for each in self.workers if each is not self.original])

    def hand_back(self, conformations: Sequence[openmm.State]) -> None:
        """Leave the last replica in the Simulation's own Context, as OpenMM's sampler does."""
        self.original.simulation.context.setState(conformations[-1])
        self._made_from = self._source()

    def _source(self) -> tuple[Any, ...]:
        context = self.original.simulation.context
        return context, wrappers.changes(context), self.original.states

    def _make_workers(self, conformations: Sequence[openmm.State], iteration: int) -> list[Worker]:
        own = self.original.simulation
        places = placement.place(own, self.devices, self.limit, len(conformations))
        if places != [None]:
            sameness.check_system(own)
            wrappers.watch(own)
        own_place = places.index(None) if None in places else None
        workers = []
        for number, device in enumerate(places):
            if number == own_place:
                workers.append(self.original)
                continue
            try:
                workers.append(self._copy(device, conformations[number], iteration))
            except Exception as error:
                error.add_note(
                    f"This was while making Context {number + 1} of {len(places)} for the "
                    f"replicas, and trying it on replica {number} in the first and the last state. "
                    "If memory ran out, pass a lower contextsPerDevice."
                )
                raise
        return workers

    def _copy(self, device: str | None, conformation: openmm.State, iteration: int) -> Worker:
        original, context = self.original, self.original.simulation.context
        # No copy repeats the noise of another, of one that it replaces, or of an earlier run.
        _copies_made[context] = _copies_made.get(context, 0) + 1
        salt = _copies_made[context], iteration, conformation.getStepCount() % 2**63
        simulation = copies.copy_of(original.simulation, device, salt)
        worker = Worker(simulation, copy.copy(original.states))
        worker.states.context = simulation.context
        # This also compiles the model, here where Ctrl-C can stop it.
        for state in {0, len(worker.states.states) - 1}:
            for each in (original, worker):
                each.simulation.context.setState(conformation)
                each.states.applyState(state)
            sameness.check_forces(context, simulation.context)
        return worker
