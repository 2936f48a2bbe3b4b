"""Extends the prefix cache beyond the device: saves each cached page to the prefix store, and restores it on a miss.

Pages are saved when they are computed, not when they are evicted. So eviction costs nothing, and a kill loses little.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from executors.interface import PageStorage
from gpuplan.engine.cache.page_pool import Page, PagePool, get_path_from_root
from gpuplan.engine.cache.page_transfers import PageIds, PageTransfers, get_page_bytes
from gpuplan.engine.cache.prefix_directory import PageKey
from gpuplan.engine.cache.state_pool import StateSlotPool
from gpuplan.engine.cache.window_pool import WindowPagePool
from specs.ir.attributes import PREFIX_CACHE_KINDS, CacheKind
from specs.ir.batch_metadata import PAGE_SIZE
from specs.support.errors import OutOfMemoryError
from specs.support.integers import ceil_div

MIN_SNAPSHOT_TOKENS = 256  # a shorter prefix is computed in about the time that copying its recurrent state takes

PageKeys = dict[int, PageKey]  # by page index within a sequence


class OffloadTarget(NamedTuple):
    transfers: PageTransfers
    model_digest: bytes


class PrefixOffloader:
    def __init__(
        self,
        target: OffloadTarget,
        get_storages: Callable[[], list[PageStorage]],
        page_pool: PagePool,
        window_pool: WindowPagePool | None,
        state_pool: StateSlotPool,
    ) -> None:
        self._transfers, self._model_digest = target
        self._get_storages = get_storages
        self._page_pool, self._window_pool, self._state_pool = page_pool, window_pool, state_pool

    @cached_property
    def _storages(self) -> list[PageStorage]:
        return self._get_storages()

    @cached_property
    def _page_sizes(self) -> dict[CacheKind, int]:
        """The bytes per page of each pool that has buffers."""
        return {kind: size for kind in PREFIX_CACHE_KINDS if (size := get_page_bytes(self._storages, kind))}

    @cached_property
    def _root_digest(self) -> bytes:
        layout = [[storage.get_part_sizes(kind) for storage in self._storages] for kind in PREFIX_CACHE_KINDS]
        return hashlib.sha256(self._model_digest + repr(layout).encode()).digest()

    def save_prefix(self, pages: Sequence[Page], length: int, snapshot_slot: int | None, *, is_final: bool) -> None:
        """Save the new full pages of a cached prefix, and with `snapshot_slot` also its state and its partial page.

        With `is_final`, the earlier pages are saved too, in case the store has evicted them.
        """
        max_page_count = self._transfers.store.max_bytes // self._page_sizes.get(CacheKind.FULL, 1)
        if ceil_div(length, PAGE_SIZE) > max_page_count:  # the end of the prefix would evict its start
            length, snapshot_slot = max_page_count * PAGE_SIZE, None
        digests, new_indices = [self._root_digest], []
        for index, page in enumerate(pages[: length // PAGE_SIZE]):
            if is_final or not page.digest:
                page.digest = page.digest or _extend_digest(digests[-1], page.token_ids)
                new_indices.append(index)
            digests.append(page.digest)
        if snapshot_slot is None or length < MIN_SNAPSHOT_TOKENS:
            length, snapshot_slot = length // PAGE_SIZE * PAGE_SIZE, None
        elif length % PAGE_SIZE:
            new_indices.append(index := length // PAGE_SIZE)
            digests.append(_extend_digest(digests[-1], pages[index].token_ids[: length % PAGE_SIZE]))
        if not (length and self._page_sizes):
            return
        for kind in (CacheKind.FULL, CacheKind.WINDOW):
            page_ids = self._locate_pages(kind, pages, _create_keys(kind, digests, length, new_indices))
            self._transfers.start_downloads(self._storages, kind, page_ids)
        if snapshot_slot is not None:
            snapshot_key = PageKey(CacheKind.RECURRENT, length, digests[-1])
            self._transfers.start_downloads(self._storages, CacheKind.RECURRENT, {snapshot_key: snapshot_slot})
        used_keys = [
            key for kind in self._page_sizes for key in self._get_required_keys(kind, digests, length).values()
        ]
        self._transfers.store.touch_pages(used_keys, include_files=is_final)

    def restore_prefix(self, token_ids: Sequence[int], cached_length: int) -> bool:
        """Add the longest stored prefix of `token_ids` to the device's prefix cache, if it exceeds `cached_length`.

        Return False if that cache is unchanged. The pools must have the capacity for a sequence of `token_ids`.
        """
        if not self._page_sizes:
            return False
        digests = [self._root_digest]
        for start in range(0, len(token_ids) - PAGE_SIZE + 1, PAGE_SIZE):
            digests.append(_extend_digest(digests[-1], token_ids[start : start + PAGE_SIZE]))
        is_changed = False
        with suppress(OutOfMemoryError):
            while stored_prefix := self._find_stored_prefix(token_ids, digests, cached_length):
                is_changed = True
                if (failed_key := self._upload_prefix(token_ids, *stored_prefix)) is None:
                    break
                token_ids = token_ids[: failed_key.length - 1]
        return is_changed

    def _find_stored_prefix(
        self, token_ids: Sequence[int], digests: list[bytes], cached_length: int
    ) -> tuple[int, list[Page], dict[CacheKind, PageKeys]] | None:
        """Return the length of the longest restorable prefix, its pages on the device, and the keys to upload."""
        matches = self._page_pool.find_prefixes(token_ids)
        device_pages = get_path_from_root(next(page for page, length in matches if not length % PAGE_SIZE))
        for length in self._list_candidate_lengths(len(token_ids), digests, len(device_pages)):
            if length <= cached_length:
                break
            pages, prefix_digests = device_pages[: length // PAGE_SIZE], digests[: length // PAGE_SIZE + 1]
            if partial_count := length % PAGE_SIZE:
                prefix_digests.append(_extend_digest(prefix_digests[-1], token_ids[length - partial_count : length]))
            missing_keys = {}
            for kind in reversed(self._page_sizes):  # the kinds with few keys first
                keys = self._get_required_keys(kind, prefix_digests, length)
                resident_keys = self._locate_pages(kind, pages, keys)
                missing_keys[kind] = {index: key for index, key in keys.items() if key not in resident_keys}
                if not all(map(self._transfers.has_page, missing_keys[kind].values())):
                    break
            else:
                return length, pages, missing_keys
        return None

    def _list_candidate_lengths(self, max_length: int, digests: list[bytes], device_page_count: int) -> Iterator[int]:
        """Yield the lengths at which a stored prefix may end, in descending order."""
        page_count = max_length // PAGE_SIZE
        if CacheKind.FULL in self._page_sizes:
            keys = _create_keys(CacheKind.FULL, digests, max_length, range(device_page_count, page_count))
            page_count = device_page_count + len(list(takewhile(self._transfers.has_page, keys.values())))
        if CacheKind.RECURRENT in self._page_sizes:
            max_length = min(max_length, (page_count + 1) * PAGE_SIZE - 1)
            snapshot_lengths = self._transfers.list_snapshot_lengths()
            yield from sorted((length for length in snapshot_lengths if length <= max_length), reverse=True)
        else:
            yield from range(page_count * PAGE_SIZE, 0, -PAGE_SIZE)

    def _get_required_keys(self, kind: CacheKind, digests: Sequence[bytes], length: int) -> PageKeys:
        """Return the keys of the pages of `kind` that a sequence needs to continue after `length` tokens."""
        indices = range(ceil_div(length, PAGE_SIZE))
        if kind is CacheKind.WINDOW and self._window_pool:
            indices = self._window_pool.window.get_page_range(length, length)
        return _create_keys(kind, digests, length, indices[-1:] if kind is CacheKind.RECURRENT else indices)

    def _locate_pages(self, kind: CacheKind, pages: Sequence[Page], keys: PageKeys) -> PageIds:
        """Return the id of each of `keys` that `pages` holds in the pool of `kind`."""
        pages_by_key = {key: pages[index] for index, key in keys.items() if index < len(pages)}
        if kind is CacheKind.FULL:
            return {key: page.page_id for key, page in pages_by_key.items()}
        window_ids = self._window_pool.page_ids if self._window_pool and kind is CacheKind.WINDOW else {}
        return {key: window_ids[page] for key, page in pages_by_key.items() if page in window_ids}

    def _upload_prefix(
        self, token_ids: Sequence[int], length: int, pages: list[Page], missing_keys: dict[CacheKind, PageKeys]
    ) -> PageKey | None:
        """Extend `pages` to `length` tokens and cache them. If a page cannot be loaded, return its key instead."""
        page_pool, window_pool, state_pool = self._page_pool, self._window_pool, self._state_pool
        page_pool.acquire_pages(pages, len(pages) * PAGE_SIZE)
        slot = state_pool.allocate_slot() if state_pool.slot_count else None
        unwritten_window_pages = []
        try:
            if not page_pool.allocate_pages(pages, length):
                return None
            if window_pool:
                window_pool.move_window(self, pages, window_pool.window.get_page_range(length, length), 0)
                unwritten_window_pages = [pages[index] for index in missing_keys[CacheKind.WINDOW]]
            for kind, keys in missing_keys.items():
                page_ids = self._locate_pages(kind, pages, keys)
                if kind is CacheKind.RECURRENT and slot is not None:
                    page_ids = dict.fromkeys(keys.values(), slot)
                if failed_key := self._transfers.upload_pages(self._storages, kind, page_ids):
                    return failed_key
            unwritten_window_pages = []
            page_pool.cache_prefix(pages, token_ids, length)
            if slot is not None:
                state_pool.cache_snapshot(slot, list(token_ids[:length]))
            return None
        finally:
            if slot is not None:
                state_pool.free_slot(slot)
            if window_pool:
                window_pool.free_sequence(self)
                for page in unwritten_window_pages:
                    window_pool.evict_page(page)
            page_pool.free_pages(pages)


def _extend_digest(digest: bytes, token_ids: Sequence[int]) -> bytes:
    return hashlib.sha256(digest + repr(list(token_ids)).encode()).digest()


def _create_keys(kind: CacheKind, digests: Sequence[bytes], length: int, indices: Sequence[int]) -> PageKeys:
    """Return the keys of the pages at `indices`. `digests[i + 1]` is that of the prefix that ends in page i."""
    return {index: PageKey(kind, min(length, (index + 1) * PAGE_SIZE), digests[index + 1]) for index in indices}
