"""How a model family writes reasoning, text and tool calls. Each file in `families/` holds one `OutputSyntax`.

The markers are literals, so that the parser and the grammar can both derive from them. transformers'
`response_template` has regular expressions instead, which match a finished call but cannot generate its grammar.
"""

import json
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, get_args

from specs.parser.yaml_loader import YamlNode, read_yaml_document
from specs.support.errors import UserError

FAMILIES_DIRECTORY = Path(__file__).with_name("families")
NAME_FIELD, KEY_FIELD, ID_FIELD = "{name}", "{key}", "{id}"
WHITESPACE = " \t\r\n"  # dropped around reasoning and calls
REASONING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class ReasoningSyntax:
    start: str = "<think>"
    end: str = "</think>"
    efforts: tuple[str, ...] = REASONING_EFFORTS  # the values of `reasoning_effort` that the model knows

    def __post_init__(self) -> None:
        if not (self.start.strip() and self.end.strip()):
            raise UserError("`start` and `end` must not be blank")
        if not set(self.efforts) <= set(REASONING_EFFORTS):
            raise UserError(f"`efforts` must be among {', '.join(REASONING_EFFORTS)}")


@dataclass(frozen=True)
class TextSyntax:
    start: tuple[str, ...] = ()
    end: str = ""


@dataclass(frozen=True)
class ArgumentSyntax:
    """Arguments that are written one by one, as `key`, `value_start`, the value and `value_end`."""

    key: str
    value_start: str = ""
    value_end: str = ""
    separator: str = ""
    quote: str = ""  # around a string, which is not escaped

    def __post_init__(self) -> None:
        if not self.key.partition(KEY_FIELD)[2]:
            raise UserError(f"`key` must contain {KEY_FIELD} and the text after it, got {self.key!r}")
        if bool(self.quote) == bool(self.value_end) or (self.quote and self.value_start):
            raise UserError("expected either `quote`, or `value_end` with an optional `value_start`")

    @property
    def has_ambiguous_quote(self) -> bool:
        """Whether ordinary text contains `quote`, so that only what follows it shows that it closes a string."""
        return len(self.quote) == 1


@dataclass(frozen=True)
class CallSyntax:
    """`list_start`, then calls joined by `separator`, then `list_end`. A call is `start`, its arguments and `end`.

    The first entry of `start` and of `end` is the one that the chat template writes.
    """

    start: tuple[str, ...]
    end: tuple[str, ...] = ("",)
    trigger: tuple[str, ...] = ()  # a prefix of the first call, after which the grammar requires the rest of it
    list_start: str = ""
    separator: str = ""
    list_end: str = ""
    arguments: ArgumentSyntax | None = None  # None for one JSON object
    parallel: bool = True
    text_before: bool = True
    text_after: bool = False

    def __post_init__(self) -> None:
        if not all(start.count(NAME_FIELD) == 1 for start in self.start):
            raise UserError(f"each `start` must contain {NAME_FIELD} once")
        if self.arguments and not all(end.strip() for end in self.end):
            raise UserError("`end` is required with `arguments`")
        for trigger in self.trigger:
            if not any((self.list_start + start).startswith(trigger) for start in self.start):
                raise UserError(f"the trigger {trigger!r} must be a prefix of `list_start` followed by a `start`")

    def format_headers(self, name: str) -> list[str]:
        return [start.replace(NAME_FIELD, name) for start in self.start]

    def format_example(self, name: str, key: str, value: str, call_id: str = "") -> str:
        """Return a call with one string argument, as the chat template writes it."""
        arguments = json.dumps({key: value})
        if syntax := self.arguments:
            prefix, suffix = syntax.quote or syntax.value_start, syntax.quote or syntax.value_end
            arguments = syntax.key.replace(KEY_FIELD, key) + prefix + value + suffix
        end = self.end[0].replace(ID_FIELD, call_id)
        return self.list_start + self.format_headers(name)[0] + arguments + end + self.list_end


@dataclass(frozen=True)
class OutputSyntax:
    reasoning: ReasoningSyntax = ReasoningSyntax()
    text: TextSyntax = TextSyntax()
    message_start: str = ""  # precedes each section but the first, in a syntax that makes each one a message
    calls: CallSyntax | None = None

    def list_markers(self) -> list[str]:
        """Return every literal of this syntax."""
        markers = [self.reasoning.start, self.reasoning.end, *self.text.start, self.text.end, self.message_start]
        if calls := self.calls:
            markers += [*calls.start, *calls.end, calls.list_start, calls.separator, calls.list_end]
            markers += vars(calls.arguments).values() if calls.arguments else ()
        return markers


def read_output_syntax(path: Path) -> OutputSyntax:
    syntax: OutputSyntax = _parse_value(read_yaml_document(path), OutputSyntax, "an output syntax")
    return syntax


@cache
def load_bundled_syntaxes() -> dict[str, OutputSyntax]:
    return {path.stem: read_output_syntax(path) for path in sorted(FAMILIES_DIRECTORY.glob("*.yaml"))}


def _parse_value(node: YamlNode, value_type: Any, name: str) -> Any:
    """Return `node` as `value_type`, which is the type of a field above."""
    if isinstance(value_type, UnionType):
        value_type, _ = get_args(value_type)
    if isinstance(value_type, type) and is_dataclass(value_type):
        return _parse_dataclass(node, value_type, name)
    if value_type is bool:
        if node.value not in ("true", "false"):
            raise node.create_error(f"{name} must be true or false")
        return node.value == "true"
    if value_type is str:
        if not isinstance(node.value, str):
            raise node.create_error(f"{name} must be a string; quote one that starts with a bracket")
        return node.value
    if not node.as_list():
        raise node.create_error(f"{name} must not be empty")
    return tuple(_parse_value(element, str, name) for element in node.as_list())


def _parse_dataclass(node: YamlNode, dataclass_type: Any, name: str) -> Any:
    declared_fields = {field.name: field for field in fields(dataclass_type)}
    entries = node.as_mapping(name, declared_fields)
    for key, field in declared_fields.items():
        if field.default is MISSING and key not in entries:
            raise node.create_error(f"missing key `{key}` in {name}")
    values = {key: _parse_value(entry, declared_fields[key].type, f"`{key}`") for key, entry in entries.items()}
    try:
        return dataclass_type(**values)
    except UserError as error:
        raise node.create_error(str(error)) from None
