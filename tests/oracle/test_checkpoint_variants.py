"""Layouts of published checkpoints that neither transformers nor benchmarks.convert writes."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpuplan
from benchmarks.convert import convert_to_gguf
from benchmarks.support.gguf_metadata import add_hyperparameters
from specs.checkpoints.loader import open_checkpoint
from specs.support.errors import UserError
from tests.oracle.model_configs import CONFIGS, HUGGINGFACE_ONLY_CONFIGS
from tests.oracle.random_models import TOKEN_IDS, assert_relative_close, rewrite_config, save_random_model
from tests.support.files.gguf_files import open_gguf_writer
from tests.support.files.quantized_safetensors import generate_mxfp4_weight

ALL_CONFIGS = CONFIGS | HUGGINGFACE_ONLY_CONFIGS
UNUSED_VALUES = np.ones((4, 4), np.float32)
CONCATENATED_TENSORS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}


def compute_logits(source):
    return gpuplan.load(source, device="numpy", precision="exact").logits(TOKEN_IDS)


def add_vision_tensors(tensors, _metadata):
    tensors |= dict.fromkeys(["v.blk.0.attn_q.weight", "mm.input_projection.weight"], UNUSED_VALUES)


def concatenate_projections(tensors, metadata):
    for name, (first, second) in CONCATENATED_TENSORS.items():
        for layer in range(2):
            if (first_name := f"blk.{layer}.{first}.weight") in tensors:
                parts = [tensors.pop(first_name), tensors.pop(f"blk.{layer}.{second}.weight")]
                tensors[f"blk.{layer}.{name}.weight"] = np.concatenate(parts)
    metadata |= {"attention.recurrent_layers": [True, False], "full_attention_interval": 4}


def join_latent_matrices(tensors, metadata):
    for layer in range(2):
        k, v = (tensors.pop(f"blk.{layer}.attn_{name}_b.weight") for name in "kv")
        tensors[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate([k.swapaxes(1, 2), v], axis=1).reshape(-1, v.shape[2])
    metadata |= {key: metadata.pop(f"{key}_mla") for key in ("attention.key_length", "attention.value_length")}


def add_draft_layer(tensors, metadata):
    layer = metadata["block_count"]
    tensors |= dict.fromkeys([f"blk.{layer}.nextn.eh_proj.weight", f"blk.{layer}.attn_norm.weight"], UNUSED_VALUES)
    metadata |= {"block_count": layer + 1, "nextn_predict_layers": 1}


def add_unused_key_value_weights(tensors, _metadata):
    tensors |= {
        name.replace("blk.1.", "blk.3."): tensors[name] for name in tensors if re.match(r"blk.1.attn_[kv]", name)
    }


@pytest.mark.parametrize(
    ("config_name", "edit_checkpoint"),
    [
        *((name, add_vision_tensors) for name in ("gemma3", "gemma4-moe", "ministral3", "qwen3.5-moe")),
        *((name, concatenate_projections) for name in ("qwen3.5-moe", "qwen4-moe")),
        *((name, add_draft_layer) for name in ("glm-4.7-flash", "nemotron-h-moe", "qwen4-moe")),
        ("deepseek3", join_latent_matrices),
        ("gemma4-shared-caches", add_unused_key_value_weights),
    ],
)
def test_gguf_variant_matches_transformers(tmp_path, config_name, edit_checkpoint):
    expected = save_random_model(ALL_CONFIGS[config_name], tmp_path)
    convert_to_gguf(tmp_path, tmp_path / "model.gguf", f32=True)
    checkpoint = open_checkpoint(tmp_path / "model.gguf")
    prefix = f"{checkpoint.architecture}."
    metadata = {key.removeprefix(prefix): value for key, value in checkpoint.metadata.items() if key.startswith(prefix)}
    edit_checkpoint(tensors := {name: tensor.read_values() for name, tensor in checkpoint.tensors.items()}, metadata)
    with open_gguf_writer(tmp_path / "edited.gguf", checkpoint.architecture) as writer:
        add_hyperparameters(writer, metadata)
        for name, values in tensors.items():
            writer.add_tensor(name, values)
    assert_relative_close(compute_logits(tmp_path / "edited.gguf"), expected)


def test_only_a_draft_layer_may_follow_the_last_layer(tmp_path):
    expected = save_random_model(CONFIGS["deepseek3"], tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors") | {"model.layers.2.enorm.weight": UNUSED_VALUES}
    save_file(tensors, path)
    with pytest.raises(UserError, match=r"does not use the checkpoint's tensor model\.layers\.2"):
        compute_logits(tmp_path)
    save_file(tensors | {"model.layers.2.eh_proj.weight": UNUSED_VALUES}, path)
    assert_relative_close(compute_logits(tmp_path), expected)


def test_mxfp4_experts_match_their_float_values(tmp_path):
    save_random_model(CONFIGS["gpt-oss"], tmp_path)
    float_tensors, rng = load_file(path := tmp_path / "model.safetensors"), np.random.default_rng(0)
    packed_tensors = dict(float_tensors)
    for name in [name for name in float_tensors if name.endswith("_proj")]:
        blocks, scales, values = generate_mxfp4_weight(rng, packed_tensors.pop(name).swapaxes(1, 2).shape)
        float_tensors[name] = np.ascontiguousarray(values.swapaxes(1, 2), np.float32)
        packed_tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(float_tensors, path)
    expected = compute_logits(tmp_path)
    save_file(packed_tensors, path)
    rewrite_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_relative_close(compute_logits(tmp_path), expected)


@pytest.mark.parametrize(
    ("config_name", "config_overrides", "message"),
    [
        ("deepseek3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("lfm2", {"conv_bias": True}, "conv_bias is 'True'"),
        ("mistral3", {"is_causal": False}, "is_causal is 'False'"),
        ("nemotron-h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act is 'gelu'"),
        ("qwen4-moe", {"ple_layer_ids": [1]}, r"ple_layer_ids\.length is '1'"),
    ],
)
def test_rejects_unsupported_setting_by_name(tmp_path, config_name, config_overrides, message):
    save_random_model(ALL_CONFIGS[config_name], tmp_path)
    rewrite_config(tmp_path, **config_overrides)
    with pytest.raises(UserError, match=message):
        compute_logits(tmp_path)
