"""A spec cannot execute code, and its text is escaped in shaders, HTML and terminal output."""

import json

import numpy as np
import pytest

import gpuplan
from planner import compiler
from specs.support.errors import SpecError
from tests.planner.explain.test_report_formats import PROFILE, ParsedPage
from tests.support.spec_helpers import run_spec, write_checkpoint, write_spec

MARKUP = '"><img src=x onerror=alert(1)> fn injected() {} --><script>'


@pytest.mark.parametrize(
    "line",
    [
        "y: open('made', 'w')",
        "y: __import__('pathlib').Path('made').touch()",
        "y: exp.__globals__",
        "y: ones(1).__class__.__init__(1)",
        'y: f\'{open("made", "w")}\'',
        "y: \"(lambda: open('made', 'w'))()\"",
        "y: !!python/object/apply:open [made, w]",
    ],
)
def test_spec_cannot_execute_code(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpecError):
        run_spec(tmp_path, f"graph:\n  {line}\noutputs: [y]")
    assert [path.name for path in tmp_path.iterdir()] == ["spec.yaml"]


@pytest.mark.parametrize("text", ["graph: {%s: 1}", "inputs: {%s: f32}", "blocks: {%s: 1}", "outputs: [%s]"])
def test_rejects_markup_in_names(tmp_path, text):
    with pytest.raises(SpecError):
        run_spec(tmp_path, text % json.dumps(MARKUP))


def test_file_names_tensor_names_and_comments_are_escaped(tmp_path):
    (directory := tmp_path / MARKUP).mkdir()
    write_checkpoint(directory, {"word": MARKUP}, {MARKUP: np.eye(8)})
    text = f"""
        params: {{word: {{hf: word}}}}
        weights: {{w: {{shape: [8, 8], hf: {json.dumps(MARKUP)}}}}}
        inputs: {{x: 'f32[N, 8]'}}
        graph:
          y: exp(x @ w) if word else x  # {MARKUP}
        outputs: [y]
    """
    model = gpuplan.load(directory, write_spec(directory, text, f"{MARKUP}.yaml"))
    page = ParsedPage(model.explain(profile="h100")._repr_html_())
    assert not {tag for tag, _ in page.tags} & {"img", "script"}
    plan = compiler.compile_graph(model.create_workload().graph, PROFILE, compiler.CompileOptions())
    assert plan.dispatches and not any("injected" in dispatch.kernel.source for dispatch in plan.dispatches)


def test_supports_names_that_are_invalid_in_wgsl(device, tmp_path):
    names = ["fn", "main", "tid", "group", "__x", "_", "größe", "変数", "f16", "loop", "vec4"]
    lines = "".join(
        f"  {name}: {previous_name} + 1\n" for previous_name, name in zip(["var", *names], names, strict=False)
    )
    path = write_spec(tmp_path, f"inputs: {{var: 'f32[N]'}}\ngraph:\n{lines}outputs: [fn, 変数, vec4]")
    outputs = gpuplan.load(path, device=device)(var=[1, 2])
    assert [output.tolist() for output in outputs.values()] == [[2, 3], [9, 10], [12, 13]]


@pytest.mark.parametrize("text", ['"\\e[2J": 1', "graph: \x1b[2J", "outputs: y\ngraph:\n  y: \"refuse('\\e[2J')\""])
def test_errors_escape_control_characters(tmp_path, text):
    with pytest.raises(SpecError) as error_info:
        run_spec(tmp_path, text)
    assert "\\x1b[2J" in str(error_info.value) and "\x1b" not in str(error_info.value)
