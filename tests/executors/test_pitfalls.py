"""Known device and driver pitfalls. Static checks of shader source are in tests/planner/test_portability.py."""

from types import SimpleNamespace

import numpy as np
import pytest

import gpuplan
from executors.reference.interpreter import ReferenceInterpreter
from executors.runtime import submission
from executors.runtime.readback import MAX_IN_FLIGHT_RUNS
from executors.runtime.session import Session
from executors.webgpu.device import Gpu
from gpuplan.engine.request import Request
from gpuplan.tasks.generation import stream_token_ids
from planner.compiler import compile_graph
from specs.ir.sampling import SamplingParams
from tests.support.device_faults import patch_shaders
from tests.support.graphs import assert_close, build_graph, run_plan, run_reference
from tests.support.recurrent_model import RECURRENT_MODEL_SPEC as RECURRENT_SPEC
from tests.support.shader_analysis import poison_workgroup_memory
from tests.support.variant_programs import VARIANT_CASES, build_forced_plans

DOUBLING_SPEC = "inputs:\n  x: f32[4]\ngraph:\n  y: x * 2\noutputs: [y]"
INT8_ACTIVATION_TOLERANCE = 2e-2


@pytest.fixture
def enable_memory_poisoning(device, monkeypatch):
    """Return a function that poisons later shaders' workgroup memory. WGSL zeroes it, but llvmpipe does not."""
    return lambda: patch_shaders(monkeypatch, device.gpu, poison_workgroup_memory)


@pytest.mark.slow(ids="^(matmul|attention)$")
@pytest.mark.parametrize("case_name", VARIANT_CASES)
def test_variants_do_not_rely_on_zeroed_workgroup_memory(device, tmp_path, enable_memory_poisoning, case_name):
    graph, inputs, plans = build_forced_plans(tmp_path, device.profile, case_name)
    enable_memory_poisoning()
    for plan in plans:
        assert_close(Session(device.gpu).create_executable(plan).submit(inputs).result(), run_reference(graph, inputs))


@pytest.mark.slow
def test_recurrence_and_sampling_do_not_rely_on_zeroed_workgroup_memory(device, tmp_path, enable_memory_poisoning):
    (tmp_path / "spec.yaml").write_text(RECURRENT_SPEC)

    def generate_tokens(target_device):
        engine = gpuplan.load(tmp_path / "spec.yaml", device=target_device, precision="exact").engine
        return list(stream_token_ids(engine, Request([3], 6, SamplingParams(2, 9), seed=5)))

    enable_memory_poisoning()
    assert generate_tokens(device) == generate_tokens("numpy")


@pytest.mark.parametrize("block", ["sigmoid", "silu", "gelu", "softmax"])
def test_library_block_intermediates_stay_finite(tmp_path, block):
    """Drivers may assume that no intermediate value overflows."""
    graph = build_graph(tmp_path, f"inputs:\n  x: f32[2]\ngraph:\n  y: {block}(x)\noutputs: [y]")
    values = ReferenceInterpreter().evaluate_nodes(graph.list_nodes(), {graph.inputs["x"]: np.float32([-1e4, 1e4])})
    assert all(np.isfinite(value).all() for value in values)


def test_rope_is_accurate_at_large_positions(device, tmp_path):
    spec_body = """inputs:
  x: f32[2, 1, 8]
  positions: i32[2]
graph:
  y: rope(x, positions, rope_frequencies(8, 500000), length=131072)
outputs: [y]"""
    x, positions = np.ones((2, 1, 8)), np.array([131_071, 99_999])
    angles = positions[:, None, None] * 500_000.0 ** (np.arange(0, 8, 2) / -8)
    expected = np.concatenate([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)], axis=-1)
    assert_close(
        run_plan(device, build_graph(tmp_path, spec_body), {"x": x, "positions": positions}),
        {"y": np.float32(expected)},
        1e-6,
    )


@pytest.mark.parametrize("weight_format", ["Q4_0", "Q4_K"])
def test_weight_offset_uses_sum_of_quantized_activations(device, tmp_path, weight_format):
    graph = build_graph(
        tmp_path, "inputs:\n  x: f32[1, 256]\ngraph:\n  y: x @ w.T\noutputs: [y]", {"w": ((8, 256), weight_format)}
    )
    x = np.tile([127, *[1.4] * 15], (1, 16))
    assert_close(run_plan(device, graph, {"x": x}, "use(y, int8=1)"), run_reference(graph, {"x": np.rint(x)}))


@pytest.mark.parametrize("weight_format", ["Q8_0", pytest.param("Q6_K", marks=pytest.mark.slow)])
def test_quantized_rows_are_gathered_correctly_in_a_matmul_prologue(device, tmp_path, weight_format):
    """Each element's byte offset is a constant there. NVIDIA's compiler reads byte 1 for `unpack4xI8(word >> 16).x`."""
    text = "inputs:\n  ids: i32[1]\ngraph:\n  x: table[ids]\n  y: linear(x, w)\noutputs: [y]"
    graph = build_graph(tmp_path, text, {"table": ((3, 256), weight_format), "w": ((8, 256), "Q8_0")})
    inputs = {"ids": np.array([2])}
    actual = run_plan(device, graph, inputs, "fuse(x, y)", "use(y, matvec, int8=1)")
    assert_close(actual, run_reference(graph, inputs), INT8_ACTIVATION_TOLERANCE)


def test_attention_and_matmul_accumulate_beyond_f16_range(device, tmp_path):
    spec_body = "inputs:\n  x: f32[5, 2, 16]\ngraph:\n  y: x + (attention(x, x, x) * 999) @ w.T\noutputs: [y]"
    graph = build_graph(tmp_path, spec_body, {"w": ((16, 16), "F16")})
    inputs = {"x": np.random.default_rng(0).integers(-999, 999, (5, 2, 16))}
    expected = run_reference(graph, inputs)
    assert expected["y"].max() > 10 * np.finfo(np.float16).max.item()
    assert_close(run_plan(device, graph, inputs), expected)


def test_calibrated_subgroup_width_matches_device(device):
    assert device.gpu.has_subgroups == (device.profile.subgroup > 1)
    assert device.profile.subgroup <= device.gpu.subgroup_size


def test_binding_limit_stays_below_2_gib(device):
    adapter_limits = dict.fromkeys(device.gpu.adapter.handle.limits, 1 << 40)
    handle = SimpleNamespace(limits=adapter_limits, features=[], request_device_sync=lambda **_: device.gpu.device)
    assert 2**30 < Gpu(device.gpu.adapter._replace(handle=handle)).limits.binding_bytes < 2**31


def test_unused_binding_can_be_bound(device):
    source = """@group(0) @binding(0) var<storage, read> unused: array<u32>;
@group(0) @binding(1) var<storage, read_write> result: array<u32>;
@compute @workgroup_size(1) fn main() { result[0] = 7u; }"""
    gpu = device.gpu
    buffers = [gpu.create_buffer(16), gpu.create_buffer(16)]
    bound_dispatch = gpu.bind_dispatch((source, (False, True)), buffers, (1, 1))
    gpu.queue.record_compute_pass([bound_dispatch.dispatch])
    assert gpu.read_buffer(buffers[1])[0] == 7


@pytest.mark.parametrize(
    ("expression", "compute_expected"),
    [
        ("(2u * x + 3u) % 4u * 8u", lambda x: (2 * x + 3) % 4 * 8),
        ("x % 16u / 2u", lambda x: x % 16 // 2),
        ("((x & 14u) | 33u) * 8u", lambda x: (x & 14 | 33) * 8),
    ],
)
def test_masked_integers_are_scaled_correctly(device, expression, compute_expected):
    """FXC's optimizer miscompiles each of these."""
    source = f"""@group(0) @binding(0) var<storage, read_write> result: array<u32>;
@compute @workgroup_size(64) fn main(@builtin(local_invocation_index) x: u32) {{ result[x] = {expression}; }}"""
    gpu, buffer = device.gpu, device.gpu.create_buffer(4 * 64)
    bound_dispatch = gpu.bind_dispatch((source, (True,)), [buffer], (1, 1))
    gpu.queue.record_compute_pass([bound_dispatch.dispatch])
    assert gpu.read_buffer(buffer).view(np.uint32).tolist() == list(map(compute_expected, range(64)))


def test_queued_runs_do_not_overwrite_earlier_inputs(device, tmp_path):
    """If two input writes preceded one submission, both runs would read the second."""
    executable = Session(device.gpu).create_executable(
        compile_graph(build_graph(tmp_path, DOUBLING_SPEC), device.profile)
    )
    futures = [executable.submit({"x": np.full(4, index)}) for index in range(2 * MAX_IN_FLIGHT_RUNS)]
    assert [future.result()["y"][0] for future in futures] == list(range(0, 4 * MAX_IN_FLIGHT_RUNS, 2))


def test_long_run_is_split_into_submissions_with_bounded_queue_depth(device, tmp_path, monkeypatch):
    spec_body = "inputs:\n  x: f32[4]\nblocks:\n  f(a): a[::-1] + 1\ngraph:\n  y: iterate(f, 40, x)\noutputs: [y]"
    plan, queue = compile_graph(build_graph(tmp_path, spec_body), device.profile), device.gpu.queue
    monkeypatch.setattr(submission, "MAX_SUBMISSION_US", plan.estimated_us / 10)
    executable = Session(device.gpu).create_executable(plan)
    assert max(map(len, executable.submissions)) <= len(plan.schedule.order) / 5
    submission_indices, queue_depths, original_submit, original_wait = [], [], queue.submit, queue.wait_for_submission
    monkeypatch.setattr(queue, "submit", lambda: submission_indices.append(original_submit()) or submission_indices[-1])
    monkeypatch.setattr(
        queue,
        "wait_for_submission",
        lambda index: (
            queue_depths.append(len(submission_indices) - submission_indices.index(index)) or original_wait(index)
        ),
    )
    assert executable.submit({"x": np.zeros(4)}).result()["y"].tolist() == [40] * 4
    assert len(submission_indices) == len(executable.submissions)
    assert len(queue_depths) >= len(submission_indices) - 2 and max(queue_depths) == 2
