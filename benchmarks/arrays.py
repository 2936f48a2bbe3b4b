"""Compare array specs with PyTorch, in f32 with device-resident inputs, and print a Markdown table.

python -m benchmarks.arrays [--compile] [--tiny] [--only NAME ...]
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpuplan

torch: Any = import_module("torch")
EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "specs" / "examples"
MIN_BATCH_SECONDS = 0.08


class ArrayBenchmark(NamedTuple):
    name: str
    inputs: dict[str, Any]
    torch_function: Callable[..., Any]  # returns the spec's first output
    expression: str = ""  # if empty, the example spec `name` is used
    memory_pass_count: int = 0  # passes over the input that count toward bandwidth
    is_fusable: bool = False
    max_mismatch_fraction: float = 0  # fraction of elements where rounding may select another branch
    tolerance: float = 1e-4  # relative to the largest value


def compute_black_scholes(spot: Any, strike: Any, years: Any) -> Any:
    total_volatility, discounted_strike = 0.3 * years.sqrt(), strike * (-0.02 * years).exp()
    d1 = ((spot / strike).log() + 0.065 * years) / total_volatility
    call_price = spot * torch.special.ndtr(d1) - discounted_strike * torch.special.ndtr(d1 - total_volatility)
    return call_price, call_price - spot + discounted_strike


def compute_nbody(position: Any, mass: Any) -> Any:
    displacement = position[None] - position[:, None]
    squared_distance = (displacement**2).sum(-1) + 0.01
    return (displacement * (mass / (squared_distance * squared_distance.sqrt()))[..., None]).sum(1)


def compute_kmeans(points: Any, start: Any) -> Any:
    centres = start
    for _ in range(10):
        labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        counts = torch.zeros_like(centres[:, 0]).index_add(0, labels, torch.ones_like(points[:, 0]))[:, None]
        sums = torch.zeros_like(centres).index_add(0, labels, points)
        centres = torch.where(counts > 0, sums / counts.clamp(min=1), centres)
    return centres, ((points[:, None] - centres) ** 2).sum(-1).argmin(1)


def compute_diffusion_step(u: Any) -> Any:
    padded = torch.nn.functional.pad(u, (1, 1, 1, 1))
    return u + 0.2 * (padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * u)


def compute_heat(start: Any, compile_function: Callable[[Any], Any]) -> Any:
    step = compile_function(compute_diffusion_step)
    for _ in range(1000):
        start = step(start)
    return start


def compute_mandelbrot_step(re: Any, im: Any, iteration_count: Any, x: Any, y: Any) -> Any:
    is_bounded = re * re + im * im <= 4
    return (
        torch.where(is_bounded, re * re - im * im + x, re),
        torch.where(is_bounded, 2 * re * im + y, im),
        iteration_count + is_bounded,
    )


def compute_mandelbrot(device: str, compile_function: Callable[[Any], Any]) -> Any:
    x = (torch.arange(1200, device=device) + 0.5) / 1200 * 3.2 - 2.2
    y = (torch.arange(900, device=device)[:, None] + 0.5) / 900 * 2.4 - 1.2
    state, step = [torch.zeros(900, 1200, device=device) for _ in range(3)], compile_function(compute_mandelbrot_step)
    for _ in range(256):
        state = step(*state, x, y)
    shade = torch.where(state[2] < 256, (state[2] / 256).sqrt(), 0)
    return torch.stack([shade**2, shade, shade.sqrt()], -1)


def compute_histogram(pixels: Any) -> Any:
    brightness = 0.25 * pixels[:, 0] + 0.625 * pixels[:, 1] + 0.125 * pixels[:, 2]
    return torch.bincount((brightness * 256).int().clamp(0, 255), minlength=256)


def compute_prefix_sum(payments: Any) -> Any:
    balance = 100 + payments.cumsum(0)
    return balance, balance < 0


def create_csr_inputs(row_lengths: Any, indices: Any, data: Any) -> dict[str, Any]:
    indptr = torch.nn.functional.pad(row_lengths.cumsum(0), (1, 0))
    return {"data": data, "indices": indices.int(), "indptr": indptr.int()}


def create_poisson_matrix(grid_size: int, device: str) -> dict[str, Any]:
    """Return the five-point matrix of an implicit diffusion step on a square grid."""
    rows = torch.arange(grid_size**2, device=device)[:, None]
    columns = rows + torch.tensor([-grid_size, -1, 0, 1, grid_size], device=device)
    is_neighbour = (columns >= 0) & (columns < len(rows)) & ((columns % grid_size - rows % grid_size).abs() <= 1)
    data = torch.where(columns == rows, 4.005, -1.0)
    return create_csr_inputs(is_neighbour.sum(1), columns[is_neighbour], data[is_neighbour])


def create_skewed_matrix(row_count: int, device: str) -> dict[str, Any]:
    """Return a square matrix with random columns, whose row lengths follow a power law."""
    row_lengths = (4 * torch.rand(row_count, device=device) ** -0.8).clamp(max=row_count // 4).long()
    rows = torch.arange(row_count, device=device).repeat_interleave(row_lengths)
    columns = (rows * row_count + torch.randint_like(rows, row_count)).sort()[0] % row_count
    return create_csr_inputs(row_lengths, columns, torch.rand(len(rows), device=device))


def create_sparse_tensor(data: Any, indices: Any, indptr: Any) -> Any:
    return torch.sparse_csr_tensor(indptr, indices, data, (len(indptr) - 1,) * 2)


def compute_sparse_product(matrix: Any, x: Any, **_csr_inputs: Any) -> Any:
    return matrix @ x


def compute_gradient_step(x: Any, residual: Any, direction: Any, squared_norm: Any, product: Any) -> Any:
    alpha = squared_norm / (direction * product).sum()
    residual = residual - alpha * product
    next_squared_norm = (residual * residual).sum()
    return x + alpha * direction, residual, residual + next_squared_norm / squared_norm * direction, next_squared_norm


def compute_conjugate_gradient(
    b: Any, data: Any, indices: Any, indptr: Any, compile_function: Callable[[Any], Any]
) -> Any:
    """Solve with cuSPARSE's product, which torch.compile cannot trace, and the rest of each step compiled."""
    matrix, step = (
        create_sparse_tensor(data, indices, indptr),
        compile_function(compute_gradient_step),
    )
    state, threshold = (torch.zeros_like(b), b, b.clone(), b @ b), 1e-8 * float(b @ b)
    while float(state[3]) > threshold:
        state = step(*state, matrix @ state[2])
    return state[0]


def compute_monte_carlo(spot: Any, seed: Any, path_count: int) -> Any:
    """Price with all days at once, which torch.compile fuses. A loop over days would launch kernels for each."""
    log_returns = (0.02 - 0.045) / 252 + 0.3 / math.sqrt(252) * torch.randn(path_count, 252, device=spot.device)
    payoff = math.exp(-0.02) * (spot * log_returns.cumsum(1).exp().mean(1) - 100).clamp(min=0)
    return payoff.mean(), payoff.std() / math.sqrt(path_count)


def compute_fft_filter(signals: Any, gain: Any) -> Any:
    return torch.fft.irfft(torch.fft.rfft(signals) * gain)


def create_scientific_benchmarks(use_tiny_sizes: bool, device: str) -> Iterator[ArrayBenchmark]:
    grid_size, signal_length, path_count = (16, 64, 20_000) if use_tiny_sizes else (1024, 4096, 1_000_000)
    poisson_matrix, vector = create_poisson_matrix(grid_size, device), torch.rand(grid_size**2, device=device) - 0.5
    yield ArrayBenchmark(
        "conjugate_gradient", {"b": vector, **poisson_matrix}, compute_conjugate_gradient, tolerance=1e-3
    )
    matrices = {
        "small stencil": poisson_matrix,
        "stencil": create_poisson_matrix(3 * grid_size, device),
        "skewed": create_skewed_matrix(len(vector), device),
    }
    for name, matrix in matrices.items():
        inputs = {**matrix, "x": torch.rand(len(matrix["indptr"]) - 1, device=device)}
        multiply = partial(compute_sparse_product, create_sparse_tensor(**matrix))
        yield ArrayBenchmark(f"csr {name}", inputs, multiply, "csr_matvec(data, indices, indptr, x)")
    yield ArrayBenchmark(
        "monte_carlo",
        {"spot": torch.tensor(100.0, device=device), "seed": torch.tensor(0, dtype=torch.int32, device=device)},
        partial(compute_monte_carlo, path_count=path_count),
        tolerance=10 / math.sqrt(path_count),  # the generators differ, and this is about 4 standard errors
    )
    gain = (1 + (torch.fft.rfftfreq(signal_length, device=device) / 0.05) ** 8) ** -0.5
    signals = torch.rand(signal_length, signal_length, device=device)
    yield ArrayBenchmark("fft_filter", {"signals": signals}, partial(compute_fft_filter, gain=gain))
    yield ArrayBenchmark("long fft", {"x": signals.flatten() - 0.5}, lambda x: torch.fft.fft(x).real, "fft(x).real")


def create_benchmarks(use_tiny_sizes: bool, device: str) -> Iterator[ArrayBenchmark]:
    def generate_uniform(*shape: int) -> Any:
        return torch.rand(shape, device=device)

    element_count, large_element_count, body_count, point_count, grid_size = (
        (4096, 70_001, 64, 512, 16) if use_tiny_sizes else (1 << 24, 250_000_000, 8192, 1 << 19, 2048)
    )
    option_inputs = {
        "spot": 5 + 25 * generate_uniform(element_count),
        "strike": 5 + 45 * generate_uniform(element_count),
        "years": 0.25 + 9 * generate_uniform(element_count),
    }
    yield ArrayBenchmark("black_scholes", option_inputs, compute_black_scholes, is_fusable=True)
    yield ArrayBenchmark(
        "nbody",
        {"position": generate_uniform(body_count, 3), "mass": generate_uniform(body_count)},
        compute_nbody,
        is_fusable=True,
    )
    start = 10 * generate_uniform(64, 16)
    points = start[torch.arange(point_count, device=device) % 64] + generate_uniform(point_count, 16)
    yield ArrayBenchmark("kmeans", {"points": points, "start": start}, compute_kmeans, is_fusable=True)
    yield ArrayBenchmark("heat", {"start": generate_uniform(grid_size, grid_size)}, compute_heat, is_fusable=True)
    yield ArrayBenchmark(
        "mandelbrot", {}, partial(compute_mandelbrot, device), is_fusable=True, max_mismatch_fraction=0.01
    )
    yield ArrayBenchmark(
        "histogram",
        {"pixels": (generate_uniform(element_count, 3) * 1024).floor() / 1024},
        compute_histogram,
        is_fusable=True,
    )
    yield ArrayBenchmark("prefix_sum", {"payments": generate_uniform(element_count)}, compute_prefix_sum)
    large_inputs = {"x": generate_uniform(large_element_count)}
    yield ArrayBenchmark(
        "chain", large_inputs, lambda x: (x * 2 + 1).sqrt() * x - 3, "sqrt(x * 2 + 1) * x - 3", memory_pass_count=2
    )
    yield ArrayBenchmark("sum", large_inputs, lambda x: x.sum(), "sum(x)", memory_pass_count=1)
    yield ArrayBenchmark(
        "max of chain", large_inputs, lambda x: (x * x - x).abs().max(), "max(abs(x * x - x))", memory_pass_count=1
    )
    yield ArrayBenchmark("cumsum", large_inputs, lambda x: x.cumsum(0), "cumsum(x)", memory_pass_count=2)
    sort_inputs = {"x": generate_uniform(element_count)}
    yield ArrayBenchmark("sort", sort_inputs, lambda x: x.sort(stable=True)[0], "sort(x)")
    yield ArrayBenchmark("argsort", sort_inputs, lambda x: x.argsort(stable=True), "argsort(x)")
    yield ArrayBenchmark("top_k", sort_inputs, lambda x: x.topk(50)[0], "top_k(x, 50)[0]")
    yield ArrayBenchmark("small call", {"x": generate_uniform(1024)}, lambda x: x * 2 + 1, "x * 2 + 1")
    yield from create_scientific_benchmarks(use_tiny_sizes, device)


def measure_call_us(function: Callable[[], Any], synchronize: Callable[[], Any]) -> float:
    """Return the host time of `function` in microseconds: the median of three batches, after a warm-up.

    The warm-up doubles the call count until a batch is long, so that the final wait's latency is negligible.
    """

    def time_batch(call_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        synchronize()
        return time.perf_counter() - start_time

    time_batch(1)
    call_count = 1
    while time_batch(call_count) < MIN_BATCH_SECONDS:
        call_count *= 2
    return 1e6 * statistics.median(time_batch(call_count) for _ in range(3)) / call_count


def is_close(gpuplan_result: Any, torch_result: Any, case: ArrayBenchmark) -> bool:
    """Return whether at most `case.max_mismatch_fraction` of the elements differ beyond its tolerance."""
    expected = torch_result[0] if isinstance(torch_result, tuple) else torch_result
    actual = torch.from_numpy(np.asarray(gpuplan_result)).to(expected.device)
    tolerance = case.tolerance * expected.abs().max() if expected.is_floating_point() else 0
    return bool(
        actual.shape == expected.shape
        and (~((actual - expected).abs() <= tolerance)).float().mean() <= case.max_mismatch_fraction
    )


def create_torch_call(case: ArrayBenchmark, compile_function: Callable[[Any], Any]) -> Callable[[], Any]:
    """Return the PyTorch call of `case`. For long loops, compile only the body: torch.compile would unroll them."""
    if case.name in ("heat", "mandelbrot", "conjugate_gradient"):
        return partial(case.torch_function, **case.inputs, compile_function=compile_function)
    return partial(compile_function(case.torch_function), **case.inputs)


def load_model(case: ArrayBenchmark) -> "gpuplan.Model":
    if not case.expression:
        return gpuplan.load(EXAMPLES_DIRECTORY / f"{case.name}.yaml")
    declarations = "".join(
        f"  {name}: {'f32' if tensor.is_floating_point() else 'i32'}[N_{name}]\n"
        for name, tensor in case.inputs.items()
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "case.yaml"
        path.write_text(
            f"spec: 1\nimport: [sparse]\ninputs:\n{declarations}graph:\n  y: {case.expression}\noutputs: [y]"
        )
        return gpuplan.load(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try it without a GPU")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    torch.manual_seed(0)
    print(
        "| Program | gpuplan, µs | Eager, µs | Speed-up | torch.compile, µs "
        "| Bandwidth utilization | Matches PyTorch |\n" + "|---" * 7 + "|"
    )
    speedups, mismatched_names = [], []
    cached_device_inputs: tuple[object, dict[str, Any]] = (None, {})
    for case in create_benchmarks(arguments.tiny, device):
        if arguments.only and case.name not in arguments.only:
            continue
        model = load_model(case)
        if cached_device_inputs[0] is not case.inputs:
            cached_device_inputs = (
                case.inputs,
                {name: model.to_device(tensor.cpu().numpy()) for name, tensor in case.inputs.items()},
            )
        gpuplan_call, eager_call = (
            partial(model.on_device, **cached_device_inputs[1]),
            create_torch_call(case, lambda function: function),
        )
        is_matching = is_close(next(iter(gpuplan_call().values())), eager_call(), case)
        gpuplan_us, eager_us = measure_call_us(gpuplan_call, model.wait), measure_call_us(eager_call, synchronize)
        compiled_text = (
            f"{measure_call_us(create_torch_call(case, torch.compile), synchronize):,.0f}" if arguments.compile else ""
        )
        bytes_per_us = 4 * case.memory_pass_count * sum(tensor.numel() for tensor in case.inputs.values()) / gpuplan_us
        bandwidth = model.executable_cache.require_device("this benchmark").profile.costs.bandwidth
        utilization_text = f"{bytes_per_us / bandwidth:.0%} ({bytes_per_us / 1e3:,.0f} GB/s)" if bytes_per_us else ""
        cells = [
            case.name,
            f"{gpuplan_us:,.0f}",
            f"{eager_us:,.0f}",
            f"{eager_us / gpuplan_us:.2f}x",
            compiled_text,
            utilization_text,
        ]
        print(f"| {' | '.join(cells)} | {'yes' if is_matching else 'NO'} |", flush=True)
        speedups += [eager_us / gpuplan_us] * case.is_fusable
        if not is_matching:
            mismatched_names.append(case.name)
    if speedups:
        print(
            f"\nGeometric mean speed-up of {len(speedups)} fusable examples: {statistics.geometric_mean(speedups):.2f}x"
        )
    if mismatched_names:
        raise SystemExit(f"Results differ from PyTorch's beyond the tolerance for: {', '.join(mismatched_names)}")


if __name__ == "__main__":
    main()
