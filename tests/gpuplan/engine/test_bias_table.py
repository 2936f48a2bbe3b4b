from collections import Counter

import numpy as np
import pytest

from gpuplan.engine.request import Request
from gpuplan.engine.sampling.sampler import SamplingRow, prepare_sampler_inputs


@pytest.mark.parametrize("bias_count", [0, 5, 255, 256, 257, 9001])
def test_bias_table_expands_to_the_dense_biases(bias_count):
    vocab_size, rng = 9001, np.random.default_rng(0)
    token_ids = np.arange(bias_count) * 32 % vocab_size  # one per block, until every block has one
    expected = np.zeros((1, vocab_size), np.float32)
    expected[0, token_ids] = rng.normal(size=bias_count)
    logit_bias = {int(token_id): float(expected[0, token_id]) for token_id in token_ids}
    request = Request([1], presence_penalty=1, logit_bias=logit_bias)
    _, inputs = prepare_sampler_inputs([SamplingRow(request, 0, Counter(), None)], 1, vocab_size)
    assert len(inputs["bias_table"]) <= inputs["bias_indices"].size
    np.testing.assert_array_equal(inputs["bias_table"][inputs["bias_indices"]].reshape(1, -1)[:, :vocab_size], expected)
