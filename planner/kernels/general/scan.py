"""Prefix sums, products, minima and maxima by reduce-then-scan, in which no workgroup waits for another.

A row that fits in one tile takes one dispatch. A longer row is read twice: first to reduce each tile, and again after
the tile totals have been scanned recursively.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.expression_emitter import ExpressionEmitter, emit_literal, emit_operation
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.shader import ScratchBuffer, Shader, ShaderBuilder
from planner.codegen.templating import render_macro
from planner.codegen.vec4 import Vec4Access, bind_template_results
from planner.fusion.groups import FusionGroup, GroupKind, KernelStage, StageKind
from planner.kernels.general.vec4_stats import (
    MAX_UNROLLED_INSTRUCTIONS,
    count_vec4_instructions,
    get_output_bytes,
    get_vectorized_load_fraction,
)
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.target import Target
from specs.ir import builders
from specs.ir.elementwise import COMBINERS
from specs.support.integers import ceil_div, ceil_power_of_two, round_up

RADIX = 8  # totals that a thread reads from workgroup memory after one barrier


class ScanConfig(NamedTuple):
    threads: int
    quads: int  # vec4s per thread
    subgroup: int


class ScanLevel(NamedTuple):
    """One array to scan: the operand, or the tile totals of the previous level."""

    level_index: int
    row_count: int
    row_length: int
    threads: int
    vec4s_per_thread: int
    lanes: int  # threads that share a tile
    shuffle_width: int  # lanes that combine by shuffles

    @property
    def tiles_per_row(self) -> int:
        return ceil_div(self.row_length, 4 * self.vec4s_per_thread * self.lanes)

    @property
    def workgroup_count(self) -> int:
        return ceil_div(self.row_count * self.tiles_per_row * self.lanes, self.threads)

    @property
    def shared_memory_rounds(self) -> list[tuple[int, int]]:
        """For each round through shared memory, the lanes per total and the number of totals that it combines."""
        rounds, stride = [], self.shuffle_width
        while stride < self.lanes:
            rounds.append((stride, min(RADIX, self.lanes // stride)))
            stride *= RADIX
        return rounds

    def create_scratch(self, name: str) -> ScratchBuffer:
        return ScratchBuffer(f"{name}_{self.level_index}", round_up(4 * self.row_count * self.row_length, 16))


def enumerate_configs(group: FusionGroup, target: Target) -> Iterator[tuple[float, ScanConfig]]:
    instruction_count = sum(stage.instruction_count for stage in (*group.prologue, *group.accumulator_groups[0].stages))
    for threads in (128, 256):
        for vec4_count in (1, 2, 4):
            for subgroup in target.subgroup_size_choices:
                if subgroup <= threads <= target.limits.threads and (
                    vec4_count == 1 or 4 * vec4_count * instruction_count <= MAX_UNROLLED_INSTRUCTIONS
                ):
                    yield 0.0, ScanConfig(threads, vec4_count, subgroup)


def _list_dispatches(group: FusionGroup, config: ScanConfig) -> list[tuple[ScanLevel, ScanLevel | None, bool]]:
    """Return each dispatch's level, the next level, and whether the dispatch only computes tile totals."""
    node = group.template_ops[0]
    row_length = node.shape[-1]
    levels: list[ScanLevel] = []
    while not levels or row_length > 1:
        vec4_count = min(config.quads, ceil_div(row_length, 4))
        lanes = min(config.threads, ceil_power_of_two(ceil_div(row_length, 4 * vec4_count)))
        row_count = math.prod(node.shape[:-1])
        levels.append(
            ScanLevel(
                len(levels), row_count, row_length, config.threads, vec4_count, lanes, min(lanes, config.subgroup)
            )
        )
        row_length = levels[-1].tiles_per_row
    level_pairs = list(zip(levels, [*levels[1:], None], strict=True))
    return [*((*pair, True) for pair in level_pairs[:-1]), *((*pair, False) for pair in reversed(level_pairs))]


def compute_stats(group: FusionGroup, config: ScanConfig, target: Target) -> tuple[KernelStats, ...]:
    dispatch_stats = []
    for level, _, totals_only in _list_dispatches(group, config):
        threads, output_bytes = level.threads, get_output_bytes(group)
        stages, memory_bytes = [*group.prologue, *group.accumulator_groups[0].stages], group.memory_bytes
        if level.level_index:
            stages = [
                KernelStage(
                    group.template_ops[0],
                    StageKind.MAP,
                    False,
                    not totals_only,
                    1,
                    1,
                    {},
                    load_count=1,
                    memory_round_trips=1,
                )
            ]
            memory_bytes = 8 * level.row_count * level.row_length
        elif totals_only:
            stages, memory_bytes = stages[:1], memory_bytes - output_bytes
        shuffles = math.log2(level.shuffle_width) * (1 if totals_only else level.vec4s_per_thread)
        shared_accesses = sum(total_count + 1 for _, total_count in level.shared_memory_rounds)
        instruction_count = 16 * level.vec4s_per_thread + 4 * shuffles + 3 * shared_accesses
        combine_counts = InstructionCounts(
            float_ops=threads * instruction_count,
            shuffles=threads * shuffles,
            shared_accesses=threads * shared_accesses,
            shared_words=threads * shared_accesses,
            barriers=len(level.shared_memory_rounds),
            serial_instructions=instruction_count,
        )
        # A thread's vec4s are `shuffle_width` apart, so a narrow width reads less of each cache line per load.
        vectorized_fraction = get_vectorized_load_fraction(group, level.row_length if level.row_count > 1 else 4) * (
            1 if level.shuffle_width * 4 >= min(32, level.lanes) else 0.5
        )
        counts = count_vec4_instructions(stages, threads, level.vec4s_per_thread, vectorized_fraction).add_scaled(
            combine_counts
        )
        shared_bytes = sum(4 * threads // stride for stride, _ in level.shared_memory_rounds)
        dispatch_stats.append(
            KernelStats(
                level.workgroup_count, threads, memory_bytes, counts, 20 + 4 * level.vec4s_per_thread, shared_bytes, 1
            )
        )
    return tuple(dispatch_stats)


def emit_kernel(group: FusionGroup, config: ScanConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    return tuple(
        _emit_level(ShaderBuilder(group, debug_info), *dispatch) for dispatch in _list_dispatches(group, config)
    )


def _emit_level(shader: ShaderBuilder, level: ScanLevel, next_level: ScanLevel | None, totals_only: bool) -> Shader:
    """Emit the dispatch that scans `level` or, if `totals_only`, reduces its tiles into `next_level`."""
    node = shader.group.template_ops[0]
    accesses = [
        Vec4Access(
            level.row_count,
            level.row_length,
            IndexExpression.from_variable("row", level.row_count),
            f"ix{unroll_index}",
        )
        for unroll_index in range(level.vec4s_per_thread)
    ]
    load_emitter, stores, next_level_buffer = ExpressionEmitter(shader), [], None
    if level.level_index:
        totals_buffer = shader.bind_scratch(level.create_scratch("totals"), node.dtype, writable=False)
        values = [
            f"vec4({', '.join(f'{totals_buffer}[{index}]' for index in access.element_indices)})" for access in accesses
        ]
    else:
        values = [access.emit_value(load_emitter, node.args[0]) for access in accesses]
    if next_level:
        next_level_buffer = shader.bind_scratch(
            next_level.create_scratch("totals" if totals_only else "scanned"), node.dtype, totals_only
        )
    for unroll_index, access in enumerate([] if totals_only else accesses):
        if level.level_index:
            scanned_buffer = shader.bind_scratch(level.create_scratch("scanned"), node.dtype, writable=True)
            stores.append(render_macro("codegen/vec4", "store_components", scanned_buffer, access, f"x{unroll_index}"))
        else:
            emitter = ExpressionEmitter(shader)
            bind_template_results(
                emitter, access.element_indices, [f"x{unroll_index}.{component}" for component in "xyzw"]
            )
            statements = [access.emit_store(emitter, output) for output in shader.group.outputs]
            stores.append("\n".join([emitter.get_source(), *statements]))
    for stride, _ in level.shared_memory_rounds:
        shader.declare_workgroup_array(f"lane_totals_{stride}", node.dtype, level.threads // stride)
    identity = emit_literal(shader, builders.get_reduction_identity(node.reduction_kind, node.dtype), node.dtype)
    body = render_macro(
        "kernels/general/scan", "scan", level, identity, load_emitter.get_source(), values, next_level_buffer, stores
    )
    functions = render_macro(
        "kernels/general/scan",
        "combine",
        node.dtype,
        emit_operation(shader, COMBINERS[node.reduction_kind], node.dtype, "ab"),
    )
    level_shader = shader.build(
        body, level.workgroup_count, level.threads, level.shuffle_width > 1, functions=functions
    )
    return level_shader._replace(role="totals" if totals_only else "offsets" if level.level_index else "finish")


VARIANT = KernelVariant("scan", GroupKind.SCAN, enumerate_configs, compute_stats, emit_kernel)
