"""Time a published model's adapter or glue against its makers' calculator, on about 200 atoms.

python benchmarks/published.py [--platform CUDA] [--eager] [--scene water] MODEL...

SevenNet has its trained weights, and the others seeded random ones. The calculators are neither
compiled nor given other kernels. The adapters need the packages of .ci/second, and the models of
glued.py their makers'. On CUDA a model is compiled and captured where it can be. The CPU is eager.
"""

import argparse
import statistics
import time

import ase
import numpy as np
import openmm
import torch
from openmm import unit

import glued
import scenes
from molecules import paclitaxel
from openmmtorchop import TorchOpForce, models, register


def sevennet(device):
    from sevenn.calculator import SevenNetCalculator

    return models.register_sevennet, SevenNetCalculator("7net-0", device=device)


def nequip(device):
    import nequip_networks

    sizes = {"l_max": 2, "num_layers": 4, "num_features": 32, "radial_mlp_width": 64}
    model = nequip_networks.nequip(parity=False, avg_num_neighbors=36.0, **sizes)
    return models.register_nequip, nequip_networks.nequip_calculator(model, device=device)


def allegro(device):
    import nequip_networks

    sizes = {"l_max": 2, "num_scalar_features": 64, "num_tensor_features": 32}
    for part in ("scalar_embed", "allegro", "readout"):
        sizes[f"{part}_mlp_hidden_layers_width"] = 64
    model = nequip_networks.nequip(
        "allegro", per_edge_type_cutoff=None, avg_num_neighbors=36.0, **sizes
    )
    return models.register_nequip, nequip_networks.nequip_calculator(model, device=device)


def orb(device):
    from orb_networks import calculator_for, network

    return models.register_orb, calculator_for(network(has_charge_spin_cond=True), device=device)


def pet(device):
    from metatomic_ase import MetatomicCalculator

    import pet_networks

    return models.register_metatomic, MetatomicCalculator(pet_networks.pet(), device=device)


def water():
    scene = scenes.water_lattice(192)
    return ase.Atoms(scene.numbers, 10 * scene.positions, cell=10 * scene.box, pbc=True)


def droplet() -> ase.Atoms:
    atoms = water()
    return ase.Atoms(atoms.numbers, atoms.positions)


def paclitaxels():
    numbers, positions = paclitaxel()
    apart = np.array([0, 0, np.ptp(positions[:, 2]) + 2])
    return ase.Atoms(2 * numbers, np.concatenate([positions, positions + apart]))


ADAPTERS = {make.__name__: make for make in (sevennet, nequip, allegro, orb, pet)}
SCENES = {make.__name__: make for make in (water, droplet, paclitaxels)}


def milliseconds(call, repeats):
    """The median of five turns, after three to warm up."""
    times = []
    for _ in range(8):
        start = time.perf_counter()
        call(repeats)
        times.append(1e3 * (time.perf_counter() - start) / repeats)
    return statistics.median(times[3:])


def make_context(force, atoms, platform):
    system = openmm.System()
    for _ in atoms:
        # Random weights would tear lighter atoms apart.
        system.addParticle(1e9)
    force.setUsesPeriodicBoundaryConditions(bool(atoms.pbc.all()))
    if atoms.pbc.all():
        system.setDefaultPeriodicBoxVectors(*(0.1 * atoms.cell.array))
    system.addForce(force)
    integrator = openmm.LangevinMiddleIntegrator(300, 1, 0.001)
    properties = {"Precision": "mixed"} if platform == "CUDA" else {}
    context = openmm.Context(system, integrator, openmm.Platform.getPlatform(platform), properties)
    context.setPositions(0.1 * atoms.positions)
    return context


def make_force(name: str, atoms: ase.Atoms, device: str, **switches: bool) -> TorchOpForce:
    """Register a model, and give the atoms its makers' calculator."""
    torch.manual_seed(0)
    if name in ADAPTERS:
        adapter, atoms.calc = ADAPTERS[name](device)
        return TorchOpForce(adapter(name, atoms.calc, atoms, **switches))
    glue, keywords, atoms.calc = glued.MODELS[name](atoms, device)
    units = {"length_unit": "angstrom", "energy_unit": "eV"}
    return TorchOpForce(register(name, glue, **units, **keywords, **switches))


def compare(name, options):
    atoms = SCENES[options.scene]()
    atoms.info = {"charge": 0, "spin": 1}
    switches = {"compile": False, "cuda_graph": False} if options.eager else {}
    force = make_force(name, atoms, options.platform.lower(), **switches)
    context = make_context(force, atoms, options.platform)
    # Asking prepares the fast path, so that is what is checked and timed.
    print(force.getExecutionInfo(context), flush=True)
    forces = context.getState(forces=True).getForces(asNumpy=True) / unit.AVOGADRO_CONSTANT_NA
    forces = forces.value_in_unit(unit.elementary_charge * unit.volt / unit.angstrom)
    error = np.abs(forces - atoms.get_forces()).max() / np.abs(forces).max()
    print(f"{name}, {len(atoms)} atoms: forces differ by {error:.1e} of the largest", flush=True)

    def ours(steps):
        context.getIntegrator().step(steps)
        context.getState(positions=True)

    def makers(steps):
        for _ in range(steps):
            atoms.positions[0, 0] += 1e-5
            atoms.get_forces()

    fast, slow = milliseconds(ours, options.steps), milliseconds(makers, options.steps)
    info = force.getExecutionInfo(context)
    print(
        f"{name}, {options.scene}: {fast:.2f} ms a step, {slow:.2f} ms a call, {slow / fast:.1f}x, "
        f"compiled: {info.compiled}, replayed: {info.cuda_graph}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=[*ADAPTERS, *glued.MODELS])
    parser.add_argument("--scene", default="water", choices=SCENES)
    parser.add_argument("--platform", default="CUDA", choices=["CUDA", "CPU"])
    parser.add_argument("--eager", action="store_true", help="neither compile nor capture")
    parser.add_argument("--steps", type=int, default=10, help="in each timed turn")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {options}", flush=True)
    for name in options.models:
        compare(name, options)


if __name__ == "__main__":
    main()
