from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from planner.compiler import compile_graph
from planner.layouts.quantization_formats import INTEGER_FORMATS, QUANT_FORMATS
from tests.support.graphs import (
    assert_close,
    build_graph,
    make_compile_options,
    make_int8_exact_array,
    run_plan,
    run_reference,
)
from tests.support.tile_forcing import check_every_kernel_category

MATMUL_SPEC = "inputs:\n  x: f32[M, K]\ngraph:\n  y: x @ w.T\noutputs: [y]"
# One format for each way in which the matmul templates apply scales and offsets, and for each source of codes.
REPRESENTATIVE_FORMATS = ("Q8_0", "Q4_0", "Q2_K", "Q4_K", "Q6_K", "NVFP4", "IQ1_M", "IQ3_S")


@pytest.mark.parametrize("weight_format", [*QUANT_FORMATS, "F32", "F16", "BF16"])
def test_device_dequantization_matches_reference_exactly(device, tmp_path, weight_format):
    graph = build_graph(
        tmp_path, "inputs:\n  ids: i32[N]\ngraph:\n  y: w[ids]\noutputs: [y]", {"w": ((7, 768), weight_format)}, N=7
    )
    inputs = {"ids": np.arange(7)[::-1]}
    np.testing.assert_array_equal(run_plan(device, graph, inputs)["y"], run_reference(graph, inputs)["y"])


@pytest.mark.slow
@pytest.mark.parametrize("weight_format", sorted(INTEGER_FORMATS.keys() - set(REPRESENTATIVE_FORMATS)))
def test_matvec_matches_reference_for_each_other_weight_format(device, tmp_path, weight_format):
    graph = build_graph(tmp_path, MATMUL_SPEC, {"w": ((21, 512), weight_format)}, M=1, K=512)
    inputs = {"x": make_int8_exact_array(np.random.default_rng(0), (1, 512))}
    assert_close(run_plan(device, graph, inputs, "use(y, matvec, int8=1)"), run_reference(graph, inputs))


@pytest.mark.slow(except_ids="^F16$")
@pytest.mark.parametrize("weight_format", [*REPRESENTATIVE_FORMATS, "FP8_G128", "F16", "BF16"])
def test_matmul_variants_match_reference_for_each_weight_format(device, tmp_path, weight_format):
    graph = build_graph(tmp_path, MATMUL_SPEC, {"w": ((45, 768), weight_format)}, M=9, K=768)
    inputs = {"x": make_int8_exact_array(np.random.default_rng(0), (9, 768))}
    forced_hints = check_every_kernel_category(
        device, graph, inputs, "y", "fuse(y, y)", seed=sum(weight_format.encode())
    )
    if weight_format in INTEGER_FORMATS:
        forced_hints += check_every_kernel_category(device, graph, inputs, "y", "avoid(fusion)", seed=2)
        forced_hints += check_every_kernel_category(device, graph, inputs, "y", precision="exact", seed=1)[-1:]
    assert {"matvec", "panel", "tiled"} == {hint.split(", ")[1] for hint in forced_hints}
    assert any("int8=1" in hint for hint in forced_hints) == (weight_format in INTEGER_FORMATS)


@pytest.mark.slow(except_ids="^(1|70)-.*-device$")
@pytest.mark.parametrize("device_fixture", ["device", "minimal_device"])
@pytest.mark.parametrize(
    ("row_count", "reduction_length", "column_count"), [(1, 1, 1), (1, 4099, 3), (19, 37, 131), (70, 5, 2)]
)
def test_matmul_matches_reference_for_unaligned_sizes(
    request, device_fixture, tmp_path, row_count, reduction_length, column_count
):
    spec_body = f"inputs:\n  x: f32[M, K]\n  w: f32[K, {column_count}]\ngraph:\n  y: x @ w\noutputs: [y]"
    graph = build_graph(tmp_path, spec_body, M=row_count, K=reduction_length)
    rng = np.random.default_rng(row_count)
    inputs = {name: rng.standard_normal(node.shape) for name, node in graph.inputs.items()}
    assert check_every_kernel_category(
        request.getfixturevalue(device_fixture), graph, inputs, "y", seed=reduction_length
    )


SIBLING_MATMULS_SPEC = """inputs:
  x: f32[M, 256]
graph:
  gate: x @ a.T
  gated: silu(gate) * (x @ b.T)
  pairs: reshape(x @ c.T, [M, -1, 2])
  rotated: pairs[..., ::-1] * [-1, 1] + pairs
  group_max: max(reshape(gated, [M, -1, 8]), axis=-1)
outputs: [gated, rotated, group_max]"""


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [1, 21])
def test_sibling_matmuls_of_different_formats_fuse_with_their_epilogues(device, tmp_path, row_count):
    weights = {"a": ((88, 256), "Q4_K"), "b": ((88, 256), "Q8_0"), "c": ((50, 256), "Q6_K")}
    graph = build_graph(tmp_path, SIBLING_MATMULS_SPEC, weights, M=row_count)
    fusion_hint = "fuse(gate, pairs, rotated, group_max)"
    inputs = {"x": make_int8_exact_array(np.random.default_rng(1), (row_count, 256))}
    assert check_every_kernel_category(device, graph, inputs, "gate", fusion_hint)
    plan = compile_graph(graph, device.profile, make_compile_options(fusion_hint))
    assert sum(dispatch.kernel.variant != "rows" for dispatch in plan.dispatches) == 1


def test_norm_fuses_into_prologue(device, tmp_path):
    spec_body = "inputs:\n  x: f32[3, 320]\ngraph:\n  normed: layer_norm(x, 2, 0.5)\n  y: normed @ w.T\noutputs: [y]"
    graph = build_graph(tmp_path, spec_body, {"w": ((33, 320), "Q4_0")})
    inputs = {"x": np.random.default_rng(2).standard_normal((3, 320))}
    assert check_every_kernel_category(device, graph, inputs, "y", "fuse(normed, y)", precision="exact")


@pytest.mark.slow
@pytest.mark.parametrize(("row_count", "column_count"), [(16, 128), (21, 150)])
@pytest.mark.parametrize("tile", ["lanes=4, rows=4", "lanes=8, rows=2"])
def test_panel_epilogue_batches_and_prefetches_loop_iterations(device, tmp_path, row_count, column_count, tile):
    if "lanes=8" in tile and device.profile.subgroup < 4:
        pytest.skip("a panel with more than 4 lanes requires subgroups")
    spec_body = f"""inputs:
  x: f32[{row_count}, 64]
  residual: f32[{row_count}, {column_count}]
  reduction_input: f32[{row_count}, 512]
graph:
  projection: x @ w.T
  row_sum: sum(reduction_input, axis=1, keepdims=true)
  y: projection * row_sum + residual
outputs: [y]"""
    graph = build_graph(tmp_path, spec_body, {"w": ((column_count, 64), "F16")})
    rng = np.random.default_rng(5)
    inputs = {name: rng.standard_normal(node.shape) for name, node in graph.inputs.items()}
    hints = ("fuse(projection, row_sum, y)", f"use(projection, panel, {tile}, tokens=16)")
    (dispatch,) = compile_graph(graph, device.profile, make_compile_options(*hints)).dispatches
    assert "first_slot" in dispatch.kernel.source
    assert "first_run" in dispatch.kernel.source
    assert ("_prefetch1" in dispatch.kernel.source) == ("rows=2" in tile)  # few enough iterations to prefetch them all
    assert_close(run_plan(device, graph, inputs, *hints), run_reference(graph, inputs))


@pytest.mark.parametrize(
    ("operand", "row_count", "is_in_place"),
    [("pairs", 8, True), ("pairs", 7, False), ("pairs[..., ::-1]", 8, False)],
    ids=["elementwise", "partial-tile", "reindexed"],
)
def test_epilogue_overwrites_accumulators_only_if_each_thread_reads_its_own(
    device, tmp_path, operand, row_count, is_in_place
):
    spec_body = f"""inputs:
  x: f32[M, 32]
graph:
  projection: x @ w.T
  pairs: reshape(projection, [M, -1, 2])
  activated: reshape(tanh({operand}), [M, -1, 4])
  y: max(activated, axis=-1) - min(activated, axis=-1)
outputs: [y]"""
    graph = build_graph(tmp_path, spec_body, {"w": ((64, 32), "F16")}, M=row_count)
    inputs = {"x": np.random.default_rng(0).standard_normal((row_count, 32))}
    hints = ("fuse(projection, y)", "use(projection, panel, threads=64, lanes=4, rows=2, tokens=8)")
    (dispatch,) = compile_graph(graph, device.profile, make_compile_options(*hints)).dispatches
    assert ("tile[item] =" in dispatch.kernel.source) == is_in_place
    assert_close(run_plan(device, graph, inputs, *hints), run_reference(graph, inputs))


def test_epilogue_quantizes_activations_for_next_matmul(device, tmp_path):
    """The first weight is the identity, so the values that the epilogue quantizes are known exactly."""
    spec_body = """inputs:
  x: f32[M, 96]
  eye: f32[96, 96]
graph:
  identity_output: x @ eye
  y: identity_output @ w.T
outputs: [y]"""
    for row_count in (1, 13):
        graph = build_graph(tmp_path, spec_body, {"w": ((40, 96), "Q5_0")}, M=row_count)
        inputs = {"x": make_int8_exact_array(np.random.default_rng(3), (row_count, 96)), "eye": np.eye(96)}
        hints = ("cut(identity_output)", "use(y, int8=1)")
        assert_close(run_plan(device, graph, inputs, *hints), run_reference(graph, inputs))


@pytest.mark.slow(except_ids="F16")
@pytest.mark.parametrize("weight_format", ["Q6_K", "F16"])
def test_weight_larger_than_binding_is_split_by_rows(device, tmp_path, weight_format):
    spec_body = "inputs:\n  ids: i32[5]\n  x: f32[2, 256]\ngraph:\n  rows: w[ids]\n  y: x @ w.T\noutputs: [rows, y]"
    graph = build_graph(tmp_path, spec_body, {"w": ((301, 256), weight_format)})
    profile = replace(device.profile, limits=device.profile.limits._replace(binding_bytes=20_000, bindings=8))
    inputs = {"ids": np.array([0, 300, -1, 150, 77]), "x": make_int8_exact_array(np.random.default_rng(4), (2, 256))}
    limited_device = SimpleNamespace(gpu=device.gpu, profile=profile)
    assert sum(buffer.kind == "weights" for buffer in compile_graph(graph, profile).buffers) >= 4
    assert_close(run_plan(limited_device, graph, inputs), run_reference(graph, inputs))
