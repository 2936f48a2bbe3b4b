"""Evaluation workloads for the optimizer: model steps and single operators. None is used in calibration."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gpuplan
from benchmarks import synthetic
from gpuplan.diagnostics.workload import Workload, create_array_workload, create_step_workload
from gpuplan.engine.model_runner import ModelRunner
from gpuplan.runtime.executable_cache import ExecutableCache
from planner.autotune.calibration_workloads import create_synthetic_checkpoint
from planner.compiler import CompileOptions
from specs.parser.spec_parser import read_spec
from specs.support.integers import ceil_div

MODEL_DIRECTORY = Path(tempfile.gettempdir()) / "gpuplan-models"


class ModelStep(NamedTuple):
    shape_name: str
    quantization_mix: str
    token_count: int = 1
    kv_length: int = 0
    sequence_count: int = 1

    @property
    def name(self) -> str:
        batch_description = (
            f"{self.token_count} tokens" if self.sequence_count == 1 else f"{self.sequence_count} sequences"
        )
        return (
            f"{self.shape_name} {self.quantization_mix}"
            + f", {batch_description}" * (self.token_count > 1)
            + f", depth {self.kv_length}" * bool(self.kv_length)
        )


GPU_STEPS = (
    ModelStep("llama-3.2-1b", "q4_k_m"),
    ModelStep("llama-3.1-8b", "q4_k_m"),
    ModelStep("llama-3.1-8b", "q8_0", kv_length=8192),
    ModelStep("llama-3.2-1b", "f16"),
    ModelStep("llama-3.1-8b", "q4_k_m", 32, sequence_count=32),
    ModelStep("llama-3.1-8b", "q4_k_m", 512),
)
CPU_STEPS = (ModelStep("smollm2-135m", "q8_0"),)
# Steps excluded from the fit of the bundled profiles: (for a GPU, for a software device).
HELD_OUT_STEPS = (
    (ModelStep("llama-3.2-3b", "q4_0"), ModelStep("llama-3.2-1b", "q4_k_m", 512)),
    (ModelStep("qwen3-0.6b", "q4_k_m"),),
)

# (format, rows, columns, inner size) for a GPU. A software device uses 1/4 of the inner size and 1/6 of the columns.
MATMUL_CASES = (
    ("Q4_0", 1, 1792, 1024), ("Q4_K", 1, 4608, 5120), ("Q4_K", 1, 11008, 4096), ("Q6_K", 1, 3584, 9216),
    ("Q5_0", 1, 6400, 2048), ("Q8_0", 1, 1536, 8192), ("Q8_0", 1, 30000, 1024), ("F16", 1, 4352, 3072),
    ("BF16", 1, 8960, 1536), ("F32", 1, 2816, 1024), ("Q4_K", 2, 5376, 3072), ("Q8_0", 4, 4864, 2048),
    ("Q6_K", 8, 3328, 4096), ("F16", 6, 3840, 1024), ("Q4_0", 24, 6144, 3072), ("Q8_0", 128, 3584, 1024),
    ("Q4_K", 256, 4608, 2048), ("F16", 192, 2816, 1024),
)  # fmt: skip
# (sequences, tokens per sequence, heads, KV heads, head_dim, kv_length). A software device uses a quarter of the
# heads and half the kv_length.
ATTENTION_CASES = ((1, 1, 40, 8, 128, 512), (1, 1, 12, 12, 64, 2048), (4, 1, 28, 4, 128, 2048), (1, 96, 24, 4, 64, 512))
# (expression, rows, columns)
ROW_REDUCTION_CASES = (("softmax(x)", 3072, 2000), ("layer_norm(x)", 6144, 1024), ("sum(x * x, axis=1)", 400, 20000))

WorkloadFactory = Callable[[], Workload]


def ensure_model_file(directory: Path, shape_name: str, quantization_mix: str, sparse: bool = False) -> Path:
    """Return the path of a synthetic model in `directory`, writing the file if it does not exist."""
    path = directory / f"{shape_name}-{quantization_mix}{'-header' * sparse}.gguf"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        synthetic.write_synthetic_model(
            partial_path := path.with_suffix(".part"),
            synthetic.MODEL_SHAPES[shape_name],
            quantization_mix,
            sparse=sparse,
        )
        partial_path.rename(path)
    return path


def create_model_workload(directory: Path, step: ModelStep) -> Workload:
    model = gpuplan.load(ensure_model_file(directory, step.shape_name, step.quantization_mix, sparse=True))
    return model.create_workload(step.token_count, step.kv_length, step.sequence_count)


def get_model_steps(is_software: bool) -> tuple[ModelStep, ...]:
    return CPU_STEPS if is_software else GPU_STEPS


def create_operator_factories(directory: Path, is_software: bool) -> dict[str, WorkloadFactory]:
    divisor = 4 if is_software else 1
    factories: dict[str, WorkloadFactory] = {}
    for format_name, row_count, column_count, inner_size in MATMUL_CASES:
        if is_software:
            row_count, column_count, inner_size = (
                min(row_count, 8 + row_count // divisor**2),
                column_count // 6,
                inner_size // divisor,
            )
        factories[f"product {format_name} {row_count}x{inner_size}x{column_count}"] = partial(
            _create_matmul_workload, directory, format_name, row_count, column_count, inner_size
        )
    for sequence_count, token_count, head_count, kv_head_count, head_dim, kv_length in ATTENTION_CASES:
        sizes = (
            sequence_count,
            ceil_div(token_count, divisor),
            head_count // divisor,
            kv_head_count // divisor,
            head_dim,
            kv_length // (1 + is_software),
        )
        factories["attention {}x{} tokens, {}/{} heads of {}, depth {}".format(*sizes)] = partial(
            _create_attention_workload, directory, *sizes
        )
    for expression, row_count, column_count in ROW_REDUCTION_CASES:
        row_count //= 20 if is_software else 1
        factories[f"{expression} {row_count}x{column_count}"] = partial(
            _create_row_reduction_workload, directory, expression, row_count, column_count
        )
    return factories


def _write_spec(directory: Path, spec_body: str) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    (path := directory / "operator.yaml").write_text(f"spec: 1\nimport: [nn]\n{spec_body}\n", encoding="utf-8")
    return path


def _create_matmul_workload(
    directory: Path, format_name: str, row_count: int, column_count: int, inner_size: int
) -> Workload:
    spec_body = f"weights:\n  w: {{shape: [{column_count}, {inner_size}], gguf: w}}\n"
    spec_body += f"inputs:\n  x: f32[{row_count}, {inner_size}]\n"
    spec = read_spec(_write_spec(directory, spec_body + "graph:\n  y: x @ w.T\noutputs: [y]"))
    return create_array_workload(
        "product", spec, create_synthetic_checkpoint({"w": ((column_count, inner_size), format_name)}), {}
    )


def _create_attention_workload(
    directory: Path,
    sequence_count: int,
    token_count: int,
    head_count: int,
    kv_head_count: int,
    head_dim: int,
    kv_length: int,
) -> Workload:
    """Create an attention workload. Only language models have a KV cache, so q, k and v are gathered by token id."""
    table_shape = (64, head_count + 2 * kv_head_count, head_dim)
    queries, keys, values = f"x[:, :{head_count}]", f"x[:, {head_count}:-{kv_head_count}]", f"x[:, -{kv_head_count}:]"
    spec_body = f"""weights:
  table: {{shape: {list(table_shape)}, gguf: table}}
inputs:
  tokens: i32[T]
graph:
  x: table[tokens]
  logits: join_heads(attention({queries}, cache({keys}), cache({values})))
outputs: [logits]"""
    spec = read_spec(_write_spec(directory, spec_body))
    runner = ModelRunner(
        spec,
        create_synthetic_checkpoint({"table": (table_shape, "F32")}),
        ExecutableCache(None, CompileOptions(), None),
        None,
    )
    return create_step_workload(
        "attention", runner, sequence_count * token_count, kv_length, sequence_count, include_sampler=False
    )


def _create_row_reduction_workload(directory: Path, expression: str, row_count: int, column_count: int) -> Workload:
    spec = read_spec(
        _write_spec(
            directory, f"inputs:\n  x: f32[{row_count}, {column_count}]\ngraph:\n  y: {expression}\noutputs: [y]"
        )
    )
    return create_array_workload("rows", spec, None, {})
