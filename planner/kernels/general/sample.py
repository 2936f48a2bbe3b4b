"""Samples each sequence's next token with temperature, top-k, top-p and min-p, without sorting the vocabulary."""

from typing import NamedTuple

from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.codegen.operands import emit_element_reader
from planner.codegen.shader import ScratchBuffer, Shader, ShaderBuilder
from planner.codegen.templating import render_template
from planner.fusion.groups import FusionGroup, GroupKind
from planner.kernels.variant import DebugInfoMap, KernelVariant
from planner.plan.errors import UnsupportedConfigError
from planner.plan.target import Target
from specs.ir.sampling import LOGIT_BLOCK_SIZE, SamplingParams
from specs.support.integers import ceil_div, round_up

RNG_STATE_WORDS = 2  # per sequence: the seed and the counter
MAX_THRESHOLD_PASSES = 66  # worst-case passes over the vocabulary: one per bit for top-k, then for top-p


class SampleConfig(NamedTuple):
    threads: int  # a top-k of at most half this value uses the candidate list


class ScratchSampleConfig(SampleConfig):
    """Copies the RNG states to a scratch buffer in a first dispatch.

    Their offset in the batch metadata differs between a model's plans. Without it, those plans share one sampling
    shader, which a software device takes seconds to compile.
    """


def enumerate_configs(group: FusionGroup, target: Target) -> list[tuple[float, SampleConfig]]:
    if len(group.fusion_nodes) > 1:
        raise UnsupportedConfigError("sampling cannot be fused with the forward pass")
    return [(0.0, ScratchSampleConfig(256) if target.is_cpu else SampleConfig(256))]


def compute_stats(group: FusionGroup, config: SampleConfig, target: Target) -> tuple[KernelStats, ...]:
    """Return instruction counts for the default sampling parameters, and an iteration bound that holds for any."""
    sequence_count, block_count = group.template_ops[0].args[1].shape
    threads, top_k = config.threads, SamplingParams().top_k
    blocks_per_thread = ceil_div(block_count, threads)
    load_count = block_count + 2 * top_k * LOGIT_BLOCK_SIZE
    shared_accesses = threads * threads / 4 + 2 * top_k * top_k
    counts = InstructionCounts(
        integer_ops=16 * load_count + 10 * shared_accesses,
        global_accesses=load_count,
        global_words=load_count,
        shared_accesses=shared_accesses,
        shared_words=shared_accesses,
        fetched_bytes=4 * load_count,
        memory_round_trips=4 + 2 * ceil_div(blocks_per_thread, 16),
        barriers=12,
        serial_instructions=3 * threads + 20 * top_k + 30 * blocks_per_thread + 600,
    )
    iteration_count = MAX_THRESHOLD_PASSES * (blocks_per_thread * (1 + LOGIT_BLOCK_SIZE // 4) + 40)
    stats = KernelStats(
        sequence_count, threads, 4 * sequence_count * load_count, counts, 40, 44 * threads, iteration_count
    )
    if not isinstance(config, ScratchSampleConfig):
        return (stats,)
    copy_counts = InstructionCounts(global_accesses=2 * RNG_STATE_WORDS, memory_round_trips=1)
    return KernelStats(
        sequence_count, RNG_STATE_WORDS, 8 * RNG_STATE_WORDS * sequence_count, copy_counts, 8, 0, 0
    ), stats


def emit_kernel(group: FusionGroup, config: SampleConfig, debug_info: DebugInfoMap) -> tuple[Shader, ...]:
    if not isinstance(config, ScratchSampleConfig):
        return (_emit_sampler(ShaderBuilder(group, debug_info), config, None),)
    node, shader = group.template_ops[0], ShaderBuilder(group, debug_info)
    rng_states = ScratchBuffer("rng_states", round_up(4 * RNG_STATE_WORDS * node.size, 16))
    index, read_rng_state = f"group * {RNG_STATE_WORDS}u + tid", emit_element_reader(shader, node.args[-1])
    body = f"{shader.bind_scratch(rng_states, 'i32', writable=True)}[{index}] = {read_rng_state}({index});"
    return (
        shader.build(body, node.size, RNG_STATE_WORDS, uses_subgroups=False),
        _emit_sampler(ShaderBuilder(group, debug_info), config, rng_states)._replace(role="finish"),
    )


def _emit_sampler(shader: ShaderBuilder, config: SampleConfig, rng_states: ScratchBuffer | None) -> Shader:
    """Emit the sampling shader. It reads the RNG states from `rng_states`, or else from the node's last operand."""
    node = shader.group.template_ops[0]
    shader.declare_helper("sort_key_f32")
    shader.declare_helper("combine_argmax")
    functions = render_template(
        "kernels/general/sample",
        readers=[emit_element_reader(shader, arg) for arg in node.args[:-1]],
        read_rng_state="read_rng_state" if rng_states else emit_element_reader(shader, node.args[-1]),
        rng_state_buffer=rng_states and shader.bind_scratch(rng_states, "i32", writable=False),
        vocabulary_size=node.args[0].shape[1],
        block_count=node.args[1].shape[1],
        block_size=LOGIT_BLOCK_SIZE,
        threads=config.threads,
    )
    body = f"let token = sample_token(group, tid);\nif (tid == 0u) {{ {shader.bind_buffer(node)}[group] = token; }}"
    return shader.build(body, node.size, config.threads, uses_subgroups=False, functions=functions)


VARIANT = KernelVariant("sample", GroupKind.SAMPLE, enumerate_configs, compute_stats, emit_kernel)
