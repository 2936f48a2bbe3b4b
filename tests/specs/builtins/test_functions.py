"""Each expression matches NumPy's result for the same text."""

import math
import random

import numpy as np
import pytest

from specs.builtins.registry import ARRAY_METHODS, BUILTIN_FUNCTIONS
from tests.support.spec_helpers import assert_matches_numpy, evaluate_expression, evaluate_with_numpy

_rng = np.random.default_rng(0)
ARRAYS = {
    "x": _rng.standard_normal((3, 4), np.float32),
    "y": _rng.standard_normal((4, 5), np.float32),
    "t": _rng.standard_normal((2, 3, 4), np.float32),
    "v": _rng.standard_normal(4, np.float32),
    "column": _rng.standard_normal((3, 1), np.float32),
    "square": _rng.standard_normal((3, 3), np.float32),
    "scalar": np.array(1.5, np.float32),
    "empty": np.zeros((0, 4), np.float32),
    "n": _rng.integers(-9, 10, (3, 4), np.int32),
    "m": np.array([3, -2, 5, -7], np.int32),
    "ids": np.array([[1, 0], [-1, 1]], np.int32),
    "at": np.array(1, np.int32),
    "p": _rng.random((3, 4)) < 0.5,
    "q": np.array([True, False, True, False]),
    "u": np.array([0, 7, 2**31, 2**32 - 1], np.uint32),
    "z": _rng.standard_normal((3, 8), np.float32).view(np.complex64),
}


def split_expressions(text):
    return [expression.strip() for line in text.strip().splitlines() for expression in line.split(";")]


OPERATORS = [
    f"{left} {operator} {right}"
    for operator in ("+", "-", "*", "/", "//", "%", "<", "<=", ">", ">=", "==", "!=")
    for left, right in [("x", "column"), ("n", "m"), ("p", "m"), ("n", "2.5"), ("-7", "m"), ("empty", "scalar")]
] + split_expressions("""
    p + q; p * q; p & q; p | q; p ^ q; ~p; p == q; p < q; p + 1; p * 0.5; p + true; p & true
    u + u; u - 8; u * 2654435761; -u; ~u; u // 3; u % 5; u ^ q; u > 7; u / 2; u ** 2; u << 5; u >> 31; u << u; u >> 40
    n << 3; m >> 1; m >> 40; 1 << abs(m); p << 2; 5 << 40 >> 38; -9 >> 1
    z + x; 2 - z; -z; z * z[0]; z * n; 2j * x; z / z[::-1]; 1 / z; z / 3; z ** 3; z ** -2; z ** 0; z ** 0.3; 2 ** z
    z == z[0]; z != 1j; (1 + 2j) * 3j; [1j, 2]; z.real; z.imag; x.imag; z.T; z[1:, ids]; z @ y; v @ z.T; z @ z.T
    n & m; n | m; n ^ 5; ~n; p & m; -x; -n; +x; 1 - scalar
    x ** 2; x ** 3; x ** 0; x ** 1; x ** -2; n ** 2; n ** 3; n ** 2.0; abs(x) ** 0.5; abs(x) ** -1.5; abs(x) ** 0.3
    2 ** x; abs(x) ** v; 2.0 ** m; x * [1, 2, 3, 4]; [[1], [2], [3]] + n
    7 // 2; -7 // 2; -7 % 3; 7 / 2; 2 ** 10; 2 ** -1; 1 < 2 < 3; 3 > 2 > 2; 6 & 3; 1e-5; 0x10; 1_000; true + true
    1 if 2 > 1 else 2; 0 or 5; 3 and 4; not 0; 2 in [1, 2]; 'a' not in ['a']; null is null; x is not null
    [1, 2] + [3]; [1, 2, 3][::-1]; [1, 2, 3][-1]; [[1, 2.5], [3, 4]]; []; x.shape == (3, 4); pi; -inf; nan
""")
FUNCTION_CALLS = split_expressions("""
    exp(x); log(abs(x)); log(x); sqrt(abs(n)); tanh(x); sin(x); cos(n); abs(x); abs(n); abs(p); exp(empty); exp(1)
    floor(x); ceil(x); floor(n); ceil(p); floor(7); ceil(2.5); power(x, 2); sqrt(scalar)
    maximum(x, v); minimum(x, 0); maximum(n, 0.5); minimum(n, m); maximum(p, q); minimum(p, q); maximum(2, 3)
    where(p, x, v); where(p, 1, 0); where(q, n, 0.5); where(n, x, 0); where(p, q, false); where(true, 1, 2.5)
    clip(x, -0.5, 0.5); clip(n, null, 3); clip(x, v, null); x.clip(0, 1)
    astype(x * 3, i32); astype(n, f32); astype(x, bool); p.astype(int32); n.astype('float32'); x.astype(n.dtype)
    argmin(x); argmin(n, axis=0); argmin(p, axis=1); argmax(p, 1); argmax(n, axis=-1, keepdims=true); x.argmax()
    argmax(t, keepdims=true); argmax(column, axis=1); argmax(scalar); x.argmin(1)
    sum(empty); sum(empty, axis=0); sum(empty, axis=1); max(empty, axis=1); sum(x, axis=()); sum([1, 2, 3])
    pad(x, 1); pad(n, [2, 0], constant_values=7); pad(p, [[0, 1], [2, 3]]); pad(empty, 1, constant_values=-inf)
    pad(v, 9, 'wrap'); pad(v, [9, 2], 'reflect'); pad(x, [[1], [9]], 'symmetric'); pad(column, 2, 'edge'); pad(x, 0)
    sliding_window_view(x, [2, 3]); sliding_window_view(t, [2, 2], [-1, -1]); sliding_window_view(v, 0)
    sliding_window_view(n, 3, axis=0); sliding_window_view(p, 1, 1); sliding_window_view(empty, 2, 1)
    x.sum(0); x.mean(); x.max(axis=1); x.min()
    reshape(x, [2, 6]); reshape(x, -1); reshape(t, (4, -1)); x.reshape(2, -1, 3); x.reshape([12])
    reshape(scalar, [1, 1]); reshape(empty, [2, 0]); reshape(empty, [-1, 2]); reshape(v[:1], [])
    transpose(t); transpose(t, [1, -1, 0]); t.transpose(2, 0, 1); t.T; v.T; scalar.T; empty.T; t.T.T; column.T
    broadcast_to(v, [2, 3, 4]); broadcast_to(column, x.shape); broadcast_to(2, 3); broadcast_to(v, [0, 4])
    concatenate([x, n]); concatenate([x, column], axis=-1); concatenate([empty, x]); concatenate([x, v], axis=null)
    concatenate([p, p], 1); concatenate([empty, empty]); concatenate([m, [1, 2]]); concatenate([n, empty])
    stack([x, n]); stack([v, v, v], axis=-1); stack([scalar, 2]); stack([empty, empty], 1)
    take(x, ids); take(x, ids, axis=1); take(t, 1, axis=-1); take(v, [3, -4]); x.take(at, 0); take(x, [], axis=0)
    arange(5); arange(2, 9, 3); arange(5, 0, -2); arange(0, 1, 0.25); arange(3.0); arange(0); arange(3, 1)
    arange(4, dtype=f32); zeros([2, 3]); zeros(0); ones(3, i32); ones([], dtype=bool)
    len(x); len([1, 2]); x.shape; x.size; t.ndim; x.shape[-1]
    cumsum(x); x.cumsum(1); sort(x); argsort(x); x.argsort(0); bincount(abs(m), minlength=8)
    arctan2(x, v); arctan2(0, m); prod(x); n.prod(1); prod(p, 0); prod(empty, 0); astype(u, i32); astype(m, u32)
    astype(abs(x) * 9, u32); astype(m[0], u32) - 4; max(u); argmin(u); sort(~u); sum(u >> 2)
    v[u % 4]; take(v, u, mode='wrap')
    take_along_axis(x, argsort(x, 0), 0); take_along_axis(t, ids[:, None], -1); take_along_axis(z, ids[0], null)
    quantile(x, 0.3); quantile(t, [0, 0.5, 1], 1); quantile(n, [[0.1]], (1, 0), keepdims=true); quantile(log(x), 0.1, 0)
    segment_reduce(v, [0, 0, 3, 4]); segment_reduce(n, [0, 1, 1, 4], 'min', 1); segment_reduce(t, [0, 2], 'prod')
    real(z); imag(z); conj(z); z.conj(); angle(z); abs(z); abs(z * 1e30) / 1e30; exp(z); log(z); sqrt(z); where(p, z, 1)
    sum(z, 0); mean(z); cumsum(z, 1); stack([z, x]); pad(z, 1, constant_values=2j); zeros(2, c64); astype(n, z.dtype)
    einsum('ij,kj', z, z); add_at(x, [0, 0], 1j); z.reshape(2, 6); len(z); zeros(z.shape); fft(empty)
    fft(z); fft(n, 7, 0); ifft(z, 3, norm='ortho'); rfft(t); rfft(x, axis=0, norm='forward'); irfft(z); irfft(z, 9, 0)
    fft2(z); ifft2(t, [3, 3], [0, 2]); rfft2(t, axes=[2, 1]); irfft2(z); irfft2(z, [2, 5], [0, 1]); irfft(z, 1)
    cumprod(x, 0); x.cumprod(0); cummax(x); cummin(x, 1); top_k(x, 2)[0]; histogram(x, 3)[0]; add_at(x, [0, 0], 1)
""") + [
    f"{name}({arguments})"
    for name in ("sum", "mean", "max", "min")
    for arguments in ("t", "t, 1", "t, axis=(2, 0), keepdims=true", "n, axis=-1", "p, axis=0", "scalar", "column, 1")
]
MATMULS = split_expressions("""
    x @ y; x @ v; v @ y; v @ v; t @ y; t @ v; x[:, 0] @ t; square @ t; t @ t.transpose(0, 2, 1); matmul(x, y)
    t[:, None] @ t.transpose(0, 2, 1); n @ n.T; n @ y; p @ q; p @ p.T; p @ m; empty @ y; empty.T @ empty
    einsum('ij,jk->ik', x, y); einsum('ij,jk', x, y); einsum('ji', x); einsum('ij->', x); einsum('ij->j', n)
    einsum('ii', square); einsum('ii->i', square); einsum('i,j->ij', v, m); einsum('ij,ij->i', x, x)
    einsum('bij,bkj->bik', t, t); einsum('...j,jk->...k', t, y); einsum('...j,...j', t, x)
    einsum('ij,ij->ij', x, column)
    einsum('ab,bc,cd->da', square, x, y); einsum(',i->i', scalar, v); einsum('ij,jk->k', empty, y)
    einsum('ij,j->i', p, q); einsum('ij->i', p); einsum('ij,j,j', p, q, m); einsum('i j, j K -> K i', x, y)
""")
SUBSCRIPTS = split_expressions("""
    x[0]; x[-1, -2]; x[1:]; x[:, ::2]; x[::-1]; x[::-2, 3:0:-1]; x[5:]; x[2:1]; x[-9:9]; x[:, -1:-9:-3]; x[()]
    t[..., 0]; t[0, ..., None]; t[None, :, newaxis]; t[...]; scalar[None]; scalar[...]; empty[:, 1]; empty[::-1]
    x[ids]; x[:, ids]; x[at]; t[..., ids]; t[0, :, ids]; t[:, 0, ids]; t[ids, 1:, 0]; t[:, ids, None, 0]; x[ids + 1]
    x[[0, 2]]; x[:, [3, -1]]; x[[[0], [1]]]; x[[]]; x[(0, 1),]; x[[0, 1], [2, 3]]; x[arange(3), argmax(x, axis=1)]
    t[ids, :, ids]; t[:, ids, [0, -1]]; t[ids, ids, ids]; t[ids, 1, ids]; t[:, ids, ..., ids]; x[ids[:0], ids[0]]
""")


@pytest.mark.parametrize("expression", OPERATORS + FUNCTION_CALLS + MATMULS + SUBSCRIPTS)
def test_expression_matches_numpy(tmp_path, expression):
    assert_matches_numpy(evaluate_expression(tmp_path, expression, ARRAYS), evaluate_with_numpy(expression, ARRAYS))


def test_every_function_and_method_has_a_case():
    text = " ".join(FUNCTION_CALLS + MATMULS)
    random_functions = {"uniform", "normal", "integers", "threefry2x32"}
    not_in_numpy = {*random_functions, "erfinv", "erf", "select_keys", "refuse", "wrapping_add", "wrapping_multiply"}
    assert {name for name in BUILTIN_FUNCTIONS if f"{name}(" not in text} == not_in_numpy
    assert [name for name in ARRAY_METHODS if f".{name}(" not in text] == []


def test_random_subscripts_match_numpy(tmp_path):
    rng = random.Random(0)
    parts = ["0", "-1", ":", "::-1", "1:", ":0", "-2::-2", "ids", "[1, 0]", "at"]
    for _ in range(100):
        subscripts = rng.choices(parts, k=rng.randint(1, 3))
        for extra in rng.sample(["None", "None", "..."], rng.randint(0, 2)):
            subscripts.insert(rng.randint(0, len(subscripts)), extra)
        expression = f"t[{', '.join(subscripts)}]"
        assert_matches_numpy(evaluate_expression(tmp_path, expression, ARRAYS), evaluate_with_numpy(expression, ARRAYS))


@pytest.mark.parametrize(
    ("expression", "equivalent"),
    [
        ("-1 < x < 1", "(-1 < x) & (x < 1)"),
        ("p - q", "p.astype(i32) - q"),
        ("m ** -1", "1 / m"),
        ("[10, 20][ids]", "array([10, 20])[ids]"),
        ("[[1, 2], [3, 4]][:, 0]", "[1, 3]"),
        ("astype(2 ** 31 - 1, i32)", "2 ** 31 - 1"),
        ("zeros(astype(2.9, i32))", "zeros(2)"),
    ],
)
def test_extensions_to_numpy_have_documented_semantics(tmp_path, expression, equivalent):
    assert_matches_numpy(evaluate_expression(tmp_path, expression, ARRAYS), evaluate_with_numpy(equivalent, ARRAYS))


def test_erf_matches_math_erf(tmp_path):
    assert_matches_numpy(evaluate_expression(tmp_path, "erf(v)", ARRAYS), [math.erf(value) for value in ARRAYS["v"]])


@pytest.mark.parametrize(("options", "window"), [("", None), (", causal=true", 5), (", causal=true, window=2", 2)])
def test_attention_with_shared_heads_matches_numpy(tmp_path, options, window):
    rng = np.random.default_rng(1)
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in [(5, 4, 6), (5, 2, 6), (5, 2, 3)])
    scores = np.einsum("thd,shd->hts", q, k.repeat(2, axis=1)) / math.sqrt(6)
    distance = np.arange(5)[:, None] - np.arange(5)
    weights = np.exp(scores) * ((distance >= 0) & (distance < window) if window else 1)
    expected = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v.repeat(2, axis=1))
    assert_matches_numpy(
        evaluate_expression(tmp_path, f"attention(q, k, v{options})", {"q": q, "k": k, "v": v}), expected
    )


@pytest.mark.parametrize(
    ("expression", "equivalent"),
    [
        ("linear(x, y.T)", "x @ y"),
        ("linear(x, y.T, y[0])", "x @ y + y[0]"),
        ("rms_norm(x, v, 0.1)", "x / sqrt((x * x).mean(1)[:, None] + 0.1) * v"),
        ("layer_norm(x, v, 2)", "(x - x.mean(1)[:, None]) / sqrt(x.var(1)[:, None] + 1e-5) * v + 2"),
        ("softmax(x, 0)", "exp(x) / exp(x).sum(0)"),
        ("softmax(m * 1000.0)", "[0.0, 0, 1, 0]"),
        ("log_softmax(v)", "v - log(exp(v).sum())"),
        ("relu(x)", "x * (x > 0)"),
        ("sigmoid(x * 100)", "(1 + tanh(x * 50)) / 2"),
        ("silu(x)", "x / (1 + exp(-x))"),
        ("gelu([-1, 0, 2])", "[-0.158655, 0, 1.9545]"),
        ("gelu_tanh([-1, 0, 2])", "[-0.158808, 0, 1.954598]"),
        ("split_heads(x, 2)", "x.reshape(3, 2, 2)"),
        ("join_heads(t)", "t.reshape(2, 12)"),
        ("rope_frequencies(4, 100)", "[1, 0.1]"),
        ("llama3_frequencies(2 * pi * [8, 2.5, 0.5], 2, 1, 4, 1)", "2 * pi * array([8, 2.5 * 0.75, 0.25])"),
        ("rope([[[1, 0, 0, 0]]], [3], [1, 0.1], length=4)", "[[[cos(3), 0, sin(3), 0]]]"),
        ("rope([[[1, 0, 5, 6]]], [3], [1], length=4, gain=2)", "[[[2 * cos(3), 2 * sin(3), 5, 6]]]"),
        ("yarn_frequencies(8, 16, 4, 2 * pi * 8.5, 8, 3)", "[1, 0.5 * (0.5 + 0.5 / 4), 0.25 / 4, 0.125 / 4]"),
        ("rope([[[0, 0, 0, 1]]], [3], [1, 0.1], true, 4)", "[[[0, 0, -sin(0.3), cos(0.3)]]]"),
    ],
)
def test_library_blocks_match_equivalent_expressions(tmp_path, expression, equivalent):
    assert_matches_numpy(
        evaluate_expression(tmp_path, expression, ARRAYS, import_libraries=True),
        evaluate_with_numpy(equivalent, ARRAYS),
    )


NUMPY_LIBRARY_CALLS = [
    *[
        "square(x)",
        "sign(x)",
        "sign(ids)",
        "log2(abs(x))",
        "log10(abs(x))",
        "round(arange(-7, 7) / 4 * 2)",
        "round(ids)",
    ],
    *["any(x > 1, 0)", "all(x > -1, axis=1, keepdims=true)", "any(ids)", "var(x)", "std(t, (0, 2), keepdims=true)"],
    *["outer(x, v)", "zeros_like(ids)", "ones_like(x)", "full([2, 3], 7)", "linspace(-1, 2, 7)", "linspace(3, 4, 1)"],
    *["eye(3)", "tril(t)", "triu(x > 0, 1)", "expand_dims(x, -1)", "roll(x, 5)", "roll(t, -1, 1)"],
    *split_expressions("""
        tan(x); arctan(ids); arcsin(x); arccos(x); log1p(x * 1e-6) * 1e6; log1p(x); expm1(x * 1e-6) * 1e6; expm1(x)
        isnan(log(x)); isfinite(1 / ids); isinf(1 / ids); isnan(ids); nansum(log(x), 0); nansum(ids); nanmean(log(x))
        median(x); median(t, 1, keepdims=true); median(ids, [0, 1]); median([1, inf, inf]); var(z); tril(z)
        norm(t); norm(x, 'fro'); norm(v, 1); norm(x, inf, 0); norm(x, -inf, 1, true); norm(ids, 0, 1); norm(z, 3, 1)
        diag(v); diag(ids[0], -2); diag(v, 1); diag(x); diag(x, 2); diag(x, -1); diag(x, 9); diag(v[:0])
        tile(v, 2); tile(x, [2, 1, 3]); tile(t, [2, 0]); tile(5, 3); diff(x); diff(t, 2, 1); diff(x > 0); diff(v, 5)
        searchsorted(sort(v), x); searchsorted([0, 1, 1, 3], ids, 'right'); searchsorted(v[:0], 1); searchsorted([1], 2)
        searchsorted([1, inf, nan, nan], [nan, inf]); searchsorted([1, inf, nan, nan], [nan, inf], 'right')
        interp(x, sort(v), v); interp([-1, 0, 0.5, 2, 3, nan], [0, 2], [1, 5], -9, 9); interp(ids, [0], [4])
        convolve(v, x[0, :2]); convolve(v[:2], v, 'same'); convolve(v, [1, 2, 3], 'valid'); convolve(ids[0], [1, 2])
        convolve(v, [inf, 1]); convolve(z[0], v); fftfreq(5, 0.1); fftfreq(4); rfftfreq(7)
        fftshift(t); fftshift(z, 0); ifftshift(t, [2, 1]); fftshift(v[:0]); hanning(7); hanning(1); hanning(0)
        percentile(x, 30); percentile(t, [0, 45], 1); angle(rfft(arange(10) % 2 * v[0] ** 2)[::5])
    """),
]


@pytest.mark.parametrize("expression", NUMPY_LIBRARY_CALLS)
def test_numpy_library_matches_numpy(tmp_path, expression):
    arrays = {name: ARRAYS[name] for name in ("x", "v", "t", "ids", "z")}
    assert_matches_numpy(
        evaluate_expression(tmp_path, expression, arrays, import_libraries=True),
        evaluate_with_numpy(expression, arrays),
    )
