"""The GGUF hyperparameters and tensor shapes of a model, given its architecture and sizes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Shapes = dict[str, tuple[int, ...]]

# These are equal in all published models of their families.
DELTA_NET_HEAD_DIM = 128
DELTA_NET_KEY_HEAD_COUNT = 16
DELTA_NET_CONV_SIZE = 4
QWEN35_ATTENTION_INTERVAL = 4
GEMMA4_GLOBAL_INTERVAL = 6


@dataclass(frozen=True)
class ModelShape:
    architecture: str
    layer_count: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    kv_head_count: int
    head_dim: int
    vocab_size: int
    has_tied_embeddings: bool
    expert_count: int = 0  # if nonzero, `intermediate_size` is per expert
    experts_per_token: int = 0
    sliding_window: int = 0
    rotary_dim: int = 0  # dimensions per head that RoPE rotates; 0 means all
    dense_size: int = 0  # the intermediate size of the dense layer or shared expert beside the routed experts
    delta_net_head_count: int = 0  # value heads
    global_kv_head_count: int = 0  # if nonzero, Gemma 4's global layers have this many, and no V matrix
    shared_kv_layer_count: int = 0  # the last layers, which reuse earlier KV caches
    per_layer_size: int = 0  # of the embedding that each layer adds


def get_hyperparameters(shape: ModelShape) -> dict[str, Any]:
    """Return the GGUF metadata of `shape`, without the architecture prefix. None marks an absent key."""
    values: dict[str, Any] = {
        "context_length": 32768,
        "block_count": shape.layer_count,
        "embedding_length": shape.hidden_size,
        "feed_forward_length": shape.dense_size or shape.intermediate_size,
        "attention.head_count": shape.head_count,
        "attention.head_count_kv": shape.kv_head_count,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "rope.dimension_count": shape.rotary_dim or shape.head_dim,
        "rope.freq_base": 500000.0,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "vocab_size": shape.vocab_size,
        "expert_count": shape.expert_count or None,
        "expert_used_count": shape.experts_per_token or None,
        "expert_feed_forward_length": shape.intermediate_size if shape.expert_count else None,
        "attention.sliding_window": shape.sliding_window or None,
    }
    if shape.delta_net_head_count:
        values |= {
            "expert_shared_feed_forward_length": shape.dense_size or None,
            "full_attention_interval": QWEN35_ATTENTION_INTERVAL,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": DELTA_NET_CONV_SIZE,
            "ssm.state_size": DELTA_NET_HEAD_DIM,
            "ssm.group_count": DELTA_NET_KEY_HEAD_COUNT,
            "ssm.time_step_rank": shape.delta_net_head_count,
            "ssm.inner_size": shape.delta_net_head_count * DELTA_NET_HEAD_DIM,
        }
    if shape.architecture == "gemma4":
        layers = range(shape.layer_count)
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            values |= {key: 2 * shape.head_dim, f"{key}_swa": shape.head_dim}
        values |= {
            "attention.head_count_kv": [_get_kv_head_count(shape, layer) for layer in layers],
            "attention.sliding_window_pattern": [not _is_global_layer(shape, layer) for layer in layers],
            "attention.shared_kv_layers": shape.shared_kv_layer_count,
            "embedding_length_per_layer_input": shape.per_layer_size,
            "final_logit_softcapping": 30.0,
            "rope.freq_base_swa": 10000.0,
        }
    return values


def iterate_tensor_shapes(shape: ModelShape) -> Iterator[tuple[str, int | None, tuple[int, ...]]]:
    """Yield each tensor's name without its `blk.N.` prefix, its layer index or None, and its shape."""
    width, per_layer_width = shape.hidden_size, shape.layer_count * shape.per_layer_size
    yield "token_embd.weight", None, (shape.vocab_size, width)
    for layer in range(shape.layer_count):
        is_delta_net = shape.delta_net_head_count and (layer + 1) % QWEN35_ATTENTION_INTERVAL
        shapes: Shapes = {"attn_norm.weight": (width,)}
        shapes |= _get_delta_net_shapes(shape) if is_delta_net else _get_attention_shapes(shape, layer)
        for name, sizes in (shapes | _get_feed_forward_shapes(shape)).items():
            yield name, layer, sizes
    yield "output_norm.weight", None, (width,)
    if not shape.has_tied_embeddings:
        yield "output.weight", None, (shape.vocab_size, width)
    if shape.architecture == "gemma4":
        yield "rope_freqs.weight", None, (shape.head_dim,)
    if per_layer_width:
        yield "per_layer_token_embd.weight", None, (shape.vocab_size, per_layer_width)
        yield "per_layer_model_proj.weight", None, (per_layer_width, width)
        yield "per_layer_proj_norm.weight", None, (shape.per_layer_size,)


def _is_global_layer(shape: ModelShape, layer: int) -> bool:
    return shape.architecture == "gemma4" and (layer + 1) % GEMMA4_GLOBAL_INTERVAL == 0


def _get_kv_head_count(shape: ModelShape, layer: int) -> int:
    return (_is_global_layer(shape, layer) and shape.global_kv_head_count) or shape.kv_head_count


def _get_attention_shapes(shape: ModelShape, layer: int) -> Shapes:
    width, head_dim = shape.hidden_size, shape.head_dim * (1 + _is_global_layer(shape, layer))
    query_size, kv_size = shape.head_count * head_dim, _get_kv_head_count(shape, layer) * head_dim
    gate_size = query_size if shape.delta_net_head_count else 0
    row_counts = {"attn_q": query_size + gate_size, "attn_k": kv_size, "attn_v": kv_size}
    if shape.architecture == "phi3":
        row_counts = {"attn_qkv": sum(row_counts.values())}
    if shape.global_kv_head_count and _is_global_layer(shape, layer):
        del row_counts["attn_v"]
    shapes: Shapes = {f"{name}.weight": (row_count, width) for name, row_count in row_counts.items()}
    if shape.architecture.startswith(("qwen3", "gemma")):
        shapes |= {"attn_q_norm.weight": (head_dim,), "attn_k_norm.weight": (head_dim,)}
    shapes["attn_output.weight"] = (width, query_size)
    if shape.architecture == "gpt-oss":
        shapes |= _get_bias_shapes(shapes) | {"attn_sinks.weight": (shape.head_count,)}
    return shapes


def _get_delta_net_shapes(shape: ModelShape) -> Shapes:
    width, head_count = shape.hidden_size, shape.delta_net_head_count
    value_size = head_count * DELTA_NET_HEAD_DIM
    channel_count = 2 * DELTA_NET_KEY_HEAD_COUNT * DELTA_NET_HEAD_DIM + value_size
    return {
        "attn_qkv.weight": (channel_count, width),
        "attn_gate.weight": (value_size, width),
        "ssm_alpha.weight": (head_count, width),
        "ssm_beta.weight": (head_count, width),
        "ssm_dt.bias": (head_count,),
        "ssm_a": (head_count,),
        "ssm_conv1d.weight": (channel_count, DELTA_NET_CONV_SIZE),
        "ssm_norm.weight": (DELTA_NET_HEAD_DIM,),
        "ssm_out.weight": (width, value_size),
    }


def _get_feed_forward_shapes(shape: ModelShape) -> Shapes:
    width, size, architecture = shape.hidden_size, shape.intermediate_size, shape.architecture

    def get_mlp_shapes(suffix: str, row_count: int, *stack_shape: int) -> Shapes:
        return {
            f"ffn_gate{suffix}.weight": (*stack_shape, row_count, width),
            f"ffn_up{suffix}.weight": (*stack_shape, row_count, width),
            f"ffn_down{suffix}.weight": (*stack_shape, width, row_count),
        }

    if architecture == "phi3":
        shapes: Shapes = {"ffn_up.weight": (2 * size, width), "ffn_down.weight": (width, size)}
    elif shape.expert_count:
        shapes = {
            "ffn_gate_inp.weight": (shape.expert_count, width),
            **get_mlp_shapes("_exps", size, shape.expert_count),
        }
    else:
        shapes = get_mlp_shapes("", size)
    norm_name = "post_attention_norm" if architecture.startswith(("qwen35", "gpt-oss")) else "ffn_norm"
    norm_names = ["post_attention_norm", "post_ffw_norm"] if architecture.startswith("gemma") else []
    if architecture == "gpt-oss":
        shapes |= _get_bias_shapes(shapes)
    if architecture == "qwen35moe":
        shapes |= get_mlp_shapes("_shexp", shape.dense_size) | {"ffn_gate_inp_shexp.weight": (width,)}
    if architecture == "gemma4":
        shapes["layer_output_scale.weight"] = (1,)
    if architecture == "gemma4" and shape.expert_count:
        shapes |= get_mlp_shapes("", shape.dense_size)
        shapes |= {"ffn_gate_inp.scale": (width,), "ffn_down_exps.scale": (shape.expert_count,)}
        norm_names += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
    if shape.per_layer_size:
        shapes |= {"inp_gate.weight": (shape.per_layer_size, width), "proj.weight": (width, shape.per_layer_size)}
        norm_names.append("post_norm")
    return {f"{norm_name}.weight": (width,), **shapes, **{f"{name}.weight": (width,) for name in norm_names}}


def _get_bias_shapes(weight_shapes: Shapes) -> Shapes:
    return {name.replace(".weight", ".bias"): sizes[:-1] for name, sizes in weight_shapes.items()}
