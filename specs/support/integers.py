"""Integer arithmetic: ceiling division, powers of two and prime factors."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def list_powers_of_two(low: int, high: int) -> list[int]:
    return [1 << exponent for exponent in range(high.bit_length()) if 1 << exponent >= low]


def ceil_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def floor_power_of_two(value: float) -> int:
    return 1 << max(1, int(value)).bit_length() - 1


def get_balanced_chunk_size(total: int, max_chunk_size: int) -> int:
    """Return the smallest chunk size that covers `total` in as few chunks as `max_chunk_size` does."""
    return ceil_div(total, ceil_div(total, max_chunk_size))


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def list_divisors(value: int) -> list[int]:
    return [divisor for divisor in range(1, value + 1) if value % divisor == 0]


def find_prime_factors(value: int) -> list[int]:
    """Return the prime factors of `value` in ascending order, with repetition."""
    factors, divisor = [], 2
    while divisor * divisor <= value:
        if value % divisor:
            divisor += 1
        else:
            factors.append(divisor)
            value //= divisor
    return [*factors, value] if value > 1 else factors
