"""Pipeline parallelism: chooses which device runs which part of a graph.

A graph is split at named values that post-dominate all upstream computation, such as each layer's result. Each device
runs at most one stage, a contiguous range of the segments between split points. A split point's value is transferred
through the host.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import accumulate, pairwise, permutations
from operator import or_
from typing import NamedTuple

from cost_models.profile import Profile
from planner.memory.offloading import fit_to_memory_limit
from planner.plan.errors import MemoryLimitError
from planner.plan.physical_plan import Plan
from specs.ir.attributes import NameAttributes
from specs.ir.graph import Graph, Node, create_node, sort_topologically
from specs.ir.op_definitions import STATEFUL_OPS, TEMPLATE_OPS
from specs.ir.opcodes import Op

MAX_PIPELINE_DEVICES = 4
STAGE_BOUNDARY_NAME = "stage boundary"  # the name of the value at a split point; not a valid name in a spec
_SINGLE_STAGE_OPS = TEMPLATE_OPS | STATEFUL_OPS | {Op.LOOP}  # other ops are cheap to duplicate
_REFINED_ORDER_COUNT = 2
_SINK = create_node(Op.INPUT, (), (), "f32", NameAttributes("virtual sink"))  # reads all of a graph's roots

CompileFunction = Callable[[Graph, Profile], Plan]


class DeviceBudget(NamedTuple):
    profile: Profile
    memory_limit: int | None  # bytes


class Placement(NamedTuple):
    device_indices: tuple[int, ...]  # per stage
    split_points: tuple[str, ...]  # between consecutive stages
    estimated_us: float


class PlacementDecision(NamedTuple):
    placement: Placement
    alternative: Placement | None  # the best split if one device is faster, and otherwise the best single device


def find_split_points(graph: Graph) -> list[str]:
    """Return the names of the valid split points of `graph`, in topological order.

    A split point post-dominates all of its upstream `_SINGLE_STAGE_OPS` nodes, and depends on no declared state.
    """
    import networkx

    nodes = graph.list_nodes()
    # Sets of nodes are represented as bitmasks.
    node_masks = {node: 1 << index for index, node in enumerate(node for node in nodes if node.op in _SINGLE_STAGE_OPS)}
    upstream_masks: dict[Node, int] = {}
    for node in nodes:
        upstream_masks[node] = reduce(or_, map(upstream_masks.__getitem__, node.args), node_masks.get(node, 0))
    edges: dict[object, Sequence[Node]] = {_SINK: graph.roots, **{node: node.args for node in nodes}}
    dominators = networkx.immediate_dominators(networkx.from_dict_of_lists(edges, networkx.DiGraph), _SINK)
    dominated_masks = {node: node_masks.get(node, 0) for node in nodes} | {_SINK: 0}
    for node in nodes:
        dominated_masks[dominators[node]] |= dominated_masks[node]
    state_mask = sum(node_masks.get(node, 0) for node in graph.state_updates)
    node_names = {node: name for name, node in reversed(list(graph.named_values.items())) if "." not in name}
    return [
        node_names[node]
        for node in nodes
        if node in node_names
        and 0 < upstream_masks[node] == dominated_masks[node] < dominated_masks[_SINK]
        and not upstream_masks[node] & state_mask
    ]


def split_into_stages(graph: Graph, split_points: Sequence[str]) -> list[Graph]:
    """Return one graph per stage of `graph`, split at the values that `split_points` names."""
    stages = []
    for start, end in pairwise([None, *(graph.named_values[name] for name in split_points), None]):
        stage = replace(graph, outputs={STAGE_BOUNDARY_NAME: end}, state_updates={}) if end else graph
        stages.append(_extract_stage(stage, start))
    return stages


def split_graph(graph: Graph, split_points: Sequence[str]) -> list[Graph]:
    """Return the stages of `graph`, or `[graph]` if it lacks one of `split_points`, as a sampler's graph does."""
    has_split_points = bool(split_points) and all(name in graph.named_values for name in split_points)
    return split_into_stages(graph, split_points) if has_split_points else [graph]


def _extract_stage(graph: Graph, boundary_node: Node | None) -> Graph:
    """Return `graph` with `boundary_node` replaced by an input, keeping only the inputs that are still read."""
    replacements = (
        {
            boundary_node: create_node(
                Op.INPUT, (), boundary_node.shape, boundary_node.dtype, NameAttributes(STAGE_BOUNDARY_NAME)
            )
        }
        if boundary_node
        else {}
    )
    for node in sort_topologically(graph.roots, replacements.copy().__contains__):
        replacements[node] = node.with_args(tuple(replacements[arg] for arg in node.args))
    return Graph(
        {node.name: node for node in replacements.values() if node.op is Op.INPUT},
        {name: replacements[node] for name, node in graph.outputs.items()},
        {state: replacements[node] for state, node in graph.state_updates.items()},
        {node: graph.debug_info[original] for original, node in replacements.items() if original in graph.debug_info},
    )


def estimate_transfer_us(value: Node, source: Profile, target: Profile) -> float:
    """Return the time to read `value` back from `source` and upload it to `target`, which is idle meanwhile."""
    return source.link.round_trip + sum(4 * value.size / profile.link.bandwidth for profile in (source, target))


def estimate_placement(
    graph: Graph,
    budgets: Sequence[DeviceBudget],
    device_order: Sequence[int],
    split_points: Sequence[str],
    compile_stage: CompileFunction,
) -> Placement:
    """Estimate a placement by compiling each stage. The time is infinite if a stage exceeds its memory limit."""
    stage_budgets = [budgets[index] for index in device_order]
    try:
        stages = zip(split_into_stages(graph, split_points), stage_budgets, strict=True)
        total_us = sum(
            fit_to_memory_limit(compile_stage(stage, profile), memory_limit).estimated_us
            for stage, (profile, memory_limit) in stages
        )
    except MemoryLimitError:
        total_us = math.inf
    for name, (source, target) in zip(split_points, pairwise(stage_budgets), strict=True):
        total_us += estimate_transfer_us(graph.named_values[name], source.profile, target.profile)
    # With a split, a step cannot be submitted until the previous step's result is read back.
    return Placement(
        tuple(device_order),
        tuple(split_points),
        total_us + stage_budgets[-1].profile.link.round_trip * bool(split_points),
    )


def choose_placement(
    graph: Graph, budgets: Sequence[DeviceBudget], full_plans: Sequence[Plan], compile_stage: CompileFunction
) -> PlacementDecision:
    """Return the fastest placement of `graph` on the devices of `budgets`, with its best alternative.

    Initial split points come from `full_plans`, each device's plan of the full graph. `compile_stage` refines them.
    """
    split_points = find_split_points(graph)
    estimators = [
        _StageEstimator(graph, split_points, full_plan, budget.memory_limit)
        for full_plan, budget in zip(full_plans, budgets, strict=True)
    ]

    @cache
    def estimate_compiled_placement(device_order: tuple[int, ...], stage_ends: tuple[int, ...]) -> Placement:
        compile_function = compile_stage if stage_ends else lambda *_: full_plans[device_order[0]]
        return estimate_placement(
            graph, budgets, device_order, [split_points[end - 1] for end in stage_ends], compile_function
        )

    def refine_placement(device_order: tuple[int, ...], stage_ends: tuple[int, ...]) -> Placement:
        """Move one stage boundary at a time by one segment, until the estimate stops improving."""
        neighbors = [
            (*stage_ends[:index], end + delta, *stage_ends[index + 1 :])
            for index, end in enumerate(stage_ends)
            for delta in (-1, 1)
        ]
        valid_neighbors = [
            neighbor
            for neighbor in neighbors
            if all(start < end for start, end in pairwise([0, *neighbor, len(split_points) + 1]))
        ]
        best_ends = min(
            [stage_ends, *valid_neighbors],
            key=lambda neighbor: estimate_compiled_placement(device_order, neighbor).estimated_us,
        )
        return (
            estimate_compiled_placement(device_order, stage_ends)
            if best_ends == stage_ends
            else refine_placement(device_order, best_ends)
        )

    stage_counts = range(2, min(len(budgets), len(split_points) + 1) + 1)
    device_orders = [
        device_order for stage_count in stage_counts for device_order in permutations(range(len(budgets)), stage_count)
    ]
    initial_splits = sorted(
        (*_find_best_stage_ends([estimators[index] for index in device_order], len(split_points) + 1), device_order)
        for device_order in device_orders
    )
    refined_splits = [
        refine_placement(device_order, stage_ends)
        for _, stage_ends, device_order in initial_splits[:_REFINED_ORDER_COUNT]
    ]
    best_single = min(
        (estimate_compiled_placement((index,), ()) for index in range(len(budgets))),
        key=lambda placement: placement.estimated_us,
    )
    best_split = min(refined_splits, key=lambda placement: placement.estimated_us, default=None)
    return (
        PlacementDecision(best_split, best_single)
        if best_split and best_split.estimated_us < best_single.estimated_us
        else PlacementDecision(best_single, best_split)
    )


class _StageEstimator:
    """Approximates the time of any range of segments on one device, from its plan of the full graph."""

    def __init__(self, graph: Graph, split_points: Sequence[str], full_plan: Plan, limit_bytes: int | None) -> None:
        segment_by_name = _assign_segments(graph, split_points)
        segment_times_us = [0.0] * (len(split_points) + 1)
        buffer_segments: dict[int, list[int]] = {}  # the segments that read each persistent buffer
        segment = 0
        for dispatch, run_count in zip(full_plan.dispatches, full_plan.run_counts, strict=True):
            buffer_indices = dispatch.buffer_indices[
                : len(dispatch.buffer_indices) - dispatch.kernel.prefetch_binding_count
            ]
            outputs = [
                value for value, writable in zip(dispatch.values, dispatch.kernel.writable, strict=True) if writable
            ]
            debug_infos = [
                full_plan.graph.debug_info[value] for value in outputs if value and value in full_plan.graph.debug_info
            ]
            segment = max(
                segment, min((segment_by_name.get(debug_info.name, 0) for debug_info in debug_infos), default=0)
            )
            segment_times_us[segment] += dispatch.kernel.estimate.total_us * run_count
            for index in buffer_indices:
                if full_plan.buffers[index].key:
                    buffer_segments.setdefault(index, []).append(segment)
        segment_bytes = [0] * len(segment_times_us)
        self._shared_buffers: list[tuple[list[int], int]] = []  # buffers that several segments read: (segments, size)
        for index, segments in buffer_segments.items():
            if segments[0] == segments[-1]:
                segment_bytes[segments[0]] += full_plan.buffers[index].bytes
            else:
                self._shared_buffers.append((segments, full_plan.buffers[index].bytes))
        self._prefix_bytes = [0, *accumulate(segment_bytes)]
        self._prefix_us = [0, *accumulate(segment_times_us)]
        self._full_plan = full_plan
        self._available_bytes = (
            math.inf if limit_bytes is None else limit_bytes - full_plan.get_memory_usage()["scratch"]
        )

    def estimate_us(self, start: int, end: int) -> float:
        """Return the time of segments `start` to `end` (exclusive), including transfers of offloaded weights."""
        resident_bytes = self._prefix_bytes[end] - self._prefix_bytes[start]
        resident_bytes += sum(
            size for segments, size in self._shared_buffers if bisect_left(segments, start) < bisect_left(segments, end)
        )
        link = self._full_plan.profile.link
        return (
            self._prefix_us[end]
            - self._prefix_us[start]
            + link.round_trip
            + max(0, resident_bytes - self._available_bytes) / link.bandwidth
        )


def _assign_segments(graph: Graph, split_points: Sequence[str]) -> Mapping[str, int]:
    """Return, for each definition name, the index of the first segment that needs it."""
    segment_by_name: dict[str, int] = {}
    visited: set[Node] = set()
    for segment, roots in enumerate([*([graph.named_values[name]] for name in split_points), graph.roots]):
        visited.update(segment_nodes := sort_topologically(roots, visited.__contains__))
        segment_by_name = {
            graph.debug_info[node].name: segment for node in segment_nodes if node in graph.debug_info
        } | segment_by_name
    return segment_by_name


def _find_best_stage_ends(estimators: Sequence[_StageEstimator], segment_count: int) -> tuple[float, tuple[int, ...]]:
    """Return the minimum total time of the segments, and the end of each stage except the last."""

    @cache
    def find_best_suffix(stage: int, start: int) -> tuple[float, tuple[int, ...]]:
        remaining_stages = len(estimators) - stage - 1
        if not remaining_stages:
            return estimators[stage].estimate_us(start, segment_count), ()
        options = [
            (end, *find_best_suffix(stage + 1, end)) for end in range(start + 1, segment_count - remaining_stages + 1)
        ]
        return min(
            (estimators[stage].estimate_us(start, end) + suffix_us, (end, *ends)) for end, suffix_us, ends in options
        )

    return find_best_suffix(0, 0)
