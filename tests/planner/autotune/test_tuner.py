"""Tuning, on a simulated device whose timings differ from the estimates."""

import math
from dataclasses import replace

import pytest

from cost_models.estimator import estimate_cost
from gpuplan.runtime.devices import load_profile
from planner.autotune.tuner import tune_kernels
from planner.compiler import CompileOptions, compile_graph
from tests.support.graphs import build_graph, make_compile_options

H100 = load_profile("h100")
SPEC = "inputs:\n  x: f32[1, 512]\ngraph:\n  y: tanh(x @ w.T)\noutputs: [y]"


def simulate_timings(cases, duration_seconds):
    """Return four times the estimate for every kernel except one tile config."""

    def get_kernel_us(kernel):
        is_fast_config = (kernel.config.get("threads"), kernel.config.get("rows"), kernel.config.get("lanes")) == (
            512,
            4,
            8,
        )
        return estimate_cost(kernel.stats, H100.costs).total_us * (1.1 if is_fast_config else 4)

    return [sum(get_kernel_us(dispatch.kernel) for dispatch in case.dispatches) for case in cases]


@pytest.fixture
def graph(tmp_path):
    return build_graph(tmp_path, SPEC, {"w": ((256, 512), "F16")})


def test_tuned_plan_uses_fastest_measured_kernel_over_lower_estimates(graph):
    timings = {}
    result = tune_kernels(graph, H100, CompileOptions(), {}, simulate_timings, math.inf, timings.update)
    (dispatch,) = compile_graph(graph, replace(H100, timings=timings)).dispatches
    assert (dispatch.kernel.config["threads"], dispatch.kernel.config["rows"], dispatch.kernel.is_measured) == (
        512,
        4,
        True,
    )
    assert result.is_exhaustive
    assert result.tuned_us == pytest.approx(dispatch.kernel.estimate.total_us)
    assert result.untuned_us == pytest.approx(4 * compile_graph(graph, H100).estimated_us)


def test_zero_budget_times_only_the_untuned_plan(graph):
    timings = {}
    result = tune_kernels(graph, H100, CompileOptions(), {}, simulate_timings, 0, timings.update)
    assert (result.timed_count, result.is_exhaustive, result.tuned_us) == (1, False, pytest.approx(result.untuned_us))


@pytest.mark.parametrize(("warm_up_seconds", "compile_seconds"), [(0.7, 0.25), (0.01, 1)])
def test_tuning_meets_budget_when_first_kernel_is_already_compiled(graph, warm_up_seconds, compile_seconds):
    elapsed_seconds, compiled_names = [0.0], set()

    def simulate_slow_timings(cases, duration_seconds):
        elapsed_seconds[0] += warm_up_seconds + compile_seconds * len(
            {case.name for case in cases} - compiled_names
        ) * bool(compiled_names)
        compiled_names.update(case.name for case in cases)
        return simulate_timings(cases, duration_seconds)

    result = tune_kernels(
        graph, H100, CompileOptions(), {}, simulate_slow_timings, 20, {}.update, lambda: elapsed_seconds[0]
    )
    assert not result.is_exhaustive
    assert 17 < elapsed_seconds[0] < 23


def test_hint_overrides_timings(graph):
    timings = {}
    tune_kernels(graph, H100, CompileOptions(), {}, simulate_timings, 0, timings.update)
    (dispatch,) = compile_graph(
        graph, replace(H100, timings=timings), make_compile_options("use(y, threads=1024, rows=2)")
    ).dispatches
    assert (dispatch.kernel.config["threads"], dispatch.kernel.is_measured) == (1024, False)
