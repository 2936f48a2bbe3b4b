"""Cached pages off the device: the most recently used in host memory, and optionally more in a directory."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from executors.interface import Array
from gpuplan.engine.cache.prefix_directory import PageKey, PrefixDirectory
from gpuplan.engine.config import PrefixStoreConfig
from gpuplan.support.console import log_message
from specs.ir.attributes import CacheKind

MAX_UNWRITTEN_BYTES = 512 << 20  # pages that wait for a slow disk; later ones are written when their request ends


class PrefixStore:
    """Thread-safe. Files are written on a thread of its own."""

    def __init__(self, config: PrefixStoreConfig) -> None:
        self.max_bytes = max(config.memory_bytes, config.directory_bytes if config.directory else 0)
        self.memory_bytes = 0  # in use
        self._max_memory_bytes = config.memory_bytes
        self._pages: OrderedDict[PageKey, Array] = OrderedDict()  # least recently used first
        self._snapshot_lengths: set[int] = set()
        self._directory = PrefixDirectory(config.directory, config.directory_bytes) if config.directory else None
        self._writer = ThreadPoolExecutor(1, "prefix writer")
        self._unwritten_bytes = 0
        self._has_reported_write_error = False
        self._lock = threading.Lock()

    def list_snapshot_lengths(self) -> set[int]:
        """Return a superset of the prefix lengths at which a recurrent state is stored."""
        with self._lock:
            return self._snapshot_lengths | (self._directory.snapshot_lengths if self._directory else set())

    def has_page(self, key: PageKey) -> bool:
        return key in self._pages or bool(self._directory and self._directory.has_page(key))

    def load_page(self, key: PageKey) -> Array | None:
        page = self._pages.get(key)
        return self._directory.read_page(key) if page is None and self._directory else page

    def add_page(self, key: PageKey, page: Array) -> None:
        with self._lock:
            if key.kind is CacheKind.RECURRENT:
                self._snapshot_lengths.add(key.length)
            if self._pages.setdefault(key, page) is page:
                self.memory_bytes += page.size
            while self.memory_bytes > self._max_memory_bytes:
                self.memory_bytes -= self._pages.popitem(last=False)[1].size
            if self._directory and self._unwritten_bytes < MAX_UNWRITTEN_BYTES:
                self._unwritten_bytes += page.size
                self._writer.submit(self._write_new_page, key, page)

    def touch_pages(self, keys: Sequence[PageKey], *, include_files: bool) -> None:
        """Mark `keys` as used. Later ones are evicted first, since a prefix is useless without its start."""
        with self._lock:
            for key in reversed(keys):
                if key in self._pages:
                    self._pages.move_to_end(key)
        if self._directory and include_files:
            self._writer.submit(self._update_files, keys[::-1])

    def wait_for_files(self) -> None:
        self._writer.submit(lambda: None).result()

    def _write_new_page(self, key: PageKey, page: Array) -> None:
        self._update_file(key, page)
        with self._lock:
            self._unwritten_bytes -= page.size

    def _update_files(self, keys: Sequence[PageKey]) -> None:
        for key in keys:
            self._update_file(key, self._pages.get(key))

    def _update_file(self, key: PageKey, page: Array | None) -> None:
        """Mark the file of `key` as used, or write `page` to it if it does not exist."""
        assert self._directory
        try:
            if not self._directory.touch_page(key) and page is not None:
                self._directory.write_page(key, page)
        except OSError as error:
            if not self._has_reported_write_error:
                log_message(f"Cannot write to the prefix cache {self._directory.path}: {error.strerror}.")
            self._has_reported_write_error = True
