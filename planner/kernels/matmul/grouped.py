"""A matmul in which each row selects its weight matrices, for many rows: the grouped matmul of a mixture of experts.

An assignment is one pair of a row of x and a selected matrix. The variant has three dispatches:
1. A counting sort puts the assignments of each expert into panels.
2. The main loop of the `panel` variant multiplies each panel by its expert's matrix, and stores the results.
3. The epilogue reads those results in the order of x's rows.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from cost_models.estimator import estimate_cost
from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.operands import emit_chunk_reader, emit_element_reader
from planner.codegen.shader import RowTiling, ScratchBuffer, Shader, ShaderBuilder
from planner.codegen.stage_emitter import StageEmitter
from planner.codegen.templating import render_macro
from planner.fusion.groups import FusionGroup, GroupKind
from planner.fusion.tiling import Tile, estimate_stage_cost
from planner.kernels.matmul import common, panel
from planner.kernels.matmul.common import EmittedAccumulatorGroup, MainLoopCost, MatmulProblem, WeightGroup
from planner.kernels.matmul.panel import PanelAddressing, PanelConfig
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.layouts.storage import is_matrix_gather
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.ir.graph import Node, strip_reshapes
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div

TEMPLATE_NAME = "kernels/matmul/grouped"
THREADS = 256  # of the sort and of the epilogue
EPILOGUE_COLUMNS = 4 * THREADS
ROW_GRANULARITY = 4  # a panel's empty rows are skipped in batches of this size
PANEL_HEADER_WORDS = 2  # the expert and the row count, which precede a panel's assignments


class Routing(NamedTuple):
    """The shapes of a routed matmul."""

    row_count: int
    assignments_per_row: int
    expert_count: int
    sums_assignments: bool  # each assignment reads its own part of the row, and their results are added

    @property
    def assignment_count(self) -> int:
        return self.row_count * self.assignments_per_row

    @property
    def active_expert_count(self) -> float:
        """The expected number of experts with an assignment, if routing is uniform."""
        return self.expert_count * -math.expm1(-self.assignment_count / self.expert_count)

    @property
    def sort_tiling(self) -> RowTiling:
        return RowTiling(self.row_count, THREADS // self.assignments_per_row)

    def count_max_panels(self, panel_rows: int) -> int:
        padding_rows = min(self.expert_count, self.assignment_count) * (panel_rows - 1)
        return (self.assignment_count + padding_rows) // panel_rows

    def estimate_panel_count(self, panel_rows: int) -> float:
        """Return the expected number of panels. An expert's last panel is half empty on average."""
        return max(self.active_expert_count, self.assignment_count / panel_rows + self.active_expert_count / 2)


def _match_gather(weight: Node) -> tuple[Node, bool]:
    """Return the gather behind `weight`, and whether its matrices are concatenated along the reduction axis."""
    gather = strip_reshapes(weight)
    sums_assignments = gather.op is Op.TRANSPOSE and gather.permutation == (0, 2, 1, 3)
    if sums_assignments:
        gather = strip_reshapes(gather.args[0])
    if not is_matrix_gather(gather):
        raise UnsupportedConfigError("the rows do not select their weight matrices")
    return gather, sums_assignments


@lru_cache(maxsize=8)
def _get_routed_problem(group: FusionGroup) -> tuple[Routing, MatmulProblem]:
    """Return the routing of `group`, and the dense problem with one row per assignment and one expert's weights."""
    matches = [_match_gather(template_op.args[1]) for template_op in group.template_ops]
    (gather, sums_assignments), problem = matches[0], panel.get_panel_problem(group)
    stack, indices = gather.args
    if len(problem.weight_groups) > 1 or any(
        (other.args[0].shape, other.args[1], is_summed) != (stack.shape, indices, sums_assignments)
        for other, is_summed in matches
    ):
        raise UnsupportedConfigError("the matmuls differ in their routing, or have separate epilogues")
    expert_count, _, column_count, reduction_length = stack.shape
    routing = Routing(problem.row_count, indices.size // problem.row_count, expert_count, sums_assignments)
    matrix_shape = (
        (column_count, routing.assignments_per_row * reduction_length)
        if sums_assignments
        else (routing.assignments_per_row * column_count, reduction_length)
    )
    if group.template_ops[0].args[1].shape != (problem.row_count, *matrix_shape) or gather in group.inputs:
        raise UnsupportedConfigError("the rows do not select their weight matrices")
    if routing.assignments_per_row > THREADS or (sums_assignments and reduction_length % problem.x.chunk_size):
        raise UnsupportedConfigError(
            f"a row must select at most {THREADS} matrices, with rows of a multiple of {problem.x.chunk_size} values"
        )
    weight_group = WeightGroup(column_count, problem.weight_groups[0].weights)
    return routing, MatmulProblem(
        routing.assignment_count, reduction_length, problem.x, (weight_group,), 1, routing.active_expert_count
    )


def enumerate_configs(group: FusionGroup, target: Target) -> list[tuple[float, PanelConfig]]:
    if group.row_count == 1:
        raise UnsupportedConfigError("x has a single row")
    routing, problem = _get_routed_problem(group)
    return _rank_configs(routing, problem._replace(is_cpu=target.is_cpu), target._replace(kv_length=0))


@lru_cache(maxsize=256)
def _rank_configs(routing: Routing, problem: MatmulProblem, target: Target) -> list[tuple[float, PanelConfig]]:
    """Return (estimated time of the main loop, config) pairs in ascending order of time."""
    if _get_results_buffer(problem).bytes > target.limits.binding_bytes:
        raise UnsupportedConfigError("the results of all assignments exceed the device's binding limit")
    return sorted(
        (estimate_cost(_compute_matmul_stats(routing, problem, config), target.costs).total_us, config)
        for config in panel.list_configs(problem, target)
    )


def _get_results_buffer(problem: MatmulProblem) -> ScratchBuffer:
    """Return the buffer of f32[matmuls, assignments, columns]."""
    ((column_count, weights),) = problem.weight_groups
    return ScratchBuffer("results", 4 * len(weights) * problem.row_count * column_count)


def _get_panels_buffer(routing: Routing, config: PanelConfig) -> ScratchBuffer:
    """Return the buffer that holds the number of panels, and then each panel's header and assignments."""
    word_count = 1 + routing.count_max_panels(config.tokens) * (PANEL_HEADER_WORDS + config.tokens)
    return ScratchBuffer("panels", 4 * word_count)


def _estimate_main_loop(routing: Routing, problem: MatmulProblem, config: PanelConfig) -> MainLoopCost:
    mean_row_count = routing.assignment_count / routing.estimate_panel_count(config.tokens)
    computed_row_count = min(config.tokens, max(ROW_GRANULARITY, mean_row_count + (ROW_GRANULARITY - 1) / 2))
    return panel.estimate_main_loop(problem, problem.weight_groups[0], config, computed_row_count / config.tokens)


def _get_epilogue_tile(group: FusionGroup, config: PanelConfig) -> Tile:
    accumulator_group = group.accumulator_groups[0]
    column_count, alignment = accumulator_group.column_count, accumulator_group.tile_alignment
    columns = min(column_count, math.lcm(alignment, EPILOGUE_COLUMNS))
    return Tile(group.row_count, 1, column_count, columns, THREADS, config.subgroup)


def _compute_sort_stats(routing: Routing) -> KernelStats:
    load_count = ceil_div(routing.assignment_count, THREADS)
    iteration_count = load_count + routing.expert_count + THREADS
    counts = InstructionCounts(
        integer_ops=THREADS * 6 * iteration_count,
        global_accesses=routing.assignment_count,
        global_words=routing.assignment_count,
        shared_accesses=THREADS * (iteration_count + load_count),
        shared_words=THREADS * 2 * load_count,
        fetched_bytes=4 * routing.assignment_count,
        memory_round_trips=load_count,
        barriers=2,
        serial_instructions=8 * iteration_count,
    )
    shared_bytes = 4 * (2 * routing.expert_count + THREADS)
    workgroup_count = ceil_div(*routing.sort_tiling)
    return KernelStats(
        workgroup_count, THREADS, 8 * routing.assignment_count, counts, 32, shared_bytes, iteration_count
    )


def _compute_matmul_stats(routing: Routing, problem: MatmulProblem, config: PanelConfig) -> KernelStats:
    main_loop, panel_count = _estimate_main_loop(routing, problem, config), routing.estimate_panel_count(config.tokens)
    stats = common.combine_stats(None, problem, [main_loop])
    workgroup_count = math.ceil(panel_count * main_loop.tile.column_tile_count)
    result_bytes = _get_results_buffer(problem).bytes
    store_count = result_bytes / 4 / workgroup_count
    extra_counts = InstructionCounts(
        integer_ops=12 * store_count,
        global_accesses=2 * store_count,
        global_words=2 * store_count,
        shared_accesses=store_count * config.partial_count,
        shared_words=store_count * config.partial_count,
        memory_round_trips=3,  # the panel's header, its assignments, and those again for the stores
        barriers=1,
    )
    return stats._replace(
        workgroup_count=workgroup_count,
        memory_bytes=stats.memory_bytes + result_bytes,
        instruction_counts=stats.instruction_counts.add_scaled(extra_counts),
        iteration_count=stats.iteration_count + ceil_div(config.tokens * main_loop.tile.columns, config.threads),
        weight_read_count=panel_count / routing.active_expert_count,
    )


def _compute_epilogue_stats(group: FusionGroup, problem: MatmulProblem, config: PanelConfig) -> KernelStats:
    tile = _get_epilogue_tile(group, config)
    stage_cost = estimate_stage_cost(group.accumulator_groups[0].stages, tile)
    workgroup_count, result_bytes = tile.row_tile_count * tile.column_tile_count, _get_results_buffer(problem).bytes
    load_count = result_bytes / 4 / workgroup_count
    load_counts = InstructionCounts(
        integer_ops=3 * load_count,
        global_accesses=load_count,
        global_words=load_count,
        fetched_bytes=4 * load_count,
        memory_round_trips=ceil_div(tile.columns, THREADS),
    )
    return KernelStats(
        workgroup_count,
        THREADS,
        group.memory_bytes + result_bytes,
        stage_cost.instruction_counts.add_scaled(load_counts),
        32,
        stage_cost.shared_bytes,
        stage_cost.iteration_count,
    )


def compute_stats(group: FusionGroup, config: PanelConfig, target: Target) -> tuple[KernelStats, ...]:
    routing, problem = _get_routed_problem(group)
    return (
        _compute_sort_stats(routing),
        _compute_matmul_stats(routing, problem._replace(is_cpu=target.is_cpu), config),
        _compute_epilogue_stats(group, problem, config),
    )


def _emit_sort(shader: ShaderBuilder, config: PanelConfig) -> Shader:
    routing, _ = _get_routed_problem(shader.group)
    gather, _ = _match_gather(shader.group.template_ops[0].args[1])
    shader.declare_helper("normalize_index")
    shader.bind_scratch(_get_panels_buffer(routing, config), "u32", writable=True)
    for name in ("expert_totals", "earlier_counts"):
        shader.declare_workgroup_array(name, "atomic<u32>", routing.expert_count)
    shader.declare_workgroup_array("tile_experts", "u32", THREADS)
    body = render_macro(
        TEMPLATE_NAME, "sort_assignments", routing, config.tokens, THREADS, emit_element_reader(shader, gather.args[1])
    )
    return shader.build(body, ceil_div(*routing.sort_tiling), THREADS, False, row_tiling=routing.sort_tiling)


def _emit_matmul(shader: ShaderBuilder, config: PanelConfig) -> Shader:
    routing, problem = _get_routed_problem(shader.group)
    (weight_group,), main_loop = problem.weight_groups, _estimate_main_loop(routing, problem, config)
    tile, chunk_count = main_loop.tile, problem.count_chunks(weight_group)
    shader.bind_scratch(_get_panels_buffer(routing, config), "u32", writable=False)
    shader.bind_scratch(_get_results_buffer(problem), "f32", writable=True)
    stacks = [_match_gather(template_op.args[1])[0].args[0] for template_op in shader.group.template_ops]
    readers = [
        emit_chunk_reader(shader, stack, weight) for stack, weight in zip(stacks, weight_group.weights, strict=True)
    ]
    pool_size = tile.rows * tile.columns * config.partial_count  # per matmul
    shader.declare_workgroup_array(common.SHARED_POOL_NAME, "f32", pool_size * len(stacks))
    offsets = [index * pool_size for index in range(len(stacks))]
    epilogue = render_macro(TEMPLATE_NAME, "store_results", tile, offsets, config.partial_count)
    addressing = PanelAddressing(
        lambda panel_row: render_macro(TEMPLATE_NAME, "x_start", routing, panel_row, chunk_count),
        lambda _, column: f"expert * {weight_group.column_count}u + {column}",
        ROW_GRANULARITY,
    )
    accumulator_group = EmittedAccumulatorGroup(0, main_loop, weight_group, chunk_count, readers, offsets, "", epilogue)
    main_loop_source = panel.emit_main_loop(shader, problem, config, addressing, [accumulator_group])
    body = render_macro(TEMPLATE_NAME, "multiply_panel", tile, main_loop_source)
    workgroup_count = routing.count_max_panels(config.tokens) * tile.column_tile_count
    return shader.build(body, workgroup_count, config.threads, config.subgroup > 1)._replace(role="matmul")


def _emit_epilogue(shader: ShaderBuilder, config: PanelConfig) -> Shader:
    group = shader.group
    (routing, problem), tile = _get_routed_problem(group), _get_epilogue_tile(group, config)
    shader.bind_scratch(_get_results_buffer(problem), "f32", writable=False)
    column_count = problem.weight_groups[0].column_count
    term_count = routing.assignments_per_row if routing.sums_assignments else 1
    for matmul_index, template_op in enumerate(group.template_ops):

        def emit_result(index: IndexExpression, first_assignment: int = matmul_index * problem.row_count) -> str:
            row, column = index.divmod(column_count)
            first_term = row.multiply(term_count).add(first_assignment).multiply(column_count).add(column)
            return " + ".join(f"results[{first_term.add(term * column_count)}]" for term in range(term_count))

        shader.shared_memory_readers[template_op] = emit_result
    stages = StageEmitter(shader, tile).emit_stages(group.accumulator_groups[0].stages)
    return shader.build(
        render_macro(TEMPLATE_NAME, "run_epilogue", tile, stages),
        tile.row_tile_count * tile.column_tile_count,
        THREADS,
        config.subgroup > 1,
        row_tiling=RowTiling(tile.total_rows, tile.rows),
    )._replace(role="epilogue")


def emit_kernel(group: FusionGroup, config: PanelConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    return tuple(emit(ShaderBuilder(group, debug_info), config) for emit in (_emit_sort, _emit_matmul, _emit_epilogue))


VARIANT = KernelVariant("grouped", GroupKind.MATMUL, enumerate_configs, compute_stats, emit_kernel)
