"""The command queue and staging buffers, through wgpu-py's private cffi handle.

The public API takes twice as long to encode a dispatch, and can only wait for the whole queue. Decoding
needs low encoding overhead, and must wait for one submission while later ones run.

Waits poll the device, because wgpu's blocking wait has no timeout. On Metal it also never returns after a failed
command buffer, can report a device as lost that is not, and sleeps for a millisecond at a time.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import TracebackType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import error_handler
from wgpu.backends.wgpu_native._ffi import ffi, lib

from executors.interface import Array
from executors.webgpu import fork_guard
from executors.webgpu.errors import DEVICE_LOST_MESSAGE, parse_device_error
from executors.webgpu.type_cache import preparse_types
from specs.support.errors import DeviceError

WAIT_TIMEOUT_SECONDS = 300  # far above a submission's 0.2 s, since a single dispatch is never split
SPIN_SECONDS = 1e-4  # a wait polls without sleeping for this long, because the shortest sleep takes about as long
POLL_INTERVAL_RATIO = 1 / 32  # of the time waited so far, which bounds the relative delay that polling adds
MAX_POLL_INTERVAL_SECONDS = 1e-3
MAX_DEFERRED_US = 1000  # estimated device time; a submission idles an H100 for 2% of that
MAX_DEFERRED_BUFFERS = 32  # Metal limits the command buffers of a queue

NativeDispatch = tuple[Any, Any, int, int]
CommandBuffer: TypeAlias = Any  # a handle, which is released when it is garbage-collected
_map_statuses: dict[int, int] = {}  # of completed mappings, by the id of their StagingBuffer
_completed_submissions: dict[int, int] = {}  # the latest tracked submission that completed, by the id of its queue
_pending_exceptions: dict[int, BaseException] = {}  # raised in a callback, by thread; ErrorScope re-raises them
# Every cffi call releases the GIL, so two threads that record at once would mostly wait for each other.
_recording_lock = threading.Lock()


def create_native_dispatch(
    pipeline: wgpu.GPUComputePipeline, bind_group: wgpu.GPUBindGroup, grid: tuple[int, int]
) -> NativeDispatch:
    """Return raw handles, which are valid while the caller keeps `pipeline` and `bind_group` alive."""
    return pipeline._internal, bind_group._internal, *grid


class CopyCommand(NamedTuple):
    source: wgpu.GPUBuffer
    target: wgpu.GPUBuffer
    byte_count: int
    target_offset: int = 0
    source_offset: int = 0


class ErrorScope(AbstractContextManager[None]):
    """Raises the wgpu errors of this thread as `DeviceError`. By default, wgpu only logs them.

    Each submission enters this three times, and `@contextmanager` would take several microseconds longer.
    """

    def __enter__(self) -> None:
        if fork_guard.is_driver_inherited:  # tested here to save a call
            fork_guard.check_driver_not_inherited()
        error_handler.capture("gpuplan")

    def __exit__(self, _error_type: object, error: BaseException | None, _traceback: object) -> None:
        captured_error = error_handler.release("gpuplan")
        if error is None:
            if _pending_exceptions and threading.get_ident() in _pending_exceptions:
                raise _pending_exceptions.pop(threading.get_ident())
            if captured_error:
                raise parse_device_error(captured_error[1])
        elif isinstance(error, wgpu.GPUError):
            raise parse_device_error(str(error)) from error


def _record_compute_pass(encoder: Any, descriptor: Any, dispatches: Sequence[NativeDispatch]) -> None:
    compute_pass = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    set_pipeline, set_bind_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    dispatch_workgroups, null = lib.wgpuComputePassEncoderDispatchWorkgroups, ffi.NULL
    for pipeline, bind_group, width, height in dispatches:
        set_pipeline(compute_pass, pipeline)
        set_bind_group(compute_pass, 0, bind_group, 0, null)
        dispatch_workgroups(compute_pass, width, height, 1)
    lib.wgpuComputePassEncoderEnd(compute_pass)
    lib.wgpuComputePassEncoderRelease(compute_pass)


def _finish_encoder(encoder: Any) -> CommandBuffer:
    """Return the command buffer of `encoder`. Errors are raised here, because submitting it would abort the process."""
    with ErrorScope():
        command_buffer = lib.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        lib.wgpuCommandEncoderRelease(encoder)
    return ffi.gc(command_buffer, lib.wgpuCommandBufferRelease)


class CommandQueue:
    def __init__(self, device: wgpu.GPUDevice) -> None:
        self.timeout_seconds: float = WAIT_TIMEOUT_SECONDS
        self.has_failed = False  # whether a submission failed silently, which invalidates all later results
        self._device_owner = device
        self._device = device._internal
        self._queue = device.queue._internal
        self._encoder: Any = None
        self._command_buffers: list[CommandBuffer] = []  # unsubmitted commands that precede the encoder's
        self._deferred_buffers: list[CommandBuffer] = []  # complete runs, which precede `_command_buffers`
        self._deferred_us = 0.0
        self._work_done_info = ffi.new("WGPUQueueWorkDoneCallbackInfo *")
        self._work_done_info.mode = lib.WGPUCallbackMode_AllowProcessEvents
        self._work_done_info.callback, self._work_done_info.userdata1 = (
            _work_done_callback,
            ffi.cast("void *", id(self)),
        )
        _completed_submissions[id(self)] = 0

    @property
    def timestamp_period_us(self) -> float:
        return float(lib.wgpuQueueGetTimestampPeriod(self._queue)) / 1000

    def write_buffer(self, buffer: wgpu.GPUBuffer, data: Array) -> None:
        """Write the contiguous array `data` to `buffer` at the start of the next submission."""
        self.submit_deferred_commands()  # they must read the previous contents
        with ErrorScope():
            lib.wgpuQueueWriteBuffer(self._queue, buffer._internal, 0, ffi.from_buffer(data), data.nbytes)

    def _create_encoder(self) -> Any:
        with ErrorScope():
            return lib.wgpuDeviceCreateCommandEncoder(self._device, ffi.NULL)

    def _get_encoder(self) -> Any:
        if self._encoder is None:
            self._encoder = self._create_encoder()
        return self._encoder

    def copy_buffers(self, copies: Sequence[CopyCommand]) -> None:
        for source, target, byte_count, target_offset, source_offset in copies:
            lib.wgpuCommandEncoderCopyBufferToBuffer(
                self._get_encoder(), source._internal, source_offset, target._internal, target_offset, byte_count
            )

    def record_compute_pass(
        self, dispatches: Sequence[NativeDispatch], timestamps: tuple[wgpu.GPUQuerySet, int] | None = None
    ) -> None:
        """Record one pass. `timestamps` is a query set and the first of two query indices, for its start and end."""
        descriptor = ffi.NULL
        if timestamps:
            timestamp_writes = ffi.new("WGPUPassTimestampWrites *")
            timestamp_writes.querySet = timestamps[0]._internal
            timestamp_writes.beginningOfPassWriteIndex, timestamp_writes.endOfPassWriteIndex = (
                timestamps[1],
                timestamps[1] + 1,
            )
            descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": timestamp_writes})
        _record_compute_pass(self._get_encoder(), descriptor, dispatches)

    def encode_compute_pass(self, dispatches: Sequence[NativeDispatch]) -> CommandBuffer:
        """Return a command buffer with one pass, for `append_command_buffer`. Any thread may call this at any time."""
        encoder = self._create_encoder()
        with _recording_lock:
            _record_compute_pass(encoder, ffi.NULL, dispatches)
        return _finish_encoder(encoder)

    def append_command_buffer(self, command_buffer: CommandBuffer) -> None:
        """Append `command_buffer` to the recorded commands."""
        if self._encoder is not None:
            encoder, self._encoder = self._encoder, None
            self._command_buffers.append(_finish_encoder(encoder))
        self._command_buffers.append(command_buffer)

    def resolve_queries(self, query_set: wgpu.GPUQuerySet, query_count: int, target: wgpu.GPUBuffer) -> None:
        lib.wgpuCommandEncoderResolveQuerySet(
            self._get_encoder(), query_set._internal, 0, query_count, target._internal, 0
        )

    def _finish_commands(self) -> list[CommandBuffer]:
        """Return the recorded commands, and start a new recording."""
        encoder, self._encoder = self._get_encoder(), None
        earlier_buffers, self._command_buffers = self._command_buffers, []
        return [*earlier_buffers, _finish_encoder(encoder)]

    def submit(self) -> int:
        """Submit the deferred and the recorded commands, and return the submission index."""
        return self._submit_after_deferred(self._finish_commands())

    def defer_commands(self, estimated_us: float) -> None:
        """Let the recorded commands share a later submission, until `MAX_DEFERRED_US` of work has accumulated."""
        self._deferred_buffers += self._finish_commands()
        self._deferred_us += estimated_us
        if self._deferred_us >= MAX_DEFERRED_US or len(self._deferred_buffers) >= MAX_DEFERRED_BUFFERS:
            self.submit_deferred_commands()

    def submit_deferred_commands(self) -> None:
        if self._deferred_buffers:
            self._submit_after_deferred([])

    def _submit_after_deferred(self, command_buffers: Sequence[CommandBuffer]) -> int:
        handles = [*self._deferred_buffers, *command_buffers]
        handle_count = len(handles)
        with ErrorScope():
            try:  # so that Ctrl-C neither drops a deferred run, whose outputs a caller holds, nor submits it twice
                return int(lib.wgpuQueueSubmitForIndex(self._queue, handle_count, handles))
            finally:
                self._deferred_us, self._deferred_buffers = 0.0, []

    def discard_commands(self) -> None:
        """Discard the recorded commands, which an interrupted caller may have recorded."""
        self._command_buffers.clear()
        if self._encoder is not None:
            fork_guard.check_driver_not_inherited()
            encoder, self._encoder = self._encoder, None
            lib.wgpuCommandEncoderRelease(encoder)

    def track_submission(self, submission_index: int) -> None:
        """Let `wait_for_submission` wait for the latest submission, `submission_index`, while later ones run."""
        self._work_done_info.userdata2 = ffi.cast("void *", submission_index)
        with ErrorScope():
            lib.wgpuQueueOnSubmittedWorkDone(self._queue, self._work_done_info[0])

    def wait_for_submission(self, submission_index: int) -> None:
        """Wait for the submission `submission_index`, and unless it is tracked, for all later ones."""
        self.wait_until(lambda: _completed_submissions[id(self)] >= submission_index)

    def wait_until_idle(self) -> None:
        """Wait for all submitted and deferred commands."""
        self.submit_deferred_commands()
        self.wait_until(lambda: False)

    def wait_until(self, predicate: Callable[[], bool]) -> None:
        """Run wgpu's callbacks until `predicate()` holds or the queue is empty. Raise `DeviceError` on timeout."""
        start_time = time.perf_counter()
        while True:
            with ErrorScope():
                # The header declares a 32-bit result, but the library sets only its low byte.
                is_queue_empty = lib.wgpuDevicePoll(self._device, False, ffi.NULL) & 1
            if is_queue_empty or predicate():
                return
            elapsed_seconds = time.perf_counter() - start_time
            if elapsed_seconds > self.timeout_seconds:
                raise DeviceError(f"the device did not finish its work within {self.timeout_seconds:g} s")
            if elapsed_seconds > SPIN_SECONDS:
                time.sleep(min(elapsed_seconds * POLL_INTERVAL_RATIO, MAX_POLL_INTERVAL_SECONDS))


def _record_map_status(status: int, _message: Any, buffer_id: Any, _unused: Any) -> None:
    _map_statuses[int(ffi.cast("uintptr_t", buffer_id))] = status


def _record_work_done(_status: int, _message: Any, queue_id: Any, submission_index: Any) -> None:
    _completed_submissions[int(ffi.cast("uintptr_t", queue_id))] = int(ffi.cast("uintptr_t", submission_index))


def _create_callback(type_name: str, function: Callable[..., None]) -> Any:
    """Return a C callback that saves an exception that cffi would drop, such as Ctrl-C, and calls `function` again."""

    def save_exception(_error_type: object, error: BaseException, traceback: TracebackType) -> None:
        function(**traceback.tb_frame.f_locals)
        _pending_exceptions[threading.get_ident()] = error

    return ffi.callback(type_name, function, onerror=save_exception)


preparse_types()
_map_callback = _create_callback("WGPUBufferMapCallback", _record_map_status)
_work_done_callback = _create_callback("WGPUQueueWorkDoneCallback", _record_work_done)


class StagingBuffer:
    """A mappable buffer that the host reads or writes between submissions."""

    def __init__(self, queue: CommandQueue, buffer: wgpu.GPUBuffer, writable: bool = False) -> None:
        self.buffer = buffer
        self._queue = queue
        self._mode = lib.WGPUMapMode_Write if writable else lib.WGPUMapMode_Read
        self._callback_info = ffi.new("WGPUBufferMapCallbackInfo *")
        self._callback_info.mode = lib.WGPUCallbackMode_AllowProcessEvents
        self._callback_info.callback, self._callback_info.userdata1 = _map_callback, ffi.cast("void *", id(self))
        weakref.finalize(self, _map_statuses.pop, id(self), None)  # in case its last mapping is never read

    def map_async(self) -> None:
        """Request a mapping, which completes with the last submission that uses the buffer."""
        self._queue.submit_deferred_commands()  # no submission may use a buffer with a pending mapping
        _map_statuses.pop(id(self), None)
        with ErrorScope():
            lib.wgpuBufferMapAsync(self.buffer._internal, self._mode, 0, self.buffer.size, self._callback_info[0])

    @property
    def is_mapped(self) -> bool:
        """Whether an earlier submission or wait has completed `map_async`."""
        return id(self) in _map_statuses

    def get_mapped_array(self) -> Array:
        """Wait for `map_async`, and return the mapped bytes. They are valid only until `unmap`."""
        if not self.is_mapped:
            self._queue.wait_until(lambda: self.is_mapped)
        if _map_statuses.pop(id(self), None) != lib.WGPUMapAsyncStatus_Success or self._queue.has_failed:
            raise DeviceError(DEVICE_LOST_MESSAGE)
        pointer = lib.wgpuBufferGetMappedRange(self.buffer._internal, 0, self.buffer.size)
        return np.frombuffer(ffi.buffer(pointer, self.buffer.size), np.uint8)

    def unmap(self) -> None:
        with ErrorScope():
            lib.wgpuBufferUnmap(self.buffer._internal)

    @contextmanager
    def map_array(self) -> Iterator[Array]:
        """Yield `get_mapped_array()`, and unmap the buffer after the `with` block."""
        mapped_bytes = self.get_mapped_array()
        try:
            yield mapped_bytes
        finally:
            self.unmap()
