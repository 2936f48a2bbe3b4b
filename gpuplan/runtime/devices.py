"""An open device with its profile, which is measured at first use and then cached."""

import operator
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, reduce
from pathlib import Path

from cost_models import store
from cost_models.exclusions import Exclusion
from cost_models.profile import CostParameters, DeviceLimits, Profile
from executors.locking import synchronized, synchronized_cached_property
from executors.profiling.kernel_timer import KernelTimer
from executors.profiling.link_bandwidth import measure_host_link
from executors.verification.device_verification import KernelCheck, verify_device, verify_formats
from executors.verification.subgroups import measure_subgroup_size
from executors.webgpu.adapters import Adapter, find_adapter, get_driver_suggestion
from executors.webgpu.device import Gpu, get_shared_gpu
from executors.webgpu.errors import ShaderCompileError
from gpuplan.support.console import log_message
from planner.autotune.calibration import CALIBRATION_SECONDS, measure_costs
from planner.autotune.tuner import Timings
from planner.explain.text import format_exclusions
from planner.plan.physical_plan import Plan
from planner.version import compute_code_digest
from specs.support.errors import DeviceError, UserError, suggest_name

MAX_COMPILE_FAILURES = 3  # of one variant's configs for one fusion range


class Device:
    def __init__(self, adapter: Adapter, minimal: bool = False) -> None:
        self.gpu = Gpu(adapter, minimal=True) if minimal else get_shared_gpu(adapter)
        self._store = store.ProfileStore(
            adapter.name, adapter.backend, adapter.driver, self.gpu.limits, minimal, compute_code_digest()
        )
        self._reported_save_failures: set[str] = set()
        self._compile_failure_counts: Counter[tuple[str, str]] = Counter()  # by variant and fingerprint
        self._latest_pipelines: Sequence[object] = ()  # referenced so that they stay cached until an executable exists
        self.kernel_checks: list[KernelCheck] = []  # the results of the latest calibration in this process

    @synchronized_cached_property
    def profile(self) -> Profile:
        """The stored profile, or a new one if a driver setting reduced the limits or the subgroup size.

        Kernels that assume larger subgroups would give wrong results.
        """
        stored_profile = self._store.load_profile()
        if (
            stored_profile
            and all(map(operator.le, stored_profile.limits, self.gpu.limits))
            and stored_profile.subgroup <= self.gpu.subgroup_size
        ):
            return stored_profile
        return self.calibrate()

    @synchronized
    def calibrate(self, seconds: float = CALIBRATION_SECONDS, is_thorough: bool = False) -> Profile:
        """Verify the device's kernels, time those that work for about `seconds`, and store the resulting profile."""
        gpu, adapter = self.gpu, self.gpu.adapter
        duration = "about a minute" if is_thorough else "a few seconds, once"
        log_message(f"Calibrating {adapter.name}; this takes {duration}.")
        driver = f"{adapter.backend} {adapter.driver}"
        profile = Profile(adapter.name, driver, gpu.limits, 1, CostParameters(), device_type=adapter.device_type)
        profile, self.kernel_checks = verify_device(gpu, measure_subgroup_size(gpu, profile), is_thorough)
        if all(check.failure for check in self.kernel_checks) and self.kernel_checks:
            raise DeviceError(
                f"no kernel works on {adapter.name} ({driver}): {format_exclusions(profile.exclusions[:1])}. "
                "Update its driver, or choose another from `gpuplan devices`"
            )
        timer = KernelTimer(gpu)
        profile = measure_costs(profile, timer, time.perf_counter() + seconds)
        profile = replace(profile, link=measure_host_link(gpu, profile, timer))
        if "timestamp-query" in adapter.handle.features and not gpu.has_timestamps:
            reason = "they were zero, too coarse or too large, so the host's clock times kernels"
            profile = profile.add_exclusion(Exclusion(reason, min_features=(("timestamps", 1),)))
        self._log_exclusions(profile.exclusions)
        is_saved = self._try_save("profile", lambda: self._store.save_profile(profile))
        self.profile = (is_saved and self._store.load_profile()) or profile
        return self.profile

    @synchronized
    def compile_plan(self, create_plan: Callable[[Profile], Plan]) -> Plan:
        """Return `create_plan(self.profile)` with its shaders compiled, replanning without the kernels that fail.

        A quantized format is verified when a plan first uses it, since there are too many to verify at calibration.
        """
        while True:
            plan = create_plan(self.profile)
            format_names = {buffer.format for buffer in plan.buffers if buffer.repack} - self.profile.verified_formats
            if format_names and self._update_profile(verify_formats(self.gpu, self.profile, sorted(format_names))):
                continue
            try:
                self._latest_pipelines = self.gpu.compile_shaders(
                    dispatch.kernel.pipeline_key for dispatch in plan.dispatches
                )
                return plan
            except ShaderCompileError as error:
                self._exclude_failed_kernels(plan, error)

    def _exclude_failed_kernels(self, plan: Plan, error: ShaderCompileError) -> None:
        """Exclude each failed config, and larger ones, from its fusion range. After several, exclude the variant."""
        exclusions = []
        for kernel in dict.fromkeys(dispatch.kernel for dispatch in plan.dispatches):
            if kernel.source in error.messages:
                reason = f"it {ShaderCompileError({kernel.source: error.messages[kernel.source]}).summary}"
                exclusion = Exclusion(reason, kernel.variant.partition(".")[0], (), kernel.fingerprint)
                if not kernel.fingerprint:
                    raise error
                self._compile_failure_counts[key := (exclusion.variant, kernel.fingerprint)] += 1
                if self._compile_failure_counts[key] < MAX_COMPILE_FAILURES:
                    settings = [(name, value) for name, value in kernel.config.items() if value]
                    exclusion = exclusion._replace(min_features=tuple(settings))
                exclusions.append(exclusion)
        self._update_profile(reduce(Profile.add_exclusion, exclusions, self.profile))

    def _update_profile(self, profile: Profile) -> bool:
        """Use and store `profile`. Log its new exclusions, and return whether it has any."""
        new_exclusions = [exclusion for exclusion in profile.exclusions if exclusion not in self.profile.exclusions]
        self._log_exclusions(new_exclusions)
        self.profile = profile
        self._try_save("profile", lambda: self._store.save_profile(profile))
        return bool(new_exclusions)

    def _log_exclusions(self, exclusions: Iterable[Exclusion]) -> None:
        for exclusion in exclusions:
            log_message(f"Excluded on {self.gpu.adapter.name}: {format_exclusions([exclusion])}")

    def restrict_profile(self, target_profile: Profile) -> Profile:
        """Return `target_profile` with only the limits, subgroup size and kernels that this device supports."""
        return replace(
            target_profile,
            limits=DeviceLimits._make(map(min, target_profile.limits, self.profile.limits)),
            subgroup=min(target_profile.subgroup, self.profile.subgroup),
            exclusions=tuple(dict.fromkeys((*target_profile.exclusions, *self.profile.exclusions))),
        )

    def add_timings(self, timings: Timings) -> None:
        self.profile = replace(self.profile, timings={**self.profile.timings, **timings})
        self._try_save("timings", lambda: self._store.add_timings(timings))

    def _try_save(self, label: str, save: Callable[[], None]) -> bool:
        """Call `save`, and return whether it succeeded. A failure is not fatal, and is logged once per `label`."""
        try:
            save()
        except OSError as error:
            if label not in self._reported_save_failures:
                log_message(f"Cannot save the {label} in {self._store.directory}: {error.strerror}. Set GPUPLAN_CACHE.")
            self._reported_save_failures.add(label)
            return False
        return True


def open_device(selector: str | int | None) -> Device | None:
    """Open the device that `selector` names by index or name. Return None for the NumPy interpreter."""
    if str(selector).lower() == "numpy":
        return None
    adapter = find_adapter(selector)
    if adapter is None:
        log_message(
            f"No GPU adapter was found, so the slow NumPy backend is used. To use a GPU, {get_driver_suggestion()}."
        )
    return adapter and _get_shared_device(adapter)


@synchronized
@cache
def _get_shared_device(adapter: Adapter) -> Device:
    return Device(adapter)


def load_profile(name_or_path: str | Path) -> Profile:
    """Load the bundled profile `name_or_path`, or else the profile file at that path."""
    bundled_paths = store.find_bundled_profiles()
    path = bundled_paths.get(str(name_or_path).lower(), Path(name_or_path))
    try:
        return store.parse_profile(path.read_bytes())
    except OSError as error:
        raise UserError(
            f"cannot read the profile {name_or_path}: {error.strerror}.{suggest_name(str(name_or_path), bundled_paths)}"
        ) from None
    except store.InvalidProfileError as error:
        raise UserError(
            f"cannot use the profile {path}: {error}. `gpuplan calibrate --output FILE` writes one."
        ) from None
