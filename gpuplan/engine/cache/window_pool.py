"""The pages of sliding-window layers. A sequence references only those within its window.

Each belongs to a `Page` of the prefix tree. A cached prefix can be continued only if its last window is still resident.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpuplan.engine.cache.page_pool import Page
from specs.ir.batch_metadata import PAGE_SIZE
from specs.support.integers import ceil_div

MAX_UNCONFIRMED_TOKENS = 128  # per sequence, in in-flight steps and unverified drafts


class SlidingWindow(NamedTuple):
    size: int  # the largest window of any layer
    prefill_chunk_size: int
    retains_checkpoint: bool  # whether a sequence also keeps the window at the end of its prompt, for the prefix cache

    @property
    def _lookback_tokens(self) -> int:
        """At least PAGE_SIZE, so that the first page is fully written: the page table maps freed pages to it."""
        return max(self.size - 1, PAGE_SIZE)

    def get_page_range(self, start: int, stop: int) -> range:
        """Return the indices of the pages that the tokens from `start` to `stop` read or write."""
        return range(max(0, start - self._lookback_tokens) // PAGE_SIZE, ceil_div(stop, PAGE_SIZE))

    def get_checkpoint_range(self, length: int) -> range:
        """Return the indices of the pages from which a prompt that shares nearly `length` tokens can continue."""
        return self.get_page_range(length - PAGE_SIZE, length) if self.retains_checkpoint else range(0)

    @property
    def max_pages_per_sequence(self) -> int:
        spans = [max(self.prefill_chunk_size, MAX_UNCONFIRMED_TOKENS + 1), *[PAGE_SIZE] * self.retains_checkpoint]
        return sum(ceil_div(self._lookback_tokens + span, PAGE_SIZE) + 1 for span in spans)


class WindowPagePool:
    """Each running sequence reserves the most pages that it can reference, so `move_window` cannot fail."""

    def __init__(self, window: SlidingWindow) -> None:
        self.window = window
        self.page_count = 0
        self.page_ids: dict[Page, int] = {}  # of the resident pages
        self._free_page_ids: list[int] = []
        self._ref_counts: Counter[Page] = Counter()
        # Least recently used first. A page that left a window is evicted before one at which a sequence ended.
        self._out_of_window_pages: dict[Page, None] = {}
        self._last_window_pages: dict[Page, None] = {}
        self._sequence_pages: dict[object, dict[int, Page]] = {}  # by sequence, then by page index
        self._reserved_counts: dict[object, int] = {}  # by sequence

    @property
    def allocated_page_count(self) -> int:
        return len(self._ref_counts)

    def grow(self, page_count: int) -> None:
        self._free_page_ids[:0] = reversed(range(self.page_count, page_count))
        self.page_count = max(self.page_count, page_count)

    def count_required_pages(self, sequence: object, length: int) -> int:
        """Return the pool size that lets `sequence` reach `length` tokens, beside the other sequences."""
        other_count = sum(self._reserved_counts.values()) - self._reserved_counts.get(sequence, 0)
        return other_count + self._count_reserved_pages(length)

    def reserve_pages(self, sequence: object, length: int) -> None:
        self._reserved_counts[sequence] = max(
            self._count_reserved_pages(length), self._reserved_counts.get(sequence, 0)
        )

    def _count_reserved_pages(self, length: int) -> int:
        return min(self.window.max_pages_per_sequence, ceil_div(length, PAGE_SIZE))

    def can_continue(self, last_page: Page, length: int) -> bool:
        """Return whether the window is resident at the end of the cached prefix of `length` tokens."""
        page = last_page
        for _ in self.window.get_page_range(length, length):
            if page not in self.page_ids:
                return False
            assert page.parent
            page = page.parent
        return True

    def move_window(self, sequence: object, pages: Sequence[Page], indices: range, checkpoint_length: int) -> None:
        """Make `sequence` reference `pages` at `indices`, and release its earlier ones, except for the checkpoint."""
        referenced_pages = self._sequence_pages.setdefault(sequence, {})
        checkpoint_range = self.window.get_checkpoint_range(checkpoint_length)
        for index in [index for index in referenced_pages if index < indices.start and index not in checkpoint_range]:
            self._release_page(referenced_pages.pop(index), self._out_of_window_pages)
        new_indices = [index for index in indices if index not in referenced_pages]
        # Resident pages come first, since allocating the others could evict them.
        for index in sorted(new_indices, key=lambda index: pages[index] not in self.page_ids):
            self._acquire_page(referenced_pages.setdefault(index, pages[index]))

    def build_page_table(self, pages: Sequence[Page], indices: range) -> list[int]:
        page_ids = [self.page_ids[pages[index]] for index in indices]
        return page_ids[:1] * indices.start + page_ids

    def free_sequence(self, sequence: object) -> None:
        self._reserved_counts.pop(sequence, None)
        for page in self._sequence_pages.pop(sequence, {}).values():
            self._release_page(page, self._last_window_pages)

    def evict_page(self, page: Page) -> None:
        """Free the window page of `page`, if it has one. No sequence may reference it."""
        if page in self.page_ids:
            self._remove_from_queues(page)
            self._free_page_ids.append(self.page_ids.pop(page))

    def _acquire_page(self, page: Page) -> None:
        if page not in self.page_ids:
            if not self._free_page_ids:
                self.evict_page(next(iter(self._out_of_window_pages or self._last_window_pages)))
            self.page_ids[page] = self._free_page_ids.pop()
        self._remove_from_queues(page)
        self._ref_counts[page] += 1

    def _release_page(self, page: Page, eviction_queue: dict[Page, None]) -> None:
        self._ref_counts[page] -= 1
        if not self._ref_counts[page]:
            del self._ref_counts[page]
            eviction_queue[page] = None

    def _remove_from_queues(self, page: Page) -> None:
        self._out_of_window_pages.pop(page, None)
        self._last_window_pages.pop(page, None)
