"""Index arithmetic with bounds analysis.

An index is a sum of bounded WGSL expressions times constants. The bounds eliminate most divisions and remainders,
prove the alignment of loads, and allow an array that is never materialized to have more than 2**32 elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from specs.support.errors import UserError


class IndexTerm(NamedTuple):
    text: str
    extent: int  # exclusive upper bound of the value of `text`
    coefficient: int
    # `text` in terms of loop variables alone, or None if it depends on a value that the loop body computes
    hoisted_text: str | None


class IndexExpression(NamedTuple):
    terms: tuple[IndexTerm, ...] = ()
    constant: int = 0

    @staticmethod
    def from_variable(text: str, extent: int) -> IndexExpression:
        """Return the index of a loop variable or function parameter that is less than `extent`."""
        return IndexExpression._from_term(IndexTerm(text, extent, 1, text))

    @staticmethod
    def from_local(name: str, extent: int) -> IndexExpression:
        """Return the index of a value that the loop body computes. Loads that depend on it cannot be prefetched."""
        return IndexExpression._from_term(IndexTerm(name, extent, 1, None))

    @staticmethod
    def _from_term(term: IndexTerm) -> IndexExpression:
        return IndexExpression((term,) if term.extent > 1 else ())

    @property
    def max_value(self) -> int:
        return self.constant + sum((term.extent - 1) * term.coefficient for term in self.terms)

    def __str__(self) -> str:
        return self._format_sum([term.text for term in self.terms])

    def format_hoisted(self) -> str | None:
        """Return WGSL that computes the index outside the loop body, or None if it depends on a local value."""
        texts = [term.hoisted_text for term in self.terms if term.hoisted_text is not None]
        return self._format_sum(texts) if len(texts) == len(self.terms) else None

    def format_parenthesized(self) -> str:
        text = str(self)
        return f"({text})" if self._needs_parentheses(text) else text

    def _needs_parentheses(self, text: str) -> bool:
        return len(self.terms) + bool(self.constant) > 1 or " * " in text

    def _format_sum(self, term_texts: Sequence[str]) -> str:
        if self.max_value >= 2**32:
            raise UserError(f"array index {self.max_value:,} exceeds the 32-bit index range; use smaller sizes")
        parts = [
            text if term.coefficient == 1 else f"{text} * {term.coefficient}u"
            for term, text in zip(self.terms, term_texts, strict=True)
        ]
        return " + ".join([*parts, f"{self.constant}u"] if self.constant or not parts else parts)

    def _apply_pattern(self, pattern: str, extent: int) -> IndexExpression:
        """Return a single-term index below `extent`: the format string `pattern` with this index as its operand."""
        text, hoisted_text = str(self), self.format_hoisted()
        if self._needs_parentheses(text):
            pattern = pattern.format("({})")
        return self._from_term(
            IndexTerm(pattern.format(text), extent, 1, hoisted_text and pattern.format(hoisted_text))
        )

    def add(self, other: IndexExpression | int) -> IndexExpression:
        if isinstance(other, int):
            return IndexExpression(self.terms, self.constant + other)
        terms = sorted(self.terms + other.terms, key=lambda term: (-term.coefficient, term.text))
        return IndexExpression(tuple(terms), self.constant + other.constant)

    def multiply(self, factor: int) -> IndexExpression:
        terms = [
            IndexTerm(text, extent, coefficient * factor, hoisted_text)
            for text, extent, coefficient, hoisted_text in self.terms
        ]
        return IndexExpression(tuple(terms) if factor else (), self.constant * factor)

    def divmod(self, divisor: int) -> tuple[IndexExpression, IndexExpression]:
        """Return the quotient and the remainder of a division by `divisor`."""
        exact_quotient, residual = self._split_multiples(divisor)
        if residual.max_value < divisor:
            return exact_quotient, residual
        for factor in sorted({math.gcd(divisor, term.coefficient) for term in residual.terms} - {1}, reverse=True):
            upper, lower = residual._split_multiples(factor)
            if lower.max_value < factor:
                quotient, remainder = upper.divmod(divisor // factor)
                return exact_quotient.add(quotient), remainder.multiply(factor).add(lower)
        quotient = residual._apply_pattern(f"({{}} / {divisor}u)", residual.max_value // divisor + 1)
        return exact_quotient.add(quotient), residual._apply_pattern(f"({{}} % {divisor}u)", divisor)

    def _split_multiples(self, divisor: int) -> tuple[IndexExpression, IndexExpression]:
        """Return the terms that are multiples of `divisor`, divided by it, and the remaining terms."""
        quotient_terms = [
            IndexTerm(text, extent, coefficient // divisor, hoisted_text)
            for text, extent, coefficient, hoisted_text in self.terms
            if coefficient % divisor == 0
        ]
        residual_terms = [term for term in self.terms if term.coefficient % divisor]
        return (
            IndexExpression(tuple(quotient_terms), self.constant // divisor),
            IndexExpression(tuple(residual_terms), self.constant % divisor),
        )

    def apply_strides(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> IndexExpression:
        """Unravel this row-major index into `shape`, and return `offset` plus each coordinate times its stride."""
        axes: list[tuple[int, int]] = []
        for length, stride in zip(shape, strides, strict=True):
            if axes and axes[-1][1] == length * stride:
                axes[-1] = axes[-1][0] * length, stride
            elif length > 1:
                axes.append((length, stride))
        result, residual = IndexExpression(), self
        for axis, (length, stride) in reversed(list(enumerate(axes))):
            residual, coordinate = residual.divmod(length) if axis else (residual, residual)
            if stride < 0:
                offset += stride * (length - 1)
                reversed_coordinate = coordinate._apply_pattern(f"({length - 1}u - {{}})", length)
                coordinate = (
                    reversed_coordinate if coordinate.terms else IndexExpression((), length - 1 - coordinate.constant)
                )
            result = result.add(coordinate.multiply(abs(stride)))
        return result.add(offset)


def get_row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
