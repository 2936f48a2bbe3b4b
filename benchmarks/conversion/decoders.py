"""GGUF conversion of Llama-style decoders: the common hyperparameters, and what each family adds or changes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import MODEL_ARCH as Arch

from benchmarks.conversion.rope import add_rope
from benchmarks.conversion.tensors import NamedWeights, rename_tensors
from benchmarks.support.gguf_metadata import add_hyperparameters
from specs.checkpoints.checkpoint import Checkpoint
from specs.support.errors import UserError
from specs.support.integers import round_up

Config = Mapping[str, Any]
Hyperparameters = dict[str, Any]

# The config keys of each GGUF key, of which the first one present is used.
CONFIG_KEYS = {
    "context_length": ["max_position_embeddings"],
    "block_count": ["num_hidden_layers"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads", "num_attention_heads"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps", "norm_eps", "layer_norm_epsilon"],
    "attn_logit_softcapping": ["attn_logit_softcapping"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "expert_count": ["num_local_experts", "num_experts", "n_routed_experts"],
    "expert_used_count": ["num_experts_per_tok", "top_k_experts"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_count": ["n_shared_experts"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"],
    "expert_group_count": ["n_group"],
    "expert_group_used_count": ["topk_group"],
    "expert_weights_scale": ["routed_scaling_factor"],
    "expert_weights_norm": ["norm_topk_prob"],
    "leading_dense_block_count": ["first_k_dense_replace", "num_dense_layers"],
}
SIGMOID_GATING = {"expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID.value}


def _keep_tensor(name: str, values: np.ndarray, _config: Config) -> NamedWeights:
    yield name, values


class Family(NamedTuple):
    architecture: Arch
    get_hyperparameters: Callable[[Config], Hyperparameters] = lambda _: {}  # overrides of the common values
    convert_tensor: Callable[[str, np.ndarray, Config], NamedWeights] = _keep_tensor  # takes the GGUF name


def convert_decoder(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> NamedWeights:
    """Add the hyperparameters to `writer`, and yield the GGUF name and values of each tensor."""
    config, family = checkpoint.metadata, FAMILIES[checkpoint.architecture]
    require_values(config, use_sliding_window=False, norm_topk_prob=True)
    hyperparameters = get_common_hyperparameters(config) | family.get_hyperparameters(config)
    add_hyperparameters(writer, hyperparameters)
    yield from add_rope(
        writer, config, config.get("qk_rope_head_dim") or hyperparameters["attention.key_length"]
    ).items()
    for name, values in rename_tensors(checkpoint, family.architecture, hyperparameters["block_count"]):
        yield from family.convert_tensor(name, values, config)


def get_common_hyperparameters(config: Config) -> Hyperparameters:
    values = {
        gguf_key: next((config[key] for key in keys if config.get(key) is not None), None)
        for gguf_key, keys in CONFIG_KEYS.items()
    }
    return values | dict.fromkeys(("attention.key_length", "attention.value_length"), _get_head_dim(config))


def _get_head_dim(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def require_values(config: Config, **required_values: object) -> None:
    """Reject config values that differ from those llama.cpp hard-codes, which would silently change the model."""
    for key, required_value in required_values.items():
        if config.get(key, required_value) != required_value:
            raise UserError(
                f"GGUF requires {key}={required_value!r}, got {config[key]!r}. Run the Hugging Face directory instead."
            )


def _get_window(config: Config) -> Hyperparameters:
    return {"attention.sliding_window": config.get("sliding_window") or None}


def _get_periodic_window(config: Config, period: int) -> Hyperparameters:
    layers = range(1, config["num_hidden_layers"] + 1)
    layer_types = ["sliding_attention" if layer % period else "full_attention" for layer in layers]
    require_values(config, sliding_window_pattern=period, layer_types=layer_types)
    return _get_window(config)


def _interleave_rotary_rows(name: str, values: np.ndarray, config: Config) -> NamedWeights:
    """Reorder each head's rows for RoPE: Hugging Face pairs i with i + head_dim / 2, llama.cpp adjacent rows."""
    if ".attn_q." in name or ".attn_k." in name:
        halves = values.reshape(-1, 2, _get_head_dim(config) // 2, *values.shape[1:])
        values = halves.swapaxes(1, 2).reshape(values.shape)
    yield name, values


def _get_ministral3_hyperparameters(config: Config) -> Hyperparameters:
    return {
        "rope.scaling.yarn_log_multiplier": config["rope_parameters"]["mscale_all_dim"],
        "attention.temperature_scale": config["rope_parameters"]["llama_4_scaling_beta"],
    }


def _get_gemma_hyperparameters(config: Config) -> Hyperparameters:
    period, largest_layer_count = (2, 46) if config["model_type"] == "gemma2" else (6, 62)
    is_largest = config["num_hidden_layers"] == largest_layer_count
    query_scalar = config["hidden_size"] // config["num_attention_heads"] if is_largest else _get_head_dim(config)
    require_values(config, query_pre_attn_scalar=query_scalar)
    return _get_periodic_window(config, period)


def _offset_norm_weight(name: str, values: np.ndarray, _config: Config) -> NamedWeights:
    yield name, values + 1 if name.endswith("norm.weight") else values


def _get_gemma4_global_config(config: Config) -> Config:
    """Return `config` with the head size and KV head count of its full-attention layers."""
    overrides = {"head_dim": config.get("global_head_dim")}
    if config["attention_k_eq_v"] and config.get("num_global_key_value_heads"):
        overrides["num_key_value_heads"] = config["num_global_key_value_heads"]
    return {**config, **next(iter(config.get("per_layer_config", {}).values()), overrides)}


def _get_gemma4_hyperparameters(config: Config) -> Hyperparameters:
    global_config, layer_count = _get_gemma4_global_config(config), config["num_hidden_layers"]
    is_local = [layer_type == "sliding_attention" for layer_type in config["layer_types"]]
    wide_layer_count = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    return _get_window(config) | {
        "feed_forward_length": [
            config["intermediate_size"] * (1 + (layer >= layer_count - wide_layer_count))
            for layer in range(layer_count)
        ],
        "attention.head_count_kv": [
            (config if is_local_layer else global_config)["num_key_value_heads"] for is_local_layer in is_local
        ],
        "attention.sliding_window_pattern": is_local,
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        **dict.fromkeys(("attention.key_length", "attention.value_length"), global_config["head_dim"]),
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), config["head_dim"]
        ),
    }


def _get_gpt_oss_hyperparameters(config: Config) -> Hyperparameters:
    require_values(config, swiglu_alpha=1.702, swiglu_limit=7)
    return _get_periodic_window(config, 2) | {"expert_feed_forward_length": config["intermediate_size"]}


def _convert_gpt_oss_tensor(name: str, values: np.ndarray, _config: Config) -> NamedWeights:
    if name.endswith("_exps.weight"):
        values = values.swapaxes(1, 2)
    if "gate_up" in name:
        yield name.replace("gate_up", "gate"), values[:, ::2]
        yield name.replace("gate_up", "up"), values[:, 1::2]
    else:
        yield name, values


def _get_deepseek_hyperparameters(config: Config) -> Hyperparameters:
    require_values(config, rope_interleave=True)
    rope_size, mscale = config["qk_rope_head_dim"], config["rope_parameters"].get("mscale_all_dim")
    return SIGMOID_GATING | {
        "leading_dense_block_count": config.get("first_k_dense_replace", 1),
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length": config["kv_lora_rank"] + rope_size,
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + rope_size,
        "attention.value_length_mla": config["v_head_dim"],
        "rope.scaling.yarn_log_multiplier": mscale and 0.1 * mscale,
    }


def _convert_deepseek_tensor(name: str, values: np.ndarray, config: Config) -> NamedWeights:
    if ".attn_kv_b." in name:
        matrices = values.reshape(config["num_attention_heads"], -1, config["kv_lora_rank"])
        yield name.replace("kv_b", "k_b"), matrices[:, : config["qk_nope_head_dim"]].swapaxes(1, 2)
        yield name.replace("kv_b", "v_b"), matrices[:, config["qk_nope_head_dim"] :]
    else:
        yield name, values


def _list_kv_head_counts(config: Config, layer_types: list[str]) -> list[int]:
    return [config["num_key_value_heads"] * (layer_type == "full_attention") for layer_type in layer_types]


def _get_nemotron_hyperparameters(config: Config) -> Hyperparameters:
    layer_types = config["layers_block_type"]
    sizes = {"mlp": config["intermediate_size"], "moe": config["moe_intermediate_size"]}
    return ({} if "moe" in layer_types else {key: None for key in CONFIG_KEYS if key.startswith("expert")}) | {
        "block_count": len(layer_types),
        "feed_forward_length": [sizes.get(layer_type, 0) for layer_type in layer_types],
        "attention.head_count_kv": _list_kv_head_counts(config, layer_types),
        "moe_latent_size": config["moe_latent_size"],
        "ssm.conv_kernel": config["conv_kernel"],
        "ssm.state_size": config["ssm_state_size"],
        "ssm.group_count": config["n_groups"],
        "ssm.time_step_rank": config["mamba_num_heads"],
        "ssm.inner_size": config["mamba_num_heads"] * config["mamba_head_dim"],
    }


def _convert_nemotron_tensor(name: str, values: np.ndarray, config: Config) -> NamedWeights:
    match name.split(".", 2)[-1]:
        case "ssm_a":
            values = -np.exp(values)[:, None]
        case "ssm_d":
            values = values[:, None]
        case "ssm_conv1d.weight":
            values = values[:, 0]
        case "ssm_norm.weight":
            values = values.reshape(config["n_groups"], -1)
    yield name, values


def _get_qwen3_vl_hyperparameters(config: Config) -> Hyperparameters:
    return {
        "rope.dimension_sections": [*config["rope_parameters"]["mrope_section"], 0],
        "n_deepstack_layers": len(config["vision_config"]["deepstack_visual_indexes"]),
    }


def _split_fused_experts(name: str, values: np.ndarray, _config: Config) -> NamedWeights:
    if "gate_up" in name:
        yield from zip((name.replace("gate_up", part) for part in ("gate", "up")), np.split(values, 2, 1), strict=True)
    else:
        yield name, values


def _get_lfm2_hyperparameters(config: Config) -> Hyperparameters:
    size = config["intermediate_size"]
    if config.get("block_auto_adjust_ff_dim"):
        size = round_up(int(config["block_ffn_dim_multiplier"] * (2 * size // 3)), config["block_multiple_of"])
    return (SIGMOID_GATING if "num_experts" in config else {}) | {
        "feed_forward_length": size,
        "attention.head_count_kv": _list_kv_head_counts(config, config["layer_types"]),
        "shortconv.l_cache": config["conv_L_cache"],
    }


def _convert_lfm2_tensor(name: str, values: np.ndarray, _config: Config) -> NamedWeights:
    yield name, values[:, 0] if name.endswith("shortconv.conv.weight") else values


_LLAMA = Family(Arch.LLAMA, _get_window, _interleave_rotary_rows)
_DEEPSEEK = Family(Arch.DEEPSEEK2, _get_deepseek_hyperparameters, _convert_deepseek_tensor)
FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "gemma2": Family(Arch.GEMMA2, _get_gemma_hyperparameters, _offset_norm_weight),
    "gemma3_text": Family(Arch.GEMMA3, _get_gemma_hyperparameters, _offset_norm_weight),
    "gemma4_text": Family(Arch.GEMMA4, _get_gemma4_hyperparameters),
    "glm4_moe_lite": _DEEPSEEK,
    "gpt_oss": Family(Arch.GPT_OSS, _get_gpt_oss_hyperparameters, _convert_gpt_oss_tensor),
    "lfm2": Family(Arch.LFM2, _get_lfm2_hyperparameters, _convert_lfm2_tensor),
    "lfm2_moe": Family(Arch.LFM2MOE, _get_lfm2_hyperparameters, _convert_lfm2_tensor),
    "llama": _LLAMA,
    "ministral3": Family(Arch.MISTRAL3, _get_ministral3_hyperparameters, _interleave_rotary_rows),
    "mistral": _LLAMA,
    "mixtral": _LLAMA,
    "nemotron_h": Family(Arch.NEMOTRON_H, _get_nemotron_hyperparameters, _convert_nemotron_tensor),
    "nemotron_h_moe": Family(Arch.NEMOTRON_H_MOE, _get_nemotron_hyperparameters, _convert_nemotron_tensor),
    "olmo2": Family(Arch.OLMO2),
    "phi3": Family(Arch.PHI3, _get_window),
    "qwen2": Family(Arch.QWEN2),
    "qwen3": Family(Arch.QWEN3),
    "qwen3_moe": Family(Arch.QWEN3MOE),
    "qwen3_vl_text": Family(Arch.QWEN3VL, _get_qwen3_vl_hyperparameters),
    "qwen3_vl_moe_text": Family(Arch.QWEN3VLMOE, _get_qwen3_vl_hyperparameters, _split_fused_experts),
}
