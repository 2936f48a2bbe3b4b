"""A stable merge sort. The first dispatch sorts tiles in shared memory, and each later one merges pairs of runs.

Merging uses merge-path partitioning: each workgroup, and then each thread, bisects for the start of its output in the
two runs, so that all do equal work independently.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.expression_emitter import ExpressionEmitter
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.operands import emit_element_reader
from planner.codegen.shader import ScratchBuffer, Shader, ShaderBuilder
from planner.codegen.templating import render_macro
from planner.codegen.vec4 import emit_output_stores
from planner.fusion.groups import FusionGroup, GroupKind
from planner.kernels.general.vec4_stats import get_output_bytes
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.target import Target
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div, ceil_power_of_two, round_up

ITEMS_PER_THREAD = 7  # an odd count avoids shared memory bank conflicts between adjacent threads


class SortConfig(NamedTuple):
    threads: int


class SortLayout(NamedTuple):
    row_count: int
    row_length: int
    threads: int
    lanes: int  # threads that share a tile
    item_bytes: int  # a value, and for argsort its index
    items_per_thread: int = ITEMS_PER_THREAD

    @property
    def tile_size(self) -> int:
        return self.lanes * ITEMS_PER_THREAD

    @property
    def tiles_per_row(self) -> int:
        return ceil_div(self.row_length, self.tile_size)

    @property
    def workgroup_count(self) -> int:
        return ceil_div(self.row_count * self.tiles_per_row * self.lanes, self.threads)

    @property
    def merge_run_lengths(self) -> list[int]:
        """The length of the runs that each dispatch after the first merges."""
        return [self.tile_size << pass_index for pass_index in range((self.tiles_per_row - 1).bit_length())]


def enumerate_configs(group: FusionGroup, target: Target) -> Iterator[tuple[float, SortConfig]]:
    return ((0.0, SortConfig(threads)) for threads in (64, 128, 256, 512) if threads <= target.limits.threads)


def _get_layout(group: FusionGroup, config: SortConfig) -> SortLayout:
    node = group.template_ops[0]
    row_length = node.shape[-1]
    lanes = min(config.threads, ceil_power_of_two(ceil_div(row_length, ITEMS_PER_THREAD)))
    return SortLayout(node.size // row_length, row_length, config.threads, lanes, 8 if node.op is Op.ARGSORT else 4)


def compute_stats(group: FusionGroup, config: SortConfig, target: Target) -> tuple[KernelStats, ...]:
    layout, output_bytes = _get_layout(group, config), get_output_bytes(group)
    threads, item_words, array_bytes = (
        layout.threads,
        layout.item_bytes // 4,
        layout.item_bytes * group.template_ops[0].size,
    )
    dispatch_stats = []
    for pass_index, run_length in enumerate([0, *layout.merge_run_lengths]):
        merge_count = 1 if run_length else layout.lanes.bit_length() - 1
        bisection_steps = merge_count * layout.tile_size.bit_length() // (1 if run_length else 2)
        shared_accesses = 2 * bisection_steps + 2 * ITEMS_PER_THREAD * (merge_count + 1)
        instruction_count = (
            14 * bisection_steps
            + 20 * ITEMS_PER_THREAD * (merge_count + 2)
            + (0 if run_length else ITEMS_PER_THREAD * group.prologue[0].instruction_count)
        )
        counts = InstructionCounts(
            integer_ops=threads * instruction_count,
            global_accesses=2 * ITEMS_PER_THREAD * threads,
            global_words=2 * ITEMS_PER_THREAD * threads * item_words,
            shared_accesses=threads * shared_accesses,
            shared_words=threads * shared_accesses * item_words,
            fetched_bytes=ITEMS_PER_THREAD * threads * layout.item_bytes,
            memory_round_trips=1 + run_length.bit_length(),
            barriers=2 * merge_count + 2,
            serial_instructions=instruction_count + 10 * shared_accesses,
        )
        memory_bytes = (array_bytes if run_length else group.memory_bytes - output_bytes) + (
            output_bytes if pass_index == len(layout.merge_run_lengths) else array_bytes
        )
        shared_bytes = ITEMS_PER_THREAD * threads * layout.item_bytes + 8
        dispatch_stats.append(
            KernelStats(
                layout.workgroup_count,
                threads,
                memory_bytes,
                counts,
                24 + ITEMS_PER_THREAD * item_words,
                shared_bytes,
                2 * bisection_steps + 64,
            )
        )
    return tuple(dispatch_stats)


def emit_kernel(group: FusionGroup, config: SortConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    node, layout = group.template_ops[0], _get_layout(group, config)
    is_argsort, dtype = node.op is Op.ARGSORT, node.args[0].dtype
    item_type = "vec2<u32>" if is_argsort else "u32"
    buffers = [ScratchBuffer(name, round_up(layout.item_bytes * node.size, 16)) for name in ("even_runs", "odd_runs")]
    shaders = []
    for pass_index, run_length in enumerate([0, *layout.merge_run_lengths]):
        shader = ShaderBuilder(group, debug_info)
        shader.declare_helper(f"sort_key_{dtype}")
        shader.declare_workgroup_array("tile", item_type, ITEMS_PER_THREAD * layout.threads)
        source = (
            shader.bind_scratch(buffers[1 - pass_index % 2], item_type, False)
            if run_length
            else emit_element_reader(shader, node.args[0])
        )
        index = IndexExpression.from_variable("index", node.size)
        if pass_index < len(layout.merge_run_lengths):
            stores = f"{shader.bind_scratch(buffers[pass_index % 2], item_type, writable=True)}[{index}] = item;"
        else:
            stores = emit_output_stores(
                ExpressionEmitter(shader), index, "i32(item.y)" if is_argsort else f"bitcast<{dtype}>(item)"
            )
        functions = render_macro(
            "kernels/general/sort", "functions", layout, item_type, dtype, source, run_length, stores
        )
        body = (
            render_macro("kernels/general/sort", "merge_runs", layout, source, run_length)
            if run_length
            else render_macro("kernels/general/sort", "sort_tile", layout)
        )
        shaders.append(
            shader.build(body, layout.workgroup_count, layout.threads, uses_subgroups=False, functions=functions)
        )
    return tuple(shaders)


VARIANT = KernelVariant("sort", GroupKind.SORT, enumerate_configs, compute_stats, emit_kernel)
