"""Builds small random models with transformers, and compares their logits."""

import json
import re
import subprocess
from unittest import mock

import gguf
import numpy as np
import tokenizers
import torch
import transformers

import gpuplan
from specs.binding.binder import bind_batch
from specs.ir.batch_metadata import BatchShape
from specs.parser.syntax_tree import Spec

TOKEN_CHARACTERS = [*map(chr, range(33, 127))]
VOCAB_SIZE = len(TOKEN_CHARACTERS) + 2
TOKEN_COUNT = 24
TOKEN_IDS = np.random.default_rng(0).integers(len(TOKEN_CHARACTERS), size=TOKEN_COUNT).tolist()
COMMON_CONFIG = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
BUFFER_MEANS = {"_bias": 0, "layer_scalar": 1, "std_scale": 1, "put_min": -1.5, "put_max": 1.5}


def create_random_model(config):
    """Return a model in which no weight keeps its initial 0 or 1, and all are exact in f16."""
    torch.manual_seed(0)
    is_multimodal = hasattr(config, "vision_config")
    model_class = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model = model_class.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith((".weight", "scale"))
            parameter.copy_((torch.randn_like(parameter) * 0.2 + is_gain).half())
        for name, buffer in model.named_buffers():
            for suffix, mean in BUFFER_MEANS.items():
                if name.endswith(suffix):
                    buffer.copy_((torch.randn_like(buffer) * 0.2 + mean).half())
    return model


def save_random_model(config, directory, **save_options):
    """Save a random model and return its logits."""
    model = create_random_model(config)
    model.save_pretrained(directory, **save_options)
    with torch.no_grad():
        return model(torch.tensor([TOKEN_IDS])).logits[0].numpy()


def save_tokenizer(directory, special_tokens=()):
    """Save a tokenizer whose token i is `TOKEN_CHARACTERS[i]`. llama.cpp accepts only text, and requires one merge."""
    token_ids = {text: token_id for token_id, text in enumerate([*TOKEN_CHARACTERS, "Ġ", "ĠĠ"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(token_ids, [("Ġ", "Ġ")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens(list(special_tokens))
    tokenizer.save(str(directory / "tokenizer.json"))


def search_llama_cpp_log(command, pattern, max_attempt_count=30):
    """Return the match of `pattern` in the output. On a busy machine, llama.cpp can exit before its log is written."""
    for _ in range(max_attempt_count):
        result = subprocess.run(command, capture_output=True, check=True)
        if match := re.search(pattern, result.stdout + result.stderr):
            return match
    raise AssertionError(result.stderr)


def compute_llama_cpp_logits(gguf_path, *options):
    output_path = gguf_path.with_name("results.gguf")
    prompt_options = ["--no-escape", "-p", "".join(TOKEN_CHARACTERS[token_id] for token_id in TOKEN_IDS)]
    f32_options = ["-dev", "none", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-c", "256", "-fit", "off"]
    result = subprocess.run(
        ["llama-results", "-m", gguf_path, "-o", output_path, *prompt_options, *f32_options, *options],
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    tokens, logits = (tensor.data for tensor in gguf.GGUFReader(output_path).tensors)
    assert tokens.tolist() == TOKEN_IDS
    return logits.reshape(TOKEN_COUNT, VOCAB_SIZE)


def rewrite_config(directory, removed_keys=(), **config_overrides):
    config = json.loads((directory / "config.json").read_text())
    remaining_config = {key: value for key, value in config.items() if key not in removed_keys}
    (directory / "config.json").write_text(json.dumps(remaining_config | config_overrides))


def assert_relative_close(actual, expected, tolerance=1e-4):
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_same_logits(source, device, expected, **load_options):
    """Assert that the prefill and decode logits of `source` match `expected`, and return the prefill logits."""
    model = gpuplan.load(source, device=device, precision="exact", **load_options)
    prefill_logits = model.logits(TOKEN_IDS)
    assert_relative_close(prefill_logits, expected)
    assert_relative_close(model.logits(TOKEN_IDS, chunk_size=1), expected)
    with mock.patch.object(Spec, "is_bundled", False):  # runs the row analysis, which bundled specs skip
        bind_batch(model.spec, model.checkpoint, BatchShape(1, 1, 64, 1, state_slot_count=2))
    return prefill_logits
