"""Copies pages between the devices and the prefix store. Downloads overlap with the engine's steps."""

import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import numpy as np

from executors.interface import Array, PageReadback, PageStorage
from gpuplan.engine.cache.prefix_directory import PageKey
from gpuplan.engine.cache.prefix_store import PrefixStore
from specs.ir.attributes import CacheKind
from specs.support.errors import OutOfMemoryError
from specs.support.integers import floor_power_of_two

DOWNLOAD_BATCH_BYTES = 64 << 20
MAX_DOWNLOADING_BYTES = 256 << 20  # beyond this, a further download waits for the oldest
UPLOAD_BATCH_BYTES = 256 << 20  # the next batch is read from the store meanwhile
MAX_THREAD_COUNT = 16

PageIds = dict[PageKey, int]  # the location of each page in its pool


@dataclass(eq=False)
class _Download:
    keys: Sequence[PageKey]
    byte_count: int
    readbacks: Sequence[PageReadback]  # by pipeline stage
    mappings: ExitStack = field(default_factory=ExitStack)
    copies: list[Future[None]] | None = None  # from the mapped buffers to the store, once they have started


class PageTransfers:
    """Only the engine's thread calls the devices. Other threads copy between mapped buffers, host memory and files."""

    def __init__(self, store: PrefixStore) -> None:
        self.store = store
        self._thread_pool = ThreadPoolExecutor(min(MAX_THREAD_COUNT, os.cpu_count() or 1), "prefix copier")
        self._downloads: deque[_Download] = deque()
        self._downloading_keys: set[PageKey] = set()

    @property
    def has_downloads(self) -> bool:
        return bool(self._downloads)

    def has_page(self, key: PageKey) -> bool:
        """Return whether the page `key` is in the store, or has a pending readback."""
        return key in self._downloading_keys or self.store.has_page(key)

    def list_snapshot_lengths(self) -> set[int]:
        """Return a superset of the prefix lengths at which `has_page` finds a recurrent state."""
        downloading_lengths = {key.length for key in self._downloading_keys if key.kind is CacheKind.RECURRENT}
        return downloading_lengths | self.store.list_snapshot_lengths()

    def start_downloads(self, storages: Sequence[PageStorage], kind: CacheKind, page_ids: PageIds) -> None:
        """Queue copies of the pages that the store lacks. A page is skipped if no memory can be allocated for it."""
        keys = [key for key in page_ids if not self.has_page(key)]
        if not (keys and (page_bytes := get_page_bytes(storages, kind))):
            return
        batch_size = floor_power_of_two(max(1, DOWNLOAD_BATCH_BYTES // page_bytes))
        for start in range(0, len(keys), batch_size):
            while sum(download.byte_count for download in self._downloads) >= MAX_DOWNLOADING_BYTES:
                self._finish_oldest_download()
            batch_keys = keys[start : start + batch_size]
            with suppress(OutOfMemoryError):
                readbacks = [
                    storage.start_readback(kind, [page_ids[key] for key in batch_keys])
                    for storage in storages
                    if storage.get_part_sizes(kind)
                ]
                self._downloads.append(_Download(batch_keys, len(batch_keys) * page_bytes, readbacks))
                self._downloading_keys.update(batch_keys)

    def poll_downloads(self) -> None:
        """Advance the downloads as far as possible without waiting."""
        for download in self._downloads:
            if download.copies is None and all(readback.is_ready for readback in download.readbacks):
                self._start_copies(download)
        while self._downloads and (copies := self._downloads[0].copies) and all(copy.done() for copy in copies):
            self._finish_oldest_download()

    def finish_downloads(self) -> None:
        while self._downloads:
            self._finish_oldest_download()

    def _start_copies(self, download: _Download) -> list[Future[None]]:
        stage_pages = [download.mappings.enter_context(readback.map_pages()) for readback in download.readbacks]

        def store_page(index: int) -> None:  # refers to `download`, which keeps the buffers mapped
            parts: list[Array] = [part for pages in stage_pages for part in pages[index]]
            self.store.add_page(download.keys[index], np.concatenate(parts))

        download.copies = [self._thread_pool.submit(store_page, index) for index in range(len(download.keys))]
        return download.copies

    def _finish_oldest_download(self) -> None:
        download = self._downloads.popleft()
        self._downloading_keys.difference_update(download.keys)
        copies = download.copies or self._start_copies(download)
        wait(copies)
        download.mappings.close()
        with suppress(MemoryError):
            for copy in copies:
                copy.result()

    def upload_pages(self, storages: Sequence[PageStorage], kind: CacheKind, page_ids: PageIds) -> PageKey | None:
        """Copy the pages from the store, in order. Stop at the first that cannot be loaded, and return its key."""
        if not self._downloading_keys.isdisjoint(page_ids):
            self.finish_downloads()
        page_bytes, keys = get_page_bytes(storages, kind), list(page_ids)
        batch_size = max(1, UPLOAD_BATCH_BYTES // page_bytes)
        next_pages = self._thread_pool.map(self.store.load_page, keys[:batch_size])
        for start in range(0, len(keys), batch_size):
            batch_keys, pages = keys[start : start + batch_size], []
            for key, page in zip(batch_keys, next_pages, strict=True):
                if page is None or page.size != page_bytes:
                    return key
                pages.append(page)
            next_pages = self._thread_pool.map(self.store.load_page, keys[start + batch_size : start + 2 * batch_size])
            for storage in storages:
                if stage_bytes := sum(storage.get_part_sizes(kind)):
                    stage_pages, pages = [page[:stage_bytes] for page in pages], [page[stage_bytes:] for page in pages]
                    storage.write_pages(kind, [page_ids[key] for key in batch_keys], stage_pages)
        return None


def get_page_bytes(storages: Sequence[PageStorage], kind: CacheKind) -> int:
    return sum(sum(storage.get_part_sizes(kind)) for storage in storages)
