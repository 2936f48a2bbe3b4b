"""Qwen3.5's multi-token prediction head against transformers' `MtpLayer`, on a small random model."""

import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from transformers.modeling_layers import MtpLayer

import gpuplan
from benchmarks.conversion.qwen35 import DRAFT_TENSOR_NAMES
from benchmarks.convert import convert_to_gguf
from gpuplan.engine.cache.sizing import create_standalone_chunk
from tests.oracle.random_models import TOKEN_IDS, assert_relative_close, save_tokenizer
from tests.oracle.test_qwen35 import make_text_config, save_random_qwen35
from tests.support.files.gguf_files import open_gguf_writer


def add_draft_head(directory, model):
    """Save `model` with a head, which transformers neither loads nor saves for it. Return the head's module."""
    layer_index = model.config.layer_types.index("full_attention")
    head = MtpLayer(model.config, type(model.model.layers[0]), type(model.model.norm), layer_index).eval()
    head_names = {f"{name.replace('shared_head', 'post')}.weight": key for key, name in DRAFT_TENSOR_NAMES.items()}
    tensors = {name: values.numpy() for name, values in model.state_dict().items()}
    for name, parameter in head.requires_grad_(False).named_parameters():
        values = parameter.copy_(torch.randn_like(parameter) * 0.2).numpy()
        name = head_names.get(name, name.replace("mtp_block", "mtp.layers.0"))
        # Published checkpoints stack the model's experts, but not the head's.
        if match := re.fullmatch(r"(.*experts)\.(\w+)_proj", name):
            roles = match[2].split("_")
            for role, matrices in zip(roles, np.split(values, len(roles), axis=1), strict=True):
                tensors |= {f"{match[1]}.{index}.{role}_proj.weight": matrix for index, matrix in enumerate(matrices)}
        else:
            tensors[name] = values
    save_file(tensors, directory / "model.safetensors")
    return head


def split_head_file(path):
    """Move the draft head of the GGUF file at `path` to an `mtp-*.gguf` file beside it."""
    reader = gguf.GGUFReader(path.rename(path.with_suffix(".old")))
    for is_head in (False, True):
        with open_gguf_writer(path.with_name("mtp-" * is_head + path.name), "qwen35") as writer:
            overrides = {} if is_head else {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 0}
            for key, field in reader.fields.items():
                if not key.startswith(("GGUF.", "general.architecture")):
                    writer.add_key_value(key, overrides.get(key, field.contents()), *field.types)
            for tensor in reader.tensors:
                if tensor.name.startswith("blk.4.") == is_head:
                    writer.add_tensor(tensor.name, tensor.data)


@pytest.mark.parametrize("has_experts", [False, True])
def test_draft_head_matches_transformers(device, tmp_path, has_experts):
    config, model_class = make_text_config(), transformers.Qwen3_5ForCausalLM
    if has_experts:
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        fields = {name: value for name, value in config.to_dict().items() if name != "model_type"}
        config = transformers.Qwen3_5MoeTextConfig(**fields, **sizes, shared_expert_intermediate_size=32)
        model_class = transformers.Qwen3_5MoeForCausalLM
    save_random_qwen35(config, tmp_path, model_class)
    reference = model_class.from_pretrained(tmp_path, experts_implementation="eager").requires_grad_(False)
    head, token_ids = add_draft_head(tmp_path, reference), torch.tensor([TOKEN_IDS])
    features = reference.model(token_ids).last_hidden_state[:, :-1]
    positions = torch.arange(token_count := len(TOKEN_IDS) - 1)[None]
    rotations = reference.model.rotary_emb(features, positions.expand(3, 1, -1))
    mask = torch.full((1, 1, token_count, token_count), -torch.inf).triu(1)
    next_features = head(reference.model.embed_tokens(token_ids[:, 1:]), features, rotations, mask, positions, None)
    expected = {"logits": reference.lm_head(next_features)[0].numpy(), "next_features": next_features[0].numpy()}

    def run_step(runner, **inputs):
        batch = runner.sizing.get_batch_shape(token_count)
        inputs["batch"] = batch.pack_metadata([create_standalone_chunk(batch, 0, 0, token_count)])
        entry = runner.executable_cache.get_or_compile("step", lambda: runner.build_graph(batch, include_sampler=False))
        return entry.executable.submit(inputs).result()

    def assert_head_matches(path, device):
        model = gpuplan.load(path, device=device, precision="exact")
        model_features = run_step(model.runner, tokens=np.int32(TOKEN_IDS[:-1]))["features"]
        actual = run_step(model._draft_runner, tokens=np.int32(TOKEN_IDS[1:]), features=model_features)
        for name, values in expected.items():
            assert_relative_close(actual[name], values)

    assert_head_matches(tmp_path, "numpy" if has_experts else device)
    if has_experts:
        return
    save_tokenizer(tmp_path)
    convert_to_gguf(tmp_path, gguf_path := tmp_path / "model.gguf", f32=True)
    assert_head_matches(gguf_path, "numpy")
    split_head_file(gguf_path)
    assert_head_matches(gguf_path, "numpy")
