"""Derives the buffer budget, the initial size of the KV cache and the prefill chunk size from a memory limit."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from planner.memory.offloading import MIN_RESERVED_BYTES, offload_weights, select_weights_to_offload
from planner.memory.page_pools import PageCounts, resize_page_pools
from planner.plan.errors import MemoryLimitError
from planner.plan.physical_plan import Plan

# The request whose estimated time ranks the configs.
TYPICAL_PROMPT_TOKENS = 512
TYPICAL_OUTPUT_TOKENS = 256
MAX_SLOWDOWN_RATIO = 1.03  # accepted for a larger KV cache; small, because the cache grows on demand

WGPU_BLOCK_BYTES = 256 << 20  # wgpu allocates driver memory in blocks of this size; the first is half as large
BLOCK_FRAGMENTATION_RATIO = 0.025  # the fraction of a block that is unused between buffers


class MemoryConfig(NamedTuple):
    cache_token_count: int
    prefill_chunk_size: int
    offloaded_weight_keys: frozenset[object] = frozenset()


def get_buffer_budget(memory_limit: int) -> int:
    """Return `memory_limit` minus a reserve for the unused parts of wgpu's blocks.

    A limit of at most one block gets no reserve, because wgpu's blocks would exceed it regardless.
    """
    return memory_limit - int(
        min(
            max(0, memory_limit - WGPU_BLOCK_BYTES) / 4, WGPU_BLOCK_BYTES / 2 + BLOCK_FRAGMENTATION_RATIO * memory_limit
        )
    )


def choose_memory_config(
    cache_sizes: Mapping[int, PageCounts], chunk_sizes: Sequence[int], limit: int, compile_step: Callable[[int], Plan]
) -> MemoryConfig:
    """Return the config with the largest KV cache among those within `MAX_SLOWDOWN_RATIO` of the fastest.

    `cache_sizes` has the page counts by token count. `chunk_sizes` is in descending order. `compile_step` returns the
    plan for a token count.
    """
    largest_plan = resize_page_pools(compile_step(chunk_sizes[0]), cache_sizes[max(cache_sizes)])
    if largest_plan.device_bytes + MIN_RESERVED_BYTES <= limit:
        return MemoryConfig(max(cache_sizes), chunk_sizes[0])
    decode_plan, prefill_plans = compile_step(1), {chunk_size: compile_step(chunk_size) for chunk_size in chunk_sizes}
    times_us = {}
    for cache_token_count, page_counts in cache_sizes.items():
        for chunk_size in chunk_sizes:
            prefill_plan = resize_page_pools(prefill_plans[chunk_size], page_counts)
            try:
                offloaded_keys = (
                    frozenset()
                    if prefill_plan.device_bytes + MIN_RESERVED_BYTES <= limit
                    else select_weights_to_offload(prefill_plan, limit)
                )
            except MemoryLimitError:
                continue
            times_us[MemoryConfig(cache_token_count, chunk_size, offloaded_keys)] = (
                math.ceil(TYPICAL_PROMPT_TOKENS / chunk_size)
                * offload_weights(prefill_plan, offloaded_keys).estimated_us
                + TYPICAL_OUTPUT_TOKENS * offload_weights(decode_plan, offloaded_keys).estimated_us
            )
    fast_configs = [
        config for config, time_us in times_us.items() if time_us <= MAX_SLOWDOWN_RATIO * min(times_us.values())
    ]
    return max(
        fast_configs,
        key=lambda config: (config.cache_token_count, -times_us[config]),
        default=MemoryConfig(min(cache_sizes), chunk_sizes[-1]),
    )
