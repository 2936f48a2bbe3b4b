"""Architectures that are not bundled: those of the tutorials, run as written, and GPT-NeoX."""

from pathlib import Path

import pytest
import torch
import transformers

import gpuplan
from benchmarks.convert import convert_to_gguf
from tests.oracle.random_models import TOKEN_IDS, assert_relative_close, compute_llama_cpp_logits, save_tokenizer
from tests.support.documentation import REPOSITORY_ROOT, extract_code_blocks


def run_tutorial(page_name, spec_name):
    """Write the page's spec to the working directory, and run its Python, which asserts agreement with transformers."""
    page = REPOSITORY_ROOT / "docs" / page_name
    Path(spec_name).write_text("\n".join(extract_code_blocks(page, "yaml")), encoding="utf-8")
    exec("\n".join(extract_code_blocks(page, "python")), {})


def test_encoder_decoder_tutorial_matches_transformers(device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_tutorial("tutorial-encoder-decoder.md", "bart.yaml")
    assert "tiny-bart, encoder: S=64" in capsys.readouterr().out


def test_tutorial_spec_matches_transformers_and_llama_cpp(device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_tutorial("tutorial.md", "olmo2.yaml")
    assert "Dispatches" in capsys.readouterr().out
    save_tokenizer(tmp_path / "tiny-olmo2")
    convert_to_gguf("tiny-olmo2", gguf_path := tmp_path / "olmo2.gguf", f32=True)
    assert_relative_close(
        gpuplan.load(gguf_path, "olmo2.yaml", device, "exact").logits(TOKEN_IDS), compute_llama_cpp_logits(gguf_path)
    )


@pytest.mark.parametrize("use_parallel_residual", [True, False])
def test_gpt_neox_matches_transformers(device, tmp_path, use_parallel_residual):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.GPTNeoXConfig(**sizes, num_attention_heads=4, use_parallel_residual=use_parallel_residual)
    reference = transformers.GPTNeoXForCausalLM(config).eval()
    for name, parameter in reference.named_parameters():
        torch.nn.init.normal_(parameter, mean="norm.weight" in name, std=0.2)
    reference.save_pretrained(tmp_path)
    model = gpuplan.load(tmp_path, Path(__file__).parents[1] / "specs" / "gpt_neox.yaml", device, "exact")
    token_ids = range(24)
    assert_relative_close(
        model.logits(list(token_ids)), reference(torch.tensor([token_ids])).logits[0].detach().numpy()
    )
