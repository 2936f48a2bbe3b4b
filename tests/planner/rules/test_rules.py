"""Each rule applies where expected, can be disabled, and preserves the graph's results."""

import numpy as np
import pytest

import gpuplan
from cost_models.profile import DeviceLimits
from planner.rules.registry import RULES, rewrite_graph
from specs.ir.attributes import KVCacheAttributes
from specs.ir.opcodes import Op
from specs.ir.verifier import verify_graph
from specs.support.errors import UserError
from tests.support.graphs import assert_close, build_graph, run_reference

INPUTS = "inputs:\n  x: f32[6, 256]\n  ids: i32[2]\n  long: f32[2, 70001]\n"
BLOCKS = "blocks:\n  spread(a, ids): segment_reduce(a, minimum(arange(3001) * ids[1], 3000))\n"
WEIGHTS = {"w": ((256, 256), "Q8_0"), "gain": ((256,), "F16"), "stack": ((3, 8, 256), "F16")}
CASES = {
    "convolve_prime_transforms": ("fft(x[:, :34])", {"fft f32[6, 128, 2]": 2}),
    "split_long_transforms": ("ifft(long[:, :70000])", {"fft": 3}),
    "copy_transposed_operands": ("fft(x.reshape(256, 6), axis=0).real", {"copy": 1}),
    "hoist_segment_search": ("iterate(partial(spread, ids=ids), 2, long[0, :3000])", {"scan i32[7]": 1}),
    "fold_constants": ("x * (1 + gain) + cos(arange(6) * 100000.5)[:, None]", {"constant": 2, "cos": 0}),
    "keep_loops_in_registers": ("iterate(silu, 3, x)", {"elementwise_loop": 1, "loop": 0}),
    "unroll_pair_reductions": ("sum(sum((x.reshape(-1, 1, 3) - x.reshape(-1, 3)) ** 2, -1), 1)", {"reduce": 1}),
    "push_down_rows": ("(rms_norm(x, gain) @ w.T)[ids]", {"matmul f32[2, 256]": 1}),
    "route_products": ("sum(stack[ids] * x[:2, None], axis=-1)", {"matmul f32[2, 8]": 1, "reduce": 0}),
    "hoist_row_scales": ("rms_norm(x, gain) @ w.T", {"divide f32[6, 256]": 1}),
    "pad_batches": ("long[:, :88].reshape(2, 11, 8) @ long[:, :72].reshape(2, 8, 9)", {"matmul f32[32, 9]": 1}),
    "reduce_in_blocks": ("sum((x @ w.T) ** 2, axis=1)", {"reduce f32[6, 16]": 1}),
    "split_column_reductions": (
        "sum(stack([long, long, long, long]).reshape(2, -1, 2), 1)",
        {"reduce f32[2, 17502]": 1},
    ),
    "split_long_reductions": ("max(long, axis=1) + argmax(long, axis=1)", {"reduce i32[2, 18]": 1}),
    "split_large_weights": ("x[:2] @ w.T + w[ids] + w[5, ::-1]", {"weight": 2}),
    "nest_wide_concatenations": ("concatenate([x, x + 1, x + 2, x + 3, x + 4])", {"concatenate": 3}),
    "round_product_inputs": ("x @ w.T + x @ x.T @ x", {"quantize_activations": 1}),
}


def test_every_rule_has_a_case():
    """The two rules without one need a model's cache or a factored tensor, and have separate tests."""
    assert {rule.__name__ for rule in RULES} == {*CASES, "halve_caches", "expand_factored_weights"}


@pytest.mark.parametrize("rule", CASES)
def test_rule_applies_and_preserves_results(tmp_path, rule):
    expression, expected_counts = CASES[rule]
    graph = build_graph(tmp_path, f"{INPUTS}{BLOCKS}graph:\n  y: {expression}\noutputs: [y]", WEIGHTS)
    limits = DeviceLimits(binding_bytes=40_000) if rule == "split_large_weights" else DeviceLimits()
    rewritten_graph, rule_counts = rewrite_graph(graph, limits, "auto")
    descriptions = [text for node in rewritten_graph.list_nodes() for text in (str(node.op), f"{node.op} {node.type}")]
    assert {text: descriptions.count(text) for text in expected_counts} == expected_counts
    verify_graph(rewritten_graph)
    assert rule in rule_counts
    assert rule not in rewrite_graph(graph, limits, "auto", [rule])[1]
    rng = np.random.default_rng(0)
    inputs = {"x": rng.standard_normal((6, 256)), "ids": [-1, 2], "long": rng.standard_normal((2, 70001))}
    assert_close(run_reference(rewritten_graph, inputs), run_reference(graph, inputs), 1e-6)


def test_row_gather_is_not_pushed_into_an_output(tmp_path):
    graph = build_graph(tmp_path, f"{INPUTS}graph:\n  p: x @ w.T\n  y: exp(p)[ids]\noutputs: [p, y]", WEIGHTS)
    shapes = {node.op: node.shape for node in rewrite_graph(graph, DeviceLimits(), "exact")[0].list_nodes()}
    assert (shapes[Op.MATMUL], shapes[Op.EXP]) == ((6, 256), (2, 256))


@pytest.mark.parametrize(("precision", "formats"), [("auto", {"F16"}), ("exact", {"F32"})])
def test_exact_precision_disables_quantization_and_f16_caches(get_model_file, precision, formats):
    graph = gpuplan.load(get_model_file("tiny", "q8_0")).create_workload().graph
    nodes = rewrite_graph(graph, DeviceLimits(), precision)[0].list_nodes()
    assert {node.get_attributes(KVCacheAttributes).format for node in nodes if node.op is Op.KV_CACHE} == formats
    assert any(node.op is Op.QUANTIZE_ACTIVATIONS for node in nodes) == (precision == "auto")


def test_rejects_reduction_whose_padded_axis_exceeds_the_limit(tmp_path):
    graph = build_graph(tmp_path, "inputs:\n  x: f32[1]\ngraph:\n  y: sum(x * arange(2 ** 31 - 1))\noutputs: [y]")
    with pytest.raises(UserError, match=r"the last axis of f32\[2147483647\], padded to"):
        rewrite_graph(graph, DeviceLimits(), "auto")
