"""The streaming parser of a model's output. Its result does not depend on how the text is split into chunks."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from gpuplan.text.output.arguments import JsonArgumentReader, KeyedArgumentReader
from gpuplan.text.output.markers import MarkerSet, ParserCoroutine, TextReader
from gpuplan.text.output.sections import Section, SectionSplitter
from gpuplan.text.output.syntax import ID_FIELD, CallSyntax, OutputSyntax
from gpuplan.text.output.tools import Tool

FragmentKind = Literal["reasoning", "text", "call", "arguments"]


class Fragment(NamedTuple):
    """A `call` starts a tool call, and its `text` is the tool's name. `arguments` continue that call's JSON."""

    kind: FragmentKind
    text: str
    call_id: str = ""


class OutputParser:
    def __init__(
        self, syntax: OutputSyntax, section: Section, tools: Sequence[Tool] = (), allows_text_before_call: bool = True
    ) -> None:
        """`section` is where the prompt ends. Only calls to `tools` are recognized."""
        self.has_complete_calls = False  # whether there is a call, and the last one has ended
        self._fragments: list[Fragment] = []
        self._reader = TextReader()
        self._is_in_calls = False
        self._is_call_withheld = False
        call_markers: list[str] = []
        if syntax.calls and tools:
            tools_by_header = {header: tool for tool in tools for header in syntax.calls.format_headers(tool.name)}
            call_markers = [syntax.calls.list_start + header for header in tools_by_header]
            allows_text_before_call &= syntax.calls.text_before
            self._call_coroutine = self._read_calls(syntax.calls, tools, tools_by_header)
        self._splitter = SectionSplitter(syntax, section, call_markers, allows_text_before_call)

    @property
    def is_reasoning(self) -> bool:
        return self._splitter.section is Section.REASONING

    def feed_text(self, text: str) -> None:
        if not self._is_in_calls:
            self._is_in_calls = self._splitter.split_text(text, self._add_content, self._reader.is_closed)
            text = self._splitter.buffer
        if self._is_in_calls:
            self._reader.buffer += text
            next(self._call_coroutine)

    def close(self) -> None:
        """End the input, which releases the text that could have started a marker."""
        self._reader.is_closed, self._is_call_withheld = True, False
        self.feed_text("")
        if hasattr(self, "_call_coroutine"):
            self._call_coroutine.close()  # its frame refers to this parser

    def pop_fragments(self) -> list[Fragment]:
        """Return the new fragments. Adjacent ones of a kind are merged."""
        if self._is_call_withheld:
            return []
        fragments, self._fragments = self._fragments, []
        return fragments

    def iterate_fragments(self, chunks: Iterable[str]) -> Iterator[Fragment]:
        """Parse all of `chunks`, and yield each fragment as soon as it is known."""
        for chunk in chunks:
            self.feed_text(chunk)
            yield from self.pop_fragments()
        self.close()
        yield from self.pop_fragments()

    def _add_fragment(self, kind: FragmentKind, text: str) -> None:
        fragments = self._fragments
        if fragments and fragments[-1].kind == kind:
            text = fragments.pop().text + text
        fragments.append(Fragment(kind, text))

    def _add_content(self, section: Section, text: str) -> None:
        self._add_fragment("text" if section is Section.TEXT else "reasoning", text)

    def _add_arguments(self, text: str) -> None:
        self._add_fragment("arguments", text)

    def _read_calls(
        self, syntax: CallSyntax, tools: Sequence[Tool], tools_by_header: dict[str, Tool]
    ) -> ParserCoroutine[None]:
        reader = self._reader
        argument_reader = (
            KeyedArgumentReader(reader, syntax, self._add_arguments, syntax.arguments, tools)
            if syntax.arguments
            else JsonArgumentReader(reader, syntax, self._add_arguments)
        )
        first_headers = MarkerSet(syntax.list_start + header for header in tools_by_header)
        later_headers, delimiters = MarkerSet(tools_by_header), MarkerSet([syntax.separator.strip(), syntax.list_end])
        id_suffixes = {
            prefix.lstrip(): suffix
            for prefix, id_field, suffix in (end.partition(ID_FIELD) for end in syntax.end)
            if id_field
        }
        headers = first_headers
        while True:
            header = yield from reader.read_until(headers, lambda text: self._add_fragment("text", text))
            tool = tools_by_header[header.removeprefix(syntax.list_start)]
            call = Fragment("call", tool.name, f"call_{secrets.token_hex(12)}")
            self._fragments.append(call)
            # A call's id must end with the model's own, so that the next prompt repeats the generated text.
            self.has_complete_calls, self._is_call_withheld = False, bool(id_suffixes) and not reader.is_closed
            end = yield from argument_reader.read_arguments(tool)
            if end in id_suffixes:
                model_id, _ = yield from reader.read_text_until(MarkerSet([id_suffixes[end]]))
                self._fragments[self._fragments.index(call)] = call._replace(call_id=call.call_id + model_id)
            self.has_complete_calls, self._is_call_withheld = True, False
            yield from reader.skip_whitespace()
            is_list_end = (yield from reader.read_marker(delimiters)) == syntax.list_end
            yield from reader.skip_whitespace()
            headers = first_headers if is_list_end else later_headers
