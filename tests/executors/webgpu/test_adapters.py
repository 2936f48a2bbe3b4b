from types import SimpleNamespace

import pytest

from cost_models.profile import DeviceLimits
from executors.webgpu import native
from executors.webgpu.adapters import Adapter, get_usable_limits, rank_adapter
from specs.support.errors import DeviceError


def test_vulkan_precedes_other_backends_of_the_same_gpu_type():
    expected = [
        ("DiscreteGPU", "Vulkan"),
        ("DiscreteGPU", "D3D12"),
        ("DiscreteGPU", "OpenGL"),
        ("IntegratedGPU", "Vulkan"),
        ("IntegratedGPU", "D3D12"),
        ("CPU", "D3D12"),
    ]
    adapters = [Adapter("", adapter_type, backend, "", None) for adapter_type, backend in reversed(expected)]
    assert [adapter[1:3] for adapter in sorted(adapters, key=rank_adapter)] == expected


@pytest.mark.parametrize(("backend", "threads", "bindings"), [("Metal", 256, 30), ("D3D12", 1024, 31)])
def test_limits_are_capped_by_backend(adapter, backend, threads, bindings):
    limits = dict.fromkeys(adapter.handle.limits, 1 << 15) | {"max-storage-buffers-per-shader-stage": 31}
    stub_adapter = adapter._replace(backend=backend, handle=SimpleNamespace(limits=limits, features=[]))
    expected = DeviceLimits(threads, 1 << 15, bindings, 1 << 15, allows_constant_loops=backend != "D3D12")
    assert get_usable_limits(stub_adapter) == expected


def test_waits_time_out_if_a_submission_never_completes(device, monkeypatch):
    queue, readback_buffer = device.gpu.queue, device.gpu.create_staging_buffer(16)
    submission_index = queue.submit()
    monkeypatch.setattr(queue, "timeout_seconds", 0.01)
    monkeypatch.setattr(native, "lib", SimpleNamespace(wgpuDevicePoll=lambda *_: False))
    for wait in (queue.wait_until_idle, lambda: queue.wait_for_submission(submission_index)):
        with pytest.raises(DeviceError, match=r"did not finish its work within 0\.01 s"):
            wait()
    with pytest.raises(DeviceError, match="did not finish"), readback_buffer.map_array():
        pass
