"""Scratch buffers that the executables of one session share."""

import weakref

import numpy as np
import pytest

from executors.runtime.scratch_pool import find_shareable_buffers
from executors.runtime.session import Session
from planner.compiler import compile_graph
from tests.support.graphs import assert_close, build_graph, make_compile_options, run_reference
from tests.support.variant_programs import VARIANT_CASES, build_forced_plans

SPEC = "inputs:\n  x: f32[N]\ngraph:\n  a: x[::-1] + 1\n  b: a[::-1] * a\n  y: b[::-1] - b * 2\noutputs: [y]"


@pytest.fixture
def create_executable(device, tmp_path):
    def create_executable(session, length):
        graph = build_graph(tmp_path, SPEC, N=length)
        return session.create_executable(compile_graph(graph, device.profile, make_compile_options("avoid(fusion)")))

    return create_executable


def get_scratch_buffers(executable):
    return {executable.buffers[index] for index in find_shareable_buffers(executable.plan)}


def compute_expected_output(x):
    product = (x + 1) * (x[::-1] + 1)
    return product[::-1] - product * 2


def test_executables_share_only_scratch_buffers(device, create_executable):
    session = Session(device.gpu)
    large_executable, small_executable = create_executable(session, 64), create_executable(session, 32)
    assert (
        set(large_executable.buffers) & set(small_executable.buffers) == get_scratch_buffers(small_executable) != set()
    )
    assert len(set(small_executable.buffers)) == len(small_executable.buffers)
    assert set(create_executable(session.copy_without_state(), 32).buffers).isdisjoint(large_executable.buffers)


def test_interleaved_runs_do_not_overwrite_inputs_or_outputs(device, create_executable):
    session = Session(device.gpu)
    large_executable, small_executable = create_executable(session, 64), create_executable(session, 32)
    large_x, small_x = np.arange(64, dtype=np.float32) % 5, np.arange(32, dtype=np.float32) % 3
    large_future, small_future = large_executable.submit({"x": large_x}), small_executable.submit({"x": small_x})
    fed_future, repeated_future = large_executable.submit({}, {"x": (large_future, "y")}), small_executable.submit({})
    np.testing.assert_array_equal(fed_future.result()["y"], compute_expected_output(compute_expected_output(large_x)))
    np.testing.assert_array_equal(large_future.result()["y"], compute_expected_output(large_x))
    for future in (repeated_future, small_future):
        np.testing.assert_array_equal(future.result()["y"], compute_expected_output(small_x))


def test_scratch_buffer_is_freed_with_its_last_executable(device, create_executable):
    session = Session(device.gpu)
    large_executable, small_executable = create_executable(session, 64), create_executable(session, 32)
    references = [weakref.ref(buffer) for buffer in get_scratch_buffers(small_executable)]
    small_executable.submit({"x": np.zeros(32)})  # an unread run must not keep its executable alive
    del large_executable
    assert all(reference() for reference in references)
    del small_executable
    assert not any(reference() for reference in references)


def test_buffers_above_max_size_ratio_are_not_reused(device, create_executable):
    session = Session(device.gpu)
    large_executable = create_executable(session, 4096)
    assert set(create_executable(session, 32).buffers).isdisjoint(large_executable.buffers)


@pytest.mark.slow(ids="^(matmul|attention)$")
@pytest.mark.parametrize("case_name", VARIANT_CASES)
def test_variants_do_not_rely_on_initial_scratch_contents(device, tmp_path, case_name):
    graph, inputs, plans = build_forced_plans(tmp_path, device.profile, case_name)
    for plan in filter(find_shareable_buffers, plans):
        executable = Session(device.gpu).create_executable(plan)
        for buffer in get_scratch_buffers(executable):
            # NaN as f32 or f16, and a large integer as i32
            device.gpu.queue.write_buffer(buffer, np.full(buffer.size // 4, 0x7FFF7FFF, np.uint32))
        assert_close(executable.submit(inputs).result(), run_reference(graph, inputs))
