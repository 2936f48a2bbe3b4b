"""Injects the faults of real drivers into a `Gpu`, below the executor."""

import re

import wgpu

from executors.profiling import timing_round
from tests.support.shader_analysis import parse_workgroup_size


def patch_shaders(monkeypatch, gpu, transform_source):
    """Compile `transform_source(source)` in place of each later shader of `gpu`."""
    create_shader_module = gpu.create_shader_module
    monkeypatch.setattr(gpu, "_pipelines", {})
    monkeypatch.setattr(gpu, "create_shader_module", lambda source: create_shader_module(transform_source(source)))


def skip_large_workgroups(source):
    """Return an empty shader for a workgroup above 256 threads, as if Metal skipped its dispatch."""
    return "@compute @workgroup_size(1) fn main() {}" if parse_workgroup_size(source) > 256 else source


def corrupt_shuffles(source):
    """Make shuffles of floats return the lane's own value. The test of the subgroup size shuffles only integers."""
    return source if "atomicMax(&result" in source else re.sub(r"subgroupShuffleXor\(([^,]+), [^)]+\)", r"(\1)", source)


def reject_shaders(pattern):
    """Return a transform under which each shader that matches `pattern` fails to compile."""

    def reject_matching_shader(source):
        if re.search(pattern, source):
            raise wgpu.GPUValidationError("error X3059: injected")
        return source

    return reject_matching_shader


def patch_timestamps(monkeypatch, transform_timestamps):
    read_timestamps = timing_round._read_timestamps
    monkeypatch.setattr(timing_round, "_read_timestamps", lambda buffer: transform_timestamps(read_timestamps(buffer)))
