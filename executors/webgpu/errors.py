"""Translates wgpu's errors, which differ only in their message text."""

import re
import textwrap
from collections.abc import Mapping

from specs.support.errors import DeviceError

DEVICE_LOST_MESSAGE = "the device was lost after a driver reset or an out-of-memory error. Retry, or set --memory-limit"
MAX_SUMMARY_LENGTH = 300


class ShaderCompileError(DeviceError):
    """The driver rejected some shaders. The device still works."""

    def __init__(self, messages: Mapping[str, str]) -> None:
        super().__init__(messages)
        self.messages = messages  # by shader source

    @property
    def summary(self) -> str:
        """The first compiler error, shortened, as the predicate of a sentence."""
        message = next(iter(self.messages.values()))
        error_lines = [
            line for line in message.splitlines() if re.search(r"\berror( X\d+)?:", line) and "warning" not in line
        ]
        reason = textwrap.shorten(error_lines[0] if error_lines else message, MAX_SUMMARY_LENGTH)
        return f"failed to compile: {reason.removesuffix('.')}"

    def __str__(self) -> str:
        return f"a shader failed to compile: {next(iter(self.messages.values()))}"


def is_device_lost(message: str) -> bool:
    """Return whether `message` reports device loss, the only cause of a destroyed buffer that is still in use."""
    return "device is lost" in message or "has been destroyed" in message


def is_out_of_memory(message: str) -> bool:
    return "Not enough memory" in message


def parse_device_error(message: str) -> DeviceError:
    if is_device_lost(message):
        return DeviceError(DEVICE_LOST_MESSAGE)
    if is_out_of_memory(message):
        return DeviceError("the device ran out of memory; close other programs that use it, or set --memory-limit")
    return DeviceError(message.strip())
