"""Multiplies by the factors of a weight, such as a LoRA adapter's, so that its base stays in the stored format."""

import math
from typing import NamedTuple

from planner.rules.rewriter import Rewriter
from specs.checkpoints.factored import FactoredTensor
from specs.ir import builders
from specs.ir.attributes import ReductionKind, WeightAttributes
from specs.ir.graph import Node, create_node
from specs.ir.opcodes import Op

# Rows times rank. Above this, the fused sum's loads cost more than a matmul's launch and its pass over the result.
MAX_FUSED_COEFFICIENTS = 1024


class _FactorNodes(NamedTuple):
    """The nodes of a tensor's `Factors`."""

    base: Node
    column_order: Node | None = None
    scale: Node | None = None
    up: Node | None = None
    down: Node | None = None


def expand_factored_weights(rewriter: Rewriter) -> None:
    """Distribute a matmul or a row gather over the factors of its weight. Any other use reads the F32 values.

    x @ (base * scale + up @ down).T  ->  x @ base.T * scale + x @ down.T @ up.T
    x @ (base, permuted).T            ->  (x, permuted inversely) @ base.T
    """
    factors_by_weight = {
        node: _create_factor_nodes(rewriter, node, node.tensor)
        for node in rewriter.nodes
        if node.op is Op.WEIGHT and isinstance(node.tensor, FactoredTensor) and node.shape == node.tensor.shape
    }

    def get_factors(weight: Node, rank: int) -> _FactorNodes | None:
        return factors_by_weight.get(weight) if len(weight.shape) == rank else None

    def expand_matmul(node: Node) -> Node | None:
        x, w = node.args
        if w.op is Op.TRANSPOSE and (factors := get_factors(w.args[0], 2)):
            return _multiply_transposed(x, factors)
        return _multiply_by_factors(x, factors) if (factors := get_factors(w, 2)) else None

    def expand_gather(node: Node) -> Node | None:
        factors = get_factors(node.args[0], 2)
        return _gather_rows(factors, node.args[1]) if factors and node.axis == 0 else None

    def expand_routed_sum(node: Node) -> Node | None:
        product = node.args[0]
        if node.reduction_kind is not ReductionKind.SUM or product.op is not Op.MULTIPLY:
            return None
        for x, w in (product.args, product.args[::-1]):
            is_routed = w.op is Op.GATHER and w.axis == 0 and w.shape == product.shape
            if is_routed and x.shape[-2:] == (1, w.shape[-1]) and (factors := get_factors(w.args[0], 3)):
                return _multiply_routed(x, factors, w.args[1])
        return None

    expanders = {Op.MATMUL: expand_matmul, Op.GATHER: expand_gather, Op.REDUCE: expand_routed_sum}
    if factors_by_weight:
        rewriter.replace_nodes(lambda node: node.op in expanders, lambda node, _: expanders[node.op](node) or node)


def _create_factor_nodes(rewriter: Rewriter, weight: Node, tensor: FactoredTensor) -> _FactorNodes:
    nodes = {
        role: create_node(Op.WEIGHT, (), factor.shape, "f32", WeightAttributes(factor))
        for role, factor in tensor.factors.list_tensors().items()
    }
    return _FactorNodes(**{role: rewriter.copy_debug_info(node, weight) for role, node in nodes.items()})


def _combine_terms(base_term: Node, scale: Node | None, update_term: Node | None) -> Node:
    scaled_term = builders.elementwise(Op.MULTIPLY, base_term, scale) if scale else base_term
    # The update is the first operand, so that it is scheduled before the base's matmul, whose epilogue then adds it.
    return builders.elementwise(Op.ADD, update_term, scaled_term) if update_term else scaled_term


def _transpose_matrix(matrix: Node) -> Node:
    return builders.transpose(matrix, (1, 0))


def _project_up(coefficients: Node, up: Node) -> Node:
    """Return `coefficients @ up.T`. A small one is a sum, which fuses into the epilogue of the base's matmul."""
    if coefficients.size > MAX_FUSED_COEFFICIENTS:
        return builders.matmul(coefficients, up)
    rows = builders.reshape(coefficients, (coefficients.shape[0], 1, up.shape[1]))
    return builders.reduce(ReductionKind.SUM, builders.elementwise(Op.MULTIPLY, rows, up))


def _multiply_by_factors(x: Node, factors: _FactorNodes) -> Node:
    """Return `x @ w.T`."""
    base, column_order, scale, up, down = factors
    update_term = _project_up(builders.matmul(x, down), up) if up and down else None
    if column_order:
        x = builders.gather(x, builders.flatten(builders.cast(column_order, "i32")), 1)
    return _combine_terms(builders.matmul(x, base), scale, update_term)


def _multiply_transposed(x: Node, factors: _FactorNodes) -> Node | None:
    """Return `x @ w`, or None if the columns are permuted."""
    base, column_order, scale, up, down = factors
    if column_order:
        return None
    return _multiply_by_factors(
        x,
        _FactorNodes(
            _transpose_matrix(base), None, scale, down and _transpose_matrix(down), up and _transpose_matrix(up)
        ),
    )


def _gather_rows(factors: _FactorNodes, indices: Node) -> Node | None:
    """Return `w[indices]`, or None if the columns are permuted."""
    base, column_order, scale, up, down = factors
    if column_order:
        return None
    rows, update_term = builders.gather(base, indices, 0), None
    if up and down:
        coefficients = builders.reshape(builders.gather(up, indices, 0), (indices.size, up.shape[1]))
        update_term = builders.reshape(_project_up(coefficients, _transpose_matrix(down)), rows.shape)
    return _combine_terms(rows, scale and builders.reshape(scale, ()), update_term)


def _multiply_routed(x: Node, factors: _FactorNodes, matrix_indices: Node) -> Node:
    """Return `sum(w[matrix_indices] * x, axis=-1)`, as sums of the same form. `x` is [..., 1, columns]."""
    base, column_order, scale, up, down = factors

    def multiply_stack(rows: Node, stack: Node) -> Node:
        products = builders.elementwise(Op.MULTIPLY, builders.gather(stack, matrix_indices, 0), rows)
        return builders.reduce(ReductionKind.SUM, products)

    update_term = None
    if up and down:
        update_term = multiply_stack(
            builders.reshape(multiply_stack(x, down), (*matrix_indices.shape, 1, up.shape[-1])), up
        )
    if column_order:
        row_indices = builders.reshape(builders.iota(math.prod(x.shape[:-1])), (*x.shape[:-1], 1))
        row_starts = builders.elementwise(Op.MULTIPLY, row_indices, x.shape[-1])
        columns = builders.cast(builders.gather(column_order, matrix_indices, 0), "i32")
        x = builders.gather(builders.flatten(x), builders.elementwise(Op.ADD, row_starts, columns), 0)
    matrix_scales = scale and builders.reshape(builders.gather(scale, matrix_indices, 0), (*matrix_indices.shape, 1))
    return _combine_terms(multiply_stack(x, base), matrix_scales, update_term)
