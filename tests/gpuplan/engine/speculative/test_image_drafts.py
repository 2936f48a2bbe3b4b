"""A draft model or head sees only an image's placeholders, and cannot change the tokens that follow it."""

import pytest

import gpuplan
from tests.support.image_models import create_image, create_message, generate_text, load_image_model
from tests.support.stub_models import write_stub_model

HEAD = """  draft:
    inputs:
      features: f32[T, 16]
    graph:
      next_features: layer(embed_images(table[tokens]) + features, 0)
      logits: next_features @ table.T
    outputs: [logits, next_features]
"""


@pytest.mark.parametrize("has_head", [False, True])
def test_drafts_leave_the_reply_unchanged(tmp_path, tmp_path_factory, has_head):
    reference, message = load_image_model(tmp_path, speculate="off"), create_message("A", create_image(5, 4), "B")
    path = reference.spec.path
    path.write_text(path.read_text().replace("  logits:", "  features: hidden\n  logits:") + HEAD * has_head)
    draft = None if has_head else write_stub_model(tmp_path_factory.mktemp("draft"))[1]
    model = gpuplan.load(reference.checkpoint.path, path, "numpy", "exact", context=256, draft=draft)
    generation = model.generate([message], 8, temperature=0)
    assert "".join(generation) == generate_text(reference, message)
    assert generation.read_draft_counts()[0]
