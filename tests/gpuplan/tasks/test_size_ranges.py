"""A range plan handles all row counts of its range, and its outputs match those of an exact-shape plan."""

import gc
from unittest import mock

import numpy as np
import pytest

import gpuplan
from gpuplan.runtime.executable_cache import ExecutableCache
from tests.support.graphs import assert_close
from tests.support.spec_helpers import write_spec

SPEC = """
import: [nn, numpy]
inputs:
  x: f32[N, 64]
  w: f32[64, 10]
  ids: i32[N]
graph:
  y: {}
outputs: [y]
"""


def create_inputs(row_count):
    rng = np.random.default_rng(row_count)
    x, w = rng.standard_normal((row_count, 64), np.float32), rng.standard_normal((64, 10), np.float32)
    return {"x": x, "w": w, "ids": rng.integers(1, 10, row_count)}


@pytest.fixture
def load_models(tmp_path, device):
    """Return a function that loads a spec on the device and on NumPy, and calls the device model once."""

    def load_models(expression, **options):
        path = write_spec(tmp_path, SPEC.format(expression))
        model = gpuplan.load(path, device=device, **options)
        model(**create_inputs(3))
        return model, gpuplan.load(path, device="numpy")

    return load_models


@pytest.mark.parametrize(
    ("expression", "hints"),
    [
        ("softmax(rms_norm(x) @ w)", ()),
        *(("x @ w", f"use({variant})") for variant in ("matvec", "panel", "tiled")),
        ("x * 2 + 1", "use(vectors)"),
        ("(x - mean(x, axis=0)) / std(x, axis=0)", ()),
        ("x.T @ x / N", ()),
        ("add_at(zeros([10, 64]), ids, x) + argmax(x)", ()),
        ("cumsum(w[0][ids - 1] + x[:, 0])", ()),
    ],
)
def test_new_row_count_in_a_cached_range_is_not_recompiled(load_models, expression, hints):
    model, reference = load_models(expression, hints=hints)
    model(**{**create_inputs(2048), "x": np.full((2048, 64), np.nan)})  # fills the padding of later calls
    for row_count in (1025, 2047, 1500):
        inputs = create_inputs(row_count)
        expected = reference(**inputs)
        with (
            mock.patch("gpuplan.tasks.size_ranges.bind_spec", None),
            mock.patch.object(ExecutableCache, "_create_entry", None),
        ):
            assert_close(model(**inputs), expected, 1e-4)
            outputs = model.on_device(**{name: model.to_device(array) for name, array in inputs.items()})
            assert_close({"y": np.asarray(outputs["y"])}, expected, 1e-4)


def test_range_plan_skips_padding_in_a_two_dimensional_grid(tmp_path, device):
    path = write_spec(tmp_path, "inputs:\n  x: f32[N]\ngraph:\n  y: x * 2\noutputs: [y]")
    model = gpuplan.load(path, device=device, hints="use(y, rows, threads=32, rows=32)")
    for row_count in (1, 2**21 + 33, 2**22 - 1):
        x = np.arange(row_count, dtype=np.float32)
        np.testing.assert_array_equal(model(x=x)["y"], x * 2)


def test_range_plan_skips_runtime_checks_on_padding_rows(load_models):
    model, reference = load_models("w[0][ids]")
    with pytest.raises(gpuplan.UserError, match="the index 10"):
        model(**{**create_inputs(200), "ids": [1] * 199 + [10]})
    assert_close(model(**create_inputs(199)), reference(**create_inputs(199)))


@pytest.mark.parametrize("expression", ["x[1:] - x[:-1]", "sort(x, axis=0)", "x / sqrt(N)"])
def test_padding_sensitive_spec_falls_back_to_exact_shape_plans(load_models, expression):
    model, reference = load_models(expression)
    assert_close(model(**create_inputs(5)), reference(**create_inputs(5)))


def test_range_above_the_binding_limit_falls_back_to_exact_shape_plans(tmp_path, device):
    path = write_spec(tmp_path, "inputs:\n  x: f32[N]\ngraph:\n  y: x * 2\noutputs: [y]")
    model = gpuplan.load(path, device=device)
    for row_count in (1, 2**25 + 1):
        x = np.arange(row_count, dtype=np.float32)
        np.testing.assert_array_equal(model(x=x)["y"], x * 2)


def test_range_plan_rejects_mismatched_shapes(load_models):
    model, _ = load_models("x @ w")
    model(**create_inputs(5))
    with pytest.raises(gpuplan.UserError, match="N is 6 in the input x, but 7 in ids"):
        model(**{**create_inputs(6), "ids": [0] * 7})


def test_new_row_counts_allocate_no_device_memory(load_models, device):
    model, _ = load_models("argmax(rms_norm(x) @ w, axis=-1)")
    model(**create_inputs(4))
    gc.collect()
    allocated_bytes = device.gpu.allocated_bytes
    for row_count in range(5, 205):
        assert model(**create_inputs(row_count))["y"].shape == (row_count,)
    assert device.gpu.allocated_bytes <= allocated_bytes
