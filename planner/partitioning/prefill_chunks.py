"""Chooses how many tokens of a prompt one step computes.

A dense matmul reads each weight for every token of a chunk, so a chunk of `PREFILL_CHUNK_SIZE` tokens is enough. A
routed matmul reads an expert for only some of them, and may need a larger chunk to fill its tiles.
"""

from typing import NamedTuple

from cost_models.profile import Profile
from planner.compiler import CompileOptions, prepare_search
from planner.layouts.storage import gather_matrices
from planner.rules.rewriter import Precision
from specs.ir import builders
from specs.ir.attributes import NameAttributes
from specs.ir.batch_metadata import PREFILL_CHUNK_SIZE
from specs.ir.graph import Graph, Node, create_node
from specs.ir.opcodes import Op

CHUNK_SIZES = (PREFILL_CHUNK_SIZE, 2 * PREFILL_CHUNK_SIZE, 4 * PREFILL_CHUNK_SIZE)
MAX_COST_RATIO = 1.05  # accepted for a smaller chunk, which takes less memory and delays other requests less


class ExpertStack(NamedTuple):
    weight: Node  # [experts, rows, columns]
    experts_per_token: int


def find_largest_expert_stack(decode_graph: Graph) -> ExpertStack | None:
    """Return the largest stack of matrices from which the single token of `decode_graph` selects some."""
    stacks = [
        ExpertStack(node.args[0], node.args[1].size)
        for node in decode_graph.list_nodes()
        if node.op is Op.GATHER and node.axis == 0 and node.args[0].op is Op.WEIGHT and len(node.args[0].shape) == 3
    ]
    return max(stacks, key=lambda stack: stack.weight.size, default=None)


def choose_prefill_chunk_size(stack: ExpertStack, profile: Profile, precision: Precision) -> int:
    """Return the smallest chunk size whose routed matmul is within `MAX_COST_RATIO` of the least time per token."""
    token_times_us = {size: _estimate_matmul_us(stack, size, profile, precision) / size for size in CHUNK_SIZES}
    return min(size for size in CHUNK_SIZES if token_times_us[size] <= MAX_COST_RATIO * min(token_times_us.values()))


def _estimate_matmul_us(stack: ExpertStack, token_count: int, profile: Profile, precision: Precision) -> float:
    _, row_count, column_count = stack.weight.shape
    x = create_node(Op.INPUT, (), (token_count, column_count), "f32", NameAttributes("x"))
    expert_ids = create_node(Op.INPUT, (), (token_count, stack.experts_per_token), "i32", NameAttributes("expert_ids"))
    matrices = builders.reshape(
        gather_matrices(stack.weight, expert_ids), (token_count, stack.experts_per_token * row_count, column_count)
    )
    graph = Graph({"x": x, "expert_ids": expert_ids}, {"y": builders.matmul(x, matrices)})
    search, _ = prepare_search(graph, profile, CompileOptions(precision))
    return sum(fusion_range.candidate.cost for fusion_range in search.find_best_partition())
