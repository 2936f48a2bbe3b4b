"""The paged buffers of a plan. No shader depends on their page count, so they can grow under a compiled plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from planner.plan.physical_plan import Buffer, Plan
from specs.ir.attributes import CacheKind, KVCacheAttributes, RecurrentStateAttributes
from specs.ir.batch_metadata import PAGE_SIZE, count_kv_slots
from specs.support.integers import round_up

PageCounts = Mapping[CacheKind, int]  # of the KV cache's pools; the recurrent state does not grow


class PageLayout(NamedTuple):
    state_index: int  # orders the buffers of a pool
    kind: CacheKind
    page_bytes: int

    def get_buffer_bytes(self, page_count: int) -> int:
        """Return the size of a KV cache buffer of `page_count` pages."""
        return round_up(count_kv_slots(page_count) * self.page_bytes // PAGE_SIZE, 16)


def get_page_layout(buffer_key: object) -> PageLayout | None:
    """Return the layout of the buffer with `buffer_key`, or None if it is not paged."""
    match buffer_key:
        case (_, KVCacheAttributes() as cache, int(size_bytes)):
            return PageLayout(cache.cache_index, cache.kind, size_bytes // cache.kv_slot_count * PAGE_SIZE)
        case (_, RecurrentStateAttributes() as state, int(size_bytes)):  # the size includes up to 12 bytes of padding
            return PageLayout(state.state_index, CacheKind.RECURRENT, size_bytes // state.slot_count // 4 * 4)
    return None


def resize_page_pools(plan: Plan, page_counts: PageCounts) -> Plan:
    """Return `plan` with its KV cache buffers sized for `page_counts`."""

    def resize_buffer(buffer: Buffer) -> Buffer:
        layout = get_page_layout(buffer.key)
        if layout is None or layout.kind not in page_counts:
            return buffer
        return buffer._replace(bytes=layout.get_buffer_bytes(page_counts[layout.kind]))

    return replace(plan, buffers=tuple(map(resize_buffer, plan.buffers))) if page_counts else plan
