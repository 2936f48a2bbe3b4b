"""The only two rules that reduce precision below f32. `--precision exact` disables both."""

from planner.layouts.storage import get_quant_format
from planner.rules.rewriter import Rewriter
from specs.ir.attributes import KVCacheAttributes
from specs.ir.graph import AttentionAttributes, Node, create_node
from specs.ir.opcodes import Op


def round_product_inputs(rewriter: Rewriter) -> None:
    """Let the search quantize the activations of a quantized matmul to int8 blocks, where that is faster.

    In a language model with such a matmul, it may do the same to attention's queries and keys.

    x @ quantized  ->  quantize_activations(x) @ quantized
    """

    def quantize_activations(node: Node, _original: Node) -> Node:
        x, w = node.args
        return node.with_args(
            (rewriter.copy_debug_info(create_node(Op.QUANTIZE_ACTIVATIONS, (x,), x.shape, "f32"), x), w)
        )

    if rewriter.precision == "auto":
        rewriter.replace_nodes(
            lambda node: node.op is Op.MATMUL and get_quant_format(node.args[1]), quantize_activations
        )
        if rewriter.rewrite_count:
            rewriter.replace_nodes(lambda node: node.op is Op.PAGED_ATTENTION, lambda node, _: allow_int8_scores(node))


def allow_int8_scores(attention: Node) -> Node:
    return attention.with_attributes(attention.get_attributes(AttentionAttributes)._replace(allows_int8_scores=True))


def halve_caches(rewriter: Rewriter) -> None:
    """Store KV caches in f16."""

    def is_f32_cache(node: Node) -> bool:
        cache = node.attributes
        return isinstance(cache, KVCacheAttributes) and cache.format == "F32" and not cache.is_gathered

    def convert_to_f16(node: Node, _original: Node) -> Node:
        return node.with_attributes(node.get_attributes(KVCacheAttributes)._replace(format="F16"))

    if rewriter.precision == "auto":
        rewriter.replace_nodes(is_f32_cache, convert_to_f16)
