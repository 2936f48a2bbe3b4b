"""Measures the bandwidth and round-trip latency of the link between the host and a device."""

import time
from collections.abc import Callable

import numpy as np

from cost_models.profile import HostLink, Profile
from executors.profiling.kernel_timer import CACHE_FLUSH_BYTES, KernelTimer
from executors.webgpu.device import Gpu
from executors.webgpu.native import CopyCommand
from planner.kernels.runtime.weight_fetch import create_fetch_kernel

TRANSFER_BYTES = 16 << 20
ROUND_TRIP_SAMPLE_COUNT = 9


def measure_host_link(gpu: Gpu, profile: Profile, timer: KernelTimer) -> HostLink:
    """Return the bandwidth and round-trip time. Reads span `CACHE_FLUSH_BYTES`, since `gpu` caches host memory."""
    queue, target, readback_buffer = gpu.queue, gpu.create_buffer(TRANSFER_BYTES), gpu.create_staging_buffer(16)

    def run_round_trip() -> None:
        queue.write_buffer(target, np.zeros(4, np.int32))
        queue.copy_buffers([CopyCommand(target, readback_buffer.buffer, 16)])
        queue.submit()
        readback_buffer.map_async()
        with readback_buffer.map_array():
            pass

    round_trip_us = _measure_median_us(run_round_trip)
    if not gpu.has_host_memory_access:
        return HostLink(round_trip=round_trip_us)
    kernel, source = create_fetch_kernel(TRANSFER_BYTES, profile), gpu.create_host_buffer(CACHE_FLUSH_BYTES)
    offsets = range(0, CACHE_FLUSH_BYTES, TRANSFER_BYTES)
    bound_dispatches = [
        gpu.bind_dispatch(kernel.pipeline_key, [(source, offset, TRANSFER_BYTES), target], kernel.grid)
        for offset in offsets
    ]
    return HostLink(CACHE_FLUSH_BYTES / timer.time_sequence(bound_dispatches), round_trip_us)


def _measure_median_us(function: Callable[[], None]) -> float:
    times_us = []
    for _ in range(ROUND_TRIP_SAMPLE_COUNT):
        start_time = time.perf_counter()
        function()
        times_us.append((time.perf_counter() - start_time) * 1e6)
    return float(np.median(times_us))
