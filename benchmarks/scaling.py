"""Measure prefill throughput by prompt length, decode throughput by KV length, and memory usage.

python -m benchmarks.scaling llama-3.2-3b q4_k_m
"""

import argparse
import re
import threading
import time
from pathlib import Path

import gpuplan
from benchmarks.support.workloads import MODEL_DIRECTORY, ensure_model_file
from gpuplan.diagnostics.bench import EngineBenchmark

# Most lengths are just above a bucket boundary, where the padding overhead is highest.
PROMPT_LENGTHS = (1, 2, 5, 9, 17, 33, 65, 129, 257, 512, 513, 1025, 4096)
KV_LENGTHS = (1, 300, 1100, 3900)
DECODE_TOKEN_COUNT = 64


class HostMemoryMonitor(threading.Thread):
    """Thread that tracks this process's peak resident memory, excluding mapped files. Linux only."""

    peak_bytes = 0

    def run(self) -> None:
        while True:
            status = Path("/proc/self/status").read_text(encoding="utf-8")
            self.peak_bytes = max(
                self.peak_bytes, 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
            )
            time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("mix")
    parser.add_argument("--max-length", type=int, default=max(PROMPT_LENGTHS))
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY)
    arguments = parser.parse_args()
    path = ensure_model_file(arguments.models, arguments.shape, arguments.mix)
    (monitor := HostMemoryMonitor(daemon=True)).start()
    model = gpuplan.load(path)
    benchmark = EngineBenchmark(model.engine, 0, arguments.max_length)
    benchmark.time_prefill(min(512, arguments.max_length))
    benchmark.time_decode(1)
    memory_usage, peak_load_bytes = model.executable_cache.get_memory_usage(), monitor.peak_bytes
    print(f"{path.name}\n\n| Prompt length | ms | tokens/s |\n|--:|--:|--:|")
    for length in (length for length in PROMPT_LENGTHS if length <= arguments.max_length):
        times_seconds: list[float] = []
        # The first run compiles a plan while the device is idle.
        while len(times_seconds) < 3 or sum(times_seconds[1:]) < 0.6:
            times_seconds.append(benchmark.time_prefill(length))
        print(f"| {length} | {min(times_seconds) * 1e3:,.2f} | {length / min(times_seconds):,.0f} |", flush=True)
    print("\n| KV length | Decode tokens/s |\n|--:|--:|")
    for kv_length in (length for length in KV_LENGTHS if length <= arguments.max_length):
        benchmark = EngineBenchmark(model.engine, kv_length, DECODE_TOKEN_COUNT + 1)
        rates = [DECODE_TOKEN_COUNT / benchmark.time_decode(DECODE_TOKEN_COUNT) for _ in range(6)]
        print(f"| {kv_length} | {max(rates):,.0f} |", flush=True)
    assert model.checkpoint
    required_bytes = sum(tensor.nbytes for tensor in model.checkpoint.tensors.values()) + memory_usage["state"]
    memory_ratio = sum(memory_usage.values()) / required_bytes
    print(f"\nDevice memory after a prefill and a decode: {memory_ratio:.3f}x the weights and the cache")
    print(f"Peak host memory during loading, excluding the mapped file: {peak_load_bytes / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
