"""GGUF conversion of Qwen3.5 and Qwen4."""

import re
from collections.abc import Mapping
from functools import reduce
from typing import Any

import gguf
import numpy as np

from benchmarks.conversion.decoders import get_common_hyperparameters, require_values
from benchmarks.conversion.rope import add_rope
from benchmarks.conversion.tensors import NamedWeights, get_gguf_name, read_tensors
from benchmarks.support.gguf_metadata import add_hyperparameters
from specs.checkpoints.checkpoint import Checkpoint
from specs.support.errors import UserError

QWEN_ARCHITECTURE_NAMES = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), "qwen35"),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), "qwen35moe"),
    **dict.fromkeys(("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"), "qwen4exp"),
}
# The gguf package does not know Qwen4. These turn its tensor names into GGUF's.
QWEN4_NAME_REPLACEMENTS = {
    "model.layers.": "blk.",
    "model.hyper_connection_mixer.": "output_hc_",
    "attn_hyper_connection.": "hc_attn_",
    "mlp_hyper_connection.": "hc_ffn_",
    "_hc_norm": "_norm",
    "input_mix_weight_": "",
    "block_inject_weight": "inject",
    "self_attn.indexer.": "indexer.",
    "_layernorm": "_norm",
}
# GGUF names of the tensors that connect the multi-token prediction (draft) layer to the model.
DRAFT_TENSOR_NAMES = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}


def convert_qwen35(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> NamedWeights:
    """Add the hyperparameters to `writer`, and yield the GGUF name and values of each tensor."""
    config = checkpoint.metadata
    layer_count, draft_layer_count = config["num_hidden_layers"], int("mtp.fc.weight" in checkpoint.tensors)
    _add_hyperparameters(writer, config, draft_layer_count)
    # For text, the three multimodal RoPE positions are equal, so the sections have no effect.
    rope = {key: value for key, value in config["rope_parameters"].items() if not key.startswith("mrope_")}
    rotary_dim = int(config["head_dim"] * rope.pop("partial_rotary_factor", 0.25))
    rope_config = {"max_position_embeddings": config["max_position_embeddings"], "rope_parameters": rope}
    yield from add_rope(writer, rope_config, rotary_dim).items()
    architecture = gguf.MODEL_ARCH.QWEN35MOE if "num_experts" in config else gguf.MODEL_ARCH.QWEN35
    name_map = gguf.get_tensor_name_map(architecture, layer_count + draft_layer_count)
    for source_name, values in read_tensors(checkpoint):
        name = source_name.replace("language_model.", "").replace("mtp.layers.0", f"model.layers.{layer_count}")
        if name in DRAFT_TENSOR_NAMES:
            gguf_name = f"blk.{layer_count}.nextn.{DRAFT_TENSOR_NAMES[name]}.weight"
        elif "hyper_connection" in name or ".indexer." in name:
            gguf_name = reduce(lambda text, pair: text.replace(*pair), QWEN4_NAME_REPLACEMENTS.items(), name)
        else:
            gguf_name = get_gguf_name(name, name_map)
        if match := re.search(r"linear_attn\.(\w+)", name):
            yield gguf_name, _convert_delta_net_tensor(match[1], values, config)
        elif "index_qk_proj" in name:
            yield gguf_name.replace("index_qk", "q"), values[: -config["indexer_head_dim"]]
            yield gguf_name.replace("index_qk", "k"), values[-config["indexer_head_dim"] :]
        else:
            yield gguf_name, values + 1 if gguf_name.endswith("norm.weight") else values


def _add_hyperparameters(writer: gguf.GGUFWriter, config: Mapping[str, Any], draft_layer_count: int) -> None:
    is_full_attention = [layer_type != "linear_attention" for layer_type in config["layer_types"]]
    full_attention_interval = [*is_full_attention, True].index(True) + 1
    if is_full_attention != [(index + 1) % full_attention_interval == 0 for index in range(len(is_full_attention))]:
        raise UserError(
            f"GGUF requires full_attention at a fixed interval in layer_types, got {config['layer_types']}. "
            "Run the Hugging Face directory instead."
        )
    writer.add_full_attention_interval(full_attention_interval)
    if draft_layer_count:
        writer.add_nextn_predict_layers(draft_layer_count)
    block_count = config["num_hidden_layers"] + draft_layer_count
    add_hyperparameters(writer, get_common_hyperparameters(config) | {"block_count": block_count})
    if "hc_count" in config:
        _add_qwen4_hyperparameters(writer, config, is_full_attention + [True] * draft_layer_count)
    writer.add_rope_dimension_sections([*config["rope_parameters"].get("mrope_section", [11, 11, 10]), 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _add_qwen4_hyperparameters(writer: gguf.GGUFWriter, config: Mapping[str, Any], is_attention: list[bool]) -> None:
    require_values(config, output_gate_type="sigmoid")
    values = {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "attention.compress_ratios": [
            config["indexer_compress_ratio"] * has_attention for has_attention in is_attention
        ],
    }
    add_hyperparameters(writer, values)


def _convert_delta_net_tensor(tensor_name: str, values: np.ndarray, config: Mapping[str, Any]) -> np.ndarray:
    """Convert the Gated DeltaNet tensor `tensor_name` to llama.cpp's layout."""
    key_head_count, value_head_count = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def interleave_heads(rows: np.ndarray) -> np.ndarray:
        """Reorder value heads from grouped by key head to interleaved across the groups."""
        return rows.reshape(key_head_count, value_head_count // key_head_count, -1).swapaxes(0, 1).reshape(rows.shape)

    match tensor_name:
        case "in_proj_qkv" | "conv1d":
            q_and_k, v = np.split(values.reshape(len(values), -1), [2 * key_head_count * config["linear_key_head_dim"]])
            return np.concatenate([q_and_k, interleave_heads(v)])
        case "A_log":
            return interleave_heads(-np.exp(values))
        case "out_proj":
            return interleave_heads(values.T).T
        case "norm":
            return values
    return interleave_heads(values)
