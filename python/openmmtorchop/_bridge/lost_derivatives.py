"""Notice parameter derivatives that OpenMM will leave out."""

import warnings

import openmm

from .force import forces_among


def check(system: openmm.System) -> None:
    transfers = [force for force in system.getForces() if isinstance(force, openmm.ATMForce)]
    for force in forces_among(transfers):
        indices = range(force.getNumEnergyParameterDerivatives())
        if names := [force.getEnergyParameterDerivativeName(index) for index in indices]:
            warnings.warn(
                f"{force.getOperatorName()} is within an ATMForce, which passes on no parameter "
                f"derivative, so those by {names} lack this force's share. Energies and forces "
                "are whole. For the derivative, take a difference of energies.",
                stacklevel=3,
            )
