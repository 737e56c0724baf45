"""Time a change of per-particle values, until they are on the model's device.

python benchmarks/updates.py [--platform NAME] [--particles N] [--width N]
"""

import argparse
import statistics
import time

import numpy as np
import openmm
import torch
from torch import Tensor

from openmmtorchop import TorchOpForce, register


class Restraint(torch.nn.Module):
    """An update also looks for changes in the model, so this one has weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        layers = torch.nn.Linear(3, width), torch.nn.SiLU(), torch.nn.Linear(width, width)
        self.network = torch.nn.Sequential(*layers)

    def forward(self, positions: Tensor, sites: Tensor) -> Tensor:
        return self.network(positions - sites).square().sum()


def measure(platform: str, particles: int, width: int = 128, updates: int = 300) -> float:
    """Give the median time in µs, with a step between two updates."""
    random = np.random.default_rng(0)
    force = TorchOpForce("restraint")
    register(force, Restraint(width))
    force.addPerParticleParameter("sites", np.zeros((particles, 3)))
    system = openmm.System()
    for _ in range(particles):
        system.addParticle(12.0)
    system.addForce(force)
    integrator = openmm.VerletIntegrator(0.001)
    context = openmm.Context(system, integrator, openmm.Platform.getPlatform(platform))
    context.setPositions(random.random((particles, 3)))
    device = force.getExecutionInfo(context).device
    times = []
    for _ in range(updates):
        sites, start = random.random((particles, 3)), time.perf_counter()
        force.setPerParticleParameterValues("sites", sites)
        force.updateParametersInContext(context)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
        integrator.step(1)
    return 1e6 * statistics.median(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", default="CUDA" if torch.cuda.is_available() else "CPU")
    parser.add_argument("--particles", type=int, default=1000)
    parser.add_argument("--width", type=int, default=128, help="the weights are about its square")
    options = parser.parse_args()
    print(f"{measure(options.platform, options.particles, options.width):.0f} µs for an update")
