"""Time a coding agent's job over HTTP, on `gpuplan serve` and on `llama-server`.

    python -m benchmarks.agent_job llama-3.1-8b q4_k_m [--llama-server PATH]

The job is a long prompt, then turns that each append new tokens and generate an answer. Prompts are token ids, because
a synthetic model's text does not tokenize back to the ids that it sampled. Unknown options go to `gpuplan serve`.
"""

import argparse
import http.client
import json
import random
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import synthetic
from benchmarks.serving import run_server
from benchmarks.support.workloads import MODEL_DIRECTORY, ensure_model_file

SAMPLING_FIELDS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 0, "ignore_eos": True}
WARM_UP_TOKEN_COUNT = 512
STARTUP_TIMEOUT_SECONDS = 300


class Job(NamedTuple):
    prompt_length: int = 16_384
    turn_count: int = 10
    new_token_count: int = 500
    generated_count: int = 300


class Completion(NamedTuple):
    token_ids: list[int]
    prefilled_count: int
    accepted_count: int  # speculative tokens


class JobResult(NamedTuple):
    prompt_seconds: float
    turn_seconds: list[float]
    prefilled_count: int
    accepted_count: int


def send_request(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        response = connection.getresponse()
        if response.status != 200:
            raise ConnectionError(f"{path} returned status {response.status}: {response.read()[:500]!r}")
        return json.load(response)


def request_gpuplan_completion(port: int, prompt: list[int], token_count: int) -> Completion:
    body = {"prompt": prompt, "max_tokens": token_count, "return_token_ids": True, **SAMPLING_FIELDS}
    reply = send_request(port, "/v1/completions", body)
    return Completion(
        reply["choices"][0]["token_ids"],
        len(prompt) - reply["usage"]["prompt_tokens_details"]["cached_tokens"],
        reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"],
    )


def request_llama_completion(port: int, prompt: list[int], token_count: int) -> Completion:
    body = {"prompt": prompt, "n_predict": token_count, "return_tokens": True, **SAMPLING_FIELDS}
    # llama-server fails on output that is not UTF-8, so it must not sample the tokens of single non-ASCII bytes.
    reply = send_request(
        port, "/completion", body | {"logit_bias": [[token_id, False] for token_id in range(128, 256)]}
    )
    return Completion(reply["tokens"], reply["timings"]["prompt_n"], reply["timings"].get("draft_n_accepted", 0))


@contextmanager
def run_llama_server(program: str, model_path: Path, context_length: int) -> Iterator[int]:
    """Start `llama-server` and yield its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    options = ("--host", "127.0.0.1", "--port", port, "-ngl", 99, "-fa", "on", "-np", 1, "-c", context_length)
    command = [program, "-m", str(model_path), *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline, is_ready = time.monotonic() + STARTUP_TIMEOUT_SECONDS, False
            while not is_ready:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"`{' '.join(command)}` did not become ready")
                time.sleep(0.1)
                with suppress(ConnectionError):
                    is_ready = bool(send_request(port, "/health"))
            yield port
        finally:
            process.terminate()


def run_job(job: Job, port: int, request_completion: Callable[[int, list[int], int], Completion]) -> JobResult:
    """Run `job` after one short request, which loads the kernels of both prefill and decode."""
    rng, token_ids = random.Random(0), range(ord(" "), ord("~"))
    request_completion(port, rng.choices(token_ids, k=min(WARM_UP_TOKEN_COUNT, job.prompt_length)), 16)
    history, seconds, completions = list[int](), [], []
    requests = [(job.prompt_length, 1), *[(job.new_token_count, job.generated_count)] * job.turn_count]
    for new_token_count, generated_count in requests:
        history += rng.choices(token_ids, k=new_token_count)
        start_time = time.perf_counter()
        completions.append(completion := request_completion(port, history, generated_count))
        seconds.append(time.perf_counter() - start_time)
        if len(completion.token_ids) != generated_count:
            raise SystemExit(f"expected {generated_count} generated tokens, got {len(completion.token_ids)}")
        history += completion.token_ids
    prefilled_count = sum(completion.prefilled_count for completion in completions)
    accepted_count = sum(completion.accepted_count for completion in completions)
    return JobResult(seconds[0], seconds[1:], prefilled_count, accepted_count)


def print_result(server_name: str, result: JobResult) -> None:
    turn_seconds = sum(result.turn_seconds)
    seconds = (result.prompt_seconds, result.turn_seconds[0], result.turn_seconds[-1], turn_seconds)
    cells = [f"{value:.2f}" for value in (*seconds, result.prompt_seconds + turn_seconds)]
    print(
        f"| {server_name} | {' | '.join(cells)} | {result.prefilled_count:,} | {result.accepted_count:,} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=synthetic.MODEL_SHAPES)
    parser.add_argument("mix", choices=synthetic.QUANTIZATION_MIXES)
    parser.add_argument("--llama-server", default=shutil.which("llama-server"), help="by default the one on PATH")
    for name, default in Job._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    arguments, server_options = parser.parse_known_args()
    job = Job(*(getattr(arguments, name) for name in Job._fields))
    model_path = ensure_model_file(MODEL_DIRECTORY, arguments.shape, arguments.mix)
    print("| Server | Prompt, s | First turn | Last turn | All turns | Job | Prefilled tokens | Accepted drafts |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    with run_server(model_path, server_options) as port:
        print_result("gpuplan", run_job(job, port, request_gpuplan_completion))
    if arguments.llama_server:
        job_length = job.prompt_length + job.turn_count * (job.new_token_count + job.generated_count)
        with run_llama_server(arguments.llama_server, model_path, job_length + WARM_UP_TOKEN_COUNT) as port:
            print_result("llama-server", run_job(job, port, request_llama_completion))


if __name__ == "__main__":
    main()
