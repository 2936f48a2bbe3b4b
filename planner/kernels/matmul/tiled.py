"""A matmul for many rows of x. Both operands go through shared memory, and each thread accumulates a register tile.

The results are written from registers one subtile of rows at a time, so that the epilogue needs little shared memory.
"""

import math
from functools import lru_cache, partial
from typing import NamedTuple

from cost_models.estimator import MAX_REGISTERS_PER_THREAD
from cost_models.kernel_stats import InstructionCounts
from planner.codegen.operands import FLOAT_CHUNK_SIZE, emit_chunk_reader
from planner.codegen.shader import Shader, ShaderBuilder
from planner.codegen.templating import render_macro, render_template
from planner.fusion.groups import FusionGroup, GroupKind
from planner.fusion.tiling import Tile
from planner.kernels.matmul import common
from planner.kernels.matmul.common import MainLoopCost, MatmulProblem, WeightGroup
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.layouts.quantization_formats import QUANT_BLOCK_SIZE
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.support.integers import ceil_div

MIN_ROWS = 8
BANK_BYTES = 128  # contiguous bytes that shared memory serves per access
THREAD_GRIDS = ((4, 16), (4, 32), (8, 8), (8, 16), (16, 16))
THREAD_TILES = ((2, 4), (4, 4), (8, 4), (8, 8), (16, 4))


class TiledConfig(NamedTuple):
    down: int  # threads along x's rows
    across: int  # threads along the weights' rows
    slices: int  # thread grids that split the reduction axis, for results too few to fill the device
    rows: int  # result rows per thread
    columns: int
    depth: int  # reduction elements between barriers
    subgroup: int

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices


def enumerate_configs(group: FusionGroup, target: Target) -> list[tuple[float, TiledConfig]]:
    if group.row_count < MIN_ROWS:
        raise UnsupportedConfigError(f"x has fewer than {MIN_ROWS} rows")
    if group.prologue:
        raise UnsupportedConfigError("a fused prologue would be recomputed for each tile")
    if not common.get_matmul_problem(group).supports_tile_rows(MIN_ROWS):
        raise UnsupportedConfigError(f"the rows per batch are not a multiple of {MIN_ROWS}")
    return _rank_configs(common.get_matmul_problem(group), target._replace(kv_length=0))


@lru_cache(maxsize=1024)
def _rank_configs(problem: MatmulProblem, target: Target) -> list[tuple[float, TiledConfig]]:
    """Return (estimated time, config) pairs for `problem` in ascending order of time."""
    chunk_size = max(2 * FLOAT_CHUNK_SIZE, *(weight_group.chunk_size for weight_group in problem.weight_groups))
    result_count = problem.row_count * sum(
        weight_group.column_count * len(weight_group.weights) for weight_group in problem.weight_groups
    )
    device_threads = target.costs.units * target.costs.resident_threads
    configs = [
        TiledConfig(
            down, across, slices, rows, columns, depth, target.subgroup_size if target.subgroup_size <= threads else 1
        )
        for down, across in THREAD_GRIDS
        for rows, columns in THREAD_TILES
        if problem.supports_tile_rows(down * rows) and down * rows < 2 * problem.row_count
        if all(columns % len(weight_group.weights) == 0 for weight_group in problem.weight_groups)
        for slices in (1, 2)
        if (threads := down * across * slices) <= 256
        and (slices == 1 or slices * result_count <= rows * columns * device_threads / 2)
        for depth in {chunk_size * slices, 2 * chunk_size}
        if depth == chunk_size or problem.reduction_length % depth == 0
    ]
    configs = [
        config
        for config in configs
        if common.estimate_main_loops(_estimate_main_loop, problem, config)[0].registers <= MAX_REGISTERS_PER_THREAD
    ]
    if not configs:
        raise UnsupportedConfigError("no thread tile's column count is divisible by the number of matmuls")
    return common.rank_configs(_estimate_main_loop, problem, configs, target)


def _get_layer_shape(problem: MatmulProblem, config: TiledConfig) -> tuple[int, int]:
    """Return the number of layers in a tile, and the bytes per row of a layer: one block or four floats."""
    return (config.depth // QUANT_BLOCK_SIZE, 48) if problem.has_int8_activations else (config.depth // 4, 16)


def _estimate_main_loop(problem: MatmulProblem, weight_group: WeightGroup, config: TiledConfig) -> MainLoopCost:
    down, across, _, rows, columns, depth, subgroup = config
    threads, x, columns_per_matmul = config.threads, problem.x, columns // len(weight_group.weights)
    tile = Tile(problem.row_count, down, weight_group.column_count, across * columns_per_matmul, threads, subgroup)
    tile_height, step_count = down * rows, ceil_div(problem.reduction_length, depth)
    layer_count, row_bytes = _get_layer_shape(problem, config)
    x_chunks, w_chunks = tile_height * depth / x.chunk_size, tile.columns * depth / weight_group.chunk_size
    vectors_per_row, operand_rows = layer_count * row_bytes // 16, tile_height + across * columns
    shared_read_count = vectors_per_row * down * across * (rows + columns)
    step_counts = InstructionCounts(
        integer_ops=x_chunks * (3 * x.loads_per_chunk + 10) + w_chunks * len(weight_group.weights) * 10 + 12 * threads,
        global_accesses=x_chunks * x.loads_per_chunk,
        global_words=x_chunks * x.words_per_chunk,
        fetched_bytes=x_chunks * x.chunk_bytes,
        shared_accesses=vectors_per_row * operand_rows + shared_read_count,
        shared_words=4 * vectors_per_row * operand_rows + 2 * shared_read_count,  # adjacent threads read the same row
    ).add_scaled(
        common.count_chunk_instructions(
            problem.has_int8_activations, weight_group.weights, w_chunks, w_chunks * tile_height
        )
    )
    # Adjacent threads load different rows, and a load costs as much as reading every cache line that it touches.
    step_counts = step_counts._replace(
        global_words=step_counts.global_accesses * BANK_BYTES / 4 / min(8, depth // weight_group.chunk_size)
    )
    serial_instructions = (
        step_counts.float_ops + step_counts.integer_ops + step_counts.dot_ops + step_counts.shared_accesses
    ) / threads
    result_count = threads * rows * columns
    counts = InstructionCounts(
        integer_ops=3 * result_count,
        shared_accesses=2 * result_count,
        shared_words=2 * result_count,
        memory_round_trips=1,
        barriers=rows,
    )
    # A step's loads overlap with the previous step's computation, so a short step exposes part of their latency.
    counts = counts.add_scaled(
        step_counts._replace(memory_round_trips=0.25, barriers=2, serial_instructions=serial_instructions), step_count
    )
    register_count = 32 + rows * columns + row_bytes // 4 * (min(rows, columns) + 2)
    register_count += int(
        math.ceil(x_chunks / threads) * x.words_per_chunk
        + math.ceil(w_chunks / threads) * sum(weight.words_per_chunk for weight in weight_group.weights)
    )
    operand_bytes = layer_count * (operand_rows * row_bytes + BANK_BYTES)
    return MainLoopCost(
        tile,
        rows,
        counts,
        register_count,
        operand_bytes,
        4 * threads * columns,
        step_count * (2 + layer_count) + rows,
        step_count,
        common.count_dot_instructions(problem, weight_group, rows * columns_per_matmul),
    )


def emit_kernel(group: FusionGroup, config: TiledConfig, debug_info: DebugInfoMap) -> tuple[Shader]:
    problem, shader = common.get_matmul_problem(group), ShaderBuilder(group, debug_info)
    main_loops = common.estimate_main_loops(_estimate_main_loop, problem, config)
    layer_count, row_bytes = _get_layer_shape(problem, config)
    padding_bytes = max(
        16, BANK_BYTES // max(2, layer_count)
    )  # padding that avoids bank conflicts between adjacent layers
    for name, block_type, thread_count, rows_per_thread in (
        ("x", "ActivationBlock", config.down, config.rows),
        ("w", "Block", config.across, config.columns),
    ):
        element_type, layer_bytes = (
            block_type if problem.has_int8_activations else "vec4<f32>",
            thread_count * rows_per_thread * row_bytes + padding_bytes,
        )
        shader.declare_once(
            f"{name}_layer",
            partial(
                render_macro,
                "codegen/shader",
                "layer_struct",
                name,
                element_type,
                thread_count,
                rows_per_thread,
                layer_bytes,
            ),
        )
        shader.declare_workgroup_array(f"{name}_tile", f"{name}_layer", layer_count)
    shader.declare_helper("dot16" if problem.has_int8_activations else "add_dot")
    body = render_template(
        "kernels/matmul/tiled",
        config=config,
        problem=problem,
        layer_count=layer_count,
        read_x=emit_chunk_reader(shader, group.template_ops[0].args[0], problem.x),
        accumulator_groups=common.emit_accumulator_groups(shader, problem, main_loops, config.slices),
    )
    return (common.build_shader(shader, body, main_loops),)


VARIANT = KernelVariant(
    "tiled", GroupKind.MATMUL, enumerate_configs, partial(common.compute_matmul_stats, _estimate_main_loop), emit_kernel
)
