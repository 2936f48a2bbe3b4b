"""Elementwise operations on large arrays, with several 16-byte loads and stores in flight per thread."""

from collections.abc import Iterator
from typing import NamedTuple

from cost_models.kernel_stats import KernelStats
from planner.codegen.expression_emitter import ExpressionEmitter
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.shader import RowTiling, Shader, ShaderBuilder
from planner.codegen.vec4 import Vec4Access
from planner.fusion.groups import FusionGroup, GroupKind, StageKind
from planner.kernels.general.vec4_stats import (
    MAX_UNROLLED_INSTRUCTIONS,
    count_vec4_instructions,
    get_vectorized_load_fraction,
)
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.layouts.storage import get_storage_format
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.support.integers import ceil_div

MIN_ELEMENT_COUNT = 1 << 16  # smaller arrays leave most of a GPU idle even at one element per thread


class VectorsConfig(NamedTuple):
    threads: int
    quads: int  # vec4s per thread


def check_vectorizable(group: FusionGroup) -> None:
    """Raise `UnsupportedConfigError` unless `group` is elementwise and large enough for several vec4s per thread."""
    stages = group.accumulator_groups[0].stages
    if any(
        stage.kind is not StageKind.MAP
        or stage.in_shared_memory
        or stage.iteration_count
        or stage.item_count != stages[0].item_count
        for stage in stages
    ):
        raise UnsupportedConfigError("the variant supports only elementwise values of equal size")
    if any(get_storage_format(node) in QUANT_FORMATS for node in group.inputs):
        raise UnsupportedConfigError("a quantized weight cannot be loaded as vec4s")
    if stages[0].item_count < MIN_ELEMENT_COUNT:
        raise UnsupportedConfigError(f"the variant requires at least {MIN_ELEMENT_COUNT:,} elements")


def enumerate_configs(group: FusionGroup, target: Target) -> Iterator[tuple[float, VectorsConfig]]:
    check_vectorizable(group)
    stages = group.accumulator_groups[0].stages
    for threads in (128, 256):
        for vec4_count in (1, 2, 4):
            if (
                threads <= target.limits.threads
                and 4 * vec4_count * sum(stage.instruction_count for stage in stages) <= MAX_UNROLLED_INSTRUCTIONS
            ):
                yield 0.0, VectorsConfig(threads, vec4_count)


def _count_workgroups(group: FusionGroup, config: VectorsConfig) -> int:
    return ceil_div(group.outputs[0].size, 4 * config.quads * config.threads)


def compute_stats(group: FusionGroup, config: VectorsConfig, target: Target) -> tuple[KernelStats]:
    stages = group.accumulator_groups[0].stages
    counts = count_vec4_instructions(stages, config.threads, config.quads, get_vectorized_load_fraction(group, 4))
    register_count = 16 + 4 * config.quads * max(len(stages), min(4, len(group.inputs)))
    return (
        KernelStats(_count_workgroups(group, config), config.threads, group.memory_bytes, counts, register_count, 0, 1),
    )


def emit_kernel(group: FusionGroup, config: VectorsConfig, debug_info: DebugInfoMap) -> tuple[Shader]:
    """Emit the kernel. Threads past the end repeat the last vec4, so that no branch separates the loads."""
    shader, size = ShaderBuilder(group, debug_info), group.outputs[0].size
    emitter, stores = ExpressionEmitter(shader), []
    for unroll_index in range(config.quads):
        vec4_index = f"group * {config.quads * config.threads}u + {unroll_index * config.threads}u + tid"
        access = Vec4Access(
            1, size, IndexExpression(), emitter.emit_let("vec4", f"min({vec4_index}, {(size - 1) // 4}u)")
        )
        stores += [access.emit_store(emitter, node) for node in group.outputs]
    body = "\n".join([emitter.get_source(), *stores])
    row_tiling = RowTiling(size, 4 * config.quads * config.threads)
    return (
        shader.build(
            body, _count_workgroups(group, config), config.threads, uses_subgroups=False, row_tiling=row_tiling
        ),
    )


VARIANT = KernelVariant("vectors", GroupKind.ROWS, enumerate_configs, compute_stats, emit_kernel)
