"""The model sees State positions, however OpenMM has reordered and wrapped them."""

import numpy as np
import openmm
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import (
    assert_same,
    lattice,
    plain,
    positions_of,
    results_of,
    soft_ions,
    system_of,
    water_box,
)

TRICLINIC = np.array([[1.9, 0, 0], [0.4, 1.8, 0], [-0.5, 0.3, 1.7]])


def in_group_one(force):
    force.setForceGroup(1)
    return force


def mirror(x):
    """Returns its input as the forces, so that a test can read what it was given."""
    return x.sum() * 0, x


def hot_ions(backend, *forces, box=2.4, side=4):
    """Identical particles, fast enough to cross the box within a few hundred steps."""
    count = side**3
    system = system_of(count, soft_ions(count), *forces, box=box)
    context = backend.context(system, lattice(side, box / side), openmm.VerletIntegrator(0.004))
    context.setVelocitiesToTemperature(3000, 1)
    return context


def test_tethered_ions(backend, force_of):
    """The model sees unwrapped positions in the System's order, while OpenMM reorders."""
    sites = lattice(6, 0.4)[:200] + 2.4 * np.random.default_rng(0).integers(-1, 2, (200, 3))
    # GPU platforms keep per-particle parameters in float32.
    sites = sites.astype(np.float32).astype(float)
    tether = openmm.CustomExternalForce("5*((x-x0)^2+(y-y0)^2+(z-z0)^2)")
    for name in ("x0", "y0", "z0"):
        tether.addPerParticleParameter(name)
    for index, site in enumerate(sites):
        tether.addParticle(index, site)
    anchors = torch.tensor(sites)
    model = in_group_one(force_of(lambda x: 5 * ((x - anchors) ** 2).sum()))
    context = backend.context(system_of(200, soft_ions(200), model, box=2.4), sites)
    context.setVelocitiesToTemperature(600, 1)
    # With no cutoff force in its System, the oracle is neither reordered nor wrapped.
    built_in = backend.context(system_of(200, tether))
    for _ in range(4):
        context.getIntegrator().step(250)
        built_in.setPositions(positions_of(context))
        assert_same(results_of(context, {1}), results_of(built_in), backend.tolerance)


def test_subset_of_triclinic_water(backend, force_of):
    """The model sees what getPositions gives, for molecules that start in other cells."""
    system, positions = water_box(TRICLINIC)
    random = np.random.default_rng(0)
    positions += np.repeat(random.integers(-3, 4, (len(positions) // 3, 3)), 3, 0) @ TRICLINIC
    subset = random.permutation(len(positions))[:40]
    system.addForce(in_group_one(force_of(mirror, particles=subset, dtype=torch.float64)))
    context = backend.context(system, positions, openmm.LangevinMiddleIntegrator(300, 5, 0.0005))
    for _ in range(5):
        context.getIntegrator().step(200)
        seen = results_of(context, {1})[1][subset]
        np.testing.assert_allclose(seen, positions_of(context)[subset], atol=2e-6)


def test_offsets_that_change_without_a_reorder(backend, force_of):
    context = hot_ions(backend, in_group_one(force_of(mirror, dtype=torch.float64)))

    def check():
        np.testing.assert_allclose(results_of(context, {1})[1], positions_of(context), atol=2e-6)

    context.getIntegrator().step(300)
    check()
    checkpoint = context.createCheckpoint()
    context.setPeriodicBoxVectors(*np.eye(3) * 2.5)
    check()
    context.loadCheckpoint(checkpoint)
    check()
    context.setPositions(positions_of(context) + 0.1)
    check()


def test_any_subset_under_reordering(route, force_of):
    @settings(max_examples=6)
    @given(st.lists(st.integers(0, 63), min_size=1, unique=True), st.integers(250, 600))
    def check(subset, steps):
        force = force_of(mirror, particles=subset, dtype=torch.float64, compile=False)
        context = hot_ions(route, in_group_one(force))
        context.getIntegrator().step(steps)
        expected = np.zeros((64, 3))
        expected[subset] = positions_of(context)[subset]
        np.testing.assert_allclose(results_of(context, {1})[1], expected, atol=2e-6)

    check()


def in_cv(force):
    outer = openmm.CustomCVForce("model + 0*ions")
    outer.addCollectiveVariable("model", force)
    # A cutoff force makes the inner Context reorder and wrap too.
    outer.addCollectiveVariable("ions", soft_ions(64))
    return outer


def in_atm(force):
    outer = openmm.ATMForce("u1")
    outer.addForce(force)
    for _ in range(64):
        outer.addParticle(openmm.Vec3(0.5, 0, 0))
    return outer


@pytest.mark.parametrize(
    ("nest", "shift"),
    [(in_cv, 0), (in_atm, 0.5), (lambda f: in_atm(in_cv(f)), 0.5), (lambda f: in_cv(in_cv(f)), 0)],
    ids=["cv", "atm", "cv in atm", "cv in cv"],
)
def test_nested_models_see_unwrapped_positions(route, force_of, nest, shift):
    model = force_of(lambda x: (x.sum() * 0, x / 10), dtype=torch.float64)
    context = hot_ions(route, in_group_one(nest(model)))
    for steps in [245] + [1] * 12 + [150]:
        context.getIntegrator().step(steps)
        expected = positions_of(context) + np.array([shift, 0, 0])
        np.testing.assert_allclose(10 * results_of(context, {1})[1], expected, atol=1e-4)
    assert (expected > 3).any()


@pytest.mark.parametrize(
    "nest",
    [lambda f: f, in_cv, in_atm, lambda f: in_atm(in_cv(f))],
    ids=["top", "cv", "atm", "cv in atm"],
)
def test_a_read_sees_the_present_state(route, force_of, nest):
    """No evaluation comes between a change and the read, so an inner Context is out of date."""

    def model(x, box, k):
        return {"energy": 0 * k * x.sum(), "x": x, "box": box, "k": k}

    def check():
        state, seen = context.getState(positions=True), force.getOutputs(context)
        np.testing.assert_allclose(seen["x"], 10 * positions_of(context)[subset], atol=2e-5)
        np.testing.assert_allclose(seen["box"], 10 * plain(state.getPeriodicBoxVectors(True)))
        assert seen["k"] == context.getParameter("k")

    subset = [40, 3, 63, 17, 0]
    options = {"dtype": torch.float64, "length_unit": "angstrom", "compile": False}
    force = force_of(model, periodic=True, particles=subset, parameters={"k": 2}, **options)
    context = hot_ions(route, nest(force))
    check()
    for steps in (249, 1, 1, 150):
        context.getIntegrator().step(steps)
        check()
    assert np.abs(positions_of(context)[subset] - 1.2).max() > 1.2
    checkpoint = context.createCheckpoint()
    context.setPeriodicBoxVectors(*np.diag([2.5, 2.6, 2.7]))
    context.setParameter("k", 3)
    check()
    context.setPositions(positions_of(context) + np.array([3, -4, 5]))
    check()
    context.loadCheckpoint(checkpoint)
    check()
    context.getSystem().setDefaultPeriodicBoxVectors(*1.3 * TRICLINIC)
    context.reinitialize(preserveState=True)
    context.setPeriodicBoxVectors(*1.3 * TRICLINIC)
    context.getIntegrator().step(260)
    check()


def test_a_read_sees_a_virtual_site(route, force_of):
    force = force_of(lambda x: {"energy": (x**2).sum(), "x": x}, particles=[2], compile=False)
    system = system_of(3, force)
    system.setParticleMass(2, 0)
    system.setVirtualSite(2, openmm.TwoParticleAverageSite(0, 1, 0.25, 0.75))
    context = route.context(system, np.eye(3))
    context.getIntegrator().step(20)
    expected = [0.25, 0.75] @ positions_of(context)[:2]
    np.testing.assert_allclose(force.getOutputs(context)["x"][0], expected, atol=1e-6)
