"""Ctrl-C, closed pipes, full disks, bad caches and failing devices, through the command line."""

import errno
import gc
import itertools
import json
import os
import pickle
import pkgutil
import resource
import signal
import stat
import subprocess
import sys
import time
import zlib
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import wgpu

import gpuplan
from executors.webgpu import native
from executors.webgpu.errors import DEVICE_LOST_MESSAGE
from gpuplan.engine.request import Request
from gpuplan.runtime import plan_cache
from gpuplan.runtime.devices import Device
from gpuplan.tasks.generation import stream_token_ids
from specs.support.files import write_atomically

ROOT = Path(gpuplan.__file__).parent.parent
SCORES_SPEC = ROOT / "specs/examples/scores.yaml"
DEVICE_COMMANDS = ["generate", "arrays", "explain", "tune", "check", "bench", "calibrate"]


@pytest.fixture
def output_directory(tmp_path):
    """Return a directory with an existing output file, which a failing command must not modify."""
    (output_directory := tmp_path / "outputs").mkdir()
    (output_directory / "out.npz").write_text("before")
    return output_directory


def is_output_unchanged(output_directory):
    return {path.name: path.read_bytes() for path in output_directory.iterdir()} == {"out.npz": b"before"}


@pytest.fixture
def cli_arguments(get_model_file, tmp_path, output_directory, monkeypatch):
    monkeypatch.setattr("gpuplan.diagnostics.bench.WARM_UP_SECONDS", 0.01)
    np.savez(tmp_path / "in.npz", x=np.eye(5, 64), w=np.ones((64, 10)))
    model_path, inputs = get_model_file("tiny", "q8_0"), ["--input", tmp_path / "in.npz"]
    return {
        "generate": ["run", model_path, "-p", "a", "--raw", "-n", 8, "--temp", 0],
        "arrays": ["run", SCORES_SPEC, *inputs, "-o", output_directory / "out.npz"],
        "explain": ["explain", SCORES_SPEC, "--dim", "N=5", "--analyze"],
        "save": ["explain", SCORES_SPEC, "--profile", "h100", "--save", output_directory / "out.npz"],
        "tune": ["tune", SCORES_SPEC, "--dim", "N=5", "--budget", 0],
        "check": ["check", SCORES_SPEC, *inputs],
        "dump": ["check", SCORES_SPEC, *inputs, "--dump", "centred", "-o", output_directory / "out.npz"],
        "bench": ["bench", model_path, "-p", 0, "-n", 4, "-r", 1],
        "calibrate": ["calibrate", "-o", output_directory / "out.npz"],
    }


@pytest.fixture
def inject_before_call(monkeypatch):
    """Return a function that patches `target` to run `action` before call number `call_number`."""

    def install_hook(target, action, call_number=1):
        original, call_counter = pkgutil.resolve_name(target), itertools.count(1)

        def call_target_with_hook(*args, **options):
            if next(call_counter) == call_number:
                action()
            return original(*args, **options)

        monkeypatch.setattr(target, call_target_with_hook)

    return install_hook


@pytest.fixture
def disposable_device(run_cli, device, monkeypatch):
    """Return a device that the commands use and that a test may destroy."""
    new_device = Device(device.gpu.adapter, minimal=True)
    new_device.profile = replace(device.profile, limits=new_device.gpu.limits, subgroup=1)
    monkeypatch.setattr("gpuplan.runtime.devices._get_shared_device", lambda _: new_device)
    return new_device


def run_cli_in_subprocess(arguments, prelude="", **streams):
    program = f"{prelude}\nfrom gpuplan.cli import main\nmain()"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    streams["env"] = os.environ | {"PYTHONUNBUFFERED": ""}
    process = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], cwd=ROOT, timeout=120, **streams)
    return process.returncode, process.stdout, process.stderr


def raise_sigint():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.slow(except_ids="^arrays")
@pytest.mark.parametrize(
    ("command_name", "target", "call_number"),
    [
        ("calibrate", "executors.profiling.kernel_timer.KernelTimer.__call__", 1),
        ("generate", "gpuplan.runtime.executable_cache.load_or_compile_plan", 1),
        ("generate", "executors.runtime.upload.get_host_bytes", 3),
        ("generate", "executors.runtime.executable.Executable.submit", 3),
        ("generate", "executors.runtime.executable.GpuRunFuture.result", 5),
        ("arrays", "pathlib.Path.replace", 1),
        *((name, "executors.webgpu.native.CommandQueue.submit", 2) for name in ("explain", "tune", "check", "bench")),
    ],
)
def test_sigint_exits_silently_in_any_phase(
    run_cli, cli_arguments, inject_before_call, output_directory, monkeypatch, command_name, target, call_number
):
    monkeypatch.setattr(plan_cache, "MIN_CACHED_PLANNING_MS", np.inf)
    inject_before_call(target, raise_sigint, call_number)
    status, _, stderr = run_cli(*cli_arguments[command_name])
    assert status == 130
    assert all(line.startswith(("Calibrating", "Timing")) for line in stderr.splitlines())
    assert is_output_unchanged(output_directory)


@pytest.mark.parametrize("module", ["typer", "datetime"], ids=["first import", "NumPy import"])
def test_sigint_during_imports_exits_silently(cli_arguments, module):
    prelude = f"""import signal, sys
def interrupt_import(event, args):
    if event == "import" and args[0] == "{module}":
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt_import)"""
    assert run_cli_in_subprocess(cli_arguments["save"], prelude) == (130, b"", b"")


def test_sigint_in_finalizer_exits_with_status_130(run_cli, cli_arguments, inject_before_call):
    class InterruptingFinalizer:
        def __del__(self):
            raise_sigint()

    def run_finalizer_and_sleep():
        InterruptingFinalizer()
        for _ in range(1000):
            time.sleep(0.01)

    inject_before_call("gpuplan.api.loader.load", run_finalizer_and_sleep)
    assert run_cli(*cli_arguments["save"]) == (130, "", "")


def test_sigint_during_device_wait_raises_and_preserves_readback(device, monkeypatch):
    class InterruptingDict(dict):
        def __setitem__(self, key, value):
            monkeypatch.setattr(InterruptingDict, "__setitem__", dict.__setitem__)
            raise_sigint()

    monkeypatch.setattr(native, "_map_statuses", InterruptingDict())
    readback_buffer = device.gpu.create_staging_buffer(16)
    with pytest.raises(KeyboardInterrupt):
        device.gpu.queue.submit()
        readback_buffer.map_async()
        device.gpu.queue.wait_until_idle()
    with readback_buffer.map_array() as data:
        assert data.tolist() == [0] * 16


@pytest.mark.parametrize("command_name", ["generate", "save"])
def test_broken_pipe_exits_silently(cli_arguments, command_name):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    status, _, stderr = run_cli_in_subprocess([*cli_arguments[command_name], "--device", "numpy"], stdout=write_fd)
    os.close(write_fd)
    assert (status, stderr) == (141, b"")


def test_stdout_write_failure_is_an_error_and_stderr_write_failure_is_ignored(cli_arguments, output_directory):
    arguments = ["run", SCORES_SPEC, *cli_arguments["arrays"][2:4], "--device", "numpy"]
    with Path("/dev/full").open("wb") as full_device:
        assert run_cli_in_subprocess(arguments, stdout=full_device) == (
            2,
            None,
            b"error: No space left on device: standard output\n",
        )
        assert run_cli_in_subprocess([*arguments, "-o", output_directory / "out.npz"], stderr=full_device) == (
            0,
            b"",
            None,
        )
    assert np.load(output_directory / "out.npz")["best"].shape == (5,)


@contextmanager
def simulate_full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("command_name", ["arrays", "save", "dump", "calibrate"])
def test_full_disk_preserves_existing_output(
    run_cli, cli_arguments, output_directory, device, monkeypatch, command_name
):
    monkeypatch.setattr(Device, "calibrate", lambda _: device.profile)
    with simulate_full_disk():
        status, _, stderr = run_cli(*cli_arguments[command_name])
    assert (status, stderr) == (2, f"error: {os.strerror(errno.EFBIG)}: {output_directory / 'out.npz'}\n")
    assert is_output_unchanged(output_directory)


def test_atomic_write_preserves_permissions_symlinks_and_fifos(output_directory):
    (output_directory / "out.npz").chmod(0o600)
    (output_directory / "link").symlink_to("out.npz")
    write_atomically(output_directory / "link", b"after")
    assert (
        (output_directory / "out.npz").read_bytes(),
        stat.S_IMODE((output_directory / "out.npz").stat().st_mode),
    ) == (b"after", 0o600)
    os.mkfifo(output_directory / "pipe")
    with os.fdopen(os.open(output_directory / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        write_atomically(output_directory / "pipe", b"through")
        assert pipe.read() == b"through"


def test_unwritable_cache_is_not_fatal(run_cli, cli_arguments, device, output_directory, monkeypatch):
    expected = run_cli(*cli_arguments["generate"])[1]
    monkeypatch.setenv("GPUPLAN_CACHE", str(output_directory / "out.npz" / "cache"))
    monkeypatch.setattr(plan_cache, "MIN_CACHED_PLANNING_MS", 0)
    monkeypatch.setattr("gpuplan.runtime.devices.verify_device", lambda *_: (device.profile, []))
    monkeypatch.setattr("gpuplan.runtime.devices.measure_costs", lambda *_: device.profile)
    monkeypatch.setattr("gpuplan.runtime.devices.measure_host_link", lambda *_: device.profile.link)
    uncached_device = Device(device.gpu.adapter)
    monkeypatch.setattr("gpuplan.runtime.devices._get_shared_device", lambda _: uncached_device)
    status, text, stderr = run_cli(*cli_arguments["generate"])
    assert (status, text, stderr.count("Cannot save the profile")) == (0, expected, 1)
    status, text, stderr = run_cli(*cli_arguments["tune"])
    assert (status, "Regret" in text, stderr.count("Cannot save the timings")) == (0, True, 1)


def test_corrupt_cached_plan_is_recompiled(run_cli, cli_arguments, tmp_path, output_directory, monkeypatch):
    monkeypatch.setenv("GPUPLAN_CACHE", str(tmp_path))
    monkeypatch.setattr(plan_cache, "MIN_CACHED_PLANNING_MS", 0)
    run_cli(*cli_arguments["arrays"])
    expected, (path,) = dict(np.load(output_directory / "out.npz")), (tmp_path / "plans").iterdir()
    valid_data, cache_key = path.read_bytes(), path.name.encode()
    invalid_payloads = [b"another\n" + pickle.dumps(7), cache_key + b"\ncno_such_module\nPlan\n.", cache_key + b"\n"]
    for corrupt_data in [
        b"",
        valid_data[:-9],
        valid_data[:99] + bytes(9) + valid_data[108:],
        *map(zlib.compress, invalid_payloads),
    ]:
        path.write_bytes(corrupt_data)
        assert run_cli(*cli_arguments["arrays"])[0] == 0
        np.testing.assert_equal(dict(np.load(output_directory / "out.npz")), expected)
        assert path.read_bytes() != corrupt_data


@pytest.mark.parametrize(
    "overrides", [None, {"subgroup": 128}, {"limits": {"bindings": 99}}, {"costs": {"byte": None}}]
)
def test_incompatible_profile_is_recalibrated(device, tmp_path, monkeypatch, overrides):
    monkeypatch.setenv("GPUPLAN_CACHE", str(tmp_path))
    monkeypatch.setattr(Device, "calibrate", lambda _: "measured")
    new_device = Device(device.gpu.adapter)
    new_device._store.save_profile(replace(device.profile, limits=new_device.gpu.limits))
    fields = json.loads((path := new_device._store.directory / "profile.json").read_text())
    for key, value in (overrides or {}).items():
        fields[key] = fields[key] | value if isinstance(value, dict) else value
    path.write_text(json.dumps(fields))
    path.with_name("timings-0.json").write_text("[" * 100_000)
    assert (new_device.profile == "measured") == bool(overrides)


@pytest.mark.slow(except_ids="arrays")
@pytest.mark.parametrize("command_name", DEVICE_COMMANDS)
def test_reports_device_out_of_memory(run_cli, cli_arguments, device, output_directory, monkeypatch, command_name):
    def raise_out_of_memory(**_):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    gc.collect()
    monkeypatch.setattr(device.gpu.device, "create_buffer", raise_out_of_memory)
    status, output, stderr = run_cli(*cli_arguments[command_name])
    assert (status in (1, 2), output) == (True, "")
    assert "could not allocate" in stderr and stderr.splitlines()[-1].startswith("error: ")
    assert is_output_unchanged(output_directory)


@pytest.mark.slow
def test_generation_allocates_no_memory_after_first_token(device, get_model_file):
    """This guarantees that no allocation fails during decoding."""
    model = gpuplan.load(get_model_file("tiny", "q8_0"), device=device)
    steps = stream_token_ids(model.engine, Request([5], 300))
    next(steps)
    device.gpu.peak_bytes = allocated_bytes = device.gpu.allocated_bytes
    assert len(list(steps)) == 299
    assert device.gpu.peak_bytes == allocated_bytes
    assert model.runner.sizing.initial_cache_tokens < model.runner.context_length


def test_reports_host_out_of_memory(run_cli, cli_arguments, inject_before_call):
    inject_before_call("executors.runtime.upload.get_host_bytes", lambda: bytes(1 << 60))
    assert run_cli(*cli_arguments["generate"]) == (1, "", "error: out of memory\n")


@pytest.mark.parametrize(
    ("command_name", "target", "call_number"),
    [
        *((name, "executors.webgpu.native.CommandQueue.submit", 1) for name in DEVICE_COMMANDS),
        ("arrays", "executors.webgpu.device.Gpu.compile_shaders", 1),
        ("arrays", "executors.webgpu.device.Gpu.create_buffer", 1),
        ("arrays", "executors.webgpu.native.StagingBuffer.map_async", 1),
    ],
)
def test_lost_device_produces_no_output(
    run_cli, cli_arguments, disposable_device, inject_before_call, output_directory, command_name, target, call_number
):
    inject_before_call(target, disposable_device.gpu.device.destroy, call_number)
    status, output, stderr = run_cli(*cli_arguments[command_name])
    assert (status, output, stderr.splitlines()[-1]) == (1, "", f"error: {DEVICE_LOST_MESSAGE}")
    assert "allocate" not in stderr
    assert is_output_unchanged(output_directory)


@pytest.mark.slow
def test_device_loss_during_submit_reports_error_instead_of_aborting(cli_arguments, output_directory):
    """A driver reports a reset during submission, and wgpu then panics."""
    prelude = """from executors.webgpu import native
from executors.webgpu.adapters import list_adapters
from executors.webgpu.device import get_shared_gpu
device = get_shared_gpu(list_adapters()[0]).device
class DeviceLosingLibrary:
    def __getattr__(self, name, lib=native.lib):
        if name == "wgpuQueueSubmitForIndex":
            device.destroy()
        return getattr(lib, name)
native.lib = DeviceLosingLibrary()"""
    status, output, stderr = run_cli_in_subprocess(cli_arguments["arrays"], prelude)
    assert (status, output) == (1, b"")
    assert [line for line in stderr.decode().splitlines() if "Calibrating" not in line] == [
        f"error: {DEVICE_LOST_MESSAGE}"
    ]
    assert is_output_unchanged(output_directory)


@pytest.mark.parametrize("backtrace", ["0", "1", "full"])
def test_tokenizer_panic_prints_one_error_and_preserves_other_native_output(tmp_path, monkeypatch, backtrace):
    monkeypatch.setenv("RUST_BACKTRACE", backtrace)
    (tmp_path / "tokenizer.json").write_text('{"normalizer": {"type": "Precompiled", "precompiled_charsmap": ""}}')
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    safetensors.numpy.save_file({"a": np.zeros(1, np.float32)}, tmp_path / "model.safetensors")
    prelude = """import os
from gpuplan.cli import exit_handling
exit_handling._flush_stdout = lambda: os.write(2, b"a driver's warning\\n")"""
    status, output, stderr = run_cli_in_subprocess(["tokenize", tmp_path], prelude, stdin=subprocess.DEVNULL)
    error, *other_lines = stderr.decode().splitlines()
    assert (status, output, set(other_lines)) == (2, b"", {"a driver's warning"})
    assert error.startswith(f"error: Cannot read {tmp_path / 'tokenizer.json'} (Precompiled")
