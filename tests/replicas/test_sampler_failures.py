"""A failure or Ctrl-C leaves the sampler as it was after its last iteration."""

import os
import signal
import threading

import numpy as np
import openmm
import pytest

from harness import (
    external,
    points,
    system_of,
)
from openmmtorchop import ReplicaExchangeSampler
from sampler_cases import (
    EAGER,
    LADDER,
    energies_in,
    expected_energies,
    positions_in,
    simulation_of,
    springs,
)


def snapshot(sampler):
    return (
        sampler.currentIteration,
        positions_in(sampler).tolist(),
        energies_in(sampler).tolist(),
        sampler.replicaStateIndex[:],
        sampler._previousReplicaStateIndex[:],
        sampler.simulation.currentStep,
    )


@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_replica_that_fails_loses_nothing(threaded, on_springs, fault):
    def model(x, lam):
        if fault == "raises" and x.abs().max() > 5:
            raise RuntimeError("out of range")
        return springs(x, lam) + (6 - x.abs().max()).sqrt() * 0

    options = EAGER if fault == "raises" else {}
    sampler = ReplicaExchangeSampler(LADDER, on_springs(threaded, model=model, **options), 4)
    sampler.simulate(2)
    context, sound = sampler.simulation.context, sampler.replicaConformation[2]
    context.setPositions(points(2) + 10)
    sampler.replicaConformation[2] = context.getState(positions=True, velocities=True)
    context.setState(sound)
    before = snapshot(sampler)
    with pytest.raises(openmm.OpenMMException, match=r"out of range|finite|NaN") as caught:
        sampler.simulate(3)
    assert f"replica 2, in state {sampler.replicaStateIndex[2]}" in caught.value.__notes__[0]
    assert snapshot(sampler) == before
    sampler.replicaConformation[2] = sound
    sampler.simulate(1)
    assert sampler.currentIteration == 3
    np.testing.assert_allclose(energies_in(sampler), expected_energies(sampler), rtol=1e-4)


def test_a_replica_that_fails_as_its_context_is_made_is_named(on_springs):
    def model(x, lam):
        return springs(x, lam) + (6 - x.abs().max()).sqrt() * 0

    sampler = ReplicaExchangeSampler(LADDER, on_springs(model=model), 4, contextsPerDevice=2)
    sampler.simulation.context.setPositions(points(2) + 10)
    sampler.replicaConformation[1] = sampler.simulation.context.getState(positions=True)
    with pytest.raises(openmm.OpenMMException, match=r"finite|NaN") as caught:
        sampler.simulate(1)
    assert "trying it on replica 1" in caught.value.__notes__[0]


def test_an_energy_that_is_not_a_number_is_not_exchanged():
    force = external("x^2 + sqrt(0.9 - lam)", 2)
    force.addGlobalParameter("lam", 0)
    sampler = ReplicaExchangeSampler(LADDER, simulation_of(system_of(2, force)), 1)
    with pytest.raises(openmm.OpenMMException, match="energy in state 3 is nan"):
        sampler.simulate(1)
    assert sampler.currentIteration == 0


@pytest.fixture
def terminal():
    """A job in the background starts with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_endless_steps_and_loses_nothing(threaded, on_springs, terminal):
    sampler = ReplicaExchangeSampler(LADDER, on_springs(threaded), 2)
    sampler.simulate(1)
    before, threads = snapshot(sampler), threading.active_count()
    sampler.stepsPerIteration = 10**9
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        sampler.simulate(1)
    timer.join()
    assert (snapshot(sampler), threading.active_count()) == (before, threads)
    sampler.stepsPerIteration = 2
    sampler.simulate(1)
    assert [each.getStepCount() for each in sampler.replicaConformation] == [4] * 4


def test_ctrl_c_lets_the_reporters_finish(on_springs, terminal):
    sampler, seen = ReplicaExchangeSampler(LADDER, on_springs(), 2), []
    sampler.reporters += [lambda _: signal.raise_signal(signal.SIGINT), seen.append]
    with pytest.raises(KeyboardInterrupt):
        sampler.simulate(5)
    assert (seen, sampler.currentIteration) == ([sampler], 1)
