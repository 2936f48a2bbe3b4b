"""Formats durations, byte counts and plurals for messages and reports."""


def format_duration(duration_us: float) -> str:
    if duration_us >= 1e6:
        return f"{duration_us / 1e6:,.2f} s"
    return f"{duration_us / 1e3:.2f} ms" if duration_us >= 1e3 else f"{duration_us:.1f} µs"


def format_bytes(byte_count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            scaled = byte_count / scale
            return f"{scaled:.3g} {unit}" if byte_count < 999.5 * scale else f"{scaled:,.0f} {unit}"
    return f"{byte_count:.0f} B"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
