"""Measures prefill and decode speed as llama-bench does, through the engine and with every token read back."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from gpuplan.engine.config import EngineConfig, validate_sequence_count
from gpuplan.engine.core import EngineCore
from gpuplan.engine.request import FailedEvent, Request, RequestEvent
from specs.ir.batch_metadata import PAGE_SIZE
from specs.ir.sampling import SamplingParams
from specs.support.errors import UserError
from specs.support.integers import round_up

WARM_UP_SECONDS = 1.0  # an idle GPU needs about half of this to reach its full clock
BENCHMARK_SAMPLING = SamplingParams()  # not the model's defaults, so that rates are comparable between checkpoints


class EngineBenchmark:
    """Times random requests that continue `sequence_count` distinct cached prefixes of `kv_length` tokens."""

    def __init__(
        self, engine: EngineCore, kv_length: int, max_token_count: int, sequence_count: int = 1, speculate: bool = False
    ) -> None:
        """Reconfigure `engine` to wait for its ideal plans, with capacity for `max_token_count` tokens per prefix."""
        validate_sequence_count(sequence_count)
        sequence_length = kv_length + max_token_count
        min_cache_tokens = engine.runner.get_required_context_length(sequence_length)
        config = EngineConfig(
            sequence_count,
            cache_tokens=max(min_cache_tokens, sequence_count * (round_up(sequence_length, PAGE_SIZE) + PAGE_SIZE)),
            enable_prefix_caching=kv_length > 0,
            snapshot_slot_count=sequence_count,
            require_ideal_plans=True,
            enable_speculation=speculate,
        )
        if config != engine.runner.config:
            engine.configure(config)
        self._engine = engine
        self._kv_length = kv_length
        self._rng = np.random.default_rng(0)
        self._prefixes = [self._generate_token_ids(kv_length) for _ in range(sequence_count)]
        for request in self._create_requests(1, 1) if kv_length else ():
            self._run_requests([request])

    def time_prefill(self, token_count: int) -> float:
        """Return the seconds to prefill `token_count` tokens of each sequence, one sequence at a time."""
        requests = self._create_requests(token_count, 1)
        start_time = time.perf_counter()
        for request in requests:
            self._run_requests([request])
        return time.perf_counter() - start_time

    def time_decode(self, token_count: int) -> float:
        """Return the seconds to decode `token_count` tokens of all sequences, after the step of their prompts."""
        first_token_time = self._run_requests(self._create_requests(1, token_count + 1))
        return time.perf_counter() - first_token_time

    def _generate_token_ids(self, token_count: int) -> list[int]:
        token_ids: list[int] = self._rng.integers(0, self._engine.runner.vocab_size, token_count).tolist()
        return token_ids

    def _create_requests(self, prompt_length: int, max_tokens: int) -> list[Request]:
        return [
            Request(
                prefix + self._generate_token_ids(prompt_length),
                max_tokens,
                BENCHMARK_SAMPLING,
                seed=int(self._rng.integers(2**31)),
                max_cached_length=self._kv_length,
            )
            for prefix in self._prefixes
        ]

    def _run_requests(self, requests: Sequence[Request]) -> float:
        """Run `requests` to completion, and return the time of the first token."""
        events: list[list[RequestEvent]] = [[] for _ in requests]
        for request, request_events in zip(requests, events, strict=True):
            self._engine.add_request(request, request_events.append)
        while not events[0]:
            self._engine.step()
        first_token_time = time.perf_counter()
        while self._engine.step():
            pass
        for request_events in events:
            if isinstance(request_events[-1], FailedEvent):
                raise request_events[-1].error
        return first_token_time


def run_benchmark(
    engine: EngineCore,
    prompt_length: int,
    output_length: int,
    kv_length: int,
    sequence_count: int,
    repeat_count: int,
    speculate: bool = False,
) -> Iterator[dict[str, Any]]:
    """Yield the throughput statistics of prefill and of decode, skipping a phase whose length is 0.

    With `speculate`, decode is then measured again with drafts.
    """
    if min(prompt_length, output_length, kv_length) < 0 or repeat_count < 1:
        raise UserError(
            "-p, -n and -d must be 0 or more, and -r at least 1, "
            f"got -p {prompt_length} -n {output_length} -d {kv_length} -r {repeat_count}"
        )
    create_benchmark = cache(
        partial(EngineBenchmark, engine, kv_length, max(prompt_length, output_length + 1), sequence_count)
    )
    for test_prefix, token_count, time_run, has_drafts in (
        ("pp", prompt_length, EngineBenchmark.time_prefill, False),
        ("tg", output_length, EngineBenchmark.time_decode, False),
        ("sg", output_length if speculate else 0, EngineBenchmark.time_decode, True),
    ):
        if token_count:
            durations = _measure_durations(partial(time_run, create_benchmark(has_drafts)), token_count, repeat_count)
            rates = [token_count * sequence_count / duration for duration in durations]
            yield {
                "test": f"{test_prefix}{token_count}",
                "depth": kv_length,
                "sequences": sequence_count,
                "tokens_per_second": statistics.mean(rates),
                "deviation": statistics.stdev(rates) if repeat_count > 1 else 0.0,
                "samples": rates,
            }


def _measure_durations(time_run: Callable[[int], float], token_count: int, repeat_count: int) -> list[float]:
    """Return the seconds of `repeat_count` calls of `time_run(token_count)`, after a warm-up."""
    warm_up_seconds = time_run(token_count)
    if warm_up_seconds < 10 * WARM_UP_SECONDS:  # the first run also compiles, with the device idle
        warm_up_seconds = 0
    while warm_up_seconds < WARM_UP_SECONDS:
        warm_up_seconds += time_run(token_count)
    return [time_run(token_count) for _ in range(repeat_count)]
