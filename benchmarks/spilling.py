"""Measure decoding with half the weights offloaded, against the host link bandwidth and `explain`'s estimate.

    python -m benchmarks.spilling llama-3.1-8b q4_k_m

On an NVIDIA GPU it also reports the memory usage from nvidia-smi.
"""

import argparse
import shutil
import subprocess
from pathlib import Path

import gpuplan
from benchmarks.support.workloads import MODEL_DIRECTORY, ensure_model_file
from gpuplan.diagnostics.bench import run_benchmark
from specs.support.formatting import format_bytes


def query_gpu_memory_bytes() -> int:
    """Return the memory in use on GPU 0, or 0 if nvidia-smi is not installed."""
    if not shutil.which("nvidia-smi"):
        return 0
    command = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return int(subprocess.run(command, capture_output=True, check=True).stdout) << 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("mix")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY)
    arguments = parser.parse_args()
    path = ensure_model_file(arguments.models, arguments.shape, arguments.mix)
    memory_limit = path.stat().st_size // 2
    model = gpuplan.load(path, memory_limit=memory_limit)
    device = model.executable_cache.require_device("this benchmark")
    bandwidth, gpu = device.profile.link.bandwidth * 1e6, device.gpu
    gpu.peak_bytes, baseline_bytes = gpu.allocated_bytes, query_gpu_memory_bytes()
    report = model.explain().as_dict()
    rates = {
        row["test"]: row["tokens_per_second"] for row in run_benchmark(model.engine, 512, arguments.tokens, 0, 1, 2)
    }
    decode_rate, estimated_rate = rates[f"tg{arguments.tokens}"], 1e6 / report["estimated_us"]
    print(
        f"Memory limit {format_bytes(memory_limit)}, with a context of {model.runner.context_length:,} "
        f"and chunks of {model.runner.prefill_chunk_size}"
    )
    print(
        f"Peak allocation: {format_bytes(gpu.peak_bytes)}. "
        f"nvidia-smi usage above the baseline of {format_bytes(baseline_bytes)}: "
        f"{format_bytes(query_gpu_memory_bytes() - baseline_bytes)}"
    )
    print(
        f"Offloaded weights: {format_bytes(model.executable_cache.get_memory_usage()['host'])}, "
        f"link bandwidth {format_bytes(bandwidth)}/s"
    )
    print(
        f"Decode: {decode_rate:.1f} tokens/s, estimated {estimated_rate:.1f}. Prefill: {rates['pp512']:,.0f} tokens/s"
    )


if __name__ == "__main__":
    main()
