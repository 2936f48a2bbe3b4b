"""Scatter-add with integer atomics, privatized in shared memory if the bins fit there.

Floats are added as 64-bit fixed-point numbers, with a scale that each bin derives from its largest term. That takes an
extra pass to find those terms, and makes the sums independent of the order of addition.
"""

from collections.abc import Iterator
from typing import NamedTuple

from cost_models.kernel_stats import SECTOR_BYTES, InstructionCounts, KernelStats
from planner.codegen.expression_emitter import ExpressionEmitter
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.shader import ScratchBuffer, Shader, ShaderBuilder
from planner.codegen.templating import MAX_WORKGROUPS_PER_DIMENSION, render_macro
from planner.codegen.vec4 import Vec4Access, emit_output_stores
from planner.fusion.groups import FusionGroup, GroupKind
from planner.kernels.general.vec4_stats import (
    MAX_UNROLLED_INSTRUCTIONS,
    count_vec4_instructions,
    get_output_bytes,
    get_vectorized_load_fraction,
)
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.target import Target
from specs.support.integers import ceil_div

THREADS = 256
F32_SIGNIFICAND_BITS = 24


class ScatterConfig(NamedTuple):
    private: int  # whether each workgroup has a private copy of the bins
    rounds: int  # loop iterations per thread
    quads: int  # vec4s per thread and iteration


def _count_sum_words(group: FusionGroup) -> int:
    """Return the number of 32-bit words in the sum of one bin."""
    return 2 if group.template_ops[0].dtype == "f32" else 1


def _count_workgroups(group: FusionGroup, config: ScatterConfig) -> int:
    return ceil_div(group.prologue[0].item_count, 4 * THREADS * config.quads * config.rounds)


def enumerate_configs(group: FusionGroup, target: Target) -> Iterator[tuple[float, ScatterConfig]]:
    bin_count, operand_stage = group.template_ops[0].size, group.prologue[0]
    is_private = (
        4 * _count_sum_words(group) * bin_count <= target.limits.shared_bytes
        and operand_stage.item_count >= 4 * bin_count
    )
    for vec4_count in (1, 4) if 16 * operand_stage.instruction_count <= MAX_UNROLLED_INSTRUCTIONS else (1,):
        for iteration_count in (1, 4, 16, 64, 256):
            config = ScatterConfig(int(is_private), iteration_count, vec4_count)
            workgroup_count = _count_workgroups(group, config)
            # A two-dimensional grid is excluded, because its excess workgroups would add terms twice.
            if workgroup_count <= MAX_WORKGROUPS_PER_DIMENSION and (iteration_count == 1 or workgroup_count > 1):
                yield 0.0, config


def compute_stats(group: FusionGroup, config: ScatterConfig, target: Target) -> tuple[KernelStats, ...]:
    bin_count, word_count, output_bytes = group.template_ops[0].size, _count_sum_words(group), get_output_bytes(group)
    term_count = 4 * config.quads * config.rounds  # per thread
    flush_count = ceil_div(bin_count, THREADS) * config.private

    def compute_accumulation_stats(atomic_word_count: int) -> KernelStats:
        atomic_count, instruction_count = (
            atomic_word_count * (flush_count if config.private else term_count),
            term_count * (6 if atomic_word_count == 1 else 30) + 8 * flush_count,
        )
        shared_accesses = THREADS * atomic_word_count * (term_count + 2 * flush_count) * config.private
        atomic_counts = InstructionCounts(
            integer_ops=THREADS * instruction_count,
            global_accesses=THREADS * atomic_count,
            shared_accesses=shared_accesses,
            shared_words=shared_accesses,
            fetched_bytes=THREADS * atomic_count * SECTOR_BYTES,
            memory_round_trips=flush_count,
            barriers=2 * config.private,
            serial_instructions=instruction_count,
        )
        counts = atomic_counts.add_scaled(
            count_vec4_instructions(group.prologue, THREADS, config.quads, get_vectorized_load_fraction(group, 4)),
            config.rounds,
        )
        shared_bytes, memory_bytes = (
            4 * atomic_word_count * bin_count * config.private,
            group.memory_bytes - output_bytes,
        )
        return KernelStats(
            _count_workgroups(group, config),
            THREADS,
            memory_bytes,
            counts,
            40,
            shared_bytes,
            config.rounds + 3 * flush_count,
        )

    def compute_per_bin_stats(memory_bytes: float) -> KernelStats:
        instruction_count = 20 * word_count + sum(
            stage.instruction_count for stage in group.accumulator_groups[0].stages
        )
        counts = InstructionCounts(
            integer_ops=THREADS * instruction_count,
            global_accesses=2 * THREADS * word_count,
            memory_round_trips=1,
            serial_instructions=instruction_count,
        )
        return KernelStats(ceil_div(bin_count, THREADS), THREADS, memory_bytes, counts, 24, 0, 1)

    bin_bytes = 4 * bin_count * (2 * word_count - 1)
    return (
        compute_per_bin_stats(bin_bytes),
        *map(compute_accumulation_stats, range(1, word_count + 1)),
        compute_per_bin_stats(bin_bytes + output_bytes),
    )


def emit_kernel(group: FusionGroup, config: ScatterConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    node, is_float = group.template_ops[0], _count_sum_words(group) == 2
    sums, max_magnitudes = (
        ScratchBuffer("sums", 4 * node.size * _count_sum_words(group)),
        ScratchBuffer("max_magnitudes", 4 * node.size),
    )
    # The left shift of a bin's largest term at which the sum of all terms still fits in 63 bits.
    headroom = 63 - F32_SIGNIFICAND_BITS - node.args[0].size.bit_length()

    def emit_per_bin_shader(is_clear: bool) -> Shader:
        shader = ShaderBuilder(group, debug_info)
        for scratch in (sums, max_magnitudes)[: 1 + is_float]:
            shader.bind_scratch(scratch, "u32", writable=is_clear)
        statements, functions = render_macro("kernels/general/scatter", "clear_bin", is_float), ""
        if not is_clear:
            statements = emit_output_stores(
                ExpressionEmitter(shader), IndexExpression.from_variable("bin", node.size), "read_sum(bin)"
            )
            functions = render_macro("kernels/general/scatter", "read_sum", node.dtype, headroom)
        body = render_macro("kernels/general/scatter", "bin_guard", node.size, THREADS, statements)
        return shader.build(
            body, ceil_div(node.size, THREADS), THREADS, uses_subgroups=False, functions=functions
        )._replace(role="finish")

    def emit_accumulation(role: str) -> Shader:
        shader = ShaderBuilder(group, debug_info)
        shader.bind_scratch(max_magnitudes if role == "maxima" else sums, "atomic<u32>", writable=True)
        if role == "floats":
            shader.bind_scratch(max_magnitudes, "u32", writable=False)
        if config.private:
            shader.declare_workgroup_array("private_bins", "atomic<u32>", node.size * (1 + (role == "floats")))
        loads, terms = _emit_terms(shader, config)
        body = render_macro("kernels/general/scatter", "accumulate_terms", role, config, THREADS, node, loads, terms)
        functions = render_macro("kernels/general/scatter", "add_term", role, config.private, node, headroom)
        return shader.build(
            body, _count_workgroups(group, config), THREADS, uses_subgroups=False, functions=functions
        )._replace(role=role)

    return (
        emit_per_bin_shader(is_clear=True),
        *map(emit_accumulation, ["maxima", "floats"] if is_float else ["counts"]),
        emit_per_bin_shader(is_clear=False),
    )


def _emit_terms(shader: ShaderBuilder, config: ScatterConfig) -> tuple[str, list[tuple[str, str, str, str]]]:
    """Return the loads of one iteration, and each term's source index, bin row, bin column and value."""
    rows, updates = shader.group.template_ops[0].args
    emitter, terms = ExpressionEmitter(shader), []
    for unroll_index in range(config.quads):
        vec4_index = f"first + {unroll_index * THREADS}u"
        access = Vec4Access(
            1,
            updates.size,
            IndexExpression(),
            emitter.emit_let("vec4", f"min({vec4_index}, {(updates.size - 1) // 4}u)"),
        )
        for component, (index, predicate) in enumerate(zip(access.element_indices, access.predicates, strict=True)):
            row, column = index.divmod(updates.shape[1])
            bin_row, update = (
                emitter.emit_predicated(*element, predicate) for element in ((rows, row), (updates, index))
            )
            terms.append((f"({vec4_index}) * 4u + {component}u", bin_row, str(column), update))
    return emitter.get_source(), terms


VARIANT = KernelVariant("scatter", GroupKind.SCATTER, enumerate_configs, compute_stats, emit_kernel)
