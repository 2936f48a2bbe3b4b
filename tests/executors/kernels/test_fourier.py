"""The FFT kernel, the rules that reduce other lengths to it, and complex inputs and outputs."""

import numpy as np
import pytest

import gpuplan
from gpuplan.api import check_workloads, plan_check
from gpuplan.runtime.devices import load_profile
from planner.compiler import compile_graph
from specs.support.errors import UserError
from tests.support.graphs import build_graph
from tests.support.spec_helpers import evaluate_with_numpy, write_spec

RNG = np.random.default_rng(0)


def load_expression(directory, expression, shape, device, *hints):
    text = f"inputs:\n  z: c64{list(shape)}\ngraph:\n  y: {expression}\noutputs: [y]"
    z = RNG.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]
    return gpuplan.load(write_spec(directory, text), device=device, hints=hints), z


@pytest.mark.parametrize(
    ("expression", "shape", "hints"),
    [
        ("fft(z)", (3, 512), ["use(y, fft, radix=16, threads=64, split=0)"]),
        ("fft(z) * z", (5, 360), ["use(y, fft, radix=8, split=1)"]),
        ("ifft(z)", (70, 2), []),
        ("fft(z, axis=0)", (3 * 5 * 13, 5), []),
        ("fft(z)", (2, 37), []),  # Bluestein's algorithm
        ("ifft(z)", (2 * 7 * 11 * 12,), []),  # exceeds 16 KiB of workgroup memory
        ("irfft2(rfft2(z.real) * z[:, :4], [6, 7])", (6, 7), []),
        ("sum(abs(rfft(z.imag)[:, ::-2]), 1)", (9, 48), ["use(y, fft)"]),
    ],
)
def test_transform_matches_numpy_and_passes_check(minimal_device, tmp_path, expression, shape, hints):
    model, z = load_expression(tmp_path, expression, shape, minimal_device, *hints)
    expected = evaluate_with_numpy(expression, {"z": z.astype(np.complex128)})
    np.testing.assert_allclose(model(z=z)["y"], expected, rtol=0, atol=6e-7 * np.abs(expected).max())
    assert plan_check.check_plan(model, check_workloads.create_check_workload(model, inputs={"z": z})).mismatch is None


@pytest.mark.parametrize(
    ("expression", "kernel_count"),
    [("irfft(rfft(x * 2) * x[0, :2049]) + x", 2), ("max(fft(x).real[:, :99], axis=1)", 1)],
)
def test_transform_fuses_with_its_neighbours(tmp_path, expression, kernel_count):
    graph = build_graph(tmp_path, f"inputs:\n  x: f32[4096, 4096]\ngraph:\n  y: {expression}\noutputs: [y]")
    plan = compile_graph(graph, load_profile("h100"))
    assert [dispatch.kernel.variant for dispatch in plan.dispatches] == ["fft"] * kernel_count


def test_complex_arrays_stay_on_the_device_and_in_state_for_any_row_count(device, tmp_path):
    text = """
    inputs:
      z: c64[N, 4]
    state:
      total: {type: "c64[4]", next: "total + sum(z, 0)"}
    graph:
      y: fft(z) + total
    outputs: [y]
    """
    model, total = gpuplan.load(write_spec(tmp_path, text), device=device), 0
    for row_count in (3, 3):
        z = RNG.standard_normal((row_count, 4)) + 1j
        y = model.on_device(z=model.to_device(z))["y"]
        assert (y.shape, y.dtype) == ((row_count, 4), np.complex64)
        np.testing.assert_allclose(np.asarray(y), np.fft.fft(z) + total, atol=1e-5)
        total += z.sum(0)
    for row_count in (0, 5, 7):
        assert model(z=np.ones((row_count, 4)))["y"].shape == (row_count, 4)
    with pytest.raises(UserError, match="must contain complex numbers"):
        model(z=[["a"] * 4])
