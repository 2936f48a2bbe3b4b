"""Segmented reductions, balanced by merge-path partitioning (Merrill and Garland, 2016).

The path lists each segment's elements and then its end, and each workgroup takes an equal tile of it, so neither long
nor empty segments unbalance the work. The first dispatch finds each tile's first segment, unless
`hoist_segment_search` made that an operand. The second reduces the segments within each tile. The third completes those
that cross tiles. The order of operations is the same on every run.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.expression_emitter import ExpressionEmitter, emit_literal, emit_operation
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.operands import emit_element_reader
from planner.codegen.shader import ScratchBuffer, Shader, ShaderBuilder
from planner.codegen.templating import render_macro
from planner.codegen.vec4 import Vec4Access, emit_output_stores
from planner.fusion.groups import FusionGroup, GroupKind
from planner.kernels.general.vec4_stats import MAX_UNROLLED_INSTRUCTIONS
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.target import Target
from planner.rules.reductions import HOISTED_TILE_SIZE
from specs.ir import builders
from specs.ir.elementwise import COMBINERS
from specs.ir.op_definitions import get_operands
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div, round_up

FAN_OUT = 7  # of the reduction tree in shared memory; an odd stride avoids bank conflicts
PARTITION_THREADS = 64
SEARCH_FAN_OUT = 4  # of the search for a tile's first segment
_TEMPLATE = "kernels/general/segments"


class SegmentsConfig(NamedTuple):
    threads: int
    items: int  # path items per thread


class ReductionTree(NamedTuple):
    """A tree in shared memory, in which a node combines `FAN_OUT` nodes of the level below. It reduces any range."""

    leaf_count: int
    fan_out: int = FAN_OUT

    @property
    def levels(self) -> list[range]:
        """The indices of each level's nodes, from the leaves up."""
        levels = [range(self.leaf_count)]
        while len(levels[-1]) > FAN_OUT**2:
            levels.append(range(levels[-1].stop, levels[-1].stop + len(levels[-1]) // FAN_OUT))
        return levels

    @property
    def node_count(self) -> int:
        return self.levels[-1].stop

    @property
    def max_query_steps(self) -> int:
        return 2 * FAN_OUT * (len(self.levels) - 1) + len(self.levels[-1])


class SegmentsLayout(NamedTuple):
    row_count: int  # all rows have the same segments
    element_count: int  # per row
    segment_count: int
    threads: int
    vec4_count: int  # per workgroup

    @property
    def tile_size(self) -> int:
        """The path items per tile. Their elements fit in `vec4_count` aligned vec4s, wherever they start."""
        return 4 * (self.vec4_count - 1)

    @property
    def search_step_count(self) -> int:
        return ceil_div(self.segment_count.bit_length(), SEARCH_FAN_OUT.bit_length() - 1)

    @property
    def tiles_per_row(self) -> int:
        return ceil_div(self.element_count + self.segment_count, self.tile_size)

    @property
    def offsets_per_tile(self) -> int:
        return ceil_div(self.segment_count + 1, self.tiles_per_row)

    @property
    def tile_count(self) -> int:
        return self.row_count * self.tiles_per_row

    @property
    def partition_workgroup_count(self) -> int:
        return ceil_div(self.tiles_per_row + 1, PARTITION_THREADS)

    @property
    def carry_workgroups_per_row(self) -> int:
        return ceil_div(self.tiles_per_row, self.threads)

    @property
    def carry_workgroup_count(self) -> int:
        return self.row_count * self.carry_workgroups_per_row


def enumerate_configs(group: FusionGroup, target: Target) -> Iterator[tuple[float, SegmentsConfig]]:
    for config in map(SegmentsConfig._make, product((64, 128, 256), (4, 8, 16))):
        instruction_count = config.items * group.prologue[0].instruction_count
        fits_partition = _has_search(group) or _get_layout(group, config).tile_size == HOISTED_TILE_SIZE
        if fits_partition and (config.items == 4 or instruction_count <= MAX_UNROLLED_INSTRUCTIONS):
            yield 0.0, config


def _has_search(group: FusionGroup) -> bool:
    return "first_segments" not in get_operands(group.template_ops[0])


def _get_layout(group: FusionGroup, config: SegmentsConfig) -> SegmentsLayout:
    node = group.template_ops[0]
    segment_count, element_count = node.shape[-1], node.args[-1].shape[-1]
    return SegmentsLayout(
        node.size // segment_count, element_count, segment_count, config.threads, config.threads * config.items // 4
    )


def _compute_small_stats(
    layout: SegmentsLayout, workgroup_count: int, workgroup_size: int, round_trips: float, tree: ReductionTree
) -> KernelStats:
    """Return the stats of a dispatch with one thread per tile."""
    instruction_count = 30 * round_trips
    counts = InstructionCounts(
        integer_ops=workgroup_size * instruction_count,
        global_accesses=workgroup_size * round_trips,
        memory_round_trips=round_trips,
        barriers=len(tree.levels),
        serial_instructions=instruction_count,
    )
    iteration_count = round_trips + tree.max_query_steps + layout.carry_workgroups_per_row
    shared_bytes = round_up(4 * tree.node_count, 16)
    return KernelStats(
        workgroup_count, workgroup_size, 12 * layout.tile_count, counts, 24, shared_bytes, iteration_count
    )


def _compute_tile_stats(group: FusionGroup, config: SegmentsConfig) -> KernelStats:
    layout, operand_stage = _get_layout(group, config), group.prologue[0]
    tree, epilogue_stages = ReductionTree(layout.vec4_count), group.accumulator_groups[0].stages
    # The operand stage includes the check of the offsets, which runs per segment and not per element.
    offset_nodes = [node for node in group.fusion_nodes if node.node is group.template_ops[0].args[0]]
    offset_instructions = sum(node.instruction_count for node in offset_nodes)
    offset_loads = sum(len(node.reads) for node in offset_nodes) or 1
    element_loads = operand_stage.load_count - offset_loads - (not _has_search(group))
    element_instructions = operand_stage.instruction_count - offset_instructions + element_loads
    segments_per_tile = layout.segment_count / layout.tiles_per_row + 1
    query_steps = min(layout.element_count / layout.segment_count / 4, tree.max_query_steps / 2)
    query_instructions = 50 + offset_instructions + 8 * query_steps
    query_instructions += sum(stage.instruction_count for stage in epilogue_stages)
    query_rounds = ceil_div(int(segments_per_tile), config.threads)
    load_instructions = 60 + config.items * element_instructions
    global_words = layout.tile_size * element_loads + segments_per_tile * (2 * offset_loads + len(epilogue_stages))
    shared_accesses = layout.vec4_count + 2 * tree.node_count + segments_per_tile * (2 + query_steps)
    counts = InstructionCounts(
        integer_ops=config.threads * load_instructions + segments_per_tile * query_instructions,
        global_accesses=global_words,
        global_words=global_words,
        shared_accesses=shared_accesses,
        shared_words=shared_accesses + layout.tile_size,
        fetched_bytes=4 * global_words,
        memory_round_trips=operand_stage.memory_round_trips + query_rounds,
        barriers=len(tree.levels),
        serial_instructions=load_instructions + query_rounds * query_instructions,
    )
    return KernelStats(
        layout.tile_count,
        config.threads,
        group.memory_bytes,
        counts,
        24 + 2 * config.items,
        round_up(4 * tree.node_count, 16) + 16 * (layout.vec4_count + 1),
        (config.items + 1) * tree.max_query_steps,
    )


def compute_stats(group: FusionGroup, config: SegmentsConfig, target: Target) -> tuple[KernelStats, ...]:
    layout = _get_layout(group, config)
    search_stats = _compute_small_stats(
        layout, layout.partition_workgroup_count, PARTITION_THREADS, 2 * layout.search_step_count, ReductionTree(0)
    )
    carry_stats = _compute_small_stats(
        layout, layout.carry_workgroup_count, config.threads, 8, ReductionTree(2 * config.threads)
    )
    return *[search_stats] * _has_search(group), _compute_tile_stats(group, config), carry_stats


def emit_kernel(group: FusionGroup, config: SegmentsConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    node, layout = group.template_ops[0], _get_layout(group, config)
    offsets, data = node.args[0], node.args[-1]
    first_segments = ScratchBuffer("first_segments", round_up(4 * (layout.tiles_per_row + 1), 16))
    partials = ScratchBuffer("partials", round_up(8 * layout.tile_count, 16))

    # The tiles' dispatch runs an inlined check of the offsets once, and not on each read.
    has_check = offsets.op is Op.CHECK and offsets not in group.inputs

    def emit_offset_reader(shader: ShaderBuilder) -> str:
        reader = emit_element_reader(shader, offsets.args[0] if has_check else offsets)
        return render_macro(_TEMPLATE, "get_offset", layout, reader)

    def emit_search() -> Shader:
        shader = ShaderBuilder(group, debug_info)
        shader.bind_scratch(first_segments, "u32", writable=True)
        functions = emit_offset_reader(shader)
        body = render_macro(_TEMPLATE, "find_first_segments", layout, PARTITION_THREADS, SEARCH_FAN_OUT)
        return shader.build(body, layout.partition_workgroup_count, PARTITION_THREADS, False, functions=functions)

    def emit_reduction(role: str) -> Shader:
        shader, reads_data = ShaderBuilder(group, debug_info), role == "tiles"
        tree = ReductionTree(layout.vec4_count if reads_data else 2 * layout.threads)
        hoisted_reader = None if _has_search(group) else emit_element_reader(shader, node.args[1])
        if not hoisted_reader:
            shader.bind_scratch(first_segments, "u32", writable=False)
        shader.bind_scratch(partials, node.dtype, writable=reads_data)
        shader.declare_workgroup_array("tree", node.dtype, tree.node_count)
        identity = emit_literal(shader, builders.get_reduction_identity(node.reduction_kind, node.dtype), node.dtype)
        combination = emit_operation(shader, COMBINERS[node.reduction_kind], node.dtype, "ab")
        functions = emit_offset_reader(shader)
        functions += render_macro(_TEMPLATE, "get_first_segment", hoisted_reader)
        if reads_data:
            shader.declare_workgroup_array("elements", f"vec4<{node.dtype}>", layout.vec4_count + 1)
            emitter = ExpressionEmitter(shader)
            values = Vec4Access(1, data.size, IndexExpression(), "vec4_index").emit_value(emitter, data)
            functions += render_macro(_TEMPLATE, "tile_functions", node.dtype, identity, emitter.get_source(), values)
            checked_reader = emit_element_reader(shader, offsets) if has_check else None
            body = render_macro(_TEMPLATE, "reduce_tile", layout, tree, checked_reader)
        else:
            body = render_macro(_TEMPLATE, "reduce_carries", layout, tree, identity)
        stores = emit_output_stores(
            ExpressionEmitter(shader), IndexExpression.from_variable("index", node.size), "total"
        )
        functions += render_macro(_TEMPLATE, "functions", tree, node.dtype, identity, combination, stores)
        workgroup_count = layout.tile_count if reads_data else layout.carry_workgroup_count
        return shader.build(body, workgroup_count, layout.threads, False, functions=functions)._replace(role=role)

    return *([emit_search()] if _has_search(group) else []), emit_reduction("tiles"), emit_reduction("carries")


VARIANT = KernelVariant("segments", GroupKind.SEGMENTS, enumerate_configs, compute_stats, emit_kernel)
