"""Compare the time to restore a long prefix from the device, host memory or a directory with that of its prefill.

python -m benchmarks.prefix_cache MODEL [--tokens 16384]
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gpuplan
from gpuplan.engine.config import EngineConfig, PrefixStoreConfig
from gpuplan.engine.core import EngineCore
from gpuplan.engine.request import MAX_TOP_LOGPROBS, FailedEvent, FinishedEvent, Request, RequestEvent, TokenEvent
from specs.ir.batch_metadata import PAGE_SIZE
from specs.ir.sampling import SamplingParams
from specs.support.formatting import format_bytes

SUFFIX_TOKENS = 8  # which follow the prefix, and are always computed


class Measurement(NamedTuple):
    seconds: float  # until the first token
    cached_token_count: int
    token: TokenEvent  # with its top logprobs


def measure_request(engine: EngineCore, token_ids: list[int]) -> Measurement:
    events: list[RequestEvent] = []
    request = Request(
        token_ids, 1, SamplingParams(0), logprobs=MAX_TOP_LOGPROBS, max_cached_length=len(token_ids) - SUFFIX_TOKENS
    )
    start_time = time.perf_counter()
    engine.add_request(request, events.append)
    while engine.step():
        pass
    seconds = time.perf_counter() - start_time
    engine.wait_for_saved_prefixes()
    if isinstance(events[-1], FailedEvent):
        raise events[-1].error
    token, finish = events
    assert isinstance(token, TokenEvent) and isinstance(finish, FinishedEvent)
    return Measurement(seconds, finish.cached_token_count, token)


def run_benchmark(model: gpuplan.Model, prefix_length: int, directory: Path) -> dict[str, Measurement]:
    """Return the measurements by the source of the prefix. The KV cache holds one prompt, so another evicts it."""
    engine, rng = model.engine, np.random.default_rng(0)
    prompt, other_prompt = rng.integers(0, model.runner.vocab_size, (2, prefix_length + SUFFIX_TOKENS)).tolist()

    def configure_engine(store_config: PrefixStoreConfig | None) -> None:
        config = EngineConfig(
            cache_tokens=prefix_length + PAGE_SIZE,
            enable_prefix_caching=True,
            prefix_store=store_config,
            require_ideal_plans=True,
        )
        engine.configure(config)
        measure_request(engine, other_prompt)  # compiles the plans

    configure_engine(None)
    measurements = {"prefill": measure_request(engine, prompt), "device": measure_request(engine, prompt)}
    configure_engine(PrefixStoreConfig(directory=directory))
    measurements["prefill, saving"] = measure_request(engine, prompt)
    measure_request(engine, other_prompt)
    measurements["host memory"] = measure_request(engine, prompt)
    configure_engine(PrefixStoreConfig(directory=directory))  # which starts with no page in host memory
    measurements["directory"] = measure_request(engine, prompt)
    return measurements


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=16_384, help="the prefix length, a multiple of 512")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        measurements = run_benchmark(gpuplan.load(arguments.model), arguments.tokens, Path(directory))
        stored_bytes = sum(path.stat().st_size for path in Path(directory).glob("*/*"))
    print(f"Two prefixes of {arguments.tokens:,} tokens take {format_bytes(stored_bytes)}.")
    print("| Source | Seconds | Speedup | Cached tokens | Same top logprobs |\n|---|--:|--:|--:|---|")
    prefill = measurements["prefill"]
    for source, (seconds, cached_token_count, token) in measurements.items():
        speedup, is_same = prefill.seconds / seconds, token == prefill.token
        print(f"| {source} | {seconds:.2f} | {speedup:.1f} | {cached_token_count:,} | {'yes' if is_same else 'no'} |")


if __name__ == "__main__":
    main()
