"""The problem description, cost model and code generation that the matmul variants share."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cost_models.estimator import estimate_cost
from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.operands import MatrixOperand, describe_operand, emit_chunk_reader
from planner.codegen.shader import RowTiling, Shader, ShaderBuilder
from planner.codegen.stage_emitter import StageEmitter, get_tile_address
from planner.fusion.groups import AccumulatorGroup, FusionGroup
from planner.fusion.tiling import Tile, estimate_stage_cost
from planner.layouts.storage import ACTIVATION_QUANT_FORMAT, find_chunk_source
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.ir.graph import Node
from specs.support.integers import ceil_div

MAX_MATMULS_PER_GROUP = 4  # per accumulator group
SHARED_POOL_NAME = "tile"
MULTI_ROW_CODE_INSTRUCTIONS = 380  # the code that reduces and stores the results of a tile with several rows


class WeightGroup(NamedTuple):
    """The weights of one accumulator group."""

    column_count: int
    weights: tuple[MatrixOperand, ...]

    @property
    def chunk_size(self) -> int:
        return self.weights[0].chunk_size


class MatmulProblem(NamedTuple):
    """The parameters that determine the cost of the main loop."""

    row_count: int
    reduction_length: int
    x: MatrixOperand
    weight_groups: tuple[WeightGroup, ...]
    batch_count: int  # batches of x's rows, each with separate weights
    distinct_matrix_count: float  # the amount of distinct weight data, in units of one batch's weights
    is_cpu: bool = False  # see `Target`; it changes only the instruction counts

    @property
    def rows_per_batch(self) -> int:
        return self.row_count // self.batch_count

    def supports_tile_rows(self, tile_rows: int) -> bool:
        """Return whether every tile of `tile_rows` rows lies within one batch."""
        return self.batch_count == 1 or self.rows_per_batch % tile_rows == 0

    @property
    def has_int8_activations(self) -> bool:
        return self.x.format == ACTIVATION_QUANT_FORMAT

    @property
    def memory_bytes(self) -> float:
        weight_bytes = sum(
            weight_group.column_count * weight.chunk_bytes / weight.chunk_size
            for weight_group in self.weight_groups
            for weight in weight_group.weights
        )
        x_bytes = self.row_count * self.x.chunk_bytes / self.x.chunk_size * (not self.x.in_shared_memory)
        return self.reduction_length * (weight_bytes * self.distinct_matrix_count + x_bytes)

    def emit_weight_row(self, weight_group: WeightGroup, row: str, column: str) -> str:
        """Return the WGSL index of the weight row that produces the result at `row` and `column`."""
        return (
            f"{row} / {self.rows_per_batch}u * {weight_group.column_count}u + {column}"
            if self.batch_count > 1
            else column
        )

    def count_chunks(self, weight_group: WeightGroup) -> int:
        return ceil_div(self.reduction_length, weight_group.chunk_size)


@lru_cache(maxsize=8)
def get_matmul_problem(group: FusionGroup) -> MatmulProblem:
    """Return the matmul problem of `group`. Raise `UnsupportedConfigError` if its matmuls cannot share a kernel."""
    x = group.template_ops[0].args[0]
    weight_groups = []
    for accumulator_group in group.accumulator_groups:
        weights = tuple(
            describe_operand(group, template_op.args[1], allow_quantized=True)
            for template_op in accumulator_group.template_ops
        )
        if len(weights) > MAX_MATMULS_PER_GROUP or len({weight.chunk_size for weight in weights}) > 1:
            raise UnsupportedConfigError(
                f"an accumulator group supports at most {MAX_MATMULS_PER_GROUP} matmuls, all quantized or all float"
            )
        weight_groups.append(WeightGroup(accumulator_group.column_count, weights))
    weight_nodes = [template_op.args[1] for template_op in group.template_ops]
    batch_counts = {math.prod(weight.shape[:-2]) for weight in weight_nodes}
    problem = MatmulProblem(
        x.shape[0], x.shape[1], describe_operand(group, x), tuple(weight_groups), max(batch_counts), 1
    )
    if len(batch_counts) > 1:
        raise UnsupportedConfigError(f"the matmuls have different batch counts: {sorted(batch_counts)}")
    if problem.has_int8_activations and not all(
        weight.quant_format for weight_group in weight_groups for weight in weight_group.weights
    ):
        raise UnsupportedConfigError("int8 activations require quantized weights")
    source = find_chunk_source(weight_nodes[0], 1) or weight_nodes[0]
    return problem._replace(distinct_matrix_count=problem.batch_count * min(1, source.size / weight_nodes[0].size))


class MainLoopCost(NamedTuple):
    """The cost of one accumulator group's main loop, per workgroup."""

    tile: Tile  # the epilogue's tile
    subtile_count: int  # vertically adjacent epilogue tiles per workgroup
    instruction_counts: InstructionCounts
    registers: int
    operand_bytes: int  # in shared memory
    accumulator_bytes: int
    iteration_count: float
    contiguous_ranges_per_row: int  # separate memory ranges in which a weight row is read
    unrolled_instruction_count: float  # the code size of one iteration

    @property
    def row_tile_count(self) -> int:
        return ceil_div(self.tile.row_tile_count, self.subtile_count)

    @property
    def workgroup_count(self) -> int:
        return self.row_tile_count * self.tile.column_tile_count


MainLoopModel = Callable[[MatmulProblem, WeightGroup, Any], MainLoopCost]


def estimate_main_loops(model: MainLoopModel, problem: MatmulProblem, config: Any) -> list[MainLoopCost]:
    return [
        _estimate_main_loop(
            model, problem.row_count, problem.reduction_length, problem.x, problem.is_cpu, weight_group, config
        )
        for weight_group in problem.weight_groups
    ]


@lru_cache(maxsize=32768)
def _estimate_main_loop(
    model: MainLoopModel,
    row_count: int,
    reduction_length: int,
    x: MatrixOperand,
    is_cpu: bool,
    weight_group: WeightGroup,
    config: Any,
) -> MainLoopCost:
    """Estimate and cache the cost of `weight_group` alone, which does not depend on the other weight groups."""
    return model(MatmulProblem(row_count, reduction_length, x, (weight_group,), 1, 1, is_cpu), weight_group, config)


def rank_configs(
    model: MainLoopModel, problem: MatmulProblem, configs: Iterable[Any], target: Target
) -> list[tuple[float, Any]]:
    """Return (main loop time, config) pairs for `configs` by ascending time. Many fusion groups share this ranking."""
    problem = problem._replace(is_cpu=target.is_cpu)
    timed_configs = [
        (
            estimate_cost(
                combine_stats(None, problem, estimate_main_loops(model, problem, config)), target.costs
            ).total_us,
            config,
        )
        for config in configs
    ]
    return sorted(timed_configs)


def compute_matmul_stats(model: MainLoopModel, group: FusionGroup, config: Any, target: Target) -> tuple[KernelStats]:
    problem = get_matmul_problem(group)._replace(is_cpu=target.is_cpu)
    return (combine_stats(group, problem, estimate_main_loops(model, problem, config)),)


def combine_stats(group: FusionGroup | None, problem: MatmulProblem, main_loops: Sequence[MainLoopCost]) -> KernelStats:
    """Combine `main_loops` into a kernel's stats, including the prologue and epilogues of `group` if it is given."""
    workgroup_count = sum(main_loop.workgroup_count for main_loop in main_loops)
    counts, shared_bytes, pool_bytes, epilogue_registers, iteration_count = InstructionCounts(), 0, 0, 0, 0.0
    for group_index, main_loop in enumerate(main_loops):
        group_counts, group_bytes, group_iterations = (
            main_loop.instruction_counts,
            main_loop.accumulator_bytes,
            main_loop.iteration_count,
        )
        if group:
            accumulator_group, tile = group.accumulator_groups[group_index], main_loop.tile
            tile.check_alignment(accumulator_group.tile_alignment)
            stage_cost = estimate_stage_cost(accumulator_group.stages, tile)
            group_counts = group_counts.add_scaled(stage_cost.instruction_counts, main_loop.subtile_count)
            in_place_bytes = 4 * tile.rows * tile.columns * len(_get_in_place_nodes(accumulator_group, tile))
            group_bytes += stage_cost.poolable_bytes - in_place_bytes
            epilogue_registers = max(epilogue_registers, stage_cost.prefetched_words)
            group_iterations += stage_cost.iteration_count * main_loop.subtile_count
            shared_bytes += stage_cost.shared_bytes - stage_cost.poolable_bytes
        counts = (
            group_counts
            if len(main_loops) == 1
            else counts.add_scaled(group_counts, main_loop.workgroup_count / workgroup_count)
        )
        pool_bytes, iteration_count = max(pool_bytes, group_bytes), max(iteration_count, group_iterations)
    if group and group.prologue:
        stage_cost = estimate_stage_cost(group.prologue, get_prologue_tile(main_loops[0].tile))
        counts = counts.add_scaled(
            stage_cost.instruction_counts._replace(barriers=stage_cost.instruction_counts.barriers + 1)
        )
        shared_bytes, iteration_count = (
            shared_bytes + stage_cost.shared_bytes,
            iteration_count + stage_cost.iteration_count,
        )
    return KernelStats(
        workgroup_count,
        main_loops[0].tile.threads,
        problem.memory_bytes + (group.memory_bytes if group else 0),
        counts,
        max(main_loop.registers for main_loop in main_loops) + epilogue_registers,
        shared_bytes + pool_bytes + max(main_loop.operand_bytes for main_loop in main_loops) + 64,
        iteration_count,
        problem.distinct_matrix_count
        * sum(
            weight_group.column_count * len(weight_group.weights) * main_loop.contiguous_ranges_per_row
            for weight_group, main_loop in zip(problem.weight_groups, main_loops, strict=True)
        ),
        main_loops[0].row_tile_count / problem.distinct_matrix_count,
        sum(main_loop.unrolled_instruction_count for main_loop in main_loops)
        + MULTI_ROW_CODE_INSTRUCTIONS * (problem.rows_per_batch > 1),
    )


def _get_in_place_nodes(accumulator_group: AccumulatorGroup, tile: Tile) -> tuple[tuple[Node, Node], ...]:
    """Return the in-place nodes, or none if `tile` is partial: its excess items read other threads' elements."""
    is_partial = tile.total_rows % tile.rows or tile.total_columns % tile.columns
    return () if is_partial else accumulator_group.in_place_nodes


def get_prologue_tile(tile: Tile) -> Tile:
    return tile._replace(total_columns=1, columns=1, max_prefetched_words=0)


@lru_cache(maxsize=1024)
def count_chunk_instructions(
    has_int8_activations: bool, weights: tuple[MatrixOperand, ...], load_count: float, dot_count: float
) -> InstructionCounts:
    """Return the instruction counts of `load_count` chunk loads and `dot_count` chunk dot products per weight."""
    counts = InstructionCounts()
    for weight in weights:
        conversion_count = weight.chunk_size if weight.quant_format and not has_int8_activations else 0
        load_counts = InstructionCounts(
            float_ops=conversion_count,
            integer_ops=weight.unpack_cost + 2 * conversion_count,
            global_accesses=weight.loads_per_chunk,
            global_words=weight.words_per_chunk,
            fetched_bytes=weight.chunk_bytes,
        )
        dot_counts = (
            InstructionCounts(float_ops=5 + weight.quant_format.has_offset, integer_ops=4, dot_ops=8)
            if has_int8_activations and weight.quant_format
            else InstructionCounts(float_ops=weight.chunk_size)
        )
        counts = counts.add_scaled(load_counts, load_count).add_scaled(dot_counts, dot_count)
    return counts


def count_dot_instructions(problem: MatmulProblem, weight_group: WeightGroup, dot_count: float) -> float:
    """Return the number of instructions in `dot_count` chunk dot products per weight."""
    counts = count_chunk_instructions(problem.has_int8_activations, weight_group.weights, 0, dot_count)
    return counts.float_ops + counts.integer_ops + counts.dot_ops


class EmittedAccumulatorGroup(NamedTuple):
    """The templates' view of an accumulator group."""

    first_tile: int
    main_loop: MainLoopCost
    weight_group: WeightGroup
    chunk_count: int
    readers: list[str]
    accumulator_offsets: list[int]  # the offset of each matmul's results in the shared pool
    prefetch: str
    epilogue: str


def emit_accumulator_groups(
    shader: ShaderBuilder, problem: MatmulProblem, main_loops: Sequence[MainLoopCost], partial_count: int
) -> list[EmittedAccumulatorGroup]:
    """Return the weight readers and the epilogue of each accumulator group.

    Each matmul result is stored as `partial_count` partial sums in the shared pool.
    """
    emitted_groups, first_tile = [], 0
    for accumulator_group, weight_group, main_loop in zip(
        shader.group.accumulator_groups, problem.weight_groups, main_loops, strict=True
    ):
        tile = main_loop.tile
        stage_emitter = StageEmitter(shader, tile, shared_pool=SHARED_POOL_NAME)
        accumulator_offsets = [
            stage_emitter.allocate_shared(tile.rows * tile.columns * partial_count)
            for _ in accumulator_group.template_ops
        ]
        for template_op, offset in zip(accumulator_group.template_ops, accumulator_offsets, strict=True):

            def emit_partial_sum(index: IndexExpression, offset: int = offset, tile: Tile = tile) -> str:
                first_address = get_tile_address(index, tile.rows, tile.total_columns, tile.columns).add(offset)
                return " + ".join(
                    f"{SHARED_POOL_NAME}[{first_address.add(partial_index * tile.rows * tile.columns)}]"
                    for partial_index in range(partial_count)
                )

            shader.shared_memory_readers[template_op] = emit_partial_sum
        for node, template_op in _get_in_place_nodes(accumulator_group, tile):
            stage_emitter.alias_shared(node, accumulator_offsets[accumulator_group.template_ops.index(template_op)])
        readers = [
            emit_chunk_reader(shader, template_op.args[1], weight)
            for template_op, weight in zip(accumulator_group.template_ops, weight_group.weights, strict=True)
        ]
        epilogue = stage_emitter.emit_stages(accumulator_group.stages)
        emitted_groups.append(
            EmittedAccumulatorGroup(
                first_tile,
                main_loop,
                weight_group,
                problem.count_chunks(weight_group),
                readers,
                accumulator_offsets,
                stage_emitter.emit_prefetch(),
                epilogue,
            )
        )
        first_tile += tile.column_tile_count
    return emitted_groups


def build_shader(shader: ShaderBuilder, body: str, main_loops: Sequence[MainLoopCost]) -> Shader:
    tile = main_loops[0].tile
    return shader.build(
        body,
        sum(main_loop.workgroup_count for main_loop in main_loops),
        tile.threads,
        tile.subgroup_size > 1,
        row_tiling=RowTiling(tile.total_rows, tile.rows * main_loops[0].subtile_count),
    )
