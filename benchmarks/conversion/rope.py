"""GGUF conversion of RoPE parameters."""

import math
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np

from specs.support.errors import UserError

SUPPORTED_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
# The converters of DeepSeek-V3 and Ministral 3 write these themselves.
MSCALE_KEYS = {"mscale", "mscale_all_dim", "llama_4_scaling_beta"}
MSCALE_ARCHITECTURES = ("deepseek2", "mistral3")


def add_rope(writer: gguf.GGUFWriter, config: Mapping[str, Any], head_dim: int) -> dict[str, np.ndarray]:
    """Add the RoPE metadata to `writer`, and return the parameters that GGUF stores as tensors."""
    top_level_keys = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    rope: dict[str, Any] = {"rope_theta": 1e4} | {key: config[key] for key in top_level_keys if key in config}
    parameters = config.get("rope_parameters") or {}
    rope |= parameters.get("full_attention", parameters) | (config.get("rope_scaling") or {})
    if local_base := parameters.get("sliding_attention", {}).get("rope_theta", config.get("rope_local_base_freq")):
        writer.add_rope_freq_base_swa(local_base)
    rotary_dim = int(head_dim * rope.get("partial_rotary_factor", 1))
    original_context_length = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    writer.add_rope_dimension_count(head_dim if rope.get("rope_type") == "proportional" else rotary_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    yarn_keys = SUPPORTED_YARN_KEYS | (MSCALE_KEYS if writer.arch in MSCALE_ARCHITECTURES else set())
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return {}
        case "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
            return {}
        case "yarn" if rope.keys() <= yarn_keys:
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(rope["factor"])
            writer.add_rope_scaling_orig_ctx_len(original_context_length)
            return {}
        case "proportional":
            is_rotated = np.arange(head_dim // 2) < rotary_dim // 2
            return {"rope_freqs.weight": np.where(is_rotated, 1, 1e30)}
        case "llama3":
            return {"rope_freqs.weight": _compute_llama3_divisors(rope, rotary_dim)}
        case "longrope" | "su":
            scaling_factor = max(1, rope.get("factor") or config["max_position_embeddings"] / original_context_length)
            attention_factor = rope.get("attention_factor") or math.sqrt(
                1 + math.log(scaling_factor, original_context_length)
            )
            writer.add_rope_scaling_orig_ctx_len(original_context_length)
            writer.add_rope_scaling_attn_factors(attention_factor)
            return {f"rope_factors_{kind}.weight": np.array(rope[f"{kind}_factor"]) for kind in ("long", "short")}
        case rope_type:
            raise UserError(f"Unsupported RoPE scaling for rope_type '{rope_type}'. Use llama.cpp's converter.")


def _compute_llama3_divisors(rope: Mapping[str, Any], rotary_dim: int) -> np.ndarray:
    """Return each frequency's divisor: 1 for high frequencies, `factor` for low ones, interpolated in between."""
    frequencies = rope["rope_theta"] ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    rotation_counts = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    unscaled_fraction = np.clip((rotation_counts - low) / (high - low), 0, 1)
    return np.asarray(1 / (unscaled_fraction + (1 - unscaled_fraction) / rope["factor"]))
