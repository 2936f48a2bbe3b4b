"""On random chains of array operations, a spec is accepted only if its logits are the same for every step size."""

import os
import random
from unittest import mock

import numpy as np
import pytest

from specs.parser.syntax_tree import Spec
from specs.support.errors import SpecError
from tests.support.generators.random_chains import T, generate_chain
from tests.support.language_models import compute_logits_in_steps
from tests.support.spec_helpers import write_spec

DEFAULT_SPEC_COUNT = 200
SPEC_COUNT = int(os.environ.get("GPUPLAN_TEST_LANGUAGE_MODELS", DEFAULT_SPEC_COUNT))
TOKEN_IDS = [3, 1, 4, 0, 5, 7]
SPEC = """
import: [nn, numpy]
inputs:
  tokens: i32[T]
graph:
  x0: cos(reshape(arange(96), [8, 12]) ** 1.5)[tokens]
{}
outputs: [logits]
"""


def generate_spec(seed):
    lines, shape = generate_chain(random.Random(seed), keeps_symbol=True)
    axes = sorted(range(len(shape)), key=lambda axis: shape[axis] % T != 0)
    return SPEC.format("\n".join([*lines, f"  logits: reshape(transpose(x{len(lines)}, {axes}), [T, -1])"]))


def is_step_size_invariant(path):
    expected, *other_logits = compute_logits_in_steps(path, TOKEN_IDS, (1, 2, 3, 6))
    return all(
        logits.shape == expected.shape and np.allclose(logits, expected, atol=1e-4, equal_nan=True)
        for logits in other_logits
    )


def classify_spec(directory, seed):
    """Return whether the spec is accepted, and whether its logits are the same for every step size."""
    path = write_spec(directory, generate_spec(seed))
    try:
        return True, is_step_size_invariant(path)
    except SpecError:
        with mock.patch.object(Spec, "is_bundled", True):
            try:
                return False, is_step_size_invariant(path)
            except (SpecError, ValueError):  # its shapes do not hold for every token count
                return False, False


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, SPEC_COUNT, 100))
def test_rejects_specs_with_cross_token_dependencies(tmp_path, first_seed):
    results = {seed: classify_spec(tmp_path, seed) for seed in range(first_seed, first_seed + 100)}
    assert [seed for seed, (is_accepted, is_valid) in results.items() if is_accepted and not is_valid] == []
    acceptances = [is_accepted for is_accepted, is_valid in results.values() if is_valid]
    assert 20 < len(acceptances) < 80
    if first_seed < DEFAULT_SPEC_COUNT:  # the rate varies by sample, so only the default seeds pin it
        assert sum(acceptances) > 0.9 * len(acceptances)  # the others mix tokens, and then undo or lose the difference
