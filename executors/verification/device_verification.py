"""Compares a device's kernels with NumPy, and excludes from its profile the variants, sizes and features that fail.

Each variant runs with its most demanding configs: those with every optional feature, and with the largest workgroup.
After a failure, configs with fewer features find the cause, and the most demanding configs that remain run next.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from cost_models.exclusions import Exclusion
from cost_models.profile import CostParameters, DeviceLimits, Profile
from executors.interface import Array
from executors.runtime.session import Session
from executors.verification.device_cases import DeviceCase, create_format_case, list_basic_cases, list_extended_cases
from executors.verification.differences import compute_relative_error
from executors.webgpu.device import Gpu
from executors.webgpu.errors import ShaderCompileError
from planner.assembly import assemble_plan
from planner.autotune.tuner import rank_candidates
from planner.compiler import CompileOptions, prepare_search
from planner.kernels.registry import VARIANTS
from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.plan.physical_plan import Plan
from planner.search.candidates import Candidate
from planner.search.hints import parse_hint
from specs.support.errors import UserError

OPTIONAL_FEATURES = ("int8", "f16", "subgroups")  # a failure that one of them causes excludes it from every variant
# The plans of the cases should compile quickly, and these costs select small tiles.
SMALL_TILE_COSTS = CostParameters(serial=1, launch=100)

CandidateKey = Callable[[Candidate], tuple[int, ...]]


class KernelCheck(NamedTuple):
    case_name: str
    variant: str
    settings: dict[str, int]
    failure: str | None


class ForcedPlan(NamedTuple):
    candidate: Candidate
    plan: Plan


def verify_device(gpu: Gpu, profile: Profile, is_thorough: bool = False) -> tuple[Profile, list[KernelCheck]]:
    """Return `profile` with an exclusion for each failure on `gpu`, and the result of each kernel that ran.

    `is_thorough` adds the extended cases, every applicable variant for each case, and each one's smallest config.
    """
    cases = [*list_basic_cases(), *(list_extended_cases() if is_thorough else ())]
    return _verify_cases(gpu, profile, cases, is_thorough)


def verify_formats(gpu: Gpu, profile: Profile, format_names: Iterable[str]) -> Profile:
    """Return `profile` with each quantized format of `format_names` verified, and excluded if it fails."""
    return _verify_cases(gpu, profile, list(map(create_format_case, format_names)), is_thorough=False)[0]


def _verify_cases(
    gpu: Gpu, profile: Profile, cases: Sequence[DeviceCase], is_thorough: bool
) -> tuple[Profile, list[KernelCheck]]:
    verifier = _Verifier(gpu, replace(profile, costs=SMALL_TILE_COSTS, timings={}), is_thorough)
    verifier.verify_cases(cases)
    format_names = profile.verified_formats | {case.scope for case in cases if case.scope in QUANT_FORMATS}
    return (
        replace(verifier.profile, costs=profile.costs, timings=profile.timings, verified_formats=format_names),
        verifier.checks,
    )


def plan_device_cases(
    cases: Iterable[DeviceCase], profile: Profile, is_thorough: bool
) -> dict[tuple[DeviceCase, str], list[ForcedPlan]]:
    """Return the plans to run, by case and variant name."""
    plans_by_case: dict[tuple[DeviceCase, str], list[ForcedPlan]] = {}
    for case, variant in product(cases, VARIANTS):
        is_covered = any((other.scope, name) == (case.scope, variant.name) for other, name in plans_by_case)
        is_needed = variant.kind is case.kind and (is_thorough or not is_covered)
        if is_needed and (forced_plans := _plan_extreme_configs(case, variant.name, profile, is_thorough)):
            plans_by_case[case, variant.name] = forced_plans
    return plans_by_case


def _plan_extreme_configs(case: DeviceCase, variant_name: str, profile: Profile, is_thorough: bool) -> list[ForcedPlan]:
    keys = [_rank_by_features, _rank_by_threads]
    if is_thorough and case.scope not in QUANT_FORMATS:
        keys.append(_rank_smallest_first)
    return _force_variant(case, variant_name, profile, keys)


def _list_optional_features(candidate: Candidate) -> list[str]:
    return list(filter(candidate.features.get, OPTIONAL_FEATURES))


def _get_thread_count(candidate: Candidate) -> int:
    return candidate.features["threads"]


def _estimate_code_size(candidate: Candidate) -> int:
    return max(stats.register_count for stats in candidate.dispatch_stats)


def _rank_by_features(candidate: Candidate) -> tuple[int, ...]:
    feature_count, has_merge = len(_list_optional_features(candidate)), len(candidate.dispatch_stats) > 1
    return feature_count, _get_thread_count(candidate), has_merge, -_estimate_code_size(candidate)


def _rank_by_threads(candidate: Candidate) -> tuple[int, ...]:
    return _get_thread_count(candidate), *_rank_by_features(candidate)


def _rank_smallest_first(candidate: Candidate) -> tuple[int, ...]:
    return len(_list_optional_features(candidate)), -_get_thread_count(candidate), -_estimate_code_size(candidate)


class _Verifier:
    def __init__(self, gpu: Gpu, profile: Profile, is_thorough: bool) -> None:
        self.profile = profile
        self.checks: list[KernelCheck] = []
        self._gpu = gpu
        self._is_thorough = is_thorough

    def verify_cases(self, cases: Iterable[DeviceCase]) -> None:
        initial_profile, plans_by_case = self.profile, plan_device_cases(cases, self.profile, self._is_thorough)
        plans = [plan for forced_plans in plans_by_case.values() for _, plan in forced_plans]
        with suppress(ShaderCompileError):  # compile in parallel; a failure recurs when its plan runs
            _pipelines = self._gpu.compile_shaders(
                dispatch.kernel.pipeline_key for plan in plans for dispatch in plan.dispatches
            )
        for (case, variant_name), forced_plans in plans_by_case.items():
            if self.profile is not initial_profile:
                forced_plans = _plan_extreme_configs(case, variant_name, self.profile, self._is_thorough)
            while exclusion := self._find_exclusion(case, forced_plans):
                self.profile = self.profile.add_exclusion(exclusion)
                forced_plans = _plan_extreme_configs(case, variant_name, self.profile, self._is_thorough)

    def _find_exclusion(self, case: DeviceCase, forced_plans: Iterable[ForcedPlan]) -> Exclusion | None:
        """Run `forced_plans`, and return the exclusion for the first failure."""
        for forced_plan in forced_plans:
            if (failure := self._run_plan(case, forced_plan)) and not case.is_advisory:
                return self._diagnose_failure(case, forced_plan.candidate, failure)
        return None

    def _diagnose_failure(self, case: DeviceCase, failed_candidate: Candidate, failure: str) -> Exclusion:
        """Return the exclusion for `failure`: the first feature that fails in the smallest workgroup, or else the
        size."""
        variant_name, thread_count = failed_candidate.variant.name, _get_thread_count(failed_candidate)
        scope = ((case.scope, 1),) if failed_candidate.features.get(case.scope) else ()
        features, has_passed = _list_optional_features(failed_candidate), False
        for enabled_count in range(len(features) + 1):
            disabled_features = [name for name in OPTIONAL_FEATURES if name not in features[:enabled_count]]
            profile = reduce(
                Profile.add_exclusion, (Exclusion("", "", ((name, 1),)) for name in disabled_features), self.profile
            )
            for forced_plan in _force_variant(case, variant_name, profile, [_rank_smallest_first]):
                if reason := self._run_plan(case, forced_plan):
                    if has_passed:
                        return Exclusion(f"{variant_name} {reason}", "", ((features[enabled_count - 1], 1),))
                    if scope and case.scope in QUANT_FORMATS:  # all variants share a format's code
                        return Exclusion(f"{variant_name} {reason}", "", scope)
                    return Exclusion(f"it {reason}", variant_name, scope)
                has_passed = True
        if thread_count > DeviceLimits().threads:  # other shaders of that size may need more registers than these cases
            return Exclusion(f"{variant_name} {failure}", "", (("threads", thread_count),))
        return Exclusion(f"it {failure}", variant_name, (*scope, ("threads", thread_count)))

    def _run_plan(self, case: DeviceCase, forced_plan: ForcedPlan) -> str | None:
        """Run `forced_plan` on `case`. Return a failure message to append to the variant name, or None."""
        candidate, plan = forced_plan
        try:
            (output,) = Session(self._gpu).create_executable(plan).submit(case.inputs).read_outputs().values()
            failure = _describe_difference(output, case.expected, case.tolerance)
        except ShaderCompileError as error:
            failure = error.summary
        self.checks.append(KernelCheck(case.name, candidate.variant.name, candidate.settings, failure))
        return failure


def _force_variant(
    case: DeviceCase, variant_name: str, profile: Profile, keys: Sequence[CandidateKey]
) -> list[ForcedPlan]:
    """Return a plan of `case` for each distinct config of the variant that maximizes one of `keys`, if it has any."""
    hints = (parse_hint(f"use({variant_name})"), parse_hint("use(int8=1)"))
    search, _ = prepare_search(case.graph, profile, CompileOptions(hints=hints))
    try:
        ranges = search.find_best_partition()
    except UserError:  # every kernel that can compute it is excluded
        return []
    for index, fusion_range in enumerate(ranges):
        if fusion_range.candidate.variant.name == variant_name:
            alternatives = rank_candidates(search, fusion_range)
            candidates = [other.candidate for other in alternatives if other.candidate.variant.name == variant_name]
            selected_candidates = {(best_candidate := max(candidates, key=key)).name: best_candidate for key in keys}
            return [
                ForcedPlan(
                    candidate,
                    assemble_plan(
                        search,
                        [*ranges[:index], fusion_range._replace(candidate=candidate), *ranges[index + 1 :]],
                        profile,
                    ),
                )
                for candidate in selected_candidates.values()
            ]
    return []


def _describe_difference(actual: Array, expected: Array, tolerance: float) -> str | None:
    if not actual.any():
        return "wrote no results"
    is_finite = np.isfinite(expected)
    if not np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True):
        return "lost an infinity or a NaN"
    error = compute_relative_error(actual, expected)
    return f"differed from NumPy by {error:.2g} of the largest value" if error > tolerance else None
