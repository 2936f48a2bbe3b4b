import itertools
import random

import numpy as np
import pytest

from planner.codegen.index_arithmetic import IndexExpression, get_row_major_strides


def evaluate_index(index, **values):
    return eval(str(index).replace("u", "").replace("/", "//"), values)


@pytest.mark.parametrize("seed", range(40))
def test_divmod_matches_python(seed):
    rng = random.Random(seed)
    extents = [rng.choice([1, 2, 3, 4, 6]) for _ in "abc"]
    index = IndexExpression((), rng.randrange(9))
    for name, extent in zip("abc", extents, strict=True):
        index = index.add(IndexExpression.from_variable(name, extent).multiply(rng.choice([1, 2, 4, 6, 12, 24])))
    divisor = rng.choice([1, 2, 3, 4, 8, 12, 48])
    quotient_and_remainder = index.divmod(divisor)
    for point in itertools.product(*map(range, extents)):
        values = dict(zip("abc", point, strict=True))
        assert tuple(evaluate_index(part, **values) for part in quotient_and_remainder) == divmod(
            evaluate_index(index, **values), divisor
        )


def test_apply_strides_matches_numpy_view():
    view = np.arange(60).reshape(3, 4, 5).transpose(2, 0, 1)[::-2, :, 1:]
    index = IndexExpression.from_variable("i", view.size).apply_strides(
        view.shape, [stride // view.itemsize for stride in view.strides], int(view.flat[0])
    )
    assert [evaluate_index(index, i=position) for position in range(view.size)] == view.ravel().tolist()


def test_hoisted_index_expands_named_terms():
    quotient, _ = IndexExpression.from_variable("i", 100).divmod(7)
    named_index = IndexExpression((quotient.terms[0]._replace(text="ix_1"),))
    _, remainder = named_index.divmod(4)
    assert str(remainder) == "(ix_1 % 4u)"
    assert remainder.format_hoisted() == "((i / 7u) % 4u)"


def test_index_cannot_be_hoisted_if_it_depends_on_a_local():
    index = IndexExpression.from_local("row_1", 10).multiply(8).add(IndexExpression.from_variable("i", 8))
    assert index.divmod(3)[0].format_hoisted() is None
    assert index.divmod(8)[1].format_hoisted() == "i"


def test_unmaterialized_array_may_exceed_32_bit_indices():
    length = 1 << 20
    pair_index = (
        IndexExpression.from_variable("i", length).multiply(length).add(IndexExpression.from_variable("j", length))
    )
    assert str(pair_index.apply_strides((length, length), (0, get_row_major_strides((length,))[0]))) == "j"
