"""Array functions on more than 65,535 workgroups. A software device would take minutes, so these need a GPU."""

import json

import numpy as np
import pytest

from executors.runtime.session import Session
from planner.compiler import compile_graph
from tests.support.graphs import assert_close, build_graph, make_compile_options, run_reference

ROWS, FFT = "rows, threads=32, rows=32", "fft, threads=64, radix=4"
ROW_SHAPE = (2_100_001, 3)
# The expression of x, the shape of x, and the smallest tile of the variant under test.
CASES = [
    ("stack([tan(x), arcsin(x), arccos(x), arctan(x), arctan2(x, x[::-1]), log1p(x), expm1(x)])", (400_009,), ROWS),
    ("stack([isnan(log(x)), isfinite(log(x))])", ROW_SHAPE, ROWS),
    ("stack([nansum(log(x), 1), nanmean(sqrt(x + [1, 0, 0]), 1), prod(x, 1), norm(x, axis=1)], 1)", ROW_SHAPE, ROWS),
    ("concatenate([diff(x), tile(x, 2), convolve(x, [1, -2, 0.5]), diag(x[:1451]).reshape(-1)])", (2_100_001,), ROWS),
    ("searchsorted(sort(x[:99, 0]), x) + interp(x, [-0.5, 0, 0.7], [3, -1, 2])", ROW_SHAPE, ROWS),
    ("take_along_axis(x, argsort(-x), 1) + median(x, 1)[:, None] + quantile(x, [0.2, 0.6, 1], 1).T", ROW_SHAPE, ROWS),
    ("astype(abs(x) * 128, u32) * 2654435761 << 3 >> 5", ROW_SHAPE, ROWS),
    ("uniform(x, seed=1) + normal(x, seed=2) + integers(9, size=x.shape, seed=3)", ROW_SHAPE, ROWS),
    ("iterate(halve, 99, x, until=is_small) * 64", ROW_SHAPE, ROWS),
    ("ifft(fft(x) * 1j).imag", (65_537, 256), FFT),
    ("irfft(rfft(x) * (2 + 1j))", (65_537, 512), FFT),
    ("ifft2(fft2(x) * 1j).imag + irfft2(rfft2(x))", (65_537, 16, 16), FFT),
    ("fft(x).imag", (3 << 23,), FFT),
    ("segment_reduce(x, arange(len(x) // 3 + 1) * 3)", (3 * 4_200_013,), "segments, threads=64, items=4"),
    ("csr_matvec(x, astype(x * 1024, i32), arange(len(x) + 1), x)", (8_300_009,), "segments, threads=64, items=4"),
    ("sort(x)", (33_554_467,), "radix_sort, threads=128, items=4"),
    ("argsort(x)", (33_554_467,), "radix_sort, threads=128, items=4"),
    ("x.T", (8209, 8191), "transpose, threads=64, columns=8"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("expression", "shape", "tile"), CASES)
def test_function_matches_reference_above_grid_dimension_limit(request, adapter, tmp_path, expression, shape, tile):
    if adapter.adapter_type == "CPU":
        pytest.skip("test_array_functions.py folds smaller grids on a software device")
    device, inputs = request.getfixturevalue("device"), {"x": np.random.default_rng(0).random(shape, np.float32) - 0.25}
    blocks = "blocks:\n  halve(a): a / 2\n  is_small(a): max(a) < 0.01\n"
    text = f"inputs:\n  x: f32{list(shape)}\n{blocks}graph:\n  y: {json.dumps(expression)}\noutputs: [y]"
    graph = build_graph(tmp_path, text, imports="numpy, sparse")
    plan = compile_graph(graph, device.profile, make_compile_options(f"use({tile})"))
    folded_variants = {
        dispatch.kernel.variant.split(".")[0] for dispatch in plan.dispatches if dispatch.kernel.grid[1] > 1
    }
    assert tile.split(",")[0] in folded_variants
    assert_close(Session(device.gpu).create_executable(plan).submit(inputs).result(), run_reference(graph, inputs))
