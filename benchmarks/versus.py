"""Compare gpuplan with llama.cpp on the same GPU and files, both warmed up, in one run.

    python -m benchmarks.versus --vulkan LLAMA_CPP/bin [--cuda LLAMA_CPP_CUDA/bin] [--all] [--output results.json]

It writes the model files first: real shapes with random weights. Without --all it compares decoding on two of them.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gpuplan
from benchmarks.support.llama_cpp import (
    DISABLE_COOPMAT_ENVIRONMENT,
    LlamaCppRunner,
    compute_steady_state_rate,
    measure_time_to_first_output,
)
from benchmarks.support.workloads import MODEL_DIRECTORY, ensure_model_file
from gpuplan.runtime.devices import open_device
from gpuplan.runtime.plan_cache import load_or_compile_plan
from planner.compiler import CompileOptions

GPUPLAN_COMMAND = (sys.executable, "-m", "gpuplan")
LARGE_MODEL, SMALL_MODEL = ("llama-3.1-8b", "q4_k_m"), ("llama-3.2-1b", "q4_k_m")
# The target speedup over llama.cpp Vulkan for each model.
DECODE_GOALS = {
    SMALL_MODEL: 2.0,
    LARGE_MODEL: 2.0,
    ("qwen3-0.6b", "q8_0"): 2.0,
    ("llama-3.1-8b", "q4_0"): 1.8,
    ("llama-3.1-8b", "q8_0"): 1.55,
    ("llama-3.2-1b", "f16"): 1.55,
}
FAMILY_GOALS = {(shape, "q4_k_m"): 1.7 for shape in ("mistral-7b", "gemma-3-4b", "qwen3-30b-a3b")}
SEQUENCE_COUNTS = (4, 8, 32)
REPEAT_COUNT = 4  # small models use more, since their runs are too short to warm up the GPU clock
PROMPT = "Write a short story about a lighthouse."


class ComparisonRow(NamedTuple):
    """One table row. The field names are the keys of the stored JSON results."""

    test: str
    model: str
    ours: float
    vulkan: float
    goal: float | None
    cuda: float | None = None
    floor_share: float | None = None  # memory-bound time as a fraction of the measured step time
    seconds: bool = False  # the values are durations, so lower is better

    @property
    def speedup(self) -> float:
        return self.vulkan / self.ours if self.seconds else self.ours / self.vulkan

    def __str__(self) -> str:
        def format_value(value: float | None) -> str:
            return (
                "" if value is None else f"{value:.2f} s" if self.seconds else f"{value:,.{0 if value >= 100 else 1}f}"
            )

        cells = [
            *(self.test, self.model, format_value(self.ours), format_value(self.vulkan), f"{self.speedup:.2f}x"),
            f"{self.goal:.3g}x" if self.goal else "",
            format_value(self.cuda),
            f"{self.ours / self.cuda:.2f}x" if self.cuda else "",
            f"{self.floor_share:.0%}" if self.floor_share else "",
        ]
        return f"| {' | '.join(cells)} |"


TABLE_HEADER = """| Test | Model | gpuplan | llama.cpp Vulkan | Ratio | Goal | llama.cpp CUDA | Ratio | Memory floor |
|---|---|--:|--:|--:|--:|--:|--:|--:|"""


def measure_gpuplan_throughput(
    model_path: Path, prompt_length: int, generated_count: int, kv_length: int = 0, sequence_count: int = 1
) -> float:
    """Run `gpuplan bench` on `model_path`, and return its steady-state tokens per second."""
    options = {
        "-p": prompt_length,
        "-n": generated_count,
        "-d": kv_length,
        "--sequences": sequence_count,
        "-r": REPEAT_COUNT,
    }
    command = [
        *GPUPLAN_COMMAND,
        "bench",
        str(model_path),
        "--format",
        "json",
        *(str(argument) for pair in options.items() for argument in pair),
    ]
    (row,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return compute_steady_state_rate(row["samples"])


def compute_bandwidth_utilization(
    model_path: Path, tokens_per_second: float, kv_length: int = 0, sequence_count: int = 1
) -> float:
    """Return the estimated memory-bound time of a step divided by its measured time at `tokens_per_second`."""
    model = gpuplan.load(model_path)
    workload, profile = (
        model.create_workload(depth=kv_length, sequences=sequence_count),
        model.executable_cache.require_device("this benchmark").profile,
    )
    memory_bound_us = sum(
        dispatch.kernel.estimate.memory_us
        for dispatch in load_or_compile_plan(
            workload.graph, profile, CompileOptions(kv_length=workload.kv_length)
        ).dispatches
    )
    return memory_bound_us / (sequence_count / tokens_per_second * 1e6)


def compare_decode(
    model_path: Path,
    model_name: str,
    target_speedup: float,
    vulkan_runner: LlamaCppRunner,
    cuda_runner: LlamaCppRunner | None,
    kv_length: int = 0,
    token_count: int = 128,
) -> ComparisonRow:
    repeat_count = REPEAT_COUNT * (1 if model_path.stat().st_size > 3e9 else 2)
    vulkan_rate = vulkan_runner.measure_throughput(model_path, 0, token_count, kv_length, repeat_count)
    gpuplan_rate = measure_gpuplan_throughput(model_path, 0, token_count, kv_length)
    test_name = f"tg{token_count}" + f" at depth {kv_length:,}" * bool(kv_length)
    return ComparisonRow(
        test_name,
        model_name,
        gpuplan_rate,
        vulkan_rate,
        target_speedup,
        cuda_runner.measure_throughput(model_path, 0, token_count, kv_length, repeat_count) if cuda_runner else None,
        compute_bandwidth_utilization(model_path, gpuplan_rate, kv_length),
    )


def run_extended_comparisons(
    model_paths: dict[tuple[str, str], Path], vulkan_runner: LlamaCppRunner, cuda_runner: LlamaCppRunner | None
) -> Iterator[ComparisonRow]:
    large_path, model_name = model_paths[LARGE_MODEL], " ".join(LARGE_MODEL)
    yield compare_decode(large_path, model_name, 1.9, vulkan_runner, cuda_runner, kv_length=8192)
    batched_rates = vulkan_runner.measure_batched_throughput(large_path, SEQUENCE_COUNTS, 64, 64)
    for sequence_count in SEQUENCE_COUNTS:
        gpuplan_rate = measure_gpuplan_throughput(large_path, 0, 64, 64, sequence_count)
        yield ComparisonRow(
            f"{sequence_count} sequences",
            model_name,
            gpuplan_rate,
            batched_rates[sequence_count],
            2.0,
            None,
            compute_bandwidth_utilization(large_path, gpuplan_rate, 64, sequence_count),
        )
    for model, repeat_count in ((SMALL_MODEL, 30), (LARGE_MODEL, 6)):
        path, gpuplan_rate = model_paths[model], measure_gpuplan_throughput(model_paths[model], 512, 0)
        no_coopmat_rate = vulkan_runner._replace(
            environment={**vulkan_runner.environment, **DISABLE_COOPMAT_ENVIRONMENT}
        ).measure_throughput(path, 512, 0, 0, repeat_count)
        yield ComparisonRow("pp512, no matrix units", " ".join(model), gpuplan_rate, no_coopmat_rate, 2.0)
        matrix_unit_rates = [
            runner and runner.measure_throughput(path, 512, 0, 0, 4 * repeat_count)
            for runner in (vulkan_runner, cuda_runner)
        ]
        yield ComparisonRow(
            "pp512, matrix units",
            " ".join(model),
            gpuplan_rate,
            matrix_unit_rates[0] or 0,
            None,
            matrix_unit_rates[1] or None,
        )
    command = [*GPUPLAN_COMMAND, "run", str(large_path), "-p", PROMPT, "--raw", "-n", "8", "--seed", "1"]
    token_count = len(gpuplan.load(large_path).encode(PROMPT, raw=True))
    startup_times = [
        (measure_time_to_first_output(command, {}), vulkan_runner.measure_time_to_first_token(large_path, token_count))
        for _ in range(4)
    ]
    gpuplan_seconds, vulkan_seconds = map(statistics.median, zip(*startup_times[1:], strict=True))
    yield ComparisonRow("start to first token", model_name, gpuplan_seconds, vulkan_seconds, 1 / 1.5, seconds=True)


def measure_streaming_ratio(path: Path, token_count: int = 768) -> float:
    """Return the decode rate of `run`, with default sampling and streaming, divided by that of `bench`."""
    command = [*GPUPLAN_COMMAND, "run", str(path), "-p", "Once", "--raw", "-n", str(token_count), "--seed", "1"]
    stderr_outputs = [subprocess.run(command, capture_output=True, check=True).stderr.decode() for _ in range(2)]
    match = re.search(r"([\d,]+) generated at ([\d,.]+)", stderr_outputs[-1])
    assert match, stderr_outputs[-1]
    generated_count, rate = (float(group.replace(",", "")) for group in match.groups())
    return rate / measure_gpuplan_throughput(path, 0, int(generated_count))


def run_software_comparisons(path: Path, vulkan_runner: LlamaCppRunner) -> Iterator[ComparisonRow]:
    # llama.cpp skips CPU adapters by default.
    vulkan_runner = vulkan_runner._replace(environment={"GGML_VK_VISIBLE_DEVICES": "0"})
    model_name = "smollm2-135m q8_0"
    yield compare_decode(path, model_name, 3.0, vulkan_runner, None, token_count=8)._replace(floor_share=None)
    yield ComparisonRow(
        "pp32",
        model_name,
        measure_gpuplan_throughput(path, 32, 0),
        vulkan_runner.measure_throughput(path, 32, 0, 0, REPEAT_COUNT),
        3.0,
    )


def run_gpu_comparisons(
    directory: Path,
    vulkan_runner: LlamaCppRunner,
    cuda_runner: LlamaCppRunner | None,
    include_all: bool,
    use_families: bool,
) -> Iterator[ComparisonRow]:
    target_speedups = FAMILY_GOALS if use_families else DECODE_GOALS
    models = list(target_speedups)[: None if include_all or use_families else 2]
    with ProcessPoolExecutor() as pool:
        model_paths = dict(
            zip(models, pool.map(partial(ensure_model_file, directory), *zip(*models, strict=True)), strict=True)
        )
    for model, path in model_paths.items():
        yield compare_decode(path, " ".join(model), target_speedups[model], vulkan_runner, cuda_runner)
    if include_all:
        yield from run_extended_comparisons(model_paths, vulkan_runner, cuda_runner)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vulkan", type=Path, required=True, help="the directory of llama.cpp's Vulkan binaries")
    parser.add_argument("--cuda", type=Path, help="the directory of its CUDA binaries")
    scope_group = parser.add_mutually_exclusive_group()
    scope_group.add_argument("--all", action="store_true", help="every test; the files take 22 GB")
    scope_group.add_argument("--families", action="store_true", help="decode three other architectures; 26 GB")
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY)
    parser.add_argument("--output", type=Path, help="also write the results as JSON, for benchmarks.chart")
    arguments = parser.parse_args()
    device = open_device(None)
    if device is None:
        parser.error("this benchmark requires a GPU adapter")
    print(f"{device.profile.name} ({device.profile.driver}), tokens/s\n\n{TABLE_HEADER}", flush=True)
    vulkan_runner, cuda_runner = LlamaCppRunner(arguments.vulkan), arguments.cuda and LlamaCppRunner(arguments.cuda)
    is_software = device.gpu.adapter.adapter_type == "CPU"
    results: dict[str, Any] = {"device": device.profile.name, "rows": []}
    if is_software:
        rows = run_software_comparisons(ensure_model_file(arguments.models, "smollm2-135m", "q8_0"), vulkan_runner)
    else:
        rows = run_gpu_comparisons(arguments.models, vulkan_runner, cuda_runner, arguments.all, arguments.families)
    for row in rows:
        print(row, flush=True)
        results["rows"].append(row._asdict())
        if arguments.output:
            arguments.output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    if arguments.all and not is_software:
        streaming_ratio = measure_streaming_ratio(ensure_model_file(arguments.models, *SMALL_MODEL))
        print(f"\n`run` reaches {streaming_ratio:.0%} of `bench`'s decode rate on {' '.join(SMALL_MODEL)}")


if __name__ == "__main__":
    main()
