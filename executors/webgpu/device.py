"""An open wgpu device, with its buffer allocation and its pipeline cache."""

import logging
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
import wgpu

from cost_models.profile import DeviceLimits
from executors.interface import Array
from executors.locking import DRIVER_LOCK
from executors.webgpu import fxc, native
from executors.webgpu.adapters import Adapter, get_usable_limits
from executors.webgpu.counting_queue import PassCountingQueue
from executors.webgpu.cpu_affinity import set_worker_affinity
from executors.webgpu.errors import (
    DEVICE_LOST_MESSAGE,
    ShaderCompileError,
    is_device_lost,
    is_out_of_memory,
    parse_device_error,
)
from executors.webgpu.fork_guard import check_driver_not_inherited
from specs.support.errors import DeviceError, OutOfMemoryError, UserError
from specs.support.integers import round_up

_Usage = wgpu.BufferUsage
_HOST_STORAGE_FEATURE = "mappable-primary-buffers"
CPU_TIMEOUT_SECONDS = 3600  # one dispatch can take many minutes on a software device
MAX_RECENT_PIPELINES = 64  # pipelines that stay cached even if no executable uses them
BINDING_OFFSET_ALIGNMENT = 256  # in bytes; the largest alignment that WebGPU lets a device require
Shader = tuple[str, tuple[bool, ...]]  # the WGSL source, and whether each binding is writable
BufferBinding: TypeAlias = wgpu.GPUBuffer | tuple[wgpu.GPUBuffer, int, int]  # or (buffer, offset, size)
# This shader is compiled at every startup, so it is minimal.
_SUBGROUP_SIZE_SHADER = """@group(0) @binding(0) var<storage, read_write> result: u32;
@compute @workgroup_size(128) fn main(@builtin(subgroup_size) width: u32) { result = width; }"""

# wgpu warns that buffers that are both mappable and bound are slow. Only `create_host_buffer` creates such buffers.
logging.getLogger("wgpu").addFilter(lambda record: "MAPPABLE_PRIMARY_BUFFERS" not in record.getMessage())


class BoundDispatch(NamedTuple):
    """A native dispatch, with the objects that own its handles."""

    dispatch: native.NativeDispatch
    bind_group: wgpu.GPUBindGroup
    pipeline: wgpu.GPUComputePipeline


class Gpu:
    """Not thread-safe once it is open: callers hold `RUNTIME_LOCK` from their first command until they submit.

    The exception is `compile_shaders`, which any thread may call without that lock.
    """

    def __init__(self, adapter: Adapter, minimal: bool = False) -> None:
        """With `minimal`, request only WebGPU's default limits, and neither subgroups nor f16."""
        check_driver_not_inherited()
        self.adapter = adapter
        self.limits = DeviceLimits() if minimal else get_usable_limits(adapter)
        optional_features = () if minimal else ("subgroup", "shader-f16")
        features = {"timestamp-query", _HOST_STORAGE_FEATURE, *optional_features} & set(adapter.handle.features)
        self.has_subgroups = "subgroup" in features
        self.has_host_memory_access = _HOST_STORAGE_FEATURE in features
        self.allocated_bytes = self.peak_bytes = 0  # device memory only
        self.has_timestamps = "timestamp-query" in features
        required_limits = {
            "max-compute-invocations-per-workgroup": self.limits.threads,
            "max-compute-workgroup-size-x": self.limits.threads,
            "max-compute-workgroup-storage-size": self.limits.shared_bytes,
            "max-storage-buffers-per-shader-stage": self.limits.bindings,
            "max-storage-buffer-binding-size": self.limits.binding_bytes,
            "min-storage-buffer-offset-alignment": BINDING_OFFSET_ALIGNMENT,
        }
        try:
            self.device = adapter.handle.request_device_sync(
                required_features=sorted(features), required_limits=required_limits
            )
        except RuntimeError as error:
            raise DeviceError(f"cannot open {adapter.name}: {parse_device_error(str(error))}") from error
        self.queue = (PassCountingQueue if adapter.backend == "Metal" else native.CommandQueue)(self.device)
        if adapter.device_type == "cpu":
            set_worker_affinity()
            self.queue.timeout_seconds = CPU_TIMEOUT_SECONDS
        self._layouts: dict[tuple[bool, ...], wgpu.GPUBindGroupLayout] = {}
        # By source. A pipeline stays cached while a caller or the LRU `_recent_pipelines` references it.
        self._pipelines: weakref.WeakValueDictionary[str, wgpu.GPUComputePipeline] = weakref.WeakValueDictionary()
        self._recent_pipelines: dict[str, wgpu.GPUComputePipeline] = {}
        self._pipeline_lock = threading.Lock()
        # Query eagerly: the first shader also loads the driver's compiler, and opening can overlap with other work.
        self.subgroup_size = self._query_subgroup_size() if self.has_subgroups else 1

    def _query_subgroup_size(self) -> int:
        """Return the subgroup size of one small shader. Calibration tests several, and may find a smaller size."""
        result_buffer = self.create_buffer(16)
        try:
            bound_dispatch = self.bind_dispatch((_SUBGROUP_SIZE_SHADER, (True,)), [result_buffer], (1, 1))
        except ShaderCompileError:
            return 1
        self.queue.record_compute_pass([bound_dispatch.dispatch])
        return int(self.read_buffer(result_buffer).view(np.int32)[0]) or 1

    def create_buffer(
        self, size: int, usage: int = _Usage.STORAGE | _Usage.COPY_SRC | _Usage.COPY_DST
    ) -> wgpu.GPUBuffer:
        check_driver_not_inherited()
        try:
            buffer = self.device.create_buffer(size=round_up(size, 16), usage=usage)
        except wgpu.GPUError as error:
            if is_device_lost(str(error)):
                raise DeviceError(DEVICE_LOST_MESSAGE) from error
            memory_error = OutOfMemoryError(f"{self.adapter.name} could not allocate a buffer of {size:,} bytes")
            memory_error.allocated_bytes = self.allocated_bytes
            raise memory_error from error
        if not usage & _Usage.MAP_READ:  # MAP_READ buffers are in host memory
            self.allocated_bytes += buffer.size
            self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
            weakref.finalize(buffer, self._record_release, buffer.size)
        return buffer

    def _record_release(self, size: int) -> None:
        """Subtract `size` from `allocated_bytes`. This finalizer needs no lock: the GIL makes the update atomic."""
        self.allocated_bytes -= size

    def create_host_buffer(self, size: int) -> wgpu.GPUBuffer:
        """Create a storage buffer in host memory, which kernels read over the bus."""
        if not self.has_host_memory_access:
            raise UserError(
                f"{self.adapter.name} does not support weight offloading (no '{_HOST_STORAGE_FEATURE}' feature), "
                "so all weights must fit in device memory"
            )
        return self.create_buffer(size, _Usage.STORAGE | _Usage.MAP_READ | _Usage.COPY_SRC | _Usage.COPY_DST)

    def create_staging_buffer(self, size: int, writable: bool = False) -> native.StagingBuffer:
        usage = _Usage.MAP_WRITE | _Usage.COPY_SRC if writable else _Usage.MAP_READ | _Usage.COPY_DST
        return native.StagingBuffer(self.queue, self.create_buffer(size, usage), writable)

    def read_buffer(self, buffer: wgpu.GPUBuffer) -> Array:
        """Submit the recorded commands, and return the bytes of `buffer` after they finish."""
        readback_buffer = self.create_staging_buffer(buffer.size)
        self.queue.copy_buffers([native.CopyCommand(buffer, readback_buffer.buffer, buffer.size)])
        self.queue.submit()
        readback_buffer.map_async()
        with readback_buffer.map_array() as data:
            return np.array(data)

    def compile_shaders(self, shaders: Iterable[Shader]) -> list[wgpu.GPUComputePipeline]:
        """Return the pipelines of the distinct `shaders`, which stay cached while the caller references them.

        Drivers compile without the GIL, so uncached shaders are compiled on several threads. `ShaderCompileError` lists
        all those that fail.
        """
        check_driver_not_inherited()  # a forked child may also have inherited a held `_pipeline_lock`
        pipelines = {shader: self._pipelines.get(shader[0]) for shader in dict.fromkeys(shaders)}
        uncached_shaders = [shader for shader, pipeline in pipelines.items() if pipeline is None]
        for _, writable in uncached_shaders:
            self._get_layout(writable)
        # OpenGL has one context, which only one thread can use at a time.
        thread_count = 1 if self.adapter.backend == "OpenGL" else min(len(uncached_shaders), os.cpu_count() or 1)
        error_messages: dict[str, str] = {}

        def try_compile(shader: Shader) -> None:
            try:
                pipelines[shader] = self._create_pipeline(shader)
            except ShaderCompileError as error:
                error_messages.update(error.messages)

        with ThreadPoolExecutor(thread_count or 1) as pool:
            list((pool.map if thread_count > 1 else map)(try_compile, uncached_shaders))
        compiled = [self._cache_pipeline(shader[0], pipeline) for shader, pipeline in pipelines.items() if pipeline]
        if error_messages:
            raise ShaderCompileError(error_messages)
        return compiled

    def bind_dispatch(self, shader: Shader, bindings: Sequence[BufferBinding], grid: tuple[int, int]) -> BoundDispatch:
        source, writable = shader
        ranges = [binding if isinstance(binding, tuple) else (binding, 0, binding.size) for binding in bindings]
        entries = [
            {"binding": index, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for index, (buffer, offset, size) in enumerate(ranges)
        ]
        with native.ErrorScope():
            bind_group = self.device.create_bind_group(layout=self._get_layout(writable), entries=entries)
        pipeline = self._cache_pipeline(source, self._pipelines.get(source) or self._create_pipeline(shader))
        return BoundDispatch(native.create_native_dispatch(pipeline, bind_group, grid), bind_group, pipeline)

    def _get_layout(self, writable: tuple[bool, ...]) -> wgpu.GPUBindGroupLayout:
        """Return an explicit layout, because `layout="auto"` drops bindings that the compiler finds unused."""
        if writable not in self._layouts:
            binding_types = ["storage" if is_writable else "read-only-storage" for is_writable in writable]
            visibility = wgpu.ShaderStage.COMPUTE
            entries = [
                {"binding": index, "visibility": visibility, "buffer": {"type": binding_type}}
                for index, binding_type in enumerate(binding_types)
            ]
            with native.ErrorScope():
                layout = self.device.create_bind_group_layout(entries=entries)
            self._layouts.setdefault(writable, layout)  # another thread may have created one meanwhile
        return self._layouts[writable]

    def create_shader_module(self, source: str) -> wgpu.GPUShaderModule:
        if self.adapter.backend == "D3D12":
            return fxc.create_module_without_loop_bounds(self.device, source)
        return self.device.create_shader_module(code=source)

    def _create_pipeline(self, shader: Shader) -> wgpu.GPUComputePipeline:
        source, writable = shader
        with native.ErrorScope():
            layout = self.device.create_pipeline_layout(bind_group_layouts=[self._get_layout(writable)])
            try:
                stage = {"module": self.create_shader_module(source), "entry_point": "main"}
                return self.device.create_compute_pipeline(layout=layout, compute=stage)
            except wgpu.GPUError as error:
                if is_device_lost(str(error)) or is_out_of_memory(str(error)):
                    raise
                raise ShaderCompileError({source: str(error).strip()}) from error

    def _cache_pipeline(self, source: str, pipeline: wgpu.GPUComputePipeline) -> wgpu.GPUComputePipeline:
        """Cache `pipeline` as the most recently used one, and return it."""
        with self._pipeline_lock:
            self._recent_pipelines.pop(source, None)
            self._pipelines[source] = self._recent_pipelines[source] = pipeline
            while len(self._recent_pipelines) > MAX_RECENT_PIPELINES:
                del self._recent_pipelines[next(iter(self._recent_pipelines))]
        return pipeline


_open_gpu = cache(Gpu)


def get_shared_gpu(adapter: Adapter) -> Gpu:
    """Return the process-wide device on `adapter`. A background thread may call this to open it early."""
    with DRIVER_LOCK:
        return _open_gpu(adapter)
