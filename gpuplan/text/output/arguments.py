"""Reads a tool call's arguments, and streams them as JSON."""

import re
from collections.abc import Sequence

from gpuplan.text.output.literals import convert_value, encode_string
from gpuplan.text.output.markers import MarkerSet, ParserCoroutine, TextReader, TextSink
from gpuplan.text.output.syntax import ID_FIELD, KEY_FIELD, ArgumentSyntax, CallSyntax
from gpuplan.text.output.tools import Tool

BRACKET_DEPTHS = {"{": 1, "[": 1, "}": -1, "]": -1}
STRING_MARKERS = {quote: MarkerSet([quote, f"\\{quote}", "\\\\"]) for quote in "\"'"}
MAX_LOOKAHEAD_LENGTH = 256  # after an ambiguous quote; enough for a key or a tool's name


class JsonArgumentReader:
    """Reads arguments that are one JSON object."""

    def __init__(self, reader: TextReader, syntax: CallSyntax, sink: TextSink) -> None:
        self._reader = reader
        self._sink = sink
        self._ends = MarkerSet(end.partition(ID_FIELD)[0].lstrip() for end in syntax.end)
        self._group_markers = MarkerSet([*BRACKET_DEPTHS, *STRING_MARKERS])

    def read_arguments(self, tool: Tool) -> ParserCoroutine[str]:
        """Read the arguments of a call to `tool`. Consume its end marker up to any id, and return that marker."""
        yield from self._reader.skip_whitespace()
        yield from self._read_group(self._sink)
        return (yield from self._reader.read_until(self._ends)) if self._ends.markers else ""

    def _read_group(self, sink: TextSink) -> ParserCoroutine[None]:
        """Pass one bracketed or quoted value to `sink`."""
        depth = 0
        while True:
            marker = yield from self._reader.read_until(self._group_markers, sink)
            sink(marker)
            if marker in BRACKET_DEPTHS:
                depth += BRACKET_DEPTHS[marker]
            else:
                string_markers, inner_marker = STRING_MARKERS.get(marker) or MarkerSet([marker]), ""
                while inner_marker != marker:
                    inner_marker = yield from self._reader.read_until(string_markers, sink)
                    sink(inner_marker)
            if depth <= 0:
                return


class KeyedArgumentReader(JsonArgumentReader):
    """Reads arguments that are written one by one. A string streams; any other value is passed on when it ends."""

    def __init__(
        self, reader: TextReader, syntax: CallSyntax, sink: TextSink, arguments: ArgumentSyntax, tools: Sequence[Tool]
    ) -> None:
        super().__init__(reader, syntax, sink)
        self._syntax, self._arguments, self._tools = syntax, arguments, tools
        key_prefix, _, key_suffix = arguments.key.partition(KEY_FIELD)
        self._key_prefix, self._key_suffix = MarkerSet([key_prefix.lstrip()]), MarkerSet([key_suffix])
        self._separator = MarkerSet([arguments.separator.strip()])
        self._group_markers = MarkerSet([*self._group_markers.markers, arguments.quote])

    def read_arguments(self, tool: Tool) -> ParserCoroutine[str]:
        reader, separator = self._reader, "{"
        while True:
            yield from reader.skip_whitespace()
            yield from reader.read_marker(self._separator)
            yield from reader.skip_whitespace()
            if end := (yield from reader.read_marker(self._ends)):
                self._sink("{}" if separator == "{" else "}")
                return end
            if self._key_prefix.markers:
                yield from reader.read_until(self._key_prefix)
            key, _ = yield from reader.read_text_until(self._key_suffix)
            self._sink(f"{separator}{encode_string(key)}: ")
            separator, types = ", ", tool.get_argument_types(key)
            yield from self._read_quoted_value(tool, types) if self._arguments.quote else self._read_bare_value(types)

    def _read_bare_value(self, types: set[str]) -> ParserCoroutine[None]:
        reader, value_end = self._reader, self._arguments.value_end
        null_markers = MarkerSet(name + value_end for name in ("null", "None") if "null" in types)
        # An empty value may share one newline between `value_start` and `value_end`.
        if (yield from reader.read_marker(MarkerSet([self._arguments.value_start, value_end]))) == value_end:
            self._sink('""')
        elif (yield from reader.read_marker(null_markers)):
            self._sink("null")
        elif types - {"null"} == {"string"}:
            self._sink('"')
            yield from reader.read_until(MarkerSet([value_end]), self._write_string_content)
            self._sink('"')
        else:
            text, _ = yield from reader.read_text_until(MarkerSet([value_end]))
            self._sink(convert_value(text, types, ""))

    def _read_quoted_value(self, tool: Tool, types: set[str]) -> ParserCoroutine[None]:
        reader, quote = self._reader, self._arguments.quote
        yield from reader.skip_whitespace()
        if (yield from reader.read_marker(MarkerSet([quote]))):
            yield from self._read_quoted_string(tool)
        elif reader.buffer[0] in '{["':
            chunks: list[str] = []
            yield from self._read_group(chunks.append)
            self._sink(convert_value("".join(chunks), types, quote))
        else:
            text, marker = yield from reader.read_text_until(MarkerSet(self._separator.markers | self._ends.markers))
            reader.buffer = marker + reader.buffer
            self._sink(convert_value(text.strip(), types, quote))

    def _read_quoted_string(self, tool: Tool) -> ParserCoroutine[None]:
        reader, arguments = self._reader, self._arguments
        quote_markers = MarkerSet([arguments.quote])
        continuation = self._compile_continuation(tool) if arguments.has_ambiguous_quote else re.compile("")
        self._sink('"')
        while True:
            yield from reader.read_until(quote_markers, self._write_string_content)
            while not continuation.match(reader.buffer):
                if arguments.quote in reader.buffer or len(reader.buffer) > MAX_LOOKAHEAD_LENGTH:
                    self._write_string_content(arguments.quote)
                    break
                yield
            else:
                self._sink('"')
                return

    def _compile_continuation(self, tool: Tool) -> re.Pattern[str]:
        """Return the pattern of what follows a closing quote: another of `tool`'s keys, or the end of the call."""

        def join_alternatives(texts: Sequence[str]) -> str:
            return f"(?:{'|'.join(map(re.escape, texts))})"

        syntax, arguments = self._syntax, self._arguments
        key_prefix, _, key_suffix = map(re.escape, arguments.key.partition(KEY_FIELD))
        key = join_alternatives(keys) if (keys := tool.list_argument_keys()) else r"\w+"
        header = join_alternatives([text for other in self._tools for text in syntax.format_headers(other.name)])
        next_argument = rf"{re.escape(arguments.separator.strip())}\s*{key_prefix}{key}{key_suffix}"
        next_call = rf"{re.escape(syntax.separator.strip())}\s*{header}"
        return re.compile(
            rf"{next_argument}|{join_alternatives(syntax.end)}\s*(?:{next_call}|{re.escape(syntax.list_end)})"
        )

    def _write_string_content(self, text: str) -> None:
        self._sink(encode_string(text)[1:-1])
