"""Builds graphs and weights for tests, and runs them on a device and on NumPy."""

import gguf
import numpy as np

from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from executors.runtime.session import Session
from planner.compiler import CompileOptions, compile_graph
from planner.search.hints import parse_hint
from specs.binding.binder import bind_spec
from specs.checkpoints import block_codecs
from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor
from specs.parser.spec_parser import read_spec

# The byte offsets of each format's f16 fields, which must hold finite values. All other bits are random.
F16_FIELD_OFFSETS = {
    **{name: [0] for name in ("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ1_S", "Q1_0")},
    **{name: [0] for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")},
    **{name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
    "Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64], "MXFP4": [], "NVFP4": [], "IQ1_M": [],
}  # fmt: skip


def write_random_tensor(directory, tensor_name, shape, weight_format, seed=0):
    rng = np.random.default_rng([seed, *tensor_name.encode()])
    element_count = int(np.prod(shape))
    if weight_format in F16_FIELD_OFFSETS:
        block_length, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[weight_format]]
        data = rng.integers(0, 256, (element_count // block_length, block_bytes), np.uint8)
        for offset in F16_FIELD_OFFSETS[weight_format]:
            scales = rng.uniform(0.5, 1, len(data)) * rng.choice([-1, 1], len(data)) / 64
            data[:, offset : offset + 2] = scales.astype(np.float16)[:, None].view(np.uint8)
        if weight_format == "MXFP4":  # its scale is an exponent
            data[:, 0] = rng.integers(118, 124, len(data))
        if weight_format == "IQ1_M":  # mask the high bits of its f16 scale
            data[:, -1] &= 0xAF
    elif weight_format in block_codecs.BLOCK_DECODERS:
        code_type, group_size = weight_format.split("_G")
        block_count = element_count // int(group_size)
        codes = rng.integers(0, 256, element_count * block_codecs.CODE_BITS[code_type] // 8, np.uint8)
        scales = (rng.uniform(-1, 1, block_count) / 64).astype(np.float16)
        zero_points = rng.integers(0, 1 << block_codecs.CODE_BITS[code_type], block_count, np.uint8)
        if code_type == "FP8":  # its NaN codes are excluded
            codes, zero_points = codes - ((codes & 0x7F) == 0x7F), 0
        data = block_codecs.encode_groups(codes, scales, zero_points)
    else:
        data = gguf.quantize(rng.standard_normal(element_count, np.float32), gguf.GGMLQuantizationType[weight_format])
    path = directory / f"{tensor_name}-{weight_format}-{element_count}.bin"
    path.write_bytes(data.tobytes())
    return CheckpointTensor(tensor_name, tuple(shape), weight_format, path, 0, data.nbytes)


def build_graph(directory, spec_body, weights=None, imports="nn", **sizes):
    """Bind the spec body `spec_body` with random weights. `weights` maps each weight's name to (shape, format)."""
    declarations = "".join(
        f"  {name}: {{shape: {list(shape)}, gguf: {name}}}\n" for name, (shape, _) in (weights or {}).items()
    )
    path = directory / "spec.yaml"
    path.write_text(f"spec: 1\nimport: [{imports}]\nweights:\n{declarations}{spec_body}")
    tensors = {
        name: write_random_tensor(directory, name, *declaration) for name, declaration in (weights or {}).items()
    }
    return bind_spec(read_spec(path), Checkpoint("gguf", directory, "test", {}, tensors), sizes)


def make_compile_options(*hints, **options):
    return CompileOptions(hints=tuple(map(parse_hint, hints)), **options)


def run_plan(device, graph, inputs, *hints, **options):
    """Compile `graph`, assert that every hint was applied, and return the outputs computed on `device`."""
    plan = compile_graph(graph, device.profile, make_compile_options(*hints, **options))
    assert [report for report in plan.hint_reports if report.rejection_reason] == []
    return Session(device.gpu).create_executable(plan).submit(inputs).result()


def run_reference(graph, inputs):
    return ReferenceExecutable(ReferenceInterpreter("float64"), graph).submit(inputs).result()


def assert_close(actual, expected, tolerance=2e-5, message=""):
    """Compare outputs by name: floats within `tolerance` of the array's largest magnitude, other types exactly."""
    assert actual.keys() == expected.keys()
    for name, expected_array in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (expected_array.shape, expected_array.dtype), (
            f"{name} {message}"
        )
        absolute_tolerance = (
            tolerance * max(np.abs(expected_array).max(initial=0), 1) if expected_array.dtype.kind == "f" else 0
        )
        np.testing.assert_allclose(
            actual[name], expected_array, rtol=0, atol=absolute_tolerance, err_msg=f"{name} {message}"
        )


def make_int8_exact_array(rng, shape):
    """Return random values that int8 blocks represent exactly, so that f32 tolerances apply to int8 kernels."""
    blocks = rng.integers(-127, 128, (int(np.prod(shape)) // 16, 16))
    blocks[np.arange(len(blocks)), rng.integers(0, 16, len(blocks))] = 127
    return (blocks * 2.0 ** rng.integers(-9, -6, (len(blocks), 1))).reshape(shape).astype(np.float32)
