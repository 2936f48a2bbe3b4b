"""The report of `gpuplan selftest`: a device's properties, and its thorough verification."""

import platform
import time
from collections import Counter
from importlib.metadata import distributions
from itertools import islice
from typing import NamedTuple

from cost_models.profile import Profile
from executors.verification.device_verification import KernelCheck
from executors.webgpu.adapters import Adapter
from gpuplan.runtime.devices import Device
from planner.explain.text import format_config, format_exclusions, wrap_text
from specs.support.formatting import format_bytes, format_count


class SelftestReport(NamedTuple):
    adapter: Adapter
    profile: Profile
    checks: list[KernelCheck]
    has_timestamps: bool
    seconds: float

    @property
    def has_passed(self) -> bool:
        """Whether every kernel and feature worked. Timestamps do not count, since the host's clock replaces them."""
        subjects = {exclusion.subject for exclusion in self.profile.exclusions}
        return not any(check.failure for check in self.checks) and subjects <= {"timestamps"}

    def __str__(self) -> str:
        versions = [
            f"{name} {package.version}"
            for name in ("gpuplan", "wgpu")
            for package in islice(distributions(name=name), 1)
        ]
        failures = [check for check in self.checks if check.failure]
        totals = Counter(check.variant for check in self.checks)
        failure_counts = Counter(check.variant for check in failures)
        fields = [
            ("Software", ", ".join([*versions, f"Python {platform.python_version()}"])),
            ("System", platform.platform()),
            ("Device", f"{self.profile.name} ({self.adapter.adapter_type}, {self.profile.driver.strip()})"),
            *format_profile(self.profile).items(),
            ("Clock", "the device's timestamps" if self.has_timestamps else "the host's"),
            ("Passed", ", ".join(f"{name} {count - failure_counts[name]}/{count}" for name, count in totals.items())),
            *(
                ("Failed", f"{case_name}: {variant} {format_config(settings)} {failure}")
                for case_name, variant, settings, failure in failures
            ),
        ]
        result = "PASSED" if self.has_passed else "FAILED"
        summary = f"{len(self.checks) - len(failures)} of {format_count(len(self.checks), 'kernel')} agree with NumPy"
        lines = [line for label, text in fields for line in wrap_text(f"{label:<12}", text)]
        return "\n".join([*lines, f"{result}: {summary}, in {self.seconds:.0f} s."])


def format_profile(profile: Profile) -> dict[str, str]:
    """Return the text of each line that describes `profile`, by label."""
    costs, limits = profile.costs, profile.limits
    return {
        "Limits": f"{limits.threads} threads, {limits.shared_bytes >> 10} KiB of workgroup memory, {limits.bindings} "
        f"buffers of {format_bytes(limits.binding_bytes)}, {'f16' if limits.has_f16 else 'no f16'}",
        "Launch": f"{costs.launch:,.1f} µs",
        "Memory": f"{costs.bandwidth / 1e3:,.0f} GB/s",
        "Units": f"{costs.units:.0f}",
        "Subgroups": f"{profile.subgroup} lanes" if profile.subgroup > 1 else "not used",
        "Excluded": format_exclusions(profile.exclusions) or "nothing",
    }


def run_selftest(device: Device) -> SelftestReport:
    """Verify `device` thoroughly and recalibrate it. Later plans omit what fails."""
    start_time = time.perf_counter()
    profile = device.calibrate(is_thorough=True)
    seconds = time.perf_counter() - start_time
    return SelftestReport(device.gpu.adapter, profile, device.kernel_checks, device.gpu.has_timestamps, seconds)
