"""The result of `explain`: builds a plan's report, and renders it in each output format."""

from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from planner.explain.dequantized_weights import summarize_dequantized_weights
from planner.explain.dot import render_dot
from planner.explain.html import render_html
from planner.explain.kernel_contents import attribute_definitions
from planner.explain.summary import PlanSummary, ReportRow
from planner.explain.text import render_text
from planner.explain.trace import render_trace
from planner.layouts.storage import get_storage_format
from planner.plan.physical_plan import Plan
from planner.search.saved_plans import SAVED_PLAN_HINT_PREFIX, format_saved_plan
from specs.ir.graph import strip_indices
from specs.ir.opcodes import Op
from specs.support.errors import UserError
from specs.support.files import write_atomically

_RENDERERS: dict[str, Callable[[PlanSummary], str]] = {
    "text": render_text,
    "html": render_html,
    "dot": render_dot,
    "trace": render_trace,
}


class Report(PlanSummary):
    """A plan summary that prints as text, and displays as HTML in a notebook."""

    def as_dict(self) -> dict[str, Any]:
        plan = self.plan
        measured_fields = {} if self.actual_times_us is None else {"actual_us": self.actual_us}
        return {
            "model": self.title,
            "device": plan.profile.name,
            "estimated_us": plan.estimated_us,
            **measured_fields,
            "dispatches": sum(plan.run_counts),
            "memory_bytes": plan.device_bytes,
            "memory": plan.get_memory_usage(),
            "decoded": [weights._asdict() for weights in summarize_dequantized_weights(plan)],
            "excluded": [
                {"what": exclusion.subject, "reason": exclusion.reason} for exclusion in plan.profile.exclusions
            ],
            "planning_ms": plan.planning_ms,
            "rules": dict(plan.rule_counts),
            "hints": [{"hint": hint, "used": reason is None, "reason": reason} for hint, reason in plan.hint_reports],
            "steps": [_serialize_row(row) for row in self.rows],
        }

    def save(self, path: str | Path) -> None:
        """Write the plan's kernel choices to `path`, for `load(plan=...)` to replay."""
        title = f"{self.title}, on {self.plan.profile.name}"
        hints = [hint for hint, _ in self.plan.hint_reports if not hint.startswith(SAVED_PLAN_HINT_PREFIX)]
        write_atomically(Path(path), format_saved_plan(title, self.plan.choices, hints).encode())

    def render(self, output_format: str) -> str:
        """Return the report in `output_format`: text, html, dot or trace."""
        if output_format not in _RENDERERS:
            raise UserError(f"unknown report format '{output_format}'; expected one of {', '.join(_RENDERERS)}")
        return _RENDERERS[output_format](self)

    def __str__(self) -> str:
        return self.render("text")

    def __repr__(self) -> str:
        return self.render("text")

    def _repr_html_(self) -> str:
        """Return the HTML report in an iframe, which isolates its styles from the notebook's."""
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        return f'<iframe title="Plan" sandbox style="{style}" srcdoc="{escape(self.render("html"))}"></iframe>'


def _serialize_row(row: ReportRow) -> dict[str, Any]:
    kernel = row.kernel
    return {
        "id": row.id,
        "kernel": kernel.variant,
        "config": dict(kernel.config),
        "fused": list(row.fused_names),
        "partial": list(row.partial_names),
        "weights": list(row.weight_labels),
        "repeat": row.run_count,
        "estimated_us": kernel.estimate.total_us,
        **({} if row.actual_us is None else {"actual_us": row.actual_us}),
        "tuned": kernel.is_measured,
        "bound": kernel.estimate.bottleneck,
        "workgroups": kernel.stats.workgroup_count,
        "alternatives": [alternative._asdict() for alternative in kernel.alternatives],
        "refused": [{"what": subject, "reason": reason} for subject, reason in kernel.rejections],
    }


def build_report(
    title: str,
    plan: Plan,
    token_count: int | None = None,
    actual_times_us: Sequence[float] | None = None,
    show_remarks: bool = False,
) -> Report:
    """Build the report of `plan`, with one row for the dispatches that differ only in their layer."""
    definitions = [names for group, names in attribute_definitions(plan) for _ in group.dispatch_indices]
    indices_by_row: dict[object, list[int]] = {}
    for index, dispatch in enumerate(plan.dispatches):
        key = (dispatch.kernel.source, dispatch.kernel.estimate.total_us, tuple(map(strip_indices, definitions[index])))
        indices_by_row.setdefault(key, []).append(index)
    rows = tuple(
        _build_row(row_id, plan, indices, definitions[indices[0]], actual_times_us)
        for row_id, indices in enumerate(indices_by_row.values(), 1)
    )
    return Report(
        title, plan, rows, token_count, None if actual_times_us is None else tuple(actual_times_us), show_remarks
    )


def _build_row(
    row_id: int,
    plan: Plan,
    dispatch_indices: list[int],
    definitions: dict[str, bool],
    actual_times_us: Sequence[float] | None,
) -> ReportRow:
    """Build one row. `definitions` maps each name that its first dispatch computes to whether it does the main work."""
    dispatch = plan.dispatches[dispatch_indices[0]]
    format_name = strip_indices if len(dispatch_indices) > 1 else str
    fused_names = tuple(dict.fromkeys(map(format_name, definitions)))
    main_names = {format_name(name) for name, is_main in definitions.items() if is_main}
    weight_labels = [
        f"{format_name(plan.graph.debug_info[value].name)} {get_storage_format(value)}"
        + " from the host" * (plan.buffers[buffer_index].kind == "host")
        for value, buffer_index in zip(dispatch.values, dispatch.buffer_indices, strict=True)
        if value and value.op is Op.WEIGHT and value in plan.graph.debug_info
    ]
    run_count = sum(plan.run_counts[index] for index in dispatch_indices)
    actual_us = None
    if actual_times_us is not None:
        actual_us = sum(actual_times_us[index] * plan.run_counts[index] for index in dispatch_indices) / run_count
    return ReportRow(
        id=row_id,
        kernel=dispatch.kernel,
        fused_names=fused_names,
        partial_names=tuple(name for name in fused_names if name not in main_names),
        weight_labels=tuple(dict.fromkeys(weight_labels)),
        dispatch_indices=tuple(dispatch_indices),
        actual_us=actual_us,
        run_count=run_count,
    )
