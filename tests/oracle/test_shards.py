"""Checkpoints that llama-gguf-split and transformers have split into shards."""

import re
import subprocess

import numpy as np
import pytest
import torch
import transformers

import gpuplan

TOKEN_IDS = [5, 3, 80, 17]


def assert_missing_shard_is_reported(source, shard):
    shard.unlink()
    with pytest.raises(gpuplan.UserError, match=f"{re.escape(shard.name)} is missing"):
        gpuplan.load(source)


@pytest.mark.parametrize("options", [[], ["--no-tensor-first-split"]])
def test_model_loads_from_any_gguf_shard_path(device, get_model_file, tmp_path, options):
    unsplit_path = get_model_file("tiny", "q4_k_m")
    command = ["llama-gguf-split", "--split-max-tensors", "8", *options, unsplit_path, tmp_path / "part"]
    subprocess.run(command, check=True, capture_output=True)
    first_shard, second_shard, *_, last_shard = sorted(tmp_path.glob("part-*.gguf"))
    unsplit_model = gpuplan.load(unsplit_path, device=device)
    for shard in (first_shard, last_shard):
        model = gpuplan.load(shard, device=device)
        np.testing.assert_array_equal(model.logits(TOKEN_IDS), unsplit_model.logits(TOKEN_IDS))
        assert model.encode("hello") == unsplit_model.encode("hello")
    assert_missing_shard_is_reported(first_shard, second_shard)
    assert_missing_shard_is_reported(last_shard, first_shard)


def test_experts_load_across_safetensors_shards(device, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, num_experts=4, num_experts_per_tok=2)
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).eval()
    reference.save_pretrained(tmp_path, max_shard_size="20KB")
    with torch.no_grad():
        expected = reference.float()(torch.tensor([TOKEN_IDS])).logits[0].numpy()
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 5
    for source in (tmp_path, shards[2]):
        logits = gpuplan.load(source, device=device, precision="exact").logits(TOKEN_IDS)
        assert np.abs(logits - expected).max() <= 1e-4 * np.abs(expected).max()
    models = [
        gpuplan.load(tmp_path, device=target_device, precision="exact", quantize="q8_0")
        for target_device in (device, "numpy")
    ]
    float_tensor_names = [name for name, tensor in models[0].checkpoint.tensors.items() if tensor.format != "Q8_0"]
    assert all(name.endswith(("norm.weight", "mlp.gate.weight")) for name in float_tensor_names)
    np.testing.assert_allclose(models[0].logits(TOKEN_IDS), models[1].logits(TOKEN_IDS), atol=1e-4)
    assert_missing_shard_is_reported(tmp_path, shards[1])
