"""A stable least-significant-digit radix sort by reduce-then-scan, in which no workgroup waits for another.

Each 8-bit digit takes three dispatches: count the digits of each tile, scan each digit's counts over the tiles, and
scatter the items. The scatter first sorts its tile in shared memory, so that it stores contiguous runs.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cost_models.kernel_stats import SECTOR_BYTES, InstructionCounts, KernelStats
from planner.codegen.expression_emitter import ExpressionEmitter
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.operands import emit_element_reader
from planner.codegen.shader import ScratchBuffer, Shader, ShaderBuilder
from planner.codegen.templating import render_macro
from planner.codegen.vec4 import emit_output_stores
from planner.fusion.groups import FusionGroup, GroupKind
from planner.kernels.general.vec4_stats import get_output_bytes
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div, round_up

DIGIT_BITS = 8
RADIX = 1 << DIGIT_BITS
PASS_COUNT = 32 // DIGIT_BITS
MAX_SUBGROUP_SIZE = 32  # one word of a ballot; naga's MSL drops the votes of higher lanes
_TEMPLATE = "kernels/general/radix_sort"


class RadixSortConfig(NamedTuple):
    threads: int
    items: int  # per thread
    subgroup: int


class RadixSortLayout(NamedTuple):
    row_count: int
    row_length: int
    is_argsort: bool
    threads: int
    items_per_thread: int
    lanes: int  # threads that rank their items together
    radix: int = RADIX

    @property
    def size(self) -> int:
        return self.row_count * self.row_length

    @property
    def tile_size(self) -> int:
        return self.threads * self.items_per_thread

    @property
    def tiles_per_row(self) -> int:
        return ceil_div(self.row_length, self.tile_size)

    @property
    def tile_count(self) -> int:
        return self.row_count * self.tiles_per_row

    @property
    def subgroup_count(self) -> int:
        return self.threads // self.lanes


def enumerate_configs(group: FusionGroup, target: Target) -> Iterator[tuple[float, RadixSortConfig]]:
    if not 1 < target.subgroup_size <= MAX_SUBGROUP_SIZE:
        raise UnsupportedConfigError(f"the variant requires subgroups of at most {MAX_SUBGROUP_SIZE} lanes")
    for threads in (64, 128, 256):
        for item_count in (4, 8, 16):
            if RADIX < threads * item_count <= group.template_ops[0].shape[-1]:
                yield 0.0, RadixSortConfig(threads, item_count, target.subgroup_size)


def _get_layout(group: FusionGroup, config: RadixSortConfig) -> RadixSortLayout:
    node = group.template_ops[0]
    return RadixSortLayout(
        node.size // node.shape[-1],
        node.shape[-1],
        node.op is Op.ARGSORT,
        config.threads,
        config.items,
        config.subgroup,
    )


def _compute_count_stats(layout: RadixSortLayout, memory_bytes: float, item_instructions: int) -> KernelStats:
    instruction_count = 20 + layout.items_per_thread * item_instructions
    counts = InstructionCounts(
        integer_ops=layout.threads * instruction_count,
        global_accesses=layout.tile_size + RADIX,
        global_words=layout.tile_size + RADIX * SECTOR_BYTES / 4,
        shared_accesses=layout.tile_size + 2 * RADIX,
        shared_words=layout.tile_size + 2 * RADIX,
        fetched_bytes=4 * layout.tile_size + RADIX * SECTOR_BYTES,
        memory_round_trips=2,
        barriers=2,
        serial_instructions=instruction_count,
    )
    return KernelStats(layout.tile_count, layout.threads, memory_bytes, counts, 32, 4 * RADIX, 1)


def _compute_offset_stats(layout: RadixSortLayout) -> KernelStats:
    iteration_count = 2 * ceil_div(layout.tiles_per_row, layout.threads)
    instruction_count = 60 + 10 * iteration_count
    counts = InstructionCounts(
        integer_ops=layout.threads * instruction_count,
        global_accesses=3 * layout.tiles_per_row,
        global_words=3 * layout.tiles_per_row * SECTOR_BYTES / 4,
        memory_round_trips=iteration_count,
        barriers=1,
        serial_instructions=instruction_count,
    )
    memory_bytes, shared_bytes = 8 * RADIX * layout.tile_count, 8 * layout.subgroup_count
    return KernelStats(
        layout.row_count * RADIX, layout.threads, memory_bytes, counts, 24, shared_bytes, iteration_count
    )


def _compute_scatter_stats(layout: RadixSortLayout, memory_bytes: float) -> KernelStats:
    word_count, counter_count = 1 + layout.is_argsort, RADIX * layout.subgroup_count
    instruction_count = 80 + layout.items_per_thread * (5 * DIGIT_BITS + 40 + 15 * word_count)
    instruction_count += 8 * counter_count // layout.threads
    shared_accesses = layout.tile_size * (3 + 2 * word_count) + 3 * counter_count
    counts = InstructionCounts(
        integer_ops=layout.threads * instruction_count,
        global_accesses=2 * (word_count * layout.tile_size + RADIX),
        global_words=2 * word_count * layout.tile_size + (2 + word_count) * RADIX * SECTOR_BYTES / 4,
        shared_accesses=shared_accesses,
        shared_words=shared_accesses,
        shuffles=layout.tile_size * (DIGIT_BITS + 1),
        fetched_bytes=4 * word_count * layout.tile_size + (2 + word_count) * RADIX * SECTOR_BYTES,
        memory_round_trips=1 + word_count,
        barriers=3 + 2 * word_count,
        serial_instructions=instruction_count,
    )
    register_count = 24 + (1 + word_count) * layout.items_per_thread
    shared_bytes = 4 * (layout.tile_size + counter_count + RADIX) + round_up(8 * layout.subgroup_count, 16)
    return KernelStats(layout.tile_count, layout.threads, memory_bytes, counts, register_count, shared_bytes, 1)


def compute_stats(group: FusionGroup, config: RadixSortConfig, target: Target) -> tuple[KernelStats, ...]:
    layout, output_bytes = _get_layout(group, config), get_output_bytes(group)
    key_bytes = 4 * layout.size
    item_bytes = key_bytes * (1 + layout.is_argsort)
    dispatch_stats = []
    for pass_index in range(PASS_COUNT):
        operand_bytes = 0 if pass_index else group.memory_bytes - output_bytes
        operand_instructions = 0 if pass_index else group.prologue[0].instruction_count + 4
        stored_bytes = output_bytes if pass_index == PASS_COUNT - 1 else item_bytes
        dispatch_stats += [
            _compute_count_stats(layout, operand_bytes + key_bytes, 14 + operand_instructions),
            _compute_offset_stats(layout),
            _compute_scatter_stats(layout, (item_bytes if pass_index else key_bytes) + stored_bytes),
        ]
    return tuple(dispatch_stats)


def emit_kernel(group: FusionGroup, config: RadixSortConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    node, layout = group.template_ops[0], _get_layout(group, config)
    dtype = node.args[0].dtype
    counts = ScratchBuffer("counts", 4 * layout.row_count * RADIX * (layout.tiles_per_row + 1))
    item_bytes = round_up(4 * layout.size * (1 + layout.is_argsort), 16)
    item_buffers = [ScratchBuffer(name, item_bytes) for name in ("even_items", "odd_items")]

    def create_shader(pass_index: int) -> tuple[ShaderBuilder, str]:
        shader = ShaderBuilder(group, debug_info)
        shader.declare_helper(f"sort_key_{dtype}")
        return shader, render_macro(_TEMPLATE, "get_digit", layout, dtype, pass_index * DIGIT_BITS)

    def emit_count(pass_index: int) -> Shader:
        # The first pass stores the operand: a second evaluation could round differently, and contradict the counts.
        shader, functions = create_shader(pass_index)
        operand_reader = None if pass_index else emit_element_reader(shader, node.args[0])
        items = shader.bind_scratch(item_buffers[pass_index % 2], "u32", writable=not pass_index)
        shader.bind_scratch(counts, "u32", writable=True)
        body = render_macro(_TEMPLATE, "count_digits", layout, dtype, items, operand_reader)
        shader.declare_workgroup_array("digit_counts", "atomic<u32>", RADIX)
        return shader.build(body, layout.tile_count, layout.threads, False, functions=functions)._replace(role="counts")

    def emit_offsets() -> Shader:
        shader = ShaderBuilder(group, debug_info)
        shader.bind_scratch(counts, "u32", writable=True)
        shader.declare_workgroup_array("subgroup_totals", "u32", layout.subgroup_count)
        body = render_macro(_TEMPLATE, "scan_counts", layout)
        return shader.build(body, layout.row_count * RADIX, layout.threads, True)._replace(role="offsets")

    def emit_scatter(pass_index: int) -> Shader:
        shader, functions = create_shader(pass_index)
        source = shader.bind_scratch(item_buffers[pass_index % 2], "u32", writable=False)
        shader.bind_scratch(counts, "u32", writable=False)
        shader.declare_workgroup_array("digit_counts", "atomic<u32>", RADIX * layout.subgroup_count)
        shader.declare_workgroup_array("output_offsets", "u32", RADIX)
        shader.declare_workgroup_array("sorted_words", "u32", layout.tile_size)
        shader.declare_workgroup_array("subgroup_totals", "vec2<u32>", layout.subgroup_count)
        is_last = pass_index == PASS_COUNT - 1
        if is_last:
            index = IndexExpression.from_variable("index", layout.size)
            stores = emit_output_stores(ExpressionEmitter(shader), index, f"bitcast<{node.dtype}>(word)")
        else:
            stores = f"{shader.bind_scratch(item_buffers[1 - pass_index % 2], 'u32', writable=True)}[index] = word;"
        functions += render_macro(_TEMPLATE, "scatter_functions", layout, stores)
        body = render_macro(_TEMPLATE, "scatter_items", layout, dtype, source, not pass_index, is_last)
        return shader.build(body, layout.tile_count, layout.threads, True, functions=functions)._replace(role="scatter")

    return tuple(
        shader
        for pass_index in range(PASS_COUNT)
        for shader in (emit_count(pass_index), emit_offsets(), emit_scatter(pass_index))
    )


VARIANT = KernelVariant("radix_sort", GroupKind.SORT, enumerate_configs, compute_stats, emit_kernel)
