"""Time every candidate kernel of the benchmark's workloads, and store the timings.

    python -m benchmarks.timings benchmarks/data/h100.json.gz

`benchmarks.score` evaluates the cost model against them, without a device.
"""

import argparse
import gzip
import json
import tempfile
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.support import workloads
from cost_models.profile import Profile
from cost_models.store import serialize_profile
from executors.profiling.kernel_timer import KernelTimer
from gpuplan.runtime.devices import open_device
from planner.autotune import calibration_workloads, tuner
from planner.autotune.benchmark_case import BenchmarkCase
from planner.autotune.calibration import CALIBRATION_SECONDS, measure_costs
from planner.compiler import CompileOptions, prepare_search
from planner.search.partitioner import FusionRange, FusionSearch

TIMING_BATCH_SIZE = 200
RETIMED_CANDIDATE_COUNT = 10
SOFTWARE_ROUND_COUNT = 32
CANDIDATES_PER_ALTERNATIVE = 3  # per fusion range that only an alternative partition uses
MAX_ALTERNATIVE_COUNT = 120  # maximum number of such ranges, lowest cost difference first
MIN_TIME_FRACTION = 0.005  # a range below this fraction of the plan's time is treated as an alternative


def create_workload_factories(directory: Path, is_software: bool) -> dict[str, workloads.WorkloadFactory]:
    steps = (*workloads.get_model_steps(is_software), *workloads.HELD_OUT_STEPS[is_software])
    model_factories: dict[str, workloads.WorkloadFactory] = {
        step.name: partial(workloads.create_model_workload, directory, step) for step in steps
    }
    return model_factories | workloads.create_operator_factories(directory, is_software)


def enumerate_candidate_sets(search: FusionSearch, max_candidates: int | None = None) -> Iterator[list[FusionRange]]:
    """Yield the candidates to time for each fusion range.

    With `max_candidates`, a third are those with the lowest estimates, and the rest are sampled by a hash of their
    keys.
    """
    partition = search.find_best_partition()
    total_cost = sum(fusion_range.candidate.cost for fusion_range in partition)
    time_fractions: dict[str, float] = {}
    for fusion_range in partition:
        fingerprint = search.get_fingerprint(fusion_range.start, fusion_range.end)
        time_fractions[fingerprint] = time_fractions.get(fingerprint, 0) + fusion_range.candidate.cost / total_cost
    alternatives = tuner.deduplicate_ranges(search, search.find_alternative_ranges(tuner.ALTERNATIVE_MARGIN))[
        :MAX_ALTERNATIVE_COUNT
    ]
    for fusion_range in tuner.deduplicate_ranges(search, [*partition, *alternatives]):
        is_significant = (
            time_fractions.get(search.get_fingerprint(fusion_range.start, fusion_range.end), 0) >= MIN_TIME_FRACTION
        )
        candidates = tuner.rank_candidates(search, fusion_range)[
            : None if is_significant else CANDIDATES_PER_ALTERNATIVE
        ]
        if max_candidates and len(candidates) > max_candidates:
            remaining_candidates = sorted(
                candidates[max_candidates // 3 :],
                key=lambda candidate: zlib.crc32(search.get_timing_key(candidate).encode()),
            )
            candidates = [*candidates[: max_candidates // 3], *remaining_candidates][:max_candidates]
        yield candidates


def round_timings(cases: Sequence[BenchmarkCase], times_us: Sequence[float]) -> dict[str, float]:
    """Return `times_us` by case name, rounded to the stored precision."""
    return {case.name: float(f"{time_us:.4g}") for case, time_us in zip(cases, times_us, strict=True)}


class RecordingTimer:
    """A timer that records each case's first timing and returns it on later calls."""

    def __init__(self, timer: KernelTimer) -> None:
        self._timer = timer
        self.times: dict[str, float] = {}

    def __call__(self, cases: Sequence[BenchmarkCase], min_duration_seconds: float) -> list[float]:
        times_us = [float(f"{time_us:.4g}") for time_us in self._timer(cases, min_duration_seconds)]
        return [self.times.setdefault(case.name, time_us) for case, time_us in zip(cases, times_us, strict=True)]


def create_benchmark_cases(
    workload_name: str, profile: Profile, is_software: bool, max_candidates: int | None
) -> list[BenchmarkCase]:
    with tempfile.TemporaryDirectory() as directory:
        workload = create_workload_factories(Path(directory), is_software)[workload_name]()
    search, _ = prepare_search(workload.graph, profile, CompileOptions(kv_length=workload.kv_length))
    fusion_ranges = tuner.deduplicate_ranges(
        search,
        [
            fusion_range
            for candidates in enumerate_candidate_sets(search, max_candidates)
            for fusion_range in candidates
        ],
    )
    return [
        tuner.create_benchmark_case(search, fusion_range, profile, workload.fixed_inputs)
        for fusion_range in fusion_ranges
    ]


def measure_interleaved(cases: Sequence[BenchmarkCase], timer: KernelTimer) -> dict[str, Any]:
    """Return the `times` and `repeats` of `cases`, timed in the same rounds: a shared CPU's speed drifts by 50%."""
    repeated_cases = cases[:: max(1, len(cases) // 4)]
    all_times = timer([*cases, *repeated_cases], 1, SOFTWARE_ROUND_COUNT)
    times_us = round_timings(cases, all_times[: len(cases)])
    repeated_times = zip(repeated_cases, all_times[len(cases) :], strict=True)
    return {"times": times_us, "repeats": [round(time_us / times_us[case.name], 4) for case, time_us in repeated_times]}


def measure_in_batches(cases: Sequence[BenchmarkCase], timer: KernelTimer) -> dict[str, Any]:
    """Return the `times` and `repeats` of `cases`, timed in batches. Each batch repeats its first case."""
    times_us: dict[str, float] = {}
    repeat_ratios = []
    for start in range(0, len(cases), TIMING_BATCH_SIZE):
        batch = cases[start : start + TIMING_BATCH_SIZE]
        *batch_times, repeated_us = timer([*batch, batch[0]], 0.05)
        times_us |= round_timings(batch, batch_times)
        repeat_ratios.append(round(repeated_us / batch_times[0], 4))
    # The minimum of many noisy timings is biased low, so retime the fastest candidates of each fusion range.
    cases_by_range: dict[str, list[BenchmarkCase]] = {}
    for case in sorted(cases, key=lambda case: times_us[case.name]):
        cases_by_range.setdefault(case.name.partition(" ")[0], []).append(case)
    if fastest_cases := [
        case
        for range_cases in cases_by_range.values()
        if len(range_cases) > RETIMED_CANDIDATE_COUNT
        for case in range_cases[:RETIMED_CANDIDATE_COUNT]
    ]:
        times_us |= round_timings(fastest_cases, timer(fastest_cases, 0.1))
    return {"times": times_us, "repeats": repeat_ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--only", nargs="+", default=[""], help="only workloads whose name contains one of these")
    parser.add_argument(
        "--calibration-cases",
        type=int,
        default=1000,
        help="extra kernels to time, which a later calibration may select",
    )
    parser.add_argument("--retime", metavar="VARIANT", help="keep the timings of all other variants")
    parser.add_argument("--most", dest="max_candidates", type=int, help="the limit per fusion range")
    arguments = parser.parse_args()
    device = open_device(arguments.device)
    if device is None:
        parser.error("this benchmark requires a GPU adapter")
    timer, is_software = KernelTimer(device.gpu), device.gpu.adapter.adapter_type == "CPU"
    recorder = RecordingTimer(timer)
    profile = measure_costs(device.profile, recorder, time.perf_counter() + CALIBRATION_SECONDS)
    previous_data = json.loads(gzip.decompress(arguments.output.read_bytes())) if arguments.retime else {}

    def update_timings(previous_timings: Mapping[str, Any], cases: Sequence[BenchmarkCase]) -> dict[str, Any]:
        retained_times = {
            name: time_us
            for name, time_us in previous_timings.get("times", {}).items()
            if f" {arguments.retime} " not in name
        }
        new_timings = (measure_interleaved if is_software else measure_in_batches)(
            [case for case in cases if case.name not in retained_times], timer
        )
        return {
            "times": retained_times | new_timings["times"],
            "repeats": previous_timings.get("repeats", []) + new_timings["repeats"],
        }

    extra_cases = list(islice(calibration_workloads.generate_calibration_cases(profile), arguments.calibration_cases))
    calibration = recorder.times | update_timings({"times": previous_data.get("calibration", {})}, extra_cases)["times"]
    timing_data = {
        "profile": json.loads(serialize_profile(profile)),
        "software": is_software,
        "calibration": calibration,
        "cases": previous_data.get("cases", {}),
    }
    workload_names = [
        name
        for name in create_workload_factories(Path(), is_software)
        if any(substring in name for substring in arguments.only)
    ]
    # Build all cases before timing starts, to avoid interference.
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        case_lists = list(
            pool.map(
                partial(
                    create_benchmark_cases,
                    profile=profile,
                    is_software=is_software,
                    max_candidates=arguments.max_candidates,
                ),
                workload_names,
            )
        )
    for name, cases in zip(workload_names, case_lists, strict=True):
        start_time = time.perf_counter()
        timing_data["cases"][name] = update_timings(timing_data["cases"].get(name, {}), cases)
        print(f"{name}: {len(cases)} kernels in {time.perf_counter() - start_time:.0f} s", flush=True)
        arguments.output.write_bytes(gzip.compress(json.dumps(timing_data).encode(), mtime=0))


if __name__ == "__main__":
    main()
