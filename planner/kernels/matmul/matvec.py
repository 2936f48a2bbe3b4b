"""A matmul for one or a few rows of x. Weights stream from memory into registers and are read once.

`lanes` threads share each weight row. `span` of them are adjacent and load adjacent chunks. The following threads
process the next rows, so that they share one load of x.
"""

import math
from functools import lru_cache, partial
from typing import NamedTuple

from cost_models.estimator import compute_register_budget
from cost_models.kernel_stats import InstructionCounts
from planner.codegen.operands import emit_chunk_reader
from planner.codegen.shader import Shader, ShaderBuilder
from planner.codegen.stage_emitter import StageEmitter
from planner.codegen.templating import render_template
from planner.fusion.groups import FusionGroup, GroupKind
from planner.fusion.tiling import Tile
from planner.kernels.matmul import common
from planner.kernels.matmul.common import MainLoopCost, MatmulProblem, WeightGroup
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.target import Target
from specs.support.integers import ceil_div, ceil_power_of_two, get_balanced_chunk_size, list_powers_of_two

MAX_PARTIAL_SUMS = 16  # per result, in shared memory
MAX_ACCUMULATORS = 32
MAX_PREFETCHED_WORDS = 8
MASKED_ITERATION_COST = 0.3  # relative to a full iteration
MULTI_TOKEN_LOAD_COST = 1.4  # the relative cost of a word of x on a GPU, if a subgroup loads it for several weight rows
X_LOAD_INSTRUCTIONS = 4  # with the address and the bounds check
MIN_SIMD_WIDTH = 8  # lanes that run in lockstep on any device


class MatvecConfig(NamedTuple):
    threads: int
    lanes: int
    span: int
    rows: int  # weight rows per thread
    tokens: int  # rows of x per workgroup
    unroll: int  # chunks of each row that a thread loads at a time
    subgroup: int

    @property
    def shuffle_width(self) -> int:
        """The number of lanes whose sums are added by shuffles."""
        return self.span if self.subgroup > 1 else 1


def enumerate_configs(group: FusionGroup, target: Target) -> list[tuple[float, MatvecConfig]]:
    return _rank_configs(common.get_matmul_problem(group), target._replace(kv_length=0))


@lru_cache(maxsize=1024)
def _rank_configs(problem: MatmulProblem, target: Target) -> list[tuple[float, MatvecConfig]]:
    """Return (estimated time, config) pairs for `problem` in ascending order of time."""
    chunk_count = min(map(problem.count_chunks, problem.weight_groups))
    matmul_count = max(len(weight_group.weights) for weight_group in problem.weight_groups)
    widest_group = max(problem.weight_groups, key=_count_weight_words)
    simd_width = max(target.subgroup_size, MIN_SIMD_WIDTH)
    configs = [
        MatvecConfig(threads, lanes, span, rows, tokens, unroll, subgroup)
        for lanes, span, subgroup in _list_reduction_groups(
            problem, target.subgroup_size, ceil_power_of_two(chunk_count)
        )
        for threads in list_powers_of_two(min(4 * simd_width, 128), min(target.limits.threads, 32 * simd_width))
        for tokens in {
            next(filter(problem.supports_tile_rows, range(min(problem.row_count, limit), 0, -1))) for limit in (4, 8)
        }
        for rows in (1, 2, 4)[tokens > 2 :]  # one row cannot amortize the loads of several tokens
        if rows * tokens * matmul_count <= MAX_ACCUMULATORS and threads // lanes * span >= subgroup and threads >= lanes
        for unroll in {
            get_balanced_chunk_size(ceil_div(chunk_count, lanes), limit)
            for limit in (1, 2, 4)[: 3 if simd_width > MIN_SIMD_WIDTH else 2]
        }
        if unroll == 1 or unroll * rows * tokens <= 8
        if (unroll == 1 and rows == 1 + (tokens > 2) and threads <= 128)
        or _estimate_registers(problem, widest_group, rows, tokens, unroll)
        <= 1.1 * compute_register_budget(threads, target.costs)
    ]
    return common.rank_configs(_estimate_main_loop, problem, configs, target)


def _list_reduction_groups(problem: MatmulProblem, subgroup: int, max_lanes: int) -> list[tuple[int, int, int]]:
    """Return the (lanes, span, subgroup) choices for weight rows that can occupy `max_lanes` lanes."""
    min_lanes = min(max_lanes, max(subgroup, MIN_SIMD_WIDTH) // 4)
    unshuffled_lanes = list_powers_of_two(
        min_lanes if subgroup > MIN_SIMD_WIDTH else 1, min(max_lanes, MAX_PARTIAL_SUMS)
    ) or [min(max_lanes, MAX_PARTIAL_SUMS)]
    if subgroup == 1:
        return [(lanes, lanes, 1) for lanes in unshuffled_lanes]
    # With several tokens, x is most of what a thread loads, so more rows share each load of it.
    span = subgroup if problem.rows_per_batch == 1 else min(subgroup, MIN_SIMD_WIDTH)
    shuffled_lanes = list_powers_of_two(
        max(2, min_lanes, min(max_lanes, MIN_SIMD_WIDTH)), min(max_lanes, 8 * subgroup, span * MAX_PARTIAL_SUMS)
    )
    reduction_groups = [(lanes, min(lanes, span), subgroup) for lanes in shuffled_lanes]
    return reduction_groups + [
        (lanes, lanes, 1) for lanes in unshuffled_lanes[: 1 if problem.rows_per_batch == 1 else 2]
    ]


def _is_x_prefetched(problem: MatmulProblem) -> bool:
    """Return whether x is loaded together with the weights, one iteration before its use."""
    return not problem.x.in_shared_memory and all(
        weight_group.chunk_size == problem.x.chunk_size for weight_group in problem.weight_groups
    )


def _count_weight_words(weight_group: WeightGroup) -> int:
    return sum(weight.words_per_chunk for weight in weight_group.weights)


@lru_cache(maxsize=4096)
def _estimate_weight_registers(weight_group: WeightGroup, chunk_count: int) -> int:
    """Return the registers that load and unpack `chunk_count` chunks of each weight."""
    quant_formats = [weight.quant_format for weight in weight_group.weights if weight.quant_format]
    unpack_registers = max((quant_format.unpack_registers for quant_format in quant_formats), default=0)
    return chunk_count * _count_weight_words(weight_group) + unpack_registers


def _estimate_registers(problem: MatmulProblem, weight_group: WeightGroup, rows: int, tokens: int, unroll: int) -> int:
    x_words = problem.x.words_per_chunk * (unroll * tokens if _is_x_prefetched(problem) else tokens)
    accumulator_count = rows * tokens * len(weight_group.weights)
    return 14 + accumulator_count + x_words + _estimate_weight_registers(weight_group, unroll * rows)


def _estimate_main_loop(problem: MatmulProblem, weight_group: WeightGroup, config: MatvecConfig) -> MainLoopCost:
    threads, lanes, span, rows, tokens, unroll, subgroup = config
    tile = Tile(
        problem.row_count,
        tokens,
        weight_group.column_count,
        threads // lanes * rows,
        threads,
        subgroup,
        MAX_PREFETCHED_WORDS,
    )
    iteration_count = ceil_div(problem.count_chunks(weight_group), lanes * unroll)
    x, x_reads = problem.x, tokens * weight_group.chunk_size // problem.x.chunk_size
    chunk_counts = common.count_chunk_instructions(
        problem.has_int8_activations, weight_group.weights, rows, rows * tokens
    )
    # A chunk that takes several loads is read with a stride, and a GPU serializes those accesses.
    x_words = x.words_per_chunk * (
        1 if problem.has_int8_activations or span < MIN_SIMD_WIDTH or problem.is_cpu else weight_group.chunk_size // 4
    )
    x_load_cost = MULTI_TOKEN_LOAD_COST if tokens > 1 and not problem.is_cpu else 1
    round_trips = iteration_count * (1 if x.in_shared_memory or _is_x_prefetched(problem) else 1 + x_reads * unroll / 2)
    if x.in_shared_memory:
        # Floats are contiguous, so lanes that are one chunk apart have bank conflicts.
        bank_conflict_factor = 1 if problem.has_int8_activations else min(span, 2)
        chunk_counts = chunk_counts.add_scaled(
            InstructionCounts(
                integer_ops=2 * x.loads_per_chunk,
                shared_accesses=x.loads_per_chunk,
                shared_words=x_words * bank_conflict_factor,
            ),
            x_reads,
        )
    else:
        fetched_bytes = x.chunk_bytes * lanes / threads
        chunk_counts = chunk_counts.add_scaled(
            InstructionCounts(
                integer_ops=3 * x.loads_per_chunk,
                global_accesses=x.loads_per_chunk,
                global_words=x_words * x_load_cost,
                fetched_bytes=fetched_bytes,
            ),
            x_reads,
        )
    accumulator_count = rows * tokens * len(weight_group.weights)
    shuffles = accumulator_count * math.log2(config.shuffle_width)
    partial_count = lanes // config.shuffle_width
    shared_store_count = accumulator_count * 2 / config.shuffle_width
    thread_counts = InstructionCounts(
        float_ops=shuffles,
        integer_ops=30 + 2 * accumulator_count + 12 * iteration_count,
        shuffles=shuffles,
        shared_accesses=shared_store_count,
        shared_words=shared_store_count,
    )
    # A CPU also executes the loads after the loop exit, with all lanes masked.
    thread_counts = thread_counts.add_scaled(
        chunk_counts, (iteration_count + MASKED_ITERATION_COST * problem.is_cpu) * unroll
    )
    serial_instructions = (
        thread_counts.float_ops
        + thread_counts.integer_ops
        + thread_counts.dot_ops
        + thread_counts.global_accesses
        + 12 * math.log2(config.shuffle_width)
        + 4 * partial_count
    )
    counts = InstructionCounts(memory_round_trips=round_trips, serial_instructions=serial_instructions).add_scaled(
        thread_counts, threads
    )
    return MainLoopCost(
        tile,
        1,
        counts,
        _estimate_registers(problem, weight_group, rows, tokens, unroll),
        0,
        4 * tokens * tile.columns * len(weight_group.weights) * partial_count,
        iteration_count,
        iteration_count,
        common.count_dot_instructions(problem, weight_group, rows * tokens * unroll)
        + X_LOAD_INSTRUCTIONS * x.loads_per_chunk * x_reads * unroll,
    )


def emit_kernel(group: FusionGroup, config: MatvecConfig, debug_info: DebugInfoMap) -> tuple[Shader]:
    problem, shader = common.get_matmul_problem(group), ShaderBuilder(group, debug_info)
    main_loops = common.estimate_main_loops(_estimate_main_loop, problem, config)
    prologue = StageEmitter(
        shader, common.get_prologue_tile(main_loops[0].tile), store_condition="column_tile == 0u"
    ).emit_stages(group.prologue)
    shader.declare_helper("dot16" if problem.has_int8_activations else "add_dot")
    body = render_template(
        "kernels/matmul/matvec",
        config=config,
        problem=problem,
        prologue=prologue,
        is_x_prefetched=_is_x_prefetched(problem),
        read_x=emit_chunk_reader(shader, group.template_ops[0].args[0], problem.x, config.tokens),
        accumulator_groups=common.emit_accumulator_groups(
            shader, problem, main_loops, config.lanes // config.shuffle_width
        ),
    )
    return (common.build_shader(shader, body, main_loops),)


VARIANT = KernelVariant(
    "matvec",
    GroupKind.MATMUL,
    enumerate_configs,
    partial(common.compute_matmul_stats, _estimate_main_loop),
    emit_kernel,
)
