import random
from functools import cache

import pytest

import gpuplan
from planner.search.hints import parse_hint
from specs.support.errors import UserError


@pytest.fixture(scope="module")
def explain_with_hints(get_model_file):
    model = gpuplan.load(get_model_file("tiny", "q4_k_m"))
    return cache(lambda *hints, **sizes: model.explain(profile="h100", hints=hints, **sizes).as_dict())


def find_steps(report, name_suffix, *variants):
    return [
        step
        for step in report["steps"]
        if step["kernel"] in variants and any(fused_name.endswith(name_suffix) for fused_name in step["fused"])
    ]


@pytest.mark.slow
def test_use_and_avoid_select_variant_and_tile(explain_with_hints):
    report = explain_with_hints(
        "use(layer.down, tiled, rows=2)", "avoid(layer.up, tiled)", "use(layer[1].q, int8=0)", tokens=64
    )
    assert [hint["used"] for hint in report["hints"]] == [False, True, True]  # the last layer's down has one row
    assert [step["config"]["rows"] for step in find_steps(report, "down", "tiled")] == [2]
    assert not find_steps(report, "up", "tiled")
    assert [step["config"]["int8"] for step in find_steps(report, "[1].q", "tiled", "matvec")] == [0]


def test_hint_without_a_value_applies_to_all_matching_kernels(explain_with_hints):
    report = explain_with_hints("use(matvec, threads=128)", "use(subgroup=1)")
    assert all(hint["used"] for hint in report["hints"])
    assert {step["config"]["threads"] for step in report["steps"] if step["kernel"] == "matvec"} == {128}
    assert {step["config"].get("subgroup", 1) for step in report["steps"]} == {1}


@pytest.mark.slow
def test_fusion_can_be_forced_or_forbidden(explain_with_hints):
    dispatch_counts = [explain_with_hints(*hints)["dispatches"] for hints in ([], ["cut(layer.up)"], ["avoid(fusion)"])]
    assert dispatch_counts == sorted(dispatch_counts)
    assert dispatch_counts[0] * 3 < dispatch_counts[2]
    report = explain_with_hints("cut(layer.mixed)", "fuse(layer.renormed, layer.gate)")
    assert all(hint["used"] for hint in report["hints"])


def test_skip_disables_a_rule(explain_with_hints):
    assert (
        "hoist_row_scales"
        in explain_with_hints()["rules"].keys() - explain_with_hints("skip(hoist_row_scales)")["rules"].keys()
    )


@pytest.mark.parametrize(
    ("hint", "reason"),
    [
        ("use(layer.dwon, matvec)", "no value named 'layer.dwon'. Did you mean 'layer.down'"),
        ("use(layer.down, tiled)", "fewer than 8 rows"),
        ("use(layer.down, attention)", "only by matvec"),
        ("use(layer.down, threads=100)", "threads must be one of 128, 256"),
        ("use(layer.down, thread=128)", "Did you mean 'threads'"),
        ("avoid(layer.attended, attention)", "no other kernel"),
        ("fuse(layer.up, layer.down)", "grid-wide barrier"),
        ("use(tiled)", "fewer than 8 rows"),
    ],
)
def test_rejected_hint_reports_reason_without_slowing_the_plan(explain_with_hints, hint, reason):
    report = explain_with_hints(hint)
    assert reason in report["hints"][0]["reason"]
    assert report["estimated_us"] <= explain_with_hints()["estimated_us"] * 1.05


def test_applies_hints_declared_in_the_spec(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text("spec: 1\ninputs:\n  x: f32[N]\ngraph:\n  y: x * 2\noutputs: [y]\nhints:\n  - use(y, threads=32)\n")
    assert gpuplan.load(path).explain(profile="h100").rows[0].kernel.config["threads"] == 32


@pytest.mark.parametrize(
    "text", ["", "tiled", "use()", "use(x, tilde)", "cut()", "cut(a, n=1)", "skip(x)", "use(n='1')", "do(x)"]
)
def test_rejects_malformed_hint(text):
    with pytest.raises(UserError, match="invalid hint"):
        parse_hint(text)


def test_mutated_hints_raise_only_user_error():
    rng, outcomes = random.Random(0), set()
    for _ in range(2000):
        text = list(rng.choice(["use(layer[3].down, matvec, threads=256)", "fuse(a.b, c)", "skip(fold_constants)"]))
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(["", *"()[],.=*'-0a \0é", "**"])
        try:
            outcomes.add(parse_hint("".join(text)).kind)
        except UserError:
            outcomes.add("rejected")
    assert outcomes >= {"use", "fuse", "rejected"}
