"""The rewrite rules, in order. A `skip` hint disables a rule.

Common subexpression and dead code elimination need no rule: nodes are interned, and a graph consists of the nodes that
are reachable from its roots.
"""

from collections.abc import Collection

from cost_models.profile import DeviceLimits
from planner.rules.batch_padding import pad_batches
from planner.rules.constant_folding import fold_constants
from planner.rules.device_limits import nest_wide_concatenations, split_large_weights, split_long_reductions
from planner.rules.expert_routing import route_products
from planner.rules.factored_weights import expand_factored_weights
from planner.rules.fourier import convolve_prime_transforms, copy_transposed_operands, split_long_transforms
from planner.rules.loops import keep_loops_in_registers, unroll_pair_reductions
from planner.rules.matmul import hoist_row_scales, push_down_rows, reduce_in_blocks
from planner.rules.precision import halve_caches, round_product_inputs
from planner.rules.reductions import hoist_segment_search, split_column_reductions
from planner.rules.rewriter import Precision, Rewriter
from specs.ir.graph import Graph

RULES = (
    expand_factored_weights,
    convolve_prime_transforms,
    split_long_transforms,
    copy_transposed_operands,
    hoist_segment_search,
    fold_constants,
    keep_loops_in_registers,
    unroll_pair_reductions,
    push_down_rows,
    route_products,
    hoist_row_scales,
    pad_batches,
    reduce_in_blocks,
    split_column_reductions,
    split_long_reductions,
    split_large_weights,
    nest_wide_concatenations,
    round_product_inputs,
    halve_caches,
)


def rewrite_graph(
    graph: Graph, limits: DeviceLimits, precision: Precision, skipped_rules: Collection[str] = ()
) -> tuple[Graph, dict[str, int]]:
    """Return the rewritten graph, and the application count of each rule that applied."""
    rewriter = Rewriter(graph, limits, precision)
    rule_counts = {}
    for rule in RULES:
        if rule.__name__ not in skipped_rules:
            rewriter.rewrite_count = 0
            rule(rewriter)
            if rewriter.rewrite_count:
                rule_counts[rule.__name__] = rewriter.rewrite_count
    return rewriter.graph, rule_counts
