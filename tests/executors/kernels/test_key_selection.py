import numpy as np
import pytest

from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from executors.runtime.session import Session
from executors.verification.error_bounds import create_exact_value, evaluate_with_error_bound
from planner.compiler import compile_graph
from specs.builtins.attention import CachedValue, select_keys
from specs.ir.attributes import NameAttributes
from specs.ir.batch_metadata import BatchShape, ScheduledChunk
from specs.ir.graph import Graph, create_node
from specs.ir.opcodes import Op
from tests.support.graphs import assert_close, make_compile_options


def build_selection_graph(batch, block_size, budget):
    q, k = (
        create_node(Op.INPUT, (), (batch.token_count, head_count, 12), "f32", NameAttributes(name))
        for name, head_count in (("q", 3), ("k", 1))
    )
    selection = select_keys(q, CachedValue(k, 1, batch), block_size, budget)
    return Graph({"q": q, "k": k, "batch": batch.create_input_node()}, {"y": selection})


@pytest.mark.parametrize(("block_size", "budget", "split_count"), [(3, 15, 1), (1, 130, 2)])
def test_selection_matches_reference(device, block_size, budget, split_count):
    """Two sequences grow to several chunks. Small integers make the scores exact, with many ties."""
    batch, rng = BatchShape(60, 2, 640, 12), np.random.default_rng(0)
    graph = build_selection_graph(batch, block_size, budget)
    plan = compile_graph(graph, device.profile, make_compile_options(f"use(select_keys, splits={split_count})"))
    assert not any(report.rejection_reason for report in plan.hint_reports)
    runners = Session(device.gpu).create_executable(plan), ReferenceExecutable(ReferenceInterpreter(), graph)
    for step in range(11):
        chunks = [ScheduledChunk(5 * step, 5, [4]), ScheduledChunk(53 * step, 53, [9, 0, 11, 2, 7, 3, 10, 1, 8, 5])]
        inputs = {name: rng.integers(-2, 3, graph.inputs[name].shape) for name in "qk"}
        assert_close(*(runner.submit(inputs | {"batch": batch.pack_metadata(chunks)}).result() for runner in runners))


def test_selection_lists_best_blocks_and_bounds_only_near_ties():
    """The last token sees four blocks of two keys, and one more key. Blocks 0 and 3 differ by one rounding."""
    node = build_selection_graph(BatchShape(9, 1, 64, 1), 2, 6).outputs["y"]
    keys = np.zeros((64, 1, 16), np.float32)
    keys[:9, 0, 0] = [9, 1, 9, -5, 9, 2, 9, 1.000001, 9]
    args = [np.ones((9, 3, 16), np.float32), keys, np.arange(9), np.zeros(9, int), np.zeros((1, 1), int)]
    positions, error_bound = evaluate_with_error_bound(node, [*map(create_exact_value, args)], False)
    assert positions[[0, 3, 8]].tolist() == [[*[-1] * 6, 0], [0, 1, 2, 3, -1, -1, -1], [4, 5, 6, 7, 0, 1, 8]]
    assert np.isinf(error_bound[8]).tolist() == [False, False, True, True, True, True, False]
    assert not error_bound[:7].any()
