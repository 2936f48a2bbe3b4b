"""Compares the specs in specs/examples with NumPy implementations."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import gpuplan
from gpuplan.api import check_workloads, plan_check
from gpuplan.inputs import array_files
from tests.support.graphs import assert_close

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "specs" / "examples"
SIZE_OVER_GRID_LIMIT = 65_536 * 32 + 19  # exceeds 65,535 workgroups at 32 elements per workgroup


def load_example(directory, name, device, hints=(), **params):
    text = (EXAMPLES_DIRECTORY / f"{name}.yaml").read_text()
    for key, value in params.items():
        text, substitution_count = re.subn(rf"(?m)^  {key}: \d+$", f"  {key}: {value}", text)
        assert substitution_count == 1
    (directory / f"{name}.yaml").write_text(text)
    return gpuplan.load(directory / f"{name}.yaml", device=device, hints=hints)


def create_black_scholes_case(rng, size):
    spot, strike, years = rng.uniform([[5], [5], [0.25]], [[30], [50], [10]], (3, size))
    cdf = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2, otypes=[float])
    total_volatility, discounted_strike = 0.3 * np.sqrt(years), strike * np.exp(-0.02 * years)
    d1 = np.log(spot / discounted_strike) / total_volatility + total_volatility / 2
    cdf_d1, cdf_d2 = cdf(d1), cdf(d1 - total_volatility)
    prices = {
        "call": spot * cdf_d1 - discounted_strike * cdf_d2,
        "put": discounted_strike * (1 - cdf_d2) - spot * (1 - cdf_d1),
    }
    return {"spot": spot, "strike": strike, "years": years}, prices, {}


def create_nbody_case(rng, size):
    position, mass = np.asfortranarray(rng.standard_normal((size, 3))), rng.random(size)
    accelerations = [
        mass / (((position - body_position) ** 2).sum(1) + 0.01) ** 1.5 @ (position - body_position)
        for body_position in position
    ]
    return {"position": position, "mass": mass}, {"acceleration": np.reshape(accelerations, (size, 3))}, {}


def create_kmeans_case(rng, size):
    """The clusters are well separated, so that no label depends on rounding. One centre gets no points."""
    true_centres = np.array([[0, 0], [9, 0], [0, 9], [50, 50]])
    points, start = true_centres[rng.integers(0, 3, size)] + rng.uniform(-1, 1, (size, 2)), true_centres + 1
    centres = start.astype(float)
    for _ in range(2):
        labels = np.linalg.norm(points[:, None] - centres, axis=2).argmin(1)
        for label in np.unique(labels):
            centres[label] = points[labels == label].mean(0)
    return {"points": points, "start": start}, {"centres": centres, "labels": labels}, {"steps": 2}


def create_heat_case(rng, size):
    start, steps = (
        rng.random((size, 1 if size == SIZE_OVER_GRID_LIMIT else 13)),
        3 if size == SIZE_OVER_GRID_LIMIT else 1000,
    )
    u = np.pad(start * 1e3, 1)
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return {"start": start * 1e3}, {"temperature": u[1:-1, 1:-1]}, {"steps": steps}


def create_histogram_case(rng, size):
    pixels = rng.integers(0, 1025, (size, 3)) / 1024
    return {"pixels": pixels}, {"counts": np.histogram(pixels @ [0.25, 0.625, 0.125], 256, (0, 1))[0]}, {}


def create_prefix_sum_case(rng, size):
    payments = rng.integers(-90, 91, size)
    balance = 100.0 + np.cumsum(payments)
    return {"payments": payments}, {"balance": balance, "overdrawn": balance < 0}, {}


def create_fft_filter_case(rng, size):
    signals = rng.standard_normal((size, 60))
    gain = 1 / np.sqrt(1 + (np.fft.fftfreq(60) / 0.05) ** 8)
    return {"signals": signals}, {"filtered": np.fft.ifft(np.fft.fft(signals) * gain).real}, {}


def assert_matches_numpy(directory, create_case, size, device, hints=()):
    """Assert that the example matches NumPy, and return its model and inputs."""
    inputs, expected, params = create_case(np.random.default_rng(0), size)
    model = load_example(
        directory, create_case.__name__.removeprefix("create_").removesuffix("_case"), device, hints, **params
    )
    dtypes = {"f": np.float32, "i": np.int32, "b": np.bool_}
    assert_close(model(**inputs), {name: array.astype(dtypes[array.dtype.kind]) for name, array in expected.items()})
    return model, inputs


CASE_FACTORIES = [
    create_black_scholes_case,
    create_nbody_case,
    create_kmeans_case,
    create_heat_case,
    create_histogram_case,
    create_prefix_sum_case,
    create_fft_filter_case,
]


@pytest.mark.parametrize("size", [0, 1, 401])
@pytest.mark.parametrize("create_case", CASE_FACTORIES)
def test_example_matches_numpy(tmp_path, device, create_case, size):
    assert_matches_numpy(tmp_path, create_case, size, "numpy")
    model, inputs = assert_matches_numpy(tmp_path, create_case, size, device)
    if size > 1:
        assert (
            plan_check.check_plan(model, check_workloads.create_check_workload(model, inputs=inputs)).mismatch is None
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_case",
    [create_black_scholes_case, create_kmeans_case, create_heat_case, create_histogram_case, create_prefix_sum_case],
)
def test_example_matches_numpy_with_over_65535_workgroups(tmp_path, device, create_case):
    """Scans and scatters process more elements per workgroup; the general kernel tests cover a scan that large."""
    model, _ = assert_matches_numpy(
        tmp_path,
        create_case,
        SIZE_OVER_GRID_LIMIT,
        device,
        ["use(rows, threads=32, rows=32)"] * (create_case in CASE_FACTORIES[:4]),
    )
    if create_case in CASE_FACTORIES[:4]:
        (entry,) = model.executable_cache._entries.values()
        assert max(dispatch.kernel.stats.workgroup_count for dispatch in entry.plan.dispatches) > 65_535


@pytest.mark.parametrize(
    "create_case", [create_nbody_case, create_kmeans_case, create_histogram_case, create_prefix_sum_case]
)
def test_example_matches_numpy_on_folded_grid(tmp_path, device, create_case, monkeypatch):
    """Lower the grid limit, since reaching the real one takes too much time or memory on a software device."""
    monkeypatch.setattr("planner.codegen.templating.MAX_WORKGROUPS_PER_DIMENSION", 2)
    monkeypatch.setattr("gpuplan.runtime.plan_cache.MIN_CACHED_PLANNING_MS", math.inf)
    hints = {create_nbody_case: ["use(rows, rows=1)"], create_histogram_case: ["use(scatter, rounds=1, quads=1)"]}.get(
        create_case, []
    )
    model, _ = assert_matches_numpy(
        tmp_path, create_case, 103 if create_case is create_nbody_case else 4099, device, hints
    )
    (entry,) = model.executable_cache._entries.values()
    workgroup_counts = [
        (math.prod(dispatch.kernel.grid), dispatch.kernel.stats.workgroup_count) for dispatch in entry.plan.dispatches
    ]
    assert any(launched_count > required_count for launched_count, required_count in workgroup_counts), (
        "some workgroups should be idle"
    )


def compute_mandelbrot(width, height, steps):
    c = (np.arange(width) + 0.5) / width * 3.2 - 2.2 + 1j * ((np.arange(height)[:, None] + 0.5) / height * 2.4 - 1.2)
    z, iteration_counts = np.zeros_like(c), np.zeros(c.shape)
    for _ in range(steps):
        is_bounded = abs(z) <= 2
        z[is_bounded] = z[is_bounded] ** 2 + c[is_bounded]
        iteration_counts += is_bounded
    shade = np.where(iteration_counts < steps, np.sqrt(iteration_counts / steps), 0)
    return np.stack([shade**2, shade, np.sqrt(shade)], -1)


@pytest.mark.parametrize(("width", "height", "steps"), [(0, 3, 5), (1, 1, 5), (101, 67, 30), (1451, 1447, 3)])
def test_mandelbrot_matches_numpy(tmp_path, device, width, height, steps):
    hints = ["use(rows, threads=32, rows=32)"] * (width > 1000)
    model = load_example(tmp_path, "mandelbrot", device, hints, width=width, height=height, steps=steps)
    image, expected = model()["image"], compute_mandelbrot(width, height, steps)
    # On the set's boundary, rounding determines the iteration at which a point escapes.
    assert image.shape == expected.shape
    assert np.count_nonzero(abs(image - expected) > 1e-6) <= image.size // 2000
    if steps == 30:
        array_files.write_outputs(tmp_path / "set.png", model())
        np.testing.assert_allclose(np.asarray(Image.open(tmp_path / "set.png")), image * 255, atol=0.501)
        assert model.explain().as_dict()["dispatches"] <= 2


@pytest.mark.parametrize("profile", ["h100", "llvmpipe"])
@pytest.mark.parametrize(
    ("name", "dims"),
    [
        *[("nbody", {"N": size}) for size in (1009, 20_000, 100_003)],
        *[("kmeans", {"N": 100_003, "K": k, "D": d}) for k, d in ((1000, 2), (257, 32))],
    ],
)
def test_pairwise_arrays_are_not_materialized(name, dims, profile):
    memory = gpuplan.load(EXAMPLES_DIRECTORY / f"{name}.yaml").explain(dims=dims, profile=profile).as_dict()["memory"]
    assert memory["scratch"] + memory["weights"] <= 2 * memory["inputs"]


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
@pytest.mark.parametrize("dtype", ["<f8", ">f4", "<f2", "<i8", "u1"])
def test_reads_inputs_in_numpy_dtypes_and_formats(tmp_path, suffix, dtype):
    pixels, path = np.array([[0, 0, 1], [1, 1, 0]], dtype, order="F"), tmp_path / f"in.{suffix}"
    if suffix == "safetensors":
        save_file({"pixels": np.ascontiguousarray(pixels)}, path)
    else:
        np.save(path, pixels) if suffix == "npy" else np.savez_compressed(path, pixels=pixels)
    results = load_example(tmp_path, "histogram", "numpy")(**array_files.read_inputs([f"pixels={path}"]))
    array_files.write_outputs(tmp_path / "out.npy", results)
    assert np.flatnonzero(np.load(tmp_path / "out.npy")).tolist() == [32, 224]


@pytest.mark.parametrize("size", [0, 1, 401])
def test_conjugate_gradient_solves_a_sparse_system_and_stops(device, size):
    matrix, b = 2.1 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1), np.random.default_rng(0).random(size)
    rows, columns = np.nonzero(matrix)
    inputs = {"data": matrix[rows, columns], "indices": columns, "indptr": np.searchsorted(rows, np.arange(size + 1))}
    outputs = gpuplan.load(EXAMPLES_DIRECTORY / "conjugate_gradient.yaml", device=device)(b=b, **inputs)
    assert np.linalg.norm(matrix @ outputs["x"] - b) <= 1.1e-4 * np.linalg.norm(b)
    assert min(size, 20) <= outputs["steps"] <= min(size, 40)  # the bound for a condition number of 41 is 38


def test_monte_carlo_matches_a_numpy_simulation(tmp_path, device):
    outputs = load_example(tmp_path, "monte_carlo", device, paths=20_000, days=8)(spot=100, seed=1)
    log_returns = np.random.default_rng(0).normal((0.02 - 0.045) / 8, 0.3 / math.sqrt(8), (400_000, 8))
    payoffs = math.exp(-0.02) * np.maximum(100 * np.exp(log_returns.cumsum(1)).mean(1) - 100, 0)
    assert outputs["standard_error"] == pytest.approx(payoffs.std() / math.sqrt(20_000), rel=0.05)
    assert outputs["price"] == pytest.approx(payoffs.mean(), abs=3 * float(outputs["standard_error"]))
