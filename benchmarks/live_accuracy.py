"""Calibrate a device, and compare its estimates with `explain --analyze` on random shapes of `maximum(x @ w, 0)`.

python -m benchmarks.live_accuracy --seed 1
"""

import argparse
import math
import random
import statistics
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import gpuplan
from gpuplan.runtime.devices import open_device

SPEC = "spec: 1\ninputs:\n  x: f32[{0}, {1}]\n  w: f32[{1}, {2}]\ngraph:\n  y: maximum(x @ w, 0)\noutputs: [y]\n"
SIZE_RANGES = ((1, 200), (200, 5000), (200, 5000))  # of x's rows, w's rows and w's columns
MAX_MULTIPLY_ADDS = 2e8  # about 0.4 s per run on llvmpipe


def generate_shapes(seed: int) -> Iterator[list[int]]:
    """Yield log-uniform sizes from `SIZE_RANGES`."""
    rng = random.Random(seed)
    while True:
        sizes = [round(low * (high / low) ** rng.random()) for low, high in SIZE_RANGES]
        if math.prod(sizes) <= MAX_MULTIPLY_ADDS:
            yield sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=12)
    arguments = parser.parse_args()
    device = open_device(arguments.device)
    if device is None:
        parser.error("this benchmark needs a GPU adapter")
    device.calibrate()
    errors = []
    with tempfile.TemporaryDirectory() as directory:
        for sizes in islice(generate_shapes(arguments.seed), arguments.count):
            (path := Path(directory, "matmul.yaml")).write_text(SPEC.format(*sizes), encoding="utf-8")
            report = gpuplan.load(path, device=device).explain(analyze=True).as_dict()
            errors.append(report["estimated_us"] / report["actual_us"] - 1)
            print(f"{sizes}: {report['actual_us']:,.0f} µs measured, estimate {errors[-1]:+.0%}", flush=True)
    print(f"Median error {statistics.median(map(abs, errors)):.0%}, at most {max(map(abs, errors)):.0%}")


if __name__ == "__main__":
    main()
