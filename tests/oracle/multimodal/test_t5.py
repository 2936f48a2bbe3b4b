"""T5 and Flan-T5 against transformers in f32. Needs the hub."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import gpuplan
from specs.parser.syntax_tree import MODEL_SPECS_DIRECTORY
from tests.oracle.random_models import assert_relative_close

PROMPT = "Translate English to German: The ferry left at noon, and the harbour was quiet."


@pytest.mark.parametrize(("repo", "max_tokens"), [("google/flan-t5-small", 6), ("google-t5/t5-small", 2)])
def test_published_model_gives_the_greedy_tokens_of_transformers(repo, max_tokens):
    """It runs on NumPy, since a software device takes a minute. The tutorial's test runs such plans on the device."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    reference = transformers.T5ForConditionalGeneration.from_pretrained(repo, dtype=torch.float32)
    source_ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    token_ids = reference.generate(source_ids, max_new_tokens=max_tokens)[0, 1:].tolist()
    model = gpuplan.load(repo, device="numpy", precision="exact", speculate="off")
    assert model.encode(PROMPT) == source_ids[0].tolist()
    generation = model.generate(PROMPT, max_tokens, temperature=0)
    assert "".join(generation) == tokenizer.decode(token_ids, skip_special_tokens=True)
    assert generation.output_token_ids == token_ids


@pytest.mark.parametrize(("activation", "is_tied"), [("relu", True), ("gated-gelu", False)])
def test_random_model_matches_at_every_relative_position(tmp_path, activation, is_tied):
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 3}
    config = transformers.T5Config(**sizes, num_heads=2, feed_forward_proj=activation, tie_word_embeddings=is_tied)
    reference = transformers.T5ForConditionalGeneration(config).eval()
    for name, parameter in reference.named_parameters():
        torch.nn.init.normal_(parameter, mean="norm" in name, std=2 if "relative" in name else 0.2)
    reference.save_pretrained(tmp_path)
    source_ids, target_ids = np.random.default_rng(0).integers(0, 96, (2, 1, 140))
    with torch.no_grad():
        expected = reference(torch.tensor(source_ids), decoder_input_ids=torch.tensor(target_ids)).logits[0].numpy()
    spec_path = shutil.copy(MODEL_SPECS_DIRECTORY / "t5.yaml", tmp_path)  # only a copy's token axis is validated
    model = gpuplan.load(tmp_path, spec_path, "numpy")
    assert_relative_close(model(tokens=target_ids[0], source_tokens=source_ids[0])["logits"], expected)
