"""Elementwise operations on a transposed array. Each thread computes a 4 x 4 block, so it loads and stores vec4s.

A workgroup's blocks form a two-dimensional tile, so that both its loads and its stores use whole cache lines.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cost_models.kernel_stats import KernelStats
from planner.codegen.expression_emitter import ExpressionEmitter
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.shader import Shader, ShaderBuilder
from planner.codegen.vec4 import Vec4Access
from planner.fusion.groups import FusionGroup, GroupKind
from planner.kernels.general.vec4_stats import MAX_UNROLLED_INSTRUCTIONS, count_vec4_instructions
from planner.kernels.general.vectors import check_vectorizable
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div

BLOCK_SIZE = 4
MIN_AXIS_LENGTH = 16  # along a shorter axis, consecutive threads of the `vectors` variant share cache lines anyway


class TransposeConfig(NamedTuple):
    threads: int
    columns: int  # blocks per row of a tile


def _get_row_length(group: FusionGroup) -> int:
    """Return the distance between two output elements that a transposed operand holds side by side."""
    size = group.outputs[0].size
    paths = (read.path for fusion_node in group.fusion_nodes for read in fusion_node.reads)
    for node in (node for path in paths for node, _ in path if node.op is Op.TRANSPOSE and size % node.size == 0):
        axis = node.permutation.index(len(node.shape) - 1)
        inner_size = math.prod(node.shape[axis + 1 :])
        if min(node.shape[axis], inner_size) >= MIN_AXIS_LENGTH:
            return inner_size * size // node.size
    raise UnsupportedConfigError(f"the variant requires a transpose of axes of at least {MIN_AXIS_LENGTH} elements")


def enumerate_configs(group: FusionGroup, target: Target) -> Iterator[tuple[float, TransposeConfig]]:
    _get_row_length(group)
    check_vectorizable(group)
    instruction_count = sum(stage.instruction_count for stage in group.accumulator_groups[0].stages)
    if BLOCK_SIZE**2 * instruction_count <= MAX_UNROLLED_INSTRUCTIONS:
        for threads in (64, 128, 256):
            for columns in (8, 16):
                yield 0.0, TransposeConfig(threads, columns)


def _count_tiles(group: FusionGroup, config: TransposeConfig) -> tuple[int, int]:
    """Return the number of tiles along the rows and along the columns."""
    row_length = _get_row_length(group)
    return (
        ceil_div(group.outputs[0].size // row_length, BLOCK_SIZE * config.threads // config.columns),
        ceil_div(row_length, BLOCK_SIZE * config.columns),
    )


def compute_stats(group: FusionGroup, config: TransposeConfig, target: Target) -> tuple[KernelStats]:
    counts = count_vec4_instructions(group.accumulator_groups[0].stages, config.threads, BLOCK_SIZE, 1)
    workgroup_count, register_count = math.prod(_count_tiles(group, config)), 16 + BLOCK_SIZE**2 * len(group.outputs)
    return (KernelStats(workgroup_count, config.threads, group.memory_bytes, counts, register_count, 0, 1),)


def emit_kernel(group: FusionGroup, config: TransposeConfig, debug_info: DebugInfoMap) -> tuple[Shader]:
    """Emit the kernel. Threads past an edge repeat the last block, so that no branch separates the loads."""
    shader, row_length = ShaderBuilder(group, debug_info), _get_row_length(group)
    emitter, row_count = ExpressionEmitter(shader), group.outputs[0].size // row_length
    row_tile_count, column_tile_count = _count_tiles(group, config)
    tile_row, tile_column = IndexExpression.from_variable("group", row_tile_count * column_tile_count).divmod(
        column_tile_count
    )
    thread_row, thread_column = IndexExpression.from_variable("tid", config.threads).divmod(config.columns)

    def emit_clamped(name: str, index: IndexExpression, extent: int) -> str:
        return emitter.emit_let(name, f"min({index}, {extent - 1}u)")

    block_count = ceil_div(row_count, BLOCK_SIZE)
    block = emit_clamped("block", tile_row.multiply(config.threads // config.columns).add(thread_row), block_count)
    column = emit_clamped("vec4", tile_column.multiply(config.columns).add(thread_column), ceil_div(row_length, 4))
    stores = []
    for offset in range(BLOCK_SIZE):
        row = IndexExpression.from_variable(block, block_count).multiply(BLOCK_SIZE).add(offset)
        if row.max_value >= row_count:
            row = IndexExpression.from_variable(emit_clamped("row", row, row_count), row_count)
        stores += [Vec4Access(row_count, row_length, row, column).emit_store(emitter, node) for node in group.outputs]
    body = "\n".join([emitter.get_source(), *stores])
    return (shader.build(body, row_tile_count * column_tile_count, config.threads, uses_subgroups=False),)


VARIANT = KernelVariant("transpose", GroupKind.ROWS, enumerate_configs, compute_stats, emit_kernel)
