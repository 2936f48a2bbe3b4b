"""Renders a report as a timeline in Chrome's trace-event format, which Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from planner.explain.kernel_contents import attribute_definitions
from planner.explain.summary import PlanSummary
from planner.explain.text import format_config


def render_trace(report: PlanSummary) -> str:
    plan = report.plan
    events = [_create_metadata_event("process_name", 0, f"{report.title}, on {plan.profile.name}")]
    events += _generate_track_events(
        report, 1, "Estimated", [dispatch.kernel.estimate.total_us for dispatch in plan.dispatches]
    )
    if report.actual_times_us is not None:
        events += _generate_track_events(report, 2, "Measured", report.actual_times_us)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})


def _create_metadata_event(event_name: str, track_id: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": event_name, "pid": 1, "tid": track_id, "args": {"name": name}}


def _generate_track_events(
    report: PlanSummary, track_id: int, title: str, times_us: Sequence[float]
) -> Iterator[dict[str, Any]]:
    yield _create_metadata_event("thread_name", track_id, title)
    row_by_dispatch = {index: row for row in report.rows for index in row.dispatch_indices}
    start_ns = 0  # integer nanoseconds: Perfetto drops a slice that overlaps the next one after rounding
    for group, names in attribute_definitions(report.plan):
        for index in group.dispatch_indices:
            row = row_by_dispatch[index]
            duration_ns = round(times_us[index] * report.plan.run_counts[index] * 1e3)  # over all loop iterations
            yield {
                "ph": "X",
                "name": row.heading,
                "cat": row.kernel.variant,
                "pid": 1,
                "tid": track_id,
                "ts": start_ns / 1e3,
                "dur": max(0, duration_ns - 1) / 1e3,
                "args": {
                    "step": row.id,
                    "fused": ", ".join(names),
                    "config": format_config(row.kernel.config),
                    "bound": row.kernel.estimate.bottleneck,
                    "workgroups": row.kernel.stats.workgroup_count,
                },
            }
            start_ns += duration_ns
