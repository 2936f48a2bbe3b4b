"""A suggestion for an unknown name never leads to a different computation."""

import numpy as np
import pytest

import gpuplan
from specs.binding import suggestions
from specs.builtins.registry import BUILTIN_FUNCTIONS
from specs.support.errors import SpecError

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)


def evaluate_spec_expression(directory, expression):
    path = directory / "spec.yaml"
    path.write_text(
        f"spec: 1\nimport: [numpy, nn]\ninputs:\n  x: f32[2, 3]\ngraph:\n  y: ({expression})\noutputs: [y]\n"
    )
    return gpuplan.load(path, device="numpy")(x=X)["y"]


def get_error_message(directory, expression):
    with pytest.raises(SpecError) as error_info:
        evaluate_spec_expression(directory, expression)
    return error_info.value.message


@pytest.mark.parametrize(
    "expression",
    [
        *("linalg.solve(x, x)", "linalg.inv(x)", "random.rand(2)", "x.nanmedian()", "x.nanmax()"),
        *(
            f"{name}(x)"
            for name in ("nanmedian", "Ptp", "sinh", "log1mexp", "exp2", "erfc", "selu", "softmin", "logit")
        ),
    ],
)
def test_offers_no_replacement_for_an_unsupported_function(tmp_path, expression):
    message = get_error_message(tmp_path, expression)
    assert "Did you mean" not in message and "Write" not in message


def test_numpy_names_are_not_treated_as_typos():
    scope = {"format": None, **BUILTIN_FUNCTIONS}
    names = {name for module in (np, np.linalg, np.ndarray) for name in dir(module) if name.islower()} - scope.keys()
    assert [
        name
        for name in names
        if "Did you mean"
        in suggestions.suggest_for_unknown_name(name, scope) + suggestions.suggest_for_unknown_method(name)
    ] == []


@pytest.mark.parametrize(
    ("typo", "expected"),
    [("maen", "mean"), ("Mean", "mean"), ("sofmax", "softmax"), ("concatinat", "concatenate"), ("x.resape", "reshape")],
)
def test_corrects_typos(tmp_path, typo, expected):
    assert get_error_message(tmp_path, f"{typo}(x)").endswith(f"Did you mean '{expected}'?")


@pytest.mark.parametrize(
    ("original", "suggestion", "replacement", "expected"),
    [
        ("complex(x, x)", "x + 1j * y", "abs(x + 1j * x)", abs(X + 1j * X)),
        ("rsqrt(x)", "x ** -0.5", None, 1 / np.sqrt(X)),
        ("e", "exp(1)", None, np.e),
        ("hstack([x, x])", "concatenate([a, b], 1)", "concatenate([x, x], 1)", np.hstack([X, X])),
        ("vstack([x, x])", "stack([a, b]) for vectors", "stack([x[0], x[1]])", np.vstack([X[0], X[1]])),
        ("x.flatten(1)", "reshape(x, [len(x), -1])", None, X),
        ("x.unsqueeze(0)", "expand_dims(x, axis)", "expand_dims(x, 0)", X[None]),
        ("x.squeeze(0)", "x[0] for axis 0", "x[:1][0]", X[:1].squeeze(0)),
        ("flip(x)", "x[::-1, ::-1]", None, np.flip(X)),
        ("split(x, 2)", "x[:n] and x[n:] for axis 0", "x[:1]", np.split(X, 2)[0]),
        ("x.size(1)", "x.shape[axis]", "x.shape[1]", 3),
        ("x.where(x > 2, 0)", "where(condition, x, y)", "where(x > 2, x, 0)", np.where(X > 2, X, 0)),
        ("x.var()", "divides by N, as NumPy does", "var(x)", X.var()),
    ],
)
def test_suggested_replacement_matches_numpy(tmp_path, original, suggestion, replacement, expected):
    assert suggestion in get_error_message(tmp_path, original)
    result = evaluate_spec_expression(tmp_path, replacement or suggestion)
    assert np.shape(result) == np.shape(expected)
    np.testing.assert_allclose(result, expected, rtol=1e-6)
