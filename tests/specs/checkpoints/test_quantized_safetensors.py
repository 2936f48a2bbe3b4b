"""FP8, AWQ, GPTQ and MXFP4 checkpoints give their formats' values, and stay quantized."""

import numpy as np
import pytest

import gpuplan
from gpuplan.runtime.devices import load_profile
from planner.compiler import compile_graph
from planner.layouts.quantization_formats import QUANT_FORMATS
from specs.checkpoints.loader import open_checkpoint
from specs.checkpoints.quantized import slice_flat
from specs.support.errors import UserError
from tests.support.files.quantized_safetensors import (
    generate_fp8_weight,
    generate_integer_weight,
    generate_mxfp4_weight,
    write_model_directory,
)

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
ACT_ORDER = GPTQ | {"group_size": 32, "desc_act": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
INTEGER_CASES = {
    "awq": (AWQ, 256, "INT4_G128"),
    "awq-group-16": (AWQ | {"group_size": 16}, 64, "INT4_G16"),
    "gptq": (GPTQ, 256, "INT4_G128"),
    "gptq-v2": (GPTQ | {"checkpoint_format": "gptq_v2", "group_size": 32}, 64, "INT4_G32"),
    "gptq-8-bit-per-row": (GPTQ | {"bits": 8, "group_size": -1}, 512, "INT8_G128"),
    "gptq-partial-group": (GPTQ, 320, "INT4_G64"),
    "gptq-act-order": (ACT_ORDER, 96, "F32"),
    "gptq-8-bit-act-order": (ACT_ORDER | {"bits": 8}, 96, "F32"),
}
# The settings, the scales' suffix, the weight's shape, the scales' shape and the tile's.
FP8_CASES = {
    "tensor": ({"quant_method": "fp8"}, "_scale", (5, 256), (), (5, 256)),
    "channel": (COMPRESSED, "_scale", (5, 192), (5, 1), (1, 192)),
    "channel-vector": ({"quant_method": "fbgemm_fp8"}, "_scale", (5, 128), (5,), (1, 128)),
    "partial-tiles": (FP8, "_scale_inv", (200, 320), (2, 3), (128, 128)),
    "stacked-tiles": (FP8, "_scale_inv", (3, 136, 256), (3, 2, 2), (128, 128)),
    "stacked-matrices": (FP8, "_scale_inv", (3, 4, 256), (3,), (4, 256)),
}


def open_tensors(directory, settings, tensors):
    config = {"model_type": "llama", "quantization_config": settings}
    return open_checkpoint(write_model_directory(directory, config, tensors)).tensors


def assert_reads_values(tensor, expected):
    """Check the whole tensor, a range of its rows, and a range that starts and ends inside rows."""
    np.testing.assert_array_equal(tensor.read_values(), expected)
    np.testing.assert_array_equal(
        tensor.slice_axis(expected.ndim - 2, range(1, 4)).read_values(), expected[..., 1:4, :]
    )
    np.testing.assert_array_equal(slice_flat(tensor, 128, 640).read_values(), expected.reshape(-1)[128:640])


@pytest.mark.parametrize(("settings", "column_count", "expected_format"), INTEGER_CASES.values(), ids=INTEGER_CASES)
def test_integer_weight_dequantizes_to_expected_values(tmp_path, settings, column_count, expected_format):
    parts, expected = generate_integer_weight(np.random.default_rng(0), (24, column_count), settings)
    tensors = open_tensors(tmp_path, settings, {f"w.{name}": part for name, part in parts.items()})
    assert [(name, tensor.format) for name, tensor in tensors.items()] == [("w.weight", expected_format)]
    assert_reads_values(tensors["w.weight"], expected)
    if expected_format in QUANT_FORMATS:
        assert tensors["w.weight"].nbytes <= 1.1 * sum(parts[name].nbytes for name in ("qweight", "qzeros", "scales"))


@pytest.mark.parametrize(("settings", "suffix", "shape", "scale_shape", "tile"), FP8_CASES.values(), ids=FP8_CASES)
def test_fp8_weight_dequantizes_to_expected_values(tmp_path, settings, suffix, shape, scale_shape, tile):
    codes, scales, expected = generate_fp8_weight(np.random.default_rng(0), shape, scale_shape, tile)
    parts = {"w.weight": codes, f"w.weight{suffix}": scales, "w.input_scale": np.ones((), np.float32)}
    (tensor,) = open_tensors(tmp_path, settings, parts).values()
    assert_reads_values(tensor, expected)
    assert tensor.format in QUANT_FORMATS and tensor.nbytes <= 1.1 * codes.nbytes


def test_mxfp4_stack_dequantizes_to_expected_values(tmp_path):
    blocks, scales, expected = generate_mxfp4_weight(np.random.default_rng(0), (3, 5, 96))
    (tensor,) = open_tensors(tmp_path, {"quant_method": "mxfp4"}, {"w_blocks": blocks, "w_scales": scales}).values()
    assert (tensor.name, tensor.format, tensor.nbytes) == ("w_blocks", "MXFP4", blocks.nbytes + scales.nbytes)
    assert_reads_values(tensor, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "the quantization method 'bitsandbytes' is not supported"),
        ({"load_in_8bit": True}, "'bitsandbytes'"),
        ({"quant_method": ["gptq"]}, r"\['gptq'\] is not supported"),
        (AWQ | {"version": "gemv"}, "awq quantization with version 'gemv'"),
        (GPTQ | {"bits": 3}, "gptq quantization with bits 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (COMPRESSED | {"format": "pack-quantized"}, "compressed-tensors quantization with format 'pack-quantized'"),
        (COMPRESSED | {"transform_config": {"config_groups": 1}}, "transform_config"),
        ("fp8", "must be an object"),
    ],
)
def test_rejects_other_quantization_by_name(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        open_tensors(tmp_path, settings, {})


@pytest.mark.parametrize(
    ("part_name", "change_part", "message"),
    [
        ("qzeros", None, "has no tensor w.qzeros"),
        ("scales", lambda scales: scales.astype(np.float32), "to be F16 or BF16, got F32"),
        ("scales", lambda scales: scales[:0], "do not match quantization_config"),
        ("qweight", lambda codes: codes[:, :8], "do not match quantization_config"),
        ("g_idx", lambda groups: groups[::-1], "contradicts the group_size or desc_act"),
    ],
)
def test_rejects_inconsistent_gptq_tensors(tmp_path, part_name, change_part, message):
    parts, _ = generate_integer_weight(np.random.default_rng(0), (16, 256), GPTQ)
    part = parts.pop(part_name)
    parts |= {part_name: change_part(part)} if change_part else {}
    with pytest.raises(UserError, match=message):
        open_tensors(tmp_path, GPTQ, {f"w.{name}": part for name, part in parts.items()})["w.weight"].read_values()


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"w.weight": np.zeros((4, 32), np.int8)}, "has no tensor w.weight_scale"),
        ({"w.weight": np.zeros((4, 32), np.int8), "w.weight_scale": np.ones((3, 1), np.float32)}, "do not match"),
        ({"w.weight": np.zeros((4, 32), np.int8), "w.weight_scale": np.ones((0, 1), np.float32)}, "do not match"),
        ({"w.weight": np.zeros((4, 32), np.uint8), "w.weight_scale": np.ones(1, np.float32)}, "F8_E4M3, got U8"),
        ({"w.weight": np.full((4, 32), -1, np.int8), "w.weight_scale": np.ones(1, np.float32)}, "contains NaN"),
    ],
)
def test_rejects_inconsistent_fp8_tensors(tmp_path, tensors, message):
    with pytest.raises(UserError, match=message):
        open_tensors(tmp_path, FP8, tensors)["w.weight"].read_values()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [AWQ | {"group_size": 64}, ACT_ORDER, FP8], ids=["awq", "act-order", "fp8"])
def test_quantized_mixture_of_experts_matches_float_logits(device, tmp_path, settings):
    config = {"model_type": "mixtral", "vocab_size": 40, "hidden_size": 64, "intermediate_size": 64}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 2}
    config |= {"max_position_embeddings": 64, "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
    rng, layer = np.random.default_rng(0), "model.layers.0"
    shapes = {"model.embed_tokens": (40, 64), f"{layer}.block_sparse_moe.gate": (3, 64), "model.norm": (64,)}
    shapes |= {f"{layer}.input_layernorm": (64,), f"{layer}.post_attention_layernorm": (64,)}
    float_tensors = {f"{name}.weight": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    quantized_tensors = dict(float_tensors)
    modules = [f"{layer}.self_attn.{name}_proj" for name in "qkvo"]
    modules += [f"{layer}.block_sparse_moe.experts.{expert}.w{index}" for expert in range(3) for index in (1, 2, 3)]
    for module in modules:
        if settings is FP8:
            codes, scales, values = generate_fp8_weight(rng, (64, 64), (1, 1), (64, 64))
            parts = {"weight": codes, "weight_scale_inv": scales}
        else:
            parts, values = generate_integer_weight(rng, (64, 64), settings)
        float_tensors[f"{module}.weight"] = values
        quantized_tensors |= {f"{module}.{name}": part for name, part in parts.items()}
    token_ids = rng.integers(40, size=5).tolist()
    float_model = gpuplan.load(write_model_directory(tmp_path / "float", config, float_tensors), device="numpy")
    expected = float_model.logits(token_ids)
    directory = write_model_directory(tmp_path / "model", config | {"quantization_config": settings}, quantized_tensors)
    model = gpuplan.load(directory, device=device, precision="exact")
    np.testing.assert_allclose(model.logits(token_ids), expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    plan = compile_graph(model.create_workload().graph, load_profile("h100"))
    assert sum(buffer.format in QUANT_FORMATS for buffer in plan.buffers) == 7
