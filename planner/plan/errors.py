"""The planner's exceptions."""

from collections.abc import Mapping

from planner.plan.physical_plan import BufferKind
from specs.support.errors import UserError
from specs.support.formatting import format_bytes


class UnsupportedConfigError(Exception):
    """A fusion, variant or tile size is not supported. `explain --why` shows the message."""


class BufferTooLargeError(UserError):
    """A value exceeds the device's maximum buffer binding size."""

    def __init__(self, message: str, size_ratio: float) -> None:
        super().__init__(message)
        self.size_ratio = size_ratio  # the value's size divided by the binding limit


class MemoryLimitError(UserError):
    """A plan exceeds the device memory limit, even with its weights offloaded to the host."""

    def __init__(self, memory_usage: Mapping[BufferKind, int], limit_bytes: int) -> None:
        super().__init__(memory_usage, limit_bytes)  # pickling reconstructs the exception from these arguments
        self._memory_usage, self._limit_bytes = memory_usage, limit_bytes

    def __str__(self) -> str:
        device_usage = {kind: size for kind, size in self._memory_usage.items() if size and kind != "host"}
        breakdown = ", ".join(f"{format_bytes(size)} of {kind}" for kind, size in device_usage.items())
        suggestions = {
            "state": "a smaller --context, --cache-type int8, or fewer sequences",
            "weights": "a smaller quantization",
        }
        suggestion = suggestions.get(max(device_usage, key=device_usage.__getitem__), "smaller sizes")
        offload_note = " with its weights offloaded to the host" if self._memory_usage["host"] else ""
        return (
            f"the plan needs {format_bytes(sum(device_usage.values()))} on the device ({breakdown})"
            f"{offload_note}, and has {format_bytes(self._limit_bytes)}. "
            f"Raise --memory-limit, add a device, or use {suggestion}."
        )
