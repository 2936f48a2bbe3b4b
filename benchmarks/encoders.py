"""Compare MiniLM, ViT and ResNet-50 with PyTorch: f32, TF32 off, random weights, device-resident inputs.

    python -m benchmarks.encoders [--compile] [--json FILE]
    python -m benchmarks.encoders --tiny --torch-device cpu     # to try it without CUDA

Each time is the median of synchronous calls. A row is printed only if both results match.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import gpuplan
from benchmarks.support.encoder_checkpoints import FULL_SIZE_CONFIGS, TINY_CONFIGS, ModelConfig, write_model_directory
from benchmarks.support.torch_encoders import TorchEncoder

SEQUENCE_LENGTH = 128
RELATIVE_TOLERANCE = 1e-4  # relative to the largest result
MIN_CALL_COUNT = 5


class EncoderBenchmark(NamedTuple):
    name: str
    batch_size: int
    config: ModelConfig
    model_directory: Path
    torch_device: str

    def create_inputs(self) -> dict[str, Any]:
        rng, config = np.random.default_rng(self.batch_size), self.config
        if "image_size" in config:
            image_size = config["image_size"]
            return {"pixels": 255 * rng.random((self.batch_size, image_size, image_size, 3), np.float32)}
        length = min(SEQUENCE_LENGTH, config["max_position_embeddings"])
        tokens = rng.integers(0, config["vocab_size"], (self.batch_size, length), np.int32)
        return {"tokens": tokens, "lengths": np.full(self.batch_size, length, np.int32)}

    def create_torch_call(self, use_torch_compile: bool) -> Callable[[], Any]:
        """Return a function that runs the PyTorch model and synchronizes the device."""
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        torch.set_grad_enabled(False)
        forward = getattr(
            TorchEncoder(self.model_directory, self.config, self.torch_device), f"run_{self.config['model_type']}"
        )
        if use_torch_compile:
            torch.compiler.reset()
            forward = torch.compile(forward, dynamic=False)
        inputs = {name: torch.from_numpy(array).to(self.torch_device) for name, array in self.create_inputs().items()}
        synchronize = torch.get_device_module(self.torch_device).synchronize

        def run_forward() -> Any:
            result = forward(**inputs)
            synchronize()
            return result[0] if isinstance(result, tuple) else result

        return run_forward


def measure_median_ms(call: Callable[[], object], min_duration_seconds: float) -> float:
    """Return the median time of `call` in milliseconds, discarding the first half of the calls as warm-up."""
    call()
    durations_seconds: list[float] = []
    while len(durations_seconds) < 2 * MIN_CALL_COUNT or sum(durations_seconds) < min_duration_seconds:
        start_time = time.perf_counter()
        call()
        durations_seconds.append(time.perf_counter() - start_time)
    return 1e3 * statistics.median(durations_seconds[len(durations_seconds) // 2 :])


def check_relative_error(case: EncoderBenchmark, actual: Any, expected: Any) -> float:
    """Return the relative error of `actual` against `expected`, or exit if it exceeds `RELATIVE_TOLERANCE`."""
    expected_array = expected.cpu().numpy()
    error = float(np.abs(np.asarray(actual) - expected_array).max() / np.abs(expected_array).max())
    if not error <= RELATIVE_TOLERANCE:
        raise SystemExit(
            f"{case.name}, batch_size={case.batch_size}: relative error {error:.1e} against PyTorch "
            f"exceeds {RELATIVE_TOLERANCE:.0e}"
        )
    return error


def run_benchmark(
    case: EncoderBenchmark, model: gpuplan.Model, min_duration_seconds: float
) -> tuple[dict[str, Any], Any]:
    """Return the table row of `case` and gpuplan's output."""
    inputs = {name: model.to_device(array) for name, array in case.create_inputs().items()}
    output_name, eager_call = next(iter(model.spec.outputs)), case.create_torch_call(use_torch_compile=False)

    def run_model() -> Any:
        result = model.on_device(**inputs)
        model.wait()
        return result[output_name]

    result = np.asarray(run_model())
    row = {"model": case.name, "batch": case.batch_size, "error": check_relative_error(case, result, eager_call())}
    return row | {
        "gpuplan_ms": measure_median_ms(run_model, min_duration_seconds),
        "eager_ms": measure_median_ms(eager_call, min_duration_seconds),
    }, result


def fill_compile_cache(case: EncoderBenchmark) -> None:
    """Run torch.compile once for `case`, to populate its disk cache."""
    case.create_torch_call(use_torch_compile=True)()


def format_row(row: dict[str, Any]) -> str:
    baseline_cells = [
        f"{row[key]:.3f} | {row[key] / row['gpuplan_ms']:.2f}x" for key in ("eager_ms", "compiled_ms") if key in row
    ]
    cells = [row["model"], str(row["batch"]), f"{row['error']:.0e}", f"{row['gpuplan_ms']:.3f}", *baseline_cells]
    return f"| {' | '.join(cells)} |"


def format_header(*baselines: str) -> str:
    column_names = [
        "Model",
        "Batch",
        "Error",
        "gpuplan, ms",
        *(text for baseline in baselines for text in (f"{baseline}, ms", "Speed-up")),
    ]
    return f"\n| {' | '.join(column_names)} |\n{'|---' * len(column_names)}|"


def add_comparison_arguments(parser: argparse.ArgumentParser, default_seconds: float = 1) -> None:
    """Add the arguments of every comparison with transformers."""
    parser.add_argument("--seconds", type=float, default=default_seconds, help="minimum duration of each measurement")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try it without a GPU")
    parser.add_argument("--device", help="the device for gpuplan")
    parser.add_argument("--torch-device", default="cuda")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=list(FULL_SIZE_CONFIGS), default=list(FULL_SIZE_CONFIGS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--compile", action="store_true", help="then print the table again, with torch.compile")
    add_comparison_arguments(parser)
    parser.add_argument("--json", type=Path, help="output file, rewritten after each row")
    arguments = parser.parse_args()
    rows: list[dict[str, Any]] = []

    def report_row(row: dict[str, Any]) -> None:
        print(format_row(row), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1))

    with tempfile.TemporaryDirectory() as temporary_directory:
        configs = {name: (TINY_CONFIGS if arguments.tiny else FULL_SIZE_CONFIGS)[name] for name in arguments.models}
        directories = {
            name: write_model_directory(Path(temporary_directory, name), config) for name, config in configs.items()
        }
        models = {name: gpuplan.load(directory, device=arguments.device) for name, directory in directories.items()}
        cases = [
            EncoderBenchmark(name, batch_size, configs[name], directories[name], arguments.torch_device)
            for batch_size in arguments.batches
            for name in configs
        ]
        adapter = models[arguments.models[0]].executable_cache.require_device("this benchmark").gpu.adapter
        print(
            f"gpuplan on {adapter.name}, PyTorch {torch.__version__} on {arguments.torch_device}",
            format_header("Eager"),
            sep="\n",
        )
        results = []
        for case in cases:
            row, result = run_benchmark(case, models[case.name], arguments.seconds)
            rows.append(row)
            results.append(result)
            report_row(row)
        if arguments.compile:
            # Compilation takes minutes, so it runs in parallel, and never during a measurement.
            with ProcessPoolExecutor(len(cases), multiprocessing.get_context("spawn")) as pool:
                list(pool.map(fill_compile_cache, cases))
            print(format_header("Eager", "torch.compile"))
            for case, row, result in zip(cases, rows, results, strict=True):
                compiled_call = case.create_torch_call(use_torch_compile=True)
                check_relative_error(case, result, compiled_call())
                row["compiled_ms"] = measure_median_ms(compiled_call, arguments.seconds)
                report_row(row)


if __name__ == "__main__":
    main()
