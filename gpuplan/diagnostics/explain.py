"""Plans a workload as it would run, on local devices or on profiles, and builds its report."""

from collections.abc import Sequence
from dataclasses import replace

from cost_models.profile import Profile
from executors.profiling.kernel_timer import KernelTimer
from gpuplan.diagnostics.workload import Workload
from gpuplan.runtime.executable_cache import ExecutableCache
from gpuplan.runtime.pipeline_parallel import PipelineParallelCache
from planner import compiler
from planner.compiler import CompileOptions
from planner.explain.pipeline_report import PipelineReport
from planner.explain.report import Report, build_report
from planner.partitioning.pipeline_parallel import split_into_stages
from planner.partitioning.row_chunks import compile_with_row_chunks
from planner.plan.physical_plan import Plan
from specs.ir.graph import Graph

ANALYZE_SECONDS = 0.5


def explain_single_device(
    cache: ExecutableCache, profile: Profile, workload: Workload, options: CompileOptions, analyze: bool, why: bool
) -> Report:
    options = replace(options, kv_length=workload.kv_length, collect_remarks=True)

    def compile_graph(graph: Graph) -> Plan:
        if not analyze:
            return compiler.compile_graph(graph, profile, options)
        device = cache.require_device("--analyze")
        return device.compile_plan(lambda _: compiler.compile_graph(graph, device.restrict_profile(profile), options))

    if workload.token_count is None:
        plan, row_chunks = compile_with_row_chunks(workload.graph, compile_graph)
    else:
        plan, row_chunks = compile_graph(workload.graph), None
    if row_chunks:
        workload = workload._replace(title=f"{workload.title}, {row_chunks}", graph=row_chunks.chunk_graph)
    if not analyze:
        return build_report(workload.title, cache.preview_offloading(plan), workload.token_count, None, why)
    executable = cache.create_isolated_executable(plan)
    executable.write_inputs(workload.generate_inputs())
    timings = KernelTimer(executable.gpu).time_dispatches(executable, ANALYZE_SECONDS)
    return build_report(workload.title, executable.plan, workload.token_count, timings, why)


def explain_pipeline_parallel(
    cache: PipelineParallelCache,
    profiles: Sequence[Profile],
    workload: Workload,
    options: CompileOptions,
    analyze: bool,
    why: bool,
) -> PipelineReport:
    decision = cache.choose_placement(workload.graph, profiles)
    device_indices, split_points, _ = decision.placement
    stage_graphs = split_into_stages(workload.graph, split_points)
    token_count = 0 if split_points and workload.token_count else workload.token_count  # a stage has no token rate
    reports = []
    for stage_index, (device_index, graph) in enumerate(zip(device_indices, stage_graphs, strict=True)):
        title = f"Stage {stage_index + 1} of {len(device_indices)}" if split_points else workload.title
        stage_workload = workload._replace(title=title, graph=graph, token_count=token_count)
        device_cache = cache.device_caches[device_index]
        reports.append(
            explain_single_device(device_cache, profiles[device_index], stage_workload, options, analyze, why)
        )
    return PipelineReport(workload.title, workload.graph, profiles, decision, reports)
