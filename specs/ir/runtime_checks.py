"""Run-time checks: a bad index or an integer overflow is an error that names its line.

An element-wise node whose attributes are a `Check` computes its usual value, and reports each element that fails.
Builtins request a check with `require` and `require_range`. `check_insertion` adds the others.
"""

from collections.abc import Callable

from specs.ir import builders
from specs.ir.attributes import UNCHECKED, Check
from specs.ir.graph import Node, create_node, strip_reshapes
from specs.ir.opcodes import Op

OVERFLOW_MESSAGE = "the result overflows {}; convert an operand with astype(..., f32)"


def get_check(node: Node) -> Check | None:
    return node.attributes if type(node.attributes) is Check else None


def require(value: Node, condition: Node, message: str) -> Node:
    """Return `value`, checked to meet `condition` at each element."""
    return create_node(Op.CHECK, (value, condition), value.shape, value.dtype, Check(message))


def require_range(indices: Node, low: int, high: int, message: str) -> Node:
    """Return `indices`, checked to lie from `low` to `high` inclusive."""
    bounds = builders.literal(low, "i32"), builders.literal(high, "i32")
    return create_node(Op.CHECK_RANGE, (indices, *bounds), indices.shape, "i32", Check(message))


def require_indices(indices: Node, length: int) -> Node:
    """Return `indices`, checked against an axis of `length`. Negative indices count from its end."""
    source = strip_reshapes(indices)
    subject = f"the input {source.name} holds" if source.op is Op.INPUT else "the expression computes"
    return require_range(indices, -length, length - 1, f"{subject} the index {{value}}, for an axis of length {length}")


def mask_check(node: Node, mask_operand: Callable[[Node, bool], Node]) -> Node:
    """Return `node` with its check suppressed where `mask_operand(operand, fill_value)` gives the fill value."""
    operands = list(node.args)
    # The range of a `check_range` includes 0, and no arithmetic overflows on zeros.
    for index in {Op.CHECK: [1], Op.CHECK_RANGE: [0]}.get(node.op, range(len(operands))):
        operands[index] = mask_operand(operands[index], node.op is Op.CHECK)
    return node.with_args(tuple(operands))


def cast_unchecked(x: Node) -> Node:
    """Convert f32 to i32 with saturation. NaN gives an arbitrary value."""
    return builders.cast(x, "i32").with_attributes(UNCHECKED)
