"""Measures the cost model's parameters on a device."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from time import perf_counter

import numpy as np

from cost_models.profile import DIMENSIONLESS_FIELDS, MEASURED_FIELDS, CostParameters, Profile
from cost_models.regression import TimingSample, compute_log_errors, fit_costs
from cost_models.store import find_bundled_profiles, parse_profile
from planner.autotune.benchmark_case import BenchmarkCase, BenchmarkTimer
from planner.autotune.calibration_workloads import generate_calibration_cases
from planner.autotune.microbenchmarks import (
    BANDWIDTH_MICROBENCHMARK,
    FMA_MICROBENCHMARK,
    MICROBENCHMARKS,
    STATEMENTS_PER_ITERATION,
)
from specs.support.integers import ceil_div

CALIBRATION_SECONDS = 6.5  # no kernel starts after this, once `MIN_CALIBRATION_CASES` are timed
# Microbenchmarks alone predict real kernels only within a factor of 2, and on a slow device they can use up the time.
MIN_CALIBRATION_CASES = 16
MAX_CASE_US = 20_000  # estimated; on a slow device, a longer case would take the time of many others
MAX_CALIBRATION_CASES = 240
MAX_PROFILE_MATCH_ERROR = 0.25  # the median log error below which a bundled profile matches a device
MAX_PROFILE_SPEED_RATIO = 2  # between a GPU and a matching bundled profile; CPUs differ by any factor
INTERLEAVED_SHADER_COUNT = 8  # about as many distinct shaders as a layer has
MICROBENCHMARK_TARGET_US = 200  # long enough to make the launch overhead negligible
SLOW_LAUNCH_US = 25  # above this, launch overhead dominates a short microbenchmark
MAX_MICROBENCHMARK_ITERATIONS = 4096
STREAM_BYTES = 128 << 20


def measure_costs(profile: Profile, timer: BenchmarkTimer, deadline: float) -> Profile:
    """Return `profile` with costs fitted to microbenchmarks, then to the real kernels timed before `deadline`.

    If `deadline` has already passed, no real kernel is timed.
    """
    min_case_count = MIN_CALIBRATION_CASES * (perf_counter() < deadline)
    unit_count = _count_compute_units(profile, timer)
    microbenchmark_samples = run_microbenchmarks(timer, unit_count, profile.subgroup)
    small_stream, large_stream = microbenchmark_samples[-2:]
    bandwidth = (large_stream.kernel_stats[0].memory_bytes - small_stream.kernel_stats[0].memory_bytes) / max(
        large_stream.measured_us - small_stream.measured_us, large_stream.measured_us / 2
    )
    unmeasured_fields = (*DIMENSIONLESS_FIELDS, "stretch")  # no microbenchmark determines these
    initial_costs = CostParameters()._replace(
        units=unit_count, bandwidth=bandwidth, byte=1 / bandwidth, stretch=16 / bandwidth
    )
    profile = replace(
        profile,
        costs=fit_costs(
            microbenchmark_samples, initial_costs, MEASURED_FIELDS + unmeasured_fields, regularization=0.01
        ),
    )
    pending_cases = (
        case
        for case in islice(generate_calibration_cases(profile), MAX_CALIBRATION_CASES)
        if sum(dispatch.kernel.estimate.total_us for dispatch in case.dispatches) < MAX_CASE_US
    )
    samples: list[TimingSample] = []
    timings: list[tuple[float, BenchmarkCase]] = []
    batch_size = min_case_count
    while (len(samples) < min_case_count or perf_counter() < deadline) and (
        batch := list(islice(pending_cases, batch_size))
    ):
        start_time = perf_counter()
        times_us = timer(batch, 0.05)
        samples += _create_samples(batch, times_us)
        timings += [(time_us, case) for time_us, case in zip(times_us, batch, strict=True) if time_us > 0]
        # Use half of the batch size that is estimated to fit, because compile times vary widely.
        batch_size = int(
            np.clip((deadline - perf_counter()) / (perf_counter() - start_time) * len(batch) / 2, 1, 4 * batch_size)
        )
    if not samples:
        return profile
    if matched_costs := _match_bundled_costs(profile, samples):
        costs = fit_costs(samples, matched_costs, MEASURED_FIELDS, regularization=1.5)
    else:
        costs = fit_costs(microbenchmark_samples + samples, profile.costs, MEASURED_FIELDS, regularization=0.05)
    cases_by_time = [case for _, case in sorted(timings, key=lambda timing: timing[0])]
    short_cases = cases_by_time[: 5 * INTERLEAVED_SHADER_COUNT : 5]
    return replace(
        profile, costs=costs._replace(launch=costs.launch + _measure_shader_switch_us(short_cases, timer, costs.launch))
    )


def _measure_shader_switch_us(cases: Sequence[BenchmarkCase], timer: BenchmarkTimer, launch_us: float) -> float:
    """Return the extra time per dispatch when shaders alternate. A single case's shader stays in the caches."""
    interleaved_us, *separate_us = timer([BenchmarkCase.concatenate_cases(cases), *cases], 0.1)
    overhead_us = (interleaved_us - sum(separate_us)) / sum(len(case.dispatches) for case in cases)
    return min(overhead_us, launch_us / 2) if overhead_us > 0 else 0.0


def _match_bundled_costs(profile: Profile, samples: Sequence[TimingSample]) -> CostParameters | None:
    """Return the scaled costs of a bundled profile that predicts `samples` up to a constant factor, or None.

    Bundled profiles were fitted to thousands of timings, so a few seconds of new ones should only adjust them.
    """
    initial_costs, is_cpu, matches = profile.costs, profile.device_type == "cpu", []
    for path in find_bundled_profiles().values():
        bundled_profile = parse_profile(path.read_bytes())
        bundled_costs = bundled_profile.costs
        # The same chip also comes with faster memory.
        for byte_us in (bundled_costs.byte, bundled_costs.byte * bundled_costs.bandwidth / initial_costs.bandwidth):
            matched_costs = bundled_costs._replace(
                byte=byte_us, **{name: getattr(initial_costs, name) for name in MEASURED_FIELDS}
            )
            median_log_error = float(np.median(log_errors := compute_log_errors(samples, matched_costs)))
            are_both_cpus = is_cpu and bundled_profile.device_type == "cpu"
            if are_both_cpus or abs(median_log_error) < np.log(MAX_PROFILE_SPEED_RATIO):
                matches.append(
                    (
                        float(np.median(np.abs(log_errors - median_log_error))),
                        matched_costs.scale_times(float(np.exp(-median_log_error))),
                    )
                )
    error, costs = min(matches, default=(MAX_PROFILE_MATCH_ERROR, initial_costs))
    return costs if error < MAX_PROFILE_MATCH_ERROR else None


def _create_samples(cases: Sequence[BenchmarkCase], times_us: Sequence[float]) -> list[TimingSample]:
    """Return a sample for each of `cases` whose time in `times_us` is positive."""
    return [
        TimingSample([dispatch.kernel.stats for dispatch in case.dispatches], time_us, case.name.partition(" ")[0])
        for case, time_us in zip(cases, times_us, strict=True)
        if time_us > 0
    ]


def _count_compute_units(profile: Profile, timer: BenchmarkTimer) -> int:
    """Return the compute unit count: the largest number of full-size workgroups that take no longer than one."""
    microbenchmark = FMA_MICROBENCHMARK._replace(threads=profile.limits.threads)
    iteration_count = 32
    coarse_counts = [1 << exponent for exponent in range(4)]
    times_us = timer(
        [microbenchmark.create_case(workgroup_count, iteration_count) for workgroup_count in coarse_counts], 0.05
    )
    if times_us[0] > SLOW_LAUNCH_US:
        iteration_count *= 8
        times_us = timer(
            [microbenchmark.create_case(workgroup_count, iteration_count) for workgroup_count in coarse_counts], 0.05
        )
    while times_us[-1] < 3 * times_us[0] and coarse_counts[-1] < 1024:
        coarse_counts = [1, *(coarse_counts[-1] << exponent for exponent in range(1, 5))]
        times_us = timer(
            [microbenchmark.create_case(workgroup_count, iteration_count) for workgroup_count in coarse_counts], 0.02
        )
    estimated_count = coarse_counts[-1] * times_us[0] / times_us[-1]
    workgroup_counts = sorted({max(1, round(estimated_count * 1.25**exponent)) for exponent in range(-3, 4)})
    while True:
        single_us, *times_us = timer(
            [
                microbenchmark.create_case(workgroup_count, iteration_count)
                for workgroup_count in (1, *workgroup_counts)
            ],
            0.05,
        )
        lower_bound = max(
            (
                workgroup_count
                for workgroup_count, time_us in zip(workgroup_counts, times_us, strict=True)
                if time_us < 1.4 * single_us
            ),
            default=1,
        )
        upper_bound = min(
            (workgroup_count for workgroup_count in workgroup_counts if workgroup_count > lower_bound),
            default=lower_bound + 1,
        )
        if upper_bound == lower_bound + 1:
            return lower_bound
        workgroup_counts = sorted(
            {*range(lower_bound, upper_bound, ceil_div(upper_bound - lower_bound, 8)), upper_bound}
        )


def run_microbenchmarks(timer: BenchmarkTimer, unit_count: int, subgroup_size: int) -> list[TimingSample]:
    """Return the timing samples of all microbenchmarks. The last two are the small and the large memory stream."""
    microbenchmarks = [
        microbenchmark for name, microbenchmark in MICROBENCHMARKS.items() if name != "shuffles" or subgroup_size > 1
    ]
    workgroup_counts = [1 if microbenchmark.measures_latency else 8 * unit_count for microbenchmark in microbenchmarks]
    initial_times_us = timer(
        [
            microbenchmark.create_case(workgroup_count, 4)
            for microbenchmark, workgroup_count in zip(microbenchmarks, workgroup_counts, strict=True)
        ],
        0.02,
    )
    cases: list[BenchmarkCase] = []
    for microbenchmark, workgroup_count, time_us in zip(
        microbenchmarks, workgroup_counts, initial_times_us, strict=True
    ):
        if not time_us > 0:  # it failed to compile
            continue
        cases += [
            microbenchmark.create_case(
                workgroup_count,
                int(np.clip(16 * MICROBENCHMARK_TARGET_US / time_us, 16, MAX_MICROBENCHMARK_ITERATIONS)),
            ),
            microbenchmark.create_case(workgroup_count, 2),
        ]
    for threads in (32, 256):
        cases += [
            FMA_MICROBENCHMARK._replace(threads=threads).create_case(workgroup_count, 0)
            for workgroup_count in (1, 4 * unit_count, 128 * unit_count)
        ]
    bytes_per_workgroup = BANDWIDTH_MICROBENCHMARK.threads * STATEMENTS_PER_ITERATION * 16
    for stream_bytes in (STREAM_BYTES // 16, STREAM_BYTES // (1 if unit_count > 8 else 4)):
        cases.append(
            BANDWIDTH_MICROBENCHMARK._replace(data_bytes=stream_bytes).create_case(
                stream_bytes // bytes_per_workgroup, 1, memory_bytes=stream_bytes
            )
        )
    return _create_samples(cases, timer(cases, 0.3))
