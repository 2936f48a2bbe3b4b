"""Loads YAML as a tree of strings with source locations.

Scalars stay untyped, so YAML 1.1's implicit typing (`1e-5`, `no`, `010`, `1:4`) does not apply:
the expression parser interprets them.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import yaml

from specs.parser import unicode_normalization
from specs.support.errors import SourceLocation, SpecError, UserError, suggest_name

MAX_SPEC_BYTES = 1 << 18
MAX_YAML_NODES = 20_000  # after aliases are expanded
CHARACTERS_PER_YAML_NODE = 16  # a long scalar counts as several nodes
MAX_YAML_DEPTH = 32
MAX_CACHED_DOCUMENTS = 64
MAX_CACHED_DOCUMENT_BYTES = 1 << 14
BUNDLED_FILES_DIRECTORY = Path(__file__).parents[1]
# libyaml parses ten times as fast. Users' files keep the Python parser, which defines spec 1 and has better errors.
BUNDLED_FILE_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader


@dataclass
class ParseLimits:
    """The remaining size limits, shared by a file and its imports."""

    remaining_bytes: int = MAX_SPEC_BYTES
    remaining_nodes: int = MAX_YAML_NODES


@dataclass(frozen=True)
class YamlNode:
    value: str | list[YamlNode] | dict[str, YamlNode]
    location: SourceLocation

    def create_error(self, cause: str) -> SpecError:
        return SpecError(cause, self.location)

    def as_string(self, description: str) -> str:
        if not isinstance(self.value, str) or not self.value.strip():
            raise self.create_error(f"expected {description}")
        return self.value.strip()

    def as_mapping(self, description: str, allowed_keys: Collection[str] | None = None) -> dict[str, YamlNode]:
        if self.value == "":
            return {}
        if not isinstance(self.value, dict):
            raise self.create_error(f"{description} must be a mapping, with indented lines like `name: value`")
        for key, node in self.value.items():
            if allowed_keys is not None and key not in allowed_keys:
                suggestion = _suggest_key_fix(key, node) or suggest_name(key, allowed_keys)
                raise node.create_error(f"unknown key '{key}' in {description}.{suggestion}")
        return self.value

    def as_list(self) -> list[YamlNode]:
        """Return the elements of a list. Any other value is treated as a list of one element."""
        return self.value if isinstance(self.value, list) else [self]

    def as_strings(self, description: str) -> tuple[str, ...]:
        return tuple(node.as_string(description) for node in self.as_list())


def _suggest_key_fix(key: str, node: YamlNode) -> str:
    if node.value != "" or "{" not in node.location.text:
        return ""
    if ":" in key:
        return " Put a space after the colon."
    return " Inside { }, put quotes around a value that contains a comma."


def read_yaml_document(path: Path, limits: ParseLimits | None = None) -> YamlNode:
    limits = limits or ParseLimits()
    try:
        with path.open("rb") as file:
            data = file.read(limits.remaining_bytes + 1)
        limits.remaining_bytes -= len(data)
        if limits.remaining_bytes < 0:
            raise UserError(f"{path} exceeds the spec size limit ({MAX_SPEC_BYTES >> 10} KiB, including imports)")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: invalid UTF-8; save it as UTF-8") from None
    if len(data) <= MAX_CACHED_DOCUMENT_BYTES:
        document, node_count = _parse_yaml_once(text, str(path))
        if node_count <= limits.remaining_nodes:
            limits.remaining_nodes -= node_count
            return document
    return _parse_yaml(text, str(path), limits)


@lru_cache(maxsize=MAX_CACHED_DOCUMENTS)
def _parse_yaml_once(text: str, file_name: str) -> tuple[YamlNode, int]:
    """Return the document and its node count. They are cached, since most specs import the same libraries."""
    limits = ParseLimits()
    return _parse_yaml(text, file_name, limits), MAX_YAML_NODES - limits.remaining_nodes


def _parse_yaml(text: str, file_name: str, limits: ParseLimits) -> YamlNode:
    """Build the tree from parser events, so that the limits are enforced before large allocations."""
    lines = re.split("\r\n|[\r\n\x85\u2028\u2029]", text.rstrip("\r\n"))  # YAML's line terminators
    lines = unicode_normalization.normalize_whitespace(lines)
    text = "\n".join([*lines, ""])

    def get_location(line: int) -> SourceLocation:
        line = min(line, len(lines) - 1)
        return SourceLocation(file_name, line + 1, lines[line])

    builder = _TreeBuilder(limits)
    location, is_bundled = get_location(0), Path(file_name).is_relative_to(BUNDLED_FILES_DIRECTORY)
    try:
        for event in yaml.parse(text, BUNDLED_FILE_LOADER if is_bundled else yaml.BaseLoader):
            assert event.start_mark
            builder.handle_event(event, location := get_location(event.start_mark.line))
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        if error.context_mark and error.context in ("while scanning a simple key", "while scanning a quoted scalar"):
            mark = error.context_mark
        previous_location, location = location, get_location(mark.line if mark else 0)
        suggestion = _suggest_syntax_fix(error, location, previous_location)
        raise SpecError(f"invalid YAML: {error.problem}. {suggestion}", location) from None
    except yaml.reader.ReaderError as error:
        location = get_location(text.count("\n", 0, error.position))
        raise SpecError(f"YAML does not allow the character U+{error.character:04X}", location) from None
    except (ValueError, OverflowError):
        raise SpecError("invalid YAML: an escape or a version is out of range", location) from None
    return builder.root or YamlNode("", get_location(0))


def _suggest_syntax_fix(
    error: yaml.MarkedYAMLError, location: SourceLocation, previous_location: SourceLocation
) -> str:
    if "\t" in location.text:
        return "This line is indented with tabs, and others with spaces; use spaces."
    if location.text.startswith("```"):
        return "Remove the lines of backticks."
    if unicode_normalization.has_curly_quotes(location.text):
        return "Use straight quotes."
    if error.context == "while scanning a simple key":
        return "Write `name: value`, with a colon and a space."
    if error.problem == "mapping values are not allowed here" and previous_location != location:
        line = previous_location.line
        return f"This line continues line {line}. Check that both are `name: value`, and their indentation."
    if error.context and "flow" in error.context:
        return "Close each { and [, and quote a value inside them that has a bracket. A tensor's index is written *."
    return "Check the indentation, and put quotes around an expression that contains ': ' or starts with [."


class _TreeBuilder:
    def __init__(self, limits: ParseLimits) -> None:
        self.root: YamlNode | None = None
        self._open_collections: list[tuple[yaml.CollectionStartEvent, SourceLocation, list[YamlNode], int]] = []
        self._anchors: dict[str, tuple[YamlNode, int]] = {}
        self._limits = limits

    def handle_event(self, event: yaml.Event, location: SourceLocation) -> None:
        if getattr(event, "tag", None):
            raise SpecError("YAML tags are not supported; put quotes around a value that starts with !", location)
        if isinstance(event, yaml.ScalarEvent):
            node_count = 1 + len(event.value) // CHARACTERS_PER_YAML_NODE
            text = event.value if event.style else unicode_normalization.strip_curly_quotes(event.value)
            self._add_node(YamlNode(text, location), event.anchor, node_count, node_count)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise SpecError(f"undefined YAML anchor '{event.anchor}'; quote a value that starts with *", location)
            node, node_count = self._anchors[event.anchor]
            self._add_node(node, None, node_count, node_count)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(self._open_collections) == MAX_YAML_DEPTH:
                raise SpecError(f"the YAML is nested more than {MAX_YAML_DEPTH} deep", location)
            self._open_collections.append((event, location, [], self._limits.remaining_nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            start_event, location, children, initial_remaining_nodes = self._open_collections.pop()
            value = _build_mapping(children) if isinstance(start_event, yaml.MappingStartEvent) else children
            self._add_node(
                YamlNode(value, location),
                start_event.anchor,
                initial_remaining_nodes - self._limits.remaining_nodes + 1,
                1,
            )

    def _add_node(self, node: YamlNode, anchor: str | None, size: int, uncounted_size: int) -> None:
        """Attach `node` to its parent. `size` is its expanded size, of which `uncounted_size` is not yet counted."""
        self._limits.remaining_nodes -= uncounted_size
        if self._limits.remaining_nodes < 0:
            raise node.create_error(f"the YAML expands to more than {MAX_YAML_NODES:,} items")
        if anchor:
            self._anchors[anchor] = node, size
        if self._open_collections:
            self._open_collections[-1][2].append(node)
        elif self.root is None:
            self.root = node
        elif node.value != "":
            raise node.create_error("a spec must be one YAML document, but a second one starts here")


def _build_mapping(children: list[YamlNode]) -> dict[str, YamlNode]:
    entries: dict[str, YamlNode] = {}
    for key, node in zip(children[::2], children[1::2], strict=True):
        name = key.as_string("a name before the colon")
        if name == "<<":
            raise key.create_error("YAML merge keys (<<) are not supported; list each entry")
        if name in entries:
            raise key.create_error(f"duplicate key '{name}'; first defined on line {entries[name].location.line}")
        entries[name] = YamlNode(node.value, key.location)
    return entries
