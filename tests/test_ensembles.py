"""Replicas on existing engines. The processes are real, and talk over loopback."""

import math
import multiprocessing
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import openmm
import pytest
from openmm import app

from harness import REFERENCE, Network, energy_of, oracle, points, system_of, well

EXAMPLES = Path(__file__).parents[1] / "examples"
KT = 0.0083144626 * 300


def test_replica_exchange_sampler(route, force_of, tmp_path):
    """Springs that stiffen fourfold change the free energy by 3/2 kT ln 4 for each particle."""
    random.seed(0)
    lambdas = [0.0, 0.2, 0.5, 1.0]
    force = force_of(lambda x, lam: 250 * (1 + 3 * lam) * well(x), parameters={"lam": 0})
    system = system_of(2, force)
    steps = []

    def record(sampler):
        energies = [[energy._value / KT for energy in row] for row in sampler.replicaStateEnergy]
        by_state = np.array(energies)[np.argsort(sampler.replicaStateIndex)]
        steps.append(np.exp(np.diag(by_state)[:-1] - np.diag(by_state, 1)))

    for resume in (False, True):
        integrator = openmm.LangevinMiddleIntegrator(300, 10, 0.03)
        integrator.setRandomNumberSeed(1 + resume)
        platform = openmm.Platform.getPlatformByName(route.name)
        simulation = app.Simulation(app.Topology(), system, integrator, platform)
        simulation.context.setPositions(points(2) / 10)
        sampler = app.ReplicaExchangeSampler([{"lam": lam} for lam in lambdas], simulation, 12)
        reporter = app.ReplicaExchangeReporter(
            str(tmp_path), 10, sampler, checkpoints=True, resume=resume
        )
        assert sampler.currentIteration == 150 * resume
        sampler.reporters += [reporter, record]
        sampler.simulate(150)
        system = openmm.XmlSerializer.deserialize(openmm.XmlSerializer.serialize(system))

    blocks = -np.log(np.reshape(steps, (10, -1, 3)).mean(1)).sum(1)
    error = blocks.std(ddof=1) / math.sqrt(len(blocks))
    assert error < 0.15
    assert blocks.mean() == pytest.approx(3 * math.log(4), abs=4 * error)


@pytest.mark.engines
def test_openmmtools_under_mpi(tmp_path):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    local = {"HYDRA_IFACE": "lo", "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    for first, last in [(0, 100), (100, 250)]:
        script = [sys.executable, EXAMPLES / "replica_exchange_mpi.py", "--iterations", str(last)]
        result = subprocess.run(
            [mpiexec, "-n", "2", *script],
            cwd=tmp_path,
            env={**os.environ, **local, "HDF5_USE_FILE_LOCKING": "FALSE"},
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert f"Iterations {first} to {last} on 2 ranks" in result.stdout
    value, error = map(float, re.search(r"kT: (\S+) \+- ([\d.]+)", result.stdout).groups())
    assert error < 0.15
    assert value == pytest.approx(3 * math.log(4), abs=4.5 * error)


def energy_on_worker(backend, system, seed):
    context = backend.context(system, points(5, seed))
    return energy_of(context), system.getForce(0).getExecutionInfo(context).compiled


def assert_right(results, compiled):
    for seed, result in enumerate(results):
        assert result == (pytest.approx(oracle(Network(), points(5, seed))[0], rel=1e-5), compiled)


def test_spawned_workers_share_an_empty_compile_cache(route, force_of, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    compiled = route.name != "OpenCL"
    network = Network()
    system = system_of(5, force_of(lambda x: network(x), compile=compiled))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(energy_on_worker, [route] * 4, [system] * 4, range(4))
        assert_right(results, compiled)
    assert bool(list(tmp_path.rglob("*.py"))) == compiled


@pytest.mark.engines
def test_dask_workers(force_of):
    from distributed import Client, LocalCluster

    system = system_of(5, force_of(Network()))
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        futures = [client.submit(energy_on_worker, REFERENCE, system, seed) for seed in range(4)]
        assert_right(client.gather(futures), False)


@pytest.mark.engines
def test_dask_example():
    command = [sys.executable, EXAMPLES / "dask_workers.py"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=400, check=True).stdout
    energies = [float(value) for value in re.findall(r"^(\d+) kJ/mol", output, re.MULTILINE)]
    assert len(set(energies)) > 1
    assert np.mean(energies) == pytest.approx(150 * KT, rel=0.15)
