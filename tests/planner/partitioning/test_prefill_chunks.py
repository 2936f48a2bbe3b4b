"""The prefill chunk size that the cost model chooses."""

import pytest

import gpuplan
from gpuplan.runtime.devices import load_profile
from planner.partitioning.prefill_chunks import choose_prefill_chunk_size, find_largest_expert_stack


def find_expert_stack(get_model_file, shape_name):
    model = gpuplan.load(get_model_file(shape_name, "q4_k_m", sparse=True))
    return find_largest_expert_stack(model.create_workload(1, 0, 1).graph)


def test_dense_model_has_no_expert_stack(get_model_file):
    assert find_expert_stack(get_model_file, "tiny") is None


@pytest.mark.parametrize(("shape_name", "expected_size"), [("qwen3-30b-a3b", 2048), ("mixtral-8x7b", 1024)])
def test_chunk_is_larger_if_each_expert_gets_fewer_tokens(get_model_file, shape_name, expected_size):
    stack = find_expert_stack(get_model_file, shape_name)
    assert choose_prefill_chunk_size(stack, load_profile("h100"), "auto") == expected_size
