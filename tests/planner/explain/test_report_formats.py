import json
import re
from dataclasses import replace
from html import unescape
from html.parser import HTMLParser
from itertools import pairwise
from unicodedata import east_asian_width

import pytest

import gpuplan
from benchmarks import synthetic
from cost_models.profile import CostParameters, DeviceLimits, Profile
from planner import compiler
from planner.explain.dataflow import build_dataflow_graph
from planner.explain.report import build_report
from planner.explain.text import format_rejections
from planner.plan.physical_plan import Rejection
from planner.search.hints import parse_hint

PROFILE = Profile("Test GPU", "", DeviceLimits(binding_bytes=1 << 30), 32, CostParameters())
MARKUP = '<script>alert("&amp;")</script>\\'


def compile_file(path, *hints, **sizes):
    workload = gpuplan.load(path).create_workload(**sizes)
    return compiler.compile_graph(
        workload.graph, PROFILE, compiler.CompileOptions(hints=tuple(map(parse_hint, hints)), collect_remarks=True)
    )


def compile_spec(directory, lines, *hints, rows=8):
    path = directory / "spec.yaml"
    text = "\n  ".join(["spec: 1\ninputs:\n  x: f32[N, 64]\ngraph:", *lines]) + "\noutputs: [y]\n"
    path.write_text(text, encoding="utf-8")
    return compile_file(path, *hints, dims={"N": rows})


@pytest.fixture(scope="module")
def llama_plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama") / "8b.gguf"
    synthetic.write_synthetic_model(
        path, replace(synthetic.MODEL_SHAPES["llama-3.1-8b"], vocab_size=2048), "q4_k_m", sparse=True
    )
    return compile_file(path, "cut(nothing)")


def build_analyzed_report(plan, title="model"):
    return build_report(title, plan, 1, [index + 1.5 for index in range(len(plan.dispatches))], show_remarks=True)


def measure_line_width(text):
    return max(sum(1 + (east_asian_width(character) in "WF") for character in line) for line in text.splitlines())


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_text_has_one_line_per_row_within_100_columns(llama_plan):
    report = build_analyzed_report(llama_plan)
    text = str(report)
    assert measure_line_width(text) <= 100
    assert len(re.findall(r"^ *\d+  .*%  (?:memory|arithmetic|launch)$", text, re.MULTILINE)) == len(report.rows)
    assert sum(row.run_count for row in report.rows) == len(llama_plan.dispatches)
    for expected in ("Actual", "Alternatives:", "Rejected:", "Rules: ", "cut(nothing): rejected", "w_gate Q4_K"):
        assert expected in text


@pytest.mark.parametrize("name", ["long_" * 50, "a" + "名前" * 70], ids=["ascii", "wide"])
def test_long_names_wrap(tmp_path, name):
    plan = compile_spec(tmp_path, [f"{name}: exp(x)", f"y: {name} + 1"], f"cut({name})")
    text = str(
        build_report(
            name, replace(plan, profile=replace(PROFILE, name=name)), actual_times_us=[9e12, 1], show_remarks=True
        )
    )
    assert measure_line_width(text) <= 100
    assert "".join(text.split()).count(name) >= 3


def test_empty_plan_renders_in_every_format(tmp_path):
    report = build_report("empty", compile_spec(tmp_path, ["y: x + 1"], rows=0), actual_times_us=[], show_remarks=True)
    assert "nothing to compute" in str(report)
    assert "nothing to compute" in report.render("html")
    assert "->" not in report.render("dot")
    assert {event["ph"] for event in json.loads(report.render("trace"))["traceEvents"]} == {"M"}


def test_rejects_unknown_report_format(llama_plan):
    with pytest.raises(gpuplan.UserError, match="unknown report format 'pdf'"):
        build_report("", llama_plan).render("pdf")


def test_row_lists_only_computed_definitions(tmp_path):
    plan = compile_spec(tmp_path, ["a: exp(x)", "flipped: a[:, ::-1]", "y: flipped + a"], "cut(a)")
    assert [row.fused_names for row in build_report("", plan).rows] == [("a",), ("y",)]


def test_cache_write_is_not_attributed_to_attention(llama_plan):
    for row in build_report("", llama_plan).rows:
        has_attention = any(name.endswith(".attended") for name in row.fused_names)
        assert has_attention == row.kernel.variant.startswith("attention")


def test_merges_rejections_that_differ_in_a_trailing_number(llama_plan):
    kernel = replace(
        llama_plan.dispatches[0].kernel, rejections=tuple(Rejection("tiles", f"got {columns}") for columns in (8, 4, 2))
    )
    assert format_rejections(kernel) == [("tiles", "got 8, 4 or 2")]


def test_dataflow_graph_folds_repeated_layers(llama_plan):
    clusters, edges = build_dataflow_graph(build_report("", llama_plan))
    assert len(clusters) <= 20
    assert sum(cluster.time_fraction for cluster in clusters) == pytest.approx(1)
    named_edges = {(source.name, consumer.name) for source, consumer in edges}
    assert {("tokens", "embedded"), ("layer.k", "layer.attended"), ("layer", "layer.normed")} <= named_edges
    assert ("layer.q", "layer.k") not in named_edges  # they share only the rotary embedding table
    weight_labels = {
        label for cluster in clusters for value in cluster.values.values() for label in value.weight_labels
    }
    assert "w_gate Q4_K[14336, 4096]" in weight_labels


def test_html_is_self_contained_and_escapes_names(llama_plan):
    report = build_analyzed_report(llama_plan, MARKUP)
    html = report.render("html")
    page = ParsedPage(html)
    assert not [tag for tag, attrs in page.tags if tag in ("script", "link") or {"src", "href"} & attrs.keys()]
    assert not re.search(r"url\(|@import|https?:", html)
    assert MARKUP in page.text
    assert [tag for tag, _ in page.tags].count("details") == len(report.rows)
    assert all(row.kernel.source in page.text for row in report.rows)


def test_notebook_html_is_a_sandboxed_iframe(llama_plan):
    report = build_analyzed_report(llama_plan, MARKUP)
    ((tag, attrs),) = ParsedPage(report._repr_html_()).tags
    assert (tag, attrs["srcdoc"]) == ("iframe", report.render("html"))
    assert "sandbox" in attrs


def test_dot_matches_dataflow_graph_and_escapes_names(llama_plan):
    report = build_report(MARKUP, llama_plan)
    dot, dataflow = report.render("dot"), build_dataflow_graph(report)
    assert dot.count("subgraph cluster_") == len(dataflow.clusters)
    assert len(re.findall(r"value_\d+ -> value_\d+", dot)) == len(dataflow.edges)
    label = re.search(r'label=("(?:[^"\\]|\\.)*"), labelloc', dot)[1]
    assert unescape(json.loads(label)) == f"{MARKUP}\non Test GPU"


def test_trace_has_every_dispatch_on_each_track(llama_plan):
    report = build_analyzed_report(llama_plan)
    events = [event for event in json.loads(report.render("trace"))["traceEvents"] if event["ph"] == "X"]
    for track, total_us in ((1, llama_plan.estimated_us), (2, report.actual_us)):
        slices = [event for event in events if event["tid"] == track]
        assert len(slices) == len(llama_plan.dispatches)
        assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in pairwise(slices))
        assert slices[-1]["ts"] + slices[-1]["dur"] == pytest.approx(total_us, rel=1e-4)
