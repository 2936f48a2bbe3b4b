"""Flash attention: an online softmax that never materializes the score matrix.

A workgroup processes queries that share keys. Its reduction groups iterate over the keys in parallel, each with its own
running maximum, and merge at the end. A long context is split among workgroups, and a second dispatch merges the
splits.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from cost_models.estimator import compute_register_budget, estimate_cost
from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.shader import Shader, ShaderBuilder
from planner.codegen.stage_emitter import StageEmitter
from planner.codegen.templating import render_macro
from planner.fusion.groups import FusionGroup, GroupKind, StageKind
from planner.fusion.tiling import Tile, estimate_stage_cost
from planner.kernels.attention import epilogue
from planner.kernels.attention.operand_readers import declare_readers
from planner.kernels.attention.problem import AttentionProblem, describe_problem
from planner.kernels.variant import MAX_ITERATIONS, DebugInfoMap, KernelVariant
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.ir.batch_metadata import PAGE_SIZE
from specs.support.integers import ceil_div, ceil_power_of_two, list_powers_of_two

MAX_QUERY_VECTORS = 8  # per thread, each with an accumulator of the same size
MAX_KEY_VECTORS = 8  # loaded per thread and iteration, with as many value vectors


class AttentionConfig(NamedTuple):
    threads: int
    lanes: int  # threads per reduction group, which share one key
    heads: int  # query heads per workgroup
    tokens: int
    keys: int  # keys per reduction group and iteration
    splits: int
    subgroup: int

    @property
    def query_count(self) -> int:
        return self.heads * self.tokens

    @property
    def reduction_group_count(self) -> int:
        return self.threads // self.lanes

    @property
    def partial_count(self) -> int:
        """The number of partial results in shared memory. Reduction groups within a subgroup merge by shuffles."""
        return self.threads // max(self.lanes, self.subgroup)


def enumerate_configs(group: FusionGroup, target: Target) -> list[tuple[float, AttentionConfig]]:
    problem = describe_problem(group.template_ops[0], target.kv_length)
    if (
        any(stage.kind is StageKind.KV_CACHE for stage in group.prologue)
        and problem.token_count != problem.sequence_count
    ):
        raise UnsupportedConfigError("the KV cache write can be fused only with one token per sequence")
    return _rank_configs(problem, target)


@lru_cache(maxsize=256)
def _rank_configs(problem: AttentionProblem, target: Target) -> list[tuple[float, AttentionConfig]]:
    """Return (estimated time, config) pairs for `problem` in ascending order of time."""
    kv_length, heads_per_kv_head = problem.expected_kv_length, problem.heads_per_kv_head
    max_lanes = math.gcd(problem.key_vectors, problem.value_vectors, 32)
    layouts = []
    for subgroup in target.subgroup_size_choices:
        subgroup_lanes = min(max_lanes, subgroup) if subgroup > 1 else max_lanes
        for lanes in (
            {subgroup_lanes, max(1, subgroup_lanes // 2)}
            if subgroup == target.subgroup_size
            else {min(subgroup_lanes, 2)}
        ):
            max_queries, merge_width = (
                max(1, 2 * MAX_QUERY_VECTORS * lanes // (problem.key_vectors + problem.value_vectors)),
                max(subgroup, lanes),
            )
            layouts += [
                (threads, lanes, heads, tokens, subgroup)
                for heads in range(1, max_queries + 1)
                if heads_per_kv_head % heads == 0
                for tokens in {
                    1,
                    *(
                        min(problem.token_count, max(1, query_count // heads))
                        for query_count in (max_queries, max_queries // 2)
                    ),
                }
                if problem.supports_tile_tokens(tokens)
                for threads in list_powers_of_two(
                    max(merge_width, 8), min(target.limits.threads, 512, merge_width * epilogue.MAX_MERGED_PARTIALS)
                )
                if threads // lanes < 2 * kv_length or threads == max(merge_width, 8)
            ]
    configs = []
    for threads, lanes, heads, tokens, subgroup in layouts:
        workgroup_count = ceil_div(problem.token_count, tokens) * problem.head_count // heads
        # The plan must also run at the longest context, which may need more splits than the expected one.
        min_splits = ceil_div(problem.get_max_key_count(tokens) * lanes, threads * MAX_ITERATIONS)
        for splits in epilogue.list_split_counts(problem, workgroup_count, target, min_splits):
            iteration_count = ceil_power_of_two(math.ceil(kv_length / splits / (threads // lanes)))
            max_keys = max(1, 2 * MAX_KEY_VECTORS * lanes // problem.loaded_vectors)
            configs += [
                AttentionConfig(threads, lanes, heads, tokens, keys, splits, subgroup)
                for keys in {min(iteration_count, ceil_div(max_keys, divisor)) for divisor in (1, 2, 4)}
            ]
    configs_within_budget = [
        candidate
        for candidate in configs
        if _compute_main_loop_stats(problem, candidate)[0].register_count
        <= compute_register_budget(candidate.threads, target.costs)
    ]
    configs = configs_within_budget or configs
    return sorted(
        (
            sum(estimate_cost(stats, target.costs).total_us for stats in _compute_main_loop_stats(problem, config)),
            config,
        )
        for config in configs
    )


def _get_tile(problem: AttentionProblem, config: AttentionConfig) -> Tile:
    return epilogue.get_output_tile(problem, config.tokens, config.heads, config.threads, config.subgroup)


def _count_iteration_instructions(problem: AttentionProblem, config: AttentionConfig) -> InstructionCounts:
    """Return one thread's instructions in one iteration of the loop over the keys."""
    score_count = config.keys * config.query_count
    key_vectors, value_vectors = problem.key_vectors // config.lanes, problem.value_vectors // config.lanes
    loaded_vectors = config.keys * problem.loaded_vectors // config.lanes
    kv_words = loaded_vectors * 2 * problem.kv_element_bytes
    index_loads = config.keys * (problem.has_kv_cache + 3 * bool(problem.selection_size))
    shuffles, shared_accesses = score_count * math.log2(config.lanes), 0
    modifier_instructions = score_count * problem.score_instruction_count
    if config.lanes > config.subgroup:
        shuffles, shared_accesses = 0, score_count * (config.lanes + 1)
    elif modifier_instructions and config.lanes > 1:  # see `reduce_and_modify_scores` in the template
        batch_count = ceil_div(score_count, config.lanes)
        shuffles = 2 * score_count + batch_count * math.log2(ceil_div(config.lanes, score_count))
        modifier_instructions = batch_count * (problem.score_instruction_count + config.keys + config.tokens)
    return InstructionCounts(
        float_ops=score_count * (8 * (key_vectors + value_vectors) + 5)
        + config.query_count * (8 * value_vectors + 4)
        + shuffles
        + modifier_instructions
        + loaded_vectors * 8 * (problem.kv_element_bytes < 4),
        integer_ops=10 + (1 + 3 * (config.tokens > 1)) * score_count + config.keys * 14 + kv_words * 3 / 4,
        global_accesses=kv_words / 4 + index_loads,
        global_words=kv_words + index_loads,
        shared_accesses=shared_accesses,
        shared_words=shared_accesses,
        shuffles=shuffles,
        fetched_bytes=4 * kv_words,
    )


@lru_cache(maxsize=4096)
def _compute_main_loop_stats(problem: AttentionProblem, config: AttentionConfig) -> tuple[KernelStats, ...]:
    """Return the stats of each dispatch, excluding the prologue and the epilogue."""
    tile, threads, query_count = _get_tile(problem, config), config.threads, config.query_count
    result_count, score_count = query_count * problem.value_size, config.keys * query_count
    stride = config.reduction_group_count * config.keys * config.splits
    iteration_count = math.ceil(problem.expected_kv_length / stride)
    iteration_counts = _count_iteration_instructions(problem, config)
    kv_words, reduces_in_shared_memory = iteration_counts.fetched_bytes / 4, config.lanes > config.subgroup
    query_words, accumulator_words = (
        query_count * (size // config.lanes + 2) for size in (problem.key_size, problem.value_size)
    )
    merge_shuffles = accumulator_words * math.log2(config.reduction_group_count / config.partial_count)
    thread_counts = InstructionCounts(
        float_ops=merge_shuffles + 2 * accumulator_words,
        integer_ops=50 + accumulator_words,
        global_accesses=accumulator_words / 4,
        global_words=accumulator_words / 4,
        shared_accesses=accumulator_words / 4,
        shared_words=accumulator_words,
        shuffles=merge_shuffles,
    )
    thread_counts = thread_counts.add_scaled(iteration_counts, iteration_count)
    partial_result_count = result_count * config.partial_count
    serial_instructions = (
        thread_counts.float_ops
        + thread_counts.integer_ops
        + 3 * thread_counts.shuffles
        + ceil_div(result_count, threads) * (8 * config.partial_count + 40)
    )
    counts = InstructionCounts(
        float_ops=6 * partial_result_count,
        integer_ops=20 * result_count,
        shared_accesses=2 * partial_result_count,
        shared_words=2 * partial_result_count,
        memory_round_trips=problem.has_kv_cache + iteration_count,
        barriers=1 + 2 * iteration_count * reduces_in_shared_memory,
        serial_instructions=serial_instructions,
    )
    attention_stats = KernelStats(
        workgroup_count=tile.row_tile_count * tile.column_tile_count * config.splits,
        workgroup_size=threads,
        memory_bytes=problem.memory_bytes,
        instruction_counts=counts.add_scaled(thread_counts, threads),
        register_count=int(28 + query_words + accumulator_words + kv_words + score_count + config.keys),
        shared_bytes=config.partial_count * (4 * result_count + 8 * query_count)
        + 4 * threads * score_count * reduces_in_shared_memory
        + 64,
        iteration_count=problem.get_max_key_count(config.tokens) / stride + result_count / threads + 1,
        contiguous_range_count=problem.sequence_count
        * problem.expected_kv_length
        * problem.kv_head_count
        * problem.loaded_vectors
        / config.lanes,
        # The loads and their addresses appear twice, before the loop and within it.
        unrolled_instruction_count=iteration_counts.float_ops
        + iteration_counts.integer_ops
        + 16 * config.keys
        + kv_words / 2,
    )
    if config.splits == 1:
        return (attention_stats,)
    return attention_stats, epilogue.compute_merge_stats(problem, tile, config.splits)


def compute_stats(group: FusionGroup, config: AttentionConfig, target: Target) -> tuple[KernelStats, ...]:
    problem, accumulator_group = describe_problem(group.template_ops[0], target.kv_length), group.accumulator_groups[0]
    tile = _get_tile(problem, config)
    epilogue_cost = epilogue.estimate_epilogue_cost(
        group, tile if config.splits == 1 else epilogue.get_merge_tile(problem, tile, accumulator_group.tile_alignment)
    )
    if config.splits > 1 and any(
        prologue_stage.node in stage.dependencies
        for stage in accumulator_group.stages
        for prologue_stage in group.prologue
    ):
        raise UnsupportedConfigError("with splits > 1, the epilogue cannot read the prologue's shared memory")
    dispatch_stats = list(_compute_main_loop_stats(problem, config))
    prologue_cost = estimate_stage_cost(group.prologue, tile)
    # Substituting the appended row for a loaded one makes each iteration wait for its keys and values first.
    appends_row = any(stage.kind is StageKind.KV_CACHE for stage in group.prologue)
    synchronization_counts = InstructionCounts(
        memory_round_trips=2 * (dispatch_stats[0].instruction_counts.memory_round_trips - 1) * appends_row,
        barriers=bool(group.prologue),
    )
    prologue_cost = prologue_cost._replace(
        instruction_counts=prologue_cost.instruction_counts.add_scaled(synchronization_counts)
    )
    for index, stage_cost in ((0, prologue_cost), (-1, epilogue_cost)):
        dispatch_stats[index] = epilogue.add_stage_cost(dispatch_stats[index], stage_cost, group.memory_bytes / 2)
    return tuple(dispatch_stats)


def emit_kernel(group: FusionGroup, config: AttentionConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    node, shader = group.template_ops[0], ShaderBuilder(group, debug_info)
    problem = describe_problem(node)
    tile = _get_tile(problem, config)
    shader.declare_helper("add_dot")
    shader.declare_workgroup_array(
        "partial_sums", f"array<vec4<f32>, {config.query_count * problem.value_size // 4}>", config.partial_count
    )
    shader.declare_workgroup_array("partial_stats", f"array<vec2<f32>, {config.query_count}>", config.partial_count)
    if config.lanes > config.subgroup:
        shader.declare_workgroup_array("lane_scores", "f32", config.threads * config.keys * config.query_count)
    prologue_emitter = StageEmitter(shader, tile, store_condition="split == 0u" if config.splits > 1 else None)
    prologue = prologue_emitter.emit_stages(group.prologue)
    prefetch, epilogue_statements = epilogue.emit_epilogue(shader, tile) if config.splits == 1 else ("", "")
    body = render_macro(
        "kernels/attention/flash_attention", "attend", config, problem, tile, declare_readers(shader, node),
        page_size=PAGE_SIZE, prefetch=prologue_emitter.emit_prefetch() + prefetch, prologue=prologue,
    )  # fmt: skip
    if config.splits == 1:
        return (epilogue.build_shader(shader, body + epilogue_statements, tile),)
    merge_shader = epilogue.emit_merge(shader, problem, tile, config.splits, debug_info)
    return epilogue.build_shader(shader, body, tile, config.splits), merge_shader


VARIANT = KernelVariant("attention", GroupKind.ATTENTION, enumerate_configs, compute_stats, emit_kernel)
