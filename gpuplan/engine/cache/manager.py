"""Allocates KV pages, recurrent state slots and encoder pages to sequences, and maintains the prefix cache."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuplan.engine.cache.capacity import CacheCapacity
from gpuplan.engine.cache.encoder_pool import EncoderPagePool, count_encoder_pages
from gpuplan.engine.cache.page_pool import Page, PagePool, get_path_from_root
from gpuplan.engine.cache.prefix_offloader import OffloadTarget, PrefixOffloader
from gpuplan.engine.cache.sequence import SequenceState
from gpuplan.engine.cache.state_pool import StateSlotPool
from gpuplan.engine.cache.window_pool import SlidingWindow, WindowPagePool
from specs.ir.attributes import CacheKind
from specs.ir.batch_metadata import PAGE_SIZE, ScheduledChunk
from specs.ir.image_spans import ImageSpan
from specs.support.integers import ceil_div

# Chat templates often end a prompt with a few tokens that the next turn's prompt lacks, so the snapshot precedes them.
SNAPSHOT_MARGIN_TOKENS = 8


class _PrefixMatch(NamedTuple):
    pages: list[Page]
    length: int
    state_slot: int | None


class KVCacheManager:
    """Without `capacity` it has no pages."""

    def __init__(
        self,
        capacity: CacheCapacity | None = None,
        context_length: int = 0,
        state_slot_count: int = 0,
        window: SlidingWindow | None = None,
        enable_prefix_caching: bool = False,
        offload_target: OffloadTarget | None = None,
    ) -> None:
        self.window_pool = window and WindowPagePool(window)
        self.page_pool = PagePool(self.window_pool.evict_page) if self.window_pool else PagePool()
        self.state_pool = StateSlotPool(state_slot_count)
        self.encoder_pool = EncoderPagePool()
        self._capacity = capacity
        self._context_length = context_length
        self._enable_prefix_caching = enable_prefix_caching
        self._offloader = None
        if capacity and offload_target:
            pools = (self.page_pool, self.window_pool, self.state_pool)
            self._offloader = PrefixOffloader(offload_target, capacity.get_storages, *pools)

    @property
    def allocated_page_and_slot_count(self) -> int:
        page_count = self.page_pool.page_count - self.page_pool.available_page_count
        window_page_count = self.window_pool.allocated_page_count if self.window_pool else 0
        page_count += window_page_count + self.encoder_pool.allocated_page_count
        return page_count + self.state_pool.allocated_slot_count

    @property
    def max_token_count(self) -> float:
        """The longest sequence that the pools can hold, as far as failures to grow them have shown."""
        max_page_counts = dict(self._capacity.max_page_counts) if self._capacity else {}
        max_page_counts.pop(CacheKind.ENCODER, None)
        if self.window_pool and max_page_counts[CacheKind.WINDOW] >= self.window_pool.window.max_pages_per_sequence:
            del max_page_counts[CacheKind.WINDOW]
        return PAGE_SIZE * min(max_page_counts.values(), default=math.inf)

    def can_hold_encoder_outputs(self, sequence: SequenceState) -> bool:
        """Return False if failures to grow the encoder's pool have shown that it is too small for `sequence` alone."""
        assert self._capacity
        page_count = count_encoder_pages(sequence.request.encoder_inputs)
        return page_count <= self._capacity.max_page_counts.get(CacheKind.ENCODER, 0)

    def allocate_sequence(self, sequence: SequenceState) -> bool:
        """Allocate pages for the tokens of `sequence`, reusing its cached prefix. Return False if too few are free."""
        # The last token is always computed, since its logits are needed.
        reusable_ids = sequence.get_cache_keys()[:-1][: sequence.request.max_cached_length]
        match = self._find_admissible_match(sequence, reusable_ids)
        if match and self._offloader and self._offloader.restore_prefix(reusable_ids, match.length):
            match = self._find_admissible_match(sequence, reusable_ids)
        if match is None or not self._acquire_encoder_outputs(sequence, match.length):
            return False
        pages, length, slot = match
        self.page_pool.acquire_pages(pages, length)
        sequence.pages, sequence.computed_token_count = pages, length
        self._move_window(sequence, length)
        self.allocate_pages(sequence, len(sequence.token_ids))
        if slot is not None:
            sequence.state_slots[length] = self.state_pool.acquire_slot(slot)
        if sequence.cached_token_count is None:
            sequence.cached_token_count = length
        return True

    def _acquire_encoder_outputs(self, sequence: SequenceState, cached_length: int) -> bool:
        """Acquire the outputs that the tokens after `cached_length` read. Return False if too few pages are free."""
        inputs = [
            encoder_input
            for encoder_input in sequence.request.encoder_inputs
            if encoder_input.position is None or encoder_input.position + encoder_input.row_count > cached_length
        ]
        if inputs:
            assert self._capacity
            if not self._capacity.grow_pool(CacheKind.ENCODER, self.encoder_pool.count_required_pages(inputs)):
                return False
            self.encoder_pool.grow(self._capacity.page_counts[CacheKind.ENCODER])
            sequence.encoder_outputs = self.encoder_pool.acquire_outputs(inputs)
        return True

    def _find_admissible_match(self, sequence: SequenceState, reusable_ids: list[int]) -> _PrefixMatch | None:
        """Return the cached prefix, if the pools can hold `sequence`. Acquiring it may evict tokens, so check first."""
        match = self._match_prefix(reusable_ids)
        shared_page_count = sum(bool(page.ref_count) for page in match.pages)
        return match if self._grow_pools(sequence, len(sequence.token_ids), shared_page_count) else None

    def allocate_pages(self, sequence: SequenceState, length: int) -> bool:
        """Extend the pages of `sequence` to `length` tokens. Return False, and add none, if too few are available."""
        if length > self._context_length:
            return False
        if length > PAGE_SIZE * len(sequence.pages):
            if not self._grow_pools(sequence, length, len(sequence.pages)):
                return False
            self.page_pool.allocate_pages(sequence.pages, length)
        if self.window_pool:
            self.window_pool.reserve_pages(sequence, length)
        return True

    def _grow_pools(self, sequence: SequenceState, length: int, referenced_page_count: int) -> bool:
        """Grow the pools if `length` tokens of `sequence` do not fit, and return whether they then do."""
        assert self._capacity
        unavailable_count = self.page_pool.page_count - self.page_pool.available_page_count
        required_counts = {CacheKind.FULL: unavailable_count + ceil_div(length, PAGE_SIZE) - referenced_page_count}
        if self.window_pool:
            required_counts[CacheKind.WINDOW] = self.window_pool.count_required_pages(sequence, length)
        has_capacity = all(self._capacity.grow_pool(kind, page_count) for kind, page_count in required_counts.items())
        self.page_pool.grow(self._capacity.page_counts[CacheKind.FULL])
        if self.window_pool:
            self.window_pool.grow(self._capacity.page_counts[CacheKind.WINDOW])
        return has_capacity

    def _match_prefix(self, token_ids: list[int]) -> _PrefixMatch:
        """Return the longest cached prefix of `token_ids` from which a sequence can continue."""
        snapshots: Sequence[tuple[int | None, int | None]] = (
            self.state_pool.match_snapshots(token_ids) if self.state_pool.slot_count else [(None, None)]
        )
        for snapshot_length, slot in snapshots:
            for page, length in self.page_pool.find_prefixes(token_ids[:snapshot_length]):
                if length < (snapshot_length or 0):
                    break
                if self.window_pool is None or self.window_pool.can_continue(page, length):
                    return _PrefixMatch(get_path_from_root(page), length, slot)
        return _PrefixMatch([], 0, None)

    def _move_window(self, sequence: SequenceState, stop: int) -> list[int]:
        """Allocate window pages for the tokens of `sequence` up to `stop`, and return their page table."""
        if self.window_pool is None:
            return []
        indices = self.window_pool.window.get_page_range(_get_confirmed_length(sequence), stop)
        max_cached_length = sequence.request.max_cached_length
        checkpoint_length = sequence.prompt_length if max_cached_length is None else max_cached_length
        self.window_pool.move_window(sequence, sequence.pages, indices, checkpoint_length)
        return self.window_pool.build_page_table(sequence.pages, indices)

    def get_next_chunk_size(self, sequence: SequenceState, max_token_count: int) -> int:
        """Return the token count of the next prefill chunk, which ends at the snapshot length if it would cross it."""
        tokens_until_snapshot = self._get_snapshot_length(sequence) - sequence.computed_token_count
        return min(
            max_token_count, tokens_until_snapshot if tokens_until_snapshot > 0 else sequence.uncomputed_token_count
        )

    def _get_snapshot_length(self, sequence: SequenceState) -> int:
        """Return the prompt length at which to cache the recurrent state, or at most 0 for no snapshot."""
        if not (self._enable_prefix_caching and self.state_pool.slot_count):
            return 0
        if sequence.request.max_cached_length is not None:
            return min(sequence.request.max_cached_length, sequence.prompt_length - 1)
        return sequence.prompt_length - SNAPSHOT_MARGIN_TOKENS

    def advance_sequence(
        self, sequence: SequenceState, token_count: int, step_count: int = 1, *, saves_every_state: bool = False
    ) -> list[ScheduledChunk]:
        """Advance `sequence` by `step_count` chunks of `token_count` tokens, and return those chunks.

        `allocate_pages` must already have covered them. With `saves_every_state`, each token gets its own slot of
        recurrent state, so that the sequence can be truncated after any of them.
        """
        page_table, seed = [page.page_id for page in sequence.pages], sequence.request.seed % 2**31
        window_page_table = self._move_window(sequence, sequence.computed_token_count + step_count * token_count)
        chunks, encoder_fields = [], _get_encoder_fields(sequence)
        for _ in range(step_count):
            start, read_slot, write_slots = sequence.computed_token_count, -1, [-1]
            stop = sequence.computed_token_count = start + token_count
            if self.state_pool.slot_count:
                lengths = range(start + 1 if saves_every_state else stop, stop + 1)
                read_slot, write_slots = sequence.state_slots.get(start, -1), []
                for length in lengths:
                    sequence.state_slots[length] = self.state_pool.allocate_slot()
                    write_slots.append(sequence.state_slots[length])
            chunks.append(
                ScheduledChunk(
                    start,
                    token_count,
                    page_table,
                    seed,
                    read_slot,
                    write_slots[-1],
                    write_slots[:-1],
                    window_page_table,
                    **encoder_fields,
                )
            )
        return chunks

    def truncate_sequence(self, sequence: SequenceState, length: int) -> None:
        """Discard what was computed for `sequence` beyond `length`, which is at least its confirmed length."""
        sequence.computed_token_count = length
        for slot_length in [slot_length for slot_length in sequence.state_slots if slot_length > length]:
            self.state_pool.free_slot(sequence.state_slots.pop(slot_length))

    def commit_computed_tokens(self, sequence: SequenceState, *, cache_prefix: bool) -> None:
        """Free the outdated state slots of `sequence`. With `cache_prefix`, add its tokens to the prefix cache."""
        length = _get_confirmed_length(sequence)
        for outdated_length in [slot_length for slot_length in sequence.state_slots if slot_length < length]:
            self.state_pool.free_slot(sequence.state_slots.pop(outdated_length))
        if not (cache_prefix and self._enable_prefix_caching):
            return
        if sequence.request.max_cached_length is not None:
            length = min(length, sequence.request.max_cached_length)
        cache_keys = sequence.get_cache_keys()
        self.page_pool.cache_prefix(sequence.pages, cache_keys, length)
        is_snapshot_length = sequence.is_finished or length == self._get_snapshot_length(sequence)
        snapshot_slot = sequence.state_slots.get(length) if is_snapshot_length else None
        if snapshot_slot is not None:
            self.state_pool.cache_snapshot(snapshot_slot, cache_keys[:length])
        if self._offloader:
            self._offloader.save_prefix(sequence.pages, length, snapshot_slot, is_final=sequence.is_finished)

    def free_sequence(self, sequence: SequenceState) -> None:
        if self.window_pool:
            self.window_pool.free_sequence(sequence)
        self.page_pool.free_pages(sequence.pages)
        for slot in sequence.state_slots.values():
            self.state_pool.free_slot(slot)
        for output in sequence.encoder_outputs.values():
            self.encoder_pool.release_output(output)
        sequence.clear_cached_state()
        if sequence.is_finished and self._capacity:
            self._capacity.clear_memory_limits()


def _get_encoder_fields(sequence: SequenceState) -> dict[str, Any]:
    """Return the fields of `ScheduledChunk` through which a step finds the outputs of the encoder."""
    image_spans = []
    for encoder_input in sequence.request.encoder_inputs:
        output, start = sequence.encoder_outputs.get(encoder_input), encoder_input.position
        page_ids = output.page_ids if output else []
        if start is None:
            return {"encoder_page_table": page_ids, "encoder_length": encoder_input.row_count}
        image_spans.append(ImageSpan(start, start + encoder_input.row_count, encoder_input.grid, page_ids))
    return {"image_spans": image_spans}


def _get_confirmed_length(sequence: SequenceState) -> int:
    """Return the computed token count of `sequence`, excluding in-flight steps and unverified drafts."""
    return min(sequence.computed_token_count, len(sequence.token_ids) - 1)
