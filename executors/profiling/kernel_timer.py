"""Times dispatches on the device.

Two effects distort timings. An idle GPU runs at a fraction of its clock rate, so measurement starts after a warm-up.
A weight that is read again comes from the cache, so repeats cycle through more memory than the caches hold.
"""

import math
import random
import time
from collections import deque
from collections.abc import Sequence
from itertools import compress

import numpy as np
import wgpu

from executors.interface import Array
from executors.profiling.timing_round import TimingRound
from executors.runtime.executable import Executable
from executors.webgpu.device import BINDING_OFFSET_ALIGNMENT, BoundDispatch, BufferBinding, Gpu
from executors.webgpu.errors import ShaderCompileError
from executors.webgpu.native import CopyCommand, NativeDispatch
from planner.autotune.benchmark_case import BenchmarkCase
from specs.support.integers import round_up

WARM_UP_SECONDS = 0.6
TARGET_CASE_DURATION_US = 300  # a case repeats until it lasts about this long
SEQUENCE_TIMING_SECONDS = 0.03
MAX_REPEAT_COUNT = 48
CACHE_FLUSH_BYTES = 128 << 20  # more than a cache holds
MIN_ROUND_COUNT = 2
FILL_PATTERN_BYTES = 1 << 20


class KernelTimer:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._is_software = gpu.adapter.adapter_type == "CPU"
        self._last_busy_time = -math.inf
        self._arena: wgpu.GPUBuffer | None = None
        self._next_offset = 0
        self._pipelines: set[wgpu.GPUComputePipeline] = set()  # referenced so that retiming needs no recompilation
        # A CPU's cache would retain the weights of a few cases between rounds. Reading this buffer evicts them.
        self._cache_flush_buffer = np.ones(CACHE_FLUSH_BYTES // 16 * self._is_software, np.int64)
        # Read as f32, f16 or codes, these bytes are small, finite values.
        self._fill_pattern = gpu.create_buffer(FILL_PATTERN_BYTES)
        gpu.queue.write_buffer(
            self._fill_pattern, np.random.default_rng(0).integers(0x2C, 0x3C, FILL_PATTERN_BYTES, np.uint8)
        )

    def __call__(
        self, cases: Sequence[BenchmarkCase], min_duration_seconds: float, min_round_count: int = 0
    ) -> list[float]:
        """Return each case's time in µs, measured for at least `min_duration_seconds` and `min_round_count` rounds.

        The time of a case that fails to compile is NaN.
        """
        shaders = [dispatch.kernel.pipeline_key for case in cases for dispatch in case.dispatches]
        try:
            self._pipelines.update(self._gpu.compile_shaders(shaders))
        except ShaderCompileError as error:
            is_valid = [
                all(dispatch.kernel.source not in error.messages for dispatch in case.dispatches) for case in cases
            ]
            valid_cases = list(compress(cases, is_valid))
            valid_times_us = iter(self(valid_cases, min_duration_seconds, min_round_count) if valid_cases else ())
            return [next(valid_times_us) if is_case_valid else math.nan for is_case_valid in is_valid]
        buffer_pool: dict[object, wgpu.GPUBuffer] = {}
        bound_copies = [[self._bind_case(case, 0, buffer_pool)] for case in cases]
        # A driver may defer compilation until the first dispatch, so the first round is discarded.
        single_passes = [[bound_dispatch.dispatch for bound_dispatch in case_copies[0]] for case_copies in bound_copies]
        TimingRound(self._gpu, single_passes, [0.0] * len(single_passes)).read_times()
        initial_times_us = TimingRound(self._gpu, single_passes, [0.0] * len(single_passes)).read_times()
        repeat_counts = [
            int(min(MAX_REPEAT_COUNT, max(1, TARGET_CASE_DURATION_US / max(time_us, 1e-3))))
            for time_us in initial_times_us
        ]
        repeated_passes = []
        for case, case_copies, repeat_count in zip(cases, bound_copies, repeat_counts, strict=True):
            memory_bytes = sum(dispatch.kernel.stats.memory_bytes for dispatch in case.dispatches)
            copy_count = (
                min(repeat_count, math.ceil(CACHE_FLUSH_BYTES / memory_bytes)) if memory_bytes else repeat_count
            )
            # Rebind all copies so that they are adjacent. A copy that overlapped another would be read from the cache.
            case_copies[:] = [self._bind_case(case, copy_index, buffer_pool) for copy_index in range(copy_count)]
            repeated_passes.append(
                [
                    bound_dispatch.dispatch
                    for repeat in range(repeat_count)
                    for bound_dispatch in case_copies[repeat % len(case_copies)]
                ]
            )
        expected_us = [
            time_us * repeat_count for time_us, repeat_count in zip(initial_times_us, repeat_counts, strict=True)
        ]
        times_us = self._run_rounds(
            repeated_passes, expected_us, min_duration_seconds, min_round_count, vary_pass_order=True
        )
        # Use the lower quartile, because other load on the machine can only add time.
        return [float(time_us) for time_us in np.quantile(times_us, 0.25, axis=0) / repeat_counts]

    def time_dispatches(self, executable: Executable, min_duration_seconds: float) -> list[float]:
        """Return each dispatch's time in microseconds, scaled to sum to the time of an uninstrumented run."""
        dispatches = [
            bound_dispatch.dispatch for bound_dispatch in executable.bound_dispatches[: len(executable.plan.dispatches)]
        ]
        estimates_us = [dispatch.kernel.estimate.total_us for dispatch in executable.plan.dispatches]
        if not dispatches:
            return []
        submissions = executable.submissions
        passes = [*([dispatch] for dispatch in dispatches), *submissions]
        round_times_us = self._run_rounds(
            passes,
            [*estimates_us, *[executable.plan.estimated_us / len(submissions)] * len(submissions)],
            min_duration_seconds,
        )
        per_pass_times_us = np.median(round_times_us[:, : len(dispatches)], axis=0)
        run_us = np.median(round_times_us[:, len(dispatches) :].sum(axis=1))
        # A separate pass adds about the same overhead to each dispatch.
        run_counts = np.array(executable.plan.run_counts)
        corrected_times_us = np.maximum(
            per_pass_times_us - (per_pass_times_us @ run_counts - run_us) / run_counts.sum(), per_pass_times_us / 4
        )
        return [float(time_us) for time_us in corrected_times_us * run_us / (corrected_times_us @ run_counts)]

    def time_executables(self, executables: Sequence[Executable], min_duration_seconds: float) -> list[float]:
        """Return the time of one run of each of `executables`, in microseconds."""
        passes = [
            (index, submission) for index, executable in enumerate(executables) for submission in executable.submissions
        ]
        expected_us = [
            executables[index].plan.estimated_us / len(executables[index].submissions) for index, _ in passes
        ]
        times_us = np.median(
            self._run_rounds([submission for _, submission in passes], expected_us, min_duration_seconds), axis=0
        )
        return [float(time_us) for time_us in np.bincount([index for index, _ in passes], times_us)]

    def time_sequence(self, bound_dispatches: Sequence[BoundDispatch]) -> float:
        """Return the time of `bound_dispatches` in one compute pass, in microseconds."""
        return float(
            np.median(
                self._run_rounds(
                    [[bound_dispatch.dispatch for bound_dispatch in bound_dispatches]], [0.0], SEQUENCE_TIMING_SECONDS
                )
            )
        )

    def _run_rounds(
        self,
        passes: Sequence[Sequence[NativeDispatch]],
        expected_us: Sequence[float],
        min_duration_seconds: float,
        min_round_count: int = 0,
        vary_pass_order: bool = False,
    ) -> Array:
        """Return the times of `passes` in microseconds, with one row per round.

        On a GPU, the next round is queued before the previous one is read, so that the device never idles. On a
        software device, recording would compete for its cores, so rounds do not overlap. It also runs more rounds,
        because its timings are noisier.
        """
        start_time = time.perf_counter()
        warm_up_end = start_time + WARM_UP_SECONDS * (start_time > self._last_busy_time + 0.2 and not self._is_software)
        base_round_count, max_in_flight_rounds = (3 * MIN_ROUND_COUNT, 1) if self._is_software else (MIN_ROUND_COUNT, 2)
        in_flight_rounds: deque[tuple[TimingRound, Array]] = deque()
        round_times_us: list[Array] = []
        while time.perf_counter() < warm_up_end + min_duration_seconds or len(round_times_us) < max(
            base_round_count, min_round_count
        ):
            while len(in_flight_rounds) < max_in_flight_rounds:
                order = (
                    self._get_pass_order(len(passes), len(round_times_us) + len(in_flight_rounds))
                    if vary_pass_order
                    else range(len(passes))
                )
                self._cache_flush_buffer.max(initial=0)
                new_round = TimingRound(
                    self._gpu, [passes[index] for index in order], [expected_us[index] for index in order]
                )
                in_flight_rounds.append((new_round, np.argsort(order)))
            finished_round, inverse_order = in_flight_rounds.popleft()
            times_us = finished_round.read_times()[inverse_order]
            if time.perf_counter() > warm_up_end:
                round_times_us.append(times_us)
        round_times_us += [
            finished_round.read_times()[inverse_order] for finished_round, inverse_order in in_flight_rounds
        ]
        self._last_busy_time = time.perf_counter()
        return np.array(round_times_us)

    def _get_pass_order(self, pass_count: int, round_index: int) -> Sequence[int]:
        """Return the pass order of a round: a rotation, or a shuffle on a CPU, where a pass slows the next few."""
        if self._is_software:
            return random.Random(round_index).sample(range(pass_count), pass_count)
        first_index = int(round_index * 0.618 % 1 * pass_count)
        return [*range(first_index, pass_count), *range(first_index)]

    def _create_filled_buffer(self, size_bytes: int) -> wgpu.GPUBuffer:
        buffer = self._gpu.create_buffer(size_bytes)
        offsets = range(0, buffer.size, FILL_PATTERN_BYTES)
        self._gpu.queue.copy_buffers(
            [
                CopyCommand(self._fill_pattern, buffer, min(FILL_PATTERN_BYTES, buffer.size - offset), offset)
                for offset in offsets
            ]
        )
        return buffer

    def _allocate_weight_range(self, size_bytes: int) -> BufferBinding:
        """Return the next `size_bytes` bytes of a ring buffer that is larger than the device's caches."""
        if self._arena is None or self._arena.size < size_bytes:
            arena_bytes = CACHE_FLUSH_BYTES * (1 if self._is_software else 4)
            self._arena, self._next_offset = (
                self._create_filled_buffer(max(size_bytes, min(arena_bytes, self._gpu.limits.binding_bytes))),
                0,
            )
        offset = self._next_offset if self._next_offset + size_bytes <= self._arena.size else 0
        self._next_offset = round_up(offset + size_bytes, BINDING_OFFSET_ALIGNMENT)
        return self._arena, offset, size_bytes

    def _bind_case(
        self, case: BenchmarkCase, copy_index: int, buffer_pool: dict[object, wgpu.GPUBuffer]
    ) -> list[BoundDispatch]:
        """Bind one copy of `case`. Cases share the buffers in `buffer_pool`, because their results are never read."""
        bindings: list[BufferBinding] = []
        for index, buffer in enumerate(case.buffers):
            initial_contents = case.buffer_contents.get(index)
            if buffer.kind in ("weights", "inputs") and initial_contents is None:
                bindings.append(self._allocate_weight_range(buffer.bytes))
                continue
            copy_count = max(1, 4 * CACHE_FLUSH_BYTES // buffer.bytes) if buffer.kind == "state" else 1
            key = (index, buffer.bytes, copy_index % copy_count, id(initial_contents))
            if key not in buffer_pool:
                buffer_pool[key] = (
                    self._create_filled_buffer(buffer.bytes)
                    if initial_contents is None
                    else self._gpu.create_buffer(buffer.bytes)
                )
                if initial_contents is not None:
                    self._gpu.queue.write_buffer(buffer_pool[key], initial_contents)
            bindings.append(buffer_pool[key])
        return [
            self._gpu.bind_dispatch(
                dispatch.kernel.pipeline_key,
                [bindings[index] for index in dispatch.buffer_indices],
                dispatch.kernel.grid,
            )
            for dispatch in case.dispatches
        ]
