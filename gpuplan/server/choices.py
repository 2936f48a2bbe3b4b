"""Passes the output of one choice from the engine thread to the event loop, which parses it."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuplan.engine.request import (
    FailedEvent,
    FinishedEvent,
    PromptLogprobsEvent,
    RequestEvent,
    RequestHandle,
    TokenEvent,
)
from gpuplan.text.detokenizer import IncrementalDetokenizer
from gpuplan.text.output.parser import Fragment, FragmentKind, OutputParser


class ChoiceDelta(NamedTuple):
    """The output of a choice since the previous `pop_delta`."""

    fragments: list[Fragment]
    token_ids: list[int]
    logprob_tokens: list[TokenEvent]
    text_offsets: list[int]  # of `logprob_tokens`
    prompt_logprob_tokens: Sequence[TokenEvent]
    finish_reason: str | None
    stop_string: str | None

    def join_fragments(self, kind: FragmentKind) -> str:
        return "".join([fragment.text for fragment in self.fragments if fragment.kind == kind])


class Usage(NamedTuple):
    prompt_token_count: int
    cached_token_count: int
    output_token_count: int
    reasoning_token_count: int
    drafted_token_count: int
    accepted_token_count: int


class ChoiceCollector:
    handle: RequestHandle

    def __init__(
        self,
        detokenizer: IncrementalDetokenizer,
        parser: OutputParser | None,
        notify: Callable[[], None],
        is_streaming: bool,
    ) -> None:
        """`notify` is called when the request ends, and also after each token if `is_streaming`."""
        self.output_token_count = 0
        self.reasoning_token_count = 0
        self.first_token_time: float | None = None
        self.finished_event: FinishedEvent | None = None
        self.finish_reason: str | None = None  # set once all output was popped
        self.error: Exception | None = None
        self._is_streaming = is_streaming
        self._detokenizer = detokenizer
        self._parser = parser
        self._notify = notify
        self._pending_events: deque[tuple[str, RequestEvent, int]] = deque()

    def handle_event(self, event: RequestEvent) -> None:
        """Record `event`. This runs on the engine thread, so that no token follows a stop string."""
        detokenizer = self._detokenizer
        offset = detokenizer.decoded_character_count
        if isinstance(event, TokenEvent):
            if detokenizer.is_finished:
                return
            self.output_token_count += 1
            self.first_token_time = self.first_token_time or time.monotonic()
            self._pending_events.append((detokenizer.add_token(event.id), event, offset))
            # `handle` is unset if this token arrived before `add_request` returned. `attach_handle` then cancels.
            if detokenizer.is_finished and hasattr(self, "handle"):
                self.handle.cancel()
        elif isinstance(event, FailedEvent):
            self.error = event.error
        elif isinstance(event, PromptLogprobsEvent):
            self._pending_events.append(("", event, offset))
        else:
            event = event._replace(reason="stop") if detokenizer.is_finished else event
            self._pending_events.append((detokenizer.flush(), event, offset))
            self.finished_event = event
        if self._is_streaming or not isinstance(event, TokenEvent):
            self._notify()

    def attach_handle(self, handle: RequestHandle) -> None:
        self.handle = handle
        if self._detokenizer.is_finished:
            handle.cancel()

    def pop_delta(self) -> ChoiceDelta:
        """Remove the pending events and return them as one delta."""
        parser, text, token_ids, logprob_tokens, text_offsets = self._parser, "", [], [], []
        prompt_logprob_tokens: Sequence[TokenEvent] = ()
        while self._pending_events:
            chunk, event, offset = self._pending_events.popleft()
            if parser is None:
                text += chunk
            elif chunk:
                self.reasoning_token_count += parser.is_reasoning
                parser.feed_text(chunk)
            if isinstance(event, TokenEvent):
                token_ids.append(event.id)
                if event.logprob is not None and event.id not in self._detokenizer.stop_token_ids:
                    logprob_tokens.append(event)
                    text_offsets.append(offset)
            elif isinstance(event, PromptLogprobsEvent):
                prompt_logprob_tokens = event.tokens
            elif isinstance(event, FinishedEvent):
                if parser:
                    parser.close()
                has_calls = event.reason == "stop" and parser and parser.has_complete_calls
                self.finish_reason = "tool_calls" if has_calls else event.reason
        fragments = parser.pop_fragments() if parser else [Fragment("text", text)] * bool(text)
        stop_string = self._detokenizer.matched_stop_string if self.finish_reason == "stop" else None
        return ChoiceDelta(
            fragments, token_ids, logprob_tokens, text_offsets, prompt_logprob_tokens, self.finish_reason, stop_string
        )


def compute_usage(prompt_token_ids: Sequence[Sequence[int]], choices: Sequence[ChoiceCollector]) -> Usage:
    """Return the token counts. Each prompt counts once, regardless of its number of choices."""
    events = [choice.finished_event or FinishedEvent("cancelled", 0) for choice in choices]
    return Usage(
        prompt_token_count=sum(map(len, prompt_token_ids)),
        cached_token_count=sum(event.cached_token_count for event in events[:: len(choices) // len(prompt_token_ids)]),
        output_token_count=sum(choice.output_token_count for choice in choices),
        reasoning_token_count=sum(choice.reasoning_token_count for choice in choices),
        drafted_token_count=sum(event.drafted_token_count for event in events),
        accepted_token_count=sum(event.accepted_token_count for event in events),
    )
