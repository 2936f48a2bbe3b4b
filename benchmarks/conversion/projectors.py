"""GGUF conversion of vision towers, to the `mmproj` files of llama.cpp."""

import math
import re
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np

from benchmarks.conversion.decoders import Config
from benchmarks.conversion.tensors import NamedWeights, get_gguf_name, read_tensors
from benchmarks.support.gguf_metadata import add_hyperparameters
from specs.checkpoints.checkpoint import Checkpoint

TOWER_TENSOR_PATTERN = re.compile(
    r"vision_model\.|vision_tower\.|visual\.|connector\.|modal_projector\.|embed_vision\."
)
# Patterns that turn a tensor's name into GGUF's, or into one that the gguf package maps.
NAME_REPLACEMENTS = {
    r"^vision_tower\.(vision_model\.)?": "model.vision_model.",
    r"^model\.vision_tower\.encoder\.": "vision_model.model.",
    r"^model\.(?=visual)": "",
    r"\.linear\.weight$|(?<=projection)_weight$|(?<=embedding_table)$": ".weight",
    r"^visual\.merger\.norm": "v.post_ln",
    r"^visual\.merger\.linear_fc1": "mm.0",
    r"^visual\.merger\.linear_fc2": "mm.2",
    r"^visual\.patch_embed\.proj": "v.patch_embd",
    r"^model\.vision_tower\.(?=std_)": "v.",
}
LIMIT_SUFFIX_PATTERN = re.compile(r"\.(input|output)_(min|max)$")


def convert_projector(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> NamedWeights:
    """Add the hyperparameters to `writer`, and yield the GGUF name and values of each of the tower's tensors."""
    config, tower, preprocessor = (metadata := checkpoint.metadata), metadata["vision_config"], metadata["preprocessor"]
    layer_count = tower.get("depth") or tower["num_hidden_layers"]
    writer.add_type(gguf.GGUFType.MMPROJ)
    common_values = {
        "has_vision_encoder": True,
        "use_gelu": True,
        "vision.projection_dim": config["text_config"]["hidden_size"],
        "vision.image_size": tower.get("image_size"),
        "vision.patch_size": tower["patch_size"],
        "vision.embedding_length": tower["hidden_size"],
        "vision.feed_forward_length": tower["intermediate_size"],
        "vision.block_count": layer_count,
        "vision.attention.head_count": tower.get("num_heads") or tower["num_attention_heads"],
        "vision.attention.layer_norm_epsilon": tower.get("layer_norm_eps", 1e-6),
        **{f"vision.{key}": list(map(float, preprocessor[key])) for key in ("image_mean", "image_std")},
    }
    add_hyperparameters(writer, common_values | PROJECTOR_FAMILIES[checkpoint.architecture](config))
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layer_count)
    for name, values in read_tensors(checkpoint):
        if TOWER_TENSOR_PATTERN.search(name) and ".head." not in name:
            yield from _convert_tensor(_rename_tensor(name, name_map, tower), values, tower)


def _rename_tensor(name: str, name_map: gguf.TensorNameMap, tower: Config) -> str:
    if match := re.search(r"deepstack_merger_list\.(\d+)\.(?:linear_)?(.+)", name):
        return f"v.deepstack.{tower['deepstack_visual_indexes'][int(match[1])]}.{match[2]}"
    for pattern, replacement in NAME_REPLACEMENTS.items():
        name = re.sub(pattern, replacement, name)
    if match := LIMIT_SUFFIX_PATTERN.search(name):
        return get_gguf_name(name[: match.start()], name_map) + match[0]
    return name if name.startswith(("v.", "mm.")) else get_gguf_name(name, name_map)


def _convert_tensor(name: str, values: np.ndarray, tower: Config) -> NamedWeights:
    if name == "v.patch_embd.weight" and values.ndim == 5:  # a filter for each of two frames
        yield from ((name, values[:, :, 0]), (f"{name}.1", values[:, :, 1]))
    elif name == "v.patch_embd.weight" and values.ndim == 2:  # a matrix over channels-last patches
        yield name, values.reshape(len(values), tower["patch_size"], tower["patch_size"], 3).transpose(0, 3, 1, 2)
    else:
        yield name, values + 1 if name == "mm.soft_emb_norm.weight" else np.atleast_1d(values)


def _get_idefics3_hyperparameters(config: Config) -> dict[str, Any]:
    return {
        "projector_type": "idefics3",
        "vision.projector.scale_factor": config["scale_factor"],
        "vision.preproc_image_size": config["preprocessor"]["size"]["longest_edge"],
    }


def _get_gemma3_hyperparameters(config: Config) -> dict[str, Any]:
    tower, token_side = config["vision_config"], math.isqrt(config["mm_tokens_per_image"])
    return {
        "projector_type": "gemma3",
        "vision.projector.scale_factor": tower["image_size"] // tower["patch_size"] // token_side,
    }


def _get_qwen_hyperparameters(config: Config) -> dict[str, Any]:
    tower = config["vision_config"]
    deepstack_layers = tower.get("deepstack_visual_indexes", ())
    return {
        "projector_type": "qwen3vl_merger",
        "vision.image_size": math.isqrt(tower["num_position_embeddings"]) * tower["patch_size"],
        "vision.spatial_merge_size": tower["spatial_merge_size"],
        "vision.is_deepstack_layers": [index in deepstack_layers for index in range(tower["depth"])],
        "vision.image_min_pixels": config["preprocessor"]["size"]["shortest_edge"],
        "vision.image_max_pixels": config["preprocessor"]["size"]["longest_edge"],
    }


# The hyperparameters that each model_type adds or replaces.
PROJECTOR_FAMILIES: dict[str, Callable[[Config], dict[str, Any]]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), _get_idefics3_hyperparameters),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _get_qwen_hyperparameters),
    "gemma3": _get_gemma3_hyperparameters,
    "gemma4": lambda _: {"vision.projector_type": "gemma4v", "vision.image_size": 224},
}
