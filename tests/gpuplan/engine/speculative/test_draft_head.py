"""A draft head reads the correct features after rejected drafts, in batches and with a cached prefix."""

import numpy as np
import pytest

import gpuplan
from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from gpuplan.engine.cache.sizing import create_standalone_chunk
from gpuplan.engine.request import Request
from gpuplan.engine.speculative import draft_model, verification_plans
from specs.ir.sampling import SamplingParams
from specs.support.errors import SpecError
from tests.support.engine_models import GREEDY, create_prompt
from tests.support.generation import ReferenceModel, configure_engine, get_token_ids, run_requests

# Both graphs mostly predict a token from the one before it, so some drafts are accepted and some are not.
SPEC = """spec: 1
import: [nn]
inputs:
  tokens: i32[T]
  positions: i32[T]
blocks:
  mix(x):
    heads: split_heads(x, 8)
    rotated: rope(heads, positions, rope_frequencies(8, 100))
    return: join_heads(attention(rotated, cache(rotated[..., ::-1]), cache(heads), scale=0.3))
graph:
  table: cos(arange(70 * 16).reshape(-1, 16) ** 1.5)
  features: table[tokens] + 1.5 * mix(table[tokens])
  logits: features @ table[::-1].T
outputs: [logits]
entry_points:
  draft:
    inputs:
      features: f32[T, 16]
    graph:
      next_features: table[tokens] + 2 * mix(features[:, ::-1])
      logits: next_features @ table[::-1].T
    outputs: [logits, next_features]
"""


def load_model(directory, spec=SPEC, device="numpy", **options):
    (path := directory / "model.yaml").write_text(spec)
    return gpuplan.load(path, device=device, precision="exact", context=128, **options)


def run_uncached_step(runner, token_ids, **inputs):
    batch = runner.sizing.get_batch_shape(len(token_ids))
    inputs |= {
        "tokens": token_ids,
        "batch": batch.pack_metadata([create_standalone_chunk(batch, 0, 0, len(token_ids))]),
    }
    return ReferenceExecutable(ReferenceInterpreter(), runner.build_graph(batch, False)).submit(inputs).result()


@pytest.mark.parametrize(("max_sequence_count", "max_feature_count"), [(1, 2048), (3, 2048), (1, 9)])
def test_drafts_match_an_uncached_head(tmp_path, monkeypatch, max_sequence_count, max_feature_count):
    monkeypatch.setattr(draft_model, "MAX_PENDING_FEATURES", max_feature_count)
    model, drafts = load_model(tmp_path), []
    proposer, propose_drafts = model.engine._speculator._draft_model, draft_model.DraftModelProposer.propose_drafts

    def record_drafts(draft_lengths):
        proposed_drafts = propose_drafts(proposer, draft_lengths)
        for sequence, draft in proposed_drafts.items():
            drafts.append((list(sequence.token_ids), proposer._states[sequence].token_offset, draft))
        return proposed_drafts

    proposer.propose_drafts = record_drafts
    requests = [Request(create_prompt(20 + seed, seed), 16, GREEDY) for seed in (0, 1, 2, 2)]
    all_events = run_requests(configure_engine(model, max_sequence_count), *requests[:3])
    all_events += run_requests(model.engine, requests[3])
    reference = ReferenceModel(load_model(tmp_path, speculate="off"))
    assert list(map(get_token_ids, all_events)) == list(map(reference.generate_tokens, requests))
    assert (
        0
        < sum(events[-1].accepted_token_count for events in all_events)
        < sum(events[-1].drafted_token_count for events in all_events)
    )
    # A cached prefix has no features.
    assert {offset == 1 for _, offset, _ in drafts} == {False, max_feature_count > 20}
    for token_ids, offset, draft in drafts[::2]:
        features = run_uncached_step(model.runner, token_ids)["features"][offset - 1 : -1]
        for index, token_id in enumerate(draft[:2]):
            outputs = run_uncached_step(model._draft_runner, token_ids[offset:] + draft[:index], features=features)
            assert token_id == outputs["logits"][-1].argmax()
            features = np.concatenate([features, outputs["next_features"][-1:]])


@pytest.mark.slow
def test_head_drafts_on_the_device(tmp_path, device, monkeypatch):
    monkeypatch.setattr(verification_plans, "list_verification_sizes", lambda *_: [3])
    request = Request(create_prompt(5), 20, SamplingParams(), 1)
    (events,) = run_requests(configure_engine(load_model(tmp_path, device=device)), request)
    assert get_token_ids(events) == ReferenceModel(load_model(tmp_path)).generate_tokens(request)
    assert events[-1].accepted_token_count >= 5


def test_model_runs_without_a_head_that_cannot_be_bound(tmp_path, capsys):
    model, request = load_model(tmp_path, SPEC.replace("f32[T, 16]", "f32[T, 12]")), Request([1, 2], 4, GREEDY)
    assert len(get_token_ids(run_requests(model.engine, request)[0])) == 4
    assert capsys.readouterr().err.count("The draft head is not used") == 1


def test_rejects_a_head_without_the_required_names(tmp_path):
    with pytest.raises(SpecError, match="`logits` and `next_features`"):
        load_model(tmp_path, SPEC.replace("[logits, next_features]", "[logits]"))
