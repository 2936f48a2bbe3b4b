"""A checkpoint converted by mlx-lm produces the logits of the original, or a clear error."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import gpuplan
from specs.support.errors import UserError

TOKEN_IDS = np.random.default_rng(0).integers(40, size=12).tolist()
CONFIG = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "rms_norm_eps": 1e-6}
CONFIG |= {"num_attention_heads": 2, "head_dim": 16, "max_position_embeddings": 64, "tie_word_embeddings": True}
QWEN35_CONFIG = CONFIG | {"model_type": "qwen3_5", "layer_types": ["full_attention", "linear_attention"]}
QWEN35_CONFIG |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 4}
QWEN35_CONFIG |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
MOE_CONFIG = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}

ATTENTION = {f"self_attn.{name}_proj.weight": (32, 32) for name in "qkvo"}
HEAD_NORMS = {"self_attn.q_norm.weight": (16,), "self_attn.k_norm.weight": (16,)}
MLP = {"mlp.gate_proj.weight": (24, 32), "mlp.up_proj.weight": (24, 32), "mlp.down_proj.weight": (32, 24)}
MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def create_tensors(layers):
    shapes = {"embed_tokens.weight": (40, 32), "norm.weight": (32,)}
    norms = {"input_layernorm.weight": (32,), "post_attention_layernorm.weight": (32,)}
    for index, layer in enumerate(layers):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in (layer | norms).items()}
    rng = np.random.default_rng(0)
    return {f"model.{name}": rng.standard_normal(shape, np.float32) * 0.4 for name, shape in shapes.items()}


def create_qwen35_tensors(config):
    linear_attention_shapes = {
        "in_proj_qkv.weight": (32, 32),
        "in_proj_z.weight": (16, 32),
        "out_proj.weight": (32, 16),
    }
    linear_attention_shapes |= {
        "in_proj_a.weight": (2, 32),
        "in_proj_b.weight": (2, 32),
        "dt_bias": (2,),
        "A_log": (2,),
    }
    linear_attention_shapes |= {"conv1d.weight": (32, 1, config["linear_conv_kernel_dim"]), "norm.weight": (8,)}
    mixers = {
        "linear_attention": {f"linear_attn.{name}": shape for name, shape in linear_attention_shapes.items()},
        "full_attention": ATTENTION | HEAD_NORMS | {"self_attn.q_proj.weight": (64, 32)},
    }
    tensors = create_tensors([mixers[layer_type] | MLP for layer_type in config["layer_types"]])
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"][::-1]
    return tensors


def convert_qwen35(tensors):
    """Apply the conversion of `sanitize` in mlx-lm's qwen3_5.py."""
    converted_tensors = {}
    for name, values in tensors.items():
        if "conv1d" in name:
            values = values.swapaxes(1, 2)
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        converted_tensors[f"language_model.{name}"] = values
    return converted_tensors


def compute_logits(directory, config, tensors, file_format="pt", device="numpy"):
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    tensors = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    save_file(tensors, directory / "model.safetensors", {"format": file_format})
    return gpuplan.load(directory, device=device, precision="exact").logits(TOKEN_IDS)


def assert_same_logits(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [True, False])
def test_qwen35_matches_original_logits(device, tmp_path, is_tied):
    config = QWEN35_CONFIG | {"tie_word_embeddings": is_tied}
    tensors = create_qwen35_tensors(config)
    expected = compute_logits(tmp_path / "original", config, tensors)
    converted_tensors = convert_qwen35(tensors)
    assert_same_logits(compute_logits(tmp_path / "mlx", config, converted_tensors, "mlx", device), expected)
    assert_same_logits(compute_logits(tmp_path / "saved_again", config, converted_tensors), expected)
    assert_same_logits(compute_logits(tmp_path / "only_saved_by_mlx", config, tensors, "mlx"), expected)


@pytest.mark.parametrize("changes", [{"linear_conv_kernel_dim": 1}, {"layer_types": ["full_attention"] * 2}])
def test_rejects_qwen35_with_ambiguous_norms(tmp_path, changes):
    config = QWEN35_CONFIG | changes
    with pytest.raises(UserError, match="whether 1 was added to its norm weights"):
        compute_logits(tmp_path / "mlx", config, convert_qwen35(create_qwen35_tensors(config)), "mlx")


@pytest.mark.parametrize("layer", [0, 1])
def test_rejects_qwen35_with_mixed_conv_layouts(tmp_path, layer):
    config = QWEN35_CONFIG | {"layer_types": ["linear_attention"] * 2}
    tensors, name = create_qwen35_tensors(config), f"model.layers.{layer}.linear_attn.conv1d.weight"
    with pytest.raises(UserError, match=r"conv1d\.weight has shape"):
        compute_logits(tmp_path / "mixed", config, tensors | {name: tensors[name].swapaxes(1, 2)})


@pytest.mark.parametrize(("model_type", "block"), [("mixtral", "block_sparse_moe"), ("qwen3_moe", "mlp")])
def test_stacked_experts_match_original_logits(tmp_path, model_type, block):
    layer = ATTENTION | (HEAD_NORMS if model_type == "qwen3_moe" else {}) | {f"{block}.gate.weight": (3, 32)}
    layer |= {name.replace("mlp", f"{block}.switch_mlp"): (3, *shape) for name, shape in MLP.items()}
    stacked_tensors, original_tensors = create_tensors([layer] * 2), {}
    for name, values in stacked_tensors.items():
        if match := re.fullmatch(r"(.*)switch_mlp\.(\w+)\.weight", name):
            matrix = MIXTRAL_NAMES[match[2]] if model_type == "mixtral" else match[2]
            original_tensors |= {f"{match[1]}experts.{index}.{matrix}.weight": values[index] for index in range(3)}
        else:
            original_tensors[name] = values
    config = CONFIG | MOE_CONFIG | {"model_type": model_type}
    expected = compute_logits(tmp_path / "original", config, original_tensors)
    assert_same_logits(compute_logits(tmp_path / "mlx", config, stacked_tensors, "mlx"), expected)


LAYERS = {
    "llama": ATTENTION | MLP,
    "qwen2": ATTENTION | MLP | {f"self_attn.{name}_proj.bias": (32,) for name in "qkv"},
    "phi3": {"self_attn.qkv_proj.weight": (96, 32), "self_attn.o_proj.weight": (32, 32)}
    | {"mlp.gate_up_proj.weight": (48, 32), "mlp.down_proj.weight": (32, 24)},
    "mixtral": ATTENTION
    | {"block_sparse_moe.gate.weight": (3, 32)}
    | {name.replace("mlp", "block_sparse_moe.switch_mlp"): (3, *shape) for name, shape in MLP.items()},
}


@pytest.mark.parametrize("model_type", LAYERS)
def test_rope_traditional_rotates_adjacent_pairs(tmp_path, model_type):
    config, tensors = CONFIG | MOE_CONFIG | {"model_type": model_type}, create_tensors([LAYERS[model_type]] * 2)
    expected = compute_logits(tmp_path / "original", config, tensors)
    interleaved_rows = np.arange(64).reshape(4, 2, 8).swapaxes(1, 2).ravel()
    for name, values in tensors.items():
        if re.search(r"\.(q|k|qkv)_proj", name):
            values[:64] = values[interleaved_rows[: len(values)]]
    assert_same_logits(compute_logits(tmp_path / "mlx", config | {"rope_traditional": True}, tensors, "mlx"), expected)


def test_rejects_quantized_weights(tmp_path):
    tensors = create_tensors([LAYERS["llama"]] * 2) | {"model.embed_tokens.weight": np.zeros((40, 4), np.uint32)}
    with pytest.raises(UserError, match="quantized safetensors are not supported"):
        compute_logits(tmp_path / "mlx", CONFIG | {"model_type": "llama"}, tensors, "mlx")


def test_rejects_gpt2_with_transposed_matrices(tmp_path):
    with pytest.raises(UserError, match="mlx-lm has renamed and transposed its matrices"):
        compute_logits(tmp_path / "mlx", {"model_type": "gpt2"}, {"model.wte.weight": np.zeros((40, 32))}, "mlx")
