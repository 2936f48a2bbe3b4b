"""A mixed-radix Stockham FFT of rows that fit in shared memory. rules/fourier.py reduces other lengths to those.

Each pass keeps its butterflies in registers, and exchanges their results through shared memory. The first pass computes
the operands inline. An epilogue that slices, reorders or reduces the spectrum reads it from shared memory; a pointwise
one runs on the last pass's registers. Shared memory limits the occupancy, so a kernel with a pointwise epilogue can
exchange the real and the imaginary parts in turn, through half as much.
"""

import cmath
import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.expression_emitter import ExpressionEmitter
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.shader import RowTiling, Shader, ShaderBuilder, get_element_type
from planner.codegen.stage_emitter import StageEmitter
from planner.codegen.templating import render_macro
from planner.fusion.groups import FusionGroup, GroupKind, KernelStage, StageKind
from planner.fusion.tiling import StageCost, Tile, estimate_stage_cost
from planner.kernels.general.vec4_stats import INSTRUCTIONS_PER_ACCESS, MAX_UNROLLED_INSTRUCTIONS
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from planner.rules.fourier import MAX_BUTTERFLY_PRIME, get_max_fft_length
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div, find_prime_factors, round_up

POINT_BYTES = 8
BANK_ROW_BYTES = 128  # consecutive bytes of shared memory that lie in distinct banks
MIN_PADDED_RADIX = 8  # a smaller one would need more padding than rules/fourier.py allows
MAX_POINTS_PER_THREAD = 32
REGISTERS_PER_POINT = 4  # its two parts, and about as many for addresses and twiddles
SECTOR_WORDS = 8  # words that the cache fetches together
UNIT_ROOT_INSTRUCTIONS = 25
EPILOGUE_UNROLL = 4
# The stages of the real and the imaginary part each count the loads and the index arithmetic that both share.
DISTINCT_EPILOGUE_FRACTION = 0.5


class FftConfig(NamedTuple):
    threads: int
    radix: int  # the largest; a prime factor above it gets a pass of its own
    rows: int  # per workgroup
    split: int  # 1 exchanges the real and the imaginary parts in turn
    subgroup: int


class ButterflyStep(NamedTuple):
    """An in-place DFT of a prime number of a butterfly's points, and the factor that then multiplies each."""

    point_indices: Sequence[int]
    twiddles: Sequence[complex]


class FftPass(NamedTuple):
    radix: int
    span: int  # the length of the transforms that the earlier passes have completed
    butterfly_count: int  # per row
    butterflies_per_thread: int

    def plan_butterfly(self) -> tuple[list[ButterflyStep], list[int]]:
        return _plan_butterfly(range(self.radix))


class FftLayout(NamedTuple):
    length: int
    tile: Tile
    lanes: int  # threads that share a row
    passes: tuple[FftPass, ...]
    is_transposed: bool  # whether consecutive threads take consecutive rows, since those are adjacent in memory
    is_split: bool
    is_pointwise: bool  # whether the epilogue runs on the last pass's registers

    @property
    def word_bytes(self) -> int:
        return POINT_BYTES // (1 + self.is_split)

    @property
    def row_pitch(self) -> int:
        """The words per row of shared memory. It is odd, so that one column spans all banks."""
        last_column = IndexExpression(constant=self.length - 1)
        return (max(self._pad_column(fft_pass, last_column).constant for fft_pass in self.passes) + 1) | 1

    def _pad_column(self, fft_pass: FftPass, column: IndexExpression) -> IndexExpression:
        """Return the position of a result of `fft_pass` in its row, padded so that its stores hit different banks."""
        bank_count = BANK_ROW_BYTES // self.word_bytes
        if fft_pass.span >= bank_count or (fft_pass.radix < MIN_PADDED_RADIX and fft_pass.span > 1):
            return column
        period = max(fft_pass.span * fft_pass.radix, bank_count)
        return column.add(column.divmod(period)[0].multiply(fft_pass.span))

    def get_address(self, fft_pass: FftPass, row: IndexExpression, column: IndexExpression) -> IndexExpression:
        """Return the index in shared memory of a result of `fft_pass`, in the workgroup's `row`."""
        return row.multiply(self.row_pitch).add(self._pad_column(fft_pass, column))

    def get_load_address(self, previous_pass: FftPass, fft_pass: FftPass, point_index: int) -> IndexExpression:
        butterfly = IndexExpression.from_variable("butterfly", fft_pass.butterfly_count)
        return self.get_address(previous_pass, self._local_row, butterfly.add(point_index * fft_pass.butterfly_count))

    def get_store_address(self, fft_pass: FftPass, point_index: int) -> IndexExpression:
        block, offset = IndexExpression.from_variable("butterfly", fft_pass.butterfly_count).divmod(fft_pass.span)
        column = block.multiply(fft_pass.radix).add(point_index).multiply(fft_pass.span).add(offset)
        return self.get_address(fft_pass, self._local_row, column)

    @property
    def _local_row(self) -> IndexExpression:
        return IndexExpression.from_variable("local_row", self.tile.rows)


def _choose_radices(length: int, max_radix: int) -> list[int]:
    """Pack the prime factors of `length` into few radices, by first-fit decreasing."""
    radices: list[int] = []
    for prime in reversed(find_prime_factors(length)):
        index = next((index for index, radix in enumerate(radices) if radix * prime <= max_radix), len(radices))
        radices[index : index + 1] = [prime * math.prod(radices[index : index + 1])]
    return sorted(radices, reverse=True)


def _plan_butterfly(point_indices: Sequence[int]) -> tuple[list[ButterflyStep], list[int]]:
    """Return the steps of an in-place DFT by decimation in frequency, and the point that holds each of its results."""
    size = len(point_indices)
    if size == 1:
        return [], [*point_indices]
    prime = find_prime_factors(size)[0]
    stride = size // prime
    steps = [
        ButterflyStep(point_indices[offset::stride], [_get_unit_root(offset * k, size) for k in range(prime)])
        for offset in range(stride)
    ]
    parts = [_plan_butterfly(point_indices[start : start + stride]) for start in range(0, size, stride)]
    steps += [step for part_steps, _ in parts for step in part_steps]
    return steps, [parts[k % prime][1][k // prime] for k in range(size)]


def _get_unit_root(numerator: int, denominator: int) -> complex:
    """Return exp(-2 pi i numerator / denominator), rounded so that 1 and -1j are exact."""
    root = cmath.exp(-2j * math.pi * numerator / denominator)
    return complex(round(root.real, 12), round(root.imag, 12))


def _is_operand_transposed(group: FusionGroup) -> bool:
    return any(
        node.op is Op.TRANSPOSE and node.permutation[-1] != len(node.shape) - 1
        for fusion_node in group.fusion_nodes
        for read in fusion_node.reads
        for node, _ in read.path
    )


def _has_pointwise_epilogue(group: FusionGroup) -> bool:
    """Return whether each output has one or two elements for each point, which depend on no other point."""
    point_count = group.template_ops[0].size // 2
    return all(
        stage.kind is StageKind.MAP
        and stage.item_count in (point_count, 2 * point_count)
        and all(partition_count % point_count == 0 for partition_count in stage.dependencies.values())
        for stage in group.accumulator_groups[0].stages
    )


def enumerate_configs(group: FusionGroup, target: Target) -> Iterator[tuple[float, FftConfig]]:
    length, max_length = group.template_ops[0].shape[-2], get_max_fft_length(target.limits)
    if length > max_length or find_prime_factors(length)[-1] > MAX_BUTTERFLY_PRIME:
        raise UnsupportedConfigError(
            f"the length must be at most {max_length}, with no prime factor above {MAX_BUTTERFLY_PRIME}, got {length}"
        )
    has_reduction = any(stage.kind is StageKind.REDUCE for stage in group.accumulator_groups[0].stages)
    radices = sorted({_choose_radices(length, max_radix)[0] for max_radix in (4, 8, 16)})
    for radix, threads in product(radices, (64, 128, 256, 512)):
        if threads > target.limits.threads or length > threads * MAX_POINTS_PER_THREAD:
            continue
        rows = max(1, min(group.row_count, threads * radix // length, max_length // length))
        for split in (0, 1) if radix < length and _has_pointwise_epilogue(group) else (0,):
            for subgroup in target.subgroup_size_choices if has_reduction else (1,):
                if subgroup <= threads:
                    yield 0.0, FftConfig(threads, radix, rows, split, subgroup)


def _get_layout(group: FusionGroup, config: FftConfig) -> FftLayout:
    length, lanes = group.template_ops[0].shape[-2], config.threads // config.rows
    radices = _choose_radices(length, config.radix)
    passes = tuple(
        FftPass(radix, math.prod(radices[:index]), length // radix, ceil_div(length // radix, lanes))
        for index, radix in enumerate(radices)
    )
    tile = Tile(group.row_count, config.rows, 2 * length, 2 * length, config.threads, config.subgroup)
    # Few workgroups are resident, so none hides the stall at the end of each iteration of a loop of stores.
    tile = tile._replace(max_unroll=EPILOGUE_UNROLL, max_loopless_instructions=MAX_UNROLLED_INSTRUCTIONS)
    # With one pass, a thread holds a whole row, so its stores would not be adjacent to those of other threads.
    is_pointwise = len(passes) > 1 and _has_pointwise_epilogue(group)
    return FftLayout(length, tile, lanes, passes, _is_operand_transposed(group), bool(config.split), is_pointwise)


def compute_stats(group: FusionGroup, config: FftConfig, target: Target) -> tuple[KernelStats]:
    layout, operand_stage, threads = _get_layout(group, config), group.prologue[0], config.threads
    point_counts = [fft_pass.radix * fft_pass.butterflies_per_thread for fft_pass in layout.passes]  # per thread
    load_count = point_counts[0] * operand_stage.load_count
    integer_ops = INSTRUCTIONS_PER_ACCESS * load_count + 4 * sum(point_counts)
    float_ops = point_counts[0] * operand_stage.instruction_count
    for fft_pass, point_count in zip(layout.passes, point_counts, strict=True):
        float_ops += point_count * sum(prime + 1 for prime in find_prime_factors(fft_pass.radix))
        if fft_pass.span > 1:
            float_ops += 8 * point_count + 2 * UNIT_ROOT_INSTRUCTIONS * fft_pass.butterflies_per_thread
    exchanged_points = 2 * sum(point_counts) - point_counts[0] - point_counts[-1] * layout.is_pointwise
    integer_ops += 2 * exchanged_points * config.split
    wasted_fetch_ratio = max(1, SECTOR_WORDS / config.rows) if layout.is_transposed else 1
    counts = InstructionCounts(
        float_ops=threads * float_ops,
        integer_ops=threads * integer_ops,
        global_accesses=threads * load_count,
        global_words=threads * load_count * wasted_fetch_ratio,
        shared_accesses=threads * exchanged_points * (1 + config.split),
        shared_words=threads * exchanged_points * 2,
        fetched_bytes=POINT_BYTES * config.rows * layout.length * wasted_fetch_ratio,
        memory_round_trips=operand_stage.memory_round_trips,
        barriers=2 * (len(layout.passes) - 1) * (1 + config.split) - layout.is_pointwise,
        serial_instructions=float_ops + integer_ops,
    )
    # Each halving of the used part of a sector takes about as long as reading the operands twice more.
    wasted_bytes = 2 * math.log2(wasted_fetch_ratio) * POINT_BYTES * group.row_count * layout.length
    stages = group.accumulator_groups[0].stages
    epilogue = (
        _estimate_pointwise_cost(stages, layout) if layout.is_pointwise else estimate_stage_cost(stages, layout.tile)
    )
    return (
        KernelStats(
            layout.tile.row_tile_count,
            threads,
            group.memory_bytes + wasted_bytes,
            counts.add_scaled(epilogue.instruction_counts, DISTINCT_EPILOGUE_FRACTION),
            24 + REGISTERS_PER_POINT * max(point_counts),
            round_up(layout.word_bytes * config.rows * layout.row_pitch, 16) + epilogue.shared_bytes,
            epilogue.iteration_count,
        ),
    )


def _estimate_pointwise_cost(stages: Sequence[KernelStage], layout: FftLayout) -> StageCost:
    point_count = layout.tile.rows * layout.length
    access_count = sum(stage.load_count + stage.is_materialized for stage in stages)
    instruction_count = INSTRUCTIONS_PER_ACCESS * access_count + sum(stage.instruction_count for stage in stages)
    counts = InstructionCounts(
        float_ops=point_count * instruction_count,
        global_accesses=point_count * access_count,
        global_words=point_count * access_count,
        memory_round_trips=max(stage.memory_round_trips for stage in stages),
        serial_instructions=point_count * instruction_count / layout.tile.threads,
    )
    return StageCost(counts, 0, 0, 1, 0)


def _emit_point_stores(shader: ShaderBuilder, point_index: IndexExpression) -> str:
    """Return the statements that store the outputs of the variable `point`, which is the result at `point_index`."""
    node, emitter = shader.group.template_ops[0], ExpressionEmitter(shader)
    shader.shared_memory_readers[node] = lambda index: f"point[{index.divmod(2)[1]}]"
    for output in shader.group.outputs:
        width, element_type = 2 * output.size // node.size, get_element_type(output)
        values = [emitter.emit_value(output, point_index.multiply(width).add(part)) for part in range(width)]
        value = ", ".join(f"{element_type}({value})" for value in values)
        buffer = shader.bind_buffer(output) if width == 1 else shader.bind_vector_output(output, width)
        emitter.lines.append(f"{buffer}[{point_index}] = {value if width == 1 else f'vec2({value})'};")
    return emitter.get_source()


def emit_kernel(group: FusionGroup, config: FftConfig, debug_info: DebugInfoMap) -> tuple[Shader]:
    node, layout, shader = group.template_ops[0], _get_layout(group, config), ShaderBuilder(group, debug_info)
    tile, emitter = layout.tile, ExpressionEmitter(shader)
    shader.declare_workgroup_array("points", "f32" if config.split else "vec2<f32>", tile.rows * layout.row_pitch)
    row_start = IndexExpression.from_variable("row", tile.total_rows).multiply(layout.length)
    point_index = row_start.add(IndexExpression.from_variable("column", layout.length))
    real, imag = (emitter.emit_value(operand, point_index) for operand in node.args)

    def emit_result_read(index: IndexExpression) -> str:
        result_index, part = index.divmod(2)
        row, column = result_index.divmod(layout.length)
        return f"points[{layout.get_address(layout.passes[-1], row.divmod(tile.rows)[1], column)}][{part}]"

    if layout.is_pointwise:
        stores, epilogue = _emit_point_stores(shader, point_index), ""
    else:
        shader.shared_memory_readers[node] = emit_result_read
        stores, epilogue = "", StageEmitter(shader, tile).emit_stages(group.accumulator_groups[0].stages)
    return (
        shader.build(
            render_macro("kernels/general/fft", "transform_rows", layout, _get_unit_root, epilogue),
            tile.row_tile_count,
            tile.threads,
            config.subgroup > 1,
            functions=render_macro("kernels/general/fft", "functions", emitter.get_source(), real, imag, stores),
            row_tiling=RowTiling(tile.total_rows, tile.rows),
        ),
    )


VARIANT = KernelVariant("fft", GroupKind.FFT, enumerate_configs, compute_stats, emit_kernel)
