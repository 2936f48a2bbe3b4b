"""LoRA adapters against peft, on the directory and on its GGUF conversion, and GGUF adapters against llama.cpp."""

import peft
import pytest
import torch
import transformers

import gpuplan
from benchmarks.convert import convert_to_gguf
from specs.checkpoints.loader import open_checkpoint
from tests.oracle.model_configs import CONFIGS
from tests.oracle.random_models import (
    TOKEN_IDS,
    assert_relative_close,
    assert_same_logits,
    compute_llama_cpp_logits,
    save_random_model,
    save_tokenizer,
)
from tests.support.files.adapters import generate_gguf_factors, write_gguf_adapter

LLAMA_MODULES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
PATTERNS = {"rank_pattern": {"k_proj": 3, r"layers\.1\.mlp\.up_proj": 1}, "alpha_pattern": {"v_proj": 5}}
CASES = {
    "llama-grouped-untied": {"target_modules": [*LLAMA_MODULES, "lm_head"], "use_rslora": True, **PATTERNS},
    "llama-ungrouped-tied": {"target_modules": ["embed_tokens", "q_proj"]},
    "phi3-window": {"target_modules": "all-linear", "modules_to_save": ["lm_head"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj", "lm_head"], "fan_in_fan_out": True},
    "gemma3": {"target_modules": [*LLAMA_MODULES, "embed_tokens"]},
    # The other specs that say `peft: true`.
    **{name: {"target_modules": LLAMA_MODULES[:4]} for name in ("mixtral", "qwen3-moe", "gpt-oss")},
    **{
        name: {"target_modules": "all-linear"}
        for name in ("qwen2-yarn", "qwen3-yarn", "gemma2", "gemma4-shared-caches", "ministral3", "lfm2")
    },
}


def save_random_adapter(model_directory, adapter_directory, **settings):
    """Save an adapter for the model in `model_directory`, and return peft's logits."""
    base_model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, attn_implementation="eager")
    model = peft.get_peft_model(base_model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
        model.save_pretrained(adapter_directory)
        return model(torch.tensor([TOKEN_IDS])).logits[0].numpy()


def convert_directory(directory):
    save_tokenizer(directory)
    convert_to_gguf(directory, directory / "model.gguf", f32=True)
    return directory / "model.gguf"


@pytest.mark.parametrize("config_name", CASES)
def test_peft_adapter_gives_peft_logits(device, tmp_path, config_name):
    base_logits = save_random_model(CONFIGS[config_name], tmp_path)
    expected = save_random_adapter(tmp_path, adapter := tmp_path / "adapter", **CASES[config_name])
    assert abs(expected - base_logits).max() > 0.05 * abs(expected).max()
    if config_name == "llama-grouped-untied":
        assert_same_logits(tmp_path, device, expected, lora=adapter)
    for source in (tmp_path, convert_directory(tmp_path)):
        assert_relative_close(gpuplan.load(source, device="numpy", lora=adapter).logits(TOKEN_IDS), expected)


def test_trained_biases_and_norms_replace_those_of_the_model(tmp_path):
    save_random_model(CONFIGS["llama-biases"], tmp_path)
    settings = {"target_modules": ["q_proj"], "bias": "all", "modules_to_save": ["input_layernorm"]}
    expected = save_random_adapter(tmp_path, adapter := tmp_path / "adapter", **settings)
    assert_relative_close(gpuplan.load(tmp_path, device="numpy", lora=adapter).logits(TOKEN_IDS), expected)


def test_adapter_applies_after_quantizing_transposed_weights(tmp_path):
    base_logits = save_random_model(CONFIGS["gpt2"], tmp_path)
    expected = save_random_adapter(tmp_path, adapter := tmp_path / "adapter", **CASES["gpt2"])
    actual = gpuplan.load(tmp_path, device="numpy", quantize="q8_0", lora=adapter).logits(TOKEN_IDS)
    assert 0 < abs(actual - expected).max() < 0.1 * abs(base_logits - expected).max()


def test_gguf_adapter_gives_llama_cpp_logits(tmp_path):
    save_random_model(CONFIGS["mixtral"], tmp_path)
    checkpoint = open_checkpoint(model_path := convert_directory(tmp_path))
    names = [name for name, tensor in checkpoint.tensors.items() if len(tensor.shape) > 1]
    adapter = write_gguf_adapter(tmp_path / "adapter.gguf", generate_gguf_factors(checkpoint, names))
    expected = compute_llama_cpp_logits(model_path, "--lora", adapter)
    assert_relative_close(gpuplan.load(model_path, device="numpy", lora=adapter).logits(TOKEN_IDS), expected)
