from dataclasses import replace

import numpy as np
import pytest

from executors.reference import sampling
from executors.runtime.session import Session
from gpuplan.runtime.devices import load_profile
from planner.compiler import compile_graph
from specs.ir.attributes import NameAttributes
from specs.ir.batch_metadata import BatchShape, ScheduledChunk
from specs.ir.graph import DebugInfo, Graph, create_node
from specs.ir.opcodes import Op
from specs.ir.sampling import SamplingParams, append_sampler
from specs.support.errors import SourceLocation

SEQUENCE_COUNT = 48


def build_sampler_graph(batch, vocab_size):
    node = create_node(Op.INPUT, (), (batch.token_count, vocab_size), "f32", NameAttributes("logits"))
    debug_info = {node: DebugInfo("logits", SourceLocation("test", 1, ""))}
    graph = Graph({"logits": node, "batch": batch.create_input_node()}, {"logits": node}, {}, debug_info)
    return append_sampler(graph, batch)


@pytest.fixture(scope="module")
def sample_tokens(device):
    """Return a function that runs a GPU's sampler, in one dispatch. The engine's tests run a software device's."""
    executables, gpu_profile = {}, replace(device.profile, device_type="discrete")

    def sample_tokens(logits, sampling_params, seed=0, sequence_count=SEQUENCE_COUNT):
        batch = BatchShape(sequence_count, sequence_count, 64, sequence_count)
        key = (len(logits), sequence_count)
        if key not in executables:
            plan = compile_graph(build_sampler_graph(batch, len(logits)), gpu_profile)
            executables[key] = Session(device.gpu).create_executable(plan)
        sampling_params = sampling_params if isinstance(sampling_params, list) else [sampling_params] * sequence_count
        inputs = {
            "logits": np.tile(logits, (sequence_count, 1)),
            "settings": np.array([params.to_settings_row() for params in sampling_params]),
            "batch": batch.pack_metadata(
                [ScheduledChunk(3, 1, [0], seed * sequence_count + index) for index in range(sequence_count)]
            ),
        }
        return executables[key].submit(inputs).result()["next"]

    return sample_tokens


def make_random_logits(vocab_size=1003, scale=3):
    return np.random.default_rng(vocab_size).standard_normal(vocab_size, np.float32) * scale


def test_greedy_selects_first_maximum(sample_tokens):
    logits = make_random_logits()
    logits[[1002, 700, 411]] = 50
    assert set(sample_tokens(logits, SamplingParams(0))) == {411}
    assert set(sample_tokens(make_random_logits() - 100, SamplingParams(0))) == {make_random_logits().argmax()}


@pytest.mark.slow(except_ids="1003")
@pytest.mark.parametrize("vocab_size", [5, 1003, 20_011])
def test_seeded_sampling_matches_reference_with_per_sequence_settings(sample_tokens, vocab_size):
    rng = np.random.default_rng(0)
    sampling_params = [
        SamplingParams(rng.uniform(0.3, 2), int(rng.integers(1, 25)), rng.choice([0.5, 0.95, 1]), rng.choice([0, 0.1]))
        for _ in range(SEQUENCE_COUNT)
    ]
    logits = make_random_logits(vocab_size)
    expected = [
        sampling.sample_token(logits, *params.to_settings_row(), index, 3)
        for index, params in enumerate(sampling_params)
    ]
    assert sample_tokens(logits, sampling_params).tolist() == expected


@pytest.mark.slow(except_ids="top_k=40")
@pytest.mark.parametrize(
    "sampling_params",
    [
        SamplingParams(),
        SamplingParams(1, 0, 1, 0),
        SamplingParams(0.7, 0, 0.8, 0),
        SamplingParams(1.5, 0, 1, 0.2),
        SamplingParams(2, 300, 0.3, 0),
        SamplingParams(1, 0, 0, 0),
    ],
    ids=str,
)
def test_sample_distribution_matches_reference(sample_tokens, sampling_params):
    logits = make_random_logits()
    tokens, probabilities = sampling.filter_candidate_tokens(logits, *sampling_params.to_settings_row())
    sampled_tokens = np.concatenate([sample_tokens(logits, sampling_params, seed) for seed in range(12)])
    assert set(sampled_tokens) <= set(tokens)
    # Kolmogorov-Smirnov, at a significance of 0.001.
    empirical_cdf = np.cumsum([np.mean(sampled_tokens == token) for token in tokens])
    assert np.abs(empirical_cdf - np.cumsum(probabilities)).max() < 1.95 / np.sqrt(len(sampled_tokens))


def test_sampling_spreads_over_ties_and_excludes_masked_logits(sample_tokens):
    assert len(set(sample_tokens(np.zeros(1003, np.float32), SamplingParams()))) > 20
    masked_logits = np.full(1003, -np.inf, np.float32)
    masked_logits[[17, 999]] = 1
    assert (
        set(sample_tokens(masked_logits, SamplingParams()))
        == set(sample_tokens(masked_logits, SamplingParams(1, 0, 1, 0)))
        == {17, 999}
    )


@pytest.mark.slow
def test_large_near_uniform_vocabulary_stays_within_iteration_limit(sample_tokens):
    """llvmpipe silently ends a loop that exceeds its iteration limit."""
    logits = make_random_logits(262_144, scale=0.01)
    sampling_params = SamplingParams(1, 100_000, 0.01, 0)
    assert set(sample_tokens(logits, sampling_params, sequence_count=2)) <= set(np.argsort(-logits)[:1100])


def test_nan_logits_return_invalid_token_id(sample_tokens):
    assert set(sample_tokens(np.full(1003, np.nan, np.float32), SamplingParams())) == {-1}


def test_software_device_shares_the_sampling_shader_between_step_shapes():
    graphs = [build_sampler_graph(BatchShape(token_count, 1, 64, 1), 1003) for token_count in (8, 96)]
    first_kernel, second_kernel = (
        compile_graph(graph, load_profile("llvmpipe")).dispatches[-1].kernel for graph in graphs
    )
    assert "fn sample_token" in first_kernel.source
    assert first_kernel.source == second_kernel.source
