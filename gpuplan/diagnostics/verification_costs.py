"""The estimated cost of verifying a draft of each length, for `explain`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cost_models.profile import Profile
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.engine.speculative.proposer import HOST_ROUND_TRIP_US
from gpuplan.engine.speculative.verification_plans import list_verification_sizes
from gpuplan.runtime.buckets import get_kv_length_bucket
from gpuplan.runtime.plan_cache import load_or_compile_plan
from specs.ir.sampling import append_verification_sampler
from specs.support.formatting import format_duration


class VerificationEstimate(NamedTuple):
    tokens: int  # of the step: each sequence's last token, and the drafted ones
    estimated_us: float
    decode_steps: float  # the same time, in decode steps
    break_even: float  # the fraction of drafted tokens that must be accepted, with the host's round trip


def estimate_verification_costs(
    runner: ModelRunner, profile: Profile, sequence_count: int, kv_length: int, decode_us: float
) -> Iterator[VerificationEstimate]:
    """Plan each verification step of `sequence_count` sequences, whose decode step takes `decode_us`."""
    cache = runner.executable_cache
    options = replace(cache.options, kv_length=get_kv_length_bucket(kv_length), saved_plan=None)
    cache_tokens = runner.get_required_context_length(kv_length + 1)
    for token_count in list_verification_sizes(sequence_count):
        batch = runner.sizing.get_batch_shape(token_count, sequence_count, cache_tokens)
        graph = append_verification_sampler(runner.build_graph(batch, include_sampler=False), batch)
        time_us = cache.preview_offloading(load_or_compile_plan(graph, profile, options)).estimated_us
        added_token_count = sequence_count * ((time_us + HOST_ROUND_TRIP_US) / decode_us - 1)
        yield VerificationEstimate(
            token_count, time_us, time_us / decode_us, added_token_count / (token_count - sequence_count)
        )


def format_verification_costs(estimates: Iterator[VerificationEstimate]) -> Iterator[str]:
    """Yield the lines of a table, each as soon as its plan is estimated."""
    yield "\nVerification of drafts\n  Tokens   Estimate  Decode steps  Break-even acceptance"
    for tokens, time_us, step_count, break_even in estimates:
        acceptance = f"{break_even:.0%}" if break_even < 1 else "never"
        yield f"  {tokens:>6} {format_duration(time_us):>10} {step_count:>13.2f} {acceptance:>22}"
