"""Instruction counts of kernels in which each thread processes a few vec4s of consecutive elements."""

import math
from collections.abc import Sequence

from cost_models.kernel_stats import InstructionCounts
from planner.fusion.groups import FusionGroup, KernelStage
from planner.fusion.nodes import ReadDependency
from planner.fusion.tiling import MAX_WORDS_IN_FLIGHT
from planner.layouts.storage import ELEMENT_BYTES, get_storage_format
from specs.ir.op_definitions import ELEMENTWISE_OPS
from specs.ir.opcodes import Op

INSTRUCTIONS_PER_ACCESS = 3  # the address, the bounds check and the access
MAX_UNROLLED_INSTRUCTIONS = 2048  # per thread


def get_vectorized_load_fraction(group: FusionGroup, row_length: int) -> float:
    """Return the fraction of the loads of `group` that read a whole vec4, for rows of `row_length` elements."""
    internal_nodes = {fusion_node.node for fusion_node in group.fusion_nodes}
    reads = [
        read for fusion_node in group.fusion_nodes for read in fusion_node.reads if read.source not in internal_nodes
    ]
    return sum(map(_preserves_vec4s, reads)) / len(reads) if reads and row_length % 4 == 0 else float(not reads)


def _preserves_vec4s(read: ReadDependency) -> bool:
    """Return whether every node on the path of `read` keeps aligned groups of four elements contiguous."""
    return read.source.size == 1 or all(
        node.op in (Op.SCAN, Op.SCATTER)
        or (node.shape[-1] % 4 == 0 and (node.op in ELEMENTWISE_OPS or node.op is Op.BROADCAST))
        or (node.shape[-1] % 4 == 0 and node.op is Op.GATHER and node.axis < len(node.args[0].shape) - 1)
        for node, _ in read.path
    )


def count_vec4_instructions(
    stages: Sequence[KernelStage], threads: int, vec4_count: int, vectorized_fraction: float
) -> InstructionCounts:
    """Return the counts of a workgroup in which each thread evaluates and stores `stages` for `vec4_count` vec4s."""
    operation_count = 4 * vec4_count * sum(stage.instruction_count for stage in stages)
    vec4_read_count, store_count = (
        vec4_count * sum(stage.load_count for stage in stages),
        vec4_count * sum(stage.is_materialized for stage in stages),
    )
    load_count = vec4_read_count * (4 - 3 * vectorized_fraction)
    instruction_count = operation_count + (INSTRUCTIONS_PER_ACCESS - 1) * (load_count + store_count) + 20
    return InstructionCounts(
        float_ops=threads * instruction_count / 2,
        integer_ops=threads * instruction_count / 2,
        global_accesses=threads * (load_count + store_count),
        # Accessing one word of a vec4 costs as much cache bandwidth as accessing all four.
        global_words=4 * threads * (load_count + store_count),
        fetched_bytes=16 * threads * vec4_count * sum(min(stage.load_count, 2) for stage in stages),
        memory_round_trips=max(stage.memory_round_trips for stage in stages)
        * math.ceil(load_count / MAX_WORDS_IN_FLIGHT),
        serial_instructions=instruction_count + load_count + store_count,
    )


def get_output_bytes(group: FusionGroup) -> float:
    return sum(node.size * ELEMENT_BYTES[get_storage_format(node)] for node in group.outputs)
