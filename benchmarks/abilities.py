"""Measure the speedup from each optimizer feature on this device (an ablation study).

    python -m benchmarks.abilities llama-3.2-1b q4_k_m [--tokens N] [--exhaustive]

Each result is the device time of one step. The plans are timed in interleaved rounds.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

import gpuplan
from benchmarks.support.workloads import MODEL_DIRECTORY, ensure_model_file
from cost_models.profile import Profile
from executors.profiling.kernel_timer import KernelTimer
from gpuplan.runtime.devices import load_profile
from planner.autotune import tuner
from planner.compiler import CompileOptions, compile_graph
from planner.search.hints import parse_hint
from specs.support.formatting import format_duration

# One tile size for all matmul and attention kernels, as in an engine without an optimizer.
FIXED_TILE_HINTS = (
    "avoid(matvec, rows=1)",
    "avoid(matvec, rows=4)",
    "use(threads=256)",
    "use(lanes=32)",
    "use(unroll=1)",
    "use(heads=1, splits=1)",
    "use(down=16, across=16, rows=4, columns=4)",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("mix")
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--budget", type=float, default=30, help="seconds for `tune`")
    parser.add_argument("--exhaustive", action="store_true", help="also time every candidate")
    parser.add_argument("--models", type=Path, default=MODEL_DIRECTORY)
    arguments = parser.parse_args()
    model = gpuplan.load(ensure_model_file(arguments.models, arguments.shape, arguments.mix))
    device = model.executable_cache.require_device("this benchmark")
    workload, untuned_profile = model.create_workload(arguments.tokens), replace(device.profile, timings={})
    other_profile_name = "h100" if device.gpu.adapter.adapter_type == "CPU" else "llvmpipe"
    plan_configs: dict[str, tuple[Profile, tuple[str, ...]]] = {
        "no fusion": (untuned_profile, ("avoid(fusion)",)),
        "fixed tiles": (untuned_profile, FIXED_TILE_HINTS),
        f"{other_profile_name}'s plan": (device.restrict_profile(load_profile(other_profile_name)), ()),
        "planned": (untuned_profile, ()),
    }
    for plan_name, budget_seconds in [("tuned", arguments.budget), *[("exhaustive", math.inf)] * arguments.exhaustive]:
        timings: tuner.Timings = {}
        result = tuner.tune_kernels(
            workload.graph,
            untuned_profile,
            CompileOptions(kv_length=workload.kv_length),
            workload.fixed_inputs,
            KernelTimer(device.gpu),
            budget_seconds,
            timings.update,
        )
        plan_configs[f"{plan_name}, {result.timed_count:,} kernels timed{' (all)' * result.is_exhaustive}"] = (
            replace(untuned_profile, timings=timings),
            (),
        )
    executables = {}
    for plan_name, (profile, hints) in plan_configs.items():
        options = CompileOptions(hints=tuple(map(parse_hint, hints)), kv_length=workload.kv_length)
        executables[plan_name] = model.executable_cache.session.create_executable(
            compile_graph(workload.graph, profile, options)
        )
        executables[plan_name].write_inputs(workload.generate_inputs())
    times_us = dict(
        zip(
            executables,
            KernelTimer(device.gpu).time_executables(list(executables.values()), min_duration_seconds=3),
            strict=True,
        )
    )
    estimate = format_duration(executables["planned"].plan.estimated_us)
    print(f"{workload.title}, on {untuned_profile.name}; estimated time of the untuned plan: {estimate}")
    print("\n| Plan | Dispatches | Time | Over planned |\n|---|--:|--:|--:|")
    for plan_name, time_us in times_us.items():
        dispatch_count, ratio = len(executables[plan_name].plan.dispatches), time_us / times_us["planned"]
        print(f"| {plan_name} | {dispatch_count} | {format_duration(time_us)} | {ratio:.3f}x |")


if __name__ == "__main__":
    main()
