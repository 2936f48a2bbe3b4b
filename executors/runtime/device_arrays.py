"""Device arrays, with their upload and readback."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import wgpu

from executors.interface import Array
from executors.locking import RUNTIME_LOCK
from executors.runtime.runtime_checks import RunStatus, raise_on_failure
from executors.webgpu.device import Gpu
from executors.webgpu.native import CopyCommand, StagingBuffer
from specs.ir.graph import Shape

MAX_POOLED_BUFFERS = 2  # for each output; a loop that feeds a result back alternates between two


class PooledBuffer:
    """Returns an output buffer to `free_buffers` when no array references it. The queue orders its reuse."""

    __slots__ = ("_free_buffers", "buffer")
    # The cycle collector finalizes all unreachable objects at once, so it would release a buffer that `__del__` reuses.
    _reusable_buffers: ClassVar[set[wgpu.GPUBuffer]] = set()

    def __init__(self, buffer: wgpu.GPUBuffer, free_buffers: list[wgpu.GPUBuffer] | None = None) -> None:
        self.buffer = buffer
        self._free_buffers = free_buffers
        if free_buffers is not None:
            self._reusable_buffers.add(buffer)

    def __del__(self) -> None:
        """Return the buffer to the pool. This runs without the lock, so `append`, which publishes it, comes last."""
        if self._free_buffers is not None:
            self._reusable_buffers.discard(self.buffer)
            if len(self._free_buffers) < MAX_POOLED_BUFFERS:
                self._free_buffers.append(self.buffer)


class DeviceArray:
    """An immutable array in device memory. `numpy.asarray` waits for it and reads it."""

    __slots__ = ("dtype", "gpu", "pooled_buffer", "shape", "statuses")

    def __init__(
        self,
        gpu: Gpu,
        pooled_buffer: PooledBuffer,
        shape: Shape,
        dtype: np.dtype[Any],
        statuses: Sequence[RunStatus] = (),
    ) -> None:
        self.gpu = gpu
        self.pooled_buffer = pooled_buffer
        self.shape = shape
        self.dtype = dtype
        self.statuses = statuses  # of the runs with checks that the array depends on

    @classmethod
    def from_numpy(cls, gpu: Gpu, array: Array) -> DeviceArray:
        """Upload `array`, whose dtype must be float32, int32, uint32 or bool."""
        with RUNTIME_LOCK:
            device_array = cls(gpu, PooledBuffer(gpu.create_buffer(max(16, 4 * array.size))), array.shape, array.dtype)
            if array.size:
                gpu.queue.write_buffer(device_array.pooled_buffer.buffer, to_buffer_data(array))
                gpu.queue.wait_for_submission(gpu.queue.submit())  # frees the staging memory
        return device_array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def view_as_complex(self) -> DeviceArray:
        """Return the complex array whose parts are the last axis of this one."""
        return DeviceArray(self.gpu, self.pooled_buffer, self.shape[:-1], np.dtype(np.complex64), self.statuses)

    def view_as_real(self) -> DeviceArray:
        """Return the inverse of `view_as_complex`."""
        return DeviceArray(self.gpu, self.pooled_buffer, (*self.shape, 2), np.dtype(np.float32), self.statuses)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.gpu.adapter.name}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("copy=False is not supported: reading an array from the device copies it")
        if self.dtype.kind == "c":
            return np.asarray(np.asarray(self.view_as_real()).view(self.dtype)[..., 0], dtype)
        with RUNTIME_LOCK:
            raise_on_failure(self.statuses)
            readback_buffer = self.gpu.create_staging_buffer(max(16, 4 * self.size))
            self.gpu.queue.copy_buffers([CopyCommand(self.pooled_buffer.buffer, readback_buffer.buffer, 4 * self.size)])
            self.gpu.queue.submit()
            readback_buffer.map_async()
            return np.asarray(read_back_array(readback_buffer, self.shape, self.dtype), dtype)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (np.asarray(self),)


def to_buffer_data(array: Array) -> Array:
    """Return `array` in its buffer layout: contiguous float32 or int32."""
    return np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)


def from_buffer_data(data: Array, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return a copy of the unquantized array that the buffer bytes `data` hold."""
    words = data[: 4 * math.prod(shape)].view(np.float32 if dtype.kind == "f" else np.int32)
    return words.reshape(shape).astype(dtype)


def read_back_array(readback_buffer: StagingBuffer, shape: Shape, dtype: np.dtype[Any]) -> Array:
    with readback_buffer.map_array() as data:
        return from_buffer_data(data, shape, dtype)
