"""Reads device UUIDs from the Vulkan loader, since wgpu does not expose them."""

import ctypes
import sys
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char, c_uint8, c_uint32, c_uint64, c_void_p

from executors.locking import DRIVER_LOCK
from executors.webgpu.adapters import Adapter

VULKAN_1_1 = 1 << 22 | 1 << 12
# Values of VkStructureType
APPLICATION_INFO, INSTANCE_CREATE_INFO, PROPERTIES_2, ID_PROPERTIES = 0, 1, 1000059001, 1000071004

_HEADER = (("type", c_uint32), ("next", c_void_p))


class _ApplicationInfo(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        *(("name", c_void_p), ("version", c_uint32), ("engine_name", c_void_p), ("engine_version", c_uint32)),
        ("api_version", c_uint32),
    )


class _InstanceCreateInfo(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        *(("flags", c_uint32), ("application", POINTER(_ApplicationInfo))),
        *(("layer_count", c_uint32), ("layers", c_void_p), ("extension_count", c_uint32), ("extensions", c_void_p)),
    )


class _IdProperties(ctypes.Structure):
    _fields_ = (*_HEADER, ("device_uuid", c_uint8 * 16), ("unused", c_uint8 * 32))


class _Properties2(ctypes.Structure):
    # The last field is larger than the 548 bytes that follow the name.
    _fields_ = (*_HEADER, ("versions_and_ids", c_uint32 * 5), ("name", c_char * 256), ("unused", c_uint64 * 128))


def read_adapter_uuids(adapters: Sequence[Adapter]) -> dict[int, str]:
    """Return each Vulkan adapter's UUID in hexadecimal, by its index in `adapters`.

    Devices with the same name are matched by enumeration order, which wgpu preserves. A name is omitted if wgpu and
    the loader report different device counts for it.
    """
    with DRIVER_LOCK:
        devices = _enumerate_devices()
    uuids: dict[int, str] = {}
    for name in {name for name, _ in devices}:
        indices = [
            index for index, adapter in enumerate(adapters) if (adapter.name, adapter.backend) == (name, "Vulkan")
        ]
        same_name_uuids = [uuid for device_name, uuid in devices if device_name == name]
        if len(indices) == len(same_name_uuids):
            uuids.update(zip(indices, same_name_uuids, strict=True))
    return uuids


def _enumerate_devices() -> list[tuple[str, str]]:
    """Return each physical device's name and UUID, or an empty list if Vulkan 1.1 is unavailable."""
    try:
        vulkan = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
        get_properties = vulkan.vkGetPhysicalDeviceProperties2
    except (OSError, AttributeError):
        return []
    application = _ApplicationInfo(APPLICATION_INFO, api_version=VULKAN_1_1)
    create_info = _InstanceCreateInfo(INSTANCE_CREATE_INFO, application=ctypes.pointer(application))
    instance, device_count = c_void_p(), c_uint32()
    if vulkan.vkCreateInstance(byref(create_info), None, byref(instance)):
        return []
    try:
        vulkan.vkEnumeratePhysicalDevices(instance, byref(device_count), None)
        handles = (c_void_p * device_count.value)()
        if vulkan.vkEnumeratePhysicalDevices(instance, byref(device_count), handles):
            return []
        devices = []
        for handle in handles[: device_count.value]:
            id_properties = _IdProperties(ID_PROPERTIES)
            properties = _Properties2(PROPERTIES_2, ctypes.addressof(id_properties))
            get_properties(c_void_p(handle), byref(properties))
            devices.append((properties.name.decode(errors="replace"), bytes(id_properties.device_uuid).hex()))
        return devices
    finally:
        vulkan.vkDestroyInstance(instance, None)
