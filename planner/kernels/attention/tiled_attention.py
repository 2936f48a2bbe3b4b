"""Tiled attention, for many queries that share their keys, as in prefill.

A workgroup keeps a tile of queries in shared memory and iterates over blocks of keys. Each block is two matmuls with a
register tile per thread, around an online softmax: the scores, then the weighted sum of the values. Where precision
allows, the first uses int8 blocks and the second f16.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from cost_models.estimator import compute_register_budget, estimate_cost
from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.shader import RowTiling, Shader, ShaderBuilder
from planner.codegen.templating import render_macro
from planner.fusion.groups import FusionGroup, GroupKind
from planner.fusion.tiling import Tile
from planner.kernels.attention import epilogue
from planner.kernels.attention.operand_readers import declare_readers
from planner.kernels.attention.problem import MAX_INT8_SCORE_TERM, SCORE_BLOCK_SIZE, AttentionProblem, describe_problem
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.layouts.storage import CACHE_VECTOR_WIDTH
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.ir.batch_metadata import PAGE_SIZE
from specs.support.integers import ceil_div, list_divisors, list_powers_of_two

KEYS_PER_VALUE_STEP = 8
MAX_ACCUMULATORS = 64  # per thread
MAX_SCORES = 32  # per thread
GPU_BROADCAST_COST = 0.5  # measured, for a shared word that all lanes read, relative to one word per lane
MAX_ROLLED_LOOP_PRODUCTS = 512  # per iteration without `unroll`; a CPU's shader compiler is slow on longer code


class TiledAttentionConfig(NamedTuple):
    threads: int
    lanes: int  # threads that share their queries
    rows: int  # queries per thread
    keys: int  # per thread and block
    heads: int  # query heads per workgroup
    key_slices: int  # a block's keys pass through shared memory in this many ranges of their dimensions
    value_slices: int  # and its values in this many ranges of keys
    splits: int
    int8: int  # whether scores are products of int8 blocks
    f16: int  # whether a block's weighted values are summed in f16
    unroll: int  # whether the loops within a block are unrolled completely
    subgroup: int

    @property
    def row_group_count(self) -> int:
        return self.threads // self.lanes

    @property
    def query_count(self) -> int:
        return self.row_group_count * self.rows

    @property
    def tokens(self) -> int:
        return self.query_count // self.heads

    @property
    def block_keys(self) -> int:
        return self.lanes * self.keys


class SharedArray(NamedTuple):
    element_type: str
    element_bytes: int
    shape: tuple[int, ...]  # nested, so that a thread's reads differ by constant offsets and share their bounds checks


class TileLayout(NamedTuple):
    """The loop counts and shared arrays of a config. A step is one iteration of a matmul's innermost loop."""

    step_vectors: int  # of a query or a key, in one score step
    score_steps: int  # per slice
    value_steps: int  # per slice
    value_vec4_count: int  # the vec4s of each of a thread's results
    arrays: dict[str, SharedArray]

    @property
    def shared_bytes(self) -> int:
        return sum(array.element_bytes * math.prod(array.shape) for array in self.arrays.values())


def _count_score_steps(problem: AttentionProblem, uses_int8: int) -> int:
    return ceil_div(problem.key_size, SCORE_BLOCK_SIZE if uses_int8 else CACHE_VECTOR_WIDTH)


def _compute_layout(problem: AttentionProblem, config: TiledAttentionConfig) -> TileLayout:
    """Return the layout of `config`. An axis that is longer by 1 than its contents avoids bank conflicts."""
    query_steps, group_count = _count_score_steps(problem, config.int8), config.row_group_count
    score_steps, block_steps = query_steps // config.key_slices, config.block_keys // KEYS_PER_VALUE_STEP
    value_steps, value_vec4_count = block_steps // config.value_slices, ceil_div(problem.value_size, 4 * config.lanes)
    code_type = "vec4<u32>" if config.int8 else "vec4<f32>"
    value_type = ("vec4<f16>", 8) if config.f16 else ("vec4<f32>", 16)
    arrays = {
        "query_tile": SharedArray(code_type, 16, (query_steps, group_count, 2 * config.rows + 1)),
        "key_tile": SharedArray(code_type, 16, (score_steps, 2, config.keys, config.lanes + 1)),
        "weight_tile": SharedArray(*value_type, (block_steps, KEYS_PER_VALUE_STEP, group_count + 1, config.rows // 4)),
        "value_tile": SharedArray(*value_type, (value_steps, KEYS_PER_VALUE_STEP, value_vec4_count, config.lanes)),
    }
    if config.int8:
        arrays["query_scales"] = SharedArray("f32", 4, (query_steps, group_count, config.rows))
        arrays["key_scales"] = SharedArray("f32", 4, (score_steps, config.keys, config.lanes))
    step_vectors = SCORE_BLOCK_SIZE // CACHE_VECTOR_WIDTH if config.int8 else 1
    return TileLayout(step_vectors, score_steps, value_steps, value_vec4_count, arrays)


def _list_head_counts(problem: AttentionProblem, query_count: int) -> list[int]:
    """Return the most heads that fit a tile of `query_count` queries, and the number that leaves the fewest unused."""
    head_counts = [count for count in list_divisors(problem.heads_per_kv_head) if count <= query_count]
    least_padded_count = max(
        reversed(head_counts), key=lambda count: count * min(query_count // count, problem.tokens_per_sequence)
    )
    return sorted({head_counts[-1], least_padded_count})


def _enumerate_tiles(problem: AttentionProblem, target: Target) -> Iterator[TiledAttentionConfig]:
    """Yield the unsplit configs that are at least half full, each with the fewest slices that fit in shared memory."""
    max_query_count = 2 * problem.heads_per_kv_head * (problem.tokens_per_sequence + problem.has_kv_cache) - 1
    for threads, lanes, rows in itertools.product((64, 128, 256, 512), (8, 16, 32), (4, 8)):
        query_count, accumulator_count = threads // lanes * rows, 4 * rows * ceil_div(problem.value_size, 4 * lanes)
        if (
            not lanes <= target.subgroup_size <= threads <= target.limits.threads
            or 4 * lanes >= 2 * problem.value_size > 4 * 8
            or accumulator_count > MAX_ACCUMULATORS
            or query_count > max_query_count
        ):
            continue
        for heads, keys, uses_int8, uses_f16 in itertools.product(
            _list_head_counts(problem, query_count),
            list_powers_of_two(1, min(PAGE_SIZE // lanes, MAX_SCORES // rows)),
            range(1 + problem.allows_int8_scores),
            range(1 + (problem.kv_format == "F16" and target.limits.has_f16)),
        ):
            slice_counts = itertools.product(
                list_divisors(_count_score_steps(problem, uses_int8)),
                list_divisors(lanes * keys // KEYS_PER_VALUE_STEP),
            )
            for slices in sorted(slice_counts, key=sum):
                config = TiledAttentionConfig(
                    threads,
                    lanes,
                    rows,
                    keys,
                    heads,
                    *slices,
                    1,
                    uses_int8,
                    uses_f16,
                    int(not target.is_cpu),
                    target.subgroup_size,
                )
                if _compute_layout(problem, config).shared_bytes <= target.limits.shared_bytes:
                    yield config
                    break


def enumerate_configs(group: FusionGroup, target: Target) -> list[tuple[float, TiledAttentionConfig]]:
    problem = describe_problem(group.template_ops[0], target.kv_length)
    if group.prologue:
        raise UnsupportedConfigError("the queries, keys and values must be in buffers")
    if problem.selection_size:
        raise UnsupportedConfigError("tokens that select their keys cannot share a tile")
    if not (ranked_configs := _rank_configs(problem, target)):
        raise UnsupportedConfigError("too few queries share a key, or no tile fits the device")
    # Only the dispatch that merges splits has the whole result in shared memory, as an epilogue requires.
    return [
        (time_us, config) for time_us, config in ranked_configs if config.splits > 1 or len(group.fusion_nodes) == 1
    ]


@lru_cache(maxsize=256)
def _rank_configs(problem: AttentionProblem, target: Target) -> list[tuple[float, TiledAttentionConfig]]:
    """Return (estimated time, config) pairs for `problem` in ascending order of time."""
    ranked_configs = []
    for tile_config in _enumerate_tiles(problem, target):
        for splits in epilogue.list_split_counts(problem, _count_active_workgroups(problem, tile_config), target):
            dispatch_stats = _compute_main_loop_stats(problem, config := tile_config._replace(splits=splits), target)
            if dispatch_stats[0].register_count <= compute_register_budget(config.threads, target.costs):
                time_us = sum(estimate_cost(stats, target.costs).total_us for stats in dispatch_stats)
                ranked_configs.append((time_us, config))
    return sorted(ranked_configs)


def _count_token_tiles(problem: AttentionProblem, config: TiledAttentionConfig) -> int:
    """Return the tiles along the token axis. A paged batch has one more for each sequence's end within a tile."""
    if not problem.has_kv_cache:
        return problem.sequence_count * ceil_div(problem.tokens_per_sequence, config.tokens)
    return ceil_div(problem.token_count, config.tokens) + problem.sequence_count * (config.tokens > 1)


def _count_active_workgroups(problem: AttentionProblem, config: TiledAttentionConfig) -> int:
    """Return the workgroups that have tokens, if all sequences have equally many."""
    tile_count = min(_count_token_tiles(problem, config) - problem.has_kv_cache, problem.token_count)
    if problem.tokens_per_sequence % config.tokens == 0:
        tile_count = problem.token_count // config.tokens
    return tile_count * problem.head_count // config.heads * config.splits


def _get_tile(problem: AttentionProblem, config: TiledAttentionConfig) -> Tile:
    return epilogue.get_output_tile(problem, config.tokens, config.heads, config.threads, config.subgroup)


def _count_staging_instructions(vector_count: float, element_bytes: float, quantizes: bool) -> InstructionCounts:
    """Return one thread's instructions to copy `vector_count` vectors from a buffer to shared memory."""
    word_count = 2 * element_bytes
    per_vector = InstructionCounts(
        float_ops=8 * (element_bytes < 4) + 12 * quantizes,
        integer_ops=16 + 26 * quantizes,
        global_accesses=ceil_div(int(word_count), 4),
        global_words=word_count,
        shared_accesses=2,
        shared_words=5 if quantizes else 8,
        shuffles=4 * quantizes,
        fetched_bytes=4 * word_count,
    )
    return InstructionCounts().add_scaled(per_vector, math.ceil(vector_count))


def _count_block_instructions(
    problem: AttentionProblem, config: TiledAttentionConfig, layout: TileLayout, target: Target
) -> InstructionCounts:
    """Return one thread's instructions for one block of keys."""
    score_count, operand_count = config.rows * config.keys, config.rows + config.keys
    score_steps, accumulator_count = layout.score_steps * config.key_slices, 4 * config.rows * layout.value_vec4_count
    # A GPU multiplies two f16 values in one instruction. A CPU converts each operand and result.
    value_product_cost = (3 if target.is_cpu else 0.5) if config.f16 else 1
    weight_loads, value_loads = (
        (config.block_keys + config.keys) * config.rows / 4,
        config.block_keys * layout.value_vec4_count,
    )
    broadcast_cost = 1 if target.is_cpu else GPU_BROADCAST_COST
    counts = InstructionCounts(
        float_ops=score_steps * (score_count * (3 if config.int8 else 8) + operand_count * config.int8)
        + score_count * (7 + problem.score_instruction_count)
        + accumulator_count * (config.block_keys * value_product_cost + 1 + config.f16)
        + 12 * config.rows,
        integer_ops=40 + 4 * (score_steps + config.block_keys // KEYS_PER_VALUE_STEP),
        dot_ops=8 * score_steps * score_count * config.int8,
        shared_accesses=score_steps * operand_count * (2 + config.int8) + weight_loads + value_loads,
        shared_words=score_steps * (config.rows * broadcast_cost + config.keys) * (8 + config.int8)
        + (weight_loads * broadcast_cost + value_loads) * (2 if config.f16 else 4),
        shuffles=config.rows * math.log2(config.lanes),
    )
    for vectors, quantizes in ((problem.key_vectors, bool(config.int8)), (problem.value_vectors, False)):
        vector_count = config.block_keys * vectors / config.threads
        counts = counts.add_scaled(_count_staging_instructions(vector_count, problem.kv_element_bytes, quantizes))
    return counts


@lru_cache(maxsize=4096)
def _compute_main_loop_stats(
    problem: AttentionProblem, config: TiledAttentionConfig, target: Target
) -> tuple[KernelStats, ...]:
    """Return the stats of each dispatch, excluding the epilogue."""
    layout, workgroup_count = _compute_layout(problem, config), _count_active_workgroups(problem, config)
    accumulator_count, slice_count = 4 * config.rows * layout.value_vec4_count, config.key_slices + config.value_slices
    # A causal tile runs to its last token's key. With few workgroups per compute unit, the last tile sets the time.
    tail_length = problem.tokens_per_sequence / 2 * min(1, target.costs.units / workgroup_count)
    key_count = problem.expected_kv_length + problem.causal * max(tail_length, config.tokens / 2)
    key_count = min(key_count, problem.get_max_key_count(config.tokens))
    block_count = max(1, key_count / config.block_keys / config.splits + 0.5)
    query_vector_count = config.query_count * problem.key_vectors / config.threads
    block_counts = _count_block_instructions(problem, config, layout, target)
    thread_counts = (
        InstructionCounts(
            float_ops=2 * accumulator_count,
            integer_ops=100 + 20 * config.rows,
            global_accesses=accumulator_count / 4,
            global_words=accumulator_count,
        )
        .add_scaled(_count_staging_instructions(query_vector_count, 4, bool(config.int8)))
        .add_scaled(block_counts, block_count)
    )
    latency_counts = InstructionCounts(
        # Each slice's loads overlap with the previous slice's arithmetic.
        memory_round_trips=2 + 3 * problem.has_kv_cache + math.ceil(query_vector_count) + block_count * slice_count / 2,
        barriers=block_count * (2 * slice_count - 2),
        serial_instructions=thread_counts.float_ops + thread_counts.integer_ops + thread_counts.dot_ops,
    )
    result_bytes = 4 * problem.token_count * problem.head_count * problem.value_size
    shared_vectors = max(problem.key_vectors / config.key_slices, problem.value_vectors / config.value_slices)
    prefetched_words = math.ceil(config.block_keys * shared_vectors / config.threads) * 2 * problem.kv_element_bytes
    score_words = config.rows * config.keys + 8 * config.keys
    block_steps = layout.score_steps * config.key_slices + config.block_keys // KEYS_PER_VALUE_STEP + slice_count
    stats = KernelStats(
        workgroup_count=workgroup_count,
        workgroup_size=config.threads,
        memory_bytes=problem.memory_bytes + result_bytes * (2 * config.splits - 1),
        instruction_counts=latency_counts.add_scaled(thread_counts, config.threads),
        register_count=int(
            48 + accumulator_count * (1 + config.f16 / 2) + score_words + 3 * config.rows + prefetched_words
        ),
        shared_bytes=layout.shared_bytes,
        iteration_count=query_vector_count
        + (block_steps + problem.key_vectors * config.int8)
        * (problem.get_max_key_count(config.tokens) / config.block_keys / config.splits + 2),
        unrolled_instruction_count=config.unroll * (block_counts.float_ops + block_counts.dot_ops),
        contiguous_range_count=2 * problem.sequence_count * problem.expected_kv_length * problem.kv_head_count,
    )
    if config.splits == 1:
        return (stats,)
    return stats, epilogue.compute_merge_stats(problem, _get_tile(problem, config), config.splits)


def compute_stats(group: FusionGroup, config: TiledAttentionConfig, target: Target) -> tuple[KernelStats, ...]:
    problem = describe_problem(group.template_ops[0], target.kv_length)
    stats, *merge_stats = _compute_main_loop_stats(problem, config, target)
    if not target.is_cpu:  # only llvmpipe counts the iterations of a block's inner loops against a limit
        stats = stats._replace(iteration_count=problem.get_max_key_count(config.tokens) / config.block_keys)
    if not merge_stats:
        return (stats,)
    merge_tile = epilogue.get_merge_tile(
        problem, _get_tile(problem, config), group.accumulator_groups[0].tile_alignment
    )
    epilogue_cost = epilogue.estimate_epilogue_cost(group, merge_tile)
    return stats, epilogue.add_stage_cost(merge_stats[0], epilogue_cost, group.memory_bytes)


def _choose_unroll_factor(config: TiledAttentionConfig, step_count: int, step_product_count: int) -> int:
    max_factor = step_count if config.unroll else max(1, MAX_ROLLED_LOOP_PRODUCTS // step_product_count)
    return max(factor for factor in list_divisors(step_count) if factor <= max_factor)


def _get_row_tiling(problem: AttentionProblem, config: TiledAttentionConfig) -> RowTiling | None:
    """Return the rows by which a dispatch may shorten the grid. A paged batch's padding reads only one key."""
    if problem.has_kv_cache:
        return None
    return RowTiling(problem.token_count, config.tokens if problem.sequence_count == 1 else problem.tokens_per_sequence)


def emit_kernel(group: FusionGroup, config: TiledAttentionConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    node, shader = group.template_ops[0], ShaderBuilder(group, debug_info)
    problem, template = describe_problem(node), "kernels/attention/tiled_attention"
    layout, readers = _compute_layout(problem, config), declare_readers(shader, node)
    for name, (element_type, _, (length, *inner_shape)) in layout.arrays.items():
        for inner_length in reversed(inner_shape):
            element_type = f"array<{element_type}, {inner_length}>"
        shader.declare_workgroup_array(name, element_type, length)
    shader.declare_helper("add_dot")
    if config.int8:
        shader.declare_once("quantize_vec4", lambda: render_macro("codegen/activation_quantization", "quantize_vec4"))
        shader.declare_once("int8_functions", lambda: render_macro(template, "int8_functions"))
    merge_shaders = []
    if config.splits > 1:
        merge_shaders = [epilogue.emit_merge(shader, problem, _get_tile(problem, config), config.splits, debug_info)]
    body = render_macro(
        template, "attend", config, problem, layout, readers,
        output=None if merge_shaders else shader.bind_vector_output(node, 4),
        page_size=PAGE_SIZE,
        score_unroll=_choose_unroll_factor(config, layout.score_steps, 8 * config.rows * config.keys),
        value_unroll=_choose_unroll_factor(
            config, layout.value_steps, KEYS_PER_VALUE_STEP * 4 * config.rows * layout.value_vec4_count
        ),
        max_scale_product=MAX_INT8_SCORE_TERM / 127**2 * (1 if readers.modify_score else math.log2(math.e)),
    )  # fmt: skip
    workgroup_count = _count_token_tiles(problem, config) * problem.head_count // config.heads * config.splits
    main_shader = shader.build(body, workgroup_count, config.threads, True, row_tiling=_get_row_tiling(problem, config))
    return main_shader._replace(declarations="enable f16;\n" * config.f16 + main_shader.declarations), *merge_shaders


VARIANT = KernelVariant("tiled_attention", GroupKind.ATTENTION, enumerate_configs, compute_stats, emit_kernel)
