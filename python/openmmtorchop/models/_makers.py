"""Reach the makers' packages, which are optional, and fall back on their code."""

from __future__ import annotations

import importlib
import warnings
from types import ModuleType
from typing import Literal

Switch = bool | Literal["auto"]


class NoFastPath(Exception):
    """A model has a part that only its makers' code can evaluate. The message names the part."""


def import_makers(module: str, extra: str) -> ModuleType:
    """Import a module of a makers' package, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Importing {module} failed: {error}. "
            f"Install it with: pip install 'openmm-torchop[{extra}]'"
        ) from error


def accept_eager(name: str, reason: NoFastPath, compile: Switch, cuda_graph: Switch) -> None:
    """Warn that `name` will run the makers' code, or raise if the fast path was demanded."""
    for keyword, value in (("compile", compile), ("cuda_graph", cuda_graph)):
        if value is True:
            raise ValueError(
                f"{name} cannot have {keyword}=True, because {reason}. "
                f"Leave {keyword} at 'auto' to run the makers' code eagerly."
            )
    if compile or cuda_graph:
        warnings.warn(
            f"{name} runs the makers' code eagerly, without compiling or a CUDA graph, "
            f"because {reason}.",
            RuntimeWarning,
            stacklevel=3,
        )


def refuse_unused(family: str, keyword: str, value: float, default: float) -> None:
    """Raise if a charge or a spin is given to a model that has no input for it."""
    if value != default:
        raise ValueError(
            f"{keyword} is {value}, but this {family} model has no input for it. "
            f"Leave {keyword} at {default}, or use a model that was trained with it."
        )
