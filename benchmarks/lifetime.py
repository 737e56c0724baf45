"""Make and drop CUDA Contexts, and report the whole GPU's memory. Run it alone on the GPU.

python benchmarks/lifetime.py [--contexts N]

The exit status is 1 if memory grows after the first ten.
"""

import argparse
import sys
import time

import numpy as np
import openmm
import torch

from openmmtorchop import TorchOpForce, register, unregister

SETTLED = 10
# The driver hands out memory in steps of 2 MiB.
SLACK_MIB = 4


def cycle() -> None:
    model = torch.nn.Sequential(torch.nn.Flatten(0), torch.nn.Linear(24, 1))
    system, nonbonded = openmm.System(), openmm.NonbondedForce()
    nonbonded.setNonbondedMethod(nonbonded.PME)
    for index in range(8):
        system.addParticle(12.0)
        nonbonded.addParticle(0.1 * (-1) ** index, 0.1, 0.1)
    force = TorchOpForce(register("bench::short_lived", model))
    system.addForce(nonbonded)
    system.addForce(force)
    integrator = openmm.VerletIntegrator(0.001)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("CUDA"))
    context.setPositions(np.random.default_rng(0).uniform(0, 2, (8, 3)))
    integrator.step(2)
    info = force.getExecutionInfo(context)
    if info.reasons:
        raise RuntimeError(f"the fast path is off:\n{info}")
    unregister("bench::short_lived")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, default=500)
    count = max(parser.parse_args().contexts, SETTLED)
    start, used = time.perf_counter(), {}
    for made in range(1, count + 1):
        cycle()
        if made in (1, SETTLED, count) or made % 100 == 0:
            free, total = torch.cuda.mem_get_info()
            used[made] = (total - free) / 2**20
            seconds = time.perf_counter() - start
            print(f"{made:>5} Contexts: {used[made]:.0f} MiB in use, {seconds:.0f} s")
    return int(used[count] > used[SETTLED] + SLACK_MIB)


if __name__ == "__main__":
    sys.exit(main())
