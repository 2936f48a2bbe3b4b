"""The sizes of a language model's context, page pools and steps. Computing them needs no device."""

from collections.abc import Callable
from dataclasses import replace

from executors.locking import synchronized_cached_property
from gpuplan.engine.cache.window_pool import SlidingWindow
from gpuplan.engine.config import EngineConfig
from gpuplan.engine.model_traits import ModelTraits, find_model_traits
from gpuplan.engine.plans.keys import BatchBinder
from gpuplan.runtime.buckets import get_decode_bucket, get_prefill_bucket, get_token_bucket
from gpuplan.runtime.memory_budget import choose_memory_config
from gpuplan.runtime.model_source import ModelSource
from planner.memory.page_pools import PageCounts
from planner.plan.physical_plan import Plan
from specs.binding.binder import read_param
from specs.ir.attributes import CacheKind
from specs.ir.batch_metadata import PAGE_SIZE, PREFILL_CHUNK_SIZE, BatchShape, ScheduledChunk
from specs.ir.graph import AttentionAttributes
from specs.ir.image_spans import ROTARY_POSITIONS_INPUT
from specs.parser.syntax_tree import ENCODER_ENTRY_POINT
from specs.support.errors import UserError
from specs.support.integers import ceil_div, ceil_power_of_two, round_up

MAX_CONTEXT_LENGTH = 1 << 20  # for a spec that states none
UNSTATED_INITIAL_CONTEXT = 1 << 15  # such a spec is bound for this context, until a sequence is longer
DEFAULT_CACHE_TOKENS = 4096  # the initial size of the KV cache per sequence, without an explicit context
MAX_CACHED_CONTEXT_COUNT = 4  # full contexts to which the KV cache of a batch may grow
# The choices under a memory limit.
PREFILL_CHUNK_SIZES = (PREFILL_CHUNK_SIZE, 128, 32)
FALLBACK_CACHE_TOKENS = (2048, 1024)
MAX_ENCODER_PAGES = 1 << 20  # the device's memory limits the pool first
MAX_IN_FLIGHT_SUBMISSIONS = 3  # enough to hide the host time of a step
STATE_SLOTS_PER_SEQUENCE = MAX_IN_FLIGHT_SUBMISSIONS + 1  # each step in flight writes one, and the oldest reads one
DRAFT_STATE_SLOTS = 2  # further slots in the whole pool, since each verified token writes one


class CacheSizing:
    """`ModelRunner` changes the attributes, and then drops the plans and the caches that depend on them."""

    def __init__(
        self,
        source: ModelSource,
        bind_batch: BatchBinder,
        context_length: int | None,
        cache_format: str,
        enable_speculation: bool,
    ) -> None:
        stated_length = _read_length_param(source, "max_context")
        initial_length = _read_length_param(source, "initial_context") or stated_length or UNSTATED_INITIAL_CONTEXT
        trained_length = stated_length or MAX_CONTEXT_LENGTH
        if context_length is not None and not 0 < context_length <= trained_length:
            raise UserError(
                f"the context must be from 1 to {trained_length:,} tokens for this model, not {context_length:,}"
            )
        self.max_context_length = context_length or trained_length
        # The spec's `context`. It is below `max_context_length` only if the spec computes differently beyond it, or
        # states no limit, since every plan depends on it.
        self.graph_context_length = context_length or min(initial_length, trained_length)
        self.initial_cache_tokens = context_length or min(DEFAULT_CACHE_TOKENS, self.graph_context_length)
        self.prefill_chunk_size = PREFILL_CHUNK_SIZE
        self.config = EngineConfig()
        self.budgeted_limit: int | None = None  # the memory limit for which the sizes were chosen
        self.has_stated_context = stated_length is not None
        self._encoder_length = (source.spec.encoded_names and _read_length_param(source, "max_encoder_length")) or 0
        self._has_encoder = ENCODER_ENTRY_POINT in source.spec.entry_points
        self._has_rotary_positions = self._has_encoder and ROTARY_POSITIONS_INPUT in source.spec.inputs
        self._bind_batch = bind_batch
        self._cache_format = cache_format
        self._enable_speculation = enable_speculation
        self._is_default_context = context_length is None

    @synchronized_cached_property
    def traits(self) -> ModelTraits:
        return find_model_traits(self._bind_batch, self._create_minimal_batch_shape())

    @synchronized_cached_property
    def has_bidirectional_images(self) -> bool:
        nodes = self._bind_batch(replace(self.traits.minimal_batch, has_images=True)).list_nodes()
        return any(isinstance(node.attributes, AttentionAttributes) and node.attributes.has_last_keys for node in nodes)

    @property
    def can_speculate(self) -> bool:
        """A wrong draft could fail a run-time check, so a model with checks gets none."""
        return self._enable_speculation and self.config.enable_speculation and not self.traits.has_checks

    @property
    def max_in_flight_count(self) -> int:
        """Each step in flight takes a slot of recurrent state, so one fewer leaves memory for snapshots."""
        has_snapshots = self.config.enable_prefix_caching and self.traits.is_recurrent
        return MAX_IN_FLIGHT_SUBMISSIONS - has_snapshots

    def validate_cache_tokens(self, cache_tokens: int | None) -> None:
        min_token_count = 1 if self._is_default_context else self.max_context_length
        if cache_tokens is not None and cache_tokens < min_token_count:
            raise UserError(
                f"the cache must hold at least one context, of {min_token_count:,} tokens, not {cache_tokens:,}"
            )

    def fit_memory_limit(self, limit: int, plan_step: Callable[[BatchShape], Plan]) -> frozenset[object]:
        """Choose the sizes of the prefill chunk and the KV cache. Return the keys of the weights to offload."""
        token_counts = [self.initial_cache_tokens]
        if self._is_default_context:
            token_counts += [count for count in FALLBACK_CACHE_TOKENS if count < self.initial_cache_tokens]
        chunk_sizes = dict.fromkeys(get_token_bucket(min(size, token_counts[0])) for size in PREFILL_CHUNK_SIZES)
        self.initial_cache_tokens, self.prefill_chunk_size, offloaded_keys = choose_memory_config(
            {count: self.count_pages(count, 1) for count in token_counts},
            list(chunk_sizes),
            limit,
            lambda token_count: plan_step(self.get_batch_shape(token_count)),
        )
        self.budgeted_limit = limit
        return offloaded_keys

    def get_graph_context_length(self, token_count: int) -> int:
        """Return the `context` for which the spec must be bound to run a sequence of `token_count` tokens."""
        if token_count <= self.graph_context_length:
            return self.graph_context_length
        return self.max_context_length if self.has_stated_context else ceil_power_of_two(token_count)

    def get_sliding_window(self, context_length: int) -> SlidingWindow | None:
        size = max((size for size in self.traits.window_sizes if size < context_length), default=None)
        return SlidingWindow(size, self.prefill_chunk_size, self.config.enable_prefix_caching) if size else None

    def count_pages(self, token_count: int, sequence_count: int) -> PageCounts:
        """Return the pool sizes for `token_count` tokens in total, of at most `sequence_count` sequences."""
        page_counts = {CacheKind.FULL: ceil_div(token_count, PAGE_SIZE)}
        if window := self.get_sliding_window(self.graph_context_length):
            max_window_page_count = sequence_count * window.max_pages_per_sequence
            page_counts[CacheKind.WINDOW] = min(page_counts[CacheKind.FULL], max_window_page_count)
        if self._has_encoder:
            page_counts[CacheKind.ENCODER] = max(1, ceil_div(self._encoder_length, PAGE_SIZE))
        return page_counts

    def get_pool_size_range(self, min_token_count: int) -> tuple[PageCounts, PageCounts]:
        """Return the initial and the largest size of each pool."""
        cache_tokens, sequence_count = self.config.cache_tokens, self.config.max_sequence_count
        context_count = min(sequence_count, MAX_CACHED_CONTEXT_COUNT)
        max_token_count = cache_tokens or context_count * round_up(self.graph_context_length, PAGE_SIZE)
        shared_token_count = context_count * DEFAULT_CACHE_TOKENS if self.budgeted_limit is None else 0
        token_count = cache_tokens or max(min_token_count, self.initial_cache_tokens, shared_token_count)
        max_page_counts = dict(self.count_pages(max_token_count, sequence_count))
        if self._has_encoder:
            max_page_counts[CacheKind.ENCODER] = MAX_ENCODER_PAGES
        return self.count_pages(min(token_count, max_token_count), sequence_count), max_page_counts

    @property
    def state_slot_count(self) -> int:
        if not self.traits.is_recurrent:
            return 0
        snapshot_slot_count = self.config.snapshot_slot_count if self.config.enable_prefix_caching else 0
        return self._working_slot_count + snapshot_slot_count

    @property
    def _working_slot_count(self) -> int:
        draft_slot_count = DRAFT_STATE_SLOTS if self.can_speculate and self.budgeted_limit is None else 0
        return self.config.max_sequence_count * (self.max_in_flight_count + 1) + draft_slot_count

    def count_draft_state_slots(self, sequence_count: int, running_count: int) -> int | None:
        """Return how many drafted tokens a step of `sequence_count` of the running sequences has state slots for."""
        if not self.traits.is_recurrent:
            return None
        other_slot_count = (running_count - sequence_count) * (self.max_in_flight_count + 1)
        return self._working_slot_count - other_slot_count - 2 * sequence_count  # a decode step reads and writes one

    def _create_minimal_batch_shape(self) -> BatchShape:
        batch = BatchShape(1, 1, self.graph_context_length, 1, 0, self._cache_format)
        return replace(batch, has_rotary_positions=self._has_rotary_positions, encoder_length=self._encoder_length)

    def get_batch_shape(self, token_count: int, sequence_count: int = 1, cache_tokens: int | None = None) -> BatchShape:
        """Return the exact shape of a step outside the engine, whose caches hold `cache_tokens` per sequence."""
        cache_tokens = cache_tokens or self.initial_cache_tokens
        context_length, page_count = self.get_graph_context_length(cache_tokens), ceil_div(cache_tokens, PAGE_SIZE)
        window_page_count = 0
        if window := self.get_sliding_window(context_length):
            window = window._replace(prefill_chunk_size=max(token_count, window.prefill_chunk_size))
            window_page_count = min(page_count, window.max_pages_per_sequence)
        return replace(
            self._create_minimal_batch_shape(),
            token_count=token_count,
            sequence_count=sequence_count,
            context_length=context_length,
            page_count=sequence_count * page_count,
            state_slot_count=sequence_count * STATE_SLOTS_PER_SEQUENCE if self.traits.is_recurrent else 0,
            window_page_count=sequence_count * window_page_count,
            encoder_page_count=max(1, sequence_count * ceil_div(self._encoder_length, PAGE_SIZE)),
        )

    def pad_step_size(self, token_count: int, sequence_count: int) -> tuple[int, int]:
        """Return the token count and the sequence count of the ideal plan for an engine step."""
        max_sequence_count = self.config.max_sequence_count
        if token_count == sequence_count:
            return (min(max_sequence_count, get_decode_bucket(sequence_count)),) * 2
        sequence_count = max_sequence_count if sequence_count > 1 else 1
        token_count = max(token_count, sequence_count + 1)
        bucket = get_prefill_bucket(token_count)
        # A memory limit was budgeted for the chunk size, which need not be a bucket.
        is_within_chunk = token_count <= self.prefill_chunk_size
        return min(bucket, self.prefill_chunk_size) if is_within_chunk else bucket, sequence_count

    def get_engine_batch_shape(self, token_count: int, sequence_count: int, page_counts: PageCounts) -> BatchShape:
        """Return the shape that an engine's plan is bound for. Its pools have one page, whatever their real size."""
        return replace(
            self._create_minimal_batch_shape(),
            token_count=token_count,
            sequence_count=sequence_count,
            state_slot_count=self.state_slot_count,
            window_page_count=int(CacheKind.WINDOW in page_counts),
        )


def create_standalone_chunk(batch: BatchShape, sequence_index: int, start: int, token_count: int) -> ScheduledChunk:
    """Return a chunk for a step outside the engine, where `batch` comes from `CacheSizing.get_batch_shape`."""
    page_count, window_page_count = (
        count // batch.sequence_count for count in (batch.page_count, batch.window_page_count)
    )
    page_table = range(sequence_index * page_count, (sequence_index + 1) * page_count)
    window_page_table = [
        sequence_index * window_page_count + index % window_page_count
        for index in range(page_count)
        if window_page_count
    ]
    first_slot = sequence_index * STATE_SLOTS_PER_SEQUENCE
    chunk = ScheduledChunk(start, token_count, page_table, 0, first_slot, first_slot + 1, (), window_page_table)
    encoder_page_count = batch.encoder_pages_per_sequence
    encoder_page_table = range(sequence_index * encoder_page_count, (sequence_index + 1) * encoder_page_count)
    return chunk._replace(encoder_page_table=encoder_page_table, encoder_length=batch.encoder_length)


def _read_length_param(source: ModelSource, name: str) -> int | None:
    length = read_param(*source, name) or None
    if length is not None and (type(length) is not int or length < 1):
        raise UserError(f"{source.spec.path}: the param {name} must be an integer, got {length!r}")
    return length
