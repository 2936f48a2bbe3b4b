"""A linear recurrence that keeps its state in registers while it iterates over the tokens.

The columns of a head's state are independent, so each workgroup owns a subset of them. In a decode step, a workgroup
processes one token. Otherwise it processes all tokens, a tile at a time, and switches state at sequence boundaries.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from cost_models.estimator import estimate_cost
from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.expression_emitter import ExpressionEmitter
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.operands import emit_element_reader
from planner.codegen.shader import Shader, ShaderBuilder
from planner.codegen.stage_emitter import StageEmitter, get_tile_address
from planner.codegen.templating import render_macro
from planner.fusion.groups import FusionGroup, GroupKind
from planner.fusion.tiling import Tile, estimate_stage_cost
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.target import Target
from specs.builtins.recurrent import KEY_VECTOR_WIDTH
from specs.ir.attributes import RecurrentAttributes
from specs.ir.graph import Node
from specs.ir.op_definitions import get_operands
from specs.support.integers import ceil_div, ceil_power_of_two, list_divisors, list_powers_of_two

MAX_LANES = 16  # with more, adjacent threads would use only half of each 32-byte sector of the state
MAX_STATE_VECTORS = 16  # state vec4s per thread, unless the device limits require more
TILE_TOKEN_CHOICES = (1, 4, 16)
MAX_PREFETCHED_WORDS = 16


class RecurrenceConfig(NamedTuple):
    threads: int
    columns: int  # state columns per workgroup
    lanes: int  # threads per reduction group, which share a column
    width: int  # columns per thread
    tokens: int  # tokens per tile in shared memory
    subgroup: int

    @property
    def reduction_group_count(self) -> int:
        return self.columns // self.width


class RecurrenceProblem(NamedTuple):
    token_count: int
    head_count: int
    key_head_count: int
    vectors_per_key: int
    value_size: int
    has_channel_decay: bool
    has_delta_rule: bool
    is_decode: bool  # each sequence has one token

    @property
    def key_operand_count(self) -> int:
        """The number of operands with the length of a key."""
        return 2 + self.has_channel_decay


def _describe_problem(node: Node) -> RecurrenceProblem:
    (token_count, head_count, value_size), operands = node.shape, get_operands(node)
    k, decay = operands["key"], operands["decay"]
    return RecurrenceProblem(
        token_count,
        head_count,
        k.shape[1],
        k.shape[2] // KEY_VECTOR_WIDTH,
        value_size,
        len(decay.shape) == 3,
        "rate" in operands,
        node.get_attributes(RecurrentAttributes).has_one_token_per_sequence,
    )


def enumerate_configs(group: FusionGroup, target: Target) -> list[tuple[float, RecurrenceConfig]]:
    return _rank_configs(_describe_problem(group.template_ops[0]), target)


@lru_cache(maxsize=64)
def _rank_configs(problem: RecurrenceProblem, target: Target) -> list[tuple[float, RecurrenceConfig]]:
    """Return (estimated time, config) pairs for `problem` in ascending order of time."""
    column_counts = [divisor for divisor in list_divisors(problem.value_size) if divisor <= 4 * target.limits.threads]
    configs = []
    for subgroup in target.subgroup_size_choices:
        max_lanes = min(problem.vectors_per_key & -problem.vectors_per_key, subgroup, MAX_LANES)
        for lanes in list_powers_of_two(max_lanes // 4, max_lanes):
            for width in (1, 2, 4):
                if width > 1 and width * problem.vectors_per_key > MAX_STATE_VECTORS * lanes:
                    continue
                for columns in column_counts:
                    active_threads = columns // width * lanes
                    threads = max(ceil_power_of_two(active_threads), target.subgroup_size)
                    fills_threads = (
                        active_threads >= target.subgroup_size
                        or columns == problem.value_size
                        or columns * width * lanes == 1
                    )
                    if columns % width == 0 and threads <= target.limits.threads and fills_threads:
                        token_counts = (
                            {1}
                            if problem.is_decode
                            else {min(tile_tokens, problem.token_count) for tile_tokens in TILE_TOKEN_CHOICES}
                        )
                        configs += [
                            RecurrenceConfig(threads, columns, lanes, width, tile_tokens, subgroup)
                            for tile_tokens in token_counts
                        ]
    return sorted(
        (estimate_cost(_compute_main_loop_stats(problem, config), target.costs).total_us, config) for config in configs
    )


def _get_tile(problem: RecurrenceProblem, config: RecurrenceConfig) -> Tile:
    total_columns = problem.head_count * problem.value_size
    return Tile(
        problem.token_count,
        config.tokens,
        total_columns,
        config.columns,
        config.threads,
        config.subgroup,
        MAX_PREFETCHED_WORDS,
    )


def _count_token_tiles(problem: RecurrenceProblem, config: RecurrenceConfig) -> int:
    """Return how many times a workgroup loads its operands and runs the prologue and the epilogue."""
    return 1 if problem.is_decode else ceil_div(problem.token_count, config.tokens)


def _count_workgroups(problem: RecurrenceProblem, config: RecurrenceConfig) -> int:
    return problem.head_count * problem.value_size // config.columns * (problem.token_count if problem.is_decode else 1)


@lru_cache(maxsize=4096)
def _compute_main_loop_stats(problem: RecurrenceProblem, config: RecurrenceConfig) -> KernelStats:
    """Return the kernel's stats, excluding the prologue and the epilogue."""
    token_tile_count, tokens_per_workgroup = (
        _count_token_tiles(problem, config),
        1 if problem.is_decode else problem.token_count,
    )
    vectors_per_lane, reduction_count = problem.vectors_per_key // config.lanes, 1 + problem.has_delta_rule
    state_words = KEY_VECTOR_WIDTH * vectors_per_lane * config.width
    shuffle_count = reduction_count * math.log2(config.lanes)
    per_token_counts = InstructionCounts(
        float_ops=state_words * (2 + reduction_count) + config.width * (2 + shuffle_count),
        integer_ops=12 + problem.key_operand_count * vectors_per_lane,
        shared_accesses=problem.key_operand_count * vectors_per_lane + 2 * config.width + 2,
        shared_words=problem.key_operand_count * vectors_per_lane * KEY_VECTOR_WIDTH + 2 * config.width + 5,
        shuffles=config.width * shuffle_count,
    )
    state_transfer_counts = InstructionCounts(
        integer_ops=30 + state_words,
        global_accesses=2 * state_words / KEY_VECTOR_WIDTH,
        global_words=2 * state_words,
        fetched_bytes=4 * state_words,
    )
    operand_load_count = config.tokens * (problem.key_operand_count * problem.vectors_per_key + config.columns + 5)
    operand_words = config.tokens * (
        problem.key_operand_count * problem.vectors_per_key * KEY_VECTOR_WIDTH + config.columns + 5
    )
    load_iterations = ceil_div(config.tokens * max(problem.vectors_per_key, config.columns), config.threads)
    operand_copy_counts = InstructionCounts(
        integer_ops=8 * operand_load_count,
        global_accesses=operand_load_count,
        global_words=operand_words,
        shared_accesses=operand_load_count,
        shared_words=operand_words,
        fetched_bytes=4 * operand_words,
        memory_round_trips=load_iterations,
        barriers=1 if problem.is_decode else 2,
        serial_instructions=40 * load_iterations,
    )
    # Each token depends on the previous token's sums, so the latency of every shuffle is on the critical path.
    critical_path_counts = InstructionCounts(
        memory_round_trips=1,
        serial_instructions=state_transfer_counts.integer_ops
        + tokens_per_workgroup
        * (
            per_token_counts.float_ops
            + per_token_counts.integer_ops
            + per_token_counts.shared_accesses
            + 12 * shuffle_count
        ),
    )
    sequence_count = problem.token_count if problem.is_decode else 1
    state_size = sequence_count * problem.head_count * problem.vectors_per_key * KEY_VECTOR_WIDTH * problem.value_size
    operand_size = problem.token_count * (
        2 * problem.key_head_count * problem.vectors_per_key * KEY_VECTOR_WIDTH
        + problem.head_count * problem.value_size
    )
    return KernelStats(
        workgroup_count=_count_workgroups(problem, config),
        workgroup_size=config.threads,
        memory_bytes=4 * (2 * state_size + operand_size),
        instruction_counts=critical_path_counts.add_scaled(per_token_counts, tokens_per_workgroup * config.threads)
        .add_scaled(state_transfer_counts, config.threads)
        .add_scaled(operand_copy_counts, token_tile_count),
        register_count=28 + state_words + KEY_VECTOR_WIDTH * vectors_per_lane + 3 * config.width,
        shared_bytes=4 * (operand_words + config.tokens * (config.columns + 1)) + 96,
        iteration_count=tokens_per_workgroup + token_tile_count * (load_iterations + 3),
    )


def compute_stats(group: FusionGroup, config: RecurrenceConfig, target: Target) -> tuple[KernelStats]:
    problem, accumulator_group = _describe_problem(group.template_ops[0]), group.accumulator_groups[0]
    tile, token_tile_count = _get_tile(problem, config), _count_token_tiles(problem, config)
    tile.check_alignment(accumulator_group.tile_alignment)
    main_loop_stats, prologue_cost, epilogue_cost = (
        _compute_main_loop_stats(problem, config),
        estimate_stage_cost(group.prologue, tile),
        estimate_stage_cost(accumulator_group.stages, tile),
    )
    stage_counts = prologue_cost.instruction_counts.add_scaled(epilogue_cost.instruction_counts).add_scaled(
        InstructionCounts(barriers=bool(group.prologue))
    )
    return (
        main_loop_stats._replace(
            memory_bytes=main_loop_stats.memory_bytes + group.memory_bytes,
            instruction_counts=main_loop_stats.instruction_counts.add_scaled(stage_counts, token_tile_count),
            register_count=main_loop_stats.register_count
            + prologue_cost.prefetched_words
            + epilogue_cost.prefetched_words,
            shared_bytes=main_loop_stats.shared_bytes + prologue_cost.shared_bytes + epilogue_cost.shared_bytes,
            iteration_count=main_loop_stats.iteration_count
            + token_tile_count * (prologue_cost.iteration_count + epilogue_cost.iteration_count),
        ),
    )


def _emit_vec4_reader(shader: ShaderBuilder, array: Node) -> str:
    """Declare `fn(chunk)`, which returns four consecutive elements of `array`, and return its name."""
    name = shader.get_identifier(array, "vec4")

    def emit_declaration() -> str:
        emitter, first_index = (
            ExpressionEmitter(shader),
            IndexExpression.from_variable("chunk", array.size // KEY_VECTOR_WIDTH).multiply(KEY_VECTOR_WIDTH),
        )
        values = ", ".join(
            emitter.emit_value(array, first_index.add(component)) for component in range(KEY_VECTOR_WIDTH)
        )
        return render_macro(
            "codegen/shader", "function", f"{name}(chunk: u32) -> vec4<f32>", emitter.get_source(), f"vec4({values})"
        )

    return shader.declare_once(name, emit_declaration)


def emit_kernel(group: FusionGroup, config: RecurrenceConfig, debug_info: DebugInfoMap) -> tuple[Shader]:
    node, shader = group.template_ops[0], ShaderBuilder(group, debug_info)
    operands, problem = get_operands(node), _describe_problem(node)
    decay, rate = operands["decay"], operands.get("rate")
    tile = _get_tile(problem, config)
    prologue_emitter, epilogue_emitter = StageEmitter(shader, tile), StageEmitter(shader, tile)
    prologue = prologue_emitter.emit_stages(group.prologue)
    vectors = {"queries": operands["query"], "keys": operands["key"]}
    vectors |= {"decays": decay} if problem.has_channel_decay else {}
    gates = ({} if problem.has_channel_decay else {"decays": decay}) | ({"rates": rate} if rate else {})
    for names, element_type, elements_per_token in (
        (vectors, "vec4<f32>", problem.vectors_per_key),
        (gates, "f32", 1),
        (("values", "outputs"), "f32", config.columns),
        (() if problem.is_decode else ("state_indices",), "vec4<i32>", 1),
    ):
        for name in names:
            shader.declare_workgroup_array(name, element_type, config.tokens * elements_per_token)
    readers = {
        "vectors": {name: (_emit_vec4_reader(shader, operand), operand.shape[1]) for name, operand in vectors.items()},
        "gates": {name: emit_element_reader(shader, operand) for name, operand in gates.items()},
        "value": emit_element_reader(shader, operands["value"]),
        "state_indices": emit_element_reader(shader, operands["state_indices"]),
    }
    shader.declare_helper("add_dot")
    shader.shared_memory_readers[node] = lambda index: (
        f"outputs[{get_tile_address(index, tile.rows, tile.total_columns, tile.columns)}]"
    )
    epilogue = epilogue_emitter.emit_stages(group.accumulator_groups[0].stages)
    body = render_macro(
        "kernels/attention/linear_recurrence", "recurrence", config, problem, tile, readers,
        state_buffer=shader.bind_recurrent_state(operands["state"], "vec4<f32>"),
        prefetch=prologue_emitter.emit_prefetch() + epilogue_emitter.emit_prefetch(),
        prologue=prologue,
        epilogue=epilogue,
    )  # fmt: skip
    return (shader.build(body, _count_workgroups(problem, config), config.threads, config.subgroup > 1),)


VARIANT = KernelVariant("recurrence", GroupKind.RECURRENCE, enumerate_configs, compute_stats, emit_kernel)
