"""Attributes the spec's definitions to the fusion groups of a plan."""

from planner.plan.physical_plan import DispatchGroup, Plan
from specs.ir.graph import DebugInfo, Graph, Node
from specs.ir.op_definitions import TEMPLATE_OPS, VIEW_OPS
from specs.ir.opcodes import Op

_DATA_MOVEMENT_OPS = VIEW_OPS | {Op.QUANTIZE_ACTIVATIONS, Op.KV_CACHE, Op.COPY}  # ops that do no arithmetic


def strip_data_movement(node: Node) -> Node:
    """Return the source of `node`, skipping ops that only move, quantize or cache a value."""
    while node.op in _DATA_MOVEMENT_OPS:
        node = node.args[0]
    return node


def get_debug_info(node: Node, graph: Graph) -> DebugInfo | None:
    """Return the debug info of `node`. A cache takes that of its appended rows, not of the line that reads it."""
    return graph.debug_info.get(strip_data_movement(node)) or graph.debug_info.get(node)


def get_computed_names(group: DispatchGroup, graph: Graph) -> dict[Node, str]:
    """Return the definition name of each compute node of `group`, or of each output if it only moves data."""
    compute_nodes = [node for node in group.nodes if node.args and node.op not in _DATA_MOVEMENT_OPS]
    debug_infos = {node: get_debug_info(node, graph) for node in compute_nodes or group.outputs}
    return {node: debug_info.name if debug_info else "copy" for node, debug_info in debug_infos.items()}


def attribute_definitions(plan: Plan) -> list[tuple[DispatchGroup, dict[str, bool]]]:
    """Return each fusion group with the definitions that it computes, and whether it does their main work.

    A definition's main work is its template op, or else its largest value that another definition reads.
    """
    named_groups = [(group, get_computed_names(group, plan.graph)) for group in plan.fusion_groups]
    name_by_node = {node: name for _, names in named_groups for node, name in names.items()}
    exported_nodes = set(map(strip_data_movement, plan.graph.roots))
    for node, name in name_by_node.items():
        exported_nodes.update(
            source for source in map(strip_data_movement, node.args) if name_by_node.get(source) != name
        )
    ranks: dict[str, list[tuple[bool, int, int]]] = {}
    main_groups: set[tuple[str, int]] = set()
    for group_index, (_, names) in enumerate(named_groups):
        for node, name in names.items():
            ranks.setdefault(name, []).append((node in exported_nodes, node.size, group_index))
            if node.op in TEMPLATE_OPS:
                main_groups.add((name, group_index))
    template_names = {name for name, _ in main_groups}
    main_groups |= {(name, max(name_ranks)[-1]) for name, name_ranks in ranks.items() if name not in template_names}
    return [
        (group, _order_by_completion(names, main_groups, group_index))
        for group_index, (group, names) in enumerate(named_groups)
    ]


def _order_by_completion(
    names: dict[Node, str], main_groups: set[tuple[str, int]], group_index: int
) -> dict[str, bool]:
    """Return `is_main` by definition name, in completion order, so that a definition follows its dependencies."""
    names_latest_first = dict.fromkeys(reversed(names.values()))
    return {name: (name, group_index) in main_groups for name in reversed(names_latest_first)}
