"""The physical plan: plain data that an executor runs without knowledge of any operator or model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal, NamedTuple

from cost_models.estimator import CostEstimate
from cost_models.kernel_stats import KernelStats
from cost_models.profile import Profile
from specs.ir.attributes import Check
from specs.ir.graph import Graph, Node
from specs.support.integers import ceil_div

BufferKind = Literal["weights", "state", "inputs", "scratch", "host"]  # "host" holds offloaded weights


class RepackKernel(NamedTuple):
    """A shader that repacks a checkpoint's quantized blocks into planes, with one thread per 32 values.

    It reads (first thread, thread count, *plane_offsets) from binding 0 and file bytes from binding 1, and writes
    binding 2.
    """

    source: str
    table: bytes  # the start of the buffer, which the host writes
    plane_offsets: tuple[int, ...]
    chunk_bytes: int  # the size of an uploaded chunk must be a multiple of this
    chunk_threads: int  # threads per `chunk_bytes`
    workgroup_threads: int


class Buffer(NamedTuple):
    kind: BufferKind
    bytes: int
    # Identifies the contents of a weight or state buffer. A model's plans share buffers with equal keys.
    key: object = None
    value: Node | None = None
    format: str = ""
    repack: RepackKernel | None = None


class Alternative(NamedTuple):
    """A kernel candidate that the search did not select."""

    kernel: str
    config: Mapping[str, int]
    estimated_us: float


class Rejection(NamedTuple):
    """A fusion, variant or tile size that is not supported, with the reason."""

    subject: str  # the rejected fusion, variant or tile size
    reason: str


class DynamicGrid(NamedTuple):
    """The grid parameters of a kernel that launches only the row tiles that cover a run's row count."""

    total_rows: int  # of the kernel, at the graph's row capacity
    tile_rows: int
    workgroups_per_row_tile: int

    def count_workgroups(self, row_count: int, capacity: int) -> int:
        return ceil_div(self.total_rows * row_count, capacity * self.tile_rows) * self.workgroups_per_row_tile


@dataclass(frozen=True, eq=False)
class Kernel:
    """One shader with its launch configuration. Layers with the same structure share a `Kernel`."""

    variant: str
    config: Mapping[str, int]
    source: str
    grid: tuple[int, int]
    writable: tuple[bool, ...]  # by binding
    stats: KernelStats
    estimate: CostEstimate
    is_measured: bool = False  # whether `estimate` is a stored timing of this kernel
    alternatives: tuple[Alternative, ...] = ()
    rejections: tuple[Rejection, ...] = ()
    # number of trailing bindings that are the next kernel's weights; see kernels/runtime/tlb_prefetch.py
    prefetch_binding_count: int = 0
    checks: tuple[Check, ...] = ()
    dynamic_grid: DynamicGrid | None = None
    fingerprint: str = ""  # of its fusion range; empty for a kernel that the search did not select

    def get_grid(self, row_count: int, capacity: int) -> tuple[int, int]:
        """Return the grid for a run that uses `row_count` rows of the graph's `capacity`."""
        if self.dynamic_grid is None:
            return self.grid
        workgroup_count = self.dynamic_grid.count_workgroups(row_count, capacity) + bool(self.prefetch_binding_count)
        width = min(workgroup_count, self.grid[0])
        return width, ceil_div(workgroup_count, width)

    @property
    def pipeline_key(self) -> tuple[str, tuple[bool, ...]]:
        """The fields that determine the compiled pipeline."""
        return self.source, self.writable


class Dispatch(NamedTuple):
    """One launch of a kernel, with the buffers that it binds."""

    kernel: Kernel
    buffer_indices: tuple[int, ...]  # by binding
    values: tuple[Node | None, ...]  # by binding; None for a binding that holds no graph value


class DispatchGroup(NamedTuple):
    """A fusion group in a plan: its main dispatch, and any that fetch its weights or combine its partial results."""

    dispatch_indices: range
    outputs: Mapping[Node, int]  # the buffer index of each materialized node
    nodes: tuple[Node, ...]  # every node that the group evaluates, in topological order


class DispatchLoop(NamedTuple):
    """A repeated range of dispatches. After each iteration, `buffer_swaps` applies to all later dispatches."""

    dispatch_indices: range
    trip_count: int
    buffer_swaps: tuple[tuple[int, int], ...]
    # In a conditional loop, the executor repeats the `trip_count` iterations until this buffer holds true.
    flag_buffer_index: int | None = None


class DispatchSchedule(NamedTuple):
    """The dispatches of one run, with loops unrolled and buffer swaps applied."""

    # Distinct (dispatch index, buffer indices) pairs, starting with each dispatch as the plan binds it.
    bound_dispatches: list[tuple[int, tuple[int, ...]]]
    order: list[int]  # the execution order, as indices into `bound_dispatches`


class BufferCopy(NamedTuple):
    source: int
    target: int
    bytes: int


class KernelChoice(NamedTuple):
    """The kernel and config that the search selected for a fusion range and its repetitions."""

    values: tuple[str, ...]
    kernel: str
    config: tuple[tuple[str, int], ...]
    repeats: tuple[str, ...]  # the indices of the repeated blocks that contain the range


class HintReport(NamedTuple):
    hint: str
    rejection_reason: str | None


@dataclass(frozen=True, eq=False)
class Plan:
    profile: Profile
    graph: Graph  # after rewriting
    buffers: tuple[Buffer, ...]
    dispatches: tuple[Dispatch, ...]
    state_copies: tuple[BufferCopy, ...]  # run after the dispatches, to update the state
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    rule_counts: Mapping[str, int] = field(default_factory=dict)  # application count per rewrite rule
    fusion_groups: tuple[DispatchGroup, ...] = ()  # in dispatch order; empty in a plan from the plan cache
    hint_reports: tuple[HintReport, ...] = ()
    choices: tuple[KernelChoice, ...] = ()
    planning_ms: float = 0
    loops: tuple[DispatchLoop, ...] = ()  # may be nested; outer loops come first
    checks: tuple[Check, ...] = ()  # sorted by slot
    # index of the buffer with two i32 words per check slot: a failure flag and the invalid index
    status_buffer_index: int | None = None

    @property
    def estimated_us(self) -> float:
        return sum(
            dispatch.kernel.estimate.total_us * run_count
            for dispatch, run_count in zip(self.dispatches, self.run_counts, strict=True)
        )

    @cached_property
    def run_counts(self) -> list[int]:
        """The number of times that each dispatch executes in one run."""
        return [
            math.prod(loop.trip_count for loop in self.loops if index in loop.dispatch_indices)
            for index in range(len(self.dispatches))
        ]

    @cached_property
    def schedule(self) -> DispatchSchedule:
        bound_indices = {(index, dispatch.buffer_indices): index for index, dispatch in enumerate(self.dispatches)}

        @cache
        def unroll_range(
            indices: range, swapped_loops: frozenset[DispatchLoop]
        ) -> tuple[list[int], frozenset[DispatchLoop]]:
            """Return the execution order of `indices`, and the loops whose buffers are swapped afterwards."""
            order: list[int] = []
            index = indices.start
            while index < indices.stop:
                inner_loop = next(
                    (
                        loop
                        for loop in self.loops
                        if loop.dispatch_indices.start == index and loop.dispatch_indices != indices
                    ),
                    None,
                )
                if inner_loop:
                    for _ in range(inner_loop.trip_count):
                        iteration_order, swapped_loops = unroll_range(inner_loop.dispatch_indices, swapped_loops)
                        order += iteration_order
                        swapped_loops ^= {inner_loop}
                    index = inner_loop.dispatch_indices.stop
                else:
                    swaps = {
                        old_index: new_index
                        for loop in swapped_loops
                        for pair in loop.buffer_swaps
                        for old_index, new_index in (pair, pair[::-1])
                    }
                    buffer_indices = tuple(
                        swaps.get(buffer_index, buffer_index) for buffer_index in self.dispatches[index].buffer_indices
                    )
                    order.append(bound_indices.setdefault((index, buffer_indices), len(bound_indices)))
                    index += 1
            return order, swapped_loops

        order, _ = unroll_range(range(len(self.dispatches)), frozenset())
        return DispatchSchedule(list(bound_indices), order)

    @property
    def device_bytes(self) -> int:
        return sum(buffer.bytes for buffer in self.buffers if buffer.kind != "host")

    def get_memory_usage(self) -> dict[BufferKind, int]:
        totals: dict[BufferKind, int] = {"weights": 0, "state": 0, "inputs": 0, "scratch": 0, "host": 0}
        for buffer in self.buffers:
            totals[buffer.kind] += buffer.bytes
        return totals
