"""Requests with images give the same tokens in any batch, chunking and state of the prefix cache."""

import numpy as np
import pytest

import gpuplan
from gpuplan.engine.cache import sizing
from gpuplan.engine.config import PrefixStoreConfig
from gpuplan.engine.encoder_runner import EncoderRunner
from gpuplan.engine.request import Request
from tests.gpuplan.engine.speculative.test_speculator import patch_draft_proposer
from tests.support.engine_models import GREEDY
from tests.support.generation import configure_engine, get_token_ids, run_requests
from tests.support.image_models import MIXERS, WINDOW, create_image, create_message, load_image_model
from tests.support.stub_models import VOCAB_SIZE

CHUNK_SIZE = 64
IMAGES = [create_image(5, 9), create_image(8, 3, seed=1)]
MESSAGE = create_message("A" * 30, IMAGES[0], "B", IMAGES[1], "C" * 12)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(sizing, "PREFILL_CHUNK_SIZE", CHUNK_SIZE)


def create_request(model, *messages, max_tokens=6):
    token_ids, encoder_inputs = model.prompt_encoder.encode_messages(messages, None)
    return Request(token_ids, max_tokens, GREEDY, encoder_inputs=encoder_inputs)


def compute_expected_logits(model, token_ids, images, is_bidirectional):
    """Evaluate the stub model in NumPy, with dense masks."""
    table = np.cos(np.arange(VOCAB_SIZE * 16).reshape(-1, 16) ** 1.5)
    x, biases, image_numbers = table[token_ids], np.zeros((len(token_ids), 16)), np.zeros(len(token_ids))
    positions, pending_images = np.zeros((0, 3)), list(images)
    while (start := len(positions)) < len(token_ids):
        offsets = np.zeros((1, 3))
        if token_ids[start] == model.tokenizer.special_token_ids["<pixel>"]:
            red = pending_images.pop(0)[..., 0]
            offsets, rows = np.indices((1, *red.shape)).reshape(3, -1).T, slice(start, start + red.size)
            x[rows] = np.sin(red.reshape(-1, 1) * np.arange(1, 17) / 64)
            biases[rows], image_numbers[rows] = x[rows, ::-1] / 2, start
        positions = np.concatenate([positions, positions.max(initial=-1) + 1 + offsets])
    angles = positions[:, None, [0, 1, 2, 0]] * 100 ** -(np.arange(4) / 4)
    distances = np.subtract.outer(*[np.arange(len(token_ids))] * 2)
    is_visible = (distances >= 0) | (is_bidirectional & (image_numbers[:, None] == image_numbers) & (image_numbers > 0))
    for window in (np.inf, WINDOW if is_bidirectional else np.inf):
        heads = x.reshape(-1, 2, 8)
        pairs = (heads[..., :4] + 1j * heads[..., 4:]) * np.exp(1j * angles)
        weights = np.exp(0.1 * np.einsum("qhd,khd->hqk", pairs, pairs.conj()).real) * (
            is_visible & (distances < window)
        )
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), heads)
        x = np.sin(3 * mixed.reshape(-1, 16) + x) + biases
    return 4 * np.sin(x @ table.T * 5) - np.where(abs(np.arange(VOCAB_SIZE) - 64) < 32, 0, 20)


def generate_expected_tokens(model, request, images, is_bidirectional):
    token_ids = list(request.prompt_token_ids)
    for _ in range(request.max_tokens):
        token_ids.append(int(compute_expected_logits(model, token_ids, images, is_bidirectional)[-1].argmax()))
    return token_ids[-request.max_tokens :]


@pytest.mark.parametrize("mixer", ["causal", "bidirectional"])
@pytest.mark.parametrize("chunk_size", [None, 7, 1])
def test_logits_match_numpy_for_any_chunk_size(tmp_path, mixer, chunk_size):
    model = load_image_model(tmp_path, mixer)
    expected = compute_expected_logits(model, model.encode([MESSAGE]), IMAGES, mixer == "bidirectional")
    np.testing.assert_allclose(model.logits([MESSAGE], chunk_size), expected, atol=1e-3)


@pytest.mark.slow
def test_text_and_image_requests_share_steps_on_the_device(tmp_path, device):
    """Decode steps are submitted several at a time, so they must keep each sequence's offset of positions."""
    model = load_image_model(tmp_path, "bidirectional", device)
    cases = [(create_message("Text"), []), (MESSAGE, IMAGES)]
    requests = [create_request(model, message, max_tokens=20) for message, _ in cases]
    all_events = run_requests(configure_engine(model, 2), *requests)
    for request, events, (_, images) in zip(requests, all_events, cases, strict=True):
        assert get_token_ids(events) == generate_expected_tokens(model, request, images, True)
    assert any(
        key.batch.has_images and key.batch.sequence_count == 2 for key in model.runner.plan_selector.compiled_plans
    )


@pytest.mark.slow(except_ids="^bidirectional")
@pytest.mark.parametrize("mixer", MIXERS)
def test_preempted_requests_match_sequential_generation(tmp_path, mixer):
    model = load_image_model(tmp_path, mixer)
    messages = [create_message("A" * length, create_image(6, 7, length), "B") for length in (5, 12, 60)]
    requests = [create_request(model, message, max_tokens=40) for message in (create_message("Text"), *messages)]
    engine = configure_engine(model, enable_prefix_caching=False)
    expected = list(map(get_token_ids, run_requests(engine, *requests)))
    engine = configure_engine(model, 4, cache_tokens=256)
    assert list(map(get_token_ids, run_requests(engine, *requests))) == expected
    assert engine.preemption_count


@pytest.mark.slow(except_ids="^causal")
@pytest.mark.parametrize("mixer", MIXERS)
def test_same_image_hits_the_prefix_cache_and_another_image_misses_it(tmp_path, mixer, monkeypatch):
    model, reference = (load_image_model(tmp_path, mixer) for _ in range(2))
    engine, tower_runs = configure_engine(model), record_tower_runs(monkeypatch, model)
    (image, other_image), later_turn = (create_image(8, 8), create_image(8, 8)), create_message("More")
    other_image[-1, -1, 0] ^= 128

    def run_turn(*messages):
        request = create_request(model, *messages)
        (events,), (expected_events,) = (
            run_requests(tested_engine, request)
            for tested_engine in (engine, configure_engine(reference, enable_prefix_caching=False))
        )
        assert get_token_ids(events) == get_token_ids(expected_events)
        return events[-1].cached_token_count

    assert run_turn(create_message(image, "A" * 12)) == 0
    assert run_turn(create_message(image.copy(), "A" * 12), later_turn) > 66 and len(tower_runs) == 1
    assert run_turn(create_message(other_image, "A" * 12), later_turn) <= 2 and len(tower_runs) == 2


def record_tower_runs(monkeypatch, model):
    runs, submit_run = [], EncoderRunner.submit_run

    def record_run(self, *arguments):
        runs.extend([None] * (self is model.runner.encoder))
        return submit_run(self, *arguments)

    monkeypatch.setattr(EncoderRunner, "submit_run", record_run)
    return runs


@pytest.mark.slow(except_ids="^causal")
@pytest.mark.parametrize("mixer", ["causal", "bidirectional"])
def test_saved_prefix_matches_only_the_same_image_and_tower(tmp_path, mixer):
    """The restored pages end inside the image."""
    model, image = load_image_model(tmp_path, mixer), create_image(6, 10)

    def run_request(model, image):
        engine = configure_engine(model, prefix_store=PrefixStoreConfig(directory=tmp_path / "prefixes"))
        request = create_request(model, create_message("A" * 30, image))
        (events,) = run_requests(engine, request)
        engine.wait_for_saved_prefixes()
        return get_token_ids(events), events[-1].cached_token_count

    token_ids, _ = run_request(model, image)
    assert run_request(model, image) == (token_ids, 64)
    assert run_request(model, image[::-1])[1] == 0
    assert run_request(model, image.reshape(10, 6, 3))[1] == 0
    spec_path = model.spec.path
    spec_path.write_text(spec_path.read_text().replace("/ 64", "/ 32"))
    changed_model = gpuplan.load(model.checkpoint.path, spec_path, "numpy", "exact", context=256)
    assert run_request(changed_model, image)[1] == 0


@pytest.mark.slow
def test_drafts_keep_the_offset_of_positions(tmp_path, monkeypatch):
    model = load_image_model(tmp_path, speculate="auto")
    request = create_request(model, MESSAGE, max_tokens=30)
    expected = generate_expected_tokens(model, request, IMAGES, False)
    patch_draft_proposer(monkeypatch, [[*request.prompt_token_ids, *expected, *[0] * 16]])
    (events,) = run_requests(configure_engine(model), request)
    assert get_token_ids(events) == expected and events[-1].accepted_token_count


def test_prefill_chunk_grows_to_hold_a_bidirectional_image(tmp_path):
    model, image = load_image_model(tmp_path, "bidirectional"), create_image(9, 10)
    requests = [create_request(model, message) for message in (create_message("Text"), create_message("A", image))]
    all_events = run_requests(configure_engine(model, 2), *requests)
    for request, events, images in zip(requests, all_events, ([], [image]), strict=True):
        assert get_token_ids(events) == generate_expected_tokens(model, request, images, True)
    assert model.runner.prefill_chunk_size == 96
