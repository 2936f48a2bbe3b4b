"""Partitions the linear schedule into kernels by dynamic programming.

best[end] = min over start of best[start] + the cheapest kernel for fusion_nodes[start:end]

Costs are cached by structure, so planning time depends mostly on the number of distinct layers. Searches share
their results, since a model's plans for other KV lengths or pipeline stages consist mostly of the same ranges.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from planner.fusion.groups import get_external_inputs
from planner.plan.target import Target
from planner.search.candidates import (
    HINT_VIOLATION_PENALTY_US,
    Candidate,
    CandidateQuery,
    Selection,
    apply_selection,
    enumerate_candidates,
    extract_selection,
    find_best_candidate,
)
from planner.search.schedule import LinearSchedule
from specs.support.errors import SpecError, UserError

PAIRWISE_MATERIALIZATION_PENALTY_US = 1e10  # below the hint violation penalty, and above any kernel's time
MAX_CACHED_SELECTIONS = 50_000

RangeKey = tuple[int, ...]

_selection_cache: dict[object, Selection | Literal[False]] = {}


class FusionRange(NamedTuple):
    start: int
    end: int
    candidate: Candidate  # may belong to an earlier range with the same structure


class FusionSearch:
    def __init__(self, schedule: LinearSchedule, target: Target, timings: Mapping[str, Sequence[float]]) -> None:
        self.schedule = schedule
        self.target = target
        self._timings: dict[str, dict[str, Sequence[float]]] = {}
        for key, times_us in timings.items():
            fingerprint, _, name = key.partition(" ")
            self._timings.setdefault(fingerprint, {})[name] = times_us
        self._fingerprints: dict[RangeKey, str] = {}
        # By structure: the best selection and the start of its range, or else a lower bound on the cost.
        self._best_selections: dict[RangeKey, tuple[Selection, int] | float] = {}
        self._best_candidates: dict[RangeKey, Candidate] = {}

    def get_range_key(self, start: int, end: int) -> RangeKey:
        return tuple(self.schedule.signatures[start:end])

    def get_timing_key(self, fusion_range: FusionRange) -> str:
        """Return the key of the stored timing of `fusion_range`: its fingerprint and its candidate's name."""
        return f"{self.get_fingerprint(fusion_range.start, fusion_range.end)} {fusion_range.candidate.name}"

    def get_fingerprint(self, start: int, end: int) -> str:
        if (key := self.get_range_key(start, end)) not in self._fingerprints:
            self._fingerprints[key] = self.schedule.compute_fingerprint(start, end, self.target.kv_length)
        return self._fingerprints[key]

    def _get_timings(self, start: int, end: int) -> Mapping[str, Sequence[float]]:
        return self._timings.get(self.get_fingerprint(start, end), {}) if self._timings else {}

    def build_query(self, start: int, end: int) -> CandidateQuery:
        schedule = self.schedule
        hints = schedule.get_kernel_hints(start, end)
        return CandidateQuery(
            schedule.fusion_nodes[start:end],
            schedule.get_outputs(start, end),
            self.target,
            self._get_timings(start, end),
            hints,
            [
                exclusion
                for exclusion in self.target.exclusions
                if not exclusion.fingerprint or exclusion.fingerprint == self.get_fingerprint(start, end)
            ],
        )

    def get_best_candidate(self, start: int, end: int) -> Candidate | None:
        """Return the cheapest candidate for a range, or None if no kernel can compute it."""
        key = self.get_range_key(start, end)
        if key not in self._best_candidates and (best_selection := self._get_best_selection(start, end, math.inf)):
            selection, first_start = best_selection
            query = self.build_query(first_start, first_start + end - start)
            self._best_candidates[key] = apply_selection(query, selection)
        return self._best_candidates.get(key)

    def _get_best_selection(self, start: int, end: int, cost_limit: float) -> tuple[Selection, int] | None:
        """Return the entry of `_best_selections`. The result may be None if no cost is less than `cost_limit`."""
        key = self.get_range_key(start, end)
        entry = self._best_selections.get(key, 0.0)
        if isinstance(entry, float) and entry < cost_limit:
            cost_limit *= 1.02  # the next layer queries with nearly the same limit
            selection = self._find_best_selection(start, end, cost_limit)
            entry = self._best_selections[key] = (selection, start) if selection else cost_limit
        return None if isinstance(entry, float) else entry

    def _find_best_selection(self, start: int, end: int, cost_limit: float) -> Selection | None:
        """Search a range, unless any `FusionSearch` has run the same search.

        The cache key includes `cost_limit`, up to rounding errors: pruning is heuristic, so it can affect the result.
        """
        query = self.build_query(start, end)
        target = self.target if self.schedule.depends_on_kv_length(start, end) else self.target._replace(kv_length=0)
        timings = tuple((name, *times_us) for name, times_us in query.timings.items())
        input_ops = tuple([node.op for node in get_external_inputs(query.fusion_nodes)])
        key = (self.get_range_key(start, end), input_ops, target, tuple(query.hints), timings, f"{cost_limit:.8e}")
        if (selection := _selection_cache.get(key)) is None:
            if len(_selection_cache) > MAX_CACHED_SELECTIONS:
                _selection_cache.clear()
            candidate = find_best_candidate(query, cost_limit)
            selection = _selection_cache[key] = extract_selection(candidate) if candidate else False
        return selection or None

    def find_best_partition(self) -> list[FusionRange]:
        """Return the cheapest partition. A fully measured one takes precedence over a lower estimate."""
        if (
            self._timings
            and not self.schedule.hints
            and (measured_ranges := self._find_cheapest_partition(only_measured=True))
        ):
            return measured_ranges
        return self._find_cheapest_partition(only_measured=False)

    def _find_cheapest_partition(self, only_measured: bool) -> list[FusionRange]:
        """Return the cheapest partition. With `only_measured`, use only timed ranges, and return [] if none exists."""
        schedule = self.schedule
        costs = [0.0] + [math.inf] * len(schedule.fusion_nodes)
        last_starts = [0] * len(costs)
        min_kernel_cost = 0 if self._timings else self.target.costs.launch
        for end in range(1, len(costs)):
            for start in schedule.get_range_starts(end):
                prefix_cost = costs[start] + (
                    HINT_VIOLATION_PENALTY_US * len(schedule.find_violated_fusion_hints(start, end))
                    if schedule.hints
                    else 0
                )
                prefix_cost += (
                    PAIRWISE_MATERIALIZATION_PENALTY_US * schedule.count_materialized_pairwise(start, end)
                    if schedule.pairwise_indices
                    else 0
                )
                if prefix_cost + min_kernel_cost >= costs[end] or (only_measured and not self._get_timings(start, end)):
                    continue
                best_selection = self._get_best_selection(start, end, costs[end] - prefix_cost)
                if best_selection and (cost := prefix_cost + best_selection[0].cost) < costs[end]:
                    costs[end], last_starts[end] = cost, start
        if costs[-1] == math.inf:
            if only_measured:
                return []
            raise self._create_no_kernel_error(max(index for index, cost in enumerate(costs) if cost < math.inf))
        fusion_ranges, end = [], len(schedule.fusion_nodes)
        while end and (candidate := self.get_best_candidate(start := last_starts[end], end)):
            fusion_ranges.append(FusionRange(start, end, candidate))
            end = start
        return fusion_ranges[::-1]

    def find_alternative_ranges(self, margin: float) -> list[FusionRange]:
        """Return the ranges whose best partition exceeds the optimum by at most `margin` times the range's cost."""
        node_count = len(self.schedule.fusion_nodes)
        fusion_ranges = [
            FusionRange(start, end, candidate)
            for end in range(1, node_count + 1)
            for start in self.schedule.get_range_starts(end)
            if (candidate := self.get_best_candidate(start, end))
        ]
        prefix_costs, suffix_costs = [0.0] + [math.inf] * node_count, [math.inf] * node_count + [0.0]
        for start, end, candidate in fusion_ranges:
            prefix_costs[end] = min(prefix_costs[end], prefix_costs[start] + candidate.cost)
        for start, end, candidate in reversed(fusion_ranges):
            suffix_costs[start] = min(suffix_costs[start], candidate.cost + suffix_costs[end])
        regrets = [
            (
                prefix_costs[fusion_range.start]
                + fusion_range.candidate.cost
                + suffix_costs[fusion_range.end]
                - suffix_costs[0],
                fusion_range,
            )
            for fusion_range in fusion_ranges
        ]
        return [
            fusion_range
            for regret, fusion_range in sorted(regrets, key=lambda entry: entry[0])
            if regret <= margin * fusion_range.candidate.cost
        ]

    def _create_no_kernel_error(self, index: int) -> UserError:
        node = self.schedule.fusion_nodes[index].node
        reasons = "; ".join(
            dict.fromkeys(rejection.reason for rejection in enumerate_candidates(self.build_query(index, index + 1))[1])
        )
        cause = f"no kernel can compute this {node.op} of {node.type} on this device: {reasons}. Use smaller sizes."
        debug_info = self.schedule.graph.debug_info.get(node)
        return SpecError(cause, debug_info.location) if debug_info else UserError(cause)
