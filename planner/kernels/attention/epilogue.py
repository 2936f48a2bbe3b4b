"""The epilogue of attention, and the dispatch that runs it after merging the splits of a long context."""

from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.shader import RowTiling, ScratchBuffer, Shader, ShaderBuilder
from planner.codegen.stage_emitter import StageEmitter, get_tile_address
from planner.codegen.templating import render_macro
from planner.fusion.groups import FusionGroup
from planner.fusion.tiling import StageCost, Tile, estimate_stage_cost
from planner.kernels.attention.problem import AttentionProblem
from planner.kernels.variant import DebugInfoMap
from planner.plan.target import Target
from specs.ir.batch_metadata import PAGE_SIZE
from specs.support.integers import ceil_power_of_two, list_powers_of_two

MAX_MERGED_PARTIALS = 32  # splits, or reduction groups per workgroup
SPLIT_COUNTS = (1, *list_powers_of_two(4, MAX_MERGED_PARTIALS))  # the merge reads four splits at a time
MAX_PREFETCHED_WORDS = 40


def list_split_counts(
    problem: AttentionProblem, workgroup_count: int, target: Target, min_split_count: int = 1
) -> list[int]:
    """Return the split counts with at least half a page per split and at most 8 workgroups per compute unit.

    The smallest count from `min_split_count` on is always included.
    """
    max_split_count = min(2 * problem.expected_kv_length / PAGE_SIZE, 8 * max(16, target.costs.units) / workgroup_count)
    required_count = next((count for count in SPLIT_COUNTS if count >= min_split_count), 1)
    return [count for count in SPLIT_COUNTS if count <= max_split_count or count in (1, required_count)]


def get_output_tile(problem: AttentionProblem, tokens: int, heads: int, threads: int, subgroup_size: int) -> Tile:
    columns, total_columns = heads * problem.value_size, problem.head_count * problem.value_size
    return Tile(problem.token_count, tokens, total_columns, columns, threads, subgroup_size, MAX_PREFETCHED_WORDS)


def get_merge_tile(problem: AttentionProblem, tile: Tile, alignment: int) -> Tile:
    """Return the tile of the dispatch that merges the splits of `tile`: one head, if `alignment` allows."""
    columns = tile.columns if problem.value_size % alignment else problem.value_size
    threads = max(tile.subgroup_size, min(256, ceil_power_of_two(columns)))
    return tile._replace(rows=1, columns=columns, threads=threads)


def compute_merge_stats(problem: AttentionProblem, tile: Tile, split_count: int) -> KernelStats:
    """Return the stats of the dispatch that merges the splits of `tile`, excluding the epilogue."""
    read_count = problem.value_size * split_count * 1.25
    counts = InstructionCounts(
        float_ops=5 * read_count,
        integer_ops=3 * read_count,
        global_accesses=read_count,
        global_words=read_count,
        fetched_bytes=3.2 * read_count,
        memory_round_trips=1,
        barriers=1,
        serial_instructions=10 * split_count + 40,
    )
    thread_count = get_merge_tile(problem, tile, 1).threads
    return KernelStats(problem.token_count * problem.head_count, thread_count, 0, counts, 24 + 2 * split_count, 64, 8)


def estimate_epilogue_cost(group: FusionGroup, tile: Tile) -> StageCost:
    """Return the cost of the epilogue on `tile`, with the workgroup array that holds attention's result."""
    accumulator_group = group.accumulator_groups[0]
    tile.check_alignment(accumulator_group.tile_alignment)
    cost = estimate_stage_cost(accumulator_group.stages, tile)
    return cost._replace(shared_bytes=cost.shared_bytes + 4 * tile.rows * tile.columns)


def add_stage_cost(stats: KernelStats, cost: StageCost, memory_bytes: float) -> KernelStats:
    return stats._replace(
        memory_bytes=stats.memory_bytes + memory_bytes,
        instruction_counts=stats.instruction_counts.add_scaled(cost.instruction_counts),
        shared_bytes=stats.shared_bytes + cost.shared_bytes,
        iteration_count=stats.iteration_count + cost.iteration_count,
    )


def emit_epilogue(shader: ShaderBuilder, tile: Tile) -> tuple[str, str]:
    """Return the prefetched loads and the statements of the epilogue, which reads `attention_output`."""
    shader.declare_workgroup_array("attention_output", "f32", tile.rows * tile.columns)
    node = shader.group.template_ops[0]
    shader.shared_memory_readers[node] = lambda index: (
        f"attention_output[{get_tile_address(index, tile.rows, tile.total_columns, tile.columns)}]"
    )
    stage_emitter = StageEmitter(shader, tile)
    statements = stage_emitter.emit_stages(shader.group.accumulator_groups[0].stages)
    return stage_emitter.emit_prefetch(), statements


def emit_merge(
    split_shader: ShaderBuilder, problem: AttentionProblem, tile: Tile, split_count: int, debug_info: DebugInfoMap
) -> Shader:
    """Bind `split_sums` and `split_log_sums` in `split_shader`, and return the shader that merges them."""
    group = split_shader.group
    shader = ShaderBuilder(group, debug_info)
    merge_tile = get_merge_tile(problem, tile, group.accumulator_groups[0].tile_alignment)
    prefetch, epilogue = emit_epilogue(shader, merge_tile)
    log_sum_bytes = 4 * problem.token_count * problem.head_count * split_count
    for scratch, read_type in (
        (ScratchBuffer("split_sums", log_sum_bytes * problem.value_size), "f32"),
        (ScratchBuffer("split_log_sums", log_sum_bytes), "vec4<f32>"),
    ):
        split_shader.bind_scratch(scratch, "f32", writable=True)
        shader.bind_scratch(scratch, read_type, writable=False)
    body = render_macro("kernels/attention/common", "merge_splits", split_count, problem, merge_tile, prefetch)
    return build_shader(shader, body + epilogue, merge_tile)


def build_shader(shader: ShaderBuilder, body: str, tile: Tile, split_count: int = 1) -> Shader:
    workgroup_count = tile.row_tile_count * tile.column_tile_count * split_count
    row_tiling = RowTiling(tile.total_rows, tile.rows)
    return shader.build(body, workgroup_count, tile.threads, tile.subgroup_size > 1, row_tiling=row_tiling)
