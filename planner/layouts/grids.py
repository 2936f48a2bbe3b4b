"""Vector quantization: each 4 or 8 codes are one entry of a table, which llama.cpp calls a grid.

A copy of the table starts each weight's buffer, where kernels read it through the first-level cache. Unlike workgroup
memory this needs no prologue or barrier, and unlike a constant array it compiles on D3D12.

On the device, a block of 32 weights is a record of bit fields: its signs, its table indices and its scale's steps.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

LOOKUP_COST = 9  # instructions that extract an index, and those that could issue while a gather occupies the cache
NIBBLE_UNPACK_COST = 12
SIGN_COST = 40


class BitRange(NamedTuple):
    """A WGSL expression whose low bits are bits `start` to `stop` of a record."""

    expression: str
    start: int
    stop: int


def _concatenate_bit_ranges(widths: Iterable[tuple[str, int]]) -> list[BitRange]:
    expressions, bit_counts = zip(*widths, strict=True)
    starts = [0, *accumulate(bit_counts)]
    return list(map(BitRange, expressions, starts, starts[1:]))


def _emit_bit_range(target: BitRange, sources: Iterable[BitRange]) -> str:
    """Return the WGSL that assembles the bits of `target` from the `sources` that overlap it."""
    terms = []
    for expression, source_start, source_stop in sources:
        start, stop = max(source_start, target.start), min(source_stop, target.stop)
        if start < stop:
            bits = f"({expression} >> {start - source_start}u & {(1 << stop - start) - 1:#x}u)"
            terms.append(bits if start == target.start else f"({bits} << {start - target.start}u)")
    return " | ".join(terms)


@dataclass(frozen=True, eq=False)
class Grid:
    """A table and its records. Each source is the body of a function of `i`, an index in the file's block."""

    entries: np.ndarray  # uint8 [entry count, 4 or 8]: unsigned codes, which must be nonzero if there are signs
    plane_bits: tuple[int, ...]  # the widths of the planes that hold a record
    index_source: str  # the index of the entry that starts at value `i`
    signs_source: str = ""  # one bit for each of values i to i + 7, which is set if the value is negative
    step_bits: int = 0
    steps_source: str = ""  # the bits that give the scale of values i to i + 31, as `steps`

    @property
    def vector_size(self) -> int:
        return int(self.entries.shape[1])

    @property
    def index_count(self) -> int:
        return 32 // self.vector_size

    @property
    def index_bits(self) -> int:
        return (len(self.entries) - 1).bit_length()

    @cached_property
    def has_nibble_entries(self) -> bool:
        """Whether an entry's eight codes are packed in one word, with the last four in the high nibbles."""
        return self.vector_size == 8 and bool(self.entries.max() < 16)

    @cached_property
    def table(self) -> bytes:
        """The device's copy of the entries, padded so that every index is in bounds."""
        entries = self.entries[:, :4] | self.entries[:, 4:] << 4 if self.has_nibble_entries else self.entries
        return entries.tobytes().ljust(entries.shape[1] << self.index_bits, b"\0")

    @property
    def entry_bits(self) -> int:
        return 8 * len(self.table) >> self.index_bits

    @property
    def unpack_cost(self) -> int:
        lookup_cost = LOOKUP_COST * self.index_count + NIBBLE_UNPACK_COST * self.has_nibble_entries
        return lookup_cost + SIGN_COST * bool(self.signs_source)

    @cached_property
    def _fields(self) -> dict[str, BitRange]:
        """The record's fields by name, as calls of the repack shader's functions."""
        widths = {"signs": ("read_32_signs(i)", 32)} if self.signs_source else {}
        for index in range(self.index_count):
            widths[f"index{index}"] = f"read_index(i + {index * self.vector_size}u)", self.index_bits
        if self.step_bits:
            widths["steps"] = "read_steps(i)", self.step_bits
        return dict(zip(widths, _concatenate_bit_ranges(widths.values()), strict=True))

    @cached_property
    def _words(self) -> list[BitRange]:
        """The record's words, as the names that a kernel gives to the planes."""
        return _concatenate_bit_ranges(
            (f"record{index}{component}", min(bits, 32))
            for index, bits in enumerate(self.plane_bits)
            for component in ((".x", ".y") if bits == 64 else ("",))
        )

    def list_planes(self) -> list[tuple[str, int, str]]:
        """Return the name and the width of each plane, and the statement that reads its value from the file."""
        words = (_emit_bit_range(word, self._fields.values()) for word in self._words)
        return [
            (
                f"record{index}",
                bits,
                f"return vec4({next(words)}, {next(words)}, 0u, 0u);" if bits == 64 else f"return {next(words)};",
            )
            for index, bits in enumerate(self.plane_bits)
        ]

    @cached_property
    def field_expressions(self) -> dict[str, str]:
        """The WGSL that extracts each of the record's fields from the planes, by name."""
        return {name: _emit_bit_range(field, self._words) for name, field in self._fields.items()}
