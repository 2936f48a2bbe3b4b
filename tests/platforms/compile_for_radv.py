"""Run by radv.sh: compiles models' shaders on RADV, and fails if one is rejected or a decode kernel spills."""

import os
import re
import sys
import tempfile
from dataclasses import replace
from itertools import chain
from pathlib import Path
from unittest import mock

import gpuplan
from executors.webgpu.adapters import find_adapter
from executors.webgpu.device import Gpu
from executors.webgpu.errors import ShaderCompileError
from gpuplan.runtime.devices import load_profile
from planner.compiler import CompileOptions, compile_graph
from planner.explain.text import format_config
from specs.parser.syntax_tree import ENCODER_ENTRY_POINT, MODEL_SPECS_DIRECTORY
from tests.platforms.bundled_models import generate_models

COMPUTE_UNIT_COUNT = 36
# The (tokens, depth, sequences) of a language model's steps.
STEPS = ((1, 0, 1), (1, 4096, 1), (8, 512, 8), (512, 0, 1))


def generate_workloads(model):
    """Yield the workloads of `model` and its entry points, each with whether it is a decode step."""
    if model.spec.is_language_model:
        max_length = model.runner.max_context_length // 2
        for token_count, depth, sequence_count in STEPS:
            workload = model.create_workload(min(token_count, max_length), min(depth, max_length), sequence_count)
            yield workload, token_count == sequence_count
        if model.runner.encoder:
            yield model.create_workload(encoder=True), False
    else:
        yield model.create_workload(), False
    for name, entry_model in model.entry_points.items():
        if name != ENCODER_ENTRY_POINT:
            yield from generate_workloads(entry_model)


def compile_and_count_spills(gpu, shader):
    """Return the number of vector registers that `shader` spills, from the statistics that RADV prints."""
    with tempfile.TemporaryFile("w+") as statistics_file:
        stderr_fd = os.dup(2)
        os.dup2(statistics_file.fileno(), 2)
        try:
            gpu.compile_shaders([shader])
        finally:
            os.dup2(stderr_fd, 2)
            os.close(stderr_fd)
        statistics_file.seek(0)
        return int(re.search(r"Spilled VGPRs: (\d+)", statistics_file.read())[1])


def check_model(gpu, profile, model, spill_counts):
    """Compile the shaders that are not yet in `spill_counts`, and yield a message for each failure."""
    for workload, is_decode in generate_workloads(model):
        plan = compile_graph(workload.graph, profile, CompileOptions(kv_length=workload.kv_length))
        kernels = {dispatch.kernel.pipeline_key: dispatch.kernel for dispatch in plan.dispatches}
        repack_shaders = [(buffer.repack.source, (False, False, True)) for buffer in plan.buffers if buffer.repack]
        for shader in dict.fromkeys([*kernels, *repack_shaders]):
            name = (
                f"{kernels[shader].variant} {format_config(kernels[shader].config)}" if shader in kernels else "repack"
            )
            try:
                if shader not in spill_counts:
                    spill_counts[shader] = compile_and_count_spills(gpu, shader)
            except ShaderCompileError as error:
                yield f"{workload.title}: {name} {error.summary}"
            if is_decode and spill_counts.get(shader):
                yield f"{workload.title}: {name} spills {spill_counts[shader]} registers"


def main(subgroup_size, *extra_paths):
    with mock.patch.object(Gpu, "_query_subgroup_size"):  # no submission to the null device ever completes
        gpu, h100 = Gpu(find_adapter("radv")), load_profile("h100")
    costs = h100.costs._replace(units=COMPUTE_UNIT_COUNT)
    profile = replace(h100, name=gpu.adapter.name, limits=gpu.limits, subgroup=int(subgroup_size), costs=costs)
    spill_counts, failure_count, unchecked_paths = {}, 0, set(MODEL_SPECS_DIRECTORY.glob("*.yaml"))
    with tempfile.TemporaryDirectory() as directory:
        for model in chain(generate_models(Path(directory)), map(gpuplan.load, extra_paths)):
            unchecked_paths.discard(model.spec.path)
            for message in check_model(gpu, profile, model, spill_counts):
                print(message, flush=True)
                failure_count += 1
    for path in sorted(unchecked_paths):
        print(f"{path.name} was not checked; add it to model_configs.yaml")
        failure_count += 1
    print(
        f"{profile.name}, subgroups of {subgroup_size}: {len(spill_counts)} shaders compiled, "
        f"{sum(map(bool, spill_counts.values()))} of them spill, {failure_count} failures"
    )
    return failure_count


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
