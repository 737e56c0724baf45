"""A TorchOpForce inside CustomCVForce and ATMForce."""

import threading

import numpy as np
import openmm
import pytest
from openmm import app

from harness import (
    TWO_POINTS,
    Network,
    assert_matches,
    assert_same,
    energy_of,
    external,
    points,
    positions_of,
    results_of,
    system_of,
    well,
)


def collective(expression, force):
    outer = openmm.CustomCVForce(expression)
    outer.addCollectiveVariable("cv", force)
    return outer


def test_custom_cv_keeps_options_and_the_fast_path(backend, force_of):
    """The inner clone keeps particles, units and offset, and takes up new weights."""
    model = Network()
    inner = force_of(model, particles=[3, 1], length_unit="angstrom", energy_offset=5)
    outer = collective("2*cv", inner)
    context = backend.evaluating(outer, points(4))
    for seed in (0, 1):
        context.getIntegrator().step(5)
        exact = Network(seed).double()
        assert_matches(context, lambda x, exact=exact: 2 * (exact(10 * x[[3, 1]]) + 5))
        assert 2 * outer.getCollectiveVariableValues(context)[0] == pytest.approx(
            energy_of(context)
        )
        info = outer.getCollectiveVariable(0).getExecutionInfo(context)
        assert (info.cuda_graph, info.shared_context) == (backend.is_cuda,) * 2
        model.load_state_dict(Network(1).state_dict())
        inner.updateParametersInContext(context)


def test_nesting_forces_side_by_side(route, force_of):
    """The first is set up while the second has no inner Context yet."""
    forces = [collective(f"{weight}*cv", force_of(well, compile=False)) for weight in (2, 3)]
    assert_matches(route.context(system_of(3, *forces), points(3)), lambda x: 5 * well(x))


def test_metadynamics(backend, force_of):
    """A model as the variable gives the surface that the same built-in force gives."""
    surfaces = []
    for force in (force_of(well), external("x^2+y^2+z^2", 2)):
        system = system_of(2, external("20*(x^2+y^2+z^2)", 2))
        variable = app.BiasVariable(force, 0, 3, 0.2, gridWidth=31)
        metadynamics = app.Metadynamics(system, [variable], 300, 5, 2, 10)
        properties = {"Precision": backend.precision} if backend.precision else {}
        simulation = app.Simulation(
            app.Topology(),
            system,
            openmm.VerletIntegrator(0.005),
            openmm.Platform.getPlatformByName(backend.name),
            properties,
        )
        simulation.context.setPositions(points(2) * 0.7)
        metadynamics.step(simulation, 100)
        surfaces.append(metadynamics.getFreeEnergy()._value)
    assert surfaces[1].min() < -2
    np.testing.assert_allclose(*surfaces, atol=1e-2)


def test_derivatives_through_nesting(backend, force_of):
    """A parameter that both forces use gets the sum of both derivatives."""
    inner = force_of(lambda x, lam: lam**2 * well(x), parameters={"lam": 0.5})
    inner.addEnergyParameterDerivative("lam")
    outer = collective("lam*cv", inner)
    outer.addGlobalParameter("lam", 0.5)
    outer.addEnergyParameterDerivative("lam")
    context = backend.evaluating(outer, TWO_POINTS)
    for forces in (True, True, False, False):
        state = context.getState(energy=True, forces=forces, parameterDerivatives=True)
        assert state.getPotentialEnergy()._value == pytest.approx(1.75)
        assert state.getEnergyParameterDerivatives()["lam"] == pytest.approx(10.5)


def test_a_derivative_within_an_alchemical_transfer_draws_a_warning(route, force_of):
    inner = force_of(lambda x, lam: lam * well(x), parameters={"lam": 0.5})
    inner.addEnergyParameterDerivative("lam")
    transfer = openmm.ATMForce("(u0 + u1) / 2")
    transfer.addForce(inner)
    for _ in TWO_POINTS:
        transfer.addParticle(openmm.Vec3(0, 0, 0))
    with pytest.warns(UserWarning, match=r"within an ATMForce.*\['lam'\] lack"):
        context = route.evaluating(transfer, TWO_POINTS)
    state = context.getState(energy=True, parameterDerivatives=True)
    assert state.getPotentialEnergy()._value == pytest.approx(7)
    assert not any(state.getEnergyParameterDerivatives().values())


def test_alchemical_transfer(backend, force_of):
    """The model sees both the plain and the displaced positions, as a built-in force does."""
    results = []
    for inner in (force_of(well), external("x^2+y^2+z^2", 2)):
        outer = openmm.ATMForce("0.75*u0 + 0.25*u1")
        outer.addForce(inner)
        outer.addParticle(openmm.Vec3(1, 0, 0))
        outer.addParticle(openmm.Vec3(0, 0, 0))
        context = backend.evaluating(outer, [[1, 0, 0], [0, 0, 0]])
        u1, u0, _ = outer.getPerturbationEnergy(context)
        assert (u0._value, u1._value) == pytest.approx((1, 4))
        context.getIntegrator().step(20)
        results.append(results_of(context))
        if not results[1:]:
            assert outer.getForce(0).getExecutionInfo(context).cuda_graph == backend.is_cuda
    assert_same(*results, backend.tolerance)


@pytest.mark.filterwarnings("error:.*cannot be pickled")
def test_nesting_never_pickles(route, force_of):
    """OpenMM clones nested forces through XML, which must not need the model's bytes."""

    class Locked(Network):
        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

        def __reduce_ex__(self, protocol):
            raise AssertionError("the model was pickled")

    outer = collective("2*cv", collective("3*cv", force_of(Locked())))
    context = route.evaluating(outer, points(3))
    context.reinitialize(preserveState=True)
    exact = Network().double()
    assert_matches(context, lambda x: 6 * exact(x))
    assert np.isfinite(positions_of(context)).all()
