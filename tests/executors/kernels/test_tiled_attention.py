from functools import partial

import numpy as np
import pytest

import gpuplan
from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from executors.runtime.session import Session
from gpuplan.api import check_workloads, plan_check
from gpuplan.runtime.devices import load_profile
from planner.compiler import compile_graph
from specs.ir.batch_metadata import BatchShape, ScheduledChunk
from specs.ir.image_spans import ImageSpan
from tests.support.attention_graphs import build_cached_attention_graph, make_step_inputs
from tests.support.graphs import assert_close, build_graph, make_compile_options, run_plan, run_reference

TILED = "tiled_attention"
PAGE_TABLES = [[5, 0, 3], [1, 4, 2], [6]]
F16_TOLERANCE = 2e-3  # 4 units in the last place of f16
INT8_TOLERANCE = 2e-2  # for normally distributed queries and keys


@pytest.fixture(autouse=True)
def require_subgroups(device):
    if device.profile.subgroup < 8:
        pytest.skip("tiled attention requires subgroups of 8 lanes or more")


def assert_steps_match_reference(
    device, batch, graph, steps, settings, tolerance, edit_inputs=lambda inputs: None, variant=TILED
):
    """Run each step's chunks on caches that start as NaN."""
    if "f16=1" in settings and not device.profile.limits.has_f16:
        pytest.skip("the device has no f16")
    options = make_compile_options(f"use(attended, {variant}, threads=64, {settings})", kv_length=128)
    plan = compile_graph(graph, device.profile, options)
    assert not any(report.rejection_reason for report in plan.hint_reports)
    executable = Session(device.gpu).create_executable(plan)
    for buffer, planned_buffer in zip(executable.buffers, plan.buffers, strict=True):
        if planned_buffer.kind == "state":
            device.gpu.queue.write_buffer(buffer, np.full(planned_buffer.bytes, 0xFF, np.uint8))
    reference = ReferenceExecutable(ReferenceInterpreter("float64"), graph)
    for seed, chunks in enumerate(steps):
        inputs = make_step_inputs(graph, batch, chunks, seed)
        edit_inputs(inputs)
        actual, expected = (runner.submit(inputs).result() for runner in (executable, reference))
        assert_close(actual, expected, tolerance)


@pytest.mark.slow(except_ids="^48-")
@pytest.mark.parametrize(
    ("head_size", "window", "features", "cache_format", "settings", "tolerance"),
    [
        (48, 70, ("score", "latent"), "F32", "rows=4, keys=2, splits=1, f16=0", 2e-5),
        (24, None, ("score",), "F32", "rows=8, keys=1, splits=4, f16=1", F16_TOLERANCE),
        (80, None, ("int8",), "I8", "rows=4, keys=8, splits=1, int8=1", INT8_TOLERANCE),
    ],
)
def test_mixed_batches_match_reference(device, head_size, window, features, cache_format, settings, tolerance):
    """Sequences start within tiles and at their boundaries, and the last rows are padding."""
    batch = BatchShape(100, 3, 192, 7, cache_format=cache_format)
    graph = build_cached_attention_graph(batch, head_size, window, features)
    first_pages, second_pages, third_pages = PAGE_TABLES
    steps = [
        [ScheduledChunk(0, 97, first_pages)],
        [ScheduledChunk(97, 32, first_pages), ScheduledChunk(0, 67, second_pages), ScheduledChunk(0, 1, third_pages)],
        [ScheduledChunk(1, 1, third_pages), ScheduledChunk(129, 3, first_pages), ScheduledChunk(67, 41, second_pages)],
    ]
    assert_steps_match_reference(device, batch, graph, steps, settings, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "settings"), [(TILED, "rows=4, keys=2, splits=1, f16=0"), ("attention", "splits=1")]
)
def test_image_spans_attend_bidirectionally(device, variant, settings):
    """A span is longer than the window, another starts in the cache, and two are adjacent."""
    batch = BatchShape(100, 2, 192, 7, has_images=True)
    graph = build_cached_attention_graph(batch, 16, window=20)
    first_pages, second_pages, _ = PAGE_TABLES
    create_span = partial(ImageSpan, page_ids=[0, 0])
    spans = [create_span(3, 70), create_span(70, 75), create_span(90, 131)]
    steps = [
        [
            ScheduledChunk(0, 80, first_pages, image_spans=spans),
            ScheduledChunk(0, 9, second_pages, image_spans=[create_span(0, 9)]),
        ],
        [ScheduledChunk(9, 1, second_pages), ScheduledChunk(60, 75, first_pages, image_spans=spans)],
    ]
    assert_steps_match_reference(device, batch, graph, steps, settings, 2e-5, variant=variant)


@pytest.mark.slow
@pytest.mark.parametrize("value_scale", [1, pytest.param(6e4, marks=pytest.mark.slow)])
def test_int8_and_f16_error_is_bounded_with_outliers(device, value_scale):
    """As in Qwen2, a bias makes a dimension of every key and query very large. Values may be near the f16 limit."""

    def add_outliers(inputs):
        inputs["k"][..., 5], inputs["q"][..., 5] = 200, 20
        inputs["v"][..., 0] = value_scale

    batch = BatchShape(70, 1, 192, 7)
    graph = build_cached_attention_graph(batch, 32, features=("int8",))
    steps, settings = [[ScheduledChunk(0, 70, PAGE_TABLES[0])]], "rows=4, keys=2, splits=1, int8=1, f16=1"
    assert_steps_match_reference(device, batch, graph, steps, settings, F16_TOLERANCE, add_outliers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", ["lengths=lengths, mask=prefix_mask(3)", "lengths=lengths, causal=true, window=5"]
)
def test_batched_sequences_match_reference(device, tmp_path, arguments):
    spec_body = f"""inputs:
  x: f32[3, 21, 3, 40]
  lengths: i32[3]
graph:
  y: attention(x[..., :16], x[:, :, :1, 16:32], x[:, :, :1, 32:], {arguments})
outputs: [y]"""
    graph = build_graph(tmp_path, spec_body, imports="attention")
    inputs = {"x": np.random.default_rng(0).standard_normal((3, 21, 3, 40)), "lengths": np.array([21, 2, 13])}
    assert_close(run_plan(device, graph, inputs, "use(y, tiled_attention)"), run_reference(graph, inputs))


@pytest.mark.slow
def test_check_passes_with_int8_and_f16_attention(device, get_model_file):
    hint = "use(tiled_attention, int8=1, f16=1, rows=4, keys=1, splits=1)"
    model = gpuplan.load(get_model_file("tiny", "q8_0"), device=device, context=64, hints=[hint])
    assert "f16=1" in str(model.explain(tokens=40))
    result = plan_check.check_plan(model, check_workloads.create_check_workload(model, tokens=40))
    assert result.mismatch is None, result


@pytest.mark.parametrize(("token_count", "variant"), [(1, "attention"), (512, "tiled_attention")])
def test_h100_uses_tiled_attention_only_for_prefill(token_count, variant):
    graph = build_cached_attention_graph(BatchShape(token_count, 1, 32768, 512), 128, None, ("int8",), 32, 8)
    plan = compile_graph(graph, load_profile("h100"), make_compile_options(kv_length=8192))
    assert variant in {dispatch.kernel.variant for dispatch in plan.dispatches}
