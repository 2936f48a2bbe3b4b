"""Owns a language model's plans and caches on the device, and submits its steps."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cost_models.profile import Profile
from executors.interface import Array, RunFuture
from executors.locking import synchronized, synchronized_cached_property
from gpuplan.engine.cache.capacity import CacheCapacity
from gpuplan.engine.cache.manager import KVCacheManager
from gpuplan.engine.cache.model_digest import compute_model_digest
from gpuplan.engine.cache.page_transfers import PageTransfers
from gpuplan.engine.cache.prefix_offloader import OffloadTarget
from gpuplan.engine.cache.prefix_store import PrefixStore
from gpuplan.engine.cache.sizing import FALLBACK_CACHE_TOKENS, CacheSizing
from gpuplan.engine.config import EngineConfig
from gpuplan.engine.encoder_runner import EncoderRunner
from gpuplan.engine.plans.keys import FUSED_OUTPUTS, PlanKey, StepOutput
from gpuplan.engine.plans.selector import PlanSelector, StepError
from gpuplan.engine.request import Request
from gpuplan.engine.sampling.sampler import (
    GREEDY_SETTINGS,
    SamplingRow,
    compute_max_rows,
    pack_penalty_inputs,
    prepare_sampler_inputs,
)
from gpuplan.runtime.buckets import get_kv_length_bucket, get_prefill_bucket
from gpuplan.runtime.executable_cache import CacheEntry, ExecutableCache
from gpuplan.runtime.model_source import ModelSource
from gpuplan.runtime.plan_cache import load_or_compile_plan
from gpuplan.support.console import log_message
from planner.partitioning.prefill_chunks import choose_prefill_chunk_size
from planner.plan.physical_plan import Plan
from specs.binding.binder import create_batch_binder
from specs.binding.entry_points import find_entry_point
from specs.checkpoints.checkpoint import Checkpoint
from specs.ir.attributes import CacheKind
from specs.ir.batch_metadata import BatchShape, ScheduledChunk
from specs.ir.graph import Graph
from specs.ir.opcodes import Op
from specs.ir.row_padding import ROW_COUNT_INPUT
from specs.ir.sampling import FEATURES, NEXT_FEATURES, SamplingParams, append_sampler
from specs.parser.syntax_tree import ENCODER_ENTRY_POINT, Spec
from specs.support.errors import OutOfMemoryError, UserError
from specs.support.integers import round_up

# A rough cost of the NumPy interpreter, per node of a graph and per element of a weight.
NUMPY_NODE_US, NUMPY_WEIGHT_US = 20, 0.0005
SLOW_STEP_US = 20_000  # above this the host time is negligible, and steps submitted past a stop would only waste time


class StepPlan(NamedTuple):
    key: PlanKey
    entry: CacheEntry

    @property
    def is_slow(self) -> bool:
        """NumPy and pipeline parallelism have no single plan, and run synchronously."""
        max_time_us = SLOW_STEP_US * self.key.batch.sequence_count  # the host time also grows with the batch
        return (self.entry.plan.estimated_us if self.entry.plan else math.inf) > max_time_us

    @property
    def has_checks(self) -> bool:
        return bool(self.entry.plan and self.entry.plan.checks)


class ModelRunner:
    def __init__(
        self,
        spec: Spec,
        checkpoint: Checkpoint | None,
        executable_cache: ExecutableCache,
        context_length: int | None,
        cache_format: str = "F32",
        enable_speculation: bool = False,
    ) -> None:
        self.is_draft_head = NEXT_FEATURES in spec.step_outputs
        self.executable_cache = executable_cache
        self.cache_version = 0  # incremented whenever the KV cache and the recurrent state are dropped
        self.page_transfers: PageTransfers | None = None  # to and from the prefix store
        self._source = ModelSource(spec, checkpoint)
        self._bind_batch = create_batch_binder(spec, checkpoint)
        self._batch_shapes: dict[tuple[int, int], BatchShape] = {}
        self.sizing = CacheSizing(self._source, self._bind_batch, context_length, cache_format, enable_speculation)
        self.plan_selector = PlanSelector(self._source, self._bind_batch, executable_cache)

    @property
    def config(self) -> EngineConfig:
        return self.sizing.config

    @property
    def prefill_chunk_size(self) -> int:
        return self.sizing.prefill_chunk_size

    @property
    def max_context_length(self) -> int:
        return self.sizing.max_context_length

    @property
    def context_length(self) -> int:
        """The most tokens of one sequence, if the devices' memory holds them."""
        return min(self.max_context_length, self.config.cache_tokens or self.max_context_length)

    @property
    def vocab_size(self) -> int:
        return self.sizing.traits.vocab_size

    @property
    def logits_width(self) -> int:
        return self.sizing.traits.logits_width

    @synchronized_cached_property
    def encoder(self) -> EncoderRunner | None:
        """The runner of the entry point `encoder`, if the model reads its outputs and the checkpoint has it."""
        spec = self._source.spec
        if not (spec.encoded_names or spec.image_input_names):
            return None
        if not (encoder_spec := find_entry_point(*self._source, ENCODER_ENTRY_POINT)):
            return None
        return EncoderRunner(self._source, encoder_spec, self.sizing.traits.minimal_batch, self.executable_cache)

    @property
    def has_cross_attention(self) -> bool:
        return bool(self._source.spec.encoded_names)

    @property
    def reads_images(self) -> bool:
        return bool(self._source.spec.image_input_names and self.encoder)

    def resolve_encoder_inputs(self, request: Request) -> Request:
        """Return `request` with the encoder inputs that the model needs. Raise UserError if they do not suit it."""
        if not (request.encoder_inputs or self.has_cross_attention):
            return request
        if self.encoder is None:
            raise UserError(f"the checkpoint lacks the entry point '{ENCODER_ENTRY_POINT}'")
        return self.encoder.resolve_inputs(request)

    @synchronized
    def configure(self, config: EngineConfig) -> None:
        """Size the caches for `config`, which drops their contents and the plans."""
        sizing = self.sizing
        if sizing.has_stated_context:  # so that no later request drops the plans
            sizing.graph_context_length = sizing.max_context_length
        self.choose_prefill_chunk_size()
        self.apply_memory_budget()
        sizing.validate_cache_tokens(config.cache_tokens)
        sizing.config = replace(config, max_sequence_count=self._limit_sequence_count(config.max_sequence_count))
        self._clear_plans()
        self.page_transfers = None
        if config.prefix_store and config.enable_prefix_caching:
            if not sizing.traits.has_checks:  # a page is saved before its step's checks are read
                self.page_transfers = PageTransfers(PrefixStore(config.prefix_store))
            elif config.prefix_store.directory:
                raise UserError("--prefix-cache does not support a spec that has run-time checks")

    @synchronized_cached_property
    def max_logit_row_count(self) -> int:
        """The most rows of logits that fit in one buffer of every device."""
        devices = [cache.device for cache in self.executable_cache.device_caches]
        limits = [device.profile.limits.binding_bytes for device in devices if device]
        return max(1, compute_max_rows(self.logits_width, min(limits, default=sys.maxsize)))

    def _limit_sequence_count(self, requested_count: int) -> int:
        count = min(requested_count, self.max_logit_row_count) if requested_count > 1 else 1
        if count < requested_count:
            log_message(
                f"The device's buffers hold the logits of {count} sequences, "
                f"so {count} run at once, not {requested_count}."
            )
        return count

    @synchronized_cached_property
    def _preferred_chunk_size(self) -> int:
        cache, stack = self.executable_cache, self.sizing.traits.largest_expert_stack
        if not (stack and cache.device):
            return self.prefill_chunk_size
        return choose_prefill_chunk_size(stack, cache.device.profile, cache.options.precision)

    @synchronized
    def choose_prefill_chunk_size(self, min_chunk_size: int = 1) -> None:
        """Let the cost model enlarge the prefill chunk. Under a memory limit, the memory budget chooses it.

        It also grows to `min_chunk_size`. A change drops the caches and the plans.
        """
        if self.executable_cache.memory_limit is not None:
            return
        chunk_size = max(self.prefill_chunk_size, self._preferred_chunk_size)
        if chunk_size < min_chunk_size:
            chunk_size = get_prefill_bucket(min_chunk_size)
        if chunk_size != self.prefill_chunk_size:
            self.sizing.prefill_chunk_size = chunk_size
            self._clear_plans()

    @synchronized
    def apply_memory_budget(self, profile: Profile | None = None) -> None:
        """Choose the prefill chunk size, the KV cache's size and the offloaded weights, once per memory limit."""
        cache, limit = self.executable_cache, self.executable_cache.memory_limit
        if limit is None or limit == self.sizing.budgeted_limit or not (profile or cache.device):
            return
        target_profile = profile or cache.require_device("this").profile
        options = replace(cache.options, kv_length=get_kv_length_bucket(0))

        def plan_step(batch: BatchShape) -> Plan:
            return load_or_compile_plan(self.build_graph(batch), target_profile, options)

        cache.offload_weights(self.sizing.fit_memory_limit(limit, plan_step))
        self._clear_plans()

    def get_required_context_length(self, token_count: int) -> int:
        """Return the tokens that the KV cache of a sequence of `token_count` tokens holds, outside the engine."""
        if token_count > self.max_context_length:
            raise UserError(
                f"{token_count:,} tokens do not fit in the context of {self.max_context_length:,}; "
                "shorten the text, or raise --context if the model allows"
            )
        self.apply_memory_budget()
        cache_tokens = round_up(token_count or 1, self.sizing.initial_cache_tokens)
        return min(self.sizing.get_graph_context_length(token_count), cache_tokens)

    @synchronized
    def reserve_context(self, token_count: int) -> None:
        """Bind the spec for a context of at least `token_count` tokens. A change drops the caches and the plans."""
        self.get_required_context_length(token_count)
        if token_count > self.sizing.graph_context_length:
            self.sizing.graph_context_length = self.sizing.get_graph_context_length(token_count)
            self._clear_plans()

    @synchronized
    def reserve_pages(self, token_count: int) -> None:
        """Grow the KV cache to hold a sequence of `token_count` tokens.

        If the free memory is too small, drop the caches and the executables. New ones then offload weights to fit.
        """
        capacity, page_counts = self.capacity, self.sizing.count_pages(token_count, 1).items()
        if not all(capacity.grow_pool(kind, count) for kind, count in page_counts) and all(
            count <= capacity.get_addressable_page_count(kind) for kind, count in page_counts
        ):
            self.reset_caches(round_up(token_count, FALLBACK_CACHE_TOKENS[-1]))

    def _clear_plans(self) -> None:
        self._batch_shapes.clear()
        self.plan_selector.clear_plans()
        self.executable_cache.clear_executables()
        self.reset_caches()

    def reset_caches(self, min_token_count: int = 0) -> None:
        """Drop the caches and the executables, but keep the plans. The KV cache returns to its initial size."""
        self.cache_version += 1
        self.executable_cache.clear_state()
        self.capacity = self._create_capacity(min_token_count)

    @synchronized_cached_property
    def capacity(self) -> CacheCapacity:
        return self._create_capacity(0)

    def _create_capacity(self, min_token_count: int) -> CacheCapacity:
        page_counts, max_page_counts = self.sizing.get_pool_size_range(min_token_count)
        self.executable_cache.set_page_counts(page_counts)
        return CacheCapacity(self.executable_cache, max_page_counts, self._create_decode_executable)

    def _create_decode_executable(self) -> None:
        try:
            self.plan_selector.get_or_compile(self.get_ideal_plan_key(1, 1, StepOutput.TOKEN, 0), show_progress=True)
        except StepError as error:
            raise error.cause from None

    def create_cache_manager(self) -> KVCacheManager:
        """Return a manager for which the caches are empty."""
        sizing, offload_target = self.sizing, None
        if self.page_transfers:
            batch = replace(sizing.traits.minimal_batch, context_length=sizing.graph_context_length)
            batches = [batch, replace(batch, has_images=True)] if self.reads_images else [batch]
            checkpoint, options = self._source.checkpoint, self.executable_cache.options
            digest = b"".join(
                compute_model_digest(graph, checkpoint, options) for graph in map(self._bind_batch, batches)
            )
            offload_target = OffloadTarget(self.page_transfers, digest)
        return KVCacheManager(
            self.capacity,
            sizing.graph_context_length,
            sizing.state_slot_count,
            sizing.get_sliding_window(sizing.graph_context_length),
            self.config.enable_prefix_caching,
            offload_target,
        )

    def get_padded_batch_shape(self, token_count: int, sequence_count: int) -> BatchShape:
        """Return the shape of the ideal plan for an engine step."""
        step_size = self.sizing.pad_step_size(token_count, sequence_count)
        if step_size not in self._batch_shapes:
            self._batch_shapes[step_size] = self.sizing.get_engine_batch_shape(*step_size, self.capacity.page_counts)
        return self._batch_shapes[step_size]

    @synchronized
    def build_graph(self, batch: BatchShape, include_sampler: bool = True) -> Graph:
        graph = self._bind_batch(batch)
        return append_sampler(graph, batch) if include_sampler else graph

    def validate_token_ids(self, token_ids: Sequence[int]) -> Array:
        array = np.asarray(token_ids)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise UserError("token ids must be a flat list of integers")
        invalid_ids = array[(array < 0) | (array >= self.vocab_size)]
        if invalid_ids.size:
            raise UserError(f"the token id {invalid_ids[0]} is out of range for vocabulary size {self.vocab_size:,}")
        return array

    def get_ideal_plan_key(
        self, token_count: int, sequence_count: int, output: StepOutput, kv_length: int, has_images: bool = False
    ) -> PlanKey:
        if has_images:  # such a step never runs a decode plan
            batch = self.get_padded_batch_shape(max(token_count, sequence_count + 1), sequence_count)
            batch = replace(batch, has_images=True)
        else:
            batch = self.get_padded_batch_shape(token_count, sequence_count)
        return PlanKey(batch, output, get_kv_length_bucket(kv_length))

    def precompile_plan(self, key: PlanKey) -> None:
        """Compile the plan of `key` and its multi-step recorder, and show the progress on a terminal."""
        plan = StepPlan(key, self.plan_selector.get_or_compile(key, show_progress=True))
        if self.get_max_step_count(plan) > 1:
            plan.entry.device_executable.get_multi_step_recorder("batch", "tokens", 0)

    def estimate_step_us(self, plan: StepPlan) -> float:
        if plan.entry.plan:
            return plan.entry.plan.estimated_us  # with the transfers of offloaded weights
        return self.plan_selector.compiled_plans.get(plan.key) or sum(
            NUMPY_NODE_US + NUMPY_WEIGHT_US * node.size * (node.op is Op.WEIGHT)
            for node in plan.entry.graph.list_nodes()
        )

    def get_max_step_count(self, plan: StepPlan) -> int:
        """Return how many steps of `plan` one submission may hold.

        Recurrent state has too few slots for several, a memory limit budgets nothing for the recorder's buffers, and
        a failed run-time check would discard the valid tokens of the earlier steps.
        """
        key, entry = plan
        if entry.plan is None or key.output not in FUSED_OUTPUTS or not key.is_decode:
            return 1
        if self.sizing.traits.is_recurrent or self.executable_cache.memory_limit is not None or plan.has_checks:
            return 1
        max_step_count = entry.device_executable.max_steps_per_submission
        return max(1, int(min(max_step_count, SLOW_STEP_US / entry.plan.estimated_us)))

    def submit_forward(
        self,
        plan: StepPlan,
        steps: Sequence[Sequence[ScheduledChunk]],
        tokens: list[int] | RunFuture,
        sampling_params: Sequence[SamplingParams] | None,
        seen_token_bits: Sequence[int] = (),
        features: Array | None = None,
    ) -> RunFuture:
        """Submit the model's forward pass for each of `steps`. The result raises UserError if a run-time check failed.

        `tokens` may be the run that sampled them, if it has the same rows. A `sampling_params` of None keeps the
        plan's last ones, and continues its repetition penalty; otherwise that starts from each sequence's
        `seen_token_bits`. Several steps need both, and that run must be this plan's. A draft head takes `features`
        with a list of tokens, and otherwise reads those of the run.
        """
        entry, page_counts = plan.entry, self.executable_cache.page_counts
        batch = replace(  # the padding slots follow the real pools
            plan.key.batch,
            page_count=page_counts[CacheKind.FULL],
            window_page_count=page_counts.get(CacheKind.WINDOW, 0),
        )
        try:
            metadata = list(map(batch.pack_metadata_prefix if entry.plan else batch.pack_metadata, steps))
            if len(steps) > 1:
                recorder = entry.device_executable.get_multi_step_recorder("batch", "tokens", metadata[0].size)
                return entry.device_executable.submit_multi_step(recorder, metadata)
            inputs, feed = {"batch": metadata[0]}, None
            if sampling_params is not None and plan.key.has_fused_sampler:
                inputs |= self._pack_sampler_inputs(plan.key, steps[0], sampling_params, seen_token_bits)
            if isinstance(tokens, list):
                inputs["tokens"] = np.zeros(batch.token_count, np.int32)
                inputs["tokens"][: len(tokens)] = tokens
                if features is not None:
                    inputs[FEATURES] = np.pad(features, ((0, batch.token_count - len(tokens)), (0, 0)))
                if plan.entry.plan and plan.entry.graph.dynamic_rows:
                    inputs[ROW_COUNT_INPUT] = np.array(len(tokens))
            else:
                feed = {
                    "tokens": (tokens, "next"),
                    **({FEATURES: (tokens, NEXT_FEATURES)} if self.is_draft_head else {}),
                }
            return entry.executable.submit(inputs, feed)
        except (OutOfMemoryError, MemoryError) as error:
            raise StepError(error) from error

    def _pack_sampler_inputs(
        self,
        key: PlanKey,
        chunks: Sequence[ScheduledChunk],
        sampling_params: Sequence[SamplingParams],
        seen_token_bits: Sequence[int],
    ) -> dict[str, Array]:
        """Return the inputs of the sampler that is fused into the plan of `key`."""
        row_count = key.batch.sequence_count
        padding_count = row_count - len(chunks)
        settings = [params.to_settings_row() for params in sampling_params] + [GREEDY_SETTINGS] * padding_count
        inputs = {"settings": np.array(settings, np.float32)}
        if key.output is StepOutput.PENALIZED_TOKEN:
            rows = zip((params.repeat_penalty for params in sampling_params), seen_token_bits, strict=True)
            inputs |= pack_penalty_inputs(dict(enumerate(rows)), row_count, self.logits_width)
            inputs["seen_positions"] = np.array([[chunk.start_position] for chunk in chunks] + [[0]] * padding_count)
        return inputs

    def submit_sampling(self, key: PlanKey, rows: Sequence[SamplingRow | None]) -> RunFuture:
        """Submit the separate sampler, on the logits of the last forward pass, which ran the plan of `key`."""
        try:
            config, inputs = prepare_sampler_inputs(rows, key.sampled_row_count, self.logits_width)
            return self.plan_selector.get_or_compile(config).executable.submit(inputs)
        except (OutOfMemoryError, MemoryError) as error:
            raise StepError(error) from error
