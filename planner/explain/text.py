"""Renders a report as text, within 100 columns."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from unicodedata import east_asian_width

from cost_models.exclusions import Exclusion
from planner.explain.dequantized_weights import DequantizedWeights, summarize_dequantized_weights
from planner.explain.summary import PlanSummary, ReportRow
from planner.plan.physical_plan import Alternative, Kernel
from planner.search.loop_schedule import CONDITIONAL_TRIP_COUNT
from specs.support.formatting import format_bytes, format_count, format_duration

MAX_LINE_WIDTH = 100
_FILLER = "\0"  # placeholder for a wide character's second column during wrapping


def format_config(config: Mapping[str, int]) -> str:
    return " ".join(f"{key}={value}" for key, value in config.items())


def format_exclusions(exclusions: Iterable[Exclusion]) -> str:
    return "; ".join(
        f"{exclusion.subject}{' in one fusion range' * bool(exclusion.fingerprint)} ({exclusion.reason})"
        for exclusion in exclusions
    )


def format_summary(report: PlanSummary) -> dict[str, str]:
    """Return the text of each summary line of `report`, by label."""
    plan = report.plan
    time_text = f"{format_duration(plan.estimated_us)} estimated"
    if report.actual_us is not None:
        time_text += f", {format_duration(report.actual_us)} measured"
    if report.token_count and report.time_us:
        tokens_per_second = report.token_count / report.time_us * 1e6
        decimals = 0 if report.time_us < report.token_count * 1e4 else 1
        time_text += f": {tokens_per_second:,.{decimals}f} tokens/s"
    bound, bound_us = report.roofline_bound
    utilization = bound_us / (report.time_us or 1)
    limit_text = f"{utilization:.0%} of the device's: {bound} alone would take {format_duration(bound_us)}"
    memory_usage = plan.get_memory_usage()
    breakdown = ", ".join(
        f"{format_bytes(size)} {kind}" for kind, size in memory_usage.items() if size and kind != "host"
    )
    bus_text = f"a bus of {format_bytes(plan.profile.link.bandwidth * 1e6)}/s"
    shader_text = format_count(len({dispatch.kernel.source for dispatch in plan.dispatches}), "shader")
    return {
        "Time": time_text,
        **({"Limit": limit_text} if plan.dispatches else {}),
        "Dispatches": f"{sum(plan.run_counts):,}, of {shader_text}"
        if plan.dispatches
        else "none: there is nothing to compute",
        **(
            {"Loops": f"figures cover {CONDITIONAL_TRIP_COUNT} steps of each loop that runs until a condition holds"}
            if any(loop.flag_buffer_index is not None for loop in plan.loops)
            else {}
        ),
        "Memory": f"{format_bytes(plan.device_bytes)}: {breakdown}" if breakdown else "none",
        **(
            {"Host": f"{format_bytes(memory_usage['host'])} of weights, read over {bus_text}"}
            if memory_usage["host"]
            else {}
        ),
        **(
            {"Dequantized": _format_dequantization_cost(dequantized)}
            if (dequantized := summarize_dequantized_weights(plan))
            else {}
        ),
        **({"Excluded": format_exclusions(plan.profile.exclusions)} if plan.profile.exclusions else {}),
        "Planning": f"{plan.planning_ms:,.0f} ms",
    }


def _format_dequantization_cost(dequantized: list[DequantizedWeights]) -> str:
    file_bytes, device_bytes = (
        sum(weights.file_bytes for weights in dequantized),
        sum(weights.device_bytes for weights in dequantized),
    )
    formats = " or ".join(weights.format for weights in dequantized)
    return (
        f"{format_bytes(device_bytes)} of F32: no kernel reads {formats}, so {format_bytes(file_bytes)} of the file "
        f"takes {device_bytes / (file_bytes or 1):.1f} times the memory, and as much more time to read. "
        "--quantize q8_0 would take about a quarter of that."
    )


def format_alternative(alternative: Alternative, selected: Kernel) -> str:
    """Describe `alternative`. If it has the variant of `selected`, list only the settings that differ."""
    is_same_variant = alternative.kernel == selected.variant
    differing_settings = {
        key: value
        for key, value in alternative.config.items()
        if not is_same_variant or selected.config.get(key) != value
    }
    return f"{alternative.kernel} {'with ' * is_same_variant}{format_config(differing_settings)}"


def format_rejections(kernel: Kernel) -> list[tuple[str, str]]:
    """Return the (subject, reason) pairs of `kernel`, merging reasons that differ only in a trailing number."""
    suffixes: dict[tuple[str, str], list[str]] = {}
    for subject, reason in dict.fromkeys(kernel.rejections):
        stem = re.sub(r"\d+$", "", reason)
        suffixes.setdefault((subject, stem), []).append(reason[len(stem) :])
    return [
        (subject, stem + (f"{', '.join(leading)} or {last}" if leading else last))
        for (subject, stem), (*leading, last) in suffixes.items()
    ]


def render_text(report: PlanSummary) -> str:
    plan = report.plan
    lines = [*wrap_text("", f"{report.title}, on {plan.profile.name}"), ""]
    for label, text in format_summary(report).items():
        lines += wrap_text(f"  {label:<12}", text)
    if report.rows:
        lines += ["", *_format_table(report)]
    if report.show_remarks:
        applied_rules = ", ".join(
            f"{rule} ({application_count})" for rule, application_count in plan.rule_counts.items()
        )
        lines += ["", *wrap_text("Rules: ", applied_rules or "none applied")]
    if plan.hint_reports:
        lines += ["", "Hints:"]
        for hint, reason in plan.hint_reports:
            lines += wrap_text("  ", f"{hint}: {f'rejected: {reason}' if reason else 'used'}", hanging_indent=2)
    return "\n".join(lines)


def wrap_text(
    prefix: str, text: str, width: int = MAX_LINE_WIDTH, hanging_indent: int = 0, pad: bool = False
) -> list[str]:
    """Return `text` as lines of at most `width` columns, to the right of `prefix`.

    `hanging_indent` is the extra indent of the lines after the first, and `pad` pads the first line to `width`.
    """
    padded_text = "".join(character + _FILLER * (east_asian_width(character) in "WF") for character in text)
    first_line, *other_lines = textwrap.wrap(
        padded_text,
        width - (padded_text != text),  # a line break may separate a character from its filler
        initial_indent=prefix,
        subsequent_indent=" " * (len(prefix) + hanging_indent),
        break_on_hyphens=False,
    ) or [prefix.rstrip()]
    return [line.replace(_FILLER, "") for line in (first_line.ljust(width * pad), *other_lines)]


def _format_table(report: PlanSummary) -> Iterator[str]:
    rows = report.rows
    columns = {
        "Runs": [str(row.run_count) for row in rows],
        "Estimate": [format_duration(row.kernel.estimate.total_us) for row in rows],
        **({} if report.actual_times_us is None else {"Actual": [format_duration(row.time_us) for row in rows]}),
        "Percent": [f"{report.get_time_fraction(row):.0%}" for row in rows],
    }
    widths = [max(map(len, [name, *cells])) + 2 for name, cells in columns.items()]
    header, *row_cells = (
        "".join(map(str.rjust, cells, widths)) for cells in (columns, *zip(*columns.values(), strict=True))
    )
    id_width = max(3, len(str(len(rows))))
    names_end = MAX_LINE_WIDTH - sum(widths) - len("  arithmetic")
    yield f"{'#':>{id_width}}  Step".ljust(names_end) + f"{header}  Bound"
    yield "-" * MAX_LINE_WIDTH
    label_width = len("Alternatives: " if report.show_remarks else "Weights:  ")
    for row, cells_text in zip(rows, row_cells, strict=True):
        if report.show_remarks and row is not rows[0]:
            yield ""
        first_line, *other_lines = wrap_text(f"{row.id:>{id_width}}  ", row.heading, names_end, pad=True)
        yield f"{first_line}{cells_text}  {row.kernel.estimate.bottleneck}"
        yield from other_lines
        for label, entries in _format_details(row, report.show_remarks).items():
            for index, entry in enumerate(entries):
                prefix = " " * (id_width + 4) + ("" if index else f"{label}:").ljust(label_width)
                yield from wrap_text(prefix, entry, hanging_indent=2)


def _format_details(row: ReportRow, show_remarks: bool) -> dict[str, list[str]]:
    kernel = row.kernel
    details = {
        "Also": [f"part of {', '.join(row.extra_partial_names)}"] if row.extra_partial_names else [],
        "Weights": [", ".join(row.weight_labels)] if row.weight_labels else [],
        "Kernel": [f"{kernel.variant} {format_config(kernel.config)}{' (tuned)' * kernel.is_measured}"],
    }
    if show_remarks:
        details["Alternatives"] = [
            f"{format_duration(alternative.estimated_us)}  {format_alternative(alternative, kernel)}"
            for alternative in kernel.alternatives
        ]
        details["Rejected"] = [f"{subject}: {reason}" for subject, reason in format_rejections(kernel)]
    return details
