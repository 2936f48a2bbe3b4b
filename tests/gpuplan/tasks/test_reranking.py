"""`rerank` on a tiny random cross-encoder. tests/oracle compares a real one with transformers."""

import json

import numpy as np
import pytest

import gpuplan
from gpuplan import UserError
from tests.gpuplan.encoder_models import CROSS_ENCODER_CONFIG, write_bert_directory


@pytest.fixture
def cross_encoder_directory(tmp_path):
    return write_bert_directory(tmp_path, CROSS_ENCODER_CONFIG)


def compute_unbatched_score(model, query_ids, document_ids):
    tokens = [1, *query_ids, 2, *document_ids, 2]
    token_types = [0] * (len(query_ids) + 2) + [1] * (len(document_ids) + 1)
    return model(tokens=[tokens], token_types=[token_types], lengths=[len(tokens)])["scores"][0]


def test_scores_preserve_order_and_are_batch_independent(cross_encoder_directory, device):
    reference = gpuplan.load(cross_encoder_directory, device="numpy")
    expected = [compute_unbatched_score(reference, [3, 4], token_ids) for token_ids in ([5], [6] * 9, [], [0, 0, 0])]
    scores = gpuplan.load(cross_encoder_directory, device=device).rerank("a b", iter(["c", "d " * 9, "", "[SEP]"]))
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert reference.rerank("a", []).shape == (0,)


def test_truncates_the_longer_text_only_if_enabled(cross_encoder_directory):
    model = gpuplan.load(cross_encoder_directory, device="numpy")
    expected = compute_unbatched_score(model, [3, 4], [5] * 35)
    np.testing.assert_allclose(model.rerank("a b", "c " * 99, truncate=True), [expected], atol=1e-5)
    for query, documents, message in (
        ("a b", ["c", "c " * 36], "document 2 with the query has 41 tokens.*max_length 40"),
        ("a " * 99_999, ["c"], "more than 80 tokens"),
        (None, ["c"], "the query must be str"),
        ("a", ["c", 1], "document 2 must be str"),
    ):
        with pytest.raises(UserError, match=message):
            model.rerank(query, documents)


def test_rejects_a_model_of_another_task(tmp_path):
    with pytest.raises(UserError, match="not a cross-encoder"):
        gpuplan.load(write_bert_directory(tmp_path), device="numpy").rerank("a", ["b"])
    write_bert_directory(tmp_path, CROSS_ENCODER_CONFIG | {"id2label": {"0": "no", "1": "yes"}})
    (tmp_path / "modules.json").unlink()
    with pytest.raises(UserError, match=r"id2label\.length is '2'"):
        gpuplan.load(tmp_path, device="numpy").rerank("a", ["b"])


def test_rerank_command_prints_the_best_lines_first(cross_encoder_directory, run_cli):
    documents = ["a b", "", "c d", "e"]
    scores = gpuplan.load(cross_encoder_directory, device="numpy").rerank("f", documents)
    (cross_encoder_directory / "lines.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(documents).encode())
    status, output, _ = run_cli(
        "rerank", cross_encoder_directory, "f", cross_encoder_directory / "lines.txt", "--top", 3, "--device", "numpy"
    )
    assert status == 0
    assert [json.loads(line) for line in output.splitlines()] == [
        {"index": index, "score": pytest.approx(scores[index]), "text": documents[index]}
        for index in np.argsort(-scores)[:3]
    ]
    assert "gpuplan rerank" in run_cli("run", cross_encoder_directory, "-p", "a")[2]
