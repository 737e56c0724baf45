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

LOAD = """
import ctypes, gc, json, torch
driver, *_ = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in {stand_ins}]
import openmm
for path in {plugins}:
    openmm.Platform.loadPluginLibrary(path)
"""

ACCOUNT = """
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
"""

EACH_KIND = """
forces = dict(stock=external("x", 8), model=model(), nested=nested())
print(json.dumps({name: account(force) for name, force in forces.items()}))
"""

SWITCHING = """
import os

def count_redirections():
    "The words in the data of OpenMM's CUDA library that point into ours."
    with open("/proc/self/maps") as lines:
        maps = [line.split() for line in lines]
    def spans(name):
        found = [m[0] for m in maps if m[-1].endswith(name) and m[1] != "---p"]
        return [[int(bound, 16) for bound in span.split("-")] for span in found]
    data = b"".join(ctypes.string_at(a, b - a) for a, b in spans("libOpenMMCUDA.so"))
    words = np.frombuffer(data, np.uint64)
    return sum(int(((a <= words) & (words < b)).sum()) for a, b in spans("TorchOpCUDA.so"))

for share in "010":
    force = nested()
    os.environ["OPENMM_TORCHOP_SHARE_CONTEXT"] = share
    print(account(force)["own_contexts"], count_redirections() > 0)
"""

STREAMS = """
from concurrent.futures import ThreadPoolExecutor
driver.takeStream.restype = ctypes.c_long
forces = model(), nested(), external("x", 8)
contexts = [CUDA.context(system_of(8, f, soft_ions(8), box=2), lattice(2, 1)) for f in forces]

def stream_of(context, steps=1):
    context.getIntegrator().step(steps)
    driver.takeStream()
    context.getIntegrator().step(1)
    return driver.takeStream()

found = dict(in_turn=[stream_of(each) for each in contexts * 2])
with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b, ThreadPoolExecutor(1) as c:
    for _ in range(2):
        turns = zip((a, b, c), contexts)
        found["threads"] = [pool.submit(stream_of, each).result() for pool, each in turns]
    del turns
    contexts.pop(0)
    found["still"] = b.submit(stream_of, contexts[0], 10).result()
    found["alone"] = b.submit(stream_of, contexts[0], 1000).result()
del contexts
gc.collect()
print(json.dumps(found | dict(left=driver.countHandles())))
"""

COPIES = """
from concurrent.futures import ThreadPoolExecutor

def copies_of(context):
    "Count the copies on the default stream in a barostat's moves, a write and a read."
    checkpoint = context.createCheckpoint()
    context.getIntegrator().step(1)
    driver.takeDefaultCopies()
    context.getIntegrator().step(3)
    context.setPositions(lattice(2, 1.1))
    context.loadCheckpoint(checkpoint)
    assert context.createCheckpoint() == checkpoint
    return driver.takeDefaultCopies()

def under_pressure(force):
    system = system_of(8, force, soft_ions(8), openmm.MonteCarloBarostat(1, 300, 1), box=3)
    return CUDA.context(system, lattice(2, 1))

contexts = [under_pressure(force) for force in (model(), nested(), external("x", 8))]
found = dict(in_turn=[copies_of(each) for each in contexts])
with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b, ThreadPoolExecutor(1) as c:
    turns = zip((a, b, c), contexts)
    found["threads"] = [pool.submit(copies_of, each).result() for pool, each in turns]
print(json.dumps(found))
"""

STOCK = """
import json, openmm
from harness import *

def platforms():
    return map(openmm.Platform.getPlatform, range(openmm.Platform.getNumPlatforms()))

def observe():
    context = openmm.Context(system_of(8, external("x*y/z", 8)), openmm.VerletIntegrator(0.001))
    context.setPositions(lattice(2, 1))
    context.getIntegrator().step(2)
    chosen = context.getPlatform()
    return dict(
        platforms=[
            [p.getName(), int(p.this), *map(p.getPropertyDefaultValue, p.getPropertyNames())]
            for p in platforms()
        ],
        chosen=int(chosen.this),
        precision=chosen.getPropertyValue(context, "Precision"),
        results=repr((energy_of(context), positions_of(context).tolist())),
    )

for platform in platforms():
    if "Precision" in platform.getPropertyNames():
        platform.setPropertyDefaultValue("Precision", "mixed")
before = observe()
import openmmtorchop
print(json.dumps([before, observe()]))
"""


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Code that loads the CUDA platform on the stand-in driver."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parents[1] / "cpp" / "StandInDriver.cpp"
    # The driver also has the little that is needed of the other two, which only have to load.
    sources = {"libcuda.so.1": source, "libnvrtc.so.13": os.devnull, "libcufft.so.12": os.devnull}
    for name, file in sources.items():
        options = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{name}"]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *options, "-o", folder / name, "-x", "c++", file], check=True)
    if not Path(openmm.Platform.getDefaultPluginsDirectory(), "libOpenMMCUDA.so").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
        subprocess.run([*pip, f"openmm-cuda-13=={metadata.version('openmm')}"], check=True)
    return LOAD.format(
        stand_ins=[str(folder / name) for name in sources],
        plugins=[str(path) for path in folder.rglob("libOpenMMCUDA.so")],
    )


@pytest.mark.parametrize("share", ["1", "0"])
def test_only_systems_with_the_force_share_and_all_leave_nothing_behind(stand_in, share):
    accounts = json.loads(
        run_python(stand_in + ACCOUNT + EACH_KIND, OPENMM_TORCHOP_SHARE_CONTEXT=share)
    )
    assert list(accounts) == ["stock", "model", "nested"]
    for name, account in accounts.items():
        assert account.pop("held") > 30
        own_contexts = int(name == "stock" or share == "0")
        assert account == {"own_contexts": own_contexts, "left": 0, "current": 0}, name


def test_a_context_has_a_stream_of_its_own_only_while_other_threads_step(stand_in):
    """The default stream is 0, and -1 stands for several or for a non-blocking one."""
    found = json.loads(run_python(stand_in + ACCOUNT + STREAMS))
    plain, nested, stock = found.pop("threads")
    assert plain > 0 and nested > 0 and plain != nested and stock == 0
    assert found == {"in_turn": [0] * 6, "still": nested, "alone": 0, "left": 0}


def test_a_context_on_its_own_stream_copies_there_and_waits(stand_in):
    found = json.loads(run_python(stand_in + ACCOUNT + COPIES))
    plain, nested, stock = found["threads"]
    assert plain == nested == 0
    assert min(stock, *found["in_turn"]) > 10


def test_openmm_is_left_alone_until_sharing_is_switched_on(stand_in):
    output = run_python(stand_in + ACCOUNT + SWITCHING, OPENMM_TORCHOP_SHARE_CONTEXT="0")
    assert output.splitlines() == ["1 False", "0 True", "1 True"]


@pytest.mark.parametrize(
    "driver",
    [
        "stand-in",
        pytest.param("OpenCL", marks=pytest.mark.opencl),
        pytest.param("CUDA", marks=pytest.mark.cuda),
    ],
)
def test_importing_changes_no_platform_default_or_result_of_a_stock_system(driver, request):
    load = request.getfixturevalue("stand_in") if driver == "stand-in" else ""
    before, after = json.loads(run_python(load + STOCK).splitlines()[-1])
    assert before["precision"] == "mixed"
    assert after == before
