"""Measure speculative decoding against `speculate="off"`, with default settings and plans already compiled.

    python -m benchmarks.speculation synthetic llama-3.1-8b
    python -m benchmarks.speculation text MODEL --quantize q8_0 --draft SMALLER_MODEL

`synthetic` writes a Q4_K_M file of a real model's shape whose greedy output is known, so that the prompt sets the
acceptance of suffix matching. `text` runs a real model on three tasks.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gpuplan
from benchmarks.support.successor_model import write_successor_model
from benchmarks.synthetic import MODEL_SHAPES
from gpuplan.api.model import Model
from gpuplan.engine.config import EngineConfig
from gpuplan.engine.request import FailedEvent, FinishedEvent, Request, RequestEvent, TokenEvent
from specs.ir.sampling import SamplingParams

CODE = """def load_records(path, separator=","):
    records = []
    with open(path) as file:
        header = file.readline().strip().split(separator)
        for line in file:
            values = line.strip().split(separator)
            if len(values) != len(header):
                raise ValueError("wrong number of columns")
            records.append(dict(zip(header, values)))
    return records
"""
PASSAGE = (
    "The lighthouse on the northern cape was built from granite that barges brought across the bay. Its keeper climbed "
    "the stairs twice every night to wind the mechanism that turned the lens. When the lamp was automated, the cottage "
    "became a weather station, and the last keeper stayed on to read its instruments every morning."
)
TASKS = {
    "editing": f"Rewrite this function with `records` renamed to `rows`. Reply only with the code.\n\n{CODE}",
    "quoting": f"Repeat this passage word for word.\n\n{PASSAGE}",
    "chat": "What should I think about before getting a dog?",
}


class Measurement(NamedTuple):
    tokens_per_second: float  # of all sequences, after their first tokens
    drafted_token_count: int
    accepted_token_count: int
    token_ids: list[list[int]]


def measure_requests(model: Model, requests: Sequence[Request]) -> Measurement:
    engine = model.engine
    events: list[list[RequestEvent]] = [[] for _ in requests]
    for request, request_events in zip(requests, events, strict=True):
        engine.add_request(request, request_events.append)
    while not all(events):
        engine.step()
    start_time, start_count = time.perf_counter(), sum(map(len, events))
    while engine.step():
        pass
    seconds = time.perf_counter() - start_time
    for request_events in events:
        if isinstance(request_events[-1], FailedEvent):
            raise request_events[-1].error
    results = [event for request_events in events for event in request_events if isinstance(event, FinishedEvent)]
    token_ids = [[event.id for event in request_events if isinstance(event, TokenEvent)] for request_events in events]
    return Measurement(
        (sum(map(len, token_ids)) - start_count) / seconds,
        sum(result.drafted_token_count for result in results),
        sum(result.accepted_token_count for result in results),
        token_ids,
    )


def warm_up(model: Model, measure_model: Callable[[Model], Measurement]) -> None:
    """Call `measure_model` until it compiles no further plan. That last call includes each plan's first use."""
    compiled_plans, plan_count = model.runner.plan_selector.compiled_plans, -1
    while len(compiled_plans) != plan_count:
        plan_count = len(compiled_plans)
        measure_model(model)
        model.engine.wait_for_background_plans()


def print_comparison(title: str, baselines: Sequence[Measurement], measurements: Sequence[Measurement]) -> None:
    baseline_rate, rate = (
        statistics.median(run.tokens_per_second for run in runs) for runs in (baselines, measurements)
    )
    _, drafted_count, accepted_count, token_ids = measurements[-1]
    print(
        f"{title}: {rate:,.1f} tokens/s against {baseline_rate:,.1f}, {rate / baseline_rate:.2f}x; "
        f"accepted {accepted_count:,} of {drafted_count:,} drafted tokens "
        f"({accepted_count / max(1, drafted_count):.0%}); "
        f"{'same' if token_ids == baselines[-1].token_ids else 'different'} text",
        flush=True,
    )


def create_prompt(output_ids: Sequence[int], acceptance: float, rng: np.random.Generator) -> list[int]:
    """Return `output_ids` in shuffled runs, and then its first token, after which the model generates the others.

    In the prompt, each token is followed by its successor with probability `acceptance`.
    """
    run_starts = np.flatnonzero(rng.random(len(output_ids)) >= acceptance)
    runs = np.split(np.array(output_ids), run_starts)
    return [*np.concatenate([runs[index] for index in rng.permutation(len(runs))]).tolist(), output_ids[0]]


def run_synthetic(arguments: argparse.Namespace) -> None:
    rng, token_count, sequence_count = np.random.default_rng(0), arguments.tokens, arguments.sequences
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "successor.gguf"
        chain = write_successor_model(path, MODEL_SHAPES[arguments.shape], token_count + 1)
        models = [gpuplan.load(path, device=arguments.device, speculate=speculate) for speculate in ("off", "auto")]
        # Concurrent sequences run as in `gpuplan batch`.
        config = EngineConfig(sequence_count, enable_prefix_caching=True, require_ideal_plans=sequence_count > 1)
        for model in models:
            model.engine.configure(config)
        for acceptance in arguments.acceptance:
            requests = [
                Request(create_prompt(chain, acceptance, rng), token_count, SamplingParams(), seed)
                for seed in range(sequence_count)
            ]
            measure_model = partial(measure_requests, requests=requests)
            for model in models:
                for request in requests:  # so that all start to decode in the same step
                    measure_requests(model, [replace(request, max_tokens=1)])
                warm_up(model, measure_model)
            baselines, measurements = zip(*(map(measure_model, models) for _ in range(arguments.repeats)), strict=True)
            assert measurements[-1].token_ids == [chain[1:]] * sequence_count
            print_comparison(f"{sequence_count} x {token_count} tokens, p={acceptance}", baselines, measurements)


def run_text(arguments: argparse.Namespace) -> None:
    load_model = partial(gpuplan.load, arguments.model, device=arguments.device, quantize=arguments.quantize)
    baseline_model, models = load_model(speculate="off"), {"suffix matching": load_model()}
    if arguments.draft:
        models["draft model"] = load_model(draft=arguments.draft)
    for model in (baseline_model, *models.values()):
        model.engine.configure(EngineConfig(enable_prefix_caching=True))
    tokenizer = baseline_model.tokenizer
    for title in arguments.tasks:
        request = Request(
            baseline_model.encode(TASKS[title]), arguments.tokens, SamplingParams(0), 0, tokenizer.stop_token_ids
        )
        measure_model = partial(measure_requests, requests=[request])
        warm_up(baseline_model, partial(measure_requests, requests=[replace(request, max_tokens=2)]))
        baselines = [measure_model(baseline_model) for _ in range(arguments.repeats)]
        for proposer, model in models.items():
            warm_up(model, measure_model)
            print_comparison(
                f"{title}, {proposer}", baselines, [measure_model(model) for _ in range(arguments.repeats)]
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    synthetic, text = commands.add_parser("synthetic"), commands.add_parser("text")
    synthetic.add_argument("shape", choices=MODEL_SHAPES)
    synthetic.add_argument("--sequences", type=int, default=1)
    synthetic.add_argument(
        "--acceptance",
        type=float,
        nargs="+",
        default=[0.92, 0.8, 0],
        help="the probability that a drafted token is correct, if those before it are",
    )
    synthetic.set_defaults(run=run_synthetic, tokens=480)
    text.add_argument("model")
    text.add_argument("--draft")
    text.add_argument("--quantize")
    text.add_argument("--tasks", choices=TASKS, nargs="+", default=list(TASKS))
    text.set_defaults(run=run_text, tokens=64)
    for command in (synthetic, text):
        command.add_argument("--device")
        command.add_argument("--tokens", type=int, default=command.get_default("tokens"), help="per sequence")
        command.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
