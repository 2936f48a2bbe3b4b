"""The base of the protocols whose answer is a sequence of blocks: reasoning, text and calls."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from gpuplan.server.choices import ChoiceDelta, Usage
from gpuplan.server.protocols.generation import ResponseWriter
from gpuplan.server.transport import JsonObject, encode_json
from gpuplan.text.output.parser import Fragment


class BlockWriter(ResponseWriter):
    """A block is identified by its first fragment. A whole response is the stream's final state."""

    _final_delta: ChoiceDelta

    def __init__(self) -> None:
        self._finished_blocks: list[JsonObject] = []
        self._block: Fragment | None = None
        self._block_chunks: list[str] = []
        self._events: list[JsonObject] = []

    @abstractmethod
    def _start_block(self, block: Fragment) -> None: ...

    @abstractmethod
    def _extend_block(self, block: Fragment, text: str) -> None: ...

    @abstractmethod
    def _finish_block(self, block: Fragment, text: str, is_truncated: bool) -> JsonObject:
        """Return the complete block. `text` is its content, or a call's arguments."""

    @abstractmethod
    def _format_final_response(self, usage: Usage) -> JsonObject: ...

    def format_response(self, choices: Sequence[ChoiceDelta], usage: Usage) -> JsonObject:
        self._add_delta(*choices)
        return self._format_final_response(usage)

    def format_delta(self, choice_index: int, delta: ChoiceDelta) -> str:
        self._add_delta(delta)
        return self._pop_events()

    def _add_delta(self, delta: ChoiceDelta) -> None:
        for fragment in delta.fragments:
            if not self._block or fragment.kind == "call" or fragment.kind not in (self._block.kind, "arguments"):
                self._close_block(is_truncated=False)
                self._block = fragment
                self._start_block(fragment)
            if fragment.kind != "call":
                self._block_chunks.append(fragment.text)
                self._extend_block(self._block, fragment.text)
        if delta.finish_reason:
            self._final_delta = delta
            self._close_block(is_truncated=delta.finish_reason == "length")

    def _close_block(self, is_truncated: bool) -> None:
        if self._block:
            self._finished_blocks.append(self._finish_block(self._block, "".join(self._block_chunks), is_truncated))
            self._block, self._block_chunks = None, []

    def _add_event(self, event_type: str, **fields: Any) -> None:
        self._events.append({"type": event_type, **fields})

    def _pop_events(self) -> str:
        events, self._events = self._events, []
        return "".join([f"event: {event['type']}\ndata: {encode_json(event)}\n\n" for event in events])
