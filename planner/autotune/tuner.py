"""Times the most promising kernels of a plan, so that later plans use their measured times."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cost_models.profile import Profile
from planner.assembly import assemble_plan
from planner.autotune.benchmark_case import BenchmarkCase, BenchmarkTimer
from planner.compiler import CompileOptions, prepare_search
from planner.search.candidates import HINT_VIOLATION_PENALTY_US, enumerate_candidates
from planner.search.partitioner import FusionRange, FusionSearch
from specs.ir.graph import Graph

Timings = dict[str, Sequence[float]]

MAX_TIMING_BATCH_SIZE = 256  # candidates that are timed together, after one warm-up
BATCH_GROWTH_FACTOR = 2  # the maximum batch size, as a multiple of the number of kernels timed so far
ROUND_SECONDS = 0.1
ALTERNATIVE_MARGIN = 0.1  # another fusion range is timed if its estimate is within this fraction of what it replaces
ALTERNATIVE_WEIGHT = 0.25  # the priority of an alternative range, relative to a range of the untuned plan
RETIMED_CANDIDATE_COUNT = 4
COMPILE_FAILURE_US = 1e9  # the time that is stored for a kernel that fails to compile


class TuningResult(NamedTuple):
    timed_count: int
    untuned_us: float  # the measured time of the plan that the estimates alone select
    tuned_us: float
    is_exhaustive: bool  # whether every candidate was timed


def create_benchmark_case(
    search: FusionSearch, fusion_range: FusionRange, profile: Profile, inputs: Mapping[str, Any]
) -> BenchmarkCase:
    """Return the case that times the candidate of `fusion_range`, named by its timing key."""
    return BenchmarkCase.from_plan(
        search.get_timing_key(fusion_range), assemble_plan(search, [fusion_range], profile), inputs
    )


def deduplicate_ranges(search: FusionSearch, fusion_ranges: Sequence[FusionRange]) -> list[FusionRange]:
    """Return the first of `fusion_ranges` for each timing key."""
    return list(
        {search.get_timing_key(fusion_range): fusion_range for fusion_range in reversed(fusion_ranges)}.values()
    )[::-1]


def rank_candidates(search: FusionSearch, fusion_range: FusionRange) -> list[FusionRange]:
    """Return `fusion_range` with each candidate that violates the fewest hints, by ascending cost."""
    candidates = enumerate_candidates(search.build_query(fusion_range.start, fusion_range.end))[0]
    return [
        fusion_range._replace(candidate=candidate)
        for candidate in candidates
        if candidate.cost - candidates[0].cost < HINT_VIOLATION_PENALTY_US / 2
    ]


def apportion_time(fusion_range: FusionRange, time_us: float) -> Sequence[float]:
    """Split the measured `time_us` among the dispatches of `fusion_range` in proportion to their estimates."""
    return [
        time_us * estimate_us / sum(fusion_range.candidate.dispatch_times_us)
        for estimate_us in fusion_range.candidate.dispatch_times_us
    ]


def tune_kernels(
    graph: Graph,
    profile: Profile,
    options: CompileOptions,
    inputs: Mapping[str, Any],
    timer: BenchmarkTimer,
    budget_seconds: float,
    save_timings: Callable[[Timings], None],
    clock: Callable[[], float] = time.perf_counter,
) -> TuningResult:
    """Time candidate kernels of `graph` for about `budget_seconds`, and pass each batch to `save_timings`.

    `inputs` has the inputs whose values determine the amount of work.
    """
    deadline = clock() + budget_seconds
    search, _ = prepare_search(graph, replace(profile, timings={}), options)
    untuned_ranges = search.find_best_partition()
    timings: Timings = {}

    def time_ranges(fusion_ranges: Sequence[FusionRange], duration_seconds: float) -> None:
        fusion_ranges = deduplicate_ranges(search, fusion_ranges)
        times_us = timer(
            [create_benchmark_case(search, fusion_range, profile, inputs) for fusion_range in fusion_ranges],
            duration_seconds,
        )
        batch = {
            search.get_timing_key(fusion_range): apportion_time(
                fusion_range, COMPILE_FAILURE_US if math.isnan(time_us) else time_us
            )
            for fusion_range, time_us in zip(fusion_ranges, times_us, strict=True)
        }
        timings.update(batch)
        save_timings(batch)

    def get_measured_us(fusion_range: FusionRange) -> float:
        return sum(timings[search.get_timing_key(fusion_range)])

    if not untuned_ranges:
        return TuningResult(0, 0, 0, is_exhaustive=True)
    pending_ranges = _order_candidates(search, untuned_ranges)
    start_time = clock()
    time_ranges(untuned_ranges, ROUND_SECONDS)
    timed_ranges: dict[object, list[FusionRange]] = {}
    is_exhaustive = False

    def estimate_remaining_count() -> float:
        """Return how many more kernels fit before the deadline. Retiming needs no compilation, so it counts half."""
        retimed_count = sum(min(len(alternatives), RETIMED_CANDIDATE_COUNT) for alternatives in timed_ranges.values())
        return (deadline - clock()) * len(timings) / (clock() - start_time) - retimed_count / 2

    # Batches start small, because the first kernels were in the driver's cache and later ones may compile slowly.
    while (
        not is_exhaustive
        and (
            batch_size := int(
                min(MAX_TIMING_BATCH_SIZE, BATCH_GROWTH_FACTOR * len(timings), estimate_remaining_count())
            )
        )
        >= 1
    ):
        batch = [fusion_range for _, fusion_range in zip(range(batch_size), pending_ranges, strict=False)]
        is_exhaustive = len(batch) < batch_size
        for fusion_range in batch:
            timed_ranges.setdefault(search.get_range_key(fusion_range.start, fusion_range.end), []).append(fusion_range)
        if batch:
            time_ranges(batch, ROUND_SECONDS)
    # Retime the fastest together: batches were timed separately, and the minimum of noisy timings is biased low.
    ranked_ranges = [sorted(alternatives, key=get_measured_us) for alternatives in timed_ranges.values()]
    time_ranges(
        [
            *untuned_ranges,
            *(
                fusion_range
                for alternatives in ranked_ranges
                for fusion_range in alternatives[:RETIMED_CANDIDATE_COUNT]
            ),
        ],
        3 * ROUND_SECONDS,
    )
    for alternatives in ranked_ranges:
        best_us = min(map(get_measured_us, alternatives[:RETIMED_CANDIDATE_COUNT]))
        if outliers := [
            fusion_range
            for fusion_range in alternatives[RETIMED_CANDIDATE_COUNT:]
            if get_measured_us(fusion_range) < best_us
        ]:
            clamped_timings = {
                search.get_timing_key(fusion_range): apportion_time(fusion_range, best_us * 1.001)
                for fusion_range in outliers
            }
            timings.update(clamped_timings)
            save_timings(clamped_timings)
    tuned_ranges = FusionSearch(search.schedule, search.target, timings).find_best_partition()
    return TuningResult(
        len(timings),
        sum(map(get_measured_us, untuned_ranges)),
        sum(sum(fusion_range.candidate.dispatch_times_us) for fusion_range in tuned_ranges),
        is_exhaustive,
    )


def _order_candidates(search: FusionSearch, untuned_ranges: Sequence[FusionRange]) -> Iterator[FusionRange]:
    """Return the candidates of `untuned_ranges` and their alternatives in timing order, favoring slower ranges."""
    priorities: dict[object, float] = {}
    ranges_by_key: dict[object, FusionRange] = {}
    for priority_factor, fusion_ranges in (
        (1, untuned_ranges),
        (ALTERNATIVE_WEIGHT, search.find_alternative_ranges(ALTERNATIVE_MARGIN)),
    ):
        known_keys = set(priorities)
        for fusion_range in fusion_ranges:
            if (key := search.get_range_key(fusion_range.start, fusion_range.end)) not in known_keys:
                priorities[key] = priorities.get(key, 0) + priority_factor * sum(
                    fusion_range.candidate.dispatch_times_us
                )
                ranges_by_key.setdefault(key, fusion_range)
    prioritized_ranges = [
        ((rank + 0.5) / priorities[key] ** 0.5, fusion_range)
        for key, base_range in ranges_by_key.items()
        for rank, fusion_range in enumerate(rank_candidates(search, base_range))
    ]
    return (fusion_range for _, fusion_range in sorted(prioritized_ranges, key=lambda item: item[0]))
