"""Rules that keep short reductions and elementwise loops in a thread's registers."""

from collections.abc import Sequence
from functools import reduce

from planner.rules.pairwise import find_pairwise_values
from planner.rules.rewriter import Rewriter
from specs.ir import builders, loops
from specs.ir.attributes import LoopAttributes, LoopResultAttributes, NameAttributes
from specs.ir.elementwise import COMBINERS
from specs.ir.graph import ElementwiseLoopAttributes, ElementwiseLoopBody, Node, create_node, sort_topologically
from specs.ir.op_definitions import ELEMENTWISE_OPS
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import get_check
from specs.ir.shape_rules import is_broadcastable
from specs.support.integers import round_up

MAX_UNROLLED_REDUCTION_LENGTH = 8
MAX_TRIP_COUNT_PER_DISPATCH = 2048  # well below the iteration count at which llvmpipe exits a thread's loops
MAX_DISPATCH_OPERATIONS = 1 << 35  # about 0.1 s on a small GPU
MAX_LOOP_BODY_NODES = 200


def unroll_pair_reductions(rewriter: Rewriter) -> None:
    """Unroll a short reduction of a pairwise value, so that it can be inlined into the reduction over the pairs.

    sum(delta ** 2, axis=-1)  ->  (delta ** 2)[..., 0] + (delta ** 2)[..., 1] + (delta ** 2)[..., 2]
    """

    def is_short_reduction(node: Node) -> bool:
        return (
            node.op is Op.REDUCE
            and node.reduction_kind in COMBINERS
            and node.args[0].shape[-1] <= MAX_UNROLLED_REDUCTION_LENGTH
        )

    def unroll_reduction(node: Node, _original: Node) -> Node:
        (x,) = node.args
        terms = [builders.slice_axis(x, len(node.shape), range(index, index + 1)) for index in range(x.shape[-1])]
        return builders.reshape(
            reduce(lambda left, right: builders.elementwise(COMBINERS[node.reduction_kind], left, right), terms),
            node.shape,
        )

    if any(map(is_short_reduction, rewriter.nodes)):
        pairwise_nodes = find_pairwise_values(rewriter.nodes, rewriter.graph.roots)
        rewriter.replace_nodes(lambda node: node in pairwise_nodes and is_short_reduction(node), unroll_reduction)


def keep_loops_in_registers(rewriter: Rewriter) -> None:
    """Turn a loop with independent elements into an elementwise loop, which each thread runs for one element.

    iterate(f, 1000, x), one dispatch per iteration  ->  one dispatch
    """

    def lower_loop_result(result: Node, _original: Node) -> Node:
        (loop_node,) = result.args
        operands, captured_values = loops.get_loop_operands(loop_node), loops.find_captured_values(loop_node)
        body = sort_topologically(operands.next_values, {*operands.variables, *captured_values}.__contains__)
        buffered_nodes = {
            body_node
            for body_node in (*operands.initial_values, *operands.variables, *captured_values)
            if _needs_buffer(body_node)
        }
        input_count = max(len(buffered_nodes - {*operands.variables}), len(buffered_nodes - {*operands.initial_values}))
        if (
            any(body_node.op not in ELEMENTWISE_OPS and body_node.op is not Op.BROADCAST for body_node in body)
            or len(body) > MAX_LOOP_BODY_NODES
            or input_count + any(map(get_check, body)) >= rewriter.limits.bindings
        ):
            return result
        _, _, trip_count, is_conditional = loop_node.get_attributes(LoopAttributes)
        operations_per_iteration = max(variable.size for variable in operands.variables) * max(1, len(body))
        max_trip_count = max(1, min(MAX_TRIP_COUNT_PER_DISPATCH, MAX_DISPATCH_OPERATIONS // operations_per_iteration))
        state: Sequence[Node] = operands.initial_values
        if trip_count > max_trip_count:
            if is_conditional:  # excess iterations change nothing, so the last chunk may be whole too
                trip_count = round_up(trip_count, max_trip_count)
            chunk_results = tuple(_build_elementwise_loops(loop_node, operands.variables, max_trip_count))
            state = loops.create_loop_results(
                loops.create_loop(
                    operands._replace(next_values=chunk_results),
                    loop_node.get_attributes(LoopAttributes)._replace(trip_count=trip_count // max_trip_count),
                )
            )
            trip_count %= max_trip_count
        final_values = _build_elementwise_loops(loop_node, state, trip_count) if trip_count else state
        return final_values[result.get_attributes(LoopResultAttributes).variable_index]

    rewriter.replace_nodes(lambda node: node.op is Op.LOOP_RESULT, lower_loop_result)


def _needs_buffer(node: Node) -> bool:
    return (node.args[0] if node.op is Op.BROADCAST else node).op is not Op.LITERAL


def _build_elementwise_loops(node: Node, initial_values: Sequence[Node], trip_count: int) -> list[Node]:
    """Return the value of each variable of the loop `node` after `trip_count` iterations.

    Variables of the same shape share a loop body, so one thread loop computes all of them.
    """
    variables, _, next_values = loops.get_loop_operands(node)
    captured_values = loops.find_captured_values(node)
    results = []
    for variable_index, variable in enumerate(variables):
        variable_indices = [
            index for index, value in enumerate(variables) if is_broadcastable(value.shape, variable.shape)
        ]
        operands = [value for value in captured_values if is_broadcastable(value.shape, variable.shape)]
        leaves = [*(variables[index] for index in variable_indices), *operands]
        scalar_nodes = {
            value: create_node(Op.INPUT, (), (), value.dtype, NameAttributes(f"parameter {index}"))
            for index, value in enumerate(leaves)
        }
        for value in sort_topologically([next_values[index] for index in variable_indices], scalar_nodes.__contains__):
            args = tuple(scalar_nodes[arg] for arg in value.args)
            scalar_nodes[value] = args[0] if value.op is Op.BROADCAST else value.with_args(args, ())
        parameters = tuple(scalar_nodes[leaf] for leaf in leaves)
        scalar_next_values = tuple(scalar_nodes[next_values[index]] for index in variable_indices)
        body_nodes = tuple(sort_topologically(scalar_next_values, parameters.__contains__))
        loop_body = ElementwiseLoopBody(parameters, body_nodes, scalar_next_values, trip_count)
        args = (*(initial_values[index] for index in variable_indices), *operands)
        results.append(
            create_node(
                Op.ELEMENTWISE_LOOP,
                args,
                variable.shape,
                variable.dtype,
                ElementwiseLoopAttributes(loop_body, variable_indices.index(variable_index)),
            )
        )
    return results
