"""A pytest plugin that wine.sh loads, for the ways in which Wine's D3D12 differs from that of Windows."""

from dataclasses import replace

import pytest

from executors.webgpu.device import Gpu
from gpuplan.runtime import devices
from tests.support.devices import SMALL_SHADER_COSTS

WGPU_ZERO_BUFFER_BYTES = 256 << 10


@pytest.fixture(scope="session", autouse=True)
def _use_constant_costs():
    """Wine reports llvmpipe as a GPU, which the tests would calibrate."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(devices, "measure_costs", lambda profile, *_: replace(profile, costs=SMALL_SHADER_COSTS))
        monkeypatch.setattr(devices, "measure_host_link", lambda *_: devices.load_profile("llvmpipe").link)
        yield


@pytest.fixture(scope="session", autouse=True)
def _reopen_devices_until_zeroed():
    """wgpu clears buffers by copying from one that Windows zeroes. In Wine, a later device's can be reused memory."""
    initialize, rejected_devices = Gpu.__init__, []

    def initialize_gpu_until_zeroed(gpu, *args, **kwargs):
        initialize(gpu, *args, **kwargs)
        while gpu.read_buffer(gpu.create_buffer(WGPU_ZERO_BUFFER_BYTES)).any():
            rejected_devices.append(gpu.device)  # so that its memory is not reused again
            initialize(gpu, *args, **kwargs)
        gpu.peak_bytes = 0

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Gpu, "__init__", initialize_gpu_until_zeroed)
        yield
