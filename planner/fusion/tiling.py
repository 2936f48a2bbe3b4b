"""Tiling of kernel stages: the region of each stage that a workgroup computes, and its cost."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from cost_models.kernel_stats import InstructionCounts
from planner.fusion.groups import KernelStage, StageKind
from planner.layouts.storage import ELEMENT_BYTES, get_storage_format
from planner.plan.errors import UnsupportedConfigError
from specs.support.integers import ceil_div, floor_power_of_two

MAX_SERIAL_REDUCTION_LENGTH = 16  # up to this length one thread is faster than a reduction group
MAX_UNROLLED_STAGE_INSTRUCTIONS = 256
MAX_WORDS_IN_FLIGHT = 8
MAX_STAGE_COST_CACHE_ENTRIES = 50_000


class Tile(NamedTuple):
    """A workgroup covers `rows` x `columns` of a space of `total_rows` x `total_columns`."""

    total_rows: int
    rows: int
    total_columns: int
    columns: int
    threads: int
    subgroup_size: int  # 1 without subgroups
    # maximum words per thread that a stage may prefetch before the main loop, to hide their latency
    max_prefetched_words: int = 0
    max_unroll: int = 1  # maximum unroll factor of a stage's loop
    max_loopless_instructions: int = 0  # per thread; a map stage of up to this many is unrolled completely

    @property
    def row_tile_count(self) -> int:
        return ceil_div(self.total_rows, self.rows)

    @property
    def column_tile_count(self) -> int:
        return ceil_div(self.total_columns, self.columns)

    def check_alignment(self, alignment: int) -> None:
        """Raise `UnsupportedConfigError` unless `columns` is a multiple of `alignment` or covers the whole row."""
        if self.columns % alignment and self.columns < self.total_columns:
            raise UnsupportedConfigError(
                f"the epilogue requires a multiple of {alignment} tile columns, got {self.columns}"
            )


class StageRegion(NamedTuple):
    """The work items of a stage that one workgroup computes in each of its rows."""

    total_items: int  # per row, over all workgroups
    item_count: int  # per row, in this workgroup
    covered_columns: int  # the columns of the iteration space that correspond to `item_count` items


def get_stage_region(stage: KernelStage, tile: Tile) -> StageRegion:
    """Return the work items of `stage` that a workgroup with `tile` computes in each row."""
    total_items = stage.item_count // tile.total_rows
    covered_columns = tile.total_columns
    if tile.columns < covered_columns:
        partition_columns = covered_columns // math.gcd(covered_columns, stage.partition_count // tile.total_rows)
        aligned_columns = math.lcm(partition_columns, tile.columns)
        if aligned_columns == tile.columns or covered_columns % aligned_columns == 0:
            covered_columns = aligned_columns
    return StageRegion(total_items, total_items * covered_columns // tile.total_columns, covered_columns)


class ReductionGroup(NamedTuple):
    """The threads that cooperatively reduce one work item."""

    lanes: int
    shuffle_width: int  # lanes that combine by shuffles; the rest goes through workgroup memory
    vector_width: int  # consecutive elements that a lane loads per step
    step_count: int
    is_unrolled: bool


def plan_reduction_group(stage: KernelStage, tile: Tile, item_count: int) -> ReductionGroup:
    """Return the reduction group of the reduce `stage`, which has `item_count` work items per workgroup."""
    element_cost = stage.instruction_count + stage.load_count + stage.shared_read_count
    vector_width = 1
    if stage.item_length % 4 == 0 and element_cost <= MAX_UNROLLED_STAGE_INSTRUCTIONS:
        # Costly elements still come in pairs, which share an evaluation of the random generator.
        vector_width = 4 if element_cost * 4 <= MAX_UNROLLED_STAGE_INSTRUCTIONS else 2
    lanes = 1
    if stage.item_length > MAX_SERIAL_REDUCTION_LENGTH:
        lanes = floor_power_of_two(min(tile.threads / item_count, stage.item_length / vector_width))
        if stage.item_length <= tile.subgroup_size * MAX_SERIAL_REDUCTION_LENGTH:
            lanes = min(lanes, tile.subgroup_size)  # a single subgroup needs no barrier
        lanes = min(lanes, tile.subgroup_size * min(32, floor_power_of_two(math.sqrt(stage.item_length))))
    step_count = ceil_div(stage.item_length, vector_width * lanes)
    is_unrolled = (
        step_count * vector_width <= MAX_SERIAL_REDUCTION_LENGTH
        and step_count * vector_width * element_cost <= MAX_UNROLLED_STAGE_INSTRUCTIONS
    )
    return ReductionGroup(lanes, min(lanes, tile.subgroup_size), vector_width, step_count, is_unrolled)


def get_unroll_factor(stage: KernelStage, tile: Tile, item_count: int) -> int:
    """Return the items of a map `stage`, or the vectors of a reduce `stage`, that a thread processes per iteration.

    Each iteration costs one memory round trip. `item_count` is the stage's number of work items per workgroup.
    """
    if stage.kind is StageKind.MAP and tile.max_loopless_instructions and not stage.iteration_count:
        items_per_thread = max(1, item_count // tile.threads)
        if items_per_thread * stage.instruction_count <= tile.max_loopless_instructions:
            return items_per_thread
    if (
        tile.max_unroll == 1
        or not stage.load_count
        or stage.iteration_count
        or stage.kind not in (StageKind.MAP, StageKind.REDUCE)
    ):
        return 1
    iteration_count, remainder = divmod(item_count, tile.threads)
    if stage.kind is StageKind.REDUCE:
        lanes, _, vector_width, _, is_unrolled = plan_reduction_group(stage, tile, item_count)
        iteration_count, remainder = (1, 0) if is_unrolled else divmod(stage.item_length, vector_width * lanes)
    return 1 if remainder else next(factor for factor in range(tile.max_unroll, 0, -1) if iteration_count % factor == 0)


def count_prefetched_words(stage: KernelStage, tile: Tile, item_count: int) -> int:
    """Return the words per thread that `stage` prefetches into registers, or 0 if it cannot prefetch."""
    lanes = 1
    if stage.kind is StageKind.REDUCE:
        lanes, _, _, _, is_unrolled = plan_reduction_group(stage, tile, item_count)
        if not is_unrolled:
            return 0
    items_per_thread = ceil_div(item_count * lanes, tile.threads)
    is_single_iteration = items_per_thread == 1 or (
        stage.kind is StageKind.MAP and items_per_thread == get_unroll_factor(stage, tile, item_count)
    )
    word_count = items_per_thread * stage.load_count * ceil_div(stage.item_length, lanes)
    return (
        word_count
        if stage.memory_round_trips == 1 and is_single_iteration and word_count <= tile.max_prefetched_words
        else 0
    )


class StageCost(NamedTuple):
    """The cost that a list of stages adds to a kernel."""

    instruction_counts: InstructionCounts
    shared_bytes: int
    poolable_bytes: int  # the part of `shared_bytes` that accumulator groups can allocate from one pool
    iteration_count: float
    prefetched_words: int


_stage_cost_cache: dict[object, StageCost] = {}


def estimate_stage_cost(stages: Sequence[KernelStage], tile: Tile) -> StageCost:
    """Return the cost of `stages` on `tile`. It is memoized, since many fusion ranges and configs share both."""
    key = (tile, *[stage.structural_key for stage in stages])
    if (stage_cost := _stage_cost_cache.get(key)) is None:
        if len(_stage_cost_cache) > MAX_STAGE_COST_CACHE_ENTRIES:
            _stage_cost_cache.clear()
        stage_cost = _stage_cost_cache[key] = _compute_stage_cost(stages, tile)
    return stage_cost


def _compute_stage_cost(stages: Sequence[KernelStage], tile: Tile) -> StageCost:
    operation_count = global_words = global_accesses = shared_accesses = shuffle_count = fetched_bytes = (
        iteration_count
    ) = 0.0
    shared_bytes = poolable_bytes = barriers = prefetched_words = 0
    # by barrier level: memory round trips, serial instructions and active threads
    critical_paths: dict[int, tuple[float, float, int]] = {}
    for stage in stages:
        item_count = get_stage_region(stage, tile).item_count * min(tile.rows, tile.total_rows)
        evaluation_count = item_count * stage.item_length
        # A thread that reads consecutive elements loads four at once. Each access has an address and a bounds check.
        load_instructions = stage.load_count / (4 if stage.item_length % 4 == 0 else 1)
        element_cost = stage.instruction_count + 3 * (load_instructions + stage.shared_read_count)
        lanes, loop_steps, overhead_instructions = 1, 1, 20
        if stage.kind is StageKind.REDUCE:
            lanes, shuffle_width, _, step_count, is_unrolled = plan_reduction_group(stage, tile, item_count)
            loop_steps = 1 if is_unrolled else step_count
            shuffle_count += item_count * lanes * math.log2(shuffle_width)
            overhead_instructions += 12 * int(math.log2(shuffle_width))
            if lanes > shuffle_width:
                barriers += 1
                shared_accesses += 2 * item_count * lanes / shuffle_width
                shared_bytes += item_count * lanes // shuffle_width * 8
                overhead_instructions += 3 * lanes // shuffle_width
        items_per_thread = ceil_div(item_count * lanes, tile.threads)
        operation_count += (
            evaluation_count * (element_cost - load_instructions - stage.shared_read_count) + item_count * lanes * 20
        )
        global_accesses += evaluation_count * load_instructions + item_count * stage.is_materialized
        global_words += evaluation_count * stage.load_count + item_count * stage.is_materialized
        fetched_bytes += evaluation_count * min(stage.load_count, 2) * 4
        shared_accesses += evaluation_count * stage.shared_read_count + item_count * stage.in_shared_memory
        iteration_count += items_per_thread * (
            loop_steps + 1 + stage.iteration_count * ceil_div(stage.item_length, lanes)
        )
        if stage.in_shared_memory:
            element_count = (
                get_stage_region(stage, tile).item_count
                * tile.rows
                * (1 if stage.kind is StageKind.REDUCE else stage.item_length)
            )
            stores_32_bit_values = stage.kind in (StageKind.MAP, StageKind.REDUCE)
            shared_bytes += (
                int(element_count * (4 if stores_32_bit_values else ELEMENT_BYTES[get_storage_format(stage.node)])) + 16
            )
            poolable_bytes += element_count * 4 * (stores_32_bit_values and stage.node.dtype == "f32")
        round_trips, serial_instructions, active_threads = critical_paths.get(stage.barrier_level, (0.0, 0.0, 0))
        stage_serial_instructions = items_per_thread * (
            element_cost * ceil_div(stage.item_length, lanes) + overhead_instructions
        )
        stage_prefetched_words = (
            count_prefetched_words(stage, tile, item_count) if stage.load_count and tile.max_prefetched_words else 0
        )
        prefetched_words += stage_prefetched_words
        # Compilers keep only a few loads of one block of statements in flight.
        load_batch_count = ceil_div(
            stage.load_count * ceil_div(stage.item_length, lanes * loop_steps), MAX_WORDS_IN_FLIGHT
        )
        stage_round_trips = (
            0
            if stage_prefetched_words
            else stage.memory_round_trips
            * items_per_thread
            / get_unroll_factor(stage, tile, item_count)
            * loop_steps
            * load_batch_count
        )
        active_threads += max(32, item_count * lanes)
        combine = max if active_threads <= tile.threads else operator.add  # concurrent if they fit
        critical_paths[stage.barrier_level] = (
            combine(round_trips, stage_round_trips),
            combine(serial_instructions, stage_serial_instructions),
            active_threads,
        )
    instruction_counts = InstructionCounts(
        float_ops=operation_count / 2,
        integer_ops=operation_count / 2,
        global_accesses=global_accesses,
        global_words=global_words,
        shared_accesses=shared_accesses,
        shared_words=shared_accesses,
        shuffles=shuffle_count,
        fetched_bytes=fetched_bytes,
        memory_round_trips=sum(round_trips for round_trips, _, _ in critical_paths.values()),
        barriers=barriers + max(critical_paths, default=0),
        serial_instructions=sum(serial_instructions for _, serial_instructions, _ in critical_paths.values()),
    )
    return StageCost(instruction_counts, shared_bytes, poolable_bytes, iteration_count, prefetched_words)
