"""The planner's description of a device: its limits and measured cost parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from cost_models.exclusions import Exclusion

# The fields of `CostParameters` that are not times.
MEASURED_FIELDS = ("units", "bandwidth", "resident_threads")
DIMENSIONLESS_FIELDS = ("spill", "unit_overlap", "memory_overlap", "own_service", "stalling", "tail")

DeviceType = Literal["discrete", "integrated", "cpu"]  # an integrated GPU shares the host's memory


class DeviceLimits(NamedTuple):
    """Device limits. The defaults are the minimums that WebGPU guarantees."""

    threads: int = 256
    shared_bytes: int = 16_384
    bindings: int = 8
    binding_bytes: int = 128 << 20
    has_f16: bool = False  # whether shaders may use `enable f16`
    allows_constant_loops: bool = False  # whether the compiler is fast on constant trip counts and long unrolled code


class CostParameters(NamedTuple):
    """Cost model parameters, with times in microseconds. The field names are keys of the profile format.

    The defaults describe a low-end GPU, and are only the initial values of a fit.
    """

    # Counted or measured directly:
    units: float = 16  # compute units: workgroups that run concurrently without sharing ALUs
    bandwidth: float = 1e5  # bytes per microsecond
    resident_threads: float = 2048  # per compute unit; wgpu does not report it, and this is the typical value
    # The rest are fitted.
    launch: float = 5  # overhead of a dispatch that depends on the previous one
    byte: float = 1e-5  # per byte of device memory traffic
    stretch: float = 1e-5  # per contiguous range of device memory that is read
    # Dimensionless factors and exponents; see estimator.py.
    spill: float = 1.5  # relative slowdown of a kernel when all of its registers spill
    unit_overlap: float = 0.3
    memory_overlap: float = 0.5
    own_service: float = 0.1
    stalling: float = 0.3  # relative slowdown of a compute unit with only one register allocation group resident
    tail: float = 1.5
    # Compute unit time per workgroup, thread, instruction, word or byte:
    workgroup: float = 1e-2
    thread: float = 1e-4
    thread_barrier: float = 1e-4
    floats: float = 1e-5
    integers: float = 2e-5
    dots: float = 4e-5
    loads: float = 4e-5
    loaded_words: float = 2e-5
    shared: float = 2e-5
    shared_words: float = 1e-5
    shuffles: float = 4e-5
    fetched_bytes: float = 2e-5
    # Thread latency per memory round trip, barrier or serial instruction:
    trips: float = 0.5
    barriers: float = 0.05
    gathering: float = 1e-4  # additional barrier latency per participating thread
    serial: float = 2e-3

    def scale_times(self, factor: float) -> "CostParameters":
        """Return the parameters with every time multiplied by `factor`."""
        times = {
            name: time_us
            for name, time_us in self._asdict().items()
            if name not in MEASURED_FIELDS + DIMENSIONLESS_FIELDS
        }
        return self._replace(**{name: time_us * factor for name, time_us in times.items()})


class HostLink(NamedTuple):
    """The host-device link. The defaults describe a slow bus, for profiles without a measured link."""

    bandwidth: float = 8e3  # bytes per microsecond, for a kernel that reads host memory
    round_trip: float = 200  # microseconds to upload a few bytes and read them back


@dataclass(frozen=True)
class Profile:
    name: str
    driver: str
    limits: DeviceLimits
    subgroup: int  # the smallest measured subgroup size; 1 if subgroups are unsupported or failed validation
    costs: CostParameters
    # Measured time of each dispatch in microseconds, by the kernel's timing key.
    timings: Mapping[str, Sequence[float]] = field(default_factory=dict)
    link: HostLink = field(default_factory=HostLink)
    device_type: DeviceType = "discrete"
    exclusions: tuple[Exclusion, ...] = ()
    # The quantized formats that were compared with NumPy. The plan cache's key is the `repr`, and they change no plan.
    verified_formats: frozenset[str] = field(default=frozenset(), repr=False)

    def add_exclusion(self, exclusion: Exclusion) -> "Profile":
        """Return the profile with `exclusion` in place of those that it covers.

        One for every kernel also lowers the limits or the subgroup size, so that variants enumerate other configs.
        """
        features = {} if exclusion.variant or exclusion.fingerprint else dict(exclusion.min_features)
        limits = self.limits._replace(
            threads=min(self.limits.threads, max(DeviceLimits().threads, features.get("threads", 1 << 30) // 2)),
            has_f16=self.limits.has_f16 and "f16" not in features,
        )
        return replace(
            self,
            limits=limits,
            subgroup=1 if "subgroups" in features else self.subgroup,
            exclusions=(*(other for other in self.exclusions if not exclusion.covers_exclusion(other)), exclusion),
        )
