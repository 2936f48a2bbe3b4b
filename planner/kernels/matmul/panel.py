"""A matmul for a panel of x's rows. Weights stream into registers as in matvec, and x goes through shared memory.

A thread has `tokens` x `rows` accumulators, so each unpacked weight chunk serves the whole panel. `lanes` threads
interleave along each weight row, which coalesces their loads and fills the device even when there are few results.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from cost_models.kernel_stats import InstructionCounts
from planner.codegen.operands import emit_chunk_reader
from planner.codegen.shader import Shader, ShaderBuilder
from planner.codegen.templating import render_macro, render_template
from planner.fusion.groups import FusionGroup, GroupKind
from planner.fusion.tiling import Tile
from planner.kernels.matmul import common
from planner.kernels.matmul.common import EmittedAccumulatorGroup, MainLoopCost, MatmulProblem, WeightGroup
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.support.integers import ceil_div, ceil_power_of_two, list_powers_of_two

MIN_ROWS = 6
MAX_TILE_TOKENS = 32
MIN_ACCUMULATORS = 16
MAX_ACCUMULATORS = 64
MAX_INT8_REGISTERS = 168  # bounds the accumulators and the unpacked weights together, beyond which compilers spill
MAX_SPAN = 8
MAX_THREADS = 128  # in a larger workgroup, a few more registers than estimated would halve the occupancy
ADDRESS_INSTRUCTIONS = 9  # per weight load
# The latency of an independent instruction, relative to one that depends on the previous result.
INDEPENDENT_INSTRUCTION_LATENCY = 0.125
BROADCAST_LANES = 2  # adjacent lanes that read the same chunk of x, which doubles shared memory throughput
BROADCAST_READ_COST = 0.5  # the cost of one such vec4 read, in words
# for a larger panel, interleaving dequantization with the dot products outweighs the extra registers
MAX_EAGER_DEQUANTIZE_TOKENS = 16
MAX_PREFETCHED_WORDS = 8  # about the number of registers that eager dequantization frees
MAX_EPILOGUE_UNROLL = 4  # epilogue iterations whose loads are issued together
EXPOSED_LOAD_FRACTION = 0.8  # of a memory round trip per step; the rest overlaps with the step's arithmetic
UNCOALESCED_LOAD_COST = 3  # the relative cost of a weight word, since adjacent threads read different rows


class PanelConfig(NamedTuple):
    threads: int
    lanes: int
    rows: int  # weight rows per thread
    tokens: int  # rows of x per workgroup
    unroll: int  # chunks of each row per thread between barriers
    subgroup: int

    @property
    def adjacent_lanes(self) -> int:
        """The number of a weight row's lanes that are adjacent in a subgroup."""
        return min(self.lanes, MAX_SPAN, self.subgroup // BROADCAST_LANES or MAX_SPAN)

    @property
    def shuffle_width(self) -> int:
        return self.adjacent_lanes if self.subgroup > 1 else 1

    @property
    def partial_count(self) -> int:
        """The number of partial sums per result that shuffles cannot add."""
        return self.lanes // self.shuffle_width

    @property
    def chunks_per_step(self) -> int:
        return self.lanes * self.unroll

    @property
    def x_chunks_per_thread(self) -> int:
        return ceil_div(self.tokens * self.chunks_per_step, self.threads)


class PanelAddressing(NamedTuple):
    """Maps a workgroup's panel to rows of x and of the weights. The arguments and results are WGSL expressions."""

    emit_x_start: Callable[[str], str]  # from a row of the panel to a vec2 of its row of x and its first chunk there
    emit_weight_row: Callable[[WeightGroup, str], str]  # from a result column
    # Rows are computed in batches of this size. A batch after the first is skipped if it starts at `valid_row_count`.
    row_granularity: int


def get_panel_problem(group: FusionGroup) -> MatmulProblem:
    """Return the matmul problem of `group`. Raise `UnsupportedConfigError` if the main loop cannot compute it."""
    if group.prologue:
        raise UnsupportedConfigError("a fused prologue would be recomputed for each panel")
    problem = common.get_matmul_problem(group)
    if any(weight_group.chunk_size != problem.x.chunk_size for weight_group in problem.weight_groups):
        raise UnsupportedConfigError("quantized weights require int8 activations")
    return problem


def enumerate_configs(group: FusionGroup, target: Target) -> list[tuple[float, PanelConfig]]:
    if group.row_count < MIN_ROWS:
        raise UnsupportedConfigError(f"x has fewer than {MIN_ROWS} rows")
    return _rank_configs(get_panel_problem(group), target._replace(kv_length=0))


@lru_cache(maxsize=1024)
def _rank_configs(problem: MatmulProblem, target: Target) -> list[tuple[float, PanelConfig]]:
    """Return (estimated time, config) pairs for `problem` in ascending order of time."""
    return common.rank_configs(estimate_main_loop, problem, list_configs(problem, target), target)


def list_configs(problem: MatmulProblem, target: Target) -> list[PanelConfig]:
    matmul_count = max(len(weight_group.weights) for weight_group in problem.weight_groups)
    max_lanes = ceil_power_of_two(problem.count_chunks(problem.weight_groups[0]))
    # The chunks of x that a thread copies per step. With more, their latency is exposed.
    max_x_chunks = 1 if problem.has_int8_activations else 2
    subgroup = target.subgroup_size if target.subgroup_size >= 2 * BROADCAST_LANES else 1
    simd_width = max(subgroup, 8)
    configs = [
        config
        for threads in list_powers_of_two(min(2 * simd_width, MAX_THREADS), min(8 * simd_width, MAX_THREADS))
        for lanes in list_powers_of_two(
            min(4 if simd_width > 16 else 2, max_lanes), min(16 if subgroup > 1 else 4, max_lanes)
        )
        for tokens in (8, 16, 24, MAX_TILE_TOKENS)
        if problem.supports_tile_rows(tokens)
        and tokens < problem.row_count + 8
        and (tokens != 24 or problem.row_count % 24 == 0 < problem.row_count % 32)
        for rows in (1, 2, 3, 4)
        if MIN_ACCUMULATORS <= tokens * rows * matmul_count <= MAX_ACCUMULATORS and rows * matmul_count > 1
        for unroll in ((1,) if problem.has_int8_activations else (1, 2))
        if (config := PanelConfig(threads, lanes, rows, tokens, unroll, subgroup)).x_chunks_per_thread <= max_x_chunks
        and threads // lanes * config.adjacent_lanes >= max(subgroup, BROADCAST_LANES * config.adjacent_lanes)
    ]
    if problem.has_int8_activations:
        configs = [
            config for config in configs if _estimate_registers(problem, config) <= MAX_INT8_REGISTERS
        ] or configs
    if not configs:
        raise UnsupportedConfigError(f"no panel size is supported for batches of {problem.rows_per_batch} rows")
    return configs


def _estimate_registers(problem: MatmulProblem, config: PanelConfig) -> int:
    return max(main_loop.registers for main_loop in common.estimate_main_loops(estimate_main_loop, problem, config))


def estimate_main_loop(
    problem: MatmulProblem, weight_group: WeightGroup, config: PanelConfig, computed_fraction: float = 1
) -> MainLoopCost:
    """Return the cost of a workgroup that computes `computed_fraction` of its rows and skips the others."""
    threads, lanes, rows, tokens, unroll, subgroup = config
    x, weights = problem.x, weight_group.weights
    tile = Tile(
        problem.row_count,
        tokens,
        weight_group.column_count,
        threads // lanes * rows,
        threads,
        subgroup,
        MAX_PREFETCHED_WORDS,
        MAX_EPILOGUE_UNROLL,
    )
    step_count, x_vector_count = (
        ceil_div(problem.count_chunks(weight_group), config.chunks_per_step),
        _count_x_vectors(problem),
    )
    shared_read_count = tokens * x_vector_count
    chunk_counts = common.count_chunk_instructions(
        problem.has_int8_activations, weights, rows, rows * tokens * computed_fraction
    )
    # A load costs as much as reading every cache line that it touches in full.
    chunk_counts = chunk_counts._replace(
        global_words=chunk_counts.global_words
        * (1 if problem.is_cpu else UNCOALESCED_LOAD_COST * max(1, MAX_SPAN / config.adjacent_lanes))
    )
    chunk_counts = chunk_counts.add_scaled(
        InstructionCounts(
            integer_ops=ADDRESS_INSTRUCTIONS * chunk_counts.global_accesses,
            shared_accesses=shared_read_count * computed_fraction,
            shared_words=(4 if problem.is_cpu else BROADCAST_READ_COST) * shared_read_count * computed_fraction,
        )
    )
    x_copy_counts = InstructionCounts(
        integer_ops=3 * x.loads_per_chunk + x.unpack_cost + 14,
        global_accesses=x.loads_per_chunk,
        global_words=x.words_per_chunk * max(1, MAX_SPAN / config.chunks_per_step),
        fetched_bytes=x.chunk_bytes,
        shared_accesses=x_vector_count,
        shared_words=4 * x_vector_count,
    )
    step_counts = (
        InstructionCounts(integer_ops=16 * threads)
        .add_scaled(chunk_counts, threads * unroll)
        .add_scaled(x_copy_counts, tokens * config.chunks_per_step)
    )
    serial_instructions = (
        INDEPENDENT_INSTRUCTION_LATENCY
        * (step_counts.float_ops + step_counts.integer_ops + step_counts.dot_ops + step_counts.shared_accesses)
        / threads
    )
    accumulator_count = tokens * rows * len(weights)
    stored_count = accumulator_count // config.shuffle_width
    reduction_counts = InstructionCounts(
        float_ops=accumulator_count - stored_count,
        integer_ops=40 + 3 * accumulator_count - 2 * stored_count,
        shuffles=accumulator_count - stored_count,
        shared_accesses=stored_count,
        shared_words=stored_count,
    )
    counts = InstructionCounts(memory_round_trips=1, serial_instructions=4 * accumulator_count).add_scaled(
        reduction_counts, threads
    )
    counts = counts.add_scaled(
        step_counts._replace(
            memory_round_trips=EXPOSED_LOAD_FRACTION, barriers=1, serial_instructions=serial_instructions
        ),
        step_count,
    )
    weight_words = sum(
        weight.words_per_chunk + (10 if weight.quant_format else weight.chunk_size) for weight in weights
    )
    register_count = (
        36
        + accumulator_count
        + rows * unroll * weight_words
        + config.x_chunks_per_thread * x.words_per_chunk
        + 4 * x_vector_count
    )
    register_count -= MAX_PREFETCHED_WORDS * _is_dequantization_eager(problem, config)
    accumulator_bytes = 4 * tokens * tile.columns * len(weights) * config.partial_count
    return MainLoopCost(
        tile,
        1,
        counts,
        register_count,
        2 * 16 * shared_read_count * config.chunks_per_step,
        accumulator_bytes,
        step_count,
        step_count,
        common.count_dot_instructions(problem, weight_group, rows * tokens * unroll),
    )


def _is_dequantization_eager(problem: MatmulProblem, config: PanelConfig) -> bool:
    """Return whether weights are unpacked before the next loads start, so that those reuse their registers."""
    return problem.has_int8_activations and config.tokens <= MAX_EAGER_DEQUANTIZE_TOKENS


def _count_x_vectors(problem: MatmulProblem) -> int:
    """Return the number of 16-byte vectors in a chunk of x."""
    return 3 if problem.has_int8_activations else 2


def emit_main_loop(
    shader: ShaderBuilder,
    problem: MatmulProblem,
    config: PanelConfig,
    addressing: PanelAddressing,
    accumulator_groups: list[EmittedAccumulatorGroup],
) -> str:
    """Return the statements that compute one panel and run its epilogue. They use the variable `column_tile`."""
    # The arrays are nested so that a thread's reads differ by constant offsets and share one bounds check.
    element_type = f"vec4<{'u32' if problem.has_int8_activations else 'f32'}>"
    shader.declare_workgroup_array(
        "x_panel",
        f"array<array<array<{element_type}, {config.chunks_per_step}>, {_count_x_vectors(problem)}>, {config.tokens}>",
        2,
    )
    shader.declare_helper("dot16" if problem.has_int8_activations else "add_dot")
    return render_template(
        "kernels/matmul/panel",
        config=config,
        problem=problem,
        addressing=addressing,
        broadcast_lanes=BROADCAST_LANES,
        is_dequantization_eager=_is_dequantization_eager(problem, config),
        shuffle_rounds=int(math.log2(config.shuffle_width)),
        read_x=emit_chunk_reader(shader, shader.group.template_ops[0].args[0], problem.x),
        accumulator_groups=accumulator_groups,
    )


def emit_kernel(group: FusionGroup, config: PanelConfig, debug_info: DebugInfoMap) -> tuple[Shader]:
    problem, shader = common.get_matmul_problem(group), ShaderBuilder(group, debug_info)
    main_loops = common.estimate_main_loops(estimate_main_loop, problem, config)

    def emit_x_start(panel_row: str) -> str:
        row = render_macro(
            "codegen/stage_emitter", "clamp_index", f"row0 + {panel_row}", group.row_count, config.tokens
        )
        return f"vec2({row}, 0u)"

    addressing = PanelAddressing(
        emit_x_start, lambda weight_group, column: problem.emit_weight_row(weight_group, "row0", column), config.tokens
    )
    accumulator_groups = common.emit_accumulator_groups(shader, problem, main_loops, config.partial_count)
    body = f"let row0 = group % row_tile_count * {config.tokens}u;\nlet column_tile = group / row_tile_count;\n"
    body += emit_main_loop(shader, problem, config, addressing, accumulator_groups)
    return (common.build_shader(shader, body, main_loops),)


VARIANT = KernelVariant(
    "panel", GroupKind.MATMUL, enumerate_configs, partial(common.compute_matmul_stats, estimate_main_loop), emit_kernel
)
