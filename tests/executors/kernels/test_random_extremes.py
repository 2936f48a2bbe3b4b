"""Random specs on NaN, infinities, large magnitudes and out-of-range indices. The oracle is plain NumPy, in 64 bits."""

import os

import numpy as np
import pytest

from specs.support.errors import SpecError
from tests.support.generators.random_specs import DIM_SIZES, NUMPY_NAMESPACE
from tests.support.graphs import build_graph, run_plan, run_reference

GRAPH_COUNT = int(os.environ.get("GPUPLAN_TEST_GRAPHS", "24"))
SPECIAL_VALUES = (np.nan, np.inf, -np.inf, 0.0, -0.0)
# Exact operations, after which f32 and f64 take the same branches. `f` is a float array, and `i` an integer one.
EXACT_FLOAT_TEMPLATES = (
    *("maximum({f}, {g})", "minimum({f}, {g})", "clip({f}, -1e9, 3)", "-{f}", "abs({f})", "floor({f})", "{f}[::-1]"),
    *("where({f} < {g}, {f}, {g})", "where({f} != {f}, {g}, {f})", "abs({f}) % abs({g})", "sort({f}, axis=0)"),
    *("cummax({f}, 1)", "cummin({f}, 0)", "maximum(min({f}, axis=1, keepdims=true), {g})"),
    *("reshape({f}, -1)[{i}]", "{f}[{i}, {j} % 2 - 1]", "take({f}, {i}, mode='clip')"),
)
INTEGER_TEMPLATES = (
    *("{i} + {j}", "{i} - {j}", "{i} * {j}", "-{i}", "abs({i})", "{i} // {j}", "{i} % {j}", "{i} % 5 - 2"),
    *("cumsum({i}, 1)", "sum({i}, axis=0) + {j}", "argsort({f}, stable=true)", "argmax({f}, axis=0) + {i}"),
)
# Inexact operations, used only as outputs. Sums use absolute values, since cancellation has unbounded relative error.
FINAL_TEMPLATES = (
    *("sin({f})", "cos({f})", "tanh({f})", "erf({f})", "log({f})", "sqrt({f})", "exp(minimum({f}, 9))", "{f} ** 0.3"),
    *("{f} + {g}", "{f} * {g}", "{f} / {g}", "{f} % {g}", "sum(abs({f}), axis=0)", "cumsum(abs({f}), 1)"),
    *("abs({f}) @ transpose(abs({g}))", "add_at(abs({f}), {i}[:, 0], abs({g}))"),
)


def generate_floats(rng, shape):
    values = rng.choice([-1, 1], shape) * 10 ** rng.uniform(-9, 15, shape)
    return np.float32(np.where(rng.random(shape) < 2 / values.size, rng.choice(SPECIAL_VALUES, shape), values))


def generate_integers(rng, shape):
    bound = rng.choice([shape[0], shape[0], shape[0] + 1, 50_000, 2**31])
    return rng.integers(-bound, bound, shape)


def generate_case(seed):
    """Return a spec, its inputs, and NumPy's value of each expression; None if NumPy raises or a value exceeds i32."""
    rng = np.random.default_rng(seed)
    shape = tuple(rng.choice(DIM_SIZES, 2).tolist())
    float_names, integer_names = ["f0", "f1"], ["i0", "i1"]
    inputs = {name: generate_floats(rng, shape) for name in float_names}
    inputs |= {name: generate_integers(rng, shape) for name in integer_names}
    expressions = {}
    for step in range(6):
        templates = FINAL_TEMPLATES if step >= 4 else (EXACT_FLOAT_TEMPLATES, INTEGER_TEMPLATES)[rng.integers(2)]
        operands = [*rng.choice(float_names, 2, replace=False), *rng.choice(integer_names, 2, replace=False)]
        name = f"v{len(expressions)}"
        expressions[name] = rng.choice(templates).format(**dict(zip("fgij", operands, strict=True)))
        if templates is not FINAL_TEMPLATES:
            (integer_names if templates is INTEGER_TEMPLATES else float_names).append(name)
    declarations = "".join(f"  {name}: {name[0]}32{list(shape)}\n" for name in inputs)
    graph_source = "".join(f'  {name}: "{expression}"\n' for name, expression in expressions.items())
    return (
        f"inputs:\n{declarations}graph:\n{graph_source}outputs: [{', '.join(expressions)}]",
        inputs,
        compute_expected_values(expressions, inputs),
    )


def compute_expected_values(expressions, inputs):
    values = {name: array.astype(np.result_type(array, np.int64)) for name, array in inputs.items()}
    for name, expression in expressions.items():
        try:
            with np.errstate(all="ignore"):
                result = values[name] = eval(expression, NUMPY_NAMESPACE, values)
        except IndexError:
            return None
        if result.dtype.kind == "i" and (result != result.astype(np.int32)).any():
            return None
    return {name: values[name] for name in expressions}


@pytest.mark.slow(except_ids="^[0-7]$")
@pytest.mark.parametrize("seed", range(GRAPH_COUNT))
def test_result_matches_numpy_or_error_includes_line_number(device, tmp_path, seed):
    spec_body, inputs, expected = generate_case(seed)
    graph = build_graph(tmp_path, spec_body)
    for run_graph in (lambda: run_reference(graph, inputs), lambda: run_plan(device, graph, inputs)):
        if expected is None:
            with pytest.raises(SpecError, match=r"spec.yaml:\d+: (the result overflows|.* the index)"):
                run_graph()
            continue
        for name, actual in run_graph().items():
            tolerance = 1e-5 if actual.dtype.kind == "f" else 0
            np.testing.assert_allclose(
                actual, expected[name], rtol=tolerance, atol=1e-37, err_msg=f"{name} of {spec_body}"
            )
