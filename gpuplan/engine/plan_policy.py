"""Decides when the engine compiles a plan, and when a step runs on a fallback instead."""

from collections.abc import Sequence

from gpuplan.engine.cache.sequence import SequenceState
from gpuplan.engine.cache.sizing import DEFAULT_CACHE_TOKENS
from gpuplan.engine.model_runner import ModelRunner, StepPlan
from gpuplan.engine.plans.keys import FUSED_OUTPUTS, StepOutput
from gpuplan.engine.sampling.sampler import SamplerConfig
from gpuplan.runtime.buckets import get_kv_length_bucket
from specs.ir.batch_metadata import PAGE_SIZE

# A first request precompiles the decode plans for this many tokens. A prompt with fixed plans keeps them for as many,
# and then switches to the ideal ones, which are compiled in the background PREFETCH_TOKENS earlier.
PRECOMPILED_DECODE_TOKENS = 1000
PREFETCH_TOKENS = 768
SHARED_OUTPUTS = (StepOutput.LAST_LOGITS, StepOutput.PENALIZED_TOKEN)  # each also serves the later ones, and TOKEN


def select_step_plan(
    runner: ModelRunner, sequences: Sequence[SequenceState], token_count: int, has_images: bool = False
) -> StepPlan:
    """Return the plan for a step of `token_count` tokens. If it is a fallback, compile the ideal one in the background.

    Raise StepError if planning or allocation fails.
    """
    first_sequence, selector = sequences[0], runner.plan_selector
    outputs = {sequence.step_output for sequence in sequences}
    output = next((output for output in SHARED_OUTPUTS if output in outputs), first_sequence.step_output)
    kv_length = _get_kv_length(runner, sequences)
    key = ideal_key = runner.get_ideal_plan_key(token_count, len(sequences), output, kv_length, has_images)
    if not runner.config.require_ideal_plans:
        pinned_plans, position = first_sequence.pinned_plans, first_sequence.computed_token_count
        key = selector.select_plan(ideal_key, token_count, len(sequences), pinned_plans, position)
        if key != ideal_key:
            selector.compile_in_background(ideal_key, runner.logits_width)
        if (future_length := _get_future_decode_length(runner, first_sequence)) is not None:
            selector.compile_in_background(runner.get_ideal_plan_key(1, 1, output, future_length), runner.logits_width)
    selector.has_run_step = True
    return StepPlan(key, selector.get_or_compile(key))


def _get_future_decode_length(runner: ModelRunner, sequence: SequenceState) -> int | None:
    """Return a KV length whose decode plan `sequence` will need later, if it should be compiled now."""
    position, pinned_plans = sequence.computed_token_count, sequence.pinned_plans
    if sequence.step_output is StepOutput.ALL_LOGITS:
        return None
    if pinned_plans and pinned_plans.is_fixed:
        future_length = min(position + PREFETCH_TOKENS, sequence.max_length - 2)
        return future_length if future_length >= pinned_plans.ideal_position else None
    return sequence.prompt_length if sequence.prompt_length - position > runner.prefill_chunk_size else None


def pin_sequence_plans(runner: ModelRunner, sequence: SequenceState) -> None:
    """Make a reproducible sequence run on the same plans as its prompt did before.

    A model's first request gets fixed plans, so that a repeated command gives the same text. So do logits.
    """
    selector, output = runner.plan_selector, sequence.step_output
    is_fixed = runner.config.fix_pinned_plans or not selector.has_run_step or output is StepOutput.ALL_LOGITS
    ideal_position = _get_pinned_length(sequence) if is_fixed else None
    sequence.pinned_plans = selector.pin_plans(sequence.token_ids, output, ideal_position)


def count_steps_with_same_plan(sequences: Sequence[SequenceState], max_step_count: int) -> int:
    """Return how many decode steps, up to `max_step_count`, precede the next change of the ideal or pinned plan."""
    first_sequence, kv_length = sequences[0], _get_mean_length(sequences)
    step_count = max_step_count
    while get_kv_length_bucket(kv_length + step_count - 1) != get_kv_length_bucket(kv_length):
        step_count -= 1
    if first_sequence.pinned_plans:
        return first_sequence.pinned_plans.limit_step_count(first_sequence.computed_token_count, step_count)
    return step_count


def precompile_sequence_plans(runner: ModelRunner, sequence: SequenceState) -> None:
    """Compile the plans for which `sequence` has no fallback, so that its output neither stalls nor runs out of memory.

    The decode plans come first, since an allocation failure there lowers the memory limit for the prefill plan.
    """
    selector, output, prompt_length = runner.plan_selector, sequence.step_output, sequence.prompt_length
    memory_limit = runner.executable_cache.memory_limit
    if output is not StepOutput.ALL_LOGITS:
        end = min(sequence.max_length - 1, _get_pinned_length(sequence)) if output in FUSED_OUTPUTS else 0
        kv_lengths = {prompt_length, *range(prompt_length, end, PAGE_SIZE), max(prompt_length, end - 1)}
        keys = dict.fromkeys(runner.get_ideal_plan_key(1, 1, output, length) for length in sorted(kv_lengths))
        for key in [key for key in keys if selector.select_plan(key, 1, 1) == key]:
            runner.precompile_plan(key)
            if runner.executable_cache.memory_limit != memory_limit:
                return
    chunk_size = min(prompt_length, max(sequence.limit_chunk_size(runner.prefill_chunk_size), sequence.min_chunk_size))
    has_images = sequence.has_image_tokens(prompt_length)  # that plan is a fallback for the chunks without any
    key = runner.get_ideal_plan_key(chunk_size, 1, output, _get_kv_length(runner, [sequence]), has_images)
    if selector.select_plan(key, chunk_size, 1) == key:
        runner.precompile_plan(key)
    for encoder_input in sequence.request.encoder_inputs[-1:]:  # the prefix cache may cover the others
        assert runner.encoder
        runner.encoder.compile_plan(encoder_input, show_progress=True)


def precompile_serving_plans(runner: ModelRunner, output: StepOutput, for_server: bool) -> None:
    """Compile plans that can run a step of any size, and the ideal ones for a single short request.

    `output` is that of a default request. `for_server` adds the single-sequence decode plans up to
    DEFAULT_CACHE_TOKENS, the separate sampler, a plan for any step with images, and those of an encoder that reads the
    prompt.
    """
    max_sequence_count, context_length = runner.config.max_sequence_count, runner.context_length
    max_token_count = min(runner.prefill_chunk_size, context_length * max_sequence_count)
    largest_steps = [(max(max_token_count, max_sequence_count + 1), max_sequence_count), (max_sequence_count,) * 2]
    smallest_steps = [(min(PAGE_SIZE, max_token_count, context_length), 1), (1, 1)]
    for token_count, sequence_count in (*largest_steps, *smallest_steps):
        runner.precompile_plan(runner.get_ideal_plan_key(token_count, sequence_count, output, 0))
    if not for_server:
        return
    kv_lengths = range(0, min(context_length, DEFAULT_CACHE_TOKENS), PAGE_SIZE)
    for kv_length in sorted(set(map(get_kv_length_bucket, kv_lengths))):
        runner.precompile_plan(runner.get_ideal_plan_key(1, 1, output, kv_length))
    for token_count, sequence_count in largest_steps:
        runner.precompile_plan(runner.get_ideal_plan_key(token_count, sequence_count, StepOutput.LAST_LOGITS, 0))
    if runner.has_cross_attention and runner.encoder and runner.executable_cache.memory_limit is None:
        runner.encoder.precompile_text_plans()
    if should_precompile_image_plans(runner):
        runner.precompile_plan(runner.get_ideal_plan_key(*largest_steps[0], StepOutput.LAST_LOGITS, 0, has_images=True))
    for has_logprobs in (False, True):
        sampler = SamplerConfig(max_sequence_count, runner.logits_width, has_logprobs)
        runner.plan_selector.get_or_compile(sampler, show_progress=True)


def should_precompile_image_plans(runner: ModelRunner) -> bool:
    """Images need a single device, and under a memory limit their plans would displace those for text."""
    cache = runner.executable_cache
    return runner.reads_images and cache.memory_limit is None and len(cache.device_caches) == 1


def _get_kv_length(runner: ModelRunner, sequences: Sequence[SequenceState]) -> int:
    """Return the KV length to plan for. A single prompt uses its last chunk's, so that its chunks share one plan."""
    first_sequence = sequences[0]
    remaining_prompt_length = first_sequence.prompt_length - first_sequence.computed_token_count
    chunk_size = first_sequence.limit_chunk_size(runner.prefill_chunk_size)
    if len(sequences) > 1 or remaining_prompt_length <= 1 or chunk_size == 1:
        return _get_mean_length(sequences)
    return first_sequence.computed_token_count + (remaining_prompt_length - 1) // chunk_size * chunk_size


def _get_mean_length(sequences: Sequence[SequenceState]) -> int:
    return sum(sequence.computed_token_count for sequence in sequences) // len(sequences)


def _get_pinned_length(sequence: SequenceState) -> int:
    return sequence.prompt_length + PRECOMPILED_DECODE_TOKENS
