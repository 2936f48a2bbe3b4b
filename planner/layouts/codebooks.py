"""Bit-sliced lookup of 32 codes in a 16-byte table, without the byte permute that WGSL lacks.

The codes are stored as four bit planes: word k holds bit k of each code. Bit k of their table entries is then a boolean
formula of those four words, which costs at most three operations on a device with three-input logic.
"""

from collections.abc import Sequence
from functools import cache

BIT_PLANES = ("bits.x", "bits.y", "bits.z", "bits.w")
CODEBOOK_INDICES = range(16)

TruthTable = tuple[int, ...]  # one bit per code


def synthesize_bit_formulas(table: Sequence[int]) -> list[str]:
    """Return, for each bit of the signed bytes in `table`, the WGSL that computes its plane from `bits`."""
    return [_synthesize_formula(tuple(entry >> bit & 1 for entry in table)) for bit in range(8)]


@cache
def _synthesize_formula(truth_table: TruthTable) -> str:
    """Return the shortest WGSL expression that the decompositions of `truth_table` give."""
    formulas = [formula for bit in range(len(BIT_PLANES)) for formula in _enumerate_decompositions(truth_table, bit)]
    return min(formulas, key=len, default="0xffffffffu" if truth_table[0] else "0u")


def _enumerate_decompositions(truth_table: TruthTable, bit: int) -> list[str]:
    """Return the formulas for `truth_table` that combine plane `bit` with functions of the other planes."""
    cofactor_zero = tuple(truth_table[code & ~(1 << bit)] for code in CODEBOOK_INDICES)
    if cofactor_zero == truth_table:
        return []
    cofactor_one = tuple(truth_table[code | 1 << bit] for code in CODEBOOK_INDICES)
    difference = tuple(zero_bit ^ one_bit for zero_bit, one_bit in zip(cofactor_zero, cofactor_one, strict=True))
    plane = BIT_PLANES[bit]
    formulas = []
    for literal, negated_literal, true_cofactor, false_cofactor in (
        (plane, f"~{plane}", cofactor_one, cofactor_zero),
        (f"~{plane}", plane, cofactor_zero, cofactor_one),
    ):
        if all(difference):
            formulas.append(f"({literal} ^ {_synthesize_formula(false_cofactor)})" if any(false_cofactor) else literal)
        elif not any(false_cofactor):
            formulas.append(f"({literal} & {_synthesize_formula(true_cofactor)})")
        elif all(false_cofactor):
            formulas.append(f"({negated_literal} | {_synthesize_formula(true_cofactor)})")
        else:
            formulas.append(
                f"({_synthesize_formula(false_cofactor)} ^ ({literal} & {_synthesize_formula(difference)}))"
            )
    return formulas
