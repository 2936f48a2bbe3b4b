"""The interface of a kernel variant."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from cost_models.kernel_stats import KernelStats
from planner.codegen.shader import Shader
from planner.fusion.groups import FusionGroup, GroupKind
from planner.plan.target import Target
from specs.ir.graph import DebugInfo, Node

MAX_ITERATIONS = 60_000  # llvmpipe silently exits a thread's loops after 65,535 iterations in total

DebugInfoMap = Mapping[Node, DebugInfo]


class KernelVariant(NamedTuple):
    """A kernel implementation, parameterized by a config: a NamedTuple of ints.

    `enumerate_configs` and `compute_stats` raise `UnsupportedConfigError` for an unsupported fusion group or config.
    """

    name: str
    kind: GroupKind  # of the fusion groups that the variant implements
    # Returns (lower bound on the time, config) pairs in ascending order of the bound.
    enumerate_configs: Callable[[FusionGroup, Target], Iterable[tuple[float, Any]]]
    compute_stats: Callable[[FusionGroup, Any, Target], tuple[KernelStats, ...]]  # one per dispatch
    emit_kernel: Callable[[FusionGroup, Any, DebugInfoMap], tuple[Shader, ...]]
