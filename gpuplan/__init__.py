"""Declarative GPU computing: a YAML spec states what to compute, and an optimizer decides how."""

from typing import TYPE_CHECKING, Any

from specs.support.errors import DeviceError, UserError

if TYPE_CHECKING:
    from gpuplan.api.loader import load
    from gpuplan.api.model import Model

__all__ = ["DeviceError", "Model", "UserError", "load"]


def __getattr__(name: str) -> Any:
    """Import the API lazily, since the planner is slow to import and `gpuplan --help` does not need it."""
    if name not in __all__:
        raise AttributeError(f"module 'gpuplan' has no attribute '{name}'")
    from gpuplan.api import loader

    return getattr(loader, name)
