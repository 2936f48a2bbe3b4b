"""Rules that move work off the critical path of a matmul."""

from planner.layouts.storage import ACTIVATION_BLOCK_SIZE
from planner.rules.rewriter import Rewriter
from specs.ir import builders
from specs.ir.attributes import ReductionKind
from specs.ir.axis_rules import RowAxis, map_operand_axes
from specs.ir.graph import Node, find_users, sort_topologically
from specs.ir.op_definitions import ELEMENTWISE_OPS, VIEW_OPS
from specs.ir.opcodes import Op


def push_down_rows(rewriter: Rewriter) -> None:
    """Push a row gather towards the inputs, so that only the selected rows are computed.

    gather(f(x) @ w, rows)  ->  f(gather(x, rows)) @ w
    """

    def is_row_gather(node: Node) -> bool:
        if node.op is not Op.GATHER or node.axis != 0 or len(node.args[1].shape) != 1:
            return False
        return 0 < node.shape[0] < node.args[0].shape[0] and bool(_get_row_arg_indices(node.args[0]))

    if not any(map(is_row_gather, rewriter.nodes)):
        return
    roots = set(rewriter.graph.roots)

    def push_gather(gather: Node, original: Node) -> Node:
        if gather is not original:
            return gather  # its arguments were rewritten, so `users_by_node` is stale for them
        table, row_indices = gather.args
        upstream_nodes = sort_topologically([table])
        # nodes of which only the gathered rows are used, with the indices of their row arguments
        row_arg_indices_by_node: dict[Node, list[int]] = {gather: [0]}
        for node in reversed(upstream_nodes):
            is_only_gathered = node not in roots and all(
                _reads_only_gathered_rows(user, node, row_arg_indices_by_node) for user in users_by_node[node]
            )
            if is_only_gathered and (row_arg_indices := _get_row_arg_indices(node)):
                row_arg_indices_by_node[node] = row_arg_indices
        if table not in row_arg_indices_by_node:
            return gather
        replacements: dict[Node, Node] = {}
        for node in upstream_nodes:
            if node in row_arg_indices_by_node:
                args = list(node.args)
                for arg_index in row_arg_indices_by_node[node]:
                    args[arg_index] = replacements.get(args[arg_index]) or rewriter.copy_debug_info(
                        builders.gather(args[arg_index], row_indices, 0), node
                    )
                replacements[node] = rewriter.copy_debug_info(
                    node.with_args(tuple(args), (row_indices.size, *node.shape[1:])), node
                )
        return replacements[table]

    users_by_node = find_users(rewriter.nodes)
    rewriter.replace_nodes(is_row_gather, push_gather)


def _reads_only_gathered_rows(user: Node, node: Node, row_arg_indices_by_node: dict[Node, list[int]]) -> bool:
    """Return whether `user` reads `node` only through the arguments that `row_arg_indices_by_node` lists for it."""
    return all(
        arg_index in row_arg_indices_by_node.get(user, ()) for arg_index, arg in enumerate(user.args) if arg is node
    )


def _get_row_arg_indices(node: Node) -> list[int]:
    """Return the indices of the arguments whose row i determines row i of `node`. The others are row-invariant."""
    # Narrowing a gather from anything but a weight would only chain two gathers.
    is_narrowable = node.op in ELEMENTWISE_OPS or node.op in (Op.TRANSPOSE, Op.MATMUL, Op.REDUCE, Op.RESHAPE)
    if not (is_narrowable or (node.op is Op.GATHER and node.args[0].op is Op.WEIGHT)) or not (node.shape and node.size):
        return []
    operand_axes = map_operand_axes(node, RowAxis(0), node.shape[0])
    if operand_axes is None or (node.op is Op.MATMUL and len(node.args[1].shape) == 3):
        return []
    row_arg_indices = [index for index, row_axis in enumerate(operand_axes) if row_axis]
    has_leading_rows = all(
        operand_axes[index] == RowAxis(0) and node.args[index].shape[0] == node.shape[0] for index in row_arg_indices
    )
    return row_arg_indices if has_leading_rows else []


def hoist_row_scales(rewriter: Rewriter) -> None:
    """Apply a row's scale after the matmul, so that the matmul does not depend on a norm's reduction.

    (x / rms * gain) @ w  ->  ((x * gain) @ w) / rms
    """

    def extract_row_scales(x: Node, depth: int = 0) -> tuple[Node, list[tuple[Op, Node]]]:
        """Return `x` without its per-row factors, and the (op, factor) pairs that were removed."""
        if x.op not in (Op.MULTIPLY, Op.DIVIDE) or depth == 4:
            return x, []
        for arg_index in (0, 1) if x.op is Op.MULTIPLY else (0,):
            operand, factor = x.args[arg_index], x.args[1 - arg_index]
            if operand.shape != x.shape or operand.op is Op.MATMUL:  # the scale is free in that matmul's epilogue
                continue
            unscaled_operand, scales = extract_row_scales(operand, depth + 1)
            if factor.op is not Op.LITERAL and factor.shape[-1:] in ((), (1,)):
                return unscaled_operand, [*scales, (x.op, factor)]
            if scales:
                return rewriter.copy_debug_info(builders.elementwise(x.op, unscaled_operand, factor), x), scales
        return x, []

    def hoist_scales(node: Node, _original: Node) -> Node:
        x, scales = extract_row_scales(node.args[0])
        result = builders.matmul(x, node.args[1])
        for op, scale in scales:
            result = builders.elementwise(op, result, scale)
        return result

    rewriter.replace_nodes(lambda node: node.op is Op.MATMUL and node.args[0].shape[1] > 1, hoist_scales)


def reduce_in_blocks(rewriter: Rewriter) -> None:
    """Split a reduction over a matmul's row into small blocks, which the matmul's epilogue can reduce.

    sum((x @ w) ** 2)  ->  sum(sum(blocks of (x @ w) ** 2))
    """
    matmul_dependents: set[Node] = set()
    reduction_dependents: set[Node] = set()
    for node in rewriter.nodes:
        if node.op is Op.MATMUL:
            matmul_dependents.add(node)
        elif node.op is Op.REDUCE:
            reduction_dependents.add(node)
        elif node.op in ELEMENTWISE_OPS or node.op in VIEW_OPS:
            if not matmul_dependents.isdisjoint(node.args):
                matmul_dependents.add(node)
            if not reduction_dependents.isdisjoint(node.args):
                reduction_dependents.add(node)

    def is_blockable_reduction(node: Node) -> bool:
        if node.op is not Op.REDUCE or node.reduction_kind is ReductionKind.ARGMAX:
            return False
        x = node.args[0]
        block_count, remainder = divmod(x.shape[-1], ACTIVATION_BLOCK_SIZE)
        return (
            x in matmul_dependents
            and x not in reduction_dependents
            and block_count >= ACTIVATION_BLOCK_SIZE
            and not remainder
        )

    rewriter.replace_nodes(
        is_blockable_reduction,
        lambda node, _: builders.reduce(
            node.reduction_kind,
            builders.reduce(node.reduction_kind, builders.split_into_blocks(node.args[0], ACTIVATION_BLOCK_SIZE, 0)),
        ),
    )
