"""A generation request, its handle, and the events that the engine reports for it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from executors.interface import Array
from specs.ir.sampling import SamplingParams
from specs.support.errors import UserError

MAX_TOP_LOGPROBS = 20
FinishReason = Literal["stop", "length", "cancelled"]


class CacheFullError(UserError):
    """A prompt fits in the model's context, but not in the device's memory."""

    def __init__(self, token_count: int, max_token_count: int) -> None:
        super().__init__(
            f"the prompt has {token_count:,} tokens, but the device's memory holds the KV cache of "
            f"{max_token_count:,}; use --cache-type int8, or --context {token_count} to reserve that memory first"
        )


class Grammar(Protocol):
    @property
    def is_active(self) -> bool:
        """False while any token may come next. Only `accept_token` changes it."""

    def copy(self) -> "Grammar":
        """Return a grammar in the same state, which accepts tokens independently."""

    def compute_token_bitmask(self) -> Array:
        """Return int32 words, in which bit `id % 32` of word `id // 32` is set if that token may come next."""

    def accept_token(self, token: int) -> None: ...


@dataclass(frozen=True, eq=False)
class EncoderInput:
    """The inputs of one run of a model's encoder. `EncoderRunner.create_input` creates it."""

    arrays: Mapping[str, Array]
    digest: bytes  # of the arrays and of the encoder's graph
    row_count: int  # of the outputs
    # The prompt index from which the output rows replace token embeddings. None if cross-attention reads the rows.
    position: int | None = None
    grid: tuple[int, int] | None = None  # as in `ImageSpan`


@dataclass(frozen=True)
class Request:
    prompt_token_ids: Sequence[int]
    max_tokens: int | None = None  # None generates until the context is full
    sampling_params: SamplingParams = field(default_factory=SamplingParams)
    seed: int = 0
    stop_token_ids: Collection[int] = ()  # a stop token is reported, and ends the request
    presence_penalty: float = 0  # subtracted once from the logit of each generated token
    frequency_penalty: float = 0  # subtracted once per occurrence
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: Grammar | None = None
    logprobs: int | None = None  # number of top logprobs to report in addition to the sampled token's
    prompt_logprobs: bool = False  # if True, the first event is a PromptLogprobsEvent, and no prefix is cached
    max_cached_length: int | None = None  # if set, only this many leading tokens use the prefix cache
    max_chunk_size: int | None = None  # if set, limits the prefill chunks
    # Kernels for different step sizes round differently. A batch-invariant request shares no step, and recomputes
    # generated tokens one by one after a preemption, so that other requests cannot change its output.
    is_batch_invariant: bool = False
    is_reproducible: bool = False  # if True, the timing of background compilation cannot change its plans
    logits_output: Array | None = None  # if set, receives the logits of every prompt token, and nothing is sampled
    encoder_inputs: Sequence[EncoderInput] = ()  # one for cross-attention, or any number of images, in order

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 0:
            raise UserError(f"max_tokens must be 0 or more, got {self.max_tokens}")
        if not 0 <= (self.logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise UserError(f"logprobs must be from 0 to {MAX_TOP_LOGPROBS}, got {self.logprobs}")
        biases = (self.presence_penalty, self.frequency_penalty, *self.logit_bias.values())
        for bias in biases:
            if not abs(bias) <= 1e6:  # also rejects NaN
                raise UserError(f"penalties and logit_bias values must be from -1e6 to 1e6, got {bias}")

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.sampling_params.repeat_penalty != 1)


class TokenEvent(NamedTuple):
    """Log probabilities are computed from the raw logits, before the temperature, penalties and grammar."""

    id: int
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()


class PromptLogprobsEvent(NamedTuple):
    tokens: Sequence[TokenEvent]  # each token of the prompt but the first


class FinishedEvent(NamedTuple):
    reason: FinishReason
    cached_token_count: int  # prompt tokens that were found in the prefix cache
    drafted_token_count: int = 0  # speculative tokens that were verified
    accepted_token_count: int = 0  # those of them that were correct


class FailedEvent(NamedTuple):
    error: Exception


RequestEvent = TokenEvent | PromptLogprobsEvent | FinishedEvent | FailedEvent


class RequestHandle:
    """`listener` receives each token and then one FinishedEvent or FailedEvent, on the thread that runs the step."""

    def __init__(self, request: Request, listener: Callable[[RequestEvent], None]) -> None:
        self.request = request
        self.listener = listener
        self.is_cancelled = False

    def cancel(self) -> None:
        """Cancel the request, from any thread. If `listener` calls this, it receives no further token."""
        self.is_cancelled = True
