"""Grows the pools of KV pages on demand, up to their configured sizes and the devices' memory."""

from collections.abc import Callable

from executors.interface import PageStorage
from gpuplan.runtime.executable_cache import ExecutableCache
from planner.memory.page_pools import PageCounts
from specs.ir.attributes import PREFIX_CACHE_KINDS, CacheKind
from specs.support.errors import OutOfMemoryError
from specs.support.integers import round_up

GROWTH_FACTOR = 1.5
GROWTH_ALIGNMENT_PAGES = 16


class CacheCapacity:
    def __init__(
        self, executable_cache: ExecutableCache, max_page_counts: PageCounts, create_executable: Callable[[], object]
    ) -> None:
        """`create_executable` creates any executable of the model, which allocates the pools' buffers."""
        self.max_page_counts = dict(max_page_counts)  # lowered when the devices' memory is exhausted
        self._executable_cache = executable_cache
        self._configured_max_counts = max_page_counts
        self._create_executable = create_executable

    @property
    def page_counts(self) -> PageCounts:
        return self._executable_cache.page_counts

    def get_storages(self) -> list[PageStorage]:
        """Return the storage of each pipeline stage, with its buffers allocated."""
        cache = self._executable_cache
        if not any(
            stage.page_storage.get_part_sizes(kind) for stage in cache.stage_caches for kind in PREFIX_CACHE_KINDS
        ):
            self._create_executable()
        return [stage.page_storage for stage in cache.stage_caches]

    def get_addressable_page_count(self, kind: CacheKind) -> int:
        """Return the largest size of the pool that the configuration and the devices' binding limits allow."""
        self.get_storages()
        binding_limits = (stage.get_max_page_count(kind) for stage in self._executable_cache.stage_caches)
        return min([self._configured_max_counts[kind], *(limit for limit in binding_limits if limit is not None)])

    def grow_pool(self, kind: CacheKind, required_count: int) -> bool:
        """Grow the pool to at least `required_count` pages, and return False if that is not possible."""
        current_count = self.page_counts[kind]
        if not current_count < required_count <= self.max_page_counts[kind]:
            return required_count <= current_count
        preferred_count = round_up(max(required_count, int(GROWTH_FACTOR * current_count)), GROWTH_ALIGNMENT_PAGES)
        page_count = min(preferred_count, self.max_page_counts[kind], self.get_addressable_page_count(kind))
        stage_caches = self._executable_cache.stage_caches
        page_count = min(stage.count_affordable_pages(kind, page_count) for stage in stage_caches)
        if page_count < preferred_count:
            self.max_page_counts[kind] = max(page_count, current_count)
        if page_count < required_count:
            return False
        try:
            for stage in stage_caches:
                stage.grow_page_pool(kind, page_count)
        except OutOfMemoryError:
            self.max_page_counts[kind] = current_count
            return False
        self._executable_cache.page_counts = {**self.page_counts, kind: page_count}
        return True

    def clear_memory_limits(self) -> None:
        """Let `grow_pool` measure the free memory again, since other programs may have released some."""
        self.max_page_counts = dict(self._configured_max_counts)
