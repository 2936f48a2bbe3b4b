"""Selects each token's highest-scoring blocks of keys, without materializing the scores.

A workgroup scores one token's blocks a chunk at a time, and merges each sorted chunk into the best blocks so far. A
long context is split among workgroups, and a second dispatch merges their sorted lists.
"""

import math
from typing import NamedTuple

from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.operands import emit_element_reader
from planner.codegen.shader import RowTiling, ScratchBuffer, Shader, ShaderBuilder
from planner.codegen.templating import render_macro
from planner.fusion.groups import FusionGroup, GroupKind
from planner.kernels.attention.operand_readers import create_kv_operand, declare_metadata_readers
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.layouts.storage import CACHE_VECTOR_WIDTH, ELEMENT_BYTES, get_storage_format
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.ir.attributes import KeySelectionAttributes
from specs.ir.batch_metadata import PAGE_SIZE
from specs.ir.graph import Node
from specs.ir.op_definitions import get_operands
from specs.support.integers import ceil_div, ceil_power_of_two, list_powers_of_two

MIN_CHUNK_SIZE = 128
MAX_SPLIT_COUNT = 32
TEMPLATE = "kernels/attention/key_selection"


class SelectionConfig(NamedTuple):
    threads: int
    splits: int


class SelectionProblem(NamedTuple):
    token_count: int
    head_count: int
    head_size: int
    block_size: int
    selected_block_count: int
    max_kv_length: int

    @property
    def chunk_size(self) -> int:
        return max(MIN_CHUNK_SIZE, ceil_power_of_two(self.selected_block_count))


def _describe_problem(node: Node) -> SelectionProblem:
    operands, (block_size, block_count) = get_operands(node), node.get_attributes(KeySelectionAttributes)
    token_count, head_count, head_size = operands["query"].shape
    max_kv_length = operands["page_table"].shape[1] * PAGE_SIZE
    return SelectionProblem(token_count, head_count, head_size, block_size, block_count, max_kv_length)


def enumerate_configs(group: FusionGroup, target: Target) -> list[tuple[float, SelectionConfig]]:
    if len(group.fusion_nodes) > 1:
        raise UnsupportedConfigError("key selection cannot be fused")
    problem = _describe_problem(group.template_ops[0])
    return [
        (0.0, SelectionConfig(threads, splits))
        for threads in list_powers_of_two(64, min(target.limits.threads, problem.chunk_size // 2))
        for splits in list_powers_of_two(1, MAX_SPLIT_COUNT)
        if splits == 1 or problem.token_count * splits <= 8 * max(16, target.costs.units)
    ]


def _count_sort_instructions(problem: SelectionProblem, config: SelectionConfig, stage_count: int) -> InstructionCounts:
    pair_count = stage_count * problem.chunk_size / 2
    return InstructionCounts(
        integer_ops=20 * pair_count,
        shared_accesses=4 * pair_count,
        shared_words=8 * pair_count,
        barriers=stage_count,
        serial_instructions=30 * pair_count / config.threads,
    )


def compute_stats(group: FusionGroup, config: SelectionConfig, target: Target) -> tuple[KernelStats, ...]:
    node = group.template_ops[0]
    problem = _describe_problem(node)
    chunk_size, keys_per_thread = problem.chunk_size, problem.chunk_size // config.threads
    merge_stage_count = chunk_size.bit_length()
    stage_count, vector_count = math.comb(merge_stage_count + 1, 2), problem.head_size // CACHE_VECTOR_WIDTH
    key_bytes = problem.head_size * ELEMENT_BYTES[get_storage_format(node.args[1])]
    query_size, block_count = problem.head_count * problem.head_size, (target.kv_length + 1) / problem.block_size
    score_counts = InstructionCounts(
        float_ops=chunk_size * (query_size + problem.head_size),
        global_accesses=chunk_size * vector_count,
        global_words=chunk_size * key_bytes / 4,
        shared_accesses=config.threads * query_size / 4,
        shared_words=config.threads * query_size,
        fetched_bytes=chunk_size * key_bytes,
        memory_round_trips=1 + vector_count,
        serial_instructions=keys_per_thread * query_size,
    )
    chunk_counts = score_counts.add_scaled(_count_sort_instructions(problem, config, stage_count))
    max_chunk_count = ceil_div(problem.max_kv_length, problem.block_size * chunk_size * config.splits)
    output_iteration_count = node.shape[1] / config.threads + 2 * keys_per_thread
    stats = KernelStats(
        workgroup_count=problem.token_count * config.splits,
        workgroup_size=config.threads,
        memory_bytes=block_count * key_bytes + 4 * (node.size + node.args[0].size),
        instruction_counts=InstructionCounts(memory_round_trips=2).add_scaled(
            chunk_counts, math.ceil(block_count / chunk_size / config.splits)
        ),
        register_count=40 + keys_per_thread * (problem.head_count + 10),
        shared_bytes=16 * chunk_size + 4 * query_size,
        iteration_count=max_chunk_count * (vector_count + 2 * stage_count) + output_iteration_count,
    )
    if config.splits == 1:
        return (stats,)
    merge_counts = _count_sort_instructions(problem, config, merge_stage_count * config.splits)
    merge_counts = merge_counts._replace(memory_round_trips=config.splits)
    iteration_count = 2 * merge_stage_count * config.splits + output_iteration_count
    return stats, KernelStats(
        problem.token_count, config.threads, 0, merge_counts, 32, 16 * chunk_size, iteration_count
    )


def emit_kernel(group: FusionGroup, config: SelectionConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    node = group.template_ops[0]
    problem = _describe_problem(node)
    shaders = [ShaderBuilder(group, debug_info) for _ in range(1 + (config.splits > 1))]
    scratch = ScratchBuffer("split_candidates", 8 * problem.token_count * config.splits * problem.chunk_size)
    for shader in shaders:
        shader.declare_workgroup_array("candidates", "vec2<u32>", 2 * problem.chunk_size)
        shader.declare_once("merge_chunk", lambda: render_macro(TEMPLATE, "sort_functions", config, problem))
        if config.splits > 1:
            shader.bind_scratch(scratch, "vec2<u32>", writable=shader is shaders[0])
    score_shader, output_shader = shaders[0], shaders[-1]
    score_shader.declare_helper("add_dot")
    score_shader.declare_workgroup_array("queries", "mat2x4<f32>", node.args[0].size // problem.token_count // 8)
    bodies = [
        render_macro(
            TEMPLATE, "score_blocks", config, problem, declare_metadata_readers(score_shader, node),
            emit_element_reader(score_shader, node.args[0]), create_kv_operand(score_shader, node.args[1]), PAGE_SIZE,
        ),
        *[render_macro(TEMPLATE, "merge_splits", config, problem)] * (config.splits > 1),
    ]  # fmt: skip
    read_position = emit_element_reader(output_shader, get_operands(node)["positions"])
    bodies[-1] += render_macro(
        TEMPLATE, "store_positions", config, problem, read_position, output_shader.bind_buffer(node)
    )
    row_tiling = RowTiling(problem.token_count, 1)
    return tuple(
        shader.build(body, problem.token_count * split_count, config.threads, False, row_tiling=row_tiling)
        for shader, body, split_count in zip(shaders, bodies, (config.splits, 1), strict=False)
    )


VARIANT = KernelVariant("select_keys", GroupKind.KEY_SELECTION, enumerate_configs, compute_stats, emit_kernel)
