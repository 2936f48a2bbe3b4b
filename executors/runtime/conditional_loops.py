"""Repeats the dispatches of a conditional loop until the device has set its stop flag.

Iterations after the flag is set leave the variables unchanged, so the host need not wait for each. It submits a batch
of iterations, and meanwhile reads back the previous batch's flag.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import wgpu

from executors.runtime.submission import MAX_DISPATCHES_PER_SUBMISSION, MAX_SUBMISSION_US, record_submissions
from executors.webgpu.device import Gpu
from executors.webgpu.native import CopyCommand, NativeDispatch, StagingBuffer
from planner.plan.physical_plan import Plan

MIN_BATCH_US = 300  # estimated; about ten times as long as a submission idles the device
MAX_SPECULATIVE_US = 2000  # iterations that take longer are not queued until the flag shows that they are needed
MAX_BATCH_FRACTION = 1 / 16  # of the iterations so far, which bounds the fraction that is wasted after the stop

Submissions = Sequence[Sequence[NativeDispatch]]


class _LoopInstance(NamedTuple):
    """The unrolled iterations of one run of a conditional loop."""

    order_indices: range  # in `plan.schedule.order`
    iteration_count: int
    flag_buffer_index: int
    estimated_us: float


class LoopRecorder:
    """Records the runs of one plan. It waits for the device only if the plan has a conditional loop."""

    def __init__(self, gpu: Gpu, plan: Plan, fixed_buffers: Mapping[int, wgpu.GPUBuffer]) -> None:
        self._gpu = gpu
        self._fixed_buffers = fixed_buffers
        self._instances = sorted(_find_loop_instances(plan), key=lambda instance: instance.order_indices.stop)
        self._free_flag_buffers: list[StagingBuffer] = []

    def record_run(self, submissions: Submissions) -> None:
        """Record the `submissions` of the whole schedule, and submit all but the last."""
        if not self._instances:
            record_submissions(self._gpu.queue, submissions)
            return
        indices = {position: index for index, position in enumerate(accumulate(map(len, submissions), initial=0))}
        self.record_range(
            range(max(indices)),
            lambda order_indices: submissions[indices[order_indices.start] : indices[order_indices.stop]],
        )

    def record_range(
        self, order_indices: range, get_submissions: Callable[[range], Submissions], is_loop_body: bool = False
    ) -> None:
        """Record the dispatches at `order_indices`, and complete each conditional loop that ends there.

        If `is_loop_body`, the loop that ends at `order_indices.stop` is not repeated.
        """
        start = order_indices.start
        for instance in self._instances:
            if order_indices.start < instance.order_indices.stop <= order_indices.stop - is_loop_body:
                record_submissions(self._gpu.queue, get_submissions(range(start, instance.order_indices.stop)))
                self._repeat_until_stopped(instance, get_submissions)
                start = instance.order_indices.stop
        if start < order_indices.stop:
            record_submissions(self._gpu.queue, get_submissions(range(start, order_indices.stop)))

    def _repeat_until_stopped(self, instance: _LoopInstance, get_submissions: Callable[[range], Submissions]) -> None:
        submissions = get_submissions(instance.order_indices)
        is_batchable = len(submissions) == instance.iteration_count  # each iteration is a single submission
        dispatches = [dispatch for submission in submissions for dispatch in submission]
        max_repeat_count = min(
            MAX_DISPATCHES_PER_SUBMISSION / len(dispatches), MAX_SUBMISSION_US / instance.estimated_us
        )
        speculation_depth = is_batchable and instance.estimated_us < MAX_SPECULATIVE_US
        pending_flags, total_repeat_count = deque([self._submit_flag_readback(instance)]), 0
        while len(pending_flags) <= speculation_depth or not self._read_flag(pending_flags.popleft()):
            if is_batchable:
                repeat_count = max(MIN_BATCH_US / instance.estimated_us, MAX_BATCH_FRACTION * total_repeat_count)
                repeat_count = math.ceil(min(repeat_count, max_repeat_count))
                self._gpu.queue.record_compute_pass(dispatches * repeat_count)
                total_repeat_count += repeat_count
            else:
                self.record_range(instance.order_indices, get_submissions, is_loop_body=True)
            pending_flags.append(self._submit_flag_readback(instance))
        for flag_buffer in pending_flags:
            self._read_flag(flag_buffer)

    def _submit_flag_readback(self, instance: _LoopInstance) -> StagingBuffer:
        queue, free_buffers = self._gpu.queue, self._free_flag_buffers
        flag_buffer = free_buffers.pop() if free_buffers else self._gpu.create_staging_buffer(16)
        queue.copy_buffers([CopyCommand(self._fixed_buffers[instance.flag_buffer_index], flag_buffer.buffer, 4)])
        queue.submit()
        flag_buffer.map_async()
        return flag_buffer

    def _read_flag(self, flag_buffer: StagingBuffer) -> bool:
        """Wait for the flag, and release its buffer."""
        with flag_buffer.map_array() as data:
            is_set = bool(data.view(np.int32)[0])
        self._free_flag_buffers.append(flag_buffer)
        return is_set


def _find_loop_instances(plan: Plan) -> list[_LoopInstance]:
    """Return each run of each conditional loop. A nested loop runs once for each unrolled iteration around it."""
    instances = []
    for loop in plan.loops:
        if loop.flag_buffer_index is None:
            continue
        dispatch_indices = [plan.schedule.bound_dispatches[index][0] for index in plan.schedule.order]
        first_indices, last_indices = (
            [order_index for order_index, index in enumerate(dispatch_indices) if index == loop.dispatch_indices[end]]
            for end in (0, -1)
        )
        trip_count = loop.trip_count
        for first_index, last_index in zip(
            first_indices[::trip_count], last_indices[trip_count - 1 :: trip_count], strict=True
        ):
            time_us = sum(
                plan.dispatches[index].kernel.estimate.total_us
                for index in dispatch_indices[first_index : last_index + 1]
            )
            instances.append(
                _LoopInstance(range(first_index, last_index + 1), trip_count, loop.flag_buffer_index, time_us)
            )
    return instances
