"""ANI potentials, evaluated with fixed shapes on the force's neighbor list."""

from .adapter import register_ani

__all__ = ["register_ani"]
