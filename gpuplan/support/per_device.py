"""Parses per-device arguments. This module imports quickly, so a driver can start before the planner is imported."""

from pathlib import Path
from typing import Any


def parse_per_device_values(argument: Any) -> list[Any]:
    """Return one value per device from `argument`: a single value, a list, or a comma-separated string."""
    if isinstance(argument, str) and not Path(argument).exists():
        return [part.strip() or None for part in argument.split(",")]
    return list(argument) if isinstance(argument, list | tuple) else [argument]
