import numpy as np
import pytest

from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from executors.runtime.session import Session
from planner.assembly import assemble_plan
from planner.compiler import compile_graph, prepare_search
from planner.search.candidates import enumerate_candidates
from specs.binding.binder import bind_batch
from specs.ir.batch_metadata import BatchShape, ScheduledChunk
from specs.parser.spec_parser import read_spec
from specs.support.errors import UserError
from tests.support.graphs import assert_close, make_compile_options
from tests.support.tile_forcing import generate_variant_hints

# (row count, sequence count, new tokens of each sequence). Unused rows and sequences are padding.
PREFILL = (6, 1, [5])
MIXED = (11, 4, [1, 7, 2])
DECODE = (4, 4, [1, 1, 1])
STATE_SLOT_COUNT = 6


def build_spec(directory, graph_source):
    """Parse a spec whose `wave(shape, n)` gathers per-token arrays from a constant, as device sines are imprecise."""
    path = directory / "spec.yaml"
    path.write_text(f"""spec: 1
import: [nn]
inputs:
  tokens: i32[T]
blocks:
  wave(shape, n): sin(arange(60).reshape([60] + [1, 1, 1][:len(shape)]) * 0.1 * n + cos(n * ramp(shape)) * 3)[tokens]
  ramp(shape): arange(zeros(shape).size).reshape(shape)
graph:
  {graph_source.strip()}
  logits: reshape(y, [T, -1])
outputs: [logits]
""")
    return read_spec(path)


def generate_steps(spec, step_shapes):
    """Yield a graph and its inputs per step. Each of three sequences alternates between two state slots."""
    lengths, slot_parities = [0, 0, 0], [0, 0, 0]
    for seed, (row_count, sequence_count, token_counts) in enumerate(step_shapes):
        batch, chunks = BatchShape(row_count, sequence_count, 64, 1, STATE_SLOT_COUNT), []
        for index, token_count in enumerate(token_counts):
            chunks.append(
                ScheduledChunk(
                    lengths[index],
                    token_count,
                    [0],
                    0,
                    2 * index + slot_parities[index],
                    2 * index + 1 - slot_parities[index],
                )
            )
            lengths[index], slot_parities[index] = lengths[index] + token_count, 1 - slot_parities[index]
        tokens = np.random.default_rng(seed).integers(0, 60, row_count)
        yield bind_batch(spec, None, batch), {"tokens": tokens, "batch": batch.pack_metadata(chunks)}


def create_poisoned_session(device, plan):
    """Return a session whose state is all NaN, since a new sequence must not rely on zeroed state."""
    session = Session(device.gpu)
    for buffer, planned_buffer in zip(session.create_executable(plan).buffers, plan.buffers, strict=True):
        if planned_buffer.kind == "state":
            device.gpu.queue.write_buffer(buffer, np.full(planned_buffer.bytes, 0xFF, np.uint8))
    device.gpu.queue.submit()
    return session


def assert_steps_match_reference(device, steps, plans, message=""):
    session, reference = create_poisoned_session(device, plans[0]), ReferenceInterpreter("float64")
    for (graph, inputs), plan in zip(steps, plans, strict=True):
        expected = ReferenceExecutable(reference, graph).submit(inputs).result()
        assert_close(session.create_executable(plan).submit(inputs).result(), expected, message=message)


def format_operands(key_size, value_size):
    return f"""
  q: wave([2, {key_size}], 1)
  k: wave([2, {key_size}], 2) / sqrt({key_size})
  v: wave([4, {value_size}], 3)
  """


@pytest.mark.slow(except_ids="minimal")
@pytest.mark.parametrize(
    ("device_fixture", "step_shape", "key_size", "value_size"),
    [("device", DECODE, 16, 4), ("device", MIXED, 8, 2), ("minimal_device", DECODE, 8, 6)],
)
def test_every_recurrence_tile_matches_reference(request, tmp_path, device_fixture, step_shape, key_size, value_size):
    device = request.getfixturevalue(device_fixture)
    graph_source = "y: recurrence(q, k, v, sigmoid(wave([4], 4) + 1), sigmoid(wave([4], 5)))"
    steps = list(
        generate_steps(build_spec(tmp_path, format_operands(key_size, value_size) + graph_source), [step_shape] * 2)
    )
    search, _ = prepare_search(steps[0][0], device.profile, make_compile_options("cut(q)", "cut(k)", "cut(v)"))
    fusion_ranges = search.find_best_partition()
    range_index = next(
        range_index
        for range_index, fusion_range in enumerate(fusion_ranges)
        if fusion_range.candidate.variant.name == "recurrence"
    )
    candidates = enumerate_candidates(search.build_query(*fusion_ranges[range_index][:2]))[0]
    assert {candidate.config.width for candidate in candidates} >= {1, 2}
    assert {candidate.config.lanes > 1 for candidate in candidates} == {False, device.profile.subgroup > 1}
    for candidate in candidates:
        fusion_ranges[range_index] = fusion_ranges[range_index]._replace(candidate=candidate)
        assert_steps_match_reference(
            device, steps, [assemble_plan(search, fusion_ranges, device.profile)] * 2, candidate.name
        )


@pytest.mark.slow
@pytest.mark.parametrize("device_fixture", ["device", "minimal_device"])
@pytest.mark.parametrize(
    ("key_size", "value_size", "arguments"),
    [(6, 5, ", sigmoid(wave([4, 6], 4)), 0.5"), (128, 128, ", [0.5, 0.8, 0.9, 1]")],
)
def test_state_persists_across_prefill_mixed_and_decode_steps(
    request, tmp_path, device_fixture, key_size, value_size, arguments
):
    device = request.getfixturevalue(device_fixture)
    graph_source = f"recurrence_output: recurrence(q, k, v{arguments})\n  y: rms_norm(recurrence_output) * v"
    steps = list(
        generate_steps(
            build_spec(tmp_path, format_operands(key_size, value_size) + graph_source), [PREFILL, MIXED, DECODE, MIXED]
        )
    )
    plans = [
        compile_graph(graph, device.profile, make_compile_options("fuse(k, recurrence_output, y)"))
        for graph, _ in steps
    ]
    assert not any(report.rejection_reason for plan in plans for report in plan.hint_reports)
    assert_steps_match_reference(device, steps, plans)


@pytest.mark.slow(except_ids="sum")
@pytest.mark.parametrize(
    ("graph_source", "hint"),
    [
        ("y: sum(taps * [1, -2, 3, 0.5], axis=-1)", "fuse(taps, y)"),
        ("y: taps[..., 0] - taps[..., 2]", "cut(taps)"),
        ("y: reshape(taps, [T, -1]) @ cos(ramp([96, 8]))", "fuse(taps, y)"),
    ],
)
def test_recent_rows_persist_between_steps(device, tmp_path, graph_source, hint):
    spec = build_spec(tmp_path, f"x: wave([16], 1) @ cos(ramp([16, 24]))\n  taps: recent(x, 4)\n  {graph_source}")
    steps = list(generate_steps(spec, [(2, 1, [2]), MIXED, DECODE, DECODE, MIXED]))
    plans = [
        compile_graph(
            graph,
            device.profile,
            make_compile_options(hint, *["fuse(x, taps)"] * (index in (2, 3) and "@" not in graph_source)),
        )
        for index, (graph, _) in enumerate(steps)
    ]
    assert not any(report.rejection_reason for report in plans[2].hint_reports)
    assert_steps_match_reference(device, steps, plans)


@pytest.mark.slow
def test_recent_fuses_with_every_matmul_kernel(device, tmp_path):
    graph_source = "a: wave([64], 1)\n  x: a @ cos(ramp([64, 40]))\n  y: sum(recent(x, 3) * [1, -2, 3], axis=-1)"
    steps = list(generate_steps(build_spec(tmp_path, graph_source), [(9, 9, [1, 1, 1])] * 3))
    fusion_hints = "cut(a)", "fuse(x, y)"
    forced_hints = generate_variant_hints(device, steps[0][0], "x", *fusion_hints)
    assert any("tiled" in hint for hint in forced_hints)
    for hint in forced_hints:
        plan = compile_graph(steps[0][0], device.profile, make_compile_options(hint, *fusion_hints))
        assert not any(report.rejection_reason for report in plan.hint_reports)
        assert_steps_match_reference(device, steps, [plan] * 3, hint)


def test_reference_matches_closed_forms_for_any_chunking(tmp_path):
    def run_graph_in_chunks(graph_source, token_counts):
        spec, reference, chunk_logits, start = (
            build_spec(tmp_path, format_operands(4, 3) + graph_source),
            ReferenceInterpreter("float64"),
            [],
            0,
        )
        for step_index, token_count in enumerate(token_counts):
            batch = BatchShape(token_count + 1, 1, 64, 1, 2)
            metadata = batch.pack_metadata(
                [ScheduledChunk(start, token_count, [0], 0, step_index % 2, 1 - step_index % 2)]
            )
            executable = ReferenceExecutable(reference, bind_batch(spec, None, batch))
            chunk_logits.append(
                executable.submit({"tokens": start + np.arange(token_count + 1), "batch": metadata}).result()["logits"]
            )
            start += token_count
        return np.concatenate([logits[:-1] for logits in chunk_logits])

    q, k = (run_graph_in_chunks(f"y: {name}", [9]).reshape(9, 2, 4).repeat(2, axis=1) for name in "qk")
    v = run_graph_in_chunks("y: v", [9]).reshape(9, 4, 3)
    decay_matrix = np.tril(0.9 ** np.subtract.outer(np.arange(9), np.arange(9)))
    expected_recurrence = np.einsum("thk,shk,ts,shv->thv", q, k, decay_matrix, v)
    expected_windows = np.lib.stride_tricks.sliding_window_view(np.pad(v, [(2, 0), (0, 0), (0, 0)]), 3, axis=0)
    for token_counts in ([9], [1, 1, 4, 3]):
        np.testing.assert_allclose(
            run_graph_in_chunks("y: recurrence(q, k, v, 0.9)", token_counts),
            expected_recurrence.reshape(9, -1),
            atol=1e-5,
        )
        np.testing.assert_array_equal(
            run_graph_in_chunks("y: recent(v, 3)", token_counts), expected_windows.reshape(9, -1)
        )


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("recent(v, 0)", "from 1 to 32, got 0"),
        ("recent(v, 2.5)", "must be an integer"),
        ("recent(v[1:], 2)", "one row for each token"),
        ("recurrence(q, k, v[:, :3])", "head count that divides"),
        ("recurrence(q, k[..., 1:], v)", "equal shapes"),
        ("recurrence(q[0], k, v)", r"\[tokens, heads, size\]"),
        ("recurrence(q, k, v, [1, 1, 1])", r"decay must broadcast to \[tokens, heads\] = \[2, 4\]"),
        ("recurrence(q, k, v, v)", r"decay must broadcast to \[tokens, heads, key size\]"),
        ("recurrence(q, k, v, rate=v)", "rate must broadcast"),
    ],
)
def test_invalid_argument_error_includes_line_number(tmp_path, expression, message):
    with pytest.raises(UserError, match=f"(?s)spec.yaml:12.*{message}"):
        bind_batch(build_spec(tmp_path, f"{format_operands(4, 3)}y: {expression}"), None, BatchShape(2, 1, 64, 1, 2))
