"""Errors caused by user input or by the device. The CLI prints them without a traceback."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

_MAX_QUOTED_LINES = 4  # spec lines per error message
_MAX_QUOTED_LINE_LENGTH = 200
_MAX_CHARACTER_COMPARISONS = 500_000  # difflib takes quadratic time


class UserError(Exception):
    """Invalid user input. The message states the cause and suggests a fix."""


class DeviceError(Exception):
    """The device failed: it ran out of memory, or was lost."""


class OutOfMemoryError(DeviceError):
    """An allocation failed. The device still works."""

    allocated_bytes = 0  # when the allocation failed


@dataclass(frozen=True)
class SourceLocation:
    """A line of a spec file."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class SpecError(UserError):
    """An error at a known line of a spec. `callers` are the calling lines, innermost first."""

    def __init__(self, message: str, location: SourceLocation, callers: tuple[SourceLocation, ...] = ()) -> None:
        super().__init__(message, location, callers)
        self.message = message
        self.location = location
        self.callers = callers

    def with_caller(self, caller: SourceLocation) -> "SpecError":
        quoted_locations = (self.location, *self.callers)
        if caller in quoted_locations or len(quoted_locations) == _MAX_QUOTED_LINES:
            return self
        return SpecError(self.message, self.location, (*self.callers, caller))

    def __str__(self) -> str:
        def format_source_line(location: SourceLocation) -> str:
            prefix = location.line if location.file == self.location.file else location
            return f"{prefix} | {location.text.strip()[:_MAX_QUOTED_LINE_LENGTH]}"

        lines = [f"{self.location}: {self.message}", f"  {format_source_line(self.location)}"]
        lines += [f"  used by {format_source_line(caller)}" for caller in self.callers]
        return "\n".join(map(_escape_control_characters, lines))


def _escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that a spec cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def suggest_name(name: str, candidates: Iterable[str]) -> str:
    """Return a suffix for an error about the unknown `name`: the closest of `candidates`, or a short list of all."""
    names = sorted(set(candidates))
    for candidate in names:
        if candidate != name and candidate.lower() == name.lower():
            return f" Did you mean '{candidate}'?"
    is_within_limit = len(name) * sum(map(len, names)) <= _MAX_CHARACTER_COMPARISONS
    if is_within_limit and (matches := get_close_matches(name, names, n=1)):
        return f" Did you mean '{matches[0]}'?"
    return f" Known: {', '.join(names)}." if 0 < len(names) <= 16 else ""
