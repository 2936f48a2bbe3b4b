"""Elementwise operations, gathers and reductions: a kernel that consists of stages only, with no main loop."""

from collections.abc import Iterator
from typing import NamedTuple

from cost_models.kernel_stats import KernelStats
from planner.codegen.shader import RowTiling, Shader, ShaderBuilder
from planner.codegen.stage_emitter import StageEmitter
from planner.fusion.groups import FusionGroup, GroupKind, StageKind
from planner.fusion.tiling import Tile, estimate_stage_cost
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.target import Target
from specs.support.integers import floor_power_of_two


class RowsConfig(NamedTuple):
    threads: int
    rows: int  # rows per workgroup; without a reduction, a row is one element
    subgroup: int


def enumerate_configs(group: FusionGroup, target: Target) -> Iterator[tuple[float, RowsConfig]]:
    stages = group.accumulator_groups[0].stages
    row_length = max(stage.item_count * stage.item_length for stage in stages) // group.row_count
    has_reduction = any(stage.kind is StageKind.REDUCE for stage in stages)
    for threads in (32, 64, 128, 256, 512, 1024):
        if threads > target.limits.threads or (threads > 32 and threads > group.row_count * row_length):
            continue
        # The choices range from one element per thread to one row per thread.
        row_counts = {
            floor_power_of_two(threads * elements_per_thread / row_length)
            for elements_per_thread in (1, 4, 16, min(row_length, 1 << 14))
        }
        for rows in sorted({min(row_count, group.row_count) for row_count in row_counts}):
            for subgroup in target.subgroup_size_choices if has_reduction else (1,):
                if subgroup <= threads:
                    yield 0.0, RowsConfig(threads, rows, subgroup)


def _get_tile(group: FusionGroup, config: RowsConfig) -> Tile:
    return Tile(group.row_count, config.rows, 1, 1, config.threads, config.subgroup)


def compute_stats(group: FusionGroup, config: RowsConfig, target: Target) -> tuple[KernelStats]:
    tile = _get_tile(group, config)
    stage_cost = estimate_stage_cost(group.accumulator_groups[0].stages, tile)
    return (
        KernelStats(
            tile.row_tile_count,
            tile.threads,
            group.memory_bytes,
            stage_cost.instruction_counts,
            32,
            stage_cost.shared_bytes,
            stage_cost.iteration_count,
        ),
    )


def emit_kernel(group: FusionGroup, config: RowsConfig, debug_info: DebugInfoMap) -> tuple[Shader]:
    tile, shader = _get_tile(group, config), ShaderBuilder(group, debug_info)
    statements = StageEmitter(shader, tile).emit_stages(group.accumulator_groups[0].stages)
    body = f"let row0 = group * {tile.rows}u;\n{statements}"
    row_tiling = RowTiling(tile.total_rows, tile.rows)
    return (shader.build(body, tile.row_tile_count, tile.threads, config.subgroup > 1, row_tiling=row_tiling),)


VARIANT = KernelVariant("rows", GroupKind.ROWS, enumerate_configs, compute_stats, emit_kernel)
