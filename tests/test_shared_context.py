"""OpenMM's real CUDA platform on a stand-in driver, which counts what is made and freed."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import openmm
import pytest

from harness import run_python

SCRIPT = """
import ctypes, gc, json, torch
driver, *_ = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in {stand_ins}]
import openmm
for path in {plugins}:
    openmm.Platform.loadPluginLibrary(path)
from openmmtorchop import TorchOpForce, register
from harness import *

def model():
    return TorchOpForce(register("well", well, device="cpu", replace=True))

def nested():
    force = openmm.CustomCVForce("x")
    force.addCollectiveVariable("x", model())
    return force

def account(force):
    made = driver.countContextsMade()
    context = CUDA.context(system_of(8, force, soft_ions(8), box=2), lattice(2, 1))
    context.getIntegrator().step(2)
    held = driver.countHandles()
    del context
    gc.collect()
    return dict(
        own_contexts=driver.countContextsMade() - made,
        held=held,
        left=driver.countHandles(),
        current=driver.countCurrentContexts(),
    )

forces = dict(stock=external("x", 8), model=model(), nested=nested())
print(json.dumps({{name: account(force) for name, force in forces.items()}}))
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parent / "cpp" / "StandInDriver.cpp"
    # The driver also has the little that is needed of the other two, which only have to load.
    sources = {"libcuda.so.1": source, "libnvrtc.so.13": os.devnull, "libcufft.so.12": os.devnull}
    for name, file in sources.items():
        options = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{name}"]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *options, "-o", folder / name, "-x", "c++", file], check=True)
    if not Path(openmm.Platform.getDefaultPluginsDirectory(), "libOpenMMCUDA.so").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, f"openmm-cuda-13=={metadata.version('openmm')}"], check=True)
    return SCRIPT.format(
        stand_ins=[str(folder / name) for name in sources],
        plugins=[str(path) for path in folder.rglob("libOpenMMCUDA.so")],
    )


@pytest.mark.parametrize("share", ["1", "0"])
def test_only_systems_with_the_force_share_and_all_leave_nothing_behind(script, share):
    accounts = json.loads(run_python(script, OPENMM_TORCHOP_SHARE_CONTEXT=share))
    assert list(accounts) == ["stock", "model", "nested"]
    for name, account in accounts.items():
        assert account.pop("held") > 30
        own_contexts = int(name == "stock" or share == "0")
        assert account == {"own_contexts": own_contexts, "left": 0, "current": 0}, name
