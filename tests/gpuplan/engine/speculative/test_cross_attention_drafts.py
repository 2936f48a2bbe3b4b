"""Speculation with an encoder-decoder."""

import pytest

from gpuplan.api.drafting import create_runners
from gpuplan.runtime.model_source import ModelSource
from specs.support.errors import UserError
from tests.gpuplan.engine.speculative.test_speculator import patch_draft_proposer
from tests.support.encoder_decoders import create_request, load_encoder_decoder
from tests.support.engine_models import create_prompt, load_model
from tests.support.generation import configure_engine, get_token_ids, run_requests


def test_drafts_do_not_change_the_output(tmp_path, monkeypatch):
    model = load_encoder_decoder(tmp_path)
    requests = [create_request(model, create_prompt(length), [index], 12) for index, length in enumerate((70, 5))]
    expected = list(map(get_token_ids, run_requests(configure_engine(model, 2, enable_speculation=False), *requests)))
    patch_draft_proposer(monkeypatch, [[index, *token_ids] for index, token_ids in enumerate(expected)])
    all_events = run_requests(configure_engine(model, 2), *requests)
    assert list(map(get_token_ids, all_events)) == expected
    assert all(events[-1].accepted_token_count for events in all_events)


def test_rejects_a_draft_model(tmp_path):
    model, draft_runner = load_encoder_decoder(tmp_path), load_model(tmp_path).runner
    with pytest.raises(UserError, match="--draft does not support encoder-decoders"):
        create_runners(ModelSource(model.spec, None), model.executable_cache, None, "F32", True, draft_runner)
