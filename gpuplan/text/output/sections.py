"""Splits output into reasoning and text, up to the first tool call. The parser and the constraint share this."""

from collections.abc import Callable, Collection
from enum import Enum

from gpuplan.text.output.markers import MarkerSet
from gpuplan.text.output.syntax import WHITESPACE, OutputSyntax


class Section(Enum):
    START = 0  # before or between sections, where reasoning may start
    REASONING = 1
    TEXT = 2


class SectionSplitter:
    """A state machine. `copy.copy` returns an independent one."""

    def __init__(
        self, syntax: OutputSyntax, section: Section, call_markers: Collection[str], allows_text_before_call: bool
    ) -> None:
        self.section = section
        self.buffer = ""  # trailing whitespace and a partial marker, or all text from a call marker on
        self._strips_leading_whitespace = section is Section.REASONING
        self._next_sections = {
            **dict.fromkeys(syntax.text.start, Section.TEXT),
            **dict.fromkeys((syntax.reasoning.end, syntax.text.end, syntax.message_start), Section.START),
            syntax.reasoning.start: Section.REASONING,
        }
        text_markers = [syntax.text.end, syntax.message_start, *(call_markers if allows_text_before_call else ())]
        self._start_markers = MarkerSet([*self._next_sections, *call_markers])
        self._reasoning_markers = MarkerSet([syntax.reasoning.end])
        self._text_markers = MarkerSet(text_markers)

    def split_text(self, text: str, sink: Callable[[Section, str], object], is_final: bool = False) -> bool:
        """Pass the content of `text` to `sink`, without markers. Return True on reaching a call marker."""
        text = self.buffer + text
        while True:
            if self.section is Section.START:
                index = len(text) - len(text.lstrip(WHITESPACE))
                if (marker := self._start_markers.match(text, index, is_final)) is None:
                    self.buffer = text
                    return False
                if not marker:
                    self.section = Section.TEXT
                    continue
            else:
                is_text = self.section is Section.TEXT
                markers = self._text_markers if is_text else self._reasoning_markers
                index, marker = markers.search(text, is_final)
                precedes_no_marker = is_text and not marker and (is_final or not markers.markers)
                content = text if precedes_no_marker else text[:index].rstrip(WHITESPACE)
                self.buffer = text[len(content) :]
                if content := content.lstrip(WHITESPACE) if self._strips_leading_whitespace else content:
                    self._strips_leading_whitespace = False
                    sink(self.section, content)
                if not marker:
                    return False
            if marker not in self._next_sections:
                self.buffer = text[index:]
                return True
            self.section, self._strips_leading_whitespace = self._next_sections[marker], True
            text = text[index + len(marker) :]
