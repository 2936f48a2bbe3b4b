"""An array spec gives NumPy's result for the same inputs, or an error that names its line."""

import math

import numpy as np
import pytest

import gpuplan

NAN, INF = math.nan, math.inf
SPECIAL_VALUES = np.float32(
    [NAN, INF, -INF, 0, -0.0, 1, -1, 2, -2, 3, -3, 0.1, -0.5, 1e-8, 360, 1e8, -1e12, 1.7e9, 3e37]
)
NUMPY_NAMES = vars(np) | {
    "erf": np.vectorize(math.erf),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "cummax": np.maximum.accumulate,
    "cummin": np.minimum.accumulate,
    "i32": np.int64,
    "f32": np.float32,
}
TIMESTAMPS = 1_700_000_000 + np.arange(100)


@pytest.fixture
def load_spec(tmp_path, any_device):
    def load_spec_text(spec_text):
        path = tmp_path / "case.yaml"
        path.write_text(f"spec: 1\nimport: [nn, numpy]\n{spec_text}")
        return gpuplan.load(path, device=any_device)

    return load_spec_text


@pytest.fixture
def evaluate_expressions(load_spec):
    """Return a function that evaluates expressions, placed from line 4 of a spec, on typed copies of its inputs."""

    def run_expression_spec(*expressions, blocks="", **inputs):
        lines = "".join(f'  y{index}: "{expression}"\n' for index, expression in enumerate(expressions))
        declarations = "".join(
            f"  {name}: {'f32' if np.asarray(x).dtype.kind == 'f' else 'i32'}{list(np.shape(x))}\n"
            for name, x in inputs.items()
        )
        names = [f"y{index}" for index in range(len(expressions))]
        outputs = load_spec(f"graph:\n{lines}inputs:\n{declarations}blocks:\n{blocks}\noutputs: [{', '.join(names)}]")(
            **inputs
        )
        return [outputs[name] for name in names]

    return run_expression_spec


@pytest.fixture
def assert_matches_numpy(evaluate_expressions):
    def assert_expressions_match(*expressions, rtol=2e-6, **inputs):
        wide_inputs = {name: np.asarray(x, np.result_type(np.asarray(x), np.int64)) for name, x in inputs.items()}
        for expression, actual in zip(expressions, evaluate_expressions(*expressions, **inputs), strict=True):
            with np.errstate(all="ignore"):
                expected = np.asarray(eval(expression, NUMPY_NAMES, wide_inputs)).astype(actual.dtype)
            tolerances = {"rtol": rtol, "atol": 1e-34} if actual.dtype.kind == "f" else {"rtol": 0}
            np.testing.assert_allclose(actual, expected, err_msg=expression, **tolerances)

    return assert_expressions_match


def test_unary_functions_match_numpy_at_special_values(assert_matches_numpy):
    functions = ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos", "floor", "ceil", "abs", "relu", "sigmoid", "sign")
    identities = ("x != x", "x == x", "x >= x", "x - x", "x * 0", "0 * x", "astype(x, bool)", "~(x < 1)")
    other_expressions = ("x ** 0.3", "x ** 0", "clip(x, -1, 1)", "round(x)", "tanh(x) / x", "sin(x) / x")
    assert_matches_numpy(
        *(f"{name}(x)" for name in functions), *identities, *other_expressions, rtol=1e-5, x=SPECIAL_VALUES
    )


def test_binary_functions_match_numpy_at_special_values(assert_matches_numpy):
    expressions = ("maximum(x, y)", "minimum(x, y)", "x % y", "x // y", "x ** y", "x / y", "x * y", "x < y", "x != y")
    selections = ("where(x < y, x, y)", "where(x >= y, y, x)", "where(x < 0, 0, x)", "where(x < y, 1, 2)")
    assert_matches_numpy(*expressions, *selections, rtol=1e-5, x=SPECIAL_VALUES[:, None], y=SPECIAL_VALUES)


def test_relative_error_is_bounded_at_every_magnitude(assert_matches_numpy):
    rng = np.random.default_rng(0)
    x = np.float32(rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-30, 38, 20_000))
    x[:3000] = np.arange(3000) * 3 * np.pi / 2
    near_one = np.float32(1 + rng.choice([-1, 1], 2000) * 10 ** rng.uniform(-7, -0.1, 2000))
    assert_matches_numpy("sin(x)", "cos(x)", "tanh(x)", "erf(x)", "log(abs(x))", "log(u)", x=x, u=near_one)


def test_large_power_of_a_base_near_one_matches_numpy(assert_matches_numpy):
    assert_matches_numpy("x ** y", x=np.float32([1.0001, 0.999999, 1.0000001]), y=np.float32([1e4, 1e6, 1e7]))


def test_float_remainder_is_exact(assert_matches_numpy):
    rng = np.random.default_rng(1)
    x, y = np.float32(rng.choice([-1, 1], (2, 20_000)) * 10 ** rng.uniform(-25, 38, (2, 20_000)))
    x[:3], y[:3] = [1e8, 1, 1e12], [3, 0.1, 360]
    assert_matches_numpy("x % y", rtol=0, x=x, y=y)


@pytest.mark.parametrize("length", [7, 1031, 32_769])
def test_reductions_and_scans_propagate_nan(assert_matches_numpy, length):
    x = np.arange(length, dtype=np.float32)
    x[5] = NAN
    assert_matches_numpy("max(x)", "min(x)", "argmax(x)", "argmin(x)", "cummax(x)", "cummin(x)", x=x)


@pytest.mark.parametrize(
    ("expression", "x"),
    [
        ("sum(x)", [50_000] * 100_000),
        ("arange(60000) ** 2 / 1e6 + x", 0),
        ("x + 1", [0, 2**31 - 1]),
        ("x - 2", [1 - 2**31]),
        ("x * x", [3, 65_536]),
        ("-x", [-(2**31)]),
        ("abs(x)", [-(2**31)]),
        ("x // -1", [-(2**31)]),
        ("cumsum(x)[-1]", [2**30] * 5),
        ("cumprod(x)", [1000] * 4),
        ("x @ x", [40_000] * 2),
        ("add_at(zeros(2, i32), [0, 0, 0], x)", [2**30] * 3),
        ("iterate(double, 40, x)", [1]),
    ],
)
def test_integer_overflow_is_an_error(evaluate_expressions, expression, x):
    with pytest.raises(gpuplan.UserError, match=r"case.yaml:[48]: the result overflows i32"):
        evaluate_expressions(expression, blocks="  double(a): a * 2", x=x)


def test_integer_arithmetic_at_i32_bounds_does_not_overflow(assert_matches_numpy):
    x = np.array([2**31 - 2, 1 - 2**31, 46_340, -46_340, 0])
    assert_matches_numpy("x + 1", "x - 1", "-x", "x[2:] * x[2:]", "sum(x)", "cumsum(x)", "x // -1", x=x)


def test_wrapping_arithmetic_matches_int32(evaluate_expressions):
    x = np.int32([1, 2**31 - 1, -77])
    (actual,) = evaluate_expressions("wrapping_add(wrapping_multiply(x, 1103515245), 12345)", x=x)
    np.testing.assert_array_equal(actual, x * np.int32(1103515245) + np.int32(12345))


@pytest.mark.parametrize("value", [NAN, INF, 2.0**31, -3e9])
def test_conversion_outside_i32_is_an_error(evaluate_expressions, value):
    with pytest.raises(gpuplan.UserError, match=r"case.yaml:4: .* outside the range of i32"):
        evaluate_expressions("astype(x, i32)", x=[-(2.0**31), value])


def test_large_integers_combine_exactly_with_float_literals(assert_matches_numpy):
    expressions = ("t - 1.7e9", "1700000000.5 - t", "t + -1.7e9", "t > 1700000050.5", "t == 1700000007.0", "t % 60.0")
    assert_matches_numpy(*expressions, "t // 7.0 > 0", "-t - 1.7e9", t=TIMESTAMPS)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("reshape(x, [2, 2])[i * 0, i]", "the input i holds the index 3, for an axis of length 2"),
        ("x[arange(4) + 1]", "the expression computes the index 4, for an axis of length 4"),
        ("x[i - 5]", "the expression computes the index -5, for an axis of length 4"),
        ("arange(3)[arange(4)] + x", "the expression computes the index 3, for an axis of length 3"),
        ("add_at(x, i + 1, 1)", "the expression computes the index 4, for an axis of length 4"),
        ("bincount(i, minlength=3)", "bincount got the value 3, and minlength=3"),
        ("bincount(i - 1, minlength=9)", "bincount got the value -1"),
        ("histogram(x / (x - 3), 3)[0]", "the histogram's range is not finite"),
        ("histogram(x + 1.7e9, 4)[0]", "too narrow for the bin count"),
        ("histogram(x, 4, [x[3], x[0]])[0]", "is reversed"),
    ],
)
def test_index_out_of_range_is_an_error(evaluate_expressions, expression, message):
    with pytest.raises(gpuplan.UserError, match=rf"case.yaml:4: .*{message}"):
        evaluate_expressions(expression, x=np.float32([0, 1, 2, 3]), i=[0, 3])


def test_take_supports_clip_and_wrap_modes(assert_matches_numpy):
    expressions = ("take(x, i, mode='clip')", "take(x, i, mode='wrap')", "take(x, [9], mode='clip')")
    assert_matches_numpy(*expressions, x=np.float32([5, 6, 7]), i=[-7, -1, 0, 3, 2**31 - 1])


@pytest.mark.parametrize("shape", [(70_001,), (3, 5), (2, 33_001)])
def test_padding_lanes_do_not_trigger_bounds_checks(assert_matches_numpy, shape):
    """The lanes past an array's end read zeros or the next row, for which these indices would be out of range."""
    i = np.random.default_rng(2).integers(100, 103, shape)
    expressions = ("x[i - 100]", "x[i - 100][..., ::-1]", "max(x[i - 100], axis=-1)", "cumsum(x[i - 100], axis=-1)")
    assert_matches_numpy(*expressions, "bincount(reshape(i, -1) - 100, minlength=3)", x=np.float32([1, 2, 4]), i=i)


@pytest.mark.parametrize(
    ("x", "arguments"),
    [
        (TIMESTAMPS, "4"),
        (TIMESTAMPS, "7, [1700000010, 1700000080]"),
        (TIMESTAMPS, "300, [1699999999.5, 1700000099.25]"),
        (TIMESTAMPS[:3], "16"),
        (TIMESTAMPS[[0, 0]], "5"),
        (np.random.default_rng(3).integers(-(2**31), 2**31, 1000), "13"),
        (np.float32([1, 2, NAN, INF, -INF, 3]), "3, [0, 3]"),
    ],
)
def test_histogram_counts_are_exact(assert_matches_numpy, x, arguments):
    assert_matches_numpy(f"histogram(x, {arguments})[0]", x=x)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (TIMESTAMPS, "cannot represent the value 1700000001"),
        ([2**24 + 1], "cannot represent the value 16777217"),
        (np.ma.masked_equal([1.0, -9999, 3], -9999), "has masked values"),
        ([1.0, np.ma.masked_array(2.0, True)], "has masked values"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*converting a masked element")
def test_lossy_input_is_an_error(load_spec, x, message):
    model = load_spec("inputs:\n  x: f32[N]\ngraph:\n  y: mean(x)\noutputs: [y]")
    with pytest.raises(gpuplan.UserError, match=message):
        model(x=x)
    assert model(x=np.ma.masked_array([2**40, 2**41, 0]))["y"] == 2**40


def test_state_is_separate_for_each_shape(load_spec):
    model = load_spec(
        "inputs:\n  x: f32[N]\nstate:\n  total: {type: 'f32[N]', next: y}\ngraph:\n  y: total + x\noutputs: [y]"
    )
    results = [model(x=np.ones(length))["y"].tolist() for length in (2, 2, 3, 2)]
    assert results == [[1, 1], [2, 2], [1, 1, 1], [3, 3]]


@pytest.mark.parametrize("method", ["__call__", "on_device"])
def test_failed_call_leaves_state_unchanged(load_spec, method):
    model = load_spec(
        "inputs:\n  i: i32\nstate:\n  total: {type: 'f32[2]', next: y}\ngraph:\n  y: add_at(total, i, 1)\noutputs: [y]"
    )
    call_model = getattr(model, method)
    call_model(i=0)
    with pytest.raises(gpuplan.UserError, match="the index 2"):
        call_model(i=2)
    assert np.asarray(call_model(i=1)["y"]).tolist() == [1, 1]


def test_runtime_error_propagates_only_to_dependent_device_arrays(tmp_path, device):
    models = []
    for name, expression in (("checked", "x * 2"), ("unchecked", "x // 2")):
        (path := tmp_path / f"{name}.yaml").write_text(
            f"spec: 1\ninputs:\n  x: i32[N]\ngraph:\n  y: {expression}\noutputs: [y]"
        )
        models.append(gpuplan.load(path, device=device))
    double, halve = (lambda x, model=model: model.on_device(x=x)["y"] for model in models)
    earlier_array, failed_array, later_array = double([1]), halve(double([2**30])), double([3])
    for _ in range(200):
        later_array = halve(double(later_array))
        assert len(later_array.statuses) <= 65
    assert (int(np.asarray(earlier_array)[0]), int(np.asarray(later_array)[0])) == (2, 6)
    for read in (
        lambda: np.asarray(failed_array),
        lambda: models[1](x=failed_array),
        lambda: np.asarray(halve(failed_array)),
    ):
        with pytest.raises(gpuplan.UserError, match=r"checked.yaml:5: the result overflows"):
            read()
