"""The scheduling policy: how many tokens of each request the next step computes. It is device-independent."""

from collections import deque

from gpuplan.engine.cache.manager import KVCacheManager
from gpuplan.engine.cache.sequence import SequenceState
from gpuplan.engine.config import MAX_DRAFT_LENGTH
from gpuplan.engine.request import RequestHandle
from specs.ir.batch_metadata import PREFILL_CHUNK_SIZE

TokenCounts = dict[SequenceState, int]


class Scheduler:
    """Continuous batching: a step holds one token of each decoding sequence, and a chunk of the pending prompts.

    `priority` is a batch-invariant sequence whose consumer is waiting for a token. Only that sequence is scheduled, so
    that paused generations cost no time.
    """

    def __init__(self) -> None:
        self.sequences: dict[RequestHandle, SequenceState] = {}  # in order of arrival
        self.preemption_count = 0
        self.reset(KVCacheManager(), 0, 0)

    def reset(self, cache_manager: KVCacheManager, max_sequence_count: int, prefill_chunk_size: int) -> None:
        """Switch to the empty caches of `cache_manager`, and requeue every unfinished sequence."""
        self.sequences = {handle: sequence for handle, sequence in self.sequences.items() if not sequence.is_finished}
        self.cache_manager = cache_manager
        self.waiting = deque(self.sequences.values())
        self.running: list[SequenceState] = []  # in order of admission
        self._max_sequence_count = max_sequence_count
        self._prefill_chunk_size = prefill_chunk_size
        for sequence in self.waiting:
            sequence.clear_cached_state()

    def add_sequence(self, sequence: SequenceState) -> None:
        """Queue `sequence`, unless it was added before."""
        if sequence.handle not in self.sequences:
            self.sequences[sequence.handle] = sequence
            self.waiting.append(sequence)

    def schedule_step(self, priority: SequenceState | None = None) -> TokenCounts:
        """Admit and preempt sequences, allocate their pages, and return their token counts for the next step."""
        if priority is None:
            self._allocate_next_pages(list(self.running), None)
            while self._admit_next_sequence():
                pass
            return self._assign_token_counts(self.running)
        while (
            priority not in self.running
            and not self._admit_sequence(priority)
            and (paused_sequence := self._find_paused_sequence(priority))
        ):
            self._preempt_sequence(paused_sequence)
        if not self.running:  # the KV cache cannot hold `priority`
            return {}
        sequence = priority if priority in self.running else self.running[0]  # whose completion frees capacity
        self._allocate_next_pages([sequence], priority)
        return self._assign_token_counts([sequence] if sequence in self.running else [])

    def schedule_decode_steps(
        self, sequences: list[SequenceState], max_step_count: int, priority: SequenceState | None = None
    ) -> int:
        """Return how many more decode steps of `sequences` may be submitted before their last tokens are read.

        The count is 0 if the batch must change first. Otherwise the pages for those steps are allocated.
        """
        if sequences != (self.running if priority is None else [priority]):
            return 0
        remaining_count = min(sequence.max_length - 1 - sequence.computed_token_count for sequence in sequences)
        step_count = min(max_step_count, remaining_count)
        if step_count < 1 or (priority is None and self._admit_next_sequence()):
            return 0
        allocate_pages = self.cache_manager.allocate_pages
        has_pages = all(allocate_pages(sequence, sequence.computed_token_count + step_count) for sequence in sequences)
        return step_count if has_pages else 0

    def remove_sequence(self, sequence: SequenceState, *, cache_prefix: bool) -> None:
        self.cache_manager.commit_computed_tokens(sequence, cache_prefix=cache_prefix)
        self.cache_manager.free_sequence(sequence)
        (self.running if sequence in self.running else self.waiting).remove(sequence)

    def _assign_token_counts(self, sequences: list[SequenceState]) -> TokenCounts:
        decode_count = sum(sequence.uncomputed_token_count == 1 for sequence in sequences)
        # A larger chunk would delay the decoding sequences. Their tokens count, unless they would starve the prompts.
        step_size = min(self._prefill_chunk_size, PREFILL_CHUNK_SIZE) if decode_count else self._prefill_chunk_size
        token_budget = full_budget = step_size - (decode_count if decode_count < step_size else 0)
        token_counts = {}
        for sequence in sequences:
            chunk_size = sequence.limit_chunk_size(self._prefill_chunk_size)
            if sequence.prompt_logprobs is not None:  # the prompt's last token is left for a step that samples
                chunk_size = min(chunk_size, sequence.uncomputed_token_count - 1)
            if sequence.uncomputed_token_count == 1:
                token_counts[sequence] = 1
            elif sequence.request.is_batch_invariant:
                remaining_prompt_length = sequence.prompt_length - sequence.computed_token_count
                token_counts[sequence] = sequence.align_chunk(max(1, min(chunk_size, remaining_prompt_length)))
            elif token_budget > 0:
                token_count = self.cache_manager.get_next_chunk_size(sequence, min(chunk_size, token_budget))
                if token_count := sequence.align_chunk(token_count, may_grow=token_budget == full_budget):
                    token_counts[sequence] = token_count
                    token_budget -= token_count
        return token_counts

    def _admit_next_sequence(self) -> bool:
        """Admit the first waiting sequence, and return whether it was admitted.

        It waits while a long prompt is being prefilled, since it may then share the pages of that prompt.
        """
        if not self.waiting:
            return False
        uncomputed_counts = (sequence.uncomputed_token_count for sequence in self.running)
        pending_token_count = sum(token_count for token_count in uncomputed_counts if token_count > 1)
        return pending_token_count < self._prefill_chunk_size and self._admit_sequence(self.waiting[0])

    def _admit_sequence(self, sequence: SequenceState) -> bool:
        # A batch-invariant sequence takes no row of a shared step, but recurrent state slots limit every sequence.
        is_limited = self.cache_manager.state_pool.slot_count or not sequence.request.is_batch_invariant
        if is_limited and len(self.running) >= self._max_sequence_count:
            return False
        if not self.cache_manager.allocate_sequence(sequence):
            return False
        if self.running and not self.cache_manager.allocate_pages(sequence, _get_reserved_length(sequence)):
            self.cache_manager.free_sequence(sequence)
            return False
        self.running.append(sequence)
        self.waiting.remove(sequence)
        return True

    def _allocate_next_pages(self, sequences: list[SequenceState], priority: SequenceState | None) -> None:
        """Allocate pages for each sequence's next token. If none is free, preempt the most recently admitted one."""
        allocate_pages = self.cache_manager.allocate_pages
        for sequence in sequences:
            while sequence in self.running and not allocate_pages(
                sequence, _get_reserved_length(sequence) if len(self.running) > 1 else len(sequence.token_ids)
            ):
                self._preempt_sequence((priority and self._find_paused_sequence(sequence)) or self.running[-1])

    def _find_paused_sequence(self, active_sequence: SequenceState) -> SequenceState | None:
        """Return a paused sequence to preempt for `active_sequence`, or None.

        Each is preempted only once this way, so that alternating generations do not recompute each other per token.
        """
        for sequence in reversed(self.running):
            if sequence is not active_sequence and sequence.request.is_batch_invariant and not sequence.was_preempted:
                return sequence
        return None

    def _preempt_sequence(self, sequence: SequenceState) -> None:
        sequence.was_preempted = True
        self.preemption_count += 1
        self.waiting.appendleft(sequence)
        self.remove_sequence(sequence, cache_prefix=True)


def _get_reserved_length(sequence: SequenceState) -> int:
    """Return the tokens to allocate beside other sequences, which must not shorten a batch-invariant one's draft."""
    length = len(sequence.token_ids)
    if sequence.request.is_batch_invariant:
        return max(length, min(length + MAX_DRAFT_LENGTH, sequence.max_length - 1))
    return length
