"""Recognizes matmuls in which each row selects its weight matrix, as in a mixture of experts."""

import math

from planner.layouts.storage import gather_matrices
from planner.rules.rewriter import Rewriter
from specs.ir import builders
from specs.ir.attributes import ReductionKind
from specs.ir.graph import Node
from specs.ir.op_definitions import MATERIALIZED_OPS
from specs.ir.opcodes import Op


def route_products(rewriter: Rewriter) -> None:
    """Rewrite to a matmul that reads only the gathered matrices, and fold a weighted sum of its results into it.

    sum(w[indices] * x[..., None, :], axis=-1)  ->  x @ w[indices].T, for each row
    sum(routed * gates[..., None], axis=1)     ->  (x * gates, concatenated) @ (w[indices], concatenated).T
    """

    def rewrite_routed_matmul(node: Node, _original: Node) -> Node:
        operands = _match_routed_matmul(node)
        assert operands
        x, w = operands
        row_count = x.size // x.shape[-1]
        return builders.reshape(_build_routed_matmul(x, w, row_count, node.size // row_count), node.shape)

    def rewrite_weighted_sum(node: Node, _original: Node) -> Node:
        operands = _match_weighted_sum(node)
        assert operands
        routed_matmul, x, w = operands
        return rewriter.copy_debug_info(
            _build_routed_matmul(x, builders.transpose(w, (0, 2, 1, 3)), *node.shape), routed_matmul
        )

    if any(node.op is Op.GATHER and len(node.shape) > 2 and _is_gathered_stack(node) for node in rewriter.nodes):
        rewriter.replace_nodes(_match_weighted_sum, rewrite_weighted_sum)
        rewriter.replace_nodes(_match_routed_matmul, rewrite_routed_matmul)


def _build_routed_matmul(x: Node, w: Node, row_count: int, column_count: int) -> Node:
    reduction_length = x.size // row_count
    return builders.matmul(
        builders.reshape(x, (row_count, reduction_length)),
        builders.reshape(w, (row_count, column_count, reduction_length)),
    )


def _is_gathered_stack(w: Node) -> bool:
    return w.op is Op.GATHER and w.axis == 0 and w.args[0].op in MATERIALIZED_OPS and len(w.args[0].shape) == 3


def _list_factor_orders(node: Node) -> list[tuple[Node, ...]]:
    return [node.args, node.args[::-1]] if node.op is Op.MULTIPLY else []


def _is_sum(node: Node) -> bool:
    return node.op is Op.REDUCE and node.reduction_kind is ReductionKind.SUM and node.dtype == "f32" and node.size > 0


def _match_routed_matmul(node: Node) -> tuple[Node, Node] | None:
    """Return `x` and the gathered matrices if `node` is their matmul and `x` varies only along their leading axes."""
    for x, w in _list_factor_orders(node.args[0]) if _is_sum(node) else ():
        if _is_gathered_stack(w) and w.shape == node.args[0].shape and x.shape[-1:] == w.shape[-1:]:
            leading_shape = (1,) * (len(w.shape) - len(x.shape)) + x.shape[:-1]
            if any(
                leading_shape == w.shape[:axis] + (1,) * (len(leading_shape) - axis)
                for axis in range(len(leading_shape))
            ):
                return x, builders.reshape(gather_matrices(*w.args), w.shape)
    return None


def _match_weighted_sum(node: Node) -> tuple[Node, Node, Node] | None:
    """Match a weighted sum over axis 1 of a routed matmul of shape [rows, k, columns].

    Return the routed matmul, its input multiplied by the gates, and its gathered matrices.
    """
    if not (_is_sum(node) and node.args[0].op is Op.TRANSPOSE and node.args[0].permutation == (0, 2, 1)):
        return None
    weighted_terms = node.args[0].args[0]
    for routed_matmul, *gates in [(weighted_terms,), *_list_factor_orders(weighted_terms)]:
        operands = _match_routed_matmul(routed_matmul) if routed_matmul.shape == weighted_terms.shape else None
        leading_shape = weighted_terms.shape[:2]
        if operands and operands[0].size == math.prod(leading_shape) * operands[0].shape[-1]:
            x = builders.reshape(operands[0], (*leading_shape, operands[0].shape[-1]))
            if all(gate.shape[-1:] in ((), (1,)) for gate in gates):
                return routed_matmul, builders.elementwise(Op.MULTIPLY, x, *gates) if gates else x, operands[1]
    return None
