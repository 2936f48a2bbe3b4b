"""The public API from several threads, and from forked processes."""

import gc
import json
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import gpuplan
from benchmarks.support.encoder_checkpoints import TINY_CONFIGS, write_model_directory
from executors.locking import RUNTIME_LOCK
from gpuplan import UserError
from tests.support.stub_models import load_stub_model, request_chat_completion, run_test_server

THREAD_COUNT = 4
TIMEOUT_SECONDS = 300  # only a deadlock reaches it
DOUBLING_SPEC = "spec: 1\ninputs:\n  x: f32[N]\ngraph:\n  y: x * 2\noutputs: [y]\n"
SCHEMA = {"type": "array", "items": {"type": "integer"}, "minItems": 30}


@pytest.fixture(autouse=True)
def shorten_thread_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def spec_path(tmp_path):
    (path := tmp_path / "double.yaml").write_text(DOUBLING_SPEC)
    return path


def run_in_threads(function, thread_count=THREAD_COUNT):
    """Return `function(index)` of each thread. A barrier synchronizes their start."""
    barrier = threading.Barrier(thread_count)

    def run_thread(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(run_thread, range(thread_count), timeout=TIMEOUT_SECONDS))


@pytest.mark.parametrize("is_shared", [True, False])
def test_array_calls_are_thread_safe(spec_path, any_device, is_shared):
    shared_model = gpuplan.load(spec_path, device=any_device)
    shared_model.executable_cache.max_entry_count = 2  # so that threads evict each other's executables

    def run_call_loop(index):
        model = shared_model if is_shared else gpuplan.load(spec_path, device=any_device)
        for step in range(40):
            x = np.arange(8 + step // 10, dtype=np.float32) + 1000 * index + step
            np.testing.assert_array_equal(model(x=x)["y"], 2 * x)
            doubled = model.on_device(x=model.to_device(x))["y"]
            quadrupled = model.on_device(x=doubled)["y"]
            model.wait()
            np.testing.assert_array_equal(np.asarray(quadrupled), 4 * x)

    run_in_threads(run_call_loop)


def test_concurrent_calls_lose_no_state_update(tmp_path, any_device):
    (path := tmp_path / "counter.yaml").write_text(
        "spec: 1\ninputs:\n  x: f32[1]\nstate:\n  total:\n    type: f32[1]\n    next: y\n"
        "graph:\n  y: total + x\noutputs: [y]\n"
    )
    model = gpuplan.load(path, device=any_device)
    totals = run_in_threads(lambda _: [model(x=[1.0])["y"][0] for _ in range(50)])
    assert sorted(np.ravel(totals)) == list(range(1, 50 * THREAD_COUNT + 1))


def test_device_arrays_can_be_read_and_freed_on_other_threads(spec_path, device):
    model = gpuplan.load(spec_path, device=device)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(np.asarray, model.on_device(x=np.full(8, step, "f"))["y"]) for step in range(300)]
    assert [future.result().tolist() for future in futures] == [[2 * step] * 8 for step in range(300)]


def test_cycle_collector_does_not_release_a_reusable_buffer(spec_path, device):
    model, x = gpuplan.load(spec_path, device=device), np.ones(8, "f")
    cycle = [model.on_device(x=x)["y"]]
    cycle.append(cycle)
    del cycle
    gc.collect()
    np.testing.assert_array_equal(model(x=x)["y"], 2 * x)


def test_concurrent_loading_and_planning_leave_process_state_unchanged(spec_path, device):
    def run_explain_loop(_):
        return [gpuplan.load(spec_path, device=device).explain(dims={"N": 64}) for _ in range(10)]

    run_explain_loop(0)  # an import may add a filter
    filters = list(warnings.filters)
    run_in_threads(run_explain_loop)
    assert gc.isenabled()
    assert warnings.filters == filters


def test_explain_and_tune_do_not_affect_concurrent_calls(spec_path, device, monkeypatch):
    monkeypatch.setattr(device, "add_timings", lambda _: None)
    model, is_finished = gpuplan.load(spec_path, device=device), threading.Event()

    def run_thread(index):
        if index == 0:
            try:
                model.explain(dims={"N": 8}, analyze=True)
                model.tune(dims={"N": 8}, seconds=0.1)
            finally:
                is_finished.set()
        while not is_finished.wait(0.001):
            assert model(x=np.full(8, index, "f"))["y"].tolist() == [2 * index] * 8

    run_in_threads(run_thread)


@pytest.mark.slow(except_ids="numpy")
def test_embed_is_thread_safe_with_mixed_truncate_settings(tmp_path, any_device):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate("abcdefg")}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_model_directory(tmp_path, TINY_CONFIGS["MiniLM"])
    texts = [f"{word} a " * 30 for word in "bcde"]  # longer than the model's 40 tokens
    expected = [gpuplan.load(tmp_path, device=any_device).embed(text, truncate=True) for text in texts]
    model = gpuplan.load(tmp_path, device=any_device)

    def run_embed_loop(index):
        for _ in range(25):
            np.testing.assert_array_equal(model.embed([texts[index]], truncate=True), expected[index])
            with pytest.raises(UserError, match="has 60 tokens"):
                model.embed([texts[index]])
        return model.embedder

    assert len(set(run_in_threads(run_embed_loop))) == 1


@pytest.mark.slow(except_ids="numpy")
def test_classify_is_thread_safe(tmp_path, any_device):
    model = gpuplan.load(write_model_directory(tmp_path, TINY_CONFIGS["ViT"]), device=any_device)
    images = np.random.default_rng(0).integers(0, 256, (THREAD_COUNT, 12, 12, 3), np.uint8)
    actual = run_in_threads(lambda index: [model.classify(images[index]) for _ in range(10)])
    assert actual == [[model.classify(image)] * 10 for image in images]


def test_input_iterator_blocking_on_another_thread_does_not_deadlock(tmp_path, spec_path):
    classifier = gpuplan.load(write_model_directory(tmp_path, TINY_CONFIGS["ViT"]), device="numpy")
    model = gpuplan.load(spec_path, device="numpy")
    with ThreadPoolExecutor(1) as pool:
        values = (pool.submit(model, x=[1.0]).result(TIMEOUT_SECONDS)["y"] for _ in range(2))
        assert len(classifier.classify(np.full((12, 12), value[0], np.uint8) for value in values)) == 2


@pytest.mark.slow(except_ids="numpy")
@pytest.mark.parametrize("mixer", ["attention", "recurrent"])
def test_concurrent_generations_match_sequential_generations(tmp_path, any_device, mixer):
    model = load_stub_model(tmp_path, mixer, device=any_device)

    def run_thread(index):
        if index == 0:
            return [model.logits(model.encode(f"Text {step}")).tolist() for step in range(5)]
        schema = SCHEMA if index == 1 else None
        return "".join(model.generate(f"Prompt {index}", 50, seed=index, json_schema=schema))

    assert run_in_threads(run_thread) == [run_thread(index) for index in range(THREAD_COUNT)]


@pytest.mark.slow(except_ids="numpy")
@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_interleaved_generations_match_sequential_and_are_recomputed_at_most_once(tmp_path, any_device, schema):
    model = load_stub_model(tmp_path, device=any_device)

    def start_generations():
        return [model.generate(prompt, 100, seed=1, json_schema=schema) for prompt in ("One", "Two")]

    expected = [list(generation) for generation in start_generations()]
    prompt_token_count = model.engine.prefilled_token_count
    generations, actual = start_generations(), [[], []]
    for _ in range(101):
        for text_chunks, generation in zip(actual, generations, strict=True):
            text_chunks += filter(None, [next(generation, None)])
    assert actual == expected
    assert min(map(len, expected)) > 50
    assert model.engine.prefilled_token_count <= 3 * prompt_token_count  # each is recomputed at most once


@pytest.mark.slow
def test_interleaving_is_exact_with_quantized_activations(get_model_file, device):
    model = gpuplan.load(get_model_file("tiny", "q4_k_m"), device=device, context=64)
    expected = "".join(model.generate([1, 2, 3], 40, temperature=2, seed=1))
    actual = ""
    for text_chunk in model.generate([1, 2, 3], 40, temperature=2, seed=1):
        actual += text_chunk
        model.logits([4, 5, 6])
    assert actual == expected


@pytest.mark.slow(except_ids="numpy")
def test_threads_can_share_one_generation(tmp_path, any_device):
    model = load_stub_model(tmp_path, device=any_device)
    expected, shared_generation = list(model.generate("One", 50, seed=1)), model.generate("One", 50, seed=1)
    assert sorted(
        text_chunk for text_chunks in run_in_threads(lambda _: list(shared_generation)) for text_chunk in text_chunks
    ) == sorted(expected)


def test_a_paused_generation_does_not_hold_the_lock(tmp_path):
    paused_generation = load_stub_model(tmp_path).generate("One", 50)
    next(paused_generation)
    assert not RUNTIME_LOCK._is_owned()


def test_sigint_interrupts_lock_acquisition(spec_path):
    model = gpuplan.load(spec_path, device="numpy")
    is_locked, is_interrupted = threading.Event(), threading.Event()

    def hold_lock():
        with RUNTIME_LOCK:
            is_locked.set()
            is_interrupted.wait(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return is_interrupted.wait(TIMEOUT_SECONDS)

    with ThreadPoolExecutor(1) as pool:
        lock_future = pool.submit(hold_lock)
        with pytest.raises(KeyboardInterrupt):
            is_locked.wait()
            model(x=[1.0])
        is_interrupted.set()
    assert lock_future.result()
    assert model(x=[1.0])["y"].tolist() == [2]


FORKING_SCRIPT = """
import gc, json, multiprocessing, os, sys, threading
import numpy as np
import gpuplan

path, device_name, x = sys.argv[1], sys.argv[2] or None, np.ones(1, "f")

def evaluate_expression(expression):
    try:
        return np.asarray(eval(expression)).tolist()
    except gpuplan.UserError as error:
        return str(error)

def free_inherited_objects():
    del globals()["model"], globals()["array"]
    gc.collect()
    return "freed"

def run_pool(method, *expressions):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map_async(evaluate_expression, expressions).get(120)

def run_call_loop():
    while not is_finished.wait(0.0001):
        assert model(x=x)["y"] == numpy_model(x=x)["y"] == 2

if __name__ == "__main__":
    load_and_call = "gpuplan.load(path, device=device_name)(x=x)['y']"
    model, numpy_model = gpuplan.load(path, device=device_name), gpuplan.load(path, device="numpy")
    results = {"before_opening": run_pool("fork", "model(x=x)['y']")}
    array, is_finished = model.on_device(x=x)["y"], threading.Event()
    (thread := threading.Thread(target=run_call_loop, daemon=True)).start()
    results["gpu"] = run_pool(
        "fork", load_and_call, "model(x=x)", "model(x=[1.0, 2.0])", "model.on_device(x=array)", "model.to_device(x)",
        "model.wait()", "model.tune()", "model.explain(analyze=True)", "array",
    )
    results["numpy"] = [run_pool("fork", "numpy_model(x=x)['y']")[0] for _ in range(5)]
    results["finalizers"] = run_pool("fork", "free_inherited_objects()")
    results["spawn"] = run_pool("spawn", load_and_call)
    is_finished.set()
    thread.join()
    if os.fork() == 0:
        sys.exit(3)  # unlike a Pool's worker, this runs every finalizer and exit handler
    results["exit_status"] = os.waitstatus_to_exitcode(os.wait()[1])
    results["parent"] = evaluate_expression("model(x=array)['y']")
    print(json.dumps(results))
"""


@pytest.mark.slow
def test_forked_workers_succeed_or_raise_error_suggesting_spawn(request, tmp_path, spec_path, device):
    (script_path := tmp_path / "forking.py").write_text(FORKING_SCRIPT)
    command = [sys.executable, script_path, spec_path, request.config.getoption("--device") or ""]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    results = json.loads(process.stdout)
    assert ["`spawn`" in message for message in results.pop("gpu")] == [True] * 9
    assert results == {
        "before_opening": [[2]],
        "numpy": [[2]] * 5,
        "finalizers": ["freed"],
        "spawn": [[2]],
        "exit_status": 3,
        "parent": [4],
    }


@pytest.mark.slow
def test_a_server_shares_the_device_with_other_threads(tmp_path, spec_path, device):
    model, is_finished = gpuplan.load(spec_path, device=device), threading.Event()
    with run_test_server(load_stub_model(tmp_path, device=device)) as client:
        expected = request_chat_completion(client).choices[0].message.content

        def run_thread(index):
            if index == 0:
                try:
                    assert [request_chat_completion(client).choices[0].message.content for _ in range(10)] == [
                        expected
                    ] * 10
                finally:
                    is_finished.set()
            while not is_finished.wait(0.0001):
                assert model(x=np.ones(8, "f"))["y"].tolist() == [2] * 8

        run_in_threads(run_thread, 2)
