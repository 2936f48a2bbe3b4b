"""Command buffers that worker threads encode ahead of their use."""

import threading

import numpy as np

from executors.runtime.pass_cache import MIN_DISPATCH_COUNT
from executors.runtime.session import Session
from planner.compiler import compile_graph
from tests.support.graphs import build_graph, make_compile_options

ROTATION_SPEC = f"""inputs:
  x: f32[101]
blocks:
  rotate(values): concatenate([values[-1:], values[:-1]]) + 1
graph:
  y: iterate(rotate, {MIN_DISPATCH_COUNT}, x)
outputs: [y]"""


def test_repeated_runs_are_encoded_on_worker_threads_and_read_their_own_inputs(device, tmp_path, monkeypatch):
    plan = compile_graph(build_graph(tmp_path, ROTATION_SPEC), device.profile, make_compile_options())
    executable, queue = Session(device.gpu).create_executable(plan), device.gpu.queue
    encode_compute_pass, encoding_threads = queue.encode_compute_pass, []

    def record_encoding_thread(dispatches):
        encoding_threads.append(threading.current_thread())
        return encode_compute_pass(dispatches)

    monkeypatch.setattr(queue, "encode_compute_pass", record_encoding_thread)
    inputs = np.arange(6 * 101, dtype=np.float32).reshape(6, 101)
    futures = [executable.submit({"x": x}) for x in inputs]
    np.testing.assert_array_equal(
        [future.result()["y"] for future in futures], np.roll(inputs, MIN_DISPATCH_COUNT, 1) + MIN_DISPATCH_COUNT
    )
    assert len(encoding_threads) >= 4
    assert threading.current_thread() not in encoding_threads
