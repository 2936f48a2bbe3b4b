"""Enumerates the kernel candidates for one fusion range, each with its estimated time."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cost_models.estimator import estimate_cost
from cost_models.exclusions import Exclusion
from cost_models.kernel_stats import KernelStats
from cost_models.profile import DeviceLimits
from planner.fusion.groups import FusionGroup, GroupKind, build_fusion_group, count_bindings
from planner.fusion.nodes import FusionNode
from planner.kernels.registry import VARIANTS
from planner.kernels.variant import MAX_ITERATIONS, KernelVariant
from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.layouts.storage import get_storage_format
from planner.plan.errors import UnsupportedConfigError
from planner.plan.physical_plan import Rejection
from planner.plan.target import Target
from planner.search.hints import Hint
from specs.ir.graph import Node
from specs.ir.opcodes import Op

HINT_VIOLATION_PENALTY_US = 1e12  # makes the search minimize hint violations first, and time second
# Configs are ordered by their lower bound; the search stops after this many without an improvement.
MAX_NON_IMPROVING_CONFIGS = 16
# FXC takes minutes for a few kernels with 1,000 to 2,000 unrolled instructions. With such a compiler, a kernel's
# cost is multiplied by the square of its size relative to this one.
MAX_QUICKLY_COMPILED_INSTRUCTIONS = 400


class Candidate(NamedTuple):
    cost: float  # the total time, with the penalties for slow compilation and for violated hints
    dispatch_times_us: tuple[float, ...]
    is_measured: bool
    variant: KernelVariant
    config: Any
    dispatch_stats: tuple[KernelStats, ...]
    group: FusionGroup

    @property
    def settings(self) -> dict[str, int]:
        return get_config_settings(self.group, self.config)

    @property
    def name(self) -> str:
        return _format_candidate_name(self.variant, self.settings)

    @property
    def features(self) -> dict[str, int]:
        """The features that an `Exclusion` refers to."""
        settings = self.settings
        format_names = QUANT_FORMATS.keys() & map(get_storage_format, self.group.inputs)
        return {
            **settings,
            **dict.fromkeys(format_names, 1),
            "quantized weights": bool(format_names),
            "subgroups": settings.get("subgroup", 1) > 1,
            "threads": max(stats.workgroup_size for stats in self.dispatch_stats),
        }


def get_config_settings(group: FusionGroup, config: Any) -> dict[str, int]:
    """Return `config` as the settings that `explain` shows and that hints refer to."""
    if group.kind is not GroupKind.MATMUL:
        return dict(config._asdict())
    activations = group.template_ops[0].args[0]
    return {
        "int8": int(activations.op is Op.QUANTIZE_ACTIVATIONS and activations is not group.skipped_quantization),
        **config._asdict(),
    }


def _format_candidate_name(variant: KernelVariant, settings: Mapping[str, int]) -> str:
    return " ".join([variant.name, *map(str, settings.values())])


class CandidateQuery(NamedTuple):
    fusion_nodes: Sequence[FusionNode]
    outputs: Collection[Node]
    target: Target
    timings: Mapping[str, Sequence[float]]  # stored timings of this fusion range, by candidate name
    hints: Sequence[Hint]  # the `use` and `avoid` hints that name one of `fusion_nodes`, or no value
    exclusions: Sequence[Exclusion]  # those that apply to this fusion range


class Selection(NamedTuple):
    """The choices of a `Candidate`. They refer to no graph, so they apply to any fusion range of the same structure."""

    cost: float
    variant: KernelVariant
    config: Any
    skipped_quantization_index: int | None  # into the range's fusion nodes


def extract_selection(candidate: Candidate) -> Selection:
    nodes = [fusion_node.node for fusion_node in candidate.group.fusion_nodes]
    skipped_node = candidate.group.skipped_quantization
    skipped_index = nodes.index(skipped_node) if skipped_node else None
    return Selection(candidate.cost, candidate.variant, candidate.config, skipped_index)


def apply_selection(query: CandidateQuery, selection: Selection) -> Candidate:
    """Return the candidate of `query` that makes the choices of `selection`."""
    index = selection.skipped_quantization_index
    skipped_node = None if index is None else query.fusion_nodes[index].node
    group = build_fusion_group(query.fusion_nodes, query.outputs, skipped_node)
    return _build_candidate(query, group, selection.variant, selection.config)


def violates_hint(hint: Hint, variant: KernelVariant, settings: Mapping[str, int]) -> bool:
    """Return whether a kernel of `variant` with `settings` violates the `use` or `avoid` hint `hint`."""
    if not hint.names and not hint.applies_to_kernel(variant.kind, settings):
        return False
    return hint.matches_config(variant.name, settings) != (hint.kind == "use")


def find_best_candidate(query: CandidateQuery, cost_limit: float = math.inf) -> Candidate | None:
    """Return the cheapest candidate if it costs less than `cost_limit`. Measured candidates take precedence."""
    if query.timings:
        ranked_candidates = enumerate_candidates(query)[0]
        best_candidate = min(
            ranked_candidates,
            key=lambda candidate: (candidate.cost // HINT_VIOLATION_PENALTY_US, not candidate.is_measured),
            default=None,
        )
    else:
        best_candidate = min(
            _generate_candidates(query, {}, cost_limit), key=lambda candidate: candidate.cost, default=None
        )
    return best_candidate if best_candidate and best_candidate.cost < cost_limit else None


def enumerate_candidates(query: CandidateQuery) -> tuple[list[Candidate], list[Rejection]]:
    """Return all candidates by ascending cost, and the rejected configs with their reasons."""
    rejections: dict[Rejection, None] = {}
    return sorted(_generate_candidates(query, rejections, None), key=lambda candidate: candidate.cost), list(rejections)


def _enumerate_groups(query: CandidateQuery) -> Iterator[FusionGroup]:
    """Yield the fusion group of `query`, and a version without each internal activation quantization."""
    fusion_nodes, outputs = query.fusion_nodes, query.outputs
    binding_count = count_bindings(fusion_nodes, outputs)
    if binding_count > query.target.limits.bindings:
        raise UnsupportedConfigError(
            f"{binding_count} bindings exceed the device limit of {query.target.limits.bindings}"
        )
    yield build_fusion_group(fusion_nodes, outputs, None)
    for fusion_node in fusion_nodes:
        if fusion_node.node.op is Op.QUANTIZE_ACTIVATIONS and fusion_node.node not in outputs:
            yield build_fusion_group(fusion_nodes, outputs, skipped_quantization=fusion_node.node)


def _generate_candidates(
    query: CandidateQuery, rejections: dict[Rejection, None], cost_limit: float | None
) -> Iterator[Candidate]:
    """Yield candidates and record `rejections`. With `cost_limit`, prune those that cannot be the cheapest."""
    try:
        for group in _enumerate_groups(query):
            for variant in VARIANTS:
                if variant.kind != group.kind:
                    continue
                try:
                    configs = list(variant.enumerate_configs(group, query.target))
                except UnsupportedConfigError as error:
                    rejections[Rejection(variant.name, str(error))] = None
                    continue
                best_variant_cost, non_improving_count = math.inf, 0
                for lower_bound, config in configs:
                    if cost_limit is not None and (
                        lower_bound >= cost_limit or (non_improving_count > MAX_NON_IMPROVING_CONFIGS and lower_bound)
                    ):
                        break
                    try:
                        candidate = _build_candidate(query, group, variant, config)
                    except UnsupportedConfigError as error:
                        rejections[Rejection(f"some {variant.name} tiles", str(error))] = None
                        continue
                    if query.exclusions and (exclusion := _find_exclusion(query, candidate)):
                        rejections[Rejection(exclusion.subject, f"excluded on this device: {exclusion.reason}")] = None
                        continue
                    non_improving_count = (
                        0
                        if candidate.cost < best_variant_cost
                        else non_improving_count + (candidate.cost < HINT_VIOLATION_PENALTY_US)
                    )
                    best_variant_cost = min(best_variant_cost, candidate.cost)
                    cost_limit = cost_limit and min(cost_limit, candidate.cost)
                    yield candidate
    except UnsupportedConfigError as error:
        rejections[Rejection("this kernel", str(error))] = None


def _find_exclusion(query: CandidateQuery, candidate: Candidate) -> Exclusion | None:
    name, features = candidate.variant.name, candidate.features
    return next((exclusion for exclusion in query.exclusions if exclusion.matches_kernel(name, features)), None)


def _get_compile_penalty(dispatch_stats: Sequence[KernelStats], limits: DeviceLimits) -> float:
    if limits.allows_constant_loops:
        return 1
    instruction_count = max(stats.unrolled_instruction_count for stats in dispatch_stats)
    return max(1, instruction_count / MAX_QUICKLY_COMPILED_INSTRUCTIONS) ** 2


def _build_candidate(query: CandidateQuery, group: FusionGroup, variant: KernelVariant, config: Any) -> Candidate:
    """Estimate the cost of `config`. Raise `UnsupportedConfigError` if it exceeds a device limit."""
    limits = query.target.limits
    dispatch_stats = variant.compute_stats(group, config, query.target)
    for stats in dispatch_stats:
        if stats.shared_bytes > limits.shared_bytes:
            raise UnsupportedConfigError(
                f"workgroup memory exceeds the device limit of {limits.shared_bytes >> 10} KiB"
            )
        if stats.iteration_count > MAX_ITERATIONS:
            raise UnsupportedConfigError(f"the loop iterations per thread exceed the limit of {MAX_ITERATIONS}")
    if len(dispatch_stats) > 1 and group.binding_count + 2 > limits.bindings:
        raise UnsupportedConfigError(
            f"the bindings, with 2 scratch buffers, exceed the device limit of {limits.bindings}"
        )
    settings = get_config_settings(group, config) if query.hints or query.timings else {}
    measured_times_us = query.timings.get(_format_candidate_name(variant, settings), ()) if query.timings else ()
    is_measured = len(measured_times_us) == len(dispatch_stats)
    times_us = tuple(
        measured_times_us
        if is_measured
        else [estimate_cost(stats, query.target.costs).total_us for stats in dispatch_stats]
    )
    violation_count = sum([violates_hint(hint, variant, settings) for hint in query.hints])
    return Candidate(
        sum(times_us) * _get_compile_penalty(dispatch_stats, limits) + HINT_VIOLATION_PENALTY_US * violation_count,
        times_us,
        is_measured,
        variant,
        config,
        dispatch_stats,
        group,
    )
