"""Wrappers for llama.cpp's benchmark binaries."""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

DISABLE_COOPMAT_ENVIRONMENT = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}


def compute_steady_state_rate(rates: Sequence[float]) -> float:
    """Return the median of the second half of `rates`: earlier runs compile shaders and warm up the GPU clock."""
    return statistics.median(rates[len(rates) // 2 :])


def measure_time_to_first_output(command: Sequence[str | Path], environment: Mapping[str, str]) -> float:
    """Return the seconds from the start of `command` until its first byte on stdout."""
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env={**os.environ, **environment}
    ) as process:
        assert process.stdout
        if not process.stdout.read(1):
            raise RuntimeError(f"{command[0]} closed stdout without writing any output")
        elapsed_seconds = time.perf_counter() - start_time
        process.stdout.read()
    return elapsed_seconds


class LlamaCppRunner(NamedTuple):
    binary_directory: Path  # contains llama-bench
    environment: Mapping[str, str] = {}

    def _run_program(self, program: str, *arguments: object) -> list[dict[str, float]]:
        """Run `program` and return the JSON lines of its output."""
        command = [str(self.binary_directory / program), *map(str, arguments)]
        process = subprocess.run(
            command, capture_output=True, text=True, env={**os.environ, **self.environment}, check=False
        )
        if process.returncode:
            raise RuntimeError(f"{program} exited with status {process.returncode}:\n{process.stderr[-2000:]}")
        return [json.loads(line) for line in (process.stdout + process.stderr).splitlines() if line.startswith("{")]

    def measure_throughput(
        self, model_path: Path, prompt_length: int, generated_count: int, kv_length: int, repeat_count: int
    ) -> float:
        """Run llama-bench on `model_path`, and return its steady-state tokens per second."""
        size_arguments = ("-p", prompt_length, "-n", generated_count, "-d", kv_length, "-r", repeat_count)
        (row,) = self._run_program(
            "llama-bench", "-m", model_path, "-ngl", 99, "-fa", 1, *size_arguments, "-o", "jsonl"
        )
        return compute_steady_state_rate(row["samples_ts"])  # type: ignore[arg-type]

    def measure_batched_throughput(
        self, model_path: Path, sequence_counts: Sequence[int], kv_length: int, generated_count: int
    ) -> dict[int, float]:
        """Return the total decoded tokens per second for each of `sequence_counts`."""
        sequence_counts_argument = ",".join(str(sequence_count) for sequence_count in sequence_counts for _ in range(4))
        size_arguments = (
            "-c",
            max(sequence_counts) * 256,
            "-npp",
            kv_length,
            "-ntg",
            generated_count,
            "-npl",
            sequence_counts_argument,
        )
        rows = self._run_program(
            "llama-batched-bench",
            "-m",
            model_path,
            "-ngl",
            99,
            "-fa",
            "on",
            *size_arguments,
            "--output-format",
            "jsonl",
        )
        return {
            sequence_count: compute_steady_state_rate([row["speed_tg"] for row in rows if row["pl"] == sequence_count])
            for sequence_count in sequence_counts
        }

    def measure_time_to_first_token(self, model_path: Path, prompt_length: int) -> float:
        """Return the seconds until llama-bench prints its result, which it does right after the prefill."""
        size_arguments = ["-p", str(prompt_length), "-n", "0", "-r", "1", "--no-warmup", "-o", "jsonl"]
        return measure_time_to_first_output(
            [self.binary_directory / "llama-bench", "-m", model_path, "-ngl", "99", "-fa", "1", *size_arguments],
            self.environment,
        )
