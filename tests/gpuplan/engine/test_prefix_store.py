"""Prefixes evicted from the device are restored from host memory or from a directory."""

import os
import random
import shutil
import subprocess
import sys

import numpy as np
import openai
import pytest

import gpuplan
from gpuplan.engine.cache import page_transfers, prefix_offloader, sizing
from gpuplan.engine.cache.prefix_directory import PageKey, PrefixDirectory
from gpuplan.engine.config import PrefixStoreConfig
from gpuplan.engine.request import Request
from specs.ir.attributes import CacheKind
from specs.support.errors import UserError
from tests.support.engine_models import GREEDY, create_prompt, load_model, load_reference
from tests.support.generation import configure_engine, get_token_ids, run_requests
from tests.support.stub_models import wait_until

PAGE_BYTES = 64 * 2 * 16 * 4  # of the mixer "attention"


@pytest.fixture(autouse=True)
def use_small_sizes(monkeypatch):
    monkeypatch.setattr(sizing, "PREFILL_CHUNK_SIZE", 64)
    monkeypatch.setattr(prefix_offloader, "MIN_SNAPSHOT_TOKENS", 1)
    monkeypatch.setattr(page_transfers, "UPLOAD_BATCH_BYTES", 2 * PAGE_BYTES)


def create_engine(model, **store_config):
    return configure_engine(model, prefix_store=PrefixStoreConfig(**store_config), snapshot_slot_count=0)


def run_request(engine, request):
    """Return the generated tokens and the cached token count."""
    (events,) = run_requests(engine, request)
    engine.wait_for_saved_prefixes()
    return get_token_ids(events), events[-1].cached_token_count


@pytest.mark.slow
def test_evicted_prefix_is_restored_to_the_device(tmp_path, device):
    mixer = "hybrid_and_window"
    engine = create_engine(load_model(tmp_path, mixer, device))
    request, other_request = (Request(create_prompt(201, seed), 3, GREEDY) for seed in range(2))
    expected = load_reference(tmp_path, mixer).generate_tokens(request)
    run_requests(engine, request, other_request)
    assert run_request(engine, request) == (expected, 193)


@pytest.mark.parametrize("mixer", ["attention", "window", "hybrid_and_window"])
def test_random_requests_match_reference_when_the_store_evicts_pages(tmp_path, mixer):
    rng, reference = random.Random(1), load_reference(tmp_path, mixer, 320)
    store_config = PrefixStoreConfig(24 * PAGE_BYTES)
    engine = configure_engine(load_model(tmp_path, mixer, context=320), 2, cache_tokens=320, prefix_store=store_config)
    texts, restored_count = [create_prompt(200, seed) for seed in range(3)], 0
    for _ in range(8):
        prompts = [
            [*text[: rng.choice([280, 280, rng.randrange(280)])], rng.randrange(70)] for text in rng.sample(texts, 2)
        ]
        requests = [Request(prompt, 3, GREEDY) for prompt in prompts]
        for request, events in zip(requests, run_requests(engine, *requests), strict=True):
            assert get_token_ids(events) == reference.generate_tokens(request)
            texts.append(request.prompt_token_ids + get_token_ids(events))
            restored_count += events[-1].cached_token_count
        assert engine.runner.page_transfers.store.memory_bytes <= store_config.memory_bytes
    assert restored_count > 1000


@pytest.mark.parametrize(("mixer", "cached_count"), [("attention", 192), ("hybrid_and_window", 193)])
def test_directory_restores_a_prefix_only_for_the_same_model(tmp_path, mixer, cached_count):
    request, store_config = Request(create_prompt(201), 3, GREEDY), {"directory": tmp_path / "prefixes"}
    expected, _ = run_request(create_engine(load_model(tmp_path, mixer), **store_config), request)
    assert run_request(create_engine(load_model(tmp_path, mixer), **store_config), request) == (expected, cached_count)
    for other_model in (load_model(tmp_path, mixer, cache_type="int8"), load_model(tmp_path, mixer, context=512)):
        assert run_request(create_engine(other_model, **store_config), request)[1] == 0
    modes = {path.stat().st_mode & 0o777 for path in [tmp_path / "prefixes", *(tmp_path / "prefixes").rglob("*")]}
    assert modes == {0o600, 0o700}


def test_rewritten_weights_invalidate_the_directory(tmp_path, get_model_file):
    path = shutil.copy(get_model_file("tiny", "f16"), tmp_path / "model.gguf")

    def count_cached_tokens():
        engine = create_engine(gpuplan.load(path, device="numpy", context=128), directory=tmp_path)
        return run_request(engine, Request(create_prompt(65), 1))[1]

    assert [count_cached_tokens(), count_cached_tokens()] == [0, 64]
    with path.open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"\0\0")
    assert count_cached_tokens() == 0


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:99] + b"x" + data[100:], lambda _: b""])
def test_damaged_file_is_recomputed_and_replaced(tmp_path, damage):
    request = Request(create_prompt(201), 3, GREEDY)
    expected, _ = run_request(create_engine(load_model(tmp_path), directory=tmp_path), request)
    (path,) = tmp_path.glob("*/full-128-*")
    path.write_bytes(damage(path.read_bytes()))
    for cached_count in (64, 192):
        assert run_request(create_engine(load_model(tmp_path), directory=tmp_path), request) == (expected, cached_count)


def test_directory_evicts_the_end_of_the_oldest_prefix_and_no_foreign_file(tmp_path):
    engine = create_engine(load_model(tmp_path), memory_bytes=0, directory=tmp_path, directory_bytes=6 * PAGE_BYTES)
    (directory,) = tmp_path.glob("gpuplan-*")
    (directory / "notes.txt").write_text("kept")
    requests = [Request(create_prompt(201, seed), 1) for seed in range(2)]
    for request in requests:
        run_request(engine, request)
        run_request(engine, request)  # marks its files as used, after they were written
    assert sum(path.stat().st_size for path in directory.iterdir()) <= 6 * PAGE_BYTES
    assert (run_request(engine, requests[0])[1], (directory / "notes.txt").read_text()) == (128, "kept")


def test_rejects_a_directory_that_others_can_access(tmp_path):
    PrefixDirectory(tmp_path, 1).path.chmod(0o755)
    with pytest.raises(UserError, match="only you can access"):
        PrefixDirectory(tmp_path, 1)


KILLED_WRITER_SCRIPT = """
import os, pathlib, sys, numpy
from gpuplan.engine.cache import prefix_directory as module
module._compute_checksum = lambda *_: os._exit(9)
key = module.PageKey(module.CacheKind.FULL, 64, bytes(32))
module.PrefixDirectory(pathlib.Path(sys.argv[1]), 30_000).write_page(key, numpy.ones(20_000, "u1"))
"""


def test_killed_writer_leaves_no_page_and_its_partial_file_is_evicted(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path], timeout=60).returncode == 9
    directory, key = PrefixDirectory(tmp_path, 30_000), PageKey(CacheKind.FULL, 64, bytes(32))
    assert (directory.has_page(key), len(list(directory.path.iterdir()))) == (False, 1)
    directory.write_page(key, np.ones(20_000, np.uint8))
    assert [path.name for path in directory.path.iterdir()] == [key.file_name]


@pytest.mark.slow
def test_server_reuses_a_prefix_after_it_was_killed(tmp_path, get_model_file):
    command = [sys.executable, "-m", "gpuplan", "serve", get_model_file("tiny", "f16"), "--device", "numpy"]
    replies = []
    for _ in range(2):
        with subprocess.Popen(
            [*command, "--port", "0", "--prefix-cache", tmp_path], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                client = openai.OpenAI(base_url=server.stderr.readline().split()[-1], api_key="unused", max_retries=0)
                replies.append(client.completions.create(model="", prompt=create_prompt(130), temperature=0))
                wait_until(lambda: len(list(tmp_path.glob("*/full-*[!p]"))) == 2)
            finally:
                server.kill()
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 128]
    assert replies[0].choices[0].text == replies[1].choices[0].text
