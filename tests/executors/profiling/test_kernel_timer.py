import math
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest

from executors.profiling import timing_round
from executors.profiling.kernel_timer import KernelTimer
from planner.autotune.microbenchmarks import FMA_MICROBENCHMARK, MICROBENCHMARKS
from tests.support.device_faults import patch_shaders, patch_timestamps, reject_shaders

WORKGROUP_US = 200
LATENCY_US = 50
TIMESTAMP_FAULTS = {
    "zero": np.zeros_like,
    "incomplete": lambda timestamps: timestamps * [1, 0],
    "coarse": lambda timestamps: timestamps >> 36 << 36,
    "too large": lambda timestamps: np.add(timestamps, [0, 1 << 50]),
    "unsupported": None,
}


class SimulatedClock:
    """A host clock on which a submission takes `LATENCY_US`, plus `WORKGROUP_US` for each of its workgroups."""

    def __init__(self, monkeypatch, queue):
        self.time_us = 0
        self.record_compute_pass = Mock(wraps=queue.record_compute_pass)
        self.wait_for_submission = queue.wait_for_submission
        monkeypatch.setattr(queue, "record_compute_pass", self.record_compute_pass)
        monkeypatch.setattr(queue, "wait_for_submission", self.wait_and_advance_clock)

    def wait_and_advance_clock(self, submission_index):
        self.wait_for_submission(submission_index)
        dispatches = self.record_compute_pass.call_args.args[0]
        self.time_us += LATENCY_US + WORKGROUP_US * sum(width * height for _, _, width, height in dispatches)

    def perf_counter(self):
        return self.time_us / 1e6


def time_kernels_with_simulated_clock(gpu, monkeypatch, timestamp_fault):
    """Return the times of a case with 1 workgroup and one with 30. A `timestamp_fault` of None disables timestamps."""
    monkeypatch.setattr(gpu, "has_timestamps", gpu.has_timestamps and timestamp_fault is not None)
    monkeypatch.setattr(timing_round, "time", clock := SimulatedClock(monkeypatch, gpu.queue))

    def delay_and_corrupt_timestamps(timestamps):
        clock.time_us += 10**8  # longer than any real pass, so that each fault is rejected for its own reason
        return timestamp_fault(timestamps)

    patch_timestamps(monkeypatch, delay_and_corrupt_timestamps)
    return KernelTimer(gpu)([FMA_MICROBENCHMARK.create_case(count, 1) for count in (1, 30)], 0)


@pytest.mark.parametrize("fault_name", TIMESTAMP_FAULTS)
def test_host_clock_replaces_unusable_timestamps(device, monkeypatch, fault_name):
    times_us = time_kernels_with_simulated_clock(device.gpu, monkeypatch, TIMESTAMP_FAULTS[fault_name])
    assert times_us == pytest.approx([WORKGROUP_US, 30 * WORKGROUP_US])
    assert not device.gpu.has_timestamps


def test_valid_timestamps_are_used(device, monkeypatch):
    if not device.gpu.has_timestamps:
        pytest.skip("the device has no timestamps")
    times_us = time_kernels_with_simulated_clock(
        device.gpu, monkeypatch, partial(np.full_like, fill_value=[1, 1 + 10**6])
    )
    assert times_us == pytest.approx([10**6 * device.gpu.queue.timestamp_period_us] * 2)


def test_case_that_fails_to_compile_has_no_time(device, monkeypatch):
    patch_shaders(monkeypatch, device.gpu, reject_shaders("dot4I8Packed"))
    cases = [MICROBENCHMARKS[name].create_case(1, 1) for name in ("dots", "floats")]
    failed_us, valid_us = KernelTimer(device.gpu)(cases, 0)
    assert math.isnan(failed_us) and valid_us > 0
