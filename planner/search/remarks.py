"""Optimization remarks: each kernel's alternatives and rejected fusions, and whether each hint was applied."""

from collections.abc import Sequence
from dataclasses import replace

from planner.plan.physical_plan import Alternative, Dispatch, HintReport, Kernel, Rejection
from planner.search.candidates import Candidate, enumerate_candidates, violates_hint
from planner.search.hints import Hint
from planner.search.partitioner import FusionRange, FusionSearch
from planner.search.schedule import MAX_FUSION_RANGE_LENGTH, MAX_SIBLING_MATMULS
from specs.ir.graph import strip_indices
from specs.support.errors import suggest_name

MAX_ALTERNATIVES = 3


def attach_remarks(
    dispatches: Sequence[Dispatch], search: FusionSearch, fusion_ranges: Sequence[FusionRange]
) -> tuple[Dispatch, ...]:
    """Return `dispatches` with the alternatives and rejections of each fusion range on its first kernel."""
    annotated_kernels: dict[Kernel, Kernel] = {}
    dispatch_index = 0
    for range_index, fusion_range in enumerate(fusion_ranges):
        if (kernel := dispatches[dispatch_index].kernel) not in annotated_kernels:
            annotated_kernels[kernel] = _annotate_kernel(kernel, search, fusion_ranges, range_index)
        dispatch_index += len(fusion_range.candidate.dispatch_stats)
    return tuple(
        dispatch._replace(kernel=annotated_kernels.get(dispatch.kernel, dispatch.kernel)) for dispatch in dispatches
    )


def _annotate_kernel(
    kernel: Kernel, search: FusionSearch, fusion_ranges: Sequence[FusionRange], range_index: int
) -> Kernel:
    start, end, selected_candidate = fusion_ranges[range_index]
    candidates, rejections = enumerate_candidates(search.build_query(start, end))
    other_candidates = [
        candidate
        for candidate in candidates
        if (candidate.variant, candidate.settings) != (selected_candidate.variant, selected_candidate.settings)
    ]
    listed_candidates = other_candidates[:MAX_ALTERNATIVES]
    for candidate in other_candidates:  # add the best candidate of each variant that is not listed yet
        if all(candidate.variant is not other.variant for other in (selected_candidate, *listed_candidates)):
            listed_candidates.append(candidate)
    if range_index + 1 < len(fusion_ranges):
        next_range = fusion_ranges[range_index + 1]
        unfused_us = sum(selected_candidate.dispatch_times_us) + sum(next_range.candidate.dispatch_times_us)
        rejections.append(
            Rejection("fusing with the next step", _explain_unfused_range(search, start, next_range.end, unfused_us))
        )
    alternatives = tuple(
        Alternative(candidate.variant.name, candidate.settings, sum(candidate.dispatch_times_us))
        for candidate in listed_candidates
    )
    return replace(kernel, alternatives=alternatives, rejections=tuple(rejections))


def _explain_unfused_range(search: FusionSearch, start: int, end: int, unfused_us: float | None = None) -> str:
    """Return the reason why the range is not one kernel. `unfused_us` is its time as separate kernels."""
    schedule = search.schedule
    if start not in schedule.get_range_starts(end):
        if schedule.loops.get_scope_index(schedule.fusion_nodes[start].node) != schedule.loops.get_scope_index(
            schedule.fusion_nodes[end - 1].node
        ):
            return "the values are in different loop scopes"
        if len({level for level in schedule.template_levels[start:end] if level is not None}) > 1:
            return "separate main loops would require a grid-wide barrier"
        return f"a kernel is limited to {MAX_FUSION_RANGE_LENGTH} fusion nodes and {MAX_SIBLING_MATMULS} matmuls"
    if violations := schedule.find_violated_fusion_hints(start, end):
        return f"the hint {violations[0].text} forbids it"
    candidates, rejections = enumerate_candidates(search.build_query(start, end))
    if not candidates:
        return rejections[-1].reason
    if unfused_us is None:
        return "it conflicts with another hint"
    return f"estimated at {sum(candidates[0].dispatch_times_us):,.1f} µs fused, {unfused_us:,.1f} µs unfused"


def build_hint_reports(
    search: FusionSearch, fusion_ranges: Sequence[FusionRange], hints: Sequence[Hint]
) -> tuple[HintReport, ...]:
    return tuple(HintReport(hint.text, _find_hint_rejection(search, fusion_ranges, hint)) for hint in hints)


def _find_hint_rejection(search: FusionSearch, fusion_ranges: Sequence[FusionRange], hint: Hint) -> str | None:
    """Return the reason why `fusion_ranges` do not satisfy `hint`, or None if they do."""
    schedule = search.schedule
    if hint.kind == "skip":
        return None
    for name in hint.names:
        if not any(node in schedule.owner_indices for node in schedule.hint_targets[hint, name]):
            known_names = {
                strip_indices(schedule.graph.debug_info[fusion_node.node].name)
                for fusion_node in schedule.fusion_nodes
                if fusion_node.node in schedule.graph.debug_info
            }
            return f"the plan computes no value named '{name}'.{suggest_name(name, known_names)}"
    if hint.kind in ("cut", "fuse"):
        if not any(hint in schedule.find_violated_fusion_hints(start, end) for start, end, _ in fusion_ranges):
            return None
        node_indices = [schedule.owner_indices[schedule.hint_targets[hint, name][0]] for name in hint.names]
        return _explain_unfused_range(search, min(node_indices), max(node_indices) + 1)
    hinted_ranges = [
        fusion_range
        for fusion_range in fusion_ranges
        if hint in schedule.get_kernel_hints(fusion_range.start, fusion_range.end)
    ]
    violations = [fusion_range for fusion_range in hinted_ranges if _is_violated_by(hint, fusion_range.candidate)]
    if not hint.names:
        applicable_candidates = [
            fusion_range.candidate
            for fusion_range in hinted_ranges
            if hint.applies_to_kernel(fusion_range.candidate.variant.kind, fusion_range.candidate.settings)
        ]
        if not applicable_candidates:
            return "it applies to no kernel of this plan"
        if len(violations) < len(applicable_candidates):
            return None  # a hint without a value applies only where it can
    if not violations:
        return None
    candidates, rejections = enumerate_candidates(search.build_query(violations[0].start, violations[0].end))
    if not all(_is_violated_by(hint, candidate) for candidate in candidates):
        return "it conflicts with another hint"
    if hint.kind == "avoid":
        return "no other kernel can compute it"
    for subject, reason in rejections:
        if subject == hint.variant:
            return reason
    variant_settings = [
        candidate.settings for candidate in candidates if hint.variant in (None, candidate.variant.name)
    ]
    if not variant_settings:
        return f"it can be computed only by {' or '.join(sorted({candidate.variant.name for candidate in candidates}))}"
    for key, value in hint.settings:
        if not (valid_values := sorted({settings[key] for settings in variant_settings if key in settings})):
            return f"unknown setting '{key}'.{suggest_name(key, variant_settings[0])}"
        if value not in valid_values:
            return f"{key} must be one of {', '.join(map(str, valid_values))}, got {value}"
    return f"no config of this kernel has all of the settings {dict(hint.settings)}"


def _is_violated_by(hint: Hint, candidate: Candidate) -> bool:
    return violates_hint(hint, candidate.variant, candidate.settings)
