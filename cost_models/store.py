"""Profile serialization, the bundled profiles, and the on-disk cache of each calibrated device."""

import hashlib
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from cost_models.exclusions import Exclusion
from cost_models.profile import CostParameters, DeviceLimits, DeviceType, HostLink, Profile
from specs.support.files import get_cache_directory, write_atomically

PROFILE_FORMAT_VERSION = 1
SUBGROUP_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_MALFORMED_JSON_ERRORS = (
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)


class InvalidProfileError(Exception):
    pass


def find_bundled_profiles() -> dict[str, Path]:
    """Return the path of each bundled profile, by name."""
    return {path.stem: path for path in sorted((Path(__file__).parent / "profiles").glob("*.json"))}


def serialize_profile(profile: Profile) -> str:
    fields = {
        "profile": PROFILE_FORMAT_VERSION,
        "name": profile.name,
        "driver": profile.driver,
        "device_type": profile.device_type,
        "limits": profile.limits._asdict(),
        "subgroup": profile.subgroup,
        "costs": {name: float(f"{value:.4g}") for name, value in profile.costs._asdict().items()},
        "link": {name: float(f"{value:.4g}") for name, value in profile.link._asdict().items()},
        "exclusions": [
            exclusion._asdict() | {"min_features": dict(exclusion.min_features)} for exclusion in profile.exclusions
        ],
        "verified_formats": sorted(profile.verified_formats),
        "timings": dict(profile.timings),
    }
    return json.dumps(fields, indent=2) + "\n"


def parse_profile(data: bytes | str) -> Profile:
    """Return the profile in the JSON `data`. Raise `InvalidProfileError` if it is malformed or out of range."""
    try:
        fields = json.loads(data)
        if float(fields["profile"]) != PROFILE_FORMAT_VERSION:
            raise InvalidProfileError(
                f"unsupported format version {fields['profile']}, expected {PROFILE_FORMAT_VERSION}; upgrade gpuplan"
            )
        profile = Profile(
            str(fields["name"]),
            str(fields["driver"]),
            _parse_limits({"has_f16": False, "allows_constant_loops": True} | fields["limits"]),
            int(fields["subgroup"]),
            CostParameters(**{name: float(fields["costs"][name]) for name in CostParameters._fields}),
            _parse_timings(fields.get("timings", {})),
            HostLink(**{name: float(value) for name, value in fields.get("link", {}).items()}),
            fields.get("device_type", "discrete"),
            tuple(map(_parse_exclusion, fields.get("exclusions", ()))),
            frozenset(map(str, fields.get("verified_formats", ()))),
        )
    except KeyError as error:
        raise InvalidProfileError(f"missing field {error}") from None
    except _MALFORMED_JSON_ERRORS as error:
        raise InvalidProfileError(f"malformed profile JSON ({error})") from None
    for name, value in (*profile.costs._asdict().items(), *profile.link._asdict().items()):
        if not 0 < value < 1e12:
            raise InvalidProfileError(f"'{name}' must be positive and below 1e12, got {value}")
    if profile.device_type not in get_args(DeviceType):
        raise InvalidProfileError(f"'device_type' must be one of {get_args(DeviceType)}, got {profile.device_type!r}")
    if profile.subgroup not in SUBGROUP_SIZES:
        raise InvalidProfileError(f"'subgroup' must be a power of two up to 128, got {profile.subgroup}")
    for name, limit, minimum in zip(DeviceLimits._fields, profile.limits, DeviceLimits(), strict=True):
        if limit < minimum:
            raise InvalidProfileError(f"limit '{name}' must be at least the WebGPU minimum of {minimum}, got {limit}")
    return profile


def _parse_limits(fields: Mapping[str, Any]) -> DeviceLimits:
    return DeviceLimits._make(type(default)(fields[name]) for name, default in DeviceLimits._field_defaults.items())


def _parse_exclusion(fields: Mapping[str, Any]) -> Exclusion:
    min_features = tuple((name, int(minimum)) for name, minimum in fields["min_features"].items())
    return Exclusion(str(fields["reason"]), str(fields["variant"]), min_features, str(fields["fingerprint"]))


def _parse_timings(fields: Mapping[str, Sequence[float]]) -> dict[str, Sequence[float]]:
    """Return the entries of `fields` whose times are all positive and finite."""
    timings = {key: [float(time_us) for time_us in times] for key, times in fields.items()}
    return {key: times for key, times in timings.items() if times and all(0 < time_us < math.inf for time_us in times)}


class ProfileStore:
    """The cache of one device and driver. A new driver gets a new directory, so the device is recalibrated."""

    def __init__(self, *identity: object) -> None:
        self.directory = get_cache_directory() / "devices" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def load_profile(self) -> Profile | None:
        """Return the cached profile with its timings, or None if it is missing or corrupt."""
        try:
            profile = parse_profile((self.directory / "profile.json").read_bytes())
        except (OSError, InvalidProfileError):
            return None
        timings: dict[str, Sequence[float]] = {}
        for path in sorted(self.directory.glob("timings-*.json")):
            try:
                timings |= _parse_timings(json.loads(path.read_bytes()))
            except (OSError, *_MALFORMED_JSON_ERRORS):
                continue  # those kernels will be estimated, or timed again
        return replace(profile, timings=timings)

    def save_profile(self, profile: Profile) -> None:
        self._write_file("profile.json", serialize_profile(replace(profile, timings={})))

    def add_timings(self, timings: Mapping[str, Sequence[float]]) -> None:
        """Write `timings` to a new file, so that concurrent processes never overwrite each other's."""
        self._write_file(f"timings-{time.time_ns():020}-{os.getpid()}.json", json.dumps(timings))

    def _write_file(self, file_name: str, text: str) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        write_atomically(self.directory / file_name, text.encode())
