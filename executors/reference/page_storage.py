"""The paged state of the NumPy interpreter."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from executors.interface import Array
from executors.reference.interpreter import ReferenceInterpreter
from planner.memory.page_pools import PageCounts
from specs.ir.attributes import CacheKind, KVCacheAttributes, RecurrentStateAttributes
from specs.ir.batch_metadata import PAGE_SIZE, count_kv_slots
from specs.ir.graph import Graph


class CompletedPageReadback(NamedTuple):
    pages: list[list[Array]]
    is_ready: bool = True

    def map_pages(self) -> AbstractContextManager[list[list[Array]]]:
        return nullcontext(self.pages)


class ReferencePageStorage:
    """Implements `PageStorage`."""

    def __init__(self, interpreter: ReferenceInterpreter) -> None:
        self._state = interpreter.state
        self._keys: dict[CacheKind, dict[int, object]] = {kind: {} for kind in CacheKind}  # by state index

    def allocate_state(self, graph: Graph, page_counts: PageCounts) -> None:
        """Create the paged arrays of `graph` that do not exist yet."""
        for node in graph.list_nodes():
            key: object
            if isinstance(cache := node.attributes, KVCacheAttributes):
                key, kind, state_index = cache, cache.kind, cache.cache_index
                slot_count = count_kv_slots(page_counts[kind]) if kind in page_counts else cache.kv_slot_count
            elif isinstance(state := node.attributes, RecurrentStateAttributes):
                key, kind, state_index, slot_count = node, CacheKind.RECURRENT, state.state_index, state.slot_count
            else:
                continue
            self._keys[kind][state_index] = key
            if key not in self._state:
                self._state[key] = np.zeros((slot_count, *node.shape[1:]), np.float32)

    def _list_keys(self, kind: CacheKind) -> list[object]:
        return [key for _, key in sorted(self._keys[kind].items()) if key in self._state]

    def _list_page_matrices(self, kind: CacheKind) -> list[Array]:
        """Return a view of each array of the pool, with the bytes of one page per row."""
        arrays = [self._state[key] for key in self._list_keys(kind)]
        if kind is not CacheKind.RECURRENT:
            arrays = [array[:-1].reshape(len(array) // PAGE_SIZE, -1) for array in arrays]
        return [array.reshape(len(array), -1).view(np.uint8) for array in arrays]

    def get_part_sizes(self, kind: CacheKind) -> list[int]:
        return [matrix.shape[1] for matrix in self._list_page_matrices(kind)]

    def grow_pool(self, kind: CacheKind, page_count: int) -> None:
        for key in self._list_keys(kind):
            array = self._state[key]
            grown_array = np.zeros((max(len(array), count_kv_slots(page_count)), *array.shape[1:]), array.dtype)
            grown_array[: len(array)] = array
            self._state[key] = grown_array

    def start_readback(self, kind: CacheKind, page_ids: Sequence[int]) -> CompletedPageReadback:
        matrices = self._list_page_matrices(kind)
        return CompletedPageReadback([[matrix[page_id].copy() for matrix in matrices] for page_id in page_ids])

    def write_pages(self, kind: CacheKind, page_ids: Sequence[int], pages: Sequence[Array]) -> None:
        offset = 0
        for matrix in self._list_page_matrices(kind):
            matrix[list(page_ids)] = [page[offset : offset + matrix.shape[1]] for page in pages]
            offset += matrix.shape[1]
