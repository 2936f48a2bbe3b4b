"""The paged state of a session: grows its buffers, and copies pages to and from host memory."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np
import wgpu

from executors.interface import Array
from executors.runtime.session import Session
from executors.runtime.upload import STAGING_BUFFER_COUNT, THREADS_PER_CHUNK, UPLOAD_CHUNK_BYTES
from executors.webgpu.native import CopyCommand, StagingBuffer
from planner.memory.page_pools import PageLayout, get_page_layout
from specs.ir.attributes import CacheKind
from specs.support.integers import ceil_div, ceil_power_of_two

MAX_FREE_READBACK_BUFFERS = 3  # per size


class _PagedBuffer(NamedTuple):
    key: object
    buffer: wgpu.GPUBuffer
    layout: PageLayout


class _UploadRegion(NamedTuple):
    """The parts of several pages that lie in one buffer."""

    target: wgpu.GPUBuffer
    page_ids: Sequence[int]
    parts: list[Array]

    @property
    def byte_count(self) -> int:
        return len(self.parts) * self.parts[0].size


class DevicePageReadback(NamedTuple):
    """Pages in a staging buffer, grouped by the buffer that they came from."""

    staging_buffer: StagingBuffer
    page_count: int
    part_sizes: list[int]
    free_buffers: deque[StagingBuffer]  # receives `staging_buffer` after use

    @property
    def is_ready(self) -> bool:
        return self.staging_buffer.is_mapped

    @contextmanager
    def map_pages(self) -> Iterator[list[list[Array]]]:
        with self.staging_buffer.map_array() as data:
            sections = np.split(data, np.cumsum(self.part_sizes) * self.page_count)[:-1]
            part_matrices = [section.reshape(self.page_count, -1) for section in sections]
            yield [list(parts) for parts in zip(*part_matrices, strict=True)]
        self.free_buffers.append(self.staging_buffer)


class DevicePageStorage:
    """Implements `PageStorage`. Its commands run in queue order, after the steps that are in flight."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._gpu = session.gpu
        self._free_readback_buffers: defaultdict[int, deque[StagingBuffer]] = defaultdict(
            lambda: deque(maxlen=MAX_FREE_READBACK_BUFFERS)
        )

    def _list_buffers(self, kind: CacheKind) -> list[_PagedBuffer]:
        paged_buffers = [
            _PagedBuffer(key, buffer, layout)
            for key, buffer in self._session.state_buffers.items()
            if (layout := get_page_layout(key)) and layout.kind is kind
        ]
        return sorted(paged_buffers, key=lambda paged_buffer: paged_buffer.layout.state_index)

    def get_part_sizes(self, kind: CacheKind) -> list[int]:
        return [paged_buffer.layout.page_bytes for paged_buffer in self._list_buffers(kind)]

    def grow_pool(self, kind: CacheKind, page_count: int) -> None:
        """Grow the buffers of `kind` to `page_count` pages, one at a time to limit the peak memory use."""
        queue, paged_buffers = self._gpu.queue, self._list_buffers(kind)
        while paged_buffers:
            key, buffer, layout = paged_buffers.pop()
            if buffer.size < layout.get_buffer_bytes(page_count):
                grown_buffer = self._gpu.create_buffer(layout.get_buffer_bytes(page_count))
                copied_bytes = buffer.size // layout.page_bytes * layout.page_bytes  # without the padding slot
                queue.copy_buffers([CopyCommand(buffer, grown_buffer, copied_bytes)])
                queue.wait_for_submission(queue.submit())
                self._session.replace_state_buffer(key, grown_buffer)

    def start_readback(self, kind: CacheKind, page_ids: Sequence[int]) -> DevicePageReadback:
        part_sizes, runs = self.get_part_sizes(kind), _find_runs(page_ids)
        staging_bytes = sum(part_sizes) * ceil_power_of_two(len(page_ids))
        free_buffers = self._free_readback_buffers[staging_bytes]
        staging_buffer = free_buffers.pop() if free_buffers else self._gpu.create_staging_buffer(staging_bytes)
        copies, offset = [], 0
        for _, buffer, (_, _, part_bytes) in self._list_buffers(kind):
            for first_page_id, page_count in runs:
                byte_count = page_count * part_bytes
                copies.append(
                    CopyCommand(buffer, staging_buffer.buffer, byte_count, offset, first_page_id * part_bytes)
                )
                offset += byte_count
        self._gpu.queue.copy_buffers(copies)
        self._gpu.queue.submit()
        staging_buffer.map_async()
        return DevicePageReadback(staging_buffer, len(page_ids), part_sizes, free_buffers)

    def write_pages(self, kind: CacheKind, page_ids: Sequence[int], pages: Sequence[Array]) -> None:
        part_sizes, queue = self.get_part_sizes(kind), self._gpu.queue
        budget_bytes = min(UPLOAD_CHUNK_BYTES, self._session.upload_budget_bytes / STAGING_BUFFER_COUNT)
        total_bytes = len(pages) * sum(part_sizes)
        staging_bytes = max(*part_sizes, min(int(budget_bytes), total_bytes))
        staging_count = min(STAGING_BUFFER_COUNT, ceil_div(total_bytes, staging_bytes))
        staging_buffers = [self._gpu.create_staging_buffer(staging_bytes, writable=True) for _ in range(staging_count)]
        for staging_buffer in staging_buffers:
            queue.submit()
            staging_buffer.map_async()
        regions = self._split_into_regions(kind, page_ids, pages, staging_bytes // max(part_sizes))
        with ThreadPoolExecutor(THREADS_PER_CHUNK) as thread_pool:
            for region_group in _group_regions(regions, staging_bytes):
                staging_buffer = staging_buffers.pop(0)
                queue.copy_buffers(_fill_staging_buffer(region_group, staging_buffer, thread_pool))
                queue.submit()
                staging_buffer.map_async()
                staging_buffers.append(staging_buffer)
        queue.wait_until_idle()  # frees the staging buffers

    def _split_into_regions(
        self, kind: CacheKind, page_ids: Sequence[int], pages: Sequence[Array], max_page_count: int
    ) -> Iterator[_UploadRegion]:
        pages_by_id, offset = dict(zip(page_ids, pages, strict=True)), 0
        sorted_ids = sorted(page_ids)
        for _, buffer, (_, _, part_bytes) in self._list_buffers(kind):
            for start in range(0, len(sorted_ids), max_page_count):
                region_ids = sorted_ids[start : start + max_page_count]
                parts = [pages_by_id[page_id][offset : offset + part_bytes] for page_id in region_ids]
                yield _UploadRegion(buffer, region_ids, parts)
            offset += part_bytes


def _find_runs(page_ids: Sequence[int]) -> list[tuple[int, int]]:
    """Return the first id and the length of each run of consecutive `page_ids`."""
    runs = [list(run) for _, run in groupby(enumerate(page_ids), key=lambda item: item[1] - item[0])]
    return [(run[0][1], len(run)) for run in runs]


def _group_regions(regions: Iterator[_UploadRegion], max_bytes: int) -> Iterator[list[_UploadRegion]]:
    group: list[_UploadRegion] = []
    group_bytes = 0
    for region in regions:
        if group_bytes + region.byte_count > max_bytes:
            yield group
            group, group_bytes = [], 0
        group.append(region)
        group_bytes += region.byte_count
    yield group


def _fill_staging_buffer(
    regions: Sequence[_UploadRegion], staging_buffer: StagingBuffer, thread_pool: ThreadPoolExecutor
) -> list[CopyCommand]:
    """Fill `staging_buffer` with `regions`, and return the copies from there to their buffers."""
    copies, offset = [], 0
    for target, page_ids, parts in regions:
        for first_page_id, page_count in _find_runs(page_ids):
            byte_count = page_count * parts[0].size
            copies.append(CopyCommand(staging_buffer.buffer, target, byte_count, first_page_id * parts[0].size, offset))
            offset += byte_count
    with staging_buffer.map_array() as data:
        outputs = np.split(data, np.cumsum([region.byte_count for region in regions]))[:-1]
        list(thread_pool.map(lambda region, output: np.concatenate(region.parts, out=output), regions, outputs))
    return copies
