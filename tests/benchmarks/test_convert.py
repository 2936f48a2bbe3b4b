import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.convert import convert_to_gguf
from specs.checkpoints.loader import open_checkpoint
from specs.support.errors import UserError

LLAMA_CONFIG = {
    "model_type": "llama",
    "vocab_size": 4,
    "hidden_size": 12,
    "intermediate_size": 4,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
}
GPT2_CONFIG = {"model_type": "gpt2", "vocab_size": 4, "n_positions": 4, "n_layer": 1, "n_embd": 2, "n_head": 1}
ROWS = np.arange(12, dtype=np.float32)[:, None].repeat(2, axis=1)


def convert_tensors(directory, config, tensors):
    (directory / "config.json").write_text(json.dumps(config))
    save_file(tensors, directory / "model.safetensors")
    convert_to_gguf(directory, directory / "out.gguf")
    return open_checkpoint(directory / "out.gguf").tensors


def test_llama_interleaves_each_head_of_q_and_k_only(tmp_path):
    tensors = convert_tensors(
        tmp_path, LLAMA_CONFIG, {f"model.layers.0.self_attn.{projection}_proj.weight": ROWS for projection in "qkv"}
    )
    order = {
        projection: tensors[f"blk.0.attn_{projection}.weight"].read_values()[:, 0].tolist() for projection in "qkv"
    }
    assert order["q"] == order["k"] == [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]
    assert order["v"] == list(range(12))


def test_llama3_scaling_divides_only_low_frequencies(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    config = LLAMA_CONFIG | {"rope_scaling": scaling | {"original_max_position_embeddings": 256}}
    high_frequency_divisor, mid_frequency_divisor, low_frequency_divisor = convert_tensors(tmp_path, config, {})[
        "rope_freqs.weight"
    ].read_values()
    assert high_frequency_divisor == 1 < mid_frequency_divisor < low_frequency_divisor == 8


def test_gpt2_transposes_matmul_weights_and_drops_masks(tmp_path):
    names = ["wte.weight", "h.0.mlp.c_fc.weight", "h.0.attn.bias"]
    tensors = convert_tensors(tmp_path, GPT2_CONFIG | {"layer_norm_epsilon": 1e-5}, dict.fromkeys(names, ROWS))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    assert shapes == {"token_embd.weight": (12, 2), "blk.0.ffn_up.weight": (2, 12)}


@pytest.mark.parametrize(
    ("config_overrides", "tensors", "message"),
    [
        ({"model_type": "mamba"}, {}, "gpt2, .*llama"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, {}, "dynamic"),
        ({"model_type": "qwen2", "use_sliding_window": True}, {}, "use_sliding_window"),
        ({"model_type": "gemma3_text", "query_pre_attn_scalar": 7}, {}, "query_pre_attn_scalar"),
        ({}, {"unknown_tensor.weight": ROWS}, "unknown_tensor"),
    ],
)
def test_error_names_the_unsupported_setting_or_tensor(tmp_path, config_overrides, tensors, message):
    with pytest.raises(UserError, match=message):
        convert_tensors(tmp_path, LLAMA_CONFIG | config_overrides, tensors)
