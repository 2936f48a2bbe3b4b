"""Constant folding. The planner only marks constant nodes; they are evaluated when the weights are loaded."""

from typing import NamedTuple

from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.layouts.storage import get_storage_format
from planner.rules.rewriter import Rewriter
from specs.ir.graph import ConstantAttributes, Node, create_node, strip_reshapes
from specs.ir.op_definitions import COMPARISON_OPS, VIEW_OPS
from specs.ir.opcodes import Op

# Limits on the largest intermediate array of a folded expression. Above them, the device computes it on each run.
MAX_FOLDED_ELEMENTS = 1 << 16
MAX_FOLDED_TABLE_ELEMENTS = 1 << 25  # for gather tables: 128 MiB, the smallest binding limit of any device
# Random values are never folded: a plan that computed them in float64 would round them differently.
_DEVICE_OPS = (Op.KV_CACHE, Op.THREEFRY)


class _ConstantInfo(NamedTuple):
    max_intermediate_size: int  # the element count of its largest intermediate array
    weight_size: int  # the element count of the largest weight that it reads
    is_free: bool  # evaluating it inline is as fast as reading a folded copy


def fold_constants(rewriter: Rewriter) -> None:
    """Compute on the host, once and in float64, every node that depends on no input.

    gather(cos(arange(context)[:, None] * frequencies), positions)  ->  gather(table, positions)
    """
    tables = {strip_reshapes(node.args[0]) for node in rewriter.nodes if node.op is Op.GATHER}
    constants: dict[Node, _ConstantInfo] = {}
    for node in rewriter.nodes:
        if node.op in (Op.LITERAL, Op.IOTA):
            constants[node] = _ConstantInfo(node.size, 0, is_free=True)
        elif node.op is Op.WEIGHT and get_storage_format(node) not in QUANT_FORMATS:
            constants[node] = _ConstantInfo(node.size, node.size, is_free=True)
        elif node.args and node.op not in _DEVICE_OPS and all(arg in constants for arg in node.args):
            intermediate_sizes, weight_sizes, free_flags = zip(*(constants[arg] for arg in node.args), strict=True)
            is_free = node.op in VIEW_OPS and all(free_flags) and not (node.op is Op.TRANSPOSE and max(weight_sizes))
            is_free |= node.op in COMPARISON_OPS and all(free_flags) and node.args[0].dtype == "i32"
            constants[node] = _ConstantInfo(max(node.size, *intermediate_sizes), max(weight_sizes), is_free)

    def is_foldable(node: Node) -> bool:
        constant_info = constants.get(node)
        if constant_info is None or constant_info.is_free or node.op in (Op.RESHAPE, Op.BROADCAST) or not node.size:
            return False
        return constant_info.max_intermediate_size <= max(
            constant_info.weight_size, MAX_FOLDED_TABLE_ELEMENTS if node in tables else MAX_FOLDED_ELEMENTS
        )

    rewriter.replace_nodes(
        is_foldable,
        lambda _, original: create_node(Op.CONSTANT, (), original.shape, original.dtype, ConstantAttributes(original)),
    )
    rewriter.rewrite_count = sum(node.op is Op.CONSTANT for node in rewriter.nodes)
