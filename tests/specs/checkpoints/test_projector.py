from pathlib import Path

import pytest

from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.projector import list_projector_names, merge_projector


@pytest.mark.parametrize(
    ("model_name", "expected", "unrelated"),
    [
        ("Qwen3.5-4B-UD-Q4_K_XL.gguf", ["mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-Q8_0.gguf"], ["mmproj.txt"]),
        (
            "gemma-3-4b-it-Q4_0.gguf",
            ["mmproj-model-f16-4B.gguf", "mmproj-model-f16.gguf"],
            ["mmproj-model-f16-12B.gguf"],
        ),
        ("Qwen3.5-4B.Q8_0.gguf", ["Qwen3.5-4B.mmproj-f16.gguf"], ["mmproj-Qwen3VL-4B.gguf", "mmproj-Qwen3-4B.gguf"]),
        ("Qwen3.5-2B-Q8_0.gguf", [], ["mmproj-Qwen3.5-35B-A3B-F16.gguf", "Qwen3.5-2B-F16.gguf"]),
        ("UD-Q8_K_XL/m-00001-of-00002.gguf", ["mmproj-F16.gguf"], ["Q4_0/mmproj-F16.gguf"]),
        ("small/m.gguf", ["small/mmproj-m.gguf"], ["mmproj-F16.gguf"]),
    ],
)
def test_lists_only_the_projectors_of_the_model_best_first(model_name, expected, unrelated):
    assert list_projector_names(model_name, [*unrelated, *expected[::-1]]) == expected


@pytest.mark.parametrize(
    ("projector_name", "width", "is_merged"),
    [("Qwen3.5 35B A3B", 2048, True), ("", 2048, True), ("Qwen3.5-2B", 2048, False), ("", 1024, False)],
)
def test_merges_only_a_projector_of_the_same_width_and_size(projector_name, width, is_merged):
    metadata = {"general.name": "Qwen3.5-35B-A3B-tuned", "qwen35moe.embedding_length": 2048}
    projector_metadata = {"general.name": projector_name, "clip.vision.projection_dim": width}
    model = Checkpoint("gguf", Path(), "qwen35moe", metadata, {})
    assert bool(merge_projector(model, Checkpoint("gguf", Path(), "clip", projector_metadata, {}))) == is_merged
