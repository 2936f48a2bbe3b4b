"""Probes the devices of an idle model. wgpu reports a lost device only when the device is used."""

from contextlib import suppress

from executors.locking import synchronized
from gpuplan.runtime.executable_cache import ExecutableCache
from specs.support.errors import OutOfMemoryError


@synchronized
def probe_devices(executable_cache: ExecutableCache) -> None:
    """Read a few bytes from each device of `executable_cache`. Raise DeviceError if one fails."""
    for cache in executable_cache.device_caches:
        if cache.device:
            with suppress(OutOfMemoryError):  # a device that is out of memory is not lost
                cache.device.gpu.read_buffer(cache.device.gpu.create_buffer(4))
