"""Proves that an encoder's result for one text depends neither on its batch nor on its padding."""

import ast
from collections.abc import Sequence

from specs.binding.binder import bind_symbolic
from specs.checkpoints.checkpoint import Checkpoint
from specs.ir.attributes import ReductionKind, SliceAttributes
from specs.ir.axis_rules import RowAxis
from specs.ir.graph import Graph, Node
from specs.ir.opcodes import Op
from specs.ir.row_analysis import Demand, RowAnalysis, is_symbolic
from specs.parser.syntax_tree import Spec
from specs.support.errors import SpecError

TEXT_LENGTH = 2  # any length serves for the analysis of the batch axis


def is_batch_invariant(spec: Spec, checkpoint: Checkpoint, output_name: str = "embeddings") -> bool:
    """Return whether padded batches are proved to give each text the same result as an unpadded batch of size 1."""
    if len(spec.size_names) != 2:
        return False
    batch_symbol, length_symbol = (ast.unparse(axis.tree) for axis in spec.inputs["tokens"].shape)
    try:
        symbolic_batch_binding = bind_symbolic(spec, checkpoint, {length_symbol: TEXT_LENGTH}, batch_symbol)
        symbolic_length_binding = bind_symbolic(
            spec, checkpoint, {batch_symbol: 1}, length_symbol, allows_prefixes=True
        )
    except SpecError:
        return False
    return _are_texts_independent(*symbolic_batch_binding, output_name) and _is_padding_unread(
        *symbolic_length_binding, output_name
    )


def _are_texts_independent(graph: Graph, prime: int, output_name: str) -> bool:
    analysis = RowAnalysis([(graph.outputs[output_name], RowAxis(0))], prime)
    return not (analysis.mixing_nodes or analysis.positional_nodes or _depends_on_symbolic_size(analysis))


def _is_padding_unread(graph: Graph, prime: int, output_name: str) -> bool:
    """Return whether the output is independent of padding tokens. `prime` represents the token count."""
    lengths = graph.inputs["lengths"]

    def create_token_demand(node: Node, axis: int) -> Demand:
        return node, RowAxis(axis) if node.shape[axis] == prime else None

    def get_padding_demands(node: Node, row_axis: RowAxis | None) -> Sequence[Demand] | None:
        if node.op is Op.BATCHED_ATTENTION and node.args[3] is lengths and row_axis == RowAxis(0):
            captured_demands = [(array, None) for array in node.args[4:]]
            return [*(create_token_demand(operand, 0) for operand in node.args[:3]), *captured_demands]
        if _is_prefix_slice(node):
            if prime in node.shape and prime not in node.args[0].shape:
                return [(node.args[0], None)]  # `positions[:T]`
            if prime in node.args[0].shape and prime not in node.shape:
                return [create_token_demand(node.args[0], node.args[0].shape.index(prime))]  # the first token
        if node.op is Op.REDUCE and node.args[0].shape[-1] == prime and _is_masked(node, lengths):
            return [create_token_demand(node.args[0], len(node.shape))]
        return None

    analysis = RowAnalysis([(graph.outputs[output_name], None)], prime, get_padding_demands)
    return not (analysis.mixing_nodes or _depends_on_symbolic_size(analysis))


def _is_prefix_slice(node: Node) -> bool:
    return isinstance(node.attributes, SliceAttributes) and set(zip(*node.attributes, strict=True)) == {(0, 1)}


def _depends_on_symbolic_size(analysis: RowAnalysis) -> bool:
    sizes = (node.literal_value if node.op is Op.LITERAL else node.size for node in analysis.whole_reads)
    return any(is_symbolic(size, analysis.row_count) for size in sizes)


def _is_masked(reduction: Node, lengths: Node) -> bool:
    """Return whether the operand of `reduction` has zeros in its padding or, for a maximum, a large negative number."""
    operand, kind = _strip_conversions(reduction.args[0]), reduction.reduction_kind
    if operand.op is Op.WHERE and _is_text_mask(operand.args[0], lengths) and operand.args[2].op is Op.LITERAL:
        fill_value = operand.args[2].literal_value
        return fill_value == 0 if kind is ReductionKind.SUM else kind is ReductionKind.MAX and fill_value <= -1e9
    factors = operand.args if operand.op is Op.MULTIPLY else [operand]
    return kind is ReductionKind.SUM and any(_is_text_mask(factor, lengths) for factor in factors)


def _is_text_mask(node: Node, lengths: Node) -> bool:
    """Return whether `node` is `arange(T) < lengths`."""
    comparison = _strip_conversions(node)
    if comparison.op is not Op.LESS:
        return False
    positions, bound = map(_strip_conversions, comparison.args)
    return positions.op is Op.IOTA and bound is lengths


def _strip_conversions(node: Node) -> Node:
    while node.op in (Op.RESHAPE, Op.BROADCAST, Op.TRANSPOSE, Op.TO_F32) or (
        node.op is Op.TO_I32 and node.args[0].dtype == "bool"
    ):
        node = node.args[0]
    return node
