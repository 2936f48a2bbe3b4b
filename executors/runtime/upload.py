"""Uploads weights to the device in chunks, so that the host never holds a second copy of the model."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import wgpu

from executors.interface import Array
from executors.reference.interpreter import ReferenceInterpreter
from executors.webgpu.device import Gpu
from executors.webgpu.native import CopyCommand, StagingBuffer
from planner.codegen.templating import MAX_WORKGROUPS_PER_DIMENSION
from planner.plan.physical_plan import Buffer, RepackKernel
from specs.checkpoints.checkpoint import CheckpointTensor
from specs.checkpoints.quantized import LazyQuantizedTensor, slice_flat
from specs.ir.attributes import WeightAttributes
from specs.ir.graph import Node
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div, round_up

UPLOAD_CHUNK_BYTES = 16 << 20
MAX_PENDING_CHUNKS = 2  # filled by worker threads while an earlier chunk is submitted
STAGING_BUFFER_COUNT = MAX_PENDING_CHUNKS + 2  # one more is being submitted, and one transferred
THREADS_PER_CHUNK = 4  # one core copies more slowly than the bus transfers
SMALL_COPY_BYTES = 1 << 20
BLOCK_ALIGNMENT_ELEMENTS = 256  # a multiple of every format's block size
_REPACK_WRITABLE = (False, False, True)  # by binding

ProgressCallback = Callable[[int], None]  # takes the byte count of each finished upload


@dataclass(frozen=True)
class LazyTensorBytes:
    """A tensor's bytes, computed per slice because they need conversion or are not contiguous in the file."""

    tensor: CheckpointTensor  # flat
    is_dequantized: bool

    @property
    def size(self) -> int:
        return 4 * self.tensor.shape[0] if self.is_dequantized else self.tensor.nbytes

    def __getitem__(self, byte_range: slice) -> Array:
        start, stop, _ = byte_range.indices(self.size)
        element_count = self.tensor.shape[0]
        start_element = start * element_count // self.size // BLOCK_ALIGNMENT_ELEMENTS * BLOCK_ALIGNMENT_ELEMENTS
        stop_element = round_up(ceil_div(stop * element_count, self.size), BLOCK_ALIGNMENT_ELEMENTS)
        tensor_slice = slice_flat(self.tensor, start_element, min(element_count, stop_element))
        data = tensor_slice.read_values().view(np.uint8) if self.is_dequantized else tensor_slice.read_raw_bytes()
        return data[start - start_element * self.size // element_count :][: stop - start]


HostBytes = Array | LazyTensorBytes


def get_host_bytes(node: Node, stored_format: str) -> HostBytes:
    """Return the bytes of `node` in `stored_format`. Quantized blocks keep the file's layout."""
    if node.op is Op.WEIGHT and node.size:
        tensor, first_row = node.get_attributes(WeightAttributes)
        assert isinstance(tensor, CheckpointTensor)
        start = first_row * (node.size // node.shape[0]) if node.shape else 0
        tensor_slice, needs_dequantization = (
            slice_flat(tensor, start, start + node.size),
            tensor.format != stored_format,
        )
        return (
            LazyTensorBytes(tensor_slice, needs_dequantization)
            if needs_dequantization or tensor_slice.scattered_extents or isinstance(tensor_slice, LazyQuantizedTensor)
            else tensor_slice.read_raw_bytes()
        )
    (values,) = ReferenceInterpreter("float64").evaluate_nodes([node], {})
    with np.errstate(over="ignore"):
        if stored_format == "BF16":
            values = (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        else:
            values = values.astype(
                {"F32": np.float32, "F16": np.float16, "I32": np.int32, "U32": np.uint32}[stored_format]
            )
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def upload_weights(
    gpu: Gpu, weights: Sequence[tuple[Buffer, wgpu.GPUBuffer]], report_progress: ProgressCallback, budget_bytes: float
) -> None:
    """Upload `weights`, using at most `budget_bytes` of device memory for staging."""
    # The reference keeps the pipelines cached during the upload.
    _pipelines = gpu.compile_shaders((buffer.repack.source, _REPACK_WRITABLE) for buffer, _ in weights if buffer.repack)
    with ThreadPoolExecutor(MAX_PENDING_CHUNKS * THREADS_PER_CHUNK) as thread_pool:
        chunk_bytes = min(
            UPLOAD_CHUNK_BYTES,
            2 * max(buffer.bytes for buffer, _ in weights) + 1024,
            (budget_bytes - 2048) / (STAGING_BUFFER_COUNT + 1),
        )
        uploader = _Uploader(gpu, int(chunk_bytes), thread_pool)
        for buffer, target in weights:
            assert buffer.value
            uploader.upload_tensor(get_host_bytes(buffer.value, buffer.format), target, buffer.repack)
            report_progress(buffer.bytes)
        uploader.submit_pending_chunks()
    gpu.queue.wait_for_submission(gpu.queue.submit())


class _PendingChunk(NamedTuple):
    """A byte range of a tensor, which `host_copies` are writing to `staging_buffer`."""

    byte_range: range
    target: wgpu.GPUBuffer
    repack: RepackKernel | None
    staging_buffer: StagingBuffer
    host_copies: Sequence[Future[None]]


class _Uploader:
    """Worker threads fill the staging buffers of later chunks, while this thread submits an earlier one."""

    def __init__(self, gpu: Gpu, chunk_bytes: int, thread_pool: ThreadPoolExecutor) -> None:
        self._gpu = gpu
        self._chunk_bytes = chunk_bytes // 16 * 16
        self._thread_pool = thread_pool
        self._pending_chunks: deque[_PendingChunk] = deque()
        self._staging_buffers = deque(
            gpu.create_staging_buffer(self._chunk_bytes, writable=True) for _ in range(STAGING_BUFFER_COUNT)
        )
        self._repack_input = gpu.create_buffer(self._chunk_bytes + 1024)  # the repack shader reads past the chunk
        self._repack_header = gpu.create_buffer(64)
        gpu.queue.submit()
        for staging_buffer in self._staging_buffers:
            staging_buffer.map_async()

    def upload_tensor(self, data: HostBytes, target: wgpu.GPUBuffer, repack: RepackKernel | None) -> None:
        queue, chunk_bytes = self._gpu.queue, self._chunk_bytes
        if not repack and data.size <= SMALL_COPY_BYTES:
            queue.write_buffer(target, np.concatenate([data[:], np.zeros(-data.size % 4, np.uint8)]))
            return
        if repack:
            if repack.table:
                queue.write_buffer(target, np.frombuffer(repack.table, np.uint8))
            max_block_groups = MAX_WORKGROUPS_PER_DIMENSION * repack.workgroup_threads // repack.chunk_threads
            chunk_bytes = min(chunk_bytes // repack.chunk_bytes, max_block_groups) * repack.chunk_bytes
        for start in range(0, data.size, chunk_bytes):
            byte_range, staging_buffer = range(data.size)[start : start + chunk_bytes], self._staging_buffers.popleft()
            host_copies = self._start_host_copies(staging_buffer.get_mapped_array(), data, byte_range)
            self._pending_chunks.append(_PendingChunk(byte_range, target, repack, staging_buffer, host_copies))
            self.submit_pending_chunks(MAX_PENDING_CHUNKS)

    def submit_pending_chunks(self, remaining_count: int = 0) -> None:
        """Submit the oldest chunks, until at most `remaining_count` are pending."""
        while len(self._pending_chunks) > remaining_count:
            self._submit_chunk(self._pending_chunks[0])  # it stays referenced, since an error leaves threads writing
            self._staging_buffers.append(self._pending_chunks.popleft().staging_buffer)

    def _start_host_copies(self, mapped_bytes: Array, data: HostBytes, byte_range: range) -> list[Future[None]]:
        bytes_per_thread = max(SMALL_COPY_BYTES, ceil_div(len(byte_range), THREADS_PER_CHUNK))

        def copy_slice(offset: int) -> None:
            source = byte_range[offset : offset + bytes_per_thread]
            np.copyto(mapped_bytes[offset : offset + len(source)], data[source.start : source.stop])

        return [self._thread_pool.submit(copy_slice, offset) for offset in range(0, len(byte_range), bytes_per_thread)]

    def _submit_chunk(self, chunk: _PendingChunk) -> None:
        byte_range, target, repack, staging_buffer, host_copies = chunk
        queue, aligned_bytes = self._gpu.queue, round_up(len(byte_range), 4)
        for host_copy in host_copies:
            host_copy.result()
        staging_buffer.unmap()
        if repack:
            queue.copy_buffers([CopyCommand(staging_buffer.buffer, self._repack_input, aligned_bytes)])
            self._record_repack(repack, target, byte_range)
        else:
            queue.copy_buffers([CopyCommand(staging_buffer.buffer, target, aligned_bytes, byte_range.start)])
        queue.submit()
        staging_buffer.map_async()

    def _record_repack(self, repack: RepackKernel, target: wgpu.GPUBuffer, byte_range: range) -> None:
        first_thread = byte_range.start * repack.chunk_threads // repack.chunk_bytes
        thread_count = len(byte_range) * repack.chunk_threads // repack.chunk_bytes
        header = np.array([first_thread, thread_count, *repack.plane_offsets], np.uint32)
        self._gpu.queue.write_buffer(self._repack_header, header)
        bound_dispatch = self._gpu.bind_dispatch(
            (repack.source, _REPACK_WRITABLE),
            [self._repack_header, self._repack_input, target],
            (ceil_div(thread_count, repack.workgroup_threads), 1),
        )
        self._gpu.queue.record_compute_pass([bound_dispatch.dispatch])
