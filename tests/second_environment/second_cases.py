"""The geometries and checks that these tests share, and small models with random weights."""

import copy

import ase
import numpy as np
import torch

import model_checks as checks
import pet_networks
from nequip_networks import SYMBOLS, nequip_config, nequip_state

NUMBERS, POSITIONS = checks.fragment(12)
# It is narrower than the cutoffs, so an atom meets its own images.
SMALL = np.array([[6.6, 0.0, 0.0], [1.5, 6.9, 0.0], [-2.0, 1.0, 3.9]])
FAR = np.array([9000.0, -7000.0, 8000.0])


def calculate(calculator, numbers, positions, box=None):
    atoms = ase.Atoms(numbers, positions, cell=box, pbc=box is not None)
    atoms.calc = calculator
    return float(atoms.get_potential_energy()), atoms.get_forces()


def assert_matches_anywhere(name, calculator, energy_tolerance=1e-4):
    """Compare in vacuum and in a small box, with our atoms 1,000 nm out and in any image."""
    for box, ours in ((None, POSITIONS), (SMALL, checks.scattered(POSITIONS, 50 * SMALL))):
        expected = calculate(calculator, NUMBERS, POSITIONS, box)
        assert np.abs(expected[1]).max() > 0.01
        actual = checks.evaluate(name, NUMBERS, ours + FAR, box)
        checks.assert_same(actual, expected, energy_tolerance)


def assert_replays(name, calculator):
    system, force = checks.make_system(name, NUMBERS, SMALL)
    context = checks.make_context(system, POSITIONS, "CUDA")
    checks.energy_and_forces(context)
    checks.assert_replayed(force, context)
    moved = POSITIONS + np.random.default_rng(0).normal(0, 0.05, POSITIONS.shape)
    context.setPositions(0.1 * moved)
    expected = calculate(calculator, NUMBERS, moved, SMALL)
    # Both sides are in float32, and a GPU adds in an order that varies.
    checks.assert_same(checks.energy_and_forces(context), expected, 3e-4 + 2e-6 * abs(expected[0]))
    checks.assert_replayed(force, context)


def sevennet(**changes):
    from sevenn import _const, model_build, util

    config = copy.deepcopy(_const.DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG)
    config |= util.chemical_species_preprocess(SYMBOLS)
    config |= {"channel": 4, "lmax": 1, "num_convolution_layer": 2, "cutoff": 4.5}
    config |= {"weight_nn_hidden_neurons": [8], "use_bias_in_linear": True}
    config |= {"shift": [-4.0, -1.0, -6.0, -7.0], "scale": 3.0, "conv_denominator": 2.0}
    torch.manual_seed(0)
    model = model_build.build_E3_equivariant_model(config | changes)
    for key, value in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(value, std=0.3)
    return model


def pet(outputs=("energy",), **changes):
    sizes = {"d_pet": 8, "d_head": 8, "d_node": 8, "d_feedforward": 8, "num_heads": 2}
    sizes |= {"num_attention_layers": 1, "num_gnn_layers": 2, "cutoff": 4.5}
    return pet_networks.pet(outputs, **sizes | changes)


def save_nequip(folder):
    """Write a checkpoint, and have `nequip-package` make a package of it."""
    import ase.io
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from nequip.scripts import package
    from nequip.train import NequIPLightningModule

    ase.io.write(folder / "frames.xyz", 2 * [ase.Atoms(NUMBERS, POSITIONS)])
    transforms = "nequip.data.transforms."
    data = {
        "_target_": "nequip.data.datamodule.ASEDataModule",
        "seed": 0,
        "train_file_path": str(folder / "frames.xyz"),
        "val_file_path": str(folder / "frames.xyz"),
        "transforms": [
            {
                "_target_": transforms + "ChemicalSpeciesToAtomTypeMapper",
                "model_type_names": SYMBOLS,
            },
            {"_target_": transforms + "NeighborListTransform", "r_max": 4.5},
        ],
    }
    kind = {"_target_": "nequip.train.NequIPLightningModule"}
    paths = folder / "model.ckpt", folder / "model.nequip.zip"
    with nequip_state():
        module = NequIPLightningModule(
            nequip_config(),
            {"train": 1, "val": 0, "test": 0},
            info_dict={"versions": {}, "training_module": kind, "data": data},
        )
        # The seed in the file then no longer gives its weights.
        for parameter in module.parameters():
            parameter.data *= 1.1
        trainer = lightning.Trainer(
            accelerator="cpu",
            logger=False,
            plugins=[LightningEnvironment()],
            default_root_dir=folder,
        )
        trainer.strategy.connect(module)
        trainer.save_checkpoint(paths[0], weights_only=False)
        package.main(["build", *map(str, paths)])
    return paths
