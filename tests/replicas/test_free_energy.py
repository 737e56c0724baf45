"""The example of an MM-to-ML correction: as written, and on a molecule with a known answer."""

import importlib
import math
import random
import re
from pathlib import Path

import numpy as np
import openmm
import pytest
import torch
from openmm import app

from ani_weights import trained_ani1x
from harness import run_python

pytestmark = pytest.mark.models

EXAMPLES = Path(__file__).parents[2] / "examples"
KT = 0.0083144626 * 300
PLATFORMS = ["CPU", pytest.param("CUDA", marks=pytest.mark.cuda)]
# As large as ANI's self energies.
OFFSET = -1.3e6


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("ml_correction")


def morse(r):
    return 400 * (1 - torch.exp(-17 * (r - 0.097))) ** 2


def bend(cosine):
    return 90 * (cosine + 0.3) ** 2


def water(x):
    bonds = x[1:] - x[0]
    lengths = bonds.norm(dim=1)
    return morse(lengths).sum() + bend(bonds.prod(0).sum() / lengths.prod())


def free_energy_of_water(stretch, bend):
    """The bonds and the angle are independent, so each is one integral."""
    r = torch.linspace(0.06, 0.16, 2001, dtype=torch.float64)
    cosine = torch.linspace(-1, 1, 2001, dtype=torch.float64)
    radial, angular = (r**2 * (-stretch(r) / KT).exp()).sum(), (-bend(cosine) / KT).exp().sum()
    return -KT * math.log(radial**2 * angular)


def save_water(folder):
    """Flexible TIP3P at one end, and `water` at the other."""
    from openmmml import MLPotential

    topology = app.Topology()
    residue = topology.addResidue("HOH", topology.addChain())
    for name in ("O", "H1", "H2"):
        topology.addAtom(name, app.Element.getBySymbol(name[0]), residue)
    topology.createStandardBonds()
    system = app.ForceField("tip3p.xml").createSystem(topology, rigidWater=False)
    potential = MLPotential("torchop", model=water, energy_offset=OFFSET)
    system = potential.createMixedSystem(topology, system, [0, 1, 2], interpolate="scaled")
    folder.mkdir()
    (folder / "system.xml").write_text(openmm.XmlSerializer.serialize(system))
    angstroms = [[0, 0, 0], [0.957, 0, 0], [-0.24, 0.927, 0]]
    app.PDBFile.writeFile(topology, angstroms, str(folder / "start.pdb"))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_both_samplers_find_the_known_correction(example, platform, tmp_path, monkeypatch):
    random.seed(0)
    # Three atoms need much friction to forget their energy between two exchanges.
    monkeypatch.setattr(
        example, "make_integrator", lambda: openmm.LangevinMiddleIntegrator(300, 200, 0.001)
    )
    tip3p = free_energy_of_water(
        lambda r: 0.5 * 462750.4 * (r - 0.09572) ** 2,
        lambda cosine: 0.5 * 836.8 * (cosine.acos() - 1.82421813418) ** 2,
    )
    exact = free_energy_of_water(morse, bend) - tip3p
    found = []
    for sampler in ("concurrent", "stock"):
        save_water(tmp_path / sampler)
        arguments = f"--windows 3 --steps 8 --iterations 120 --sampler {sampler}"
        options = example.parse_options([*arguments.split(), "--platform", platform])
        example.sample(tmp_path / sampler, options)
        found.append(example.estimate(example.read_samples(tmp_path / sampler)))
        assert found[-1].error < abs(exact) / 6
        assert found[-1].value - OFFSET == pytest.approx(exact, abs=4.5 * found[-1].error)
    ours, stock = found
    assert ours.value == pytest.approx(stock.value, abs=4.5 * math.hypot(ours.error, stock.error))


def test_the_error_allows_for_samples_that_repeat(example):
    """Three springs that stiffen fourfold change the free energy by 3/2 kT ln 4."""
    stiffness, generator = np.array([1.0, 2.0, 4.0]), np.random.default_rng(0)
    windows = generator.permuted(np.tile(np.arange(3), (100, 1)), axis=1)
    squares = generator.chisquare(3, (100, 3)) / stiffness[windows]
    energies = 0.5 * squares[..., None] * stiffness
    once = example.estimate(example.Samples(energies, windows))
    repeated = example.estimate(example.Samples(energies.repeat(5, 0), windows.repeat(5, 0)))
    assert once.value == pytest.approx(1.5 * KT * math.log(4), abs=3 * once.error)
    assert repeated.error == pytest.approx(once.error, rel=0.3)


def exchange_stuck_replicas(generator, count=6, iterations=60):
    """Sample x^2 / 2 + lambda (x + shift), where each replica keeps a random shift throughout."""
    lambdas, shifts = np.linspace(0, 1, count), generator.normal(size=count)
    now, energies, windows = np.arange(count), [], []
    for _ in range(iterations):
        x = generator.normal(-lambdas[now])
        u = (x**2 / 2)[:, None] + np.outer(x + shifts, lambdas)
        energies.append(u)
        windows.append(now.copy())
        for i, j in generator.integers(count, size=(count**2, 2)):
            change = u[i, now[j]] + u[j, now[i]] - u[i, now[i]] - u[j, now[j]]
            if generator.exponential() > change:
                now[[i, j]] = now[[j, i]]
    return np.array(energies), np.array(windows)


def test_the_error_allows_for_replicas_that_keep_their_conformation(example):
    """The error is as large as the scatter between independent runs."""
    generator = np.random.default_rng(0)
    runs = [example.Samples(*exchange_stuck_replicas(generator)) for _ in range(40)]
    values, errors = np.array([example.estimate(run)[:2] for run in runs]).T
    assert errors.mean() == pytest.approx(values.std(ddof=1), rel=0.3)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_it_runs_and_continues_with_trained_ani(platform, tmp_path):
    torch.save(trained_ani1x(), tmp_path / "ani1x.pt")
    arguments = f"--platform {platform} --model ani1x.pt --box-size 2 --minimization 10 --steps 1"
    code = f"""
        import os, runpy, sys
        sys.path.insert(0, {str(EXAMPLES)!r})
        def run(more):
            sys.argv[1:] = {arguments!r}.split() + more.split()
            runpy.run_module("ml_correction", run_name="__main__")
        try:
            run("--box-size 1.5")
        except Exception as error:
            print(error)
        run("--windows 2 --iterations 10")
        os.remove("ani1x.pt")
        run("--windows 2 --iterations 12")
        try:
            run("--windows 3")
        except SystemExit as error:
            print(error)
    """
    output = run_python(code, tmp_path)
    for name in ("water", "vacuum"):
        assert re.findall(rf"{name}: iteration (\d+)", output) == [str(i) for i in range(1, 13)]
    legs = np.array(re.findall(r"MM to ML in \w+: (\S+)", output), dtype=float).reshape(2, 2)
    # The ligand's self energies are nearly all of each leg, and none of their difference.
    np.testing.assert_allclose(legs, -1.30e6, rtol=0.01)
    corrections = np.array(re.findall(r"hydration free energy: (\S+)", output), dtype=float)
    np.testing.assert_allclose(corrections, legs[:, 0] - legs[:, 1], atol=0.02)
    assert np.abs(corrections).max() < 100
    assert "cutoff" in output and "too little to trust" in output
    assert "--windows 2. Pass that" in output
    assert (tmp_path / "ml_correction/convergence.png").read_bytes().startswith(b"\x89PNG")
