"""Measures the subgroup size, since drivers report it wrongly and may vary it between shaders."""

from dataclasses import replace

import numpy as np

from cost_models.exclusions import Exclusion
from cost_models.profile import Profile
from cost_models.store import SUBGROUP_SIZES
from executors.webgpu.device import Gpu
from executors.webgpu.errors import ShaderCompileError
from planner.codegen.templating import indent_wgsl, render_macro

MAX_WORKGROUP_SIZE = 1024  # a test shader returns the number of its subgroups that would fill such a workgroup


def measure_subgroup_size(gpu: Gpu, profile: Profile) -> Profile:
    """Return `profile` with the smallest subgroup size of the test shaders, or with subgroups excluded."""
    if not gpu.has_subgroups:
        return replace(profile, subgroup=1)
    try:
        subgroup_count = max(
            _run_test_shader(gpu, threads, live_value_count)
            for threads, live_value_count in ((128, 1), (profile.limits.threads, 1), (256, 96))
        )
    except ShaderCompileError as error:
        failure = error.summary
    else:
        if subgroup_count and (subgroup_size := MAX_WORKGROUP_SIZE // subgroup_count) in SUBGROUP_SIZES[1:]:
            return replace(profile, subgroup=subgroup_size)
        failure = "shuffled wrong values"
    return profile.add_exclusion(Exclusion(f"a test shader {failure}", min_features=(("subgroups", 1),)))


def _run_test_shader(gpu: Gpu, threads: int, live_value_count: int) -> int:
    """Return the shader's result: `MAX_WORKGROUP_SIZE` if a shuffle was wrong, and 0 if the dispatch was skipped."""
    source = indent_wgsl(render_macro("autotune/microbenchmarks", "subgroup_size_test", threads, live_value_count))
    result_buffer = gpu.create_buffer(16)
    bound_dispatch = gpu.bind_dispatch((source, (True,)), [result_buffer], (1, 1))
    gpu.queue.record_compute_pass([bound_dispatch.dispatch])
    return int(gpu.read_buffer(result_buffer).view(np.uint32)[0])
