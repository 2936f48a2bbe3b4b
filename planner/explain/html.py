"""Renders a report as one self-contained HTML page."""

from pathlib import Path

import jinja2

from planner.explain import text
from planner.explain.dataflow import build_dataflow_graph
from planner.explain.diagram import compute_diagram_layout
from planner.explain.summary import PlanSummary


def render_html(report: PlanSummary) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = "{:.0%}".format
    dataflow = build_dataflow_graph(report)
    clusters_by_time = sorted(
        (cluster for cluster in dataflow.clusters if cluster.rows), key=lambda cluster: -cluster.time_fraction
    )
    template = environment.get_template("page.html")
    return template.render(
        report=report,
        plan=report.plan,
        diagram=compute_diagram_layout(dataflow),
        clusters_by_time=clusters_by_time,
        text=text,
    )
