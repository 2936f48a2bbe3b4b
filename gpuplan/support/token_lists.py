"""Compares lists of token ids."""

from collections.abc import Sequence


def count_common_prefix(left_ids: Sequence[int], right_ids: Sequence[int]) -> int:
    mismatches = (index for index, (left, right) in enumerate(zip(left_ids, right_ids, strict=False)) if left != right)
    return next(mismatches, min(len(left_ids), len(right_ids)))
