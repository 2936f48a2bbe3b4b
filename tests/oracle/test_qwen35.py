"""Qwen3.5 against small random models: compared with transformers and, as GGUF, with llama.cpp."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import gpuplan
from benchmarks.conversion.qwen35 import DRAFT_TENSOR_NAMES
from benchmarks.convert import convert_to_gguf
from gpuplan.api import check_workloads, plan_check
from specs.support.errors import UserError
from tests.oracle.model_configs import MROPE_SETTINGS, YARN_SETTINGS, make_rope_parameters
from tests.oracle.random_models import (
    COMMON_CONFIG,
    TOKEN_IDS,
    assert_relative_close,
    assert_same_logits,
    compute_llama_cpp_logits,
    rewrite_config,
    save_tokenizer,
)
from tests.specs.checkpoints.test_mlx import convert_qwen35


def make_text_config(**config_overrides):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    linear_attention = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    linear_attention |= {
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "rope_parameters": make_rope_parameters("default", **MROPE_SETTINGS),
    }
    return transformers.Qwen3_5TextConfig(**COMMON_CONFIG | sizes | heads | linear_attention | config_overrides)


def save_random_qwen35(config, directory, model_class=transformers.Qwen3_5ForCausalLM):
    """Save a model and return its logits. The heads' decay rates range from immediate to negligible."""
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.randn_like(parameter) * 0.2 + name.endswith("linear_attn.norm.weight"))
            if name.endswith("dt_bias"):
                parameter += torch.linspace(-7, 1, len(parameter))
        model.save_pretrained(directory)
        return model(torch.tensor([TOKEN_IDS])).logits[0].numpy()


def add_draft_layer(directory):
    """Add the draft layer that published checkpoints have, which transformers neither loads nor saves."""
    tensors = load_file(directory / "model.safetensors")
    last_layer_tensors = {
        name.partition("layers.3.")[2]: values for name, values in tensors.items() if "layers.3." in name
    }
    tensors |= {f"mtp.layers.0.{name}": values for name, values in last_layer_tensors.items()}
    tensors |= {name: np.ones((64, 128) if ".fc." in name else 64, np.float32) for name in DRAFT_TENSOR_NAMES}
    save_file(tensors, directory / "model.safetensors")


def assert_huggingface_and_gguf_logits_match(directory, device, expected):
    assert_same_logits(directory, device, expected)
    save_tokenizer(directory)
    convert_to_gguf(directory, gguf_path := directory / "model.gguf", f32=True)
    assert_relative_close(assert_same_logits(gguf_path, device, expected), compute_llama_cpp_logits(gguf_path))


def test_multimodal_directory_and_gguf_match_transformers_and_llama_cpp(device, tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(
        text_config=make_text_config(tie_word_embeddings=True), vision_config=vision, tie_word_embeddings=True
    )
    expected = save_random_qwen35(config, tmp_path, transformers.Qwen3_5ForConditionalGeneration)
    add_draft_layer(tmp_path)
    assert_huggingface_and_gguf_logits_match(tmp_path, device, expected)


@pytest.mark.parametrize("is_tied", [True, False])
def test_mlx_conversion_matches_transformers(device, tmp_path, is_tied):
    expected = save_random_qwen35(make_text_config(tie_word_embeddings=is_tied), tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    mlx_tensors = convert_qwen35({name.replace("language_model.", ""): values for name, values in tensors.items()})
    save_file({name: np.ascontiguousarray(values) for name, values in mlx_tensors.items()}, path, {"format": "mlx"})
    assert_same_logits(tmp_path, device, expected)


def test_text_directory_and_gguf_match_with_yarn(device, tmp_path):
    config = make_text_config(
        rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS, **MROPE_SETTINGS),
        num_hidden_layers=3,
        full_attention_interval=2,
    )
    assert_huggingface_and_gguf_logits_match(tmp_path, device, save_random_qwen35(config, tmp_path))


def test_config_that_gguf_cannot_store_matches_transformers(minimal_device, tmp_path):
    sizes = {"linear_key_head_dim": 10, "linear_value_head_dim": 24, "linear_conv_kernel_dim": 3}
    config = make_text_config(**sizes, linear_num_value_heads=2, num_hidden_layers=2)
    config.layer_types = ["full_attention", "linear_attention"]
    assert_same_logits(tmp_path, minimal_device, save_random_qwen35(config, tmp_path))


@pytest.mark.parametrize("token_count", [1, 20])
def test_check_passes_at_the_default_precision(device, tmp_path, token_count):
    save_random_qwen35(make_text_config(), tmp_path)
    model = gpuplan.load(tmp_path, device=device)
    result = plan_check.check_plan(model, check_workloads.create_check_workload(model, tokens=token_count))
    assert result.mismatch is None, result


def test_rejects_tensor_with_wrong_shape(tmp_path):
    save_random_qwen35(make_text_config(), tmp_path)
    rewrite_config(tmp_path, linear_conv_kernel_dim=3)
    with pytest.raises(UserError, match=r"conv1d\.weight has shape"):
        gpuplan.load(tmp_path, device="numpy").logits(TOKEN_IDS)
