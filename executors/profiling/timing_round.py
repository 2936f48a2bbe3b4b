"""Times compute passes with timestamp queries, or with the host's clock on a device whose timestamps are unusable."""

import math
import time
from collections.abc import Sequence

import numpy as np
import wgpu

from executors.interface import Array
from executors.runtime.submission import MAX_DISPATCHES_PER_SUBMISSION, MAX_SUBMISSION_US
from executors.webgpu.device import Gpu
from executors.webgpu.native import CommandQueue, CopyCommand, ErrorScope, NativeDispatch, StagingBuffer

MAX_PASSES_PER_QUERY_SET = 1024
MAX_CLOCK_RATIO = 2  # of the passes' total time by their timestamps to the host's elapsed time
MIN_HOST_INTERVAL_US = 2000  # a pass repeats for this long, so that the latency of a submission matters little
LATENCY_SAMPLE_COUNT = 5

Passes = Sequence[Sequence[NativeDispatch]]


class TimingRound:
    """Runs each pass once. Invalid timestamps clear `gpu.has_timestamps`, and the round is then timed again."""

    def __init__(self, gpu: Gpu, passes: Passes, expected_us: Sequence[float]) -> None:
        """`expected_us` is the approximate time of each pass, or 0 if it is unknown."""
        self._gpu = gpu
        self._passes = passes
        self._start_time = time.perf_counter()
        batches = [
            slice(start, start + MAX_PASSES_PER_QUERY_SET) for start in range(0, len(passes), MAX_PASSES_PER_QUERY_SET)
        ]
        self._readback_buffers = [
            _submit_with_timestamps(gpu, passes[batch], expected_us[batch]) for batch in batches if gpu.has_timestamps
        ]

    def read_times(self) -> Array:
        """Wait for the round, and return the time of each pass in microseconds."""
        if self._readback_buffers:
            starts, ends = np.concatenate(list(map(_read_timestamps, self._readback_buffers))).T
            times_us: Array = (ends - starts) * self._gpu.queue.timestamp_period_us
            elapsed_us = (time.perf_counter() - self._start_time) * 1e6
            # Metal leaves some timestamps at zero, and a coarse clock gives a short pass two equal ones.
            is_valid = ((starts > 0) & (times_us > 0)) | [not dispatches for dispatches in self._passes]
            if is_valid.all() and times_us.max() < MAX_CLOCK_RATIO * elapsed_us:
                return times_us
            self._gpu.has_timestamps = False
        return _time_on_host(self._gpu.queue, self._passes)


def _submit_with_timestamps(gpu: Gpu, passes: Passes, expected_us: Sequence[float]) -> StagingBuffer:
    """Submit `passes`, and return the buffer that receives the start and end timestamp of each."""
    queue = gpu.queue
    with ErrorScope():
        query_set = gpu.device.create_query_set(type="timestamp", count=2 * len(passes))
    elapsed_us = 0.0
    for index, dispatches in enumerate(passes):
        queue.record_compute_pass(dispatches, (query_set, 2 * index))
        elapsed_us += expected_us[index] or MAX_SUBMISSION_US / 8
        if elapsed_us > MAX_SUBMISSION_US:
            queue.submit()
            elapsed_us = 0
    if gpu.adapter.backend == "Metal":  # which does not order a resolve after the passes that write the queries
        queue.wait_for_submission(queue.submit())
    timestamps = gpu.create_buffer(16 * len(passes), wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC)
    readback_buffer = gpu.create_staging_buffer(timestamps.size)
    queue.resolve_queries(query_set, 2 * len(passes), timestamps)
    queue.copy_buffers([CopyCommand(timestamps, readback_buffer.buffer, timestamps.size)])
    queue.submit()
    readback_buffer.map_async()
    return readback_buffer


def _read_timestamps(readback_buffer: StagingBuffer) -> Array:
    with readback_buffer.map_array() as data:
        return data.view(np.int64).reshape(-1, 2).copy()


def _time_on_host(queue: CommandQueue, passes: Passes) -> Array:
    """Return the positive time of each pass in microseconds, from the mean of enough repeats in one submission."""

    def time_submission(dispatches: Sequence[NativeDispatch]) -> float:
        queue.record_compute_pass(dispatches)
        submission_index = queue.submit()
        start_time = time.perf_counter()  # after `submit`, which encodes the commands on the host
        queue.wait_for_submission(submission_index)
        return (time.perf_counter() - start_time) * 1e6

    def time_pass(dispatches: Sequence[NativeDispatch]) -> float:
        repeat_count, max_repeat_count = 1, MAX_DISPATCHES_PER_SUBMISSION // (len(dispatches) or math.inf)
        while (
            elapsed_us := time_submission([*dispatches] * repeat_count)
        ) < latency_us + MIN_HOST_INTERVAL_US and 4 * repeat_count <= max_repeat_count:
            repeat_count *= 4
        return max(elapsed_us - latency_us, elapsed_us / 4, 1) / repeat_count

    latency_us = min(time_submission([]) for _ in range(LATENCY_SAMPLE_COUNT))
    return np.array([time_pass(dispatches) for dispatches in passes])
