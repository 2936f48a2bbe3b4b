"""The device limits, costs and KV length that a kernel is planned for."""

from typing import NamedTuple

from cost_models.exclusions import Exclusion
from cost_models.profile import CostParameters, DeviceLimits


class Target(NamedTuple):
    """The parameters that kernel configs are enumerated and costed for."""

    limits: DeviceLimits
    subgroup_size: int
    costs: CostParameters
    kv_length: int  # expected number of cached tokens per sequence
    is_cpu: bool = False  # lanes are SIMD elements, so a load's cost does not depend on coalescing
    exclusions: tuple[Exclusion, ...] = ()

    @property
    def subgroup_size_choices(self) -> tuple[int, ...]:
        """The subgroup sizes that a config may assume. A size of 1 uses no subgroup operations."""
        return (self.subgroup_size, 1) if self.subgroup_size > 1 else (1,)
