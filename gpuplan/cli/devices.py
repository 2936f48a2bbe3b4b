"""The `devices`, `calibrate` and `selftest` commands."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gpuplan.cli import options
from gpuplan.cli.exit_handling import EXIT_FAILURE
from gpuplan.support.console import log_message
from specs.support.errors import UserError

if TYPE_CHECKING:
    from gpuplan.runtime.devices import Device


def devices() -> None:
    """List the devices. The first is the default."""
    from executors.webgpu.adapters import get_driver_suggestion, list_adapters

    for index, adapter in enumerate(list_adapters()):
        print(f"{index:<6} {adapter.name} ({adapter.adapter_type}, {adapter.backend}, {adapter.driver})")
    print("numpy  the reference executor, on the CPU")
    if not list_adapters():
        log_message(f"No GPU adapter was found. To use a GPU, {get_driver_suggestion()}.")


def calibrate(
    device: options.DeviceOption = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Also write the profile here, for --profile.")] = None,
) -> None:
    """Recalibrate a device. Calibration runs automatically on first use."""
    from cost_models.store import serialize_profile
    from gpuplan.diagnostics.selftest import format_profile
    from specs.support.files import write_atomically

    gpu_device = _open_gpu_device(device, "calibrate")
    start_time = time.perf_counter()
    profile = gpu_device.calibrate()
    print(f"{profile.name} ({profile.driver}), measured in {time.perf_counter() - start_time:.1f} s")
    for label, text in format_profile(profile).items():
        print(f"  {label:<12}{text}")
    if output:
        write_atomically(output, serialize_profile(replace(profile, timings={})).encode())


def selftest(device: options.DeviceOption = None) -> None:
    """Compare a device's kernels with NumPy, and print a report for a bug report. Later plans omit what fails."""
    from gpuplan.diagnostics.selftest import run_selftest

    print(report := run_selftest(_open_gpu_device(device, "selftest")))
    if not report.has_passed:
        sys.exit(EXIT_FAILURE)


def _open_gpu_device(selector: str | None, operation: str) -> "Device":
    from gpuplan.runtime.devices import open_device

    device = open_device(selector)
    if device is None:
        raise UserError(
            f"{operation} requires a GPU adapter, got --device {selector or 'numpy'}; see `gpuplan devices`"
        )
    return device
