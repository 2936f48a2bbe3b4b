"""Small transformers configs of each bundled architecture."""

import numpy as np
import transformers

from tests.oracle.random_models import COMMON_CONFIG, VOCAB_SIZE

WINDOW = 7
# The trained context is short enough that some frequencies are unchanged, some interpolated and some scaled.
LLAMA3_ROPE_SETTINGS = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_SETTINGS = {"factor": 4.0, "original_max_position_embeddings": 64}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW}
MROPE_SETTINGS = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "partial_rotary_factor": 0.25}
QWEN_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 48}
# Each token attends to 3 of up to 12 blocks of keys. With 8 heads, the indexer's scores do not tie at 0.
QWEN4_SETTINGS = {"hc_count": 3, "hc_lowrank": 16, "indexer_budget": 6, "indexer_compress_ratio": 2}
QWEN4_SETTINGS |= {"indexer_n_heads": 8, "indexer_head_dim": 16}
NEMOTRON_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
NEMOTRON_EXPERTS |= {"moe_shared_expert_intermediate_size": 48, "routed_scaling_factor": 2.5}
VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def make_config(model_type, **config_overrides):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.AutoConfig.for_model(model_type, **COMMON_CONFIG | sizes | heads | config_overrides)


def make_llama_config(**config_overrides):
    return make_config("llama", **config_overrides)


def make_gpt2_config(**config_overrides):
    return transformers.GPT2Config(**COMMON_CONFIG, n_embd=64, n_layer=2, n_head=4, n_positions=64, **config_overrides)


def make_gemma3_config(**config_overrides):
    rope_parameters = {
        "full_attention": make_rope_parameters("linear", factor=8.0),
        "sliding_attention": make_rope_parameters("default", rope_theta=50.0),
    }
    sizes = {"num_hidden_layers": 7, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": WINDOW}
    return make_config("gemma3_text", **sizes | {"rope_parameters": rope_parameters} | config_overrides)


def make_phi3_config(trained_context, rotary_fraction=1.0):
    pair_count = int(8 * rotary_fraction)
    factors = {
        "short_factor": np.linspace(1, 2, pair_count).tolist(),
        "long_factor": np.linspace(1.5, 9, pair_count).tolist(),
    }
    parameters = make_rope_parameters("longrope", partial_rotary_factor=rotary_fraction, **factors)
    return make_config("phi3", original_max_position_embeddings=trained_context, rope_parameters=parameters)


def make_qwen3_moe_config(**config_overrides):
    experts = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
    return make_config("qwen3_moe", head_dim=32, **experts | config_overrides)


def make_qwen_hybrid_config(model_type, rope_parameters=None, **config_overrides):
    linear_attention = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    linear_attention |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "full_attention_interval": 2}
    rope_parameters = (rope_parameters or make_rope_parameters("default")) | MROPE_SETTINGS
    return make_config(model_type, head_dim=32, rope_parameters=rope_parameters, **linear_attention | config_overrides)


def make_gemma4_config(**config_overrides):
    rope_parameters = {
        "full_attention": make_rope_parameters("proportional", partial_rotary_factor=0.25),
        "sliding_attention": make_rope_parameters("default", rope_theta=50.0),
    }
    sizes = {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW, "hidden_size_per_layer_input": 0}
    settings = {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 5.0}
    return make_config("gemma4_text", **sizes | settings | {"rope_parameters": rope_parameters} | config_overrides)


def make_gpt_oss_config(**rope_settings):
    rope_parameters = make_rope_parameters("yarn", **YARN_SETTINGS, **rope_settings)
    experts = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64}
    return make_config("gpt_oss", head_dim=32, sliding_window=WINDOW, rope_parameters=rope_parameters, **experts)


def make_latent_attention_config(model_type, **config_overrides):
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24}
    experts = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    return make_config(model_type, num_key_value_heads=4, **sizes | experts | config_overrides)


def make_nemotron_h_config(layer_types, **config_overrides):
    mamba = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 8}
    settings = {"layers_block_type": layer_types, "num_hidden_layers": len(layer_types), "head_dim": 32}
    return make_config("nemotron_h", **mamba | settings | config_overrides)


def make_ministral3_config(**config_overrides):
    yarn = {"factor": 32.0, "original_max_position_embeddings": 8, "mscale": 1.0, "mscale_all_dim": 1.0}
    rope_parameters = make_rope_parameters("yarn", **yarn, llama_4_scaling_beta=0.1)
    return make_config("ministral3", head_dim=32, rope_parameters=rope_parameters, **config_overrides)


def make_rope_parameters(rope_type, **rope_settings):
    return {"rope_type": rope_type, "rope_theta": 500.0, **rope_settings}


CONFIGS = {
    "llama-grouped-untied": make_llama_config(tie_word_embeddings=False),
    "llama-ungrouped-tied": make_llama_config(
        num_key_value_heads=4, tie_word_embeddings=True, rope_parameters=make_rope_parameters("default")
    ),
    "llama-wide-heads": make_llama_config(head_dim=24, num_key_value_heads=1, rms_norm_eps=0.01),
    "llama-linear-rope": make_llama_config(rope_parameters=make_rope_parameters("linear", factor=4.0)),
    "llama-llama3-rope": make_llama_config(rope_parameters=make_rope_parameters("llama3", **LLAMA3_ROPE_SETTINGS)),
    "llama-yarn": make_llama_config(rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS)),
    "llama-biases": make_llama_config(attention_bias=True, mlp_bias=True),
    "mistral-window": make_config(
        "mistral", sliding_window=WINDOW, rope_parameters=make_rope_parameters("linear", factor=2.0)
    ),
    "mixtral": make_config(
        "mixtral", head_dim=16, num_local_experts=4, rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS)
    ),
    "qwen2-yarn": make_config("qwen2", rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS)),
    "qwen3-yarn": make_config("qwen3", head_dim=32, rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS)),
    "qwen3-moe": make_qwen3_moe_config(rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS)),
    "gemma3": make_gemma3_config(final_logit_softcapping=5.0),
    "phi3-window": make_config("phi3", sliding_window=WINDOW),
    "phi3-longrope-partial": make_phi3_config(trained_context=16, rotary_fraction=0.75),
    "gpt2": make_gpt2_config(),
    "gpt2-untied-narrow": make_gpt2_config(n_inner=80, tie_word_embeddings=False, layer_norm_epsilon=0.01),
    "gemma2": make_config(
        "gemma2", head_dim=32, query_pre_attn_scalar=32, sliding_window=WINDOW, attn_logit_softcapping=2.0
    ),
    "gemma4-shared-caches": make_gemma4_config(
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=VOCAB_SIZE,
    ),
    "gemma4-moe": make_gemma4_config(
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=3,
        moe_intermediate_size=32,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
    ),
    "gpt-oss": make_gpt_oss_config(),
    "qwen3.5-moe": make_qwen_hybrid_config("qwen3_5_moe_text", **QWEN_EXPERTS),
    "ministral3": make_ministral3_config(),
    "deepseek3": make_latent_attention_config(
        "deepseek_v3",
        first_k_dense_replace=1,
        n_group=4,
        topk_group=2,
        n_shared_experts=2,
        rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS, mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm-4.7-flash": make_latent_attention_config("glm4_moe_lite", rms_norm_eps=1e-6),
    "nemotron-h": make_nemotron_h_config(["linear_attention", "full_attention", "mlp"]),
    "nemotron-h-moe": make_nemotron_h_config(
        ["linear_attention", "moe", "full_attention"], **NEMOTRON_EXPERTS, moe_latent_size=32
    ),
    "lfm2": make_config("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=32),
    "lfm2-moe": make_config(
        "lfm2_moe", layer_types=["conv", "full_attention"], num_dense_layers=1, num_experts=8, moe_intermediate_size=32
    ),
}
# Settings that GGUF cannot store, or that llama.cpp does not read.
HUGGINGFACE_ONLY_CONFIGS = {
    "yarn-betas": make_llama_config(
        rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS, beta_fast=4.0, beta_slow=0.5, truncate=False)
    ),
    "yarn-gain": make_llama_config(rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS, attention_factor=1.5)),
    "yarn-mscale": make_llama_config(
        rope_parameters=make_rope_parameters("yarn", **YARN_SETTINGS, mscale=2.0, mscale_all_dim=0.5)
    ),
    "ministral": make_config(
        "ministral", head_dim=16, sliding_window=WINDOW, layer_types=["full_attention", "sliding_attention"]
    ),
    "mixtral-window": make_config("mixtral", sliding_window=WINDOW),
    "qwen2-window": make_config("qwen2", **QWEN_WINDOW, max_window_layers=1),
    "qwen3-window": make_config("qwen3", **QWEN_WINDOW, layer_types=["sliding_attention", "full_attention"]),
    "qwen3-moe-unnormalized-window": make_qwen3_moe_config(norm_topk_prob=False, **QWEN_WINDOW),
    "gemma3-scalar-layers": make_gemma3_config(
        num_hidden_layers=2, query_pre_attn_scalar=12, layer_types=["full_attention", "sliding_attention"]
    ),
    "gpt2-unscaled": make_gpt2_config(scale_attn_weights=False),
    "gpt2-scaled-by-layer": make_gpt2_config(scale_attn_by_inverse_layer_idx=True),
    "gpt-oss-untruncated": make_gpt_oss_config(truncate=False),
    "gemma4-multimodal": transformers.Gemma4Config(
        text_config=make_gemma4_config(pad_token_id=0), vision_config=VISION_CONFIG
    ),
    "mistral3": transformers.Mistral3Config(
        text_config=make_ministral3_config(tie_word_embeddings=True), vision_config=VISION_CONFIG | {"head_dim": 8}
    ),
    "deepseek3-no-query-latent": make_latent_attention_config(
        "deepseek_v3",
        first_k_dense_replace=0,
        q_lora_rank=None,
        rope_interleave=False,
        n_group=1,
        topk_group=1,
        norm_topk_prob=False,
    ),
    "nemotron-h-step-limits": make_nemotron_h_config(
        ["linear_attention", "moe", "full_attention"],
        **NEMOTRON_EXPERTS,
        n_group=3,
        topk_group=2,
        time_step_limit=(0.3, 1.0),
    ),
    "qwen4": make_qwen_hybrid_config("qwen4_text", **QWEN4_SETTINGS),
    "qwen4-moe": make_qwen_hybrid_config(
        "qwen4_moe_text", **QWEN4_SETTINGS, **QWEN_EXPERTS, output_gate_type="sigmoid"
    ),
}
