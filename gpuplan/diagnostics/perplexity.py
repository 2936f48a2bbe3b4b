"""Measures perplexity as llama-perplexity does, so that the figures of the two are comparable."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuplan.engine.core import EngineCore
from gpuplan.engine.request import FailedEvent, PromptLogprobsEvent, Request, RequestEvent
from gpuplan.text.tokenizer import Tokenizer
from specs.support.errors import UserError

DEFAULT_CHUNK_LENGTH = 512
MIN_CHUNK_LENGTH = 6  # scores two tokens, the fewest that have a standard error


class Perplexity(NamedTuple):
    value: float
    standard_error: float
    scored_token_count: int

    @classmethod
    def from_losses(cls, losses: Sequence[float]) -> "Perplexity":
        """Summarize `losses`, the negative log probabilities of the scored tokens."""
        with np.errstate(over="ignore"):
            value = float(np.exp(np.mean(losses)))
        return cls(value, value * float(np.std(losses, ddof=1)) / math.sqrt(len(losses)), len(losses))


def split_into_chunks(tokenizer: Tokenizer, text: str, chunk_length: int) -> list[list[int]]:
    """Return the whole chunks of `text`'s tokens, or one shorter chunk. BOS replaces the first token of each."""
    prefix = tokenizer.prompt_prefix
    token_ids = [*prefix, *tokenizer.encode(text.removesuffix("\n"))]
    chunk_length = min(chunk_length, len(token_ids))
    if chunk_length < MIN_CHUNK_LENGTH:
        raise UserError(f"the text and --context must have at least {MIN_CHUNK_LENGTH} tokens, got {chunk_length}")
    starts = range(0, len(token_ids) - chunk_length + 1, chunk_length)
    return [[*prefix, *token_ids[start + len(prefix) : start + chunk_length]] for start in starts]


def compute_losses(engine: EngineCore, chunk: Sequence[int]) -> list[float]:
    """Return the negative log probabilities of the second half of `chunk`. The first half is only their context."""
    events: list[RequestEvent] = []
    request = Request(chunk, max_tokens=0, prompt_logprobs=True, is_reproducible=True)
    handle = engine.prepare_and_add_request(request, events.append)
    while not events:
        engine.step(handle)
    if isinstance(event := events[0], FailedEvent):
        raise event.error
    assert isinstance(event, PromptLogprobsEvent)
    return [-(token.logprob or 0.0) for token in event.tokens[len(chunk) // 2 :]]
