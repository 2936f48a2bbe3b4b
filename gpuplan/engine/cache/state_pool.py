"""The slots of recurrent state. An unreferenced slot may remain as a snapshot, from which a later prompt can start."""

from collections import Counter
from collections.abc import Sequence


class StateSlotPool:
    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self._ref_counts: Counter[int] = Counter()
        self._snapshots: dict[int, list[int]] = {}  # token ids by slot, least recently used first

    @property
    def allocated_slot_count(self) -> int:
        return len(+self._ref_counts)

    def allocate_slot(self) -> int:
        """Return a slot to write. If none is empty, evict the least recently used snapshot."""
        empty_slots = (slot for slot in range(self.slot_count) if slot not in self._snapshots)
        slot = next(slot for slot in (*empty_slots, *self._snapshots) if not self._ref_counts[slot])
        self._snapshots.pop(slot, None)
        return self.acquire_slot(slot)

    def acquire_slot(self, slot: int) -> int:
        self._ref_counts[slot] += 1
        if slot in self._snapshots:
            self._snapshots[slot] = self._snapshots.pop(slot)
        return slot

    def free_slot(self, slot: int) -> None:
        self._ref_counts[slot] -= 1

    def cache_snapshot(self, slot: int, token_ids: list[int]) -> None:
        self._snapshots[slot] = token_ids

    def match_snapshots(self, token_ids: Sequence[int]) -> list[tuple[int, int]]:
        """Return the length and the slot of each snapshot of a prefix of `token_ids`, by descending length."""
        matches = [
            (len(prefix), slot) for slot, prefix in self._snapshots.items() if token_ids[: len(prefix)] == prefix
        ]
        return sorted(matches, reverse=True)
