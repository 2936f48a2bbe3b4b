from dataclasses import replace

import numpy as np
import pytest

from benchmarks.synthetic import MODEL_SHAPES, QUANTIZATION_MIXES, write_synthetic_model
from gpuplan.text.loader import load_tokenizer
from specs.checkpoints.loader import open_checkpoint


@pytest.mark.parametrize("mix", QUANTIZATION_MIXES)
def test_matrices_have_the_scale_of_trained_weights(tmp_path, mix):
    write_synthetic_model(tmp_path / "m.gguf", MODEL_SHAPES["tiny"], mix)
    for tensor in open_checkpoint(tmp_path / "m.gguf").tensors.values():
        values = tensor.read_values()
        if values.ndim == 2:
            assert abs(values.mean()) < 0.002 and 0.01 < values.std() < 0.04, tensor


@pytest.mark.parametrize("mix", QUANTIZATION_MIXES)
def test_rows_not_divisible_by_k_blocks_use_fallback_types(tmp_path, mix):
    write_synthetic_model(tmp_path / "m.gguf", replace(MODEL_SHAPES["tiny"], hidden_size=192), mix)
    assert open_checkpoint(tmp_path / "m.gguf").tensors["token_embd.weight"].read_values().shape == (1024, 192)


def test_output_is_determined_by_seed(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        write_synthetic_model(tmp_path / name, MODEL_SHAPES["tiny"], "q4_k_m", seed)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() != (tmp_path / "c").read_bytes()


def test_sparse_file_has_same_header_and_zero_weights(tmp_path):
    path = tmp_path / "m.gguf"
    write_synthetic_model(path, MODEL_SHAPES["tiny"], "q4_k_m")
    dense_checkpoint = open_checkpoint(path)
    write_synthetic_model(path, MODEL_SHAPES["tiny"], "q4_k_m", sparse=True)
    assert open_checkpoint(path) == dense_checkpoint
    assert not any(np.any(tensor.read_raw_bytes()) for tensor in dense_checkpoint.tensors.values())


def test_vocabulary_round_trips_text_and_has_unique_tokens(tmp_path):
    write_synthetic_model(tmp_path / "m.gguf", MODEL_SHAPES["tiny"], "q8_0", sparse=True)
    tokenizer = load_tokenizer(open_checkpoint(tmp_path / "m.gguf"))
    assert tokenizer.decode(tokenizer.encode("Any text, 日本語 too")) == "Any text, 日本語 too"
    assert tokenizer.has_chat_template
    assert len({tokenizer.get_token_bytes(token_id) for token_id in range(1021)}) == 1021
