"""Pairwise arrays that are too large to materialize, and that several reductions read."""

from dataclasses import replace

import numpy as np
import pytest

from executors.runtime.session import Session
from gpuplan.runtime.devices import load_profile
from planner.compiler import compile_graph
from specs.builtins import reductions
from specs.support.errors import SpecError
from tests.support.graphs import assert_close, build_graph

REDUCTIONS = {
    "max(d) + mean(d)": lambda distances: distances.max() + distances.mean(),
    "std(d)": np.std,
    "sum(d / sum(d, axis=1, keepdims=true), axis=0)": lambda distances: (
        distances / distances.sum(1, keepdims=True)
    ).sum(0),
    "argmax(d, axis=0) + argmin(d, axis=1)": lambda distances: (distances.argmax(0) + distances.argmin(1)).astype(
        np.int32
    ),
}


def build_distance_graph(directory, reduction, point_count):
    declarations = "".join(f"  {name}: f32[{point_count}]\n" for name in "xyz")
    squares = " + ".join(f"({name}[:, None] - {name}) ** 2" for name in "xyz")
    spec_body = f'inputs:\n{declarations}graph:\n  d: "sqrt({squares})"\n  result: "{reduction}"\noutputs: [result]'
    return build_graph(directory, spec_body, imports="numpy")


@pytest.mark.parametrize("max_merged_length", [reductions.MAX_MERGED_AXIS_LENGTH, 1000])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_each_reduction_recomputes_pairwise_array(device, tmp_path, monkeypatch, reduction, max_merged_length):
    monkeypatch.setattr(reductions, "MAX_MERGED_AXIS_LENGTH", max_merged_length)
    points = np.random.default_rng(0).random((3, 301), np.float32)
    profile = replace(device.profile, limits=device.profile.limits._replace(binding_bytes=100_000))
    executable = Session(device.gpu).create_executable(
        compile_graph(build_distance_graph(tmp_path, reduction, 301), profile)
    )
    expected = REDUCTIONS[reduction](np.linalg.norm(points[:, :, None] - points[:, None], axis=0))
    assert_close(executable.submit(dict(zip("xyz", points, strict=True))).result(), {"result": np.asarray(expected)})


@pytest.mark.parametrize("point_count", [30_001, 100_003])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_large_pairwise_array_is_not_materialized(tmp_path, reduction, point_count):
    plan = compile_graph(build_distance_graph(tmp_path, reduction, point_count), load_profile("h100"))
    assert sum(buffer.bytes for buffer in plan.buffers) < 200 * point_count


def test_rejects_argmin_index_beyond_i32(tmp_path):
    with pytest.raises(SpecError, match=r"cannot index the 10,000,000,000 elements .* specify axis"):
        build_distance_graph(tmp_path, "argmin(d)", 100_000)
