"""The pages of the KV cache: their reference counts, and the prefix tree that lets later sequences reuse them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from gpuplan.support.token_lists import count_common_prefix
from specs.ir.batch_metadata import PAGE_SIZE
from specs.support.integers import ceil_div

PARTIAL_MATCH_MARGIN_TOKENS = 8  # a stop string and an end token, which the next turn's prompt may lack


@dataclass(eq=False)
class Page:
    """A node of the prefix tree. The pages on a path from the root hold the keys and values of their `token_ids`."""

    page_id: int
    parent: Page | None = None
    token_ids: Sequence[int] = ()
    children: list[Page] = field(default_factory=list)
    ref_count: int = 0
    digest: bytes = b""  # of the prefix that ends in a full page, once it was offered to the prefix store


class PagePool:
    def __init__(self, on_evict: Callable[[Page], None] = lambda _: None) -> None:
        self.page_count = 0
        self._on_evict = on_evict
        self._root = Page(-1)
        self._free_page_ids: list[int] = []
        self._evictable_pages: dict[Page, None] = {}  # least recently used first, and each before its parent

    @property
    def available_page_count(self) -> int:
        return len(self._free_page_ids) + len(self._evictable_pages)

    def grow(self, page_count: int) -> None:
        self._free_page_ids[:0] = reversed(range(self.page_count, page_count))
        self.page_count = max(self.page_count, page_count)

    def find_prefixes(self, token_ids: Sequence[int]) -> Iterator[tuple[Page, int]]:
        """Yield the last page and the length of each cached prefix of `token_ids`, down to the empty one.

        Full pages can be shared. The last page may match partially, if that evicts few enough cached tokens.
        """
        # Concurrent prompts with a common prefix each get their own pages, so several paths may match.
        levels, length = [[self._root]], 0
        while page_token_ids := list(token_ids[length : length + PAGE_SIZE]):
            children = [page for leaf in levels[-1] for page in leaf.children if page.token_ids[0] == page_token_ids[0]]
            full_matches = [page for page in children if page.token_ids == page_token_ids]
            if full_matches and len(page_token_ids) == PAGE_SIZE:
                levels.append(full_matches)
                length += PAGE_SIZE
                continue
            partial_matches = [
                (count_common_prefix(page.token_ids, page_token_ids), page) for page in children if not page.ref_count
            ]
            for matched_count, page in sorted(partial_matches, key=lambda match: -match[0]):
                evicted_count = sum(len(node.token_ids) for node in _list_subtree(page)) - matched_count
                if evicted_count <= matched_count + PARTIAL_MATCH_MARGIN_TOKENS:
                    yield page, length + matched_count
            break
        for page_count in reversed(range(len(levels))):
            yield from ((page, page_count * PAGE_SIZE) for page in levels[page_count])

    def acquire_pages(self, pages: Sequence[Page], length: int) -> None:
        """Increment each page's `ref_count`, and evict the cached tokens after `length` if it ends within a page."""
        for page in pages:
            page.ref_count += 1
            self._evictable_pages.pop(page, None)
        if length % PAGE_SIZE:
            last_page = pages[-1]
            last_page.token_ids, last_page.digest = last_page.token_ids[: length % PAGE_SIZE], b""
            for page in reversed(_list_subtree(last_page)[1:]):
                self._evict_page(page)

    def allocate_pages(self, pages: list[Page], length: int) -> bool:
        """Extend `pages` to cover `length` tokens. Return False, and add none, if too few are available."""
        missing_count = ceil_div(length, PAGE_SIZE) - len(pages)
        if missing_count > self.available_page_count:
            return False
        for _ in range(missing_count):
            if not self._free_page_ids:
                self._evict_page(next(iter(self._evictable_pages)))
            pages.append(Page(self._free_page_ids.pop(), ref_count=1))
        return True

    def cache_prefix(self, pages: Sequence[Page], token_ids: Sequence[int], length: int) -> None:
        """Add the first `length` tokens to the prefix tree. The steps that write them must have been submitted."""
        for index, page in enumerate(pages[: ceil_div(length, PAGE_SIZE)]):
            if len(page.token_ids) < PAGE_SIZE:
                page.token_ids = list(token_ids[index * PAGE_SIZE : min(length, (index + 1) * PAGE_SIZE)])
                if page.parent is None:
                    page.parent = pages[index - 1] if index else self._root
                    page.parent.children.append(page)

    def free_pages(self, pages: Sequence[Page]) -> None:
        for page in reversed(pages):
            page.ref_count -= 1
            if not page.ref_count:
                self._evictable_pages[page] = None
                if page.parent is None:
                    self._evict_page(page)

    def _evict_page(self, page: Page) -> None:
        del self._evictable_pages[page]
        if page.parent:
            page.parent.children.remove(page)
        self._free_page_ids.append(page.page_id)
        self._on_evict(page)


def get_path_from_root(page: Page) -> list[Page]:
    path = []
    while page.parent:
        path.append(page)
        page = page.parent
    return path[::-1]


def _list_subtree(root: Page) -> list[Page]:
    """Return `root` and its descendants in breadth-first order."""
    pages = [root]
    for page in pages:
        pages += page.children
    return pages
