"""Reads a Hugging Face checkpoint's tensors, and gives them their GGUF names."""

import re
from collections import defaultdict
from collections.abc import Iterator

import gguf
import numpy as np

from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor
from specs.support.errors import UserError

NamedWeights = Iterator[tuple[str, np.ndarray]]

# Non-weight buffers in older checkpoints: causal masks, RoPE tables and position ids.
IGNORED_TENSOR_SUFFIXES = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq", ".position_ids")
# A layer's tensors that the gguf package maps incompletely or not at all, by the end of their names.
LAYER_TENSOR_NAMES = {
    "dt_bias": "ssm_dt.bias",
    "sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "experts.up_proj.weight": "ffn_up_exps.weight",
    "experts.down_proj.weight": "ffn_down_exps.weight",
    "experts.w1.weight": "ffn_gate_exps.weight",
    "experts.w2.weight": "ffn_down_exps.weight",
    "experts.w3.weight": "ffn_up_exps.weight",
}


def read_tensors(checkpoint: Checkpoint) -> NamedWeights:
    """Yield the name and values of each tensor. A layer's experts are stacked, under their name without an index."""
    tensors_by_stacked_name: dict[str, list[CheckpointTensor]] = defaultdict(list)
    for tensor in sorted(checkpoint.tensors.values(), key=lambda tensor: (len(tensor.name), tensor.name)):
        if not tensor.name.endswith(IGNORED_TENSOR_SUFFIXES):
            tensors_by_stacked_name[re.sub(r"(?<=\.experts)\.\d+", "", tensor.name)].append(tensor)
    for name, tensors in sorted(tensors_by_stacked_name.items()):
        is_stacked = name != tensors[0].name
        yield name, np.stack([expert.read_values() for expert in tensors]) if is_stacked else tensors[0].read_values()


def get_gguf_name(name: str, name_map: gguf.TensorNameMap) -> str:
    for suffix, gguf_suffix in LAYER_TENSOR_NAMES.items():
        if name.endswith(f".{suffix}") and (match := re.search(r"layers\.(\d+)\.", name)):
            return f"blk.{match[1]}.{gguf_suffix}"
    suffixes = (".weight", ".bias")
    if gguf_name := name_map.get_name(name, suffixes) or name_map.get_name(f"transformer.{name}", suffixes):
        return gguf_name
    raise UserError(f"Tensor '{name}' has no GGUF name mapping. Use llama.cpp's converter.")


def rename_tensors(checkpoint: Checkpoint, architecture: gguf.MODEL_ARCH, layer_count: int) -> NamedWeights:
    """Yield the GGUF name and values of each tensor, with experts stacked."""
    name_map = gguf.get_tensor_name_map(architecture, layer_count)
    return ((get_gguf_name(name, name_map), values) for name, values in read_tensors(checkpoint))
