"""Evaluate the cost model against stored timings, without a device.

    python -m benchmarks.score benchmarks/data/h100.json.gz

It calibrates from the stored calibration timings, selects among the timed candidates by estimated cost, and compares
that selection with the fastest one. It evaluates the selection of `tune` in the same way.
"""

import argparse
import gzip
import json
import math
import random
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support import workloads
from benchmarks.timings import create_workload_factories
from cost_models.profile import MEASURED_FIELDS, CostParameters, Profile
from cost_models.regression import TimingSample, fit_costs
from cost_models.store import parse_profile, serialize_profile
from gpuplan.diagnostics.workload import Workload
from planner.autotune import calibration_workloads, tuner
from planner.autotune.benchmark_case import BenchmarkCase, BenchmarkTimer
from planner.autotune.calibration import measure_costs, run_microbenchmarks
from planner.compiler import CompileOptions, prepare_search
from planner.search.partitioner import FusionRange, FusionSearch

MAX_FIT_TIME_RATIO = 1.8  # relative to the fastest candidate; slower kernels are excluded from the fit
TUNING_SECONDS = 30
SECONDS_PER_KERNEL = 0.1  # simulated duration of each measurement when replaying `tune`
MISSING_TIMING_US = 1e9


class WorkloadScore(NamedTuple):
    candidate_count: int
    chosen_us: float
    tuned_us: float
    best_us: float
    estimated_us: float
    kernel_regrets: list[float]  # each selected kernel's time divided by the best time for its fusion range
    kernel_errors: list[float]


def _create_replay_timer(timing_data: Mapping[str, Any]) -> BenchmarkTimer:
    """Return a timer that replays stored calibration timings. Missing ones are NaN, which calibration skips."""
    return lambda cases, min_duration_seconds: [timing_data["calibration"].get(case.name, math.nan) for case in cases]


def recalibrate_profile(timing_data: Mapping[str, Any]) -> Profile:
    """Return the profile of `timing_data`, with its costs refitted to the stored calibration timings."""
    # Reset the costs, because the cost model may have new parameters.
    stored_profile = timing_data["profile"] | {"costs": CostParameters()._asdict()}
    return measure_costs(parse_profile(json.dumps(stored_profile)), _create_replay_timer(timing_data), math.inf)


def find_timed_kernels(search: FusionSearch, times_us: Mapping[str, float]) -> dict[str, FusionRange]:
    """Return the candidates of `search` that have an entry in `times_us`, by timing key."""
    fingerprints = {key.partition(" ")[0] for key in times_us}
    kernels: dict[str, FusionRange] = {}
    for end in range(1, len(search.schedule.fusion_nodes) + 1):
        for start in search.schedule.get_range_starts(end):
            if (fingerprint := search.get_fingerprint(start, end)) in fingerprints and (
                candidate := search.get_best_candidate(start, end)
            ):
                fingerprints.remove(fingerprint)
                kernels |= {
                    search.get_timing_key(fusion_range): fusion_range
                    for fusion_range in tuner.rank_candidates(search, FusionRange(start, end, candidate))
                }
    return {key: fusion_range for key, fusion_range in kernels.items() if key in times_us}


def replay_tuning(
    workload: Workload, profile: Profile, times_us: Mapping[str, float], noise_ratios: Sequence[float]
) -> tuner.Timings:
    """Return the tuner's timings when it replays `times_us`, each multiplied by a random one of `noise_ratios`."""
    rng, timed_count = random.Random(0), 0
    timings: tuner.Timings = {}

    def time_cases(cases: Sequence[BenchmarkCase], min_duration_seconds: float) -> list[float]:
        nonlocal timed_count
        timed_count += len(cases)
        return [times_us.get(case.name, MISSING_TIMING_US) * rng.choice(noise_ratios) for case in cases]

    options, clock = CompileOptions(kv_length=workload.kv_length), lambda: timed_count * SECONDS_PER_KERNEL
    tuner.tune_kernels(
        workload.graph, profile, options, workload.fixed_inputs, time_cases, TUNING_SECONDS, timings.update, clock
    )
    return {key: timing for key, timing in timings.items() if key in times_us}


def score_workload(
    workload: Workload, profile: Profile, times_us: Mapping[str, float], noise_ratios: Sequence[float]
) -> WorkloadScore:
    """Return the times of the plans that the cost model and the tuner select, and of the fastest measured plan."""
    search, _ = prepare_search(workload.graph, profile, CompileOptions(kv_length=workload.kv_length))
    kernels = find_timed_kernels(search, times_us)

    def select_kernels(timings: tuner.Timings) -> list[str]:
        return [
            search.get_timing_key(fusion_range)
            for fusion_range in FusionSearch(search.schedule, search.target, timings).find_best_partition()
        ]

    estimated_best_keys = select_kernels(
        {key: fusion_range.candidate.dispatch_times_us for key, fusion_range in kernels.items()}
    )
    if untimed_keys := set(estimated_best_keys) - kernels.keys():
        sys.exit(f"{workload.title} has no timing of the kernel {min(untimed_keys)}; rerun benchmarks.timings")
    measured_timings = {key: tuner.apportion_time(fusion_range, times_us[key]) for key, fusion_range in kernels.items()}
    measured_best_keys = select_kernels(measured_timings)
    # `tune` starts from the untuned plan, here the selection among the timed kernels.
    tuned_keys = select_kernels(
        {key: measured_timings[key] for key in estimated_best_keys}
        | replay_tuning(workload, profile, times_us, noise_ratios)
    )
    best_times: dict[str, float] = {}
    for key in kernels:
        fingerprint = key.partition(" ")[0]
        best_times[fingerprint] = min(times_us[key], best_times.get(fingerprint, math.inf))
    return WorkloadScore(
        len(kernels),
        sum(times_us[key] for key in estimated_best_keys),
        sum(times_us[key] for key in tuned_keys),
        sum(times_us[key] for key in measured_best_keys),
        sum(kernels[key].candidate.cost for key in estimated_best_keys),
        [times_us[key] / best_times[key.partition(" ")[0]] for key in set(estimated_best_keys)],
        [abs(kernels[key].candidate.cost / times_us[key] - 1) for key in set(estimated_best_keys)],
    )


def fit_profile(timing_data: Mapping[str, Any], directory: Path) -> Profile:
    """Fit a bundled profile to the calibration and model timings, excluding the single-operator workloads."""
    profile = recalibrate_profile(timing_data)
    searches = [
        (search, timing_data["calibration"]) for search, _ in calibration_workloads.build_calibration_workloads(profile)
    ]
    for step in workloads.get_model_steps(timing_data["software"]):
        workload = workloads.create_model_workload(directory, step)
        searches.append(
            (
                prepare_search(workload.graph, profile, CompileOptions(kv_length=workload.kv_length))[0],
                timing_data["cases"][step.name]["times"],
            )
        )
    # A software device has too few timings to determine all parameters, so add its microbenchmarks.
    samples = (
        run_microbenchmarks(_create_replay_timer(timing_data), int(profile.costs.units), profile.subgroup)
        if timing_data["software"]
        else []
    )
    for search, times_us in searches:
        search_samples = [
            TimingSample(fusion_range.candidate.dispatch_stats, times_us[key], key.partition(" ")[0])
            for key, fusion_range in find_timed_kernels(search, times_us).items()
        ]
        best_times = {
            sample.group_key: sample.measured_us
            for sample in sorted(search_samples, key=lambda sample: -sample.measured_us)
        }
        samples += [
            sample
            for sample in search_samples
            if sample.measured_us < MAX_FIT_TIME_RATIO * best_times[sample.group_key]
        ]
    return replace(
        profile, costs=fit_costs(samples, profile.costs, MEASURED_FIELDS, regularization=0.05, max_iterations=100)
    )


def format_summary(title: str, scores: Sequence[WorkloadScore]) -> str:
    regret = statistics.geometric_mean(score.chosen_us / score.best_us for score in scores) - 1
    tuned_ratios = [score.tuned_us / score.best_us for score in scores]
    kernel_errors = [error for score in scores for error in score.kernel_errors]
    plan_errors = [abs(score.estimated_us / score.chosen_us - 1) for score in scores]
    return (
        f"{title} ({len(scores)}): regret {regret:.1%} by geometric mean, worst step "
        f"{max(max(score.kernel_regrets) for score in scores):.2f}x; "
        f"tuned {statistics.geometric_mean(tuned_ratios) - 1:.1%} (at most {max(tuned_ratios) - 1:.1%}); "
        f"median error of a step {statistics.median(kernel_errors):.1%}, "
        f"of a whole plan {statistics.median(plan_errors):.1%} (at most {max(plan_errors):.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("timings", type=Path)
    parser.add_argument("--write-profile", type=Path, metavar="FILE", help="only fit a profile to bundle")
    arguments = parser.parse_args()
    timing_data = json.loads(gzip.decompress(arguments.timings.read_bytes()))
    if arguments.write_profile:
        with tempfile.TemporaryDirectory() as directory:
            arguments.write_profile.write_text(
                serialize_profile(fit_profile(timing_data, Path(directory))), encoding="utf-8"
            )
        return
    profile = recalibrate_profile(timing_data)
    print(f"{profile.name}\n\n| Workload | Kernels | Chosen µs | Best µs | Regret | Worst step | Tuned | Estimate |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    noise_ratios = [ratio for case in timing_data["cases"].values() for ratio in case["repeats"]]
    scores_by_is_model: dict[bool, list[WorkloadScore]] = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, create_workload in create_workload_factories(Path(directory), timing_data["software"]).items():
            if name in timing_data["cases"]:
                score = score_workload(
                    workload := create_workload(), profile, timing_data["cases"][name]["times"], noise_ratios
                )
                scores_by_is_model.setdefault(len(workload.graph.list_nodes()) > 100, []).append(score)
                print(
                    f"| {name} | {score.candidate_count} | {score.chosen_us:,.1f} | {score.best_us:,.1f} "
                    f"| {score.chosen_us / score.best_us - 1:.1%} | {max(score.kernel_regrets):.2f}x "
                    f"| {score.tuned_us / score.best_us - 1:.1%} | {score.estimated_us / score.chosen_us - 1:+.0%} |",
                    flush=True,
                )
    print()
    for is_model, group_scores in scores_by_is_model.items():
        print(format_summary("Models" if is_model else "Operators", group_scores))
    deviations = sorted(abs(ratio - 1) for ratio in noise_ratios)
    print(f"Repeat-measurement noise: median {statistics.median(deviations):.1%}, maximum {deviations[-1]:.1%}")


if __name__ == "__main__":
    main()
