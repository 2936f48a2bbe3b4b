"""Runs one request on the calling thread: streams its text, or computes its logits."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from executors.interface import Array
from executors.locking import RUNTIME_LOCK
from gpuplan.engine.core import EngineCore
from gpuplan.engine.request import (
    EncoderInput,
    FailedEvent,
    FinishedEvent,
    Request,
    RequestEvent,
    RequestHandle,
    TokenEvent,
)
from gpuplan.support.console import show_count_progress
from specs.ir.batch_metadata import PREFILL_CHUNK_SIZE

if TYPE_CHECKING:
    from gpuplan.text.tokenizer import Tokenizer

TokenStream = Generator[int, None, None]


class Generation(Iterator[str]):
    """The text of one request, with its statistics. Threads may share it."""

    def __init__(
        self,
        engine: EngineCore,
        tokenizer: Tokenizer,
        request: Request,
        stop: Sequence[str] = (),
        get_token_bytes: Callable[[int], bytes] | None = None,
        **stream_options: Any,
    ) -> None:
        """`stream_options` are those of `stream_token_ids`."""
        from gpuplan.text.detokenizer import stream_text

        self.prompt_token_count = len(request.prompt_token_ids)
        self.output_token_ids: list[int] = []
        self.is_truncated = False  # whether a length limit ended it, not a stop token or a stop string
        self.is_context_full = False
        self._first_token_time = self._last_token_time = 0.0
        self._engine = engine
        self._finished_events: list[FinishedEvent] = []
        self._token_ids = stream_token_ids(engine, request, on_finish=self._finished_events.append, **stream_options)
        self._text_chunks = stream_text(tokenizer, self._record_tokens(request.max_tokens), stop, get_token_bytes)

    def __next__(self) -> str:
        with RUNTIME_LOCK:
            try:
                return next(self._text_chunks)
            except BaseException:
                self._token_ids.close()  # cancels the request after a stop string or an error
                raise

    @property
    def tokens_per_second(self) -> float:
        """The decode rate, from the first token to the last."""
        decoded_count = len(self.output_token_ids) - 1
        return decoded_count / (self._last_token_time - self._first_token_time) if decoded_count > 0 else 0.0

    def read_draft_counts(self) -> tuple[int, int]:
        """Return how many speculative tokens were verified and accepted. Call this after the last chunk."""
        if not self._finished_events:  # a stop string cancelled the request, which ends at the next step
            self._engine.step()
        events = self._finished_events
        return sum(event.drafted_token_count for event in events), sum(event.accepted_token_count for event in events)

    def _record_tokens(self, max_tokens: int | None) -> Iterator[int]:
        for token_id in self._token_ids:
            self._last_token_time = time.perf_counter()
            self._first_token_time = self._first_token_time or self._last_token_time
            self.output_token_ids.append(token_id)
            yield token_id
        self.is_truncated = True
        self.is_context_full = len(self.output_token_ids) != max_tokens


def stream_token_ids(
    engine: EngineCore,
    request: Request,
    is_interrupted: Callable[[], bool] = lambda: False,
    *,
    prepare: bool = True,
    on_finish: Callable[[FinishedEvent], None] = lambda _: None,
) -> TokenStream:
    """Yield the tokens of `request`, running the steps on this thread. Closing the generator cancels the request.

    With `prepare`, missing plans are compiled before the first token, and weights may be offloaded to fit the prompt.
    """
    events: deque[RequestEvent] = deque()

    def handle_event(event: RequestEvent) -> None:
        events.append(event)
        if isinstance(event, FinishedEvent):
            on_finish(event)

    handle = (engine.prepare_and_add_request if prepare else engine.add_request)(request, handle_event)
    try:
        if len(request.prompt_token_ids) > engine.runner.prefill_chunk_size:
            _prefill_with_progress(engine, handle, lambda: bool(events) or is_interrupted())
        while not is_interrupted():
            if not events:
                engine.step(handle)
            elif isinstance(event := events.popleft(), TokenEvent):
                yield event.id
            elif isinstance(event, FailedEvent):
                raise event.error
            else:
                return
    finally:
        handle.cancel()


def _prefill_with_progress(engine: EngineCore, handle: RequestHandle, should_stop: Callable[[], bool]) -> None:
    reported_count = 0
    with show_count_progress("Prefill", 0, len(handle.request.prompt_token_ids)) as advance_progress:
        while not should_stop():
            engine.step(handle)
            computed_count = max(reported_count, engine.get_computed_token_count(handle))
            advance_progress(computed_count - reported_count)
            reported_count = computed_count


def compute_logits(
    engine: EngineCore,
    token_ids: Sequence[int],
    chunk_size: int | None = None,
    encoder_inputs: Sequence[EncoderInput] = (),
) -> Array:
    """Return the logits after each of `token_ids`, in steps of at most `chunk_size` tokens."""
    runner = engine.runner
    runner.validate_token_ids(token_ids)
    runner.get_required_context_length(len(token_ids))  # rejects a count that is too large to allocate
    logits = np.empty((len(token_ids), runner.logits_width), np.float32)
    request = Request(
        token_ids,
        max_tokens=1,
        max_chunk_size=chunk_size or PREFILL_CHUNK_SIZE,
        is_batch_invariant=True,
        is_reproducible=True,
        logits_output=logits,
        encoder_inputs=encoder_inputs,
    )
    if len(token_ids):
        next(stream_token_ids(engine, request), None)
    return logits
