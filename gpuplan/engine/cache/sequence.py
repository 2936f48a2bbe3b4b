"""The mutable state of one request: its tokens, and the pages and state slots that hold them."""

from gpuplan.engine.cache.encoder_pool import EncoderOutput
from gpuplan.engine.cache.page_pool import Page
from gpuplan.engine.plans.keys import StepOutput, get_fused_output
from gpuplan.engine.plans.pinning import PinnedPlans
from gpuplan.engine.request import EncoderInput, RequestHandle, TokenEvent
from gpuplan.engine.sampling.state import SamplingState
from specs.ir.image_spans import ImageSpan, find_image_span


class SequenceState:
    def __init__(self, handle: RequestHandle, context_length: int, has_bidirectional_images: bool = False) -> None:
        request = handle.request
        self.handle = handle
        self.request = request
        self.token_ids = list(map(int, request.prompt_token_ids))  # the prompt, then the generated tokens
        self.prompt_length = len(self.token_ids)
        self.max_length = context_length + 1  # the last token is sampled, but never cached
        if request.max_tokens is not None:
            self.max_length = min(self.max_length, self.prompt_length + request.max_tokens)
        self._image_spans = [
            ImageSpan(image.position, image.position + image.row_count)
            for image in request.encoder_inputs
            if image.position is not None
        ]
        self._bidirectional_spans = self._image_spans if has_bidirectional_images else []
        self.sampling_state = SamplingState(request)
        self.prompt_logprobs: list[TokenEvent] | None = [] if request.prompt_logprobs else None  # until reported
        self.drafted_token_count = self.accepted_token_count = 0
        self.computed_token_count = 0  # includes the steps in flight, so it may exceed len(token_ids)
        self.cached_token_count: int | None = None  # prefix cache hit at the first admission
        self.is_finished = False
        self.was_preempted = False
        self.has_failed_check = False  # whether a run-time check failed in a step that it shared
        self.pages: list[Page] = []
        self.state_slots: dict[int, int] = {}  # slot of the recurrent state, by sequence length
        self.encoder_outputs: dict[EncoderInput, EncoderOutput] = {}  # of the inputs that its steps read
        self.pinned_plans: PinnedPlans | None = None  # of a reproducible request

    @property
    def step_output(self) -> StepOutput:
        if self.request.logits_output is not None or self.prompt_logprobs is not None:
            return StepOutput.ALL_LOGITS
        if self.sampling_state.needs_separate_sampler:
            return StepOutput.LAST_LOGITS
        return get_fused_output(self.request.sampling_params)

    @property
    def is_isolated(self) -> bool:
        """Whether it shares no step with another sequence."""
        return self.request.is_batch_invariant or self.has_failed_check or self.prompt_logprobs is not None

    @property
    def uncomputed_token_count(self) -> int:
        return len(self.token_ids) - self.computed_token_count

    @property
    def min_chunk_size(self) -> int:
        """The token count of its largest bidirectional image, which one step must compute; otherwise 1."""
        return max((span.stop - span.start for span in self._bidirectional_spans), default=1)

    def align_chunk(self, token_count: int, may_grow: bool = True) -> int:
        """Return the size of the next chunk, changed so that it does not end inside a bidirectional image.

        The chunk is shortened to the image's start. If it starts in the image, it extends to the image's end with
        `may_grow`, and is empty without.
        """
        start, stop = self.computed_token_count, self.computed_token_count + token_count
        if not (token_count and (span := find_image_span(self._bidirectional_spans, stop))):
            return token_count
        return span.start - start if span.start > start else (span.stop - start) * may_grow

    def has_image_tokens(self, token_count: int) -> bool:
        """Return whether any of the next `token_count` tokens belongs to an image."""
        start = self.computed_token_count
        return any(start < span.stop and span.start < start + token_count for span in self._image_spans)

    def get_cache_keys(self) -> list[int]:
        """Return the prefix cache's key of each token: its id, and the digest of an input that first affects it."""
        keys = self.token_ids.copy()
        for encoder_input in self.request.encoder_inputs:
            keys[encoder_input.position or 0] += int.from_bytes(encoder_input.digest, "big") << 32
        return keys

    def clear_cached_state(self) -> None:
        self.pages, self.state_slots, self.encoder_outputs, self.computed_token_count = [], {}, {}, 0

    def limit_chunk_size(self, prefill_chunk_size: int) -> int:
        """Return the maximum token count of its prefill chunks, given the model's."""
        return min(prefill_chunk_size, self.request.max_chunk_size or prefill_chunk_size)
