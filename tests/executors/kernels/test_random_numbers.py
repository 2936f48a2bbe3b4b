"""The counter-based generator: its known answers, its distributions, and its independence of the plan."""

from statistics import NormalDist

import numpy as np
import pytest

import gpuplan
from specs.support.errors import SpecError
from tests.support.graphs import build_graph, run_plan, run_reference
from tests.support.spec_helpers import evaluate_expression, write_spec

# The key, counter and result of Threefry-2x32-20 in the known-answer tests of Random123.
KNOWN_ANSWERS = np.array(
    [
        [0, 0, 0, 0, 0x6B200159, 0x99BA4EFE],
        [0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0x1CB996FC, 0xBB002BE7],
        [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0],
    ],
    np.uint32,
).T
SAMPLE_COUNT = 1 << 16
MAX_KOLMOGOROV_DISTANCE = 1.95 / SAMPLE_COUNT**0.5  # exceeded with probability 0.001


def test_generator_gives_known_answers(device, tmp_path):
    expression = "stack(threefry2x32([k[0], k[1]], [k[2], k[3]]))"
    for target in ("numpy", device):
        words = evaluate_expression(tmp_path, expression, {"k": KNOWN_ANSWERS[:4]}, target)
        np.testing.assert_array_equal(words, KNOWN_ANSWERS[4:], strict=True)


def test_samples_follow_their_distributions_and_are_uncorrelated(device, tmp_path):
    text = f"""
    inputs:
      seed: i32
    graph:
      u: uniform(-1, 3, {SAMPLE_COUNT}, seed=seed)
      other_stream: uniform(size={SAMPLE_COUNT}, seed=seed, stream=1)
      other_seed: uniform(size={SAMPLE_COUNT}, seed=seed + 1)
      n: normal(5, 2, {SAMPLE_COUNT}, seed=seed)
      i: integers(-2 ** 31, 2 ** 30, {SAMPLE_COUNT}, seed=seed)
      dice: integers(1, 7, {SAMPLE_COUNT}, seed=seed, stream=1)
    outputs: [u, other_stream, other_seed, n, i, dice]
    """
    samples = gpuplan.load(write_spec(tmp_path, text), device=device)(seed=7)
    probabilities = [
        (samples["u"] + 1) / 4,
        np.vectorize(NormalDist(5, 2).cdf)(samples["n"]),
        (samples["i"] + 2.0**31) / (3 * 2**30),  # a remainder of 32 bits would favour the first third
    ]
    assert np.abs(np.sort(probabilities) - np.linspace(0, 1, SAMPLE_COUNT)).max() < MAX_KOLMOGOROV_DISTANCE
    np.testing.assert_allclose(np.bincount(samples["dice"]), [0] + [SAMPLE_COUNT / 6] * 6, rtol=0.04)
    correlations = np.corrcoef([*samples.values(), np.roll(samples["u"], 1)])
    assert np.abs(correlations - np.eye(len(correlations))).max() < 4 / SAMPLE_COUNT**0.5


def test_values_depend_on_neither_plan_nor_shape(device, tmp_path):
    text = """graph:
  u: uniform(size=[257, 257], seed=3)
  n: normal(size=[257, 257], seed=3)
  largest: max(normal(size=[64, 1028], seed=3), axis=1)
  i: integers(1000, size=[257, 257], seed=3)
outputs: [u, n, largest, i]"""
    graph = build_graph(tmp_path, text)
    fused, unfused = (run_plan(device, graph, {}, hint) for hint in ("use(n, vectors)", "avoid(fusion)"))
    for name, expected in run_reference(graph, {}).items():
        np.testing.assert_array_equal(fused[name], unfused[name])
        np.testing.assert_allclose(fused[name], expected, rtol=1e-6 if name in ("n", "largest") else 0)
    np.testing.assert_array_equal(fused["largest"], fused["n"].ravel()[: 64 * 1028].reshape(64, -1).max(1))


def test_empty_range_of_integers_is_a_run_time_error(device, tmp_path):
    with pytest.raises(SpecError, match="low must be less than high"):
        evaluate_expression(tmp_path, "integers(high, seed=0)", {"high": np.array([3, 0])}, device)
