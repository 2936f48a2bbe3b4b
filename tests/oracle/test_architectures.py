"""The bundled specs against small random models: compared with transformers and, as GGUF, with llama.cpp."""

import json

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import gpuplan
from benchmarks.convert import convert_to_gguf
from specs.support.errors import UserError
from tests.oracle.model_configs import (
    CONFIGS,
    HUGGINGFACE_ONLY_CONFIGS,
    LLAMA3_ROPE_SETTINGS,
    VISION_CONFIG,
    WINDOW,
    YARN_SETTINGS,
    make_gemma3_config,
    make_gpt2_config,
    make_llama_config,
    make_phi3_config,
    make_qwen3_moe_config,
)
from tests.oracle.random_models import (
    TOKEN_COUNT,
    TOKEN_IDS,
    VOCAB_SIZE,
    assert_relative_close,
    assert_same_logits,
    compute_llama_cpp_logits,
    rewrite_config,
    save_random_model,
    save_tokenizer,
)

# llama.cpp ignores the window that these files state, so only its first WINDOW tokens are correct.
UNWINDOWED_IN_LLAMA_CPP = ("mistral-window", "phi3-window")
# llama.cpp reads GELU from a table of f16 values. The same rounding moves transformers' logits by 4e-4 on GPT-2,
# and by 3e-3 on Gemma 3, which has the most layers here.
GELU_TOLERANCES = {"gpt2": 2e-3, "gemma2": 2e-3, "gemma4": 2e-3, "gemma3": 6e-3}


@pytest.mark.parametrize("config_name", CONFIGS)
def test_directory_and_gguf_match_transformers_and_llama_cpp(device, tmp_path, config_name):
    expected = save_random_model(CONFIGS[config_name], tmp_path)
    assert_same_logits(tmp_path, "numpy", expected)
    save_tokenizer(tmp_path)
    convert_to_gguf(tmp_path, gguf_path := tmp_path / "model.gguf", f32=True)
    actual = assert_same_logits(gguf_path, device, expected)
    compared_token_count = WINDOW if config_name in UNWINDOWED_IN_LLAMA_CPP else TOKEN_COUNT
    assert_relative_close(
        actual[:compared_token_count],
        compute_llama_cpp_logits(gguf_path)[:compared_token_count],
        GELU_TOLERANCES.get(config_name.split("-")[0], 1e-4),
    )


@pytest.mark.parametrize("config_name", HUGGINGFACE_ONLY_CONFIGS)
def test_directory_matches_transformers(tmp_path, config_name):
    assert_same_logits(tmp_path, "numpy", save_random_model(HUGGINGFACE_ONLY_CONFIGS[config_name], tmp_path))


def test_longrope_uses_short_factors_within_trained_context(tmp_path):
    expected = save_random_model(make_phi3_config(trained_context=32), tmp_path)
    convert_to_gguf(tmp_path, tmp_path / "model.gguf")
    for source in (tmp_path, tmp_path / "model.gguf"):
        assert_same_logits(source, "numpy", expected, context=32)


@pytest.mark.parametrize("config_name", ["mixtral", "qwen3-moe"])
@pytest.mark.parametrize(
    "save_options", [{"save_original_format": False}, {"max_shard_size": "100KB"}], ids=["fused", "sharded"]
)
def test_fused_and_sharded_experts_load(device, tmp_path, config_name, save_options):
    expected = save_random_model(CONFIGS[config_name], tmp_path, **save_options)
    model = gpuplan.load(tmp_path, device=device, precision="exact")
    tensors = model.checkpoint.tensors.values()
    assert any("gate_up_proj" in tensor.name for tensor in tensors) or len({tensor.path for tensor in tensors}) > 2
    assert_relative_close(model.logits(TOKEN_IDS), expected)


@pytest.mark.parametrize("use_original_format", [True, False], ids=["as published", "as transformers 5 names it"])
def test_multimodal_gemma3_text_model_matches_transformers(tmp_path, use_original_format):
    config = transformers.Gemma3Config(
        text_config=make_gemma3_config(), vision_config=VISION_CONFIG, mm_tokens_per_image=4
    )
    assert_same_logits(tmp_path, "numpy", save_random_model(config, tmp_path, save_original_format=use_original_format))


def test_gemma3_config_may_omit_defaults(tmp_path):
    text_config = {"vocab_size": VOCAB_SIZE, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 6}
    text_config |= {"sliding_window": WINDOW, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    expected = save_random_model(transformers.Gemma3TextConfig(**text_config), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text_config}))
    assert_same_logits(tmp_path, "numpy", expected, context=32)


@pytest.mark.parametrize(
    ("config_name", "rope_settings"),
    [
        ("llama-linear-rope", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama-llama3-rope", {"rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE_SETTINGS}}),
        ("qwen2-yarn", {"rope_scaling": {"type": "yarn", **YARN_SETTINGS}}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}),
        (
            "phi3-longrope-partial",
            {
                "partial_rotary_factor": 0.75,
                "rope_scaling": {"type": "su"}
                | {key: make_phi3_config(16, 0.75).rope_parameters[key] for key in ("short_factor", "long_factor")},
            },
        ),
    ],
)
def test_reads_transformers_4_rope_settings(tmp_path, config_name, rope_settings):
    expected = save_random_model(CONFIGS[config_name], tmp_path)
    rewrite_config(tmp_path, removed_keys=["rope_parameters", "layer_types"], rope_theta=500.0, **rope_settings)
    assert_same_logits(tmp_path, "numpy", expected)


@pytest.mark.parametrize(
    ("config", "config_overrides", "message"),
    [
        *(
            (CONFIGS[name], {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'; expected one of .*yarn")
            for name in ("llama-yarn", "mixtral", "qwen2-yarn", "qwen3-yarn", "qwen3-moe", "gemma3", "phi3-window")
        ),
        (make_llama_config(), {"model_type": "mamba"}, "architecture 'mamba' .*mixtral.* --spec"),
        (make_llama_config(), {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (make_gpt2_config(), {"activation_function": "relu"}, "activation_function is 'relu'"),
        (make_gemma3_config(), {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (make_qwen3_moe_config(), {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (make_qwen3_moe_config(), {"moe_intermediate_size": 16}, r"experts\.0\.\w+\.weight has shape .* download"),
        (make_phi3_config(16), {"num_key_value_heads": 4}, r"qkv_proj\.weight has shape .* download"),
    ],
)
def test_rejects_unsupported_or_inconsistent_config(tmp_path, config, config_overrides, message):
    save_random_model(config, tmp_path)
    rewrite_config(tmp_path, **config_overrides)
    with pytest.raises(UserError, match=message):
        gpuplan.load(tmp_path, device="numpy").logits(TOKEN_IDS)


@pytest.mark.parametrize(
    ("config_name", "tensor_name"),
    [
        ("llama-grouped-untied", "lm_head.weight"),
        ("llama-biases", "model.layers.1.self_attn.k_proj.bias"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.2.w3.weight"),
        ("qwen2-yarn", "model.layers.0.self_attn.v_proj.bias"),
        ("qwen3-moe", "model.layers.0.mlp.experts.0.up_proj.weight"),
        ("gemma3", "model.layers.6.post_feedforward_layernorm.weight"),
        ("phi3-window", "model.layers.1.mlp.gate_up_proj.weight"),
        ("gpt2-untied-narrow", "lm_head.weight"),
    ],
)
def test_rejects_missing_tensor(tmp_path, config_name, tensor_name):
    save_random_model(CONFIGS[config_name], tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[tensor_name]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"no tensor {tensor_name};.* download it again"):
        gpuplan.load(tmp_path, device="numpy").logits(TOKEN_IDS)


@pytest.mark.parametrize("config", [make_llama_config(), make_gpt2_config()], ids=["llama", "gpt2"])
def test_rejects_undeclared_tensor(tmp_path, config):
    save_random_model(config, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"q_norm.weight": np.ones(16, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"q_norm\.weight"):
        gpuplan.load(tmp_path, device="numpy").logits(TOKEN_IDS)
