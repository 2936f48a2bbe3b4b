"""Compare decoding or prefill with llama.cpp in each quantized GGUF format, on the same GPU and files.

    python -m benchmarks.formats --vulkan LLAMA_CPP/bin [FORMAT ...]

It first writes one model per format, with every matrix in that format: 38 GB in total.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import synthetic
from benchmarks.support.llama_cpp import LlamaCppRunner
from benchmarks.support.workloads import MODEL_DIRECTORY, ensure_model_file
from benchmarks.versus import measure_gpuplan_throughput
from gpuplan.runtime.devices import open_device
from planner.layouts.quantization_formats import GGUF_FORMATS

REPEAT_COUNT = 3
TABLE_HEADER = """| Format | File, GB | gpuplan | GB/s | llama.cpp Vulkan | Ratio |
|---|--:|--:|--:|--:|--:|"""


def prepare_model_file(
    directory: Path, shape_name: str, vulkan_runner: LlamaCppRunner, prompt_length: int, format_name: str
) -> Path:
    """Return a model file in `format_name`, after warming the driver's shader cache for both engines.

    The warm-up uses a two-layer model, so that several can run concurrently.
    """
    quantization_mix = f"{synthetic.PURE_MIX_PREFIX}{format_name.lower()}"
    with TemporaryDirectory() as temporary_directory:
        warmup_path = Path(temporary_directory) / "short.gguf"
        synthetic.write_synthetic_model(
            warmup_path, replace(synthetic.MODEL_SHAPES[shape_name], layer_count=2), quantization_mix, sparse=True
        )
        generated_count = 0 if prompt_length else 2
        vulkan_runner.measure_throughput(warmup_path, prompt_length, generated_count, 0, 1)
        measure_gpuplan_throughput(warmup_path, prompt_length, generated_count)
    return ensure_model_file(directory, shape_name, quantization_mix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("formats", nargs="*", type=str.upper, metavar="FORMAT", help=f"of {', '.join(GGUF_FORMATS)}")
    parser.add_argument("--vulkan", type=Path, required=True, help="the directory of llama.cpp's Vulkan binaries")
    parser.add_argument("--shape", choices=synthetic.MODEL_SHAPES, default="llama-3.2-3b")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--prefill", action="store_true", help="prefill the tokens, instead of decoding them")
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY)
    arguments = parser.parse_args()
    format_names, vulkan_runner = (
        list(dict.fromkeys(arguments.formats or GGUF_FORMATS)),
        LlamaCppRunner(arguments.vulkan),
    )
    if unknown_formats := [format_name for format_name in format_names if format_name not in GGUF_FORMATS]:
        parser.error(f"FORMAT must be one of {', '.join(GGUF_FORMATS)}, got {unknown_formats[0]}")
    device = open_device(None)
    if device is None:
        parser.error("this benchmark requires a GPU adapter")
    profile = device.profile  # the initial calibration requires exclusive use of the device
    prompt_length, generated_count = (arguments.tokens, 0) if arguments.prefill else (0, arguments.tokens)
    prepare_file = partial(prepare_model_file, arguments.models, arguments.shape, vulkan_runner, prompt_length)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        paths = list(pool.map(prepare_file, format_names))
    test_name = f"{'pp' if arguments.prefill else 'tg'}{arguments.tokens}"
    print(f"{profile.name}, {arguments.shape}, {test_name}, tokens/s\n\n{TABLE_HEADER}", flush=True)
    for format_name, path in zip(format_names, paths, strict=True):
        vulkan_rate, gpuplan_rate = (
            vulkan_runner.measure_throughput(path, prompt_length, generated_count, 0, REPEAT_COUNT),
            measure_gpuplan_throughput(path, prompt_length, generated_count),
        )
        size_gb = path.stat().st_size / 1e9
        cells = (
            format_name,
            f"{size_gb:.2f}",
            f"{gpuplan_rate:,.1f}",
            f"{gpuplan_rate * size_gb / (prompt_length or 1):,.0f}",
            f"{vulkan_rate:,.1f}",
            f"{gpuplan_rate / vulkan_rate:.2f}x",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
