"""Cases in which other GGUF readers were slow or incorrect."""

import tracemalloc
from dataclasses import replace

import gguf
import numpy as np
import pytest

import gpuplan
from benchmarks import synthetic
from specs.checkpoints.loader import open_checkpoint
from tests.support.files.gguf_files import open_gguf_writer


@pytest.mark.slow
def test_reading_large_vocabulary_has_bounded_memory(get_model_file):
    """gguf.GGUFReader uses 490 MB for a vocabulary of this size."""
    path = get_model_file("qwen3-0.6b", "q8_0", sparse=True)
    tracemalloc.start()
    try:
        token_count = len(open_checkpoint(path).metadata["tokenizer.ggml.tokens"])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert token_count > 150_000 and peak_bytes < 50e6


def test_output_weight_in_last_shard_is_not_treated_as_tied(tmp_path):
    synthetic.write_synthetic_model(
        unsplit_path := tmp_path / "whole.gguf",
        replace(synthetic.MODEL_SHAPES["tiny"], has_tied_embeddings=False),
        "f16",
    )
    reader = gguf.GGUFReader(unsplit_path)
    with open_gguf_writer(tmp_path / "part.gguf", "llama", split_max_tensors=8) as writer:
        for name, field in reader.fields.items():
            if name.startswith("llama."):
                writer.add_key_value(name, field.contents(), field.types[0])
        for tensor in sorted(reader.tensors, key=lambda tensor: tensor.name == "output.weight"):
            writer.add_tensor(tensor.name, tensor.data)
    first_shard, *_, last_shard = sorted(tmp_path.glob("part-*"))
    split_model, unsplit_model = (
        gpuplan.load(path, device="numpy", context=64) for path in (first_shard, unsplit_path)
    )
    assert split_model.checkpoint.tensors["output.weight"].path == last_shard
    np.testing.assert_array_equal(split_model.logits([5, 9]), unsplit_model.logits([5, 9]))
