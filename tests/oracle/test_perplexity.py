"""`gpuplan perplexity` against llama-perplexity, on a random model whose loss depends strongly on each token."""

import json
import random
import re

import pytest
from typer.testing import CliRunner

from benchmarks.convert import convert_to_gguf
from gpuplan.cli.commands import app
from tests.oracle.model_configs import make_llama_config
from tests.oracle.random_models import TOKEN_CHARACTERS, save_random_model, save_tokenizer, search_llama_cpp_log


@pytest.mark.parametrize("add_bos", [True, False])
def test_perplexity_matches_llama_cpp(tmp_path, add_bos):
    save_random_model(make_llama_config(), tmp_path)
    save_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": add_bos}))
    convert_to_gguf(tmp_path, gguf_path := tmp_path / "model.gguf", f32=True)
    (text_path := tmp_path / "text.txt").write_text("".join(random.Random(0).choices(TOKEN_CHARACTERS, k=110)) + "\n")
    options = ["-c", "32", "-b", "32", "-dev", "none", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    command = ["llama-perplexity", "-m", gguf_path, "-f", text_path, *options]
    expected = search_llama_cpp_log(command, rb"PPL = (\S+) \+/- (\S+)").groups()
    arguments = ["perplexity", str(gguf_path), str(text_path), "--context", "32", "--device", "numpy"]
    output = CliRunner().invoke(app, arguments).stdout
    actual = re.fullmatch(r"Perplexity (\S+) ± (\S+), over 45 tokens in 3 chunks of 32\n", output).groups()
    assert list(map(float, actual)) == pytest.approx(list(map(float, expected)), rel=1e-3)
