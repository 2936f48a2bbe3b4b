"""Metal's queue, on any device. A skipped pass simulates a command buffer that Metal abandons."""

from unittest.mock import Mock

import numpy as np
import pytest

from executors.runtime import pass_cache
from executors.runtime.session import Session
from executors.webgpu import native
from executors.webgpu.device import Gpu
from planner.compiler import compile_graph
from specs.support.errors import DeviceError
from tests.support.graphs import build_graph


@pytest.fixture
def gpu(device):
    return Gpu(device.gpu.adapter._replace(backend="Metal"))


@pytest.fixture
def executable(gpu, device, tmp_path):
    graph = build_graph(tmp_path, "inputs:\n  x: f32[1]\ngraph:\n  y: x * 2\noutputs: [y]")
    return Session(gpu).create_executable(compile_graph(graph, device.profile))


def test_complete_runs_are_accepted(gpu, executable, monkeypatch):
    monkeypatch.setattr(pass_cache, "MIN_DISPATCH_COUNT", 1)  # later runs use passes that a worker encodes
    gpu.queue.record_compute_pass([])
    gpu.queue.discard_commands()
    futures = [executable.submit({"x": np.full(1, index)}) for index in range(12)]
    assert [future.result()["y"][0] for future in futures] == list(range(0, 24, 2))


@pytest.mark.parametrize("is_pass_cached", [False, True])
def test_skipped_pass_raises_instead_of_returning_an_earlier_result(executable, monkeypatch, is_pass_cached):
    monkeypatch.setattr(pass_cache, "MIN_DISPATCH_COUNT", 1 if is_pass_cached else 2)
    for _ in range(2):
        assert executable.submit({"x": np.ones(1)}).result()["y"] == 2
    with monkeypatch.context() as fault:
        fault.setattr(native.CommandQueue, "append_command_buffer" if is_pass_cached else "record_compute_pass", Mock())
        with pytest.raises(DeviceError, match="the device was lost"):
            executable.submit({"x": np.zeros(1)}).result()
    with pytest.raises(DeviceError, match="the device was lost"):
        executable.submit({"x": np.zeros(1)}).result()
