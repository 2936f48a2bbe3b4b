"""Compare decoding over HTTP with `gpuplan bench`, and count the tokens that a second chat turn prefills.

    python -m benchmarks.serving llama-3.1-8b q4_k_m [--streams 32] [--tokens 128]

It starts the real `gpuplan serve`, so the client runs in a separate process. Unknown options are passed to
the server.
"""

import argparse
import asyncio
import json
import random
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from benchmarks import synthetic
from benchmarks.support.llama_cpp import compute_steady_state_rate
from benchmarks.support.workloads import MODEL_DIRECTORY, ensure_model_file
from benchmarks.versus import GPUPLAN_COMMAND, measure_gpuplan_throughput

# The synthetic vocabulary's " a" to " z". Unlike its other tokens, these re-tokenize to the sampled ids.
ROUND_TRIP_TOKEN_IDS = range(256, 282)


class StreamResult(NamedTuple):
    first_token_time: float
    last_token_time: float
    text: str
    usage: dict[str, Any]


@contextmanager
def run_server(model_path: Path, options: Sequence[str]) -> Iterator[int]:
    """Start `gpuplan serve` and yield its port."""
    command = [*GPUPLAN_COMMAND, "serve", str(model_path), "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                if line.startswith("Serving"):
                    yield urlsplit(line.split()[-1]).port or 0
                    return
                sys.stderr.write(line)
            raise SystemExit("`gpuplan serve` exited before it started listening")
        finally:
            process.terminate()
            sys.stderr.write(process.stderr.read())


async def stream_events(port: int, path: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    """Yield the server-sent events of a request. Use raw sockets, since an HTTP library would be the bottleneck."""
    payload = json.dumps({**body, "stream": True, "stream_options": {"include_usage": True}}).encode()
    headers = f"POST /v1/{path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"{headers}Content-Length: {len(payload)}\r\n\r\n".encode() + payload)
        if b" 200 " not in await reader.readline():
            raise SystemExit((await reader.read()).decode())
        async for line in reader:  # the server never splits an event between chunks
            if line.startswith(b'data: {"error"'):
                raise SystemExit(line.decode())
            if line.startswith(b"data: {"):
                yield json.loads(line[6:])
    finally:
        writer.close()


async def stream_completion(port: int, path: str, **body: Any) -> StreamResult:
    token_times, text, usage = [], "", dict[str, Any]()
    async for event in stream_events(port, path, body):
        usage = event["usage"] or usage
        for choice in event["choices"]:
            token_times.append(time.perf_counter())
            text += choice.get("text") or choice.get("delta", {}).get("content", "")
    return StreamResult(token_times[0], token_times[-1], text, usage)


async def measure_decode_throughput(port: int, stream_count: int, token_count: int, rng: random.Random) -> float:
    """Return decoded tokens per second. As in `bench`, prompts have one token and the first output is not counted.

    The interval spans the first token of any stream to the last of all, so it includes admission to the batch.
    """
    request_bodies = [{"prompt": [rng.randrange(256)], "seed": rng.getrandbits(31)} for _ in range(stream_count)]
    results = await asyncio.gather(
        *(stream_completion(port, "completions", max_tokens=token_count + 1, **body) for body in request_bodies)
    )
    decoded_count: int = sum(result.usage["completion_tokens"] - 1 for result in results)
    return decoded_count / (
        max(result.last_token_time for result in results) - min(result.first_token_time for result in results)
    )


async def warm_up_server(port: int, stream_count: int) -> None:
    """Run streams of increasing length, so that a plan is compiled for every batch size."""
    await asyncio.gather(
        *(stream_completion(port, "completions", prompt=[0], max_tokens=8 + 2 * index) for index in range(stream_count))
    )


async def measure_prefix_reuse(port: int) -> str:
    """Run a two-turn chat and describe how many tokens the second turn prefilled."""
    request_fields = {"max_tokens": 64, "seed": 0, "logit_bias": dict.fromkeys(ROUND_TRIP_TOKEN_IDS, 100)}
    messages = [{"role": "user", "content": "Write a short story about a lighthouse. " * 8}]
    first_turn = await stream_completion(port, "chat/completions", messages=messages, **request_fields)
    messages += [{"role": "assistant", "content": first_turn.text}, {"role": "user", "content": "And then?"}]
    usage = (
        await stream_completion(port, "chat/completions", messages=messages, **{**request_fields, "max_tokens": 1})
    ).usage
    prompt_token_count, cached_token_count = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
    # A turn's last token is sampled but never fed to the model, so it is not cached either.
    new_token_count = prompt_token_count - first_turn.usage["total_tokens"] + 1
    prefilled_count = prompt_token_count - cached_token_count
    return f"A second turn prefilled {prefilled_count} of its {prompt_token_count} tokens; {new_token_count} were new."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=synthetic.MODEL_SHAPES)
    parser.add_argument("mix", choices=synthetic.QUANTIZATION_MIXES)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=4, help="the first half are warm-up runs")
    arguments, server_options = parser.parse_known_args()
    model_path, token_count = ensure_model_file(MODEL_DIRECTORY, arguments.shape, arguments.mix), arguments.tokens
    rng, rates = random.Random(0), {}
    with run_server(model_path, ["--parallel", str(arguments.streams), *server_options]) as port:
        asyncio.run(warm_up_server(port, arguments.streams))
        for stream_count in (1, arguments.streams):
            samples = [
                asyncio.run(measure_decode_throughput(port, stream_count, token_count, rng))
                for _ in range(arguments.repeats)
            ]
            print(
                f"{stream_count} streams over HTTP, tokens/s: {', '.join(f'{sample:,.1f}' for sample in samples)}",
                file=sys.stderr,
                flush=True,
            )
            rates[stream_count] = compute_steady_state_rate(samples)
        print(asyncio.run(measure_prefix_reuse(port)), flush=True)
    print("| Streams | Over HTTP | `bench` | Share |\n|--:|--:|--:|--:|")
    for stream_count, rate in rates.items():
        bench_rate = measure_gpuplan_throughput(model_path, 0, token_count, sequence_count=stream_count)
        print(f"| {stream_count} | {rate:,.1f} | {bench_rate:,.1f} | {rate / bench_rate:.0%} |", flush=True)


if __name__ == "__main__":
    main()
