import numpy as np
import pytest

from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from executors.runtime.session import Session
from planner.compiler import compile_graph
from specs.ir.batch_metadata import BatchShape, ScheduledChunk
from tests.support.attention_graphs import build_cached_attention_graph, make_step_inputs
from tests.support.graphs import assert_close, build_graph, make_compile_options, run_plan, run_reference
from tests.support.tile_forcing import generate_variant_hints

PAGE_TABLES = [[5, 0, 3], [1, 4, 2]]  # two sequences, interleaved and out of order


@pytest.mark.slow(except_ids="^7-1-")
@pytest.mark.parametrize(
    ("token_count", "sequence_count", "head_size", "window", "precision", "is_fused", "features"),
    [
        (1, 1, 64, None, "auto", True, ()),
        (2, 2, 24, 70, "exact", True, ()),
        (7, 1, 32, 100, "auto", False, ("score",)),
        (6, 2, 20, None, "auto", False, ()),
        (2, 2, 48, None, "exact", True, ("score", "latent", "selected")),
        (5, 1, 48, None, "auto", False, ("latent",)),
    ],
)
def test_cached_attention_kernels_match_reference(
    device, token_count, sequence_count, head_size, window, precision, is_fused, features
):
    session, reference = Session(device.gpu), ReferenceInterpreter("float64")
    prefill_batch = BatchShape(280, 2, 192, 6)
    graph = build_cached_attention_graph(prefill_batch, head_size, window, features)
    inputs = make_step_inputs(
        graph, prefill_batch, [ScheduledChunk(0, 150, PAGE_TABLES[0]), ScheduledChunk(0, 126, PAGE_TABLES[1])], 0
    )
    actual = (
        session.create_executable(
            compile_graph(graph, device.profile, make_compile_options("avoid(tiled_attention)", precision=precision))
        )
        .submit(inputs)
        .result()
    )
    expected = ReferenceExecutable(reference, graph).submit(inputs).result()
    assert_close({"y": actual["y"][:276]}, {"y": expected["y"][:276]})

    batch = BatchShape(token_count, sequence_count, 192, 6)
    graph = build_cached_attention_graph(batch, head_size, window, features)
    chunks = [
        ScheduledChunk(start, token_count // sequence_count, page_table)
        for start, page_table in zip((150, 126)[:sequence_count], PAGE_TABLES, strict=False)
    ]
    hints = [f"fuse(keys, {'values, ' * ('latent' not in features)}attended)"] if is_fused else []
    forced_hints = generate_variant_hints(
        device, graph, "attended", *hints, precision=precision, kv_length=512, seed=head_size
    )
    forced_hints = [hint for hint in forced_hints if "tiled_attention" not in hint]  # see test_tiled_attention.py
    may_split = not window and not (is_fused and device.profile.limits.bindings <= 8)  # splits need two more bindings
    assert {"splits=1," in hint for hint in forced_hints} == {True, False} or not may_split
    for seed, hint in enumerate(forced_hints):
        inputs = make_step_inputs(graph, batch, chunks, seed)
        plan = compile_graph(
            graph, device.profile, make_compile_options(*hints, hint, precision=precision, kv_length=512)
        )
        assert not any(report.rejection_reason for report in plan.hint_reports)
        expected = ReferenceExecutable(reference, graph).submit(inputs).result()
        assert_close(session.create_executable(plan).submit(inputs).result(), expected, message=hint)


def test_attention_ignores_slots_past_kv_length(device):
    """Loads past the KV length read NaN, which must be masked. Fusion is off, as it would replace those rows."""
    batch = BatchShape(1, 1, 192, 6)
    graph = build_cached_attention_graph(batch, 16)
    hint = "use(attended, attention, threads=64, lanes=2, keys=4, splits=1)"
    plan = compile_graph(graph, device.profile, make_compile_options(hint, "avoid(fusion)", kv_length=128))
    assert not any(report.rejection_reason for report in plan.hint_reports)
    executable, reference = (
        Session(device.gpu).create_executable(plan),
        ReferenceExecutable(ReferenceInterpreter("float64"), graph),
    )
    for buffer, planned_buffer in zip(executable.buffers, plan.buffers, strict=True):
        if planned_buffer.kind == "state":
            device.gpu.queue.write_buffer(buffer, np.full(planned_buffer.bytes, 0xFF, np.uint8))  # NaN
    for position in range(70):
        inputs = make_step_inputs(graph, batch, [ScheduledChunk(position, 1, PAGE_TABLES[0])], position)
        actual = executable.submit(inputs).result()
        assert_close(actual, reference.submit(inputs).result())
        if position == 0:
            assert_close(actual, {"y": np.repeat(inputs["v"], 2, axis=1).astype(np.float32)})


@pytest.mark.slow(except_ids="^37-")
@pytest.mark.parametrize("device_fixture", ["device", "minimal_device"])
@pytest.mark.parametrize(
    ("query_count", "key_count", "arguments"),
    [
        (3, 131, ", score=relative_bias(q[0, :, :5])"),
        (37, 37, ", causal=true, window=9, scale=3"),
        (9, 9, ", mask=prefix_mask(2), sinks=q[0, :, 0]"),
    ],
)
def test_uncached_attention_kernels_match_reference(
    request, device_fixture, tmp_path, query_count, key_count, arguments
):
    device = request.getfixturevalue(device_fixture)
    spec_body = f"""inputs:
  q: f32[{query_count}, 6, 16]
  kv: f32[{key_count}, 2, 21]
graph:
  y: attention(q, kv[..., :16], kv[..., 16:]{arguments})
outputs: [y]"""
    graph = build_graph(tmp_path, spec_body, imports="attention")
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(node.shape) for name, node in graph.inputs.items()}
    for hint in generate_variant_hints(device, graph, "y"):
        assert_close(run_plan(device, graph, inputs, hint), run_reference(graph, inputs), message=hint)
