"""Maps the GPU ids that Ray assigns to adapters."""

import pytest

from executors.webgpu import vulkan_uuids
from executors.webgpu.adapters import Adapter, list_adapters
from gpuplan.offline import ray_cluster
from specs.support.errors import UserError

UUIDS = ["5e1f0000111122223333444444444444", "5e2faaaabbbbccccddddeeeeeeeeeeee"]


@pytest.fixture
def vulkan_devices(monkeypatch):
    """Return the loader's device list, whose order differs from the adapters'."""
    gpu = Adapter("H100", "DiscreteGPU", "Vulkan", "", None)
    adapters = [gpu, gpu, gpu._replace(backend="OpenGL"), Adapter("llvmpipe", "CPU", "Vulkan", "", None)]
    devices = [("llvmpipe", "00" * 16), ("H100", UUIDS[0]), ("H100", UUIDS[1])]
    monkeypatch.setattr(ray_cluster, "list_adapters", lambda: adapters)
    monkeypatch.setattr(vulkan_uuids, "_enumerate_devices", lambda: devices)
    return devices


@pytest.mark.parametrize(
    ("gpu_ids", "expected"),
    [
        ([], None),
        ([0], 0),
        (["1"], 1),
        (["GPU-5e1f0000-1111-2222-3333-444444444444"], 0),
        (["GPU-5e2faaaa-bbbb-cccc-dddd-eeeeeeeeeeee"], 1),
        (["MIG-5e2faaaa-bbbb-cccc-dddd-eeeeeeeeeeee"], 1),
        (["GPU-5E2F"], 1),
    ],
)
def test_maps_gpu_ids_to_adapters(vulkan_devices, gpu_ids, expected):
    assert ray_cluster.find_assigned_adapter(gpu_ids) == expected


@pytest.mark.parametrize(
    "gpu_id", ["2", "3", "9", "GPU-", "GPU-5e", "GPU-77", "MIG-77", "MIG-GPU-5e1f0000-1111-2222-3333-444444444444/1/0"]
)
def test_rejects_ids_without_a_unique_gpu(vulkan_devices, gpu_id):
    with pytest.raises(UserError, match=f"GPU '{gpu_id}'.*--device"):
        ray_cluster.find_assigned_adapter([gpu_id])


def test_rejects_uuids_when_wgpu_hides_an_identical_device(vulkan_devices):
    vulkan_devices.insert(0, ("H100", "11" * 16))
    with pytest.raises(UserError, match="0 adapters"):
        ray_cluster.find_assigned_adapter([f"GPU-{UUIDS[1]}"])


def test_reads_a_uuid_for_every_vulkan_adapter():
    uuids = vulkan_uuids.read_adapter_uuids(list_adapters())
    assert set(uuids) == {index for index, adapter in enumerate(list_adapters()) if adapter.backend == "Vulkan"}
    for index, uuid in uuids.items():
        assert int(uuid, 16) and ray_cluster.find_assigned_adapter([f"GPU-{uuid}"]) == index
