"""`@` and `einsum`, lowered to the matmul op where they multiply matrices."""

import math
import re
from collections import Counter
from typing import Any

from specs.builtins.arguments import as_array, as_arrays
from specs.builtins.reductions import sum_
from specs.ir import builders
from specs.ir.attributes import ReductionKind
from specs.ir.graph import Node
from specs.ir.opcodes import Op
from specs.support.errors import UserError

MAX_EINSUM_OPERANDS = 32
MIN_BATCHED_MATMUL_DIMENSION = 8  # matrices with a shorter side are faster as a fused sum than as tiles


def matmul(x1: Any, x2: Any) -> Node:
    """The matrix product. Also `x1 @ x2`."""
    a, b = as_array(x1), as_array(x2)
    return builders.cast(_lower_matmul(a, b), builders.promote_dtypes(a, b))


def einsum(subscripts: Any, *operands: Any) -> Node:
    """Sums of products, as in `einsum('ij,jk->ik', a, b)`."""
    if not isinstance(subscripts, str):
        raise UserError(
            f"einsum: subscripts must be a string such as 'ij,jk->ik', got {builders.describe_value(subscripts)}"
        )
    if not 0 < len(operands) <= MAX_EINSUM_OPERANDS:
        raise UserError(f"einsum takes from 1 to {MAX_EINSUM_OPERANDS} arrays as operands, got {len(operands)}")
    arrays = as_arrays(operands)
    dtype = builders.promote_dtypes(*arrays)
    return builders.cast(_lower_einsum(subscripts, [builders.cast(array, dtype) for array in arrays]), dtype)


def _lower_matmul(a: Node, b: Node) -> Node:
    if not a.shape or not b.shape:
        raise UserError(f"@ requires operands of rank 1 or more, got {a.type} and {b.type}; use * for a scalar")
    inner_size = b.shape[-2] if len(b.shape) > 1 else b.shape[0]
    if a.shape[-1] != inner_size:
        raise UserError(f"cannot multiply {a.type} @ {b.type}: the inner sizes {a.shape[-1]} and {inner_size} differ")
    if len(b.shape) == 1:
        return builders.reduce(ReductionKind.SUM, builders.elementwise(Op.MULTIPLY, a, b))
    if len(a.shape) == 1:
        result = _lower_matmul(builders.reshape(a, (1, inner_size)), b)
        return builders.reshape(result, (*result.shape[:-2], result.shape[-1]))
    rank = len(b.shape)
    b_transposed = builders.transpose(b, [*range(rank - 2), rank - 1, rank - 2])
    batch_shape = builders.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    # Trailing batch axes along which b is broadcast are merged into the rows of a.
    b_batch_shape = (1,) * (len(batch_shape) + 2 - rank) + b.shape[:-2]
    varying_rank = max((axis + 1 for axis, length in enumerate(b_batch_shape) if length != 1), default=0)
    batch_count, row_count = math.prod(batch_shape[:varying_rank]), math.prod(batch_shape[varying_rank:]) * a.shape[-2]
    is_tiled = batch_count == 1 or (batch_count and min(row_count, *b.shape[-2:]) >= MIN_BATCHED_MATMUL_DIMENSION)
    if is_tiled and builders.promote_dtypes(a, b) == "f32":
        x, w, matrix_shape = builders.cast(a, "f32"), builders.cast(b_transposed, "f32"), b_transposed.shape[-2:]
        if batch_count > 1:
            x = builders.broadcast(x, (*batch_shape, *a.shape[-2:]))
            w = builders.broadcast(w, (*batch_shape[:varying_rank], *b_batch_shape[varying_rank:], *matrix_shape))
        w = builders.reshape(w, (batch_count, *matrix_shape) if batch_count > 1 else matrix_shape)
        result = builders.matmul(builders.reshape(x, (batch_count * row_count, inner_size)), w)
        return builders.reshape(result, builders.validate_shape((*batch_shape, a.shape[-2], b.shape[-1])))
    left = builders.reshape(a, (*a.shape[:-1], 1, inner_size))
    right = builders.reshape(b_transposed, (*b_transposed.shape[:-2], 1, *b_transposed.shape[-2:]))
    return builders.reduce(ReductionKind.SUM, builders.elementwise(Op.MULTIPLY, left, right))


def _lower_einsum(equation: str, operands: list[Node]) -> Node:
    terms, output_term = _parse_equation(equation, operands)
    lengths: dict[str, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        for letter, length in zip(term, operand.shape, strict=True):
            lengths[letter] = builders.broadcast_shapes((lengths.get(letter, 1),), (length,))[0]
    labeled_operands = [
        _extract_diagonals(term, builders.broadcast(operand, tuple(lengths[letter] for letter in term)), lengths)
        for term, operand in zip(terms, operands, strict=True)
    ]
    term, value = labeled_operands[0]
    for next_index, (other_term, other_value) in enumerate(labeled_operands[1:], 2):
        live_letters = output_term + "".join(later_term for later_term, _ in labeled_operands[next_index:])
        shared_letters = [letter for letter in term if letter in other_term]
        batch_letters = "".join(letter for letter in shared_letters if letter in live_letters)
        inner_letters = "".join(letter for letter in shared_letters if letter not in live_letters)
        left_letters = "".join(letter for letter in term if letter not in shared_letters)
        right_letters = "".join(letter for letter in other_term if letter not in shared_letters)
        batch_groups = [batch_letters] if batch_letters else []
        value = _lower_matmul(
            _group_axes(term, value, [*batch_groups, left_letters, inner_letters], lengths),
            _group_axes(other_term, other_value, [*batch_groups, inner_letters, right_letters], lengths),
        )
        term = batch_letters + left_letters + right_letters
        value = builders.reshape(value, builders.validate_shape([lengths[letter] for letter in term]))
    summed_letters = "".join(letter for letter in term if letter not in output_term)
    return sum_(
        _group_axes(term, value, [*output_term, *summed_letters], lengths), tuple(range(len(output_term), len(term)))
    )


def _group_axes(term: str, x: Node, groups: list[str], lengths: dict[str, int]) -> Node:
    """Transpose and reshape `x`, whose axes `term` names, to one axis per group of letters."""
    transposed_array = builders.transpose(x, [term.index(letter) for letter in "".join(groups)])
    return builders.reshape(transposed_array, [math.prod(lengths[letter] for letter in group) for group in groups])


def _extract_diagonals(term: str, x: Node, lengths: dict[str, int]) -> tuple[str, Node]:
    """Extract the diagonal of `x` for each letter that repeats in `term`. Return the new term and array."""
    for letter, occurrence_count in Counter(term).items():
        if occurrence_count > 1:
            other_axes = [axis for axis, other in enumerate(term) if other != letter]
            x = builders.transpose(x, other_axes + [axis for axis in range(len(term)) if axis not in other_axes])
            length = lengths[letter]
            x = builders.reshape(x, (*x.shape[: len(other_axes)], length**occurrence_count))
            x = builders.slice_axis(
                x,
                len(other_axes),
                range(0, length**occurrence_count, sum(length**exponent for exponent in range(occurrence_count))),
            )
            term = term.replace(letter, "") + letter
    return term, x


def _parse_equation(equation: str, operands: list[Node]) -> tuple[list[str], str]:
    """Return the axis letters of each operand and of the output, with `...` expanded."""
    input_text, arrow, output_term = equation.replace(" ", "").partition("->")
    terms = input_text.split(",")
    if not all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term) for term in [*terms, output_term]):
        raise UserError(f"cannot parse the einsum equation {equation!r}; expected a form such as 'ij,jk->ik'")
    if len(terms) != len(operands):
        raise UserError(f"einsum equation {equation!r} requires {len(terms)} operands, got {len(operands)}")
    ellipsis_letters = "0123456789!#$%&*"
    longest_ellipsis = ""
    for index, (term, operand) in enumerate(zip(terms, operands, strict=True)):
        ellipsis = ellipsis_letters[: max(0, len(operand.shape) - len(term) + 3)][::-1] if "..." in term else ""
        longest_ellipsis = max(longest_ellipsis, ellipsis, key=len)
        terms[index] = term.replace("...", ellipsis)
        if len(terms[index]) != len(operand.shape):
            raise UserError(f"einsum term {term!r} does not match the axes of {operand.type}")
    letter_counts = Counter("".join(terms))
    unique_letters = "".join(
        sorted(
            letter for letter, occurrence_count in letter_counts.items() if occurrence_count == 1 and letter.isalpha()
        )
    )
    output_term = output_term.replace("...", longest_ellipsis) if arrow else longest_ellipsis + unique_letters
    if len(set(output_term)) < len(output_term) or not set(output_term) <= set(letter_counts):
        raise UserError(f"each output subscript in {equation!r} must be unique and appear in an input term")
    return terms, output_term
