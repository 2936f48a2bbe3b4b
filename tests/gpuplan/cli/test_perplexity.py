"""`gpuplan perplexity`. tests/oracle compares it with llama-perplexity."""

import numpy as np
import pytest

import gpuplan

TEXT = "A short text,\nof two lines."


def test_short_text_is_one_chunk_whose_second_half_is_scored(run_cli, get_model_file, tmp_path):
    model = gpuplan.load(model_path := get_model_file("tiny", "f16"), device="numpy")
    token_ids = model.encode(TEXT, raw=True)
    logits = model.logits(token_ids).astype(np.float64)
    losses = np.log(np.exp(logits[:-1]).sum(-1)) - logits[np.arange(len(token_ids) - 1), token_ids[1:]]
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + f"{TEXT}\n".replace("\n", "\r\n").encode())
    status, output, _ = run_cli("perplexity", model_path, tmp_path / "text.txt", "--device", "numpy")
    assert status == 0 and output.endswith(f" in 1 chunk of {len(token_ids)}\n")
    assert float(output.split()[1]) == pytest.approx(np.exp(losses[len(token_ids) // 2 :].mean()), rel=1e-4)


def test_rejects_a_text_that_is_too_short(run_cli, get_model_file, tmp_path):
    (tmp_path / "text.txt").write_text("a")
    status, _, stderr = run_cli("perplexity", get_model_file("tiny", "f16"), tmp_path / "text.txt", "--device", "numpy")
    assert status == 2 and "at least 6 tokens" in stderr
