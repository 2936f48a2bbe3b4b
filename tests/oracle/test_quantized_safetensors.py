"""FP8 and MXFP4 tensors against the decoders of the libraries that write them."""

import json

import numpy as np
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specs.checkpoints.loader import open_checkpoint

FINITE_FP8_CODES = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)


def read_only_tensor(directory, settings, tensors):
    (directory / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    save_file(tensors, directory / "model.safetensors")
    (tensor,) = open_checkpoint(directory).tensors.values()
    return tensor.read_values()


def generate_fp8_codes(*shape):
    torch.manual_seed(0)
    return FINITE_FP8_CODES[torch.randint(len(FINITE_FP8_CODES), shape)].view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("shape", "scale_shape", "scale_dtype"),
    [
        ((8, 128), (), torch.bfloat16),
        ((256, 384), (2, 3), torch.float32),
        ((2, 128, 256), (2, 1, 2), torch.bfloat16),
        ((8, 128), (8, 4), torch.uint8),
    ],
)
def test_fp8_matches_transformers(tmp_path, shape, scale_shape, scale_dtype):
    codes, scales = generate_fp8_codes(*shape), (100 + 30 * torch.rand(scale_shape)).to(scale_dtype)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    actual = read_only_tensor(tmp_path, settings, {"w.weight": codes, "w.weight_scale_inv": scales})
    np.testing.assert_array_equal(actual, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32))


@pytest.mark.parametrize(
    ("scheme", "scale_shape"),
    [
        ({"strategy": "tensor"}, (1,)),
        ({"strategy": "channel"}, (200, 1)),
        ({"strategy": "block", "block_structure": [128, 64]}, (2, 3)),
    ],
)
def test_fp8_matches_compressed_tensors(tmp_path, scheme, scale_shape):
    codes, scales = generate_fp8_codes(200, 192), torch.rand(scale_shape)
    scheme = scheme | {"num_bits": 8, "type": "float"}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings["config_groups"] = {"group_0": {"weights": scheme}}
    actual = read_only_tensor(tmp_path, settings, {"w.weight": codes, "w.weight_scale": scales})
    np.testing.assert_array_equal(actual, dequantize(codes, scales, args=QuantizationArgs(**scheme)))


def test_mxfp4_matches_transformers(tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 10, 2), dtype=torch.uint8)
    actual = read_only_tensor(tmp_path, {"quant_method": "mxfp4"}, {"w_blocks": blocks, "w_scales": scales})
    np.testing.assert_array_equal(actual, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT)
