"""`iterate` against `repeat`, which unrolls the same block."""

import numpy as np
import pytest

import gpuplan
from gpuplan.api import check_workloads, plan_check
from planner.rules import loops
from specs.support.errors import UserError
from tests.support.spec_helpers import run_spec, write_spec

X = np.arange(-7, 8, dtype=np.float32).reshape(3, 5)
BLOCKS = """
inputs:
  x: f32[N, 5]
blocks:
  rotate(a): concatenate([a[:, 1:], a[:, :1]], 1) + sum(x, axis=0)
  count(a, i): a * -1 + i
  indexed_rotate(a, i): rotate(a) * -1 + x[i % 3]
  swap(s): (s[1], s[0] + s[1], x, ~s[3])
  swap_rotated(s): (s[1], rotate(s[0]), 7)
  halve(a): floor(a / 2)
  nested(a): LOOP(rotate, 3, a) - LOOP(rotate, 2, x) + LOOP(count, 3, a) - a
  multiply(a): a @ (arange(5)[:, None] == (arange(5) + 1) % 5)
"""
LOOP_EXPRESSIONS = [
    *["LOOP(rotate, 0, x)", "LOOP(rotate, 1, x)", "LOOP(rotate, 4, x) + LOOP(rotate, 3, x * 2)", "LOOP(count, 11, x)"],
    *["LOOP(indexed_rotate, 5, x)", "LOOP(halve, 30, x)", "LOOP(nested, 3, x)", "LOOP(multiply, 3, x)"],
    "sum(stack(LOOP(swap, 9, [0, x, 1, x > 0])), axis=0)",
    "LOOP(swap_rotated, 3, [x, x * 2, 0])[0] + LOOP(swap_rotated, 2, [x, x, 0])[2]",
]


def format_spec(expression, loop_function="iterate"):
    return f"{BLOCKS}graph:\n  y: {expression}\noutputs: [y]".replace("LOOP", loop_function)


@pytest.mark.parametrize("expression", LOOP_EXPRESSIONS)
def test_iterate_matches_unrolled_loop(tmp_path, device, expression):
    expected = run_spec(tmp_path, format_spec(expression, "repeat"), x=X)["y"]
    np.testing.assert_array_equal(run_spec(tmp_path, format_spec(expression), x=X)["y"], expected)
    model = gpuplan.load(tmp_path / "spec.yaml", device=device)
    for _ in range(2):
        np.testing.assert_array_equal(model(x=X)["y"], expected)
    assert plan_check.check_plan(model, check_workloads.create_check_workload(model, inputs={"x": X})).mismatch is None


CONDITIONAL_BLOCKS = """
inputs:
  x: f32[N, 5]
  n: i32
blocks:
  double(a): a * 2
  is_large(a): max(a) > 1000
  add_row(a, i): a + x[i]
  count_down(s): (s[0] - 1, s[1] + x[s[0] - 1 + 3 * (s[0] < 1) * 9])
  is_zero(s): s[0] == 0
  add_large(a): a + iterate(double, 99, x, until=is_large)[0, 0] / 4 + iterate(double, n, a) * 0
  is_small(a): min(a) < -1000
  increment(a): a + 1
  rotate(z): z * 1j + 1
"""


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("iterate(double, 10 ** 9, x, until=is_large)", X * 256),
        ("iterate(double, 3, x, until=is_large)", X * 8),
        ("iterate(double, n, x * 1000, until=is_large)", X * 1000),
        ("iterate(add_row, n, 0)", X.sum(0)),  # a fourth step would index out of range
        ("iterate(add_row, n - 3, 0)", 0 * X[0]),
        ("iterate(count_down, 99, [n, 0], until=is_zero)[1]", X.sum(0)),
        ("iterate(add_large, 99, x, until=is_small)", X - 3 * 7 * 64),
        ("iterate(increment, n * 31, x)", X + 93),
        ("iterate(rotate, n, x)", X * -1j + 1j),
    ],
)
def test_conditional_loop_stops_exactly(tmp_path, device, monkeypatch, expression, expected):
    monkeypatch.setattr(loops, "MAX_TRIP_COUNT_PER_DISPATCH", 8)
    path = write_spec(tmp_path, f"{CONDITIONAL_BLOCKS}graph:\n  y: {expression}\noutputs: [y]")
    model, inputs = gpuplan.load(path, device=device), {"x": X, "n": 3}
    for target in (gpuplan.load(path, device="numpy"), model, model):
        np.testing.assert_array_equal(target(**inputs)["y"], expected)
    assert plan_check.check_plan(model, check_workloads.create_check_workload(model, inputs=inputs)).mismatch is None


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("iterate(add_row, n + 1, 0)", "the index 3"),
        ("iterate(double, -n, x)", "times must be 0 or more"),
        ("iterate(double, x, x)", "times must be an integer or an i32 scalar"),
        ("iterate(double, 9, x, until=double)", "until must return a bool scalar"),
        ("iterate(double, 9, x, until=true)", "until must be a block name"),
    ],
)
def test_conditional_loop_reports_errors(tmp_path, device, expression, message):
    path = write_spec(tmp_path, f"{CONDITIONAL_BLOCKS}graph:\n  y: {expression}\noutputs: [y]")
    with pytest.raises(UserError, match=message):
        gpuplan.load(path, device=device)(x=X, n=3)


def test_conditional_loop_submits_its_steps_in_batches(tmp_path, device, monkeypatch):
    text = f"{BLOCKS}  is_large(a): max(a) > 2000 * 12\ngraph:\n  y: iterate(rotate, 10 ** 6, x * 0, until=is_large)"
    model = gpuplan.load(write_spec(tmp_path, f"{text}\noutputs: [y]"), device=device)
    ones, submissions, submit = np.full((3, 5), 4), [], device.gpu.queue.submit
    monkeypatch.setattr(device.gpu.queue, "submit", lambda: submissions.append(None) or submit())
    np.testing.assert_array_equal(model(x=ones)["y"], np.full((3, 5), 2001 * 12))
    assert len(submissions) < 100
    assert "Loops" in model.explain(dims={"N": 3}).render("text")


def test_segments_with_loop_invariant_offsets_are_searched_once(tmp_path, device):
    text = "inputs:\n  x: i32[N]\n  offsets: i32[N + 1]\nblocks:\n  step(a): segment_reduce(a, offsets, 'max') % 99\n"
    path = write_spec(tmp_path, f"{text}graph:\n  y: iterate(step, 2, x)\noutputs: [y]")
    lengths = np.array([*[0] * 1019, 2500, *[1] * 1481, *[0] * 1480])
    inputs = {"x": np.random.default_rng(0).integers(0, 10**6, len(lengths)), "offsets": np.cumsum([0, *lengths])}
    model = gpuplan.load(path, device=device)
    np.testing.assert_array_equal(model(**inputs)["y"], gpuplan.load(path, device="numpy")(**inputs)["y"])
    assert "segments.tiles" not in model.explain(dims={"N": len(lengths)}).render("text")


@pytest.mark.slow
def test_loop_body_is_planned_once(tmp_path, device):
    model = gpuplan.load(write_spec(tmp_path, format_spec("LOOP(rotate, 5001, x)")), device=device)
    report = model.explain(dims={"N": 3}, analyze=True)
    assert len(report.plan.dispatches) <= 4
    assert max(step["repeat"] for step in report.as_dict()["steps"]) == 5001
    assert all(report.render(report_format) for report_format in ("text", "html", "dot", "trace"))
    np.testing.assert_array_equal(model(x=X)["y"], run_spec(tmp_path, format_spec("LOOP(rotate, 5001, x)"), x=X)["y"])


def test_long_elementwise_loop_is_split_into_dispatches(tmp_path, device):
    trip_count = 40 * loops.MAX_TRIP_COUNT_PER_DISPATCH + 3
    model = gpuplan.load(write_spec(tmp_path, format_spec(f"LOOP(count, {trip_count}, x)")), device=device)
    assert 40 < model.explain(dims={"N": 3}).as_dict()["dispatches"] < 90
    np.testing.assert_array_equal(model(x=X)["y"], trip_count // 2 - X)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("f(a): a[1:]", r"maps f32\[3, 5\] to f32\[2, 5\]"),
        ("f(a): a[None]", "grows in every iteration"),
        ("f(a, i): a[:i]", "must be an integer, got i32"),
    ],
)
def test_rejects_invalid_loop_body(tmp_path, block, message):
    with pytest.raises(UserError, match=message):
        run_spec(
            tmp_path, f"inputs:\n  x: f32[3, 5]\nblocks:\n  {block}\ngraph:\n  y: iterate(f, 3, x)\noutputs: [y]", x=X
        )


def test_rejects_loop_with_too_many_dispatches(tmp_path):
    with pytest.raises(UserError, match="iterate fewer times"):
        gpuplan.load(write_spec(tmp_path, format_spec("LOOP(rotate, 10 ** 9, x)"))).explain(profile="h100")
