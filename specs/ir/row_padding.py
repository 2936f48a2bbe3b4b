"""Turns a graph with a symbolic row count into one that serves every count up to a capacity.

The arrays have the capacity's shapes, and a run uses their first rows. The other rows hold arbitrary values, so each
operation that combines rows reads them through a mask, and so does each run-time check.
"""

from collections.abc import Sequence
from dataclasses import replace

from specs.ir import builders
from specs.ir.attributes import NameAttributes, SliceAttributes
from specs.ir.axis_rules import RowAxis, get_leading_axis
from specs.ir.check_insertion import insert_checks
from specs.ir.graph import DynamicRows, Graph, Node, Shape, create_node, strip_reshapes, transform_graph
from specs.ir.interval_analysis import Interval
from specs.ir.opcodes import Op
from specs.ir.row_analysis import Demand, RowAnalysis, is_symbolic
from specs.ir.runtime_checks import get_check, mask_check

ROW_COUNT_INPUT = "row count"  # no input of a spec has a space in its name
_ROW_COUNT = create_node(Op.INPUT, (), (), "i32", NameAttributes(ROW_COUNT_INPUT))


def pad_rows(graph: Graph, prime: int, capacity: int) -> Graph | None:
    """Return the graph for 1 to `capacity` rows, or None if padding could change its results.

    `graph` has no run-time checks yet, and `prime` represents its row count.
    """
    row_input_names, row_output_names = (
        frozenset(name for name, node in nodes.items() if is_symbolic(node.size, prime))
        for nodes in (graph.inputs, graph.outputs)
    )
    row_arrays = [*map(graph.inputs.__getitem__, row_input_names), *map(graph.outputs.__getitem__, row_output_names)]
    if not all(get_leading_axis(node, prime) for node in row_arrays) or any(
        state.size % prime == 0 for state in graph.state_updates
    ):
        return None
    masked_graph = transform_graph(graph, lambda node, _: _mask_contraction(node, prime))
    masked_graph = replace(masked_graph, dynamic_rows=DynamicRows(prime, row_input_names, row_output_names))
    if not _is_padding_unread(analyze_dynamic_rows(masked_graph)):
        return None
    resized_graph = transform_graph(masked_graph, lambda node, _: _resize_node(node, prime, capacity))
    resized_graph = replace(
        resized_graph,
        inputs={**resized_graph.inputs, ROW_COUNT_INPUT: _ROW_COUNT},
        dynamic_rows=DynamicRows(capacity, row_input_names, row_output_names),
    )
    return _mask_checks(insert_checks(resized_graph, {_ROW_COUNT: Interval(1, capacity)}))


def analyze_dynamic_rows(graph: Graph) -> RowAnalysis:
    """Return the row dependence analysis of the outputs' non-padding rows."""
    assert graph.dynamic_rows
    capacity, _, row_outputs, row_indices = graph.dynamic_rows

    def get_padding_demands(node: Node, row_axis: RowAxis | None) -> Sequence[Demand] | None:
        if mask_axis := _get_mask_axis(node, capacity):
            return [(node.args[1], mask_axis)]
        if node.op is Op.GATHER and node.args[1] is row_indices and row_axis is None:
            return [(node.args[0], get_leading_axis(node.args[0], capacity))]
        if node.op is Op.SCAN and row_axis and node.shape[row_axis.axis] == row_axis.run_length * capacity:
            return [(node.args[0], row_axis)]  # a prefix scan reads only earlier rows
        if _skips_padding_keys(node, capacity) and row_axis in (None, get_leading_axis(node, capacity)):
            query, keys, values, _, *captured_arrays = node.args
            key_axis = get_leading_axis(keys, capacity)
            return [(query, row_axis), (keys, key_axis), (values, key_axis), *((x, None) for x in captured_arrays)]
        return None

    results = [
        (node, get_leading_axis(node, capacity) if name in row_outputs else None)
        for name, node in graph.outputs.items()
    ]
    return RowAnalysis(
        [*results, *((node, None) for node in graph.state_updates.values())], capacity, get_padding_demands
    )


def resize_shape(shape: Shape, prime: int, row_count: int) -> Shape:
    return tuple(length if length % prime else length // prime * row_count for length in shape)


def _create_valid_length(run_length: int) -> Node:
    return builders.elementwise(Op.MULTIPLY, _ROW_COUNT, run_length)


def _create_key_lengths(keys: Node, capacity: int) -> Node:
    return builders.reshape(_create_valid_length(keys.shape[0] // capacity), (1,))


def _skips_padding_keys(node: Node, capacity: int) -> bool:
    """Return whether `node` is an attention op that `_mask_contraction` limited to the keys before the padding."""
    return node.op is Op.BATCHED_ATTENTION and node.args[3] is _create_key_lengths(node.args[1], capacity)


def _mask_padding_rows(x: Node, row_axis: RowAxis, fill_value: builders.Scalar) -> Node:
    """Return `x` with `fill_value` in its padding rows."""
    length = x.shape[row_axis.axis]
    is_valid_row = builders.elementwise(Op.LESS, builders.iota(length), _create_valid_length(row_axis.run_length))
    condition = builders.reshape(is_valid_row, (length, *[1] * (len(x.shape) - row_axis.axis - 1)))
    return builders.elementwise(Op.WHERE, condition, x, builders.literal(fill_value, x.dtype))


def _get_mask_axis(node: Node, capacity: int) -> RowAxis | None:
    """Return the row axis of a node that `_mask_padding_rows` created, or None for any other node."""
    if node.op is not Op.WHERE or (is_valid_row := strip_reshapes(node.args[0])).op is not Op.LESS:
        return None
    positions, valid_length = is_valid_row.args
    if positions.op is not Op.IOTA or valid_length.op is not Op.MULTIPLY or valid_length.args[0] is not _ROW_COUNT:
        return None
    row_axis = RowAxis(len(node.shape) - len(node.args[0].shape), int(valid_length.args[1].literal_value))
    is_whole_axis = positions.size == node.args[0].shape[0] == row_axis.run_length * capacity
    return row_axis if is_whole_axis and node.args[1].shape == node.shape else None


def _mask_contraction(node: Node, prime: int) -> Node:
    """Fill the padding of each symbolic axis that `node` reduces with the reduction's identity element."""
    if node.op is Op.ATTENTION and is_symbolic(node.args[1].shape[0], prime):
        args = (*node.args[:3], _create_key_lengths(node.args[1], prime), *node.args[3:])
        return create_node(Op.BATCHED_ATTENTION, args, node.shape, node.dtype, node.attributes)
    if node.op not in (Op.REDUCE, Op.MATMUL, Op.SCATTER):
        return node
    fill_value: builders.Scalar = 0
    if node.op is Op.REDUCE:
        fill_value = builders.get_reduction_identity(node.reduction_kind, node.args[0].dtype)
    operands = []
    for operand in node.args:
        axis = 0 if node.op is Op.SCATTER else len(operand.shape) - 1
        run_length, remainder = divmod(operand.shape[axis], prime)
        operands.append(
            operand
            if remainder or not run_length
            else _mask_padding_rows(operand, RowAxis(axis, run_length), fill_value)
        )
    return node.with_args(tuple(operands))


def _is_padding_unread(analysis: RowAnalysis) -> bool:
    """Return whether `analysis` proves that the non-padding results are independent of the padding rows."""
    prime = analysis.row_count
    for node in analysis.nodes:
        has_rows = is_symbolic(node.size, prime)
        if node in analysis.mixing_nodes:
            return False
        if has_rows and node in analysis.whole_reads and not _get_mask_axis(node, prime):
            return False
        if (
            has_rows
            and isinstance(node.attributes, SliceAttributes)
            and any(is_symbolic(start, prime) for start in node.attributes.starts)
        ):
            return False
        # An index into padded rows depends on the capacity, unless the rows are leading.
        is_indexed = node.op is Op.GATHER and is_symbolic(node.args[0].shape[node.axis], prime)
        if is_indexed and not analysis.has_leading_rows(node.args[0]):
            return False
        has_fixed_layout = node.op is Op.INPUT or node in analysis.positional_nodes
        if has_fixed_layout and node in analysis.row_axes and not analysis.has_leading_rows(node):
            return False
    return True


def _resize_node(node: Node, prime: int, capacity: int) -> Node:
    """Replace `prime` by `capacity` in a shape, and by the run's row count in a literal."""
    if node.op is Op.LITERAL and is_symbolic(node.literal_value, prime):
        factor = builders.literal(node.literal_value // prime, node.dtype)
        return builders.elementwise(Op.MULTIPLY, _ROW_COUNT, factor)
    if not is_symbolic(node.size, prime):
        return node
    return node.with_args(node.args, resize_shape(node.shape, prime, capacity))


def _mask_checks(graph: Graph) -> Graph | None:
    """Return `graph` with the operands of its checks masked in padding rows, or None if they cannot be masked."""
    analysis = analyze_dynamic_rows(graph)
    checked_row_axes = {node: analysis.get_row_axis(node) for node in analysis.row_axes if get_check(node)}
    if None in checked_row_axes.values() or analysis.mixing_nodes:
        return None

    def mask_operands(node: Node, original: Node) -> Node:
        if not (row_axis := checked_row_axes.get(original)):
            return node
        return mask_check(
            node, lambda x, fill_value: _mask_padding_rows(builders.broadcast(x, node.shape), row_axis, fill_value)
        )

    return transform_graph(graph, mask_operands)
