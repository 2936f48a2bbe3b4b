"""Binds a plan's dispatches to buffers, and caches the bind groups per set of input and output buffers."""

import weakref
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import wgpu

from executors.runtime.submission import split_dispatch_order, split_into_submissions
from executors.webgpu.device import BoundDispatch, Gpu
from executors.webgpu.native import NativeDispatch
from planner.plan.physical_plan import Kernel, Plan
from specs.support.integers import round_up

MAX_CACHED_BIND_GROUP_SETS = 32  # per executable

BufferMap = Mapping[int, wgpu.GPUBuffer]  # by index into `Plan.buffers`


class BoundPlan(NamedTuple):
    submissions: list[list[NativeDispatch]]  # valid while `bound_dispatches` is referenced
    bound_dispatches: list[BoundDispatch]  # parallel to `Plan.schedule.bound_dispatches`
    eviction_callbacks: list[weakref.ref[wgpu.GPUBuffer]]


class BindingCache:
    def __init__(self, gpu: Gpu, plan: Plan, fixed_buffers: BufferMap) -> None:
        """`fixed_buffers` has all buffers of `plan` except its inputs and outputs."""
        self._gpu = gpu
        self._plan = plan
        self._fixed_buffers = fixed_buffers
        self._fixed_dispatches: dict[int, BoundDispatch] = {}  # those that bind no input or output
        self._bound_plans: dict[tuple[int, ...], BoundPlan] = {}

    def get_bound_plan(self, io_buffers: BufferMap) -> BoundPlan:
        """Return the plan bound to `io_buffers`, whose keys must have the same order in every call."""
        key = tuple(map(id, io_buffers.values()))
        return self._bound_plans.get(key) or self._bind_plan(key, io_buffers)

    def evict_bindings(self, buffer_index: int) -> None:
        """Drop the bind groups of the fixed buffer at `buffer_index`, which was replaced."""
        self._bound_plans.clear()
        for schedule_index, (_, buffer_indices) in enumerate(self._plan.schedule.bound_dispatches):
            if buffer_index in buffer_indices:
                self._fixed_dispatches.pop(schedule_index, None)

    def get_submissions(self, io_buffers: BufferMap, row_count: int | None) -> list[list[NativeDispatch]]:
        """Return a run's dispatches, grouped by submission. With `row_count`, the grids cover only that many rows."""
        plan, bound_plan = self._plan, self.get_bound_plan(io_buffers)
        if row_count is None or not plan.graph.dynamic_rows or row_count == plan.graph.dynamic_rows.capacity:
            return bound_plan.submissions
        capacity, kernels = plan.graph.dynamic_rows.capacity, self._bound_kernels
        grids = {kernel: kernel.get_grid(row_count, capacity) for kernel in set(kernels)}
        dispatches = [
            bound_dispatch.dispatch[:2] + grids[kernel]
            for kernel, bound_dispatch in zip(kernels, bound_plan.bound_dispatches, strict=True)
        ]
        return [[dispatches[index] for index in indices] for indices in self._submission_order]

    @cached_property
    def _bound_kernels(self) -> list[Kernel]:
        return [self._plan.dispatches[index].kernel for index, _ in self._plan.schedule.bound_dispatches]

    @cached_property
    def _submission_order(self) -> list[list[int]]:
        return split_dispatch_order(self._plan, self._plan.schedule.order)

    def _bind_plan(self, key: tuple[int, ...], io_buffers: BufferMap) -> BoundPlan:
        plan = self._plan
        # A shared buffer can be larger than planned. Binding the planned size keeps out-of-bounds accesses the same.
        # A state buffer is larger if its page pool has grown.
        bindings = {
            index: (buffer, 0, min(buffer.size, round_up(plan.buffers[index].bytes, 16)))
            if plan.buffers[index].kind != "state"
            else (buffer, 0, buffer.size)
            for index, buffer in {**self._fixed_buffers, **io_buffers}.items()
        }
        bound_dispatches = []
        for schedule_index, (dispatch_index, buffer_indices) in enumerate(plan.schedule.bound_dispatches):
            kernel = plan.dispatches[dispatch_index].kernel
            bound_dispatch = self._fixed_dispatches.get(schedule_index) or self._gpu.bind_dispatch(
                kernel.pipeline_key, [bindings[index] for index in buffer_indices], kernel.grid
            )
            if io_buffers.keys().isdisjoint(buffer_indices):
                self._fixed_dispatches[schedule_index] = bound_dispatch
            bound_dispatches.append(bound_dispatch)
        if len(self._bound_plans) == MAX_CACHED_BIND_GROUP_SETS:
            # Iterate over a copy, because finalizers on other threads remove entries.
            self._bound_plans.pop(next(iter(self._bound_plans.copy()), ()), None)
        self._bound_plans[key] = bound_plan = BoundPlan(
            split_into_submissions(plan, bound_dispatches),
            bound_dispatches,
            self._create_eviction_callbacks(key, io_buffers),
        )
        return bound_plan

    def _create_eviction_callbacks(self, key: tuple[int, ...], buffers: BufferMap) -> list[weakref.ref[wgpu.GPUBuffer]]:
        """Return weak references to `buffers` that evict the entry at `key`, as bind groups retain buffer memory."""
        cache_reference = weakref.ref(self)

        def evict_entry(_buffer_reference: object) -> None:
            if cache := cache_reference():
                cache._bound_plans.pop(key, None)

        return [weakref.ref(buffer, evict_entry) for buffer in buffers.values()]
