"""Verifies a graph against the op definitions. Tests call it; binding and planning do not, to start quickly."""

from specs.ir.graph import (
    AttentionAttributes,
    ConstantAttributes,
    ElementwiseLoopAttributes,
    Graph,
    Node,
    sort_topologically,
)
from specs.ir.op_definitions import OP_DEFINITIONS, get_captured_arrays, get_operand_names


class InvalidGraphError(Exception):
    """A node violates the definition of its op, which is a bug in the code that created it."""


def verify_graph(graph: Graph) -> None:
    """Raise InvalidGraphError unless all nodes are valid, including those of folded constants and loop bodies."""
    for node in sort_topologically(graph.roots, get_dependencies=_get_referenced_nodes):
        verify_node(node)


def verify_node(node: Node) -> None:
    """Raise InvalidGraphError unless the operand count, attribute type and shape of `node` match its op."""
    definition = OP_DEFINITIONS[node.op]
    if not isinstance(node.attributes, definition.attribute_type):
        raise InvalidGraphError(f"{node} requires attributes of {definition.attribute_type}, got {node.attributes!r}")
    try:
        operand_names = get_operand_names(node.op, len(node.args))
    except ValueError as error:
        raise InvalidGraphError(str(error)) from None
    if isinstance(node.attributes, AttentionAttributes):
        key_array_count = node.attributes.has_selection + node.attributes.has_last_keys
        array_count = key_array_count + len(get_captured_arrays(node, node.args))
        if sum(name.startswith("arrays") for name in operand_names) != array_count:
            raise InvalidGraphError(f"{node} takes the operands of {array_count} arrays, got {operand_names}")
    try:
        has_valid_shape = definition.shape_rule(node)
    except (ValueError, IndexError, ZeroDivisionError):  # an operand has the wrong rank, or an empty axis
        has_valid_shape = False
    if not has_valid_shape:
        raise InvalidGraphError(f"{node} has an invalid shape for operands {node.args} and {node.attributes!r}")


def _get_referenced_nodes(node: Node) -> tuple[Node, ...]:
    match node.attributes:
        case ConstantAttributes(expression):
            return (expression,)
        case ElementwiseLoopAttributes(body):
            return (*node.args, *body.next_values)
        case AttentionAttributes(score_function=function) if function:
            return (*node.args, *function.results)
    return node.args
