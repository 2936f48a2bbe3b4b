import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuplan

ROOT = Path(gpuplan.__file__).parent.parent
EXAMPLE = ROOT / "specs/examples/scores.yaml"


@pytest.mark.slow
def test_quantize_option_applies_to_plan(run_cli, get_model_file):
    status, output, _ = run_cli("explain", get_model_file("tiny", "f16"), "--quantize", "Q4_0", "--profile", "h100")
    assert status == 0 and "Q4_0" in output and "F16" not in output


def write_example_inputs(directory, row_count):
    rng = np.random.default_rng(row_count)
    x, w = rng.standard_normal((row_count, 64)), np.asfortranarray(rng.standard_normal((64, 10), np.float32))
    np.save(directory / "x 1.npy", x)
    np.save(directory / "w.npy", w)
    centred = x - x.mean(axis=-1, keepdims=True)
    scores = centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5) @ w
    return ["--input", f"x={directory / 'x 1.npy'}", "--input", f"w={directory / 'w.npy'}"], scores


@pytest.mark.parametrize("row_count", [0, 1, 7, 70_001])
def test_example_runs_from_npy_files_for_any_row_count(run_cli, tmp_path, row_count):
    arguments, scores = write_example_inputs(tmp_path, row_count)
    assert run_cli("run", EXAMPLE, *arguments, "--output", tmp_path / "out.npz")[:2] == (0, "")
    results = np.load(tmp_path / "out.npz")
    np.testing.assert_allclose(results["scores"], scores, atol=1e-4)
    np.testing.assert_array_equal(results["best"], results["scores"].argmax(axis=-1))


def test_missing_adapter_falls_back_to_numpy_and_suggests_a_driver(tmp_path):
    arguments, scores = write_example_inputs(tmp_path, 3)
    no_driver_env = dict.fromkeys(
        ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES"], "/nonexistent.json"
    )
    script = "import executors.webgpu.adapters as a; a.list_adapters = tuple" if sys.platform != "linux" else "pass"
    command = [sys.executable, "-c", f"{script}; from gpuplan.cli import main; main()", "run", EXAMPLE, *arguments]
    command += ["-o", tmp_path / "out.npz"]
    process = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=os.environ | no_driver_env, check=True
    )
    assert [line for line in process.stderr.splitlines() if "Wrote" not in line] == [process.stderr.splitlines()[0]]
    assert "driver" in process.stderr.splitlines()[0]
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["scores"], scores, atol=1e-4)


def test_output_is_utf_8_in_any_locale():
    command = [sys.executable, "-m", "gpuplan", "explain", EXAMPLE, "--profile", "h100"]
    process = subprocess.run(command, capture_output=True, cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "µs".encode() in process.stdout


def test_run_streams_text_to_stdout_and_statistics_to_stderr(run_cli, get_model_file):
    arguments = ("run", get_model_file("tiny", "q8_0"), "-p", "a", "--raw", "-n", 5, "--seed", 3)
    status, text, stderr = run_cli(*arguments)
    assert (status, text) == (0, run_cli(*arguments)[1])
    assert text.strip()
    assert "5 generated" in stderr


@pytest.mark.slow
def test_explain_json_has_documented_fields(run_cli, get_model_file):
    report = json.loads(run_cli("explain", get_model_file("tiny", "q8_0"), "--analyze", "--format", "json")[1])
    assert {"device", "estimated_us", "dispatches", "memory_bytes", "planning_ms", "steps"} <= report.keys()
    for step in report["steps"]:
        assert {"id", "kernel", "config", "fused", "repeat", "estimated_us", "alternatives"} <= step.keys()
        assert step["actual_us"] > 0
    assert sum(step["repeat"] for step in report["steps"]) == report["dispatches"]
    assert [row["tokens"] for row in report["verification"]] == [2, 3, 4, 6, 8, 12, 16]
    assert report["verification"][-1]["estimated_us"] > report["estimated_us"]
    assert "fn main" in run_cli("explain", EXAMPLE, "--wgsl", 1, "--profile", "h100")[1]


@pytest.mark.slow
def test_bench_prints_json(run_cli, get_model_file, monkeypatch):
    monkeypatch.setattr("gpuplan.diagnostics.bench.WARM_UP_SECONDS", 0.01)
    arguments = ("bench", get_model_file("tiny", "q8_0"), "-r", 2, "--format", "json")
    rows = json.loads(run_cli(*arguments, "-p", 4, "-n", 3)[1]) + json.loads(
        run_cli(*arguments, "-p", 0, "-n", 2, "-d", 4)[1]
    )
    assert [row["test"] for row in rows] == ["pp4", "tg3", "tg2"]
    assert all(row["tokens_per_second"] > 0 for row in rows)


def test_explain_reports_steps_as_tuned_after_tune(run_cli, device, monkeypatch):
    monkeypatch.setattr(device, "profile", device.profile)
    assert "Regret" in run_cli("tune", EXAMPLE, "--dim", "N=5", "--budget", 0)[1]
    steps = json.loads(run_cli("explain", EXAMPLE, "--dim", "N=5", "--format", "json")[1])["steps"]
    assert all(step["tuned"] for step in steps)


def test_devices_lists_numpy_last(run_cli, adapter):
    lines = run_cli("devices")[1].splitlines()
    assert any(adapter.name in line for line in lines)
    assert lines[-1].startswith("numpy")


@pytest.mark.slow
def test_calibration_with_time_budget_is_cached(adapter, tmp_path, monkeypatch):
    from gpuplan.runtime.devices import Device

    monkeypatch.setenv("GPUPLAN_CACHE", str(tmp_path))
    profile = Device(adapter).calibrate(seconds=4)
    monkeypatch.delattr(Device, "calibrate")
    assert Device(adapter).profile == profile
    assert profile.subgroup > 1 or "subgroup" not in adapter.handle.features


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.yaml"], "missing.yaml"),
        (["run", EXAMPLE], "missing required input x, w"),
        (["run", EXAMPLE, "-p", "hello"], "not a language model"),
        (["run", EXAMPLE, "--input", "x=nowhere.npy"], "nowhere.npy"),
        (["run", EXAMPLE, "--input", f"x={EXAMPLE}"], "numpy.save"),
        (["explain", EXAMPLE, "--device", "voodoo"], "no device matches 'voodoo'"),
        (["explain", EXAMPLE, "--device", "numpy"], "NumPy has no plan"),
        (["explain", EXAMPLE, "--dim", "M=3"], "no size 'M'"),
        (["explain", EXAMPLE, "--dim", "N"], "N=1024"),
        (["explain", EXAMPLE, "--profile", "h10"], "Did you mean 'h100'"),
        (["explain", EXAMPLE, "--memory-limit", "lots"], "4GB"),
        (["explain", EXAMPLE, "--wgsl", "99"], "step number from 1 to"),
    ],
)
def test_user_error_prints_short_message_and_exits_with_status_2(run_cli, arguments, message):
    status, output, stderr = run_cli(*arguments)
    assert (status, output) == (2, "")
    assert message in stderr
    assert len(stderr.splitlines()) <= 2
