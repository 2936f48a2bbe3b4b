"""Small programs with seeded data, on which a device's kernels are compared with NumPy."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np

from executors.interface import Array
from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from planner.fusion.groups import GroupKind
from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.layouts.storage import ACTIVATION_BLOCK_SIZE
from planner.rules.precision import allow_int8_scores
from specs.binding.binder import bind_batch, bind_spec
from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor
from specs.ir.attributes import NameAttributes
from specs.ir.batch_metadata import PAGE_SIZE, BatchShape, ScheduledChunk
from specs.ir.graph import Graph, create_node, transform_graph
from specs.ir.opcodes import Op
from specs.ir.sampling import SamplingParams, create_sample_node
from specs.parser.spec_parser import read_spec
from specs.support.integers import ceil_div

SPEC_DIRECTORY = Path(__file__).with_name("cases")
F32_TOLERANCE = 2e-4
KV_CACHE_TOLERANCE = 3e-2  # plans round the cache to f16, and may quantize queries and keys to int8
RANDOM_BLOCK_COUNT = 2048  # per tensor, before those with extreme values are dropped
FLOAT_FORMATS = ("F32", "F16", "BF16")


@dataclass(frozen=True, eq=False)
class DeviceCase:
    name: str
    kind: GroupKind  # of the variants that it verifies
    graph: Graph  # with one output
    inputs: Mapping[str, Array]
    tolerance: float = F32_TOLERANCE  # relative to the largest finite expected value
    # Basic verification runs each variant once per scope. If it is a kernel feature, it also limits an exclusion.
    scope: str = ""
    is_advisory: bool = False  # whether a failure is only reported, because no other kernel would do better

    @cached_property
    def expected(self) -> Array:
        (output,) = (
            ReferenceExecutable(ReferenceInterpreter("float64"), self.graph).submit(self.inputs).result().values()
        )
        return output


@dataclass(frozen=True)
class _InMemoryTensor(CheckpointTensor):
    data: bytes = field(kw_only=True, repr=False)

    def read_raw_bytes(self) -> Array:
        return np.frombuffer(self.data, np.uint8, self.nbytes, self.offset)


def list_basic_cases() -> list[DeviceCase]:
    """Return cases for every variant. Those of `GroupKind.ROWS` come first, since other cases' plans use them too."""
    array_kinds = {"attended": GroupKind.ATTENTION, "scan": GroupKind.SCAN, "sorted": GroupKind.SORT}
    return [
        *_create_array_cases({"reduction": GroupKind.ROWS, "elementwise": GroupKind.ROWS}),
        *_create_array_cases({**array_kinds, "few_bins": GroupKind.SCATTER}),
        *_create_array_cases({"segments": GroupKind.SEGMENTS, "spectrum": GroupKind.FFT}),
        *_create_matmul_cases("F16", ("one_row", "many_rows")),
        *_create_matmul_cases("Q4_K", ("one_row", "many_rows", "routed"), scope="quantized weights"),
        _create_step_case("paged_attention", GroupKind.ATTENTION, (50, 8, 64), 150, KV_CACHE_TOLERANCE),
        _create_step_case("key_selection", GroupKind.KEY_SELECTION, (50, 3, 16), 60, 0),
        _create_step_case("recurrence", GroupKind.RECURRENCE, (50, 3, 128), 20, F32_TOLERANCE),
        _create_sampling_case(),
    ]


def list_extended_cases() -> list[DeviceCase]:
    """Return the cases for each weight format, for the math functions, and for infinities and NaN."""
    math_cases = _create_array_cases(dict.fromkeys(("functions", "masked", "nonfinite"), GroupKind.ROWS))
    return [
        *_create_array_cases({"many_bins": GroupKind.SCATTER}),
        *map(create_format_case, (*FLOAT_FORMATS, *QUANT_FORMATS)),
        *(replace(case, is_advisory=True) for case in math_cases),
    ]


def create_format_case(format_name: str) -> DeviceCase:
    (case,) = _create_matmul_cases(format_name, ("one_row",), scope=format_name)
    return case


def _select_output(graph: Graph, name: str) -> Graph:
    return replace(graph, outputs={name: graph.outputs[name]})


def _create_array_cases(kinds_by_output: Mapping[str, GroupKind]) -> Iterator[DeviceCase]:
    graph, rng = bind_spec(read_spec(SPEC_DIRECTORY / "arrays.yaml"), None, {}), np.random.default_rng(0)
    inputs = {name: rng.standard_normal(node.shape, np.float32) for name, node in graph.inputs.items()}
    inputs["special"] = np.array([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, -1e30], np.float32)
    for name, kind in kinds_by_output.items():
        yield DeviceCase(name, kind, _select_output(graph, name), inputs)


def _create_matmul_cases(format_name: str, output_names: tuple[str, ...], scope: str = "") -> Iterator[DeviceCase]:
    checkpoint = _create_checkpoint({"w": (70, 1024), "experts": (4, 22, 256)}, format_name)
    graph, rng = bind_spec(read_spec(SPEC_DIRECTORY / "matmuls.yaml"), checkpoint, {}), np.random.default_rng(0)
    inputs = {
        name: _generate_int8_exact_values(rng, node.shape) if node.dtype == "f32" else rng.integers(0, 4, node.shape)
        for name, node in graph.inputs.items()
    }
    for name in output_names:
        yield DeviceCase(f"{name} {format_name}", GroupKind.MATMUL, _select_output(graph, name), inputs, scope=scope)


def _create_step_case(
    spec_name: str, kind: GroupKind, table_shape: tuple[int, ...], token_count: int, tolerance: float
) -> DeviceCase:
    """Return the prefill of `token_count` tokens by a language model whose only weight is its embedding table."""
    page_count = ceil_div(token_count, PAGE_SIZE)
    batch = BatchShape(token_count, 1, page_count * PAGE_SIZE, page_count, state_slot_count=1)
    checkpoint = _create_checkpoint({"table": table_shape}, "F32")
    inputs = {
        "tokens": np.random.default_rng(0).integers(0, table_shape[0], token_count),
        "batch": batch.pack_metadata([ScheduledChunk(0, token_count, range(page_count)[::-1], write_state_index=0)]),
    }
    graph = bind_batch(read_spec(SPEC_DIRECTORY / f"{spec_name}.yaml"), checkpoint, batch)
    graph = transform_graph(graph, lambda node, _: allow_int8_scores(node) if node.op is Op.PAGED_ATTENTION else node)
    return DeviceCase(spec_name, kind, graph, inputs, tolerance, scope="language model")


def _create_sampling_case() -> DeviceCase:
    """Return one row for each path of the sampler. With no top-k, NumPy agrees only if one token passes the filters."""
    params = [SamplingParams(0), SamplingParams(), SamplingParams(2, 100, 1, 0), SamplingParams(1, 0, 1e-6, 0)]
    inputs: dict[str, Array] = {
        "logits": np.random.default_rng(0).standard_normal((len(params), 9984), np.float32),
        "settings": np.array([row.to_settings_row() for row in params], np.float32),
        "rng_states": np.arange(2 * len(params)).reshape(-1, 2),
    }
    nodes = {
        name: create_node(Op.INPUT, (), array.shape, "f32" if array.dtype.kind == "f" else "i32", NameAttributes(name))
        for name, array in inputs.items()
    }
    return DeviceCase(
        "sampling", GroupKind.SAMPLE, Graph(nodes, {"next": create_sample_node(*nodes.values())}), inputs, 0
    )


def _create_checkpoint(shapes: Mapping[str, tuple[int, ...]], format_name: str) -> Checkpoint:
    rng = np.random.default_rng(0)
    tensors = {
        name: _create_tensor(name, shape, format_name, _generate_weight_data(rng, math.prod(shape), format_name))
        for name, shape in shapes.items()
    }
    return Checkpoint("gguf", Path(), "random", {}, tensors)


def _create_tensor(name: str, shape: tuple[int, ...], format_name: str, data: Array) -> CheckpointTensor:
    return _InMemoryTensor(name, shape, format_name, Path(), 0, data.nbytes, data=data.tobytes())


def _generate_weight_data(rng: np.random.Generator, value_count: int, format_name: str) -> Array:
    """Return `value_count` values in `format_name`. Quantized blocks are random bytes with moderate values."""
    if format_name in FLOAT_FORMATS:
        return gguf.quantize(rng.standard_normal(value_count, np.float32), gguf.GGMLQuantizationType[format_name])
    block_size = QUANT_FORMATS[format_name].file_block_size
    blocks = rng.integers(0, 256, (RANDOM_BLOCK_COUNT, QUANT_FORMATS[format_name].file_block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        magnitudes = np.abs(_create_tensor("", (len(blocks), block_size), format_name, blocks).read_values()).max(
            axis=1
        )
    return rng.choice(blocks[(magnitudes > 1) & (magnitudes < 1000)], value_count // block_size)


def _generate_int8_exact_values(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Return values that int8 blocks represent exactly, so that `F32_TOLERANCE` also applies to int8 kernels."""
    codes = rng.integers(-127, 128, math.prod(shape))
    codes[::ACTIVATION_BLOCK_SIZE] = 127
    return (codes / 128).astype(np.float32).reshape(shape)
