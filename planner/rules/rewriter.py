"""Applies a rule to every node of a graph, and propagates debug info to the replacement nodes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from cost_models.profile import DeviceLimits
from specs.ir.graph import Graph, Node, sort_topologically

Precision = Literal["auto", "exact"]


class Rewriter:
    def __init__(self, graph: Graph, limits: DeviceLimits, precision: Precision) -> None:
        self.limits = limits
        self.precision = precision
        self.nodes = graph.list_nodes()
        self.rewrite_count = 0
        self._debug_info = dict(graph.debug_info)
        self.graph = replace(graph, debug_info=self._debug_info)

    def copy_debug_info(self, target: Node, source: Node) -> Node:
        """Copy the debug info of `source` to `target` and its transitive arguments that have none. Return `target`."""
        if target not in self._debug_info and (source_info := self._debug_info.get(source)):
            self._debug_info.update(
                dict.fromkeys(sort_topologically([target], self._debug_info.__contains__), source_info)
            )
        return target

    def replace_nodes(self, predicate: Callable[[Node], object], rule: Callable[[Node, Node], Node]) -> None:
        """Replace each node that satisfies `predicate(original)` with `rule(node, original)`.

        `node` is `original` with its arguments already replaced.
        """
        replacements: dict[Node, Node] = {}
        debug_info = self._debug_info
        for original in self.nodes:
            node = original
            if replacements and not replacements.keys().isdisjoint(original.args):
                node = original.with_args(tuple([replacements.get(arg, arg) for arg in original.args]))
                if original in debug_info:
                    debug_info.setdefault(node, debug_info[original])
            if predicate(original) and (result := rule(node, original)) is not node:
                node = self.copy_debug_info(result, original)
                self.rewrite_count += 1
            if node is not original:
                replacements[original] = node
        if replacements:
            self.graph = replace(
                self.graph,
                outputs={name: replacements.get(node, node) for name, node in self.graph.outputs.items()},
                state_updates={state: replacements.get(node, node) for state, node in self.graph.state_updates.items()},
            )
            self.nodes = self.graph.list_nodes()
