"""Enumerates GPU adapters, and selects one."""

import os
import sys
from functools import cache
from typing import Any, NamedTuple

import wgpu

from cost_models.profile import DeviceLimits, DeviceType
from executors.locking import DRIVER_LOCK
from executors.webgpu import fxc
from executors.webgpu.fork_guard import check_driver_not_inherited, mark_driver_loaded
from specs.support.errors import UserError

_ADAPTER_TYPE_ORDER = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
# One GPU can appear under several backends. D3D12's default compiler, FXC, is slow, and has no subgroups and no int8
# dot product. OpenGL has no subgroups either.
_BACKEND_ORDER = ("Metal", "Vulkan", "D3D12", "OpenGL")
_DEVICE_TYPES: dict[str, DeviceType] = {"IntegratedGPU": "integrated", "CPU": "cpu"}

_MAX_LIMITS = DeviceLimits(1024, 1 << 20, 32, (1 << 31) - 256, has_f16=True, allows_constant_loops=True)
_MAX_LIMITS_BY_BACKEND = {
    # The thread limit is per pipeline and falls with its register count, and wgpu silently skips a dispatch above it.
    # wgpu also takes one of the 31 buffers for the sizes of the others.
    "Metal": _MAX_LIMITS._replace(threads=256, bindings=30),
    "D3D12": _MAX_LIMITS._replace(allows_constant_loops=False),
}


class Adapter(NamedTuple):
    name: str
    adapter_type: str
    backend: str
    driver: str
    handle: Any

    @property
    def device_type(self) -> DeviceType:
        return _DEVICE_TYPES.get(self.adapter_type, "discrete")


def get_usable_limits(adapter: Adapter) -> DeviceLimits:
    """Return the limits that `adapter` reports, capped at those that plans can rely on."""
    limits = adapter.handle.limits
    reported_limits = DeviceLimits(
        threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        bindings=limits["max-storage-buffers-per-shader-stage"],
        binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]),
        has_f16="shader-f16" in adapter.handle.features,
        allows_constant_loops=True,
    )
    return DeviceLimits._make(map(min, reported_limits, _MAX_LIMITS_BY_BACKEND.get(adapter.backend, _MAX_LIMITS)))


def list_adapters() -> tuple[Adapter, ...]:
    """Return the adapters by descending expected speed."""
    check_driver_not_inherited()
    with DRIVER_LOCK:
        return _enumerate_adapters()


@cache
def _enumerate_adapters() -> tuple[Adapter, ...]:
    if sys.platform == "linux":
        # Mesa prints an error where this is unset, as it is on servers, although we open no window.
        os.environ.setdefault("XDG_RUNTIME_DIR", "/tmp")
    default_handles = wgpu.gpu.enumerate_adapters_sync()
    handles = [handle for handle in default_handles if handle.info["backend_type"] != "D3D12"]
    adapters = [
        Adapter(*(str(handle.info[key]) for key in ("device", "adapter_type", "backend_type", "description")), handle)  # type: ignore[call-arg]
        for handle in (*handles, *fxc.enumerate_adapters_without_optimizer())
    ]
    if adapters:
        mark_driver_loaded()
    return tuple(sorted(adapters, key=rank_adapter))


def rank_adapter(adapter: Adapter) -> tuple[int, int]:
    """Return a sort key that puts the adapter with the highest expected speed first."""
    return (
        _ADAPTER_TYPE_ORDER.index(adapter.adapter_type if adapter.adapter_type in _ADAPTER_TYPE_ORDER else "Unknown"),
        (*_BACKEND_ORDER, adapter.backend).index(adapter.backend),
    )


def find_adapter(selector: str | int | None) -> Adapter | None:
    """Return the adapter that `selector` matches by index, or by words of its name and backend.

    If `selector` is None, return the first adapter, or None if there is none.
    """
    adapters = list_adapters()
    if selector is None:
        return adapters[0] if adapters else None
    words = str(selector).lower().split()
    for index, adapter in enumerate(adapters):
        if words == [str(index)] or (
            not str(selector).isdigit() and all(word in f"{adapter.name} {adapter.backend}".lower() for word in words)
        ):
            return adapter
    choices = "".join(f"{index} ({adapter.name}, {adapter.backend}), " for index, adapter in enumerate(adapters))
    raise UserError(f"no device matches '{selector}'. Choose from: {choices}numpy.")


def get_driver_suggestion() -> str:
    if sys.platform == "linux":
        return "install your GPU's Vulkan driver (on Debian or Ubuntu: apt install mesa-vulkan-drivers)"
    return "install or update your GPU's driver"
