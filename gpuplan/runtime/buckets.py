"""Rounds token counts and KV lengths to the buckets that plans are compiled for."""

from specs.ir.batch_metadata import PAGE_SIZE
from specs.support.integers import ceil_power_of_two, round_up

MIN_PREFILL_TOKENS = 8


def get_token_bucket(token_count: int) -> int:
    """Round `token_count` up to a bucket: 1, 2, 3, 4, 6, 8, 12, 16, 24 ... 128, 192, 256, 320 ..."""
    if token_count > 2 * PAGE_SIZE:
        return round_up(token_count, PAGE_SIZE)
    power_of_two = ceil_power_of_two(token_count)
    return power_of_two * 3 // 4 if 2 < token_count <= power_of_two * 3 // 4 else power_of_two


def get_decode_bucket(sequence_count: int) -> int:
    """Round up to 1, 2, 4, 8, 12, 16, 24, 32, 48 ... rows."""
    return get_token_bucket(sequence_count) if sequence_count > 8 else ceil_power_of_two(sequence_count)


def get_prefill_bucket(token_count: int) -> int:
    """Round up to 8, 16, 32, 64, 96, 128, 192, 256, 384, 512 ... rows."""
    power_of_two = ceil_power_of_two(max(token_count, MIN_PREFILL_TOKENS))
    return power_of_two * 3 // 4 if PAGE_SIZE < token_count <= power_of_two * 3 // 4 else power_of_two


def get_kv_length_bucket(kv_length: int) -> int:
    """Return the KV length to optimize a plan for. Every plan is correct at every KV length."""
    bucket = 64 if kv_length < 256 else 512
    while kv_length >= 2 * bucket and bucket > 64:
        bucket *= 4
    return bucket
