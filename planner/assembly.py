"""Plan assembly: emit the kernels of the selected fusion ranges, assign buffers and build the `Plan`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from cost_models.estimator import estimate_cost
from cost_models.profile import Profile
from planner.codegen.shader import STATUS, ScratchBuffer, Shader, emit_shader
from planner.fusion.groups import get_external_inputs
from planner.kernels.runtime.tlb_prefetch import touch_next_weights
from planner.layouts.storage import get_storage_bytes
from planner.memory.buffer_assignment import BufferKey, assign_buffers
from planner.plan.errors import BufferTooLargeError
from planner.plan.physical_plan import Buffer, BufferCopy, Dispatch, DispatchGroup, DynamicGrid, Kernel, Plan
from planner.search.candidates import Candidate
from planner.search.loop_schedule import check_dispatch_count
from planner.search.partitioner import FusionRange, FusionSearch
from planner.search.schedule import LinearSchedule
from specs.ir.graph import Graph, Node, sort_topologically, strip_reshapes
from specs.ir.op_definitions import MATERIALIZED_OPS
from specs.ir.opcodes import Op
from specs.ir.row_padding import analyze_dynamic_rows
from specs.support.errors import SpecError


class _EmittedKernel(NamedTuple):
    kernel: Kernel
    shader: Shader
    # Each binding is a scratch buffer, or an index into the fusion group's inputs followed by its outputs.
    bindings: list[int | ScratchBuffer]


class _PendingDispatch(NamedTuple):
    """A dispatch before buffer assignment."""

    kernel: Kernel
    shader: Shader
    bindings: list[tuple[BufferKey, int]]  # the key and the size in bytes of each binding


def assemble_plan(
    search: FusionSearch, fusion_ranges: Sequence[FusionRange], profile: Profile, *, use_tlb_prefetch: bool = False
) -> Plan:
    """Build the plan that runs `fusion_ranges`, which cover the whole schedule or, for benchmarking, a part of it."""
    schedule, graph = search.schedule, search.schedule.graph
    pending_dispatches = list(_emit_dispatches(search, fusion_ranges, profile))
    result_sources = {node: strip_reshapes(node) for node in graph.roots if node.size}
    aliases = schedule.loops.buffer_aliases
    loop_ranges = _find_loop_ranges(schedule, fusion_ranges)
    buffers, buffer_indices = assign_buffers(
        [[(aliases.get(key, key), size) for key, size in dispatch.bindings] for dispatch in pending_dispatches],
        [*graph.state_updates],
        set(result_sources.values()),
        {STATUS, *(aliases.get(node, node) for node in schedule.loops.copy_nodes)},
        loop_ranges,
    )
    checks = sorted(
        {check for dispatch in pending_dispatches for check in dispatch.kernel.checks}, key=lambda check: check.slot
    )
    if checks:
        buffers[buffer_indices[STATUS]] = Buffer("scratch", 16 * (checks[-1].slot // 2 + 1))
    for key, index in buffer_indices.items():
        _check_buffer_size(key, buffers[index].bytes, graph, profile)
    dispatches = tuple(
        Dispatch(
            kernel,
            tuple(buffer_indices[aliases.get(key, key)] for key, _ in bindings),
            tuple(key if isinstance(key, Node) else None for key, _ in bindings),
        )
        for kernel, _, bindings in pending_dispatches
    )
    plan = Plan(
        profile=profile,
        graph=graph,
        buffers=tuple(buffers),
        dispatches=dispatches,
        fusion_groups=tuple(_build_dispatch_groups(schedule, fusion_ranges, dispatches)),
        state_copies=tuple(
            BufferCopy(buffer_indices[result_sources[node]], buffer_indices[state], 4 * node.size)
            for state, node in graph.state_updates.items()
            if result_sources[node] in buffer_indices
        ),
        inputs={name: buffer_indices[node] for name, node in graph.inputs.items() if node in buffer_indices},
        outputs={
            name: buffer_indices[result_sources[node]]
            for name, node in graph.outputs.items()
            if result_sources.get(node) in buffer_indices and node.op is not Op.KV_CACHE
        },
        loops=schedule.loops.build_dispatch_loops(loop_ranges, buffer_indices) if loop_ranges else (),
        checks=tuple(checks),
        status_buffer_index=buffer_indices.get(STATUS),
    )
    check_dispatch_count(sum(plan.run_counts))
    if use_tlb_prefetch:
        return touch_next_weights(plan, {dispatch.kernel: dispatch.shader for dispatch in pending_dispatches})
    return plan


def _emit_kernels(
    candidate: Candidate, fingerprint: str, graph: Graph, profile: Profile, skips_padding: bool
) -> list[_EmittedKernel]:
    """Emit the shaders of `candidate`, with bindings that apply to every fusion range of the same structure."""
    group = candidate.group
    boundary_indices = {node: index for index, node in enumerate((*group.inputs, *group.outputs))}
    shaders = candidate.variant.emit_kernel(group, candidate.config, graph.debug_info)
    kernels: list[_EmittedKernel] = []
    for shader, stats, time_us in zip(shaders, candidate.dispatch_stats, candidate.dispatch_times_us, strict=True):
        dynamic_grid, shader = None, shader._replace(hides_trip_counts=not profile.limits.allows_constant_loops)
        if skips_padding and shader.row_tiling and shader.row_tile_count > 1:
            dynamic_grid = DynamicGrid(*shader.row_tiling, shader.workgroup_count // shader.row_tile_count)
            shader = shader._replace(has_dynamic_grid=True)
        source, grid, writable = emit_shader(shader)
        kernel = Kernel(
            variant=candidate.variant.name + (f".{shader.role}" if kernels else ""),
            config=candidate.settings,
            source=source,
            grid=grid,
            writable=writable,
            stats=stats,
            estimate=estimate_cost(stats, profile.costs)._replace(total_us=time_us),
            is_measured=candidate.is_measured,
            checks=shader.checks,
            dynamic_grid=dynamic_grid,
            fingerprint=fingerprint,
        )
        bindings = [boundary_indices[binding] if isinstance(binding, Node) else binding for binding in shader.bindings]
        kernels.append(_EmittedKernel(kernel, shader, bindings))
    return kernels


def _emit_dispatches(
    search: FusionSearch, fusion_ranges: Sequence[FusionRange], profile: Profile
) -> Iterator[_PendingDispatch]:
    """Yield the dispatches of `fusion_ranges` in order. Ranges that share a candidate share its kernels."""
    schedule, graph = search.schedule, search.schedule.graph
    row_analysis = (
        analyze_dynamic_rows(graph) if graph.dynamic_rows and _covers_schedule(schedule, fusion_ranges) else None
    )
    kernels_by_candidate: dict[tuple[int, bool], list[_EmittedKernel]] = {}
    for range_index, (start, end, candidate) in enumerate(fusion_ranges):
        outputs = schedule.get_outputs(start, end)
        boundary = (*get_external_inputs(schedule.fusion_nodes[start:end]), *outputs)
        skips_padding = row_analysis is not None and all(map(row_analysis.has_leading_rows, outputs))
        if (key := (id(candidate), skips_padding)) not in kernels_by_candidate:
            for node in boundary:  # before emission, because an oversized buffer can overflow a shader's indices
                _check_buffer_size(node, get_storage_bytes(node), graph, profile)
            fingerprint = search.get_fingerprint(start, end)
            kernels_by_candidate[key] = _emit_kernels(candidate, fingerprint, graph, profile, skips_padding)
        for kernel, shader, bindings in kernels_by_candidate[key]:
            resolved_bindings = [_resolve_binding(binding, boundary, range_index) for binding in bindings]
            yield _PendingDispatch(kernel, shader, resolved_bindings)


def _resolve_binding(binding: int | ScratchBuffer, boundary: Sequence[Node], range_index: int) -> tuple[BufferKey, int]:
    """Return the buffer key and size of `binding`. Scratch buffers other than `STATUS` are private to a range."""
    if isinstance(binding, ScratchBuffer):
        return STATUS if binding is STATUS else (range_index, binding), binding.bytes
    return boundary[binding], get_storage_bytes(boundary[binding])


def _covers_schedule(schedule: LinearSchedule, fusion_ranges: Sequence[FusionRange]) -> bool:
    return sum(end - start for start, end, _ in fusion_ranges) == len(schedule.fusion_nodes)


def _find_loop_ranges(schedule: LinearSchedule, fusion_ranges: Sequence[FusionRange]) -> list[range]:
    """Return the dispatch range of each loop. A partial plan, which benchmarks one kernel, runs no loop."""
    if not (schedule.loops.buffer_aliases and _covers_schedule(schedule, fusion_ranges)):
        return []
    return schedule.loops.find_dispatch_ranges(
        [schedule.fusion_nodes[start].node for start, _, candidate in fusion_ranges for _ in candidate.dispatch_stats]
    )


def _build_dispatch_groups(
    schedule: LinearSchedule, fusion_ranges: Sequence[FusionRange], dispatches: Sequence[Dispatch]
) -> Iterator[DispatchGroup]:
    """Yield the dispatch range, output buffers and evaluated nodes of each of `fusion_ranges`."""
    dispatch_indices = range(0)
    for start, end, candidate in fusion_ranges:
        dispatch_indices = range(dispatch_indices.stop, dispatch_indices.stop + len(candidate.dispatch_stats))
        output_nodes = set(schedule.get_outputs(start, end))
        outputs = {
            node: buffer_index
            for index in dispatch_indices
            for node, buffer_index in zip(dispatches[index].values, dispatches[index].buffer_indices, strict=True)
            if node is not None and (node in output_nodes or node.op is Op.RECURRENT_STATE)
        }
        input_nodes = frozenset(get_external_inputs(schedule.fusion_nodes[start:end]))
        yield DispatchGroup(dispatch_indices, outputs, _list_evaluated_nodes(outputs, input_nodes))


def _list_evaluated_nodes(outputs: Mapping[Node, int], input_nodes: frozenset[Node]) -> tuple[Node, ...]:
    """Return the nodes that compute `outputs` from `input_nodes`, in topological order."""
    return tuple(sort_topologically(outputs, lambda node: node in input_nodes or node.op in MATERIALIZED_OPS))


def _check_buffer_size(key: BufferKey, size_bytes: int, graph: Graph, profile: Profile) -> None:
    """Raise `BufferTooLargeError` if `size_bytes` exceeds the device's binding limit."""
    limit_bytes = profile.limits.binding_bytes
    if size_bytes <= limit_bytes:
        return
    suggestion = "a smaller --context" if isinstance(key, Node) and key.op is Op.KV_CACHE else "smaller sizes"
    cause = f"needs {size_bytes / 2**20:,.0f} MiB, above the {limit_bytes >> 20:,} MiB binding limit of {profile.name}"
    cause += f"; use {suggestion}"
    debug_info = graph.debug_info.get(key) if isinstance(key, Node) else None
    message = str(SpecError(f"{debug_info.name} {cause}", debug_info.location)) if debug_info else f"a buffer {cause}"
    raise BufferTooLargeError(message, size_bytes / limit_bytes)
