"""The linear order of a graph's fusion nodes, with the queries that the search makes about its ranges."""

import hashlib
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import count

from planner.fusion.nodes import FusionNode, build_fusion_nodes
from planner.fusion.ordering import cluster_scalars, order_fusion_nodes
from planner.layouts.storage import get_storage_bytes
from planner.rules.pairwise import find_pairwise_values
from planner.search.hints import Hint, find_nodes_by_name
from planner.search.loop_schedule import LoopInfo
from planner.search.serialization import serialize_structural_key
from specs.ir.graph import Graph, Node
from specs.ir.op_definitions import ATTENTION_OPS, TEMPLATE_OPS
from specs.ir.opcodes import Op

MAX_FUSION_RANGE_LENGTH = 24  # fusion nodes per kernel
MAX_SIBLING_MATMULS = 4  # matmuls per kernel
_KV_READING_OPS = frozenset({*ATTENTION_OPS, Op.SELECT_KEYS})

_unused_signatures = count()


@lru_cache(maxsize=8192)
def _get_signature(_key: Hashable) -> int:
    """Return an id that no other key has had in this process."""
    return next(_unused_signatures)


class LinearSchedule:
    def __init__(self, graph: Graph, roots: list[Node], hints: Sequence[Hint], binding_bytes: int) -> None:
        self.graph = graph
        self.hints = [hint for hint in hints if hint.kind != "skip"]
        nodes = graph.list_nodes()
        self.loops = LoopInfo(nodes)
        roots = [*roots, *self.loops.copy_nodes]
        self.hint_targets = {
            (hint, name): find_nodes_by_name(name, nodes, graph.debug_info, () if hint.kind == "cut" else TEMPLATE_OPS)
            for hint in self.hints
            for name in hint.names
        }
        pairwise_nodes = find_pairwise_values(nodes, roots)
        cut_nodes = [node for (hint, _), targets in self.hint_targets.items() if hint.kind == "cut" for node in targets]
        oversized_nodes = {node for node in pairwise_nodes if get_storage_bytes(node) > binding_bytes}
        levels = dict(order_fusion_nodes(build_fusion_nodes(roots, cut_nodes, oversized_nodes)))
        self.fusion_nodes = self._order_by_loop_scope(levels)
        self._scope_indices = [self.loops.get_scope_index(fusion_node.node) for fusion_node in self.fusion_nodes]
        self.template_levels = [levels[fusion_node] for fusion_node in self.fusion_nodes]
        self.node_indices = {fusion_node.node: index for index, fusion_node in enumerate(self.fusion_nodes)}
        self.consumer_indices: list[list[int]] = [[] for _ in self.fusion_nodes]
        for index, fusion_node in enumerate(self.fusion_nodes):
            for read in fusion_node.reads:
                if read.source in self.node_indices:
                    self.consumer_indices[self.node_indices[read.source]].append(index)
        live_out_nodes = {
            *roots,
            *(fusion_node.node for fusion_node in self.fusion_nodes if fusion_node.node.op is Op.KV_CACHE),
        }
        self.last_use = [
            len(self.fusion_nodes) + MAX_FUSION_RANGE_LENGTH
            if fusion_node.node in live_out_nodes
            else self.consumer_indices[index][-1]
            for index, fusion_node in enumerate(self.fusion_nodes)
        ]
        self.pairwise_indices = sorted(self.node_indices[node] for node in pairwise_nodes & self.node_indices.keys())
        self.node_hints: list[list[tuple[Hint, str]]] = [[] for _ in self.fusion_nodes]
        self.owner_indices = (
            {node: index for index, fusion_node in enumerate(self.fusion_nodes) for node in fusion_node.members}
            if self.hints
            else {}
        )
        for key, targets in self.hint_targets.items():
            for node in targets:
                if node in self.owner_indices:
                    self.node_hints[self.owner_indices[node]].append(key)
        self.signatures = self._compute_signatures()

    def _order_by_loop_scope(self, fusion_nodes: Iterable[FusionNode]) -> list[FusionNode]:
        """Sort `fusion_nodes` by scope. A loop's counters and flags would each split a kernel, so cluster them."""
        if not self.loops.copy_nodes:
            return list(fusion_nodes)
        nodes_by_scope: dict[int, list[FusionNode]] = {}
        for fusion_node in fusion_nodes:
            nodes_by_scope.setdefault(self.loops.get_scope_index(fusion_node.node), []).append(fusion_node)
        return [node for scope in sorted(nodes_by_scope) for node in cluster_scalars(nodes_by_scope[scope])]

    def _compute_signatures(self) -> list[int]:
        """Return an id per fusion node, such that ranges with equal ids compile to the same kernel, in any schedule.

        An id covers only distances below `MAX_FUSION_RANGE_LENGTH`, since longer ones cannot affect a kernel.
        """
        signature_by_key: dict[object, int] = {}
        last_read: dict[Node, tuple[int, int]] = {}
        signatures = []
        for index, fusion_node in enumerate(self.fusion_nodes):
            edges: list[object] = []
            for slot, source in enumerate(dict.fromkeys([read.source for read in fusion_node.reads])):
                if index - self.node_indices.get(source, -MAX_FUSION_RANGE_LENGTH) < MAX_FUSION_RANGE_LENGTH:
                    edges.append(index - self.node_indices[source])
                else:
                    consumer_index, consumer_slot = last_read.get(source, (-MAX_FUSION_RANGE_LENGTH, 0))
                    edges.append(
                        (index - consumer_index, consumer_slot)
                        if index - consumer_index < MAX_FUSION_RANGE_LENGTH
                        else None
                    )
                last_read[source] = index, slot
            key = (
                fusion_node.structural_key,
                tuple(edges),
                min(self.last_use[index] - index, MAX_FUSION_RANGE_LENGTH),
                tuple(self.node_hints[index]),
            )
            if (signature := signature_by_key.get(key)) is None:
                signature = signature_by_key[key] = _get_signature(key)
            signatures.append(signature)
        return signatures

    def compute_fingerprint(self, start: int, end: int, kv_length: int) -> str:
        """Return the key of a range's stored timings, which is stable across processes and models."""
        fusion_nodes = self.fusion_nodes[start:end]
        node_ids = {fusion_node.node: index for index, fusion_node in enumerate(fusion_nodes)}
        edges = [
            node_ids.setdefault(read.source, len(node_ids))
            for fusion_node in fusion_nodes
            for read in fusion_node.reads
        ]
        is_materialized = [last_use >= end for last_use in self.last_use[start:end]]
        kv_length *= self.depends_on_kv_length(start, end)
        keys = ", ".join(serialize_structural_key(fusion_node.structural_key) for fusion_node in fusion_nodes)
        text = f"([{keys}], {edges}, {is_materialized}, {kv_length})"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def depends_on_kv_length(self, start: int, end: int) -> bool:
        return any(fusion_node.node.op in _KV_READING_OPS for fusion_node in self.fusion_nodes[start:end])

    def get_outputs(self, start: int, end: int) -> list[Node]:
        """Return the nodes of the range from `start` to `end` that are live after it, and so are materialized."""
        return [self.fusion_nodes[index].node for index in range(start, end) if self.last_use[index] >= end]

    def count_materialized_pairwise(self, start: int, end: int) -> int:
        """Count the pairwise values that a kernel for this range would materialize."""
        indices_in_range = self.pairwise_indices[
            bisect_left(self.pairwise_indices, start) : bisect_left(self.pairwise_indices, end)
        ]
        return sum(self.last_use[index] >= end for index in indices_in_range)

    def get_kernel_hints(self, start: int, end: int) -> list[Hint]:
        """Return the `use` and `avoid` hints that name a value in the range from `start` to `end`, or no value."""
        targeted_hints = {hint for index in range(start, end) for hint, _ in self.node_hints[index]}
        return [
            hint for hint in self.hints if hint.kind in ("use", "avoid") and (hint in targeted_hints or not hint.names)
        ]

    def find_violated_fusion_hints(self, start: int, end: int) -> list[Hint]:
        """Return the `cut` and `fuse` hints that a kernel for this range would violate."""
        violated_hints = [hint for hint in self.hints if hint.kind == "cut" and not hint.names] * (end - start - 1)
        names_by_hint: dict[Hint, set[str]] = {}
        for index in range(start, end):
            for hint, name in self.node_hints[index]:
                names_by_hint.setdefault(hint, set()).add(name)
                if hint.kind == "cut" and any(consumer_index < end for consumer_index in self.consumer_indices[index]):
                    violated_hints.append(hint)
        return violated_hints + [
            hint for hint, names in names_by_hint.items() if hint.kind == "fuse" and names != set(hint.names)
        ]

    def get_range_starts(self, end: int) -> range:
        """Return the valid start indices of a fusion range whose exclusive end is `end`, in descending order.

        A valid range has at most `MAX_FUSION_RANGE_LENGTH` fusion nodes, all in one loop scope, and at most
        `MAX_SIBLING_MATMULS` template ops, all of one level.
        """
        template_level, template_op_count = None, 0
        min_start = max(end - MAX_FUSION_RANGE_LENGTH, bisect_left(self._scope_indices, self._scope_indices[end - 1]))
        for index in range(end - 1, min_start - 1, -1):
            if self.template_levels[index] is not None:
                template_op_count += 1
                if template_level not in (None, self.template_levels[index]) or template_op_count > MAX_SIBLING_MATMULS:
                    return range(end - 1, index, -1)
                template_level = self.template_levels[index]
        return range(end - 1, min_start - 1, -1)
