"""Renders a report's dataflow graph for Graphviz, with one cluster per kernel."""

from planner.explain.dataflow import build_dataflow_graph
from planner.explain.summary import PlanSummary


def render_dot(report: PlanSummary) -> str:
    clusters, edges = build_dataflow_graph(report)
    value_indices = {
        value: index for index, value in enumerate(value for cluster in clusters for value in cluster.values.values())
    }
    title = _quote_label(report.title, f"on {report.plan.profile.name}")
    lines = [
        "digraph plan {",
        f"  graph [label={title}, labelloc=t, fontname=Helvetica]",
        '  node [shape=box, style="rounded,filled", fillcolor=white, fontname=Helvetica, fontsize=11]',
        '  edge [color="#64748b", arrowsize=0.7]',
    ]
    for cluster_index, cluster in enumerate(clusters):
        lines += [
            f"  subgraph cluster_{cluster_index} {{",
            f"    graph [label={_quote_label(cluster.label, cluster.cost_label)}, labeljust=l, fontsize=10]",
            '    graph [style="rounded,filled", color="#cbd5e1", fillcolor="#f1f5f9"]',
        ]
        for value in cluster.values.values():
            storage_note = value.storage_label and f"stored as {value.storage_label}"
            label = _quote_label(
                value.label, "" if value.is_partial else value.type, *value.weight_labels, storage_note
            )
            style = ', style="rounded,dashed"' * value.is_partial
            lines.append(f"    value_{value_indices[value]} [label={label}{style}]")
        lines.append("  }")
    for source, consumer in edges:
        back_edge_style = " [style=dashed, constraint=false]" * (value_indices[consumer] < value_indices[source])
        lines.append(f"  value_{value_indices[source]} -> value_{value_indices[consumer]}{back_edge_style}")
    return "\n".join([*lines, "}"])


def _quote_label(*lines: str) -> str:
    """Join `lines` into a quoted label. Graphviz interprets HTML entities as well as backslashes, so escape both."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " "})
    return '"' + "\\n".join(line.translate(escapes) for line in lines if line) + '"'
