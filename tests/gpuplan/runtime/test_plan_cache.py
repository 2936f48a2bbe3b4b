import pytest

import gpuplan
from gpuplan.runtime.plan_cache import compute_graph_digest
from tests.support.spec_helpers import write_spec

SPEC = """
    inputs:
      q: f32[4, 1, 8]
    blocks:
      bias(score, head, query, key): {}
    graph:
      y: attention(q, q, q, score=bias)
    outputs: [y]
"""


@pytest.mark.parametrize(
    "expressions",
    [("score + (query - key)", "score + (key - query)"), ("score * 2", "score * 3")],
    ids=["operand_order", "literal"],
)
def test_digest_covers_score_function(tmp_path, expressions):
    def compute_digest(expression):
        model = gpuplan.load(write_spec(tmp_path, SPEC.format(expression)), device="numpy")
        return compute_graph_digest(model.create_workload().graph)

    assert compute_digest(expressions[0]) == compute_digest(expressions[0]) != compute_digest(expressions[1])
