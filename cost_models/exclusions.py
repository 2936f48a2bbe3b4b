"""Records of what failed on a device, which the planner must not use there."""

from collections.abc import Mapping
from typing import NamedTuple


class Exclusion(NamedTuple):
    """The kernels that match every field that is set.

    A kernel's features are its config's settings, its largest workgroup size as `threads`, and a 1 for each of
    `subgroups`, `quantized weights` and the weight formats that it uses.
    """

    reason: str
    variant: str = ""
    min_features: tuple[tuple[str, int], ...] = ()
    fingerprint: str = ""  # of a fusion range

    def matches_kernel(self, variant: str, features: Mapping[str, int]) -> bool:
        """Return whether a kernel in the fusion range of `fingerprint` is excluded."""
        return self.variant in ("", variant) and all(
            features.get(name, 0) >= minimum for name, minimum in self.min_features
        )

    def covers_exclusion(self, other: "Exclusion") -> bool:
        """Return whether this excludes every kernel that `other` does."""
        is_in_range = self.fingerprint in ("", other.fingerprint)
        return is_in_range and self.matches_kernel(other.variant, dict(other.min_features))

    @property
    def subject(self) -> str:
        """A description such as "subgroups" or "panel with threads>=128"."""
        features = ", ".join(name if minimum == 1 else f"{name}>={minimum}" for name, minimum in self.min_features)
        return " with ".join(filter(None, (self.variant, features)))
