"""Rejected drafts leave the pages of sliding-window layers, and the saved prefixes, correct."""

import pytest

from gpuplan.engine.cache import sizing
from gpuplan.engine.config import PrefixStoreConfig
from gpuplan.engine.request import Request
from tests.gpuplan.engine.speculative.test_speculator import patch_draft_proposer
from tests.support.engine_models import GREEDY, create_prompt, load_model, load_reference
from tests.support.generation import configure_engine, get_token_ids, run_requests


@pytest.mark.parametrize("mixer", ["attention_and_window", "hybrid_and_window"])
def test_drafts_match_reference_while_window_pages_are_reused(tmp_path, mixer, monkeypatch):
    monkeypatch.setattr(sizing, "PREFILL_CHUNK_SIZE", 128)
    reference, request = load_reference(tmp_path, mixer, 1024), Request(create_prompt(630), 150, GREEDY)
    text = request.prompt_token_ids + reference.generate_tokens(Request(request.prompt_token_ids, 160, GREEDY))
    other_request = Request(create_prompt(1000, 1), 1, GREEDY)
    patch_draft_proposer(monkeypatch, [text, other_request.prompt_token_ids])
    model = load_model(tmp_path, mixer, context=1024, speculate="auto")
    engine = configure_engine(model, prefix_store=PrefixStoreConfig())
    events, _, next_events = run_requests(engine, request, other_request, Request(text[:782], 8, GREEDY))
    assert (get_token_ids(events), get_token_ids(next_events)) == (text[630:780], text[782:])
    assert 0 < events[-1].accepted_token_count < events[-1].drafted_token_count
    assert next_events[-1].cached_token_count >= 768
