from pathlib import Path

import numpy as np
import pytest

import gpuplan
from gpuplan.diagnostics import bench
from gpuplan.engine.request import Request
from gpuplan.tasks.generation import stream_token_ids
from tests.support.engine_models import GREEDY
from tests.support.generation import ReferenceModel, configure_engine, get_token_ids, run_requests
from tests.support.recurrent_model import RECURRENT_MODEL_SPEC

TOKEN_IDS = np.random.default_rng(0).integers(0, 50, 12).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory, device):
    (path := tmp_path_factory.mktemp("recurrent") / "spec.yaml").write_text(RECURRENT_MODEL_SPEC)
    return gpuplan.load(path, device=device, context=64)


@pytest.fixture
def engine(model):
    return configure_engine(model, 3)


@pytest.fixture(scope="module")
def generate_expected_tokens(model):
    """Return a function for the greedy continuation, which evaluates the whole text on NumPy for each token."""
    reference = ReferenceModel(model)

    def generate_greedy_tokens(prompt, token_count):
        token_ids = list(prompt)
        for _ in range(token_count):
            token_ids.append(int(reference.compute_logits(token_ids)[-1].argmax()))
        return token_ids[-token_count:]

    return generate_greedy_tokens


def generate_tokens_and_cancel(engine, prompt, token_count, **settings):
    """Return the first `token_count` tokens of a request that is then cancelled with steps in flight."""
    stream = stream_token_ids(engine, Request(prompt, 30, GREEDY, **settings), prepare=False)
    return [next(stream) for _ in range(token_count)]


def assert_continuation_matches(engine, generate_expected_tokens, prompt, cached_token_count, **settings):
    (events,) = run_requests(engine, Request(prompt, 6, GREEDY, **settings))
    assert (get_token_ids(events), events[-1].cached_token_count) == (
        generate_expected_tokens(prompt, 6),
        cached_token_count,
    )


@pytest.mark.slow
def test_batched_sequences_match_full_recomputation(engine, generate_expected_tokens):
    prompts = [TOKEN_IDS[:1], TOKEN_IDS[:11], TOKEN_IDS[4:9]]
    all_events = run_requests(engine, *(Request(prompt, 7, GREEDY, max_chunk_size=6) for prompt in prompts))
    assert list(map(get_token_ids, all_events)) == [generate_expected_tokens(prompt, 7) for prompt in prompts]


@pytest.mark.slow
@pytest.mark.parametrize("token_count", [1, 2, 7])
def test_cancelled_generation_continues_from_its_last_token(engine, generate_expected_tokens, token_count):
    prompt = TOKEN_IDS[:5] + generate_tokens_and_cancel(engine, TOKEN_IDS[:5], token_count) + TOKEN_IDS[5:7]
    assert_continuation_matches(engine, generate_expected_tokens, prompt, cached_token_count=5 + token_count - 1)


def test_snapshot_at_max_cached_length_is_reused_after_later_generations(engine, generate_expected_tokens):
    generate_tokens_and_cancel(engine, TOKEN_IDS[:6], 9, max_cached_length=5)
    for suffix in (TOKEN_IDS[6:7], TOKEN_IDS[7:12]):
        assert_continuation_matches(
            engine, generate_expected_tokens, TOKEN_IDS[:5] + suffix, cached_token_count=5, max_cached_length=5
        )


def test_overwritten_state_is_recomputed(engine, generate_expected_tokens):
    generate_tokens_and_cancel(engine, TOKEN_IDS[:5], 7)
    assert_continuation_matches(engine, generate_expected_tokens, TOKEN_IDS[:6], cached_token_count=0)


def test_bench_prefills_its_prefix_once(model, monkeypatch):
    monkeypatch.setattr(bench, "WARM_UP_SECONDS", 0)
    initial_token_count = model.engine.prefilled_token_count
    assert [row["test"] for row in bench.run_benchmark(model.engine, 5, 6, 5, 3, 2)] == ["pp5", "tg6"]
    assert model.engine.prefilled_token_count - initial_token_count == 3 * (6 + 3 * 5 + 3 * 1)


def test_model_without_recurrent_state_has_no_slots(get_model_file):
    assert (
        gpuplan.load(get_model_file("tiny", "f16"), device="numpy").runner.sizing.get_batch_shape(1).state_slot_count
        == 0
    )


@pytest.mark.slow
def test_explain_analyze_preserves_the_state(model, engine, generate_expected_tokens):
    prompt = TOKEN_IDS[:5] + generate_tokens_and_cancel(engine, TOKEN_IDS[:5], 3)
    assert "recurrence threads=" in str(model.explain(depth=9, analyze=True, why=True))
    assert_continuation_matches(engine, generate_expected_tokens, prompt, cached_token_count=7)


def test_documented_example_has_matching_decode_and_prefill_logits(tmp_path):
    page = (Path(__file__).parents[3] / "docs/state.md").read_text(encoding="utf-8")
    (tmp_path / "example.yaml").write_text(page.split("```")[1].removeprefix("yaml"))
    model = gpuplan.load(tmp_path / "example.yaml", device="numpy")
    expected = model.logits(TOKEN_IDS)
    assert expected.std() > 1
    np.testing.assert_allclose(model.logits(TOKEN_IDS, chunk_size=1), expected, atol=1e-4)
