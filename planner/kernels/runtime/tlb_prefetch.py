"""TLB prefetch: hides address translation latency in a plan that reads more memory than the device's TLB covers.

In such a plan, each kernel starts with TLB misses on its weights. The preceding kernel therefore gets an extra
workgroup, which reads one word from each page of those weights.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from cost_models.profile import DeviceLimits
from planner.codegen.shader import Shader, TlbPrefetch, emit_shader
from planner.codegen.templating import MAX_WORKGROUPS_PER_DIMENSION
from planner.plan.physical_plan import Dispatch, Kernel, Plan
from specs.ir.opcodes import Op

# An H100 gains nothing on 2.5 GB of weights, and 3 to 4% on 8 GB.
TLB_REACH_BYTES = 3 << 30
TLB_PAGE_BYTES = 1 << 20
MAX_PREFETCH_PAGES = 128  # per weight; misses on later pages overlap with the kernel's computation


def touch_next_weights(plan: Plan, shaders: Mapping[Kernel, Shader]) -> Plan:
    """Return `plan` with each dispatch prefetching the next one's weight pages, if its reads exceed the TLB reach.

    `shaders` maps each kernel of `plan` to the shader from which it was emitted.
    """
    if sum(dispatch.kernel.stats.memory_bytes for dispatch in plan.dispatches) < TLB_REACH_BYTES:
        return plan
    next_weights = [*(_find_streamed_weights(plan, *pair) for pair in pairwise(plan.dispatches)), []]
    max_weight_counts: dict[Kernel, int] = {}
    for dispatch, weight_indices in zip(plan.dispatches, next_weights, strict=True):
        max_weight_counts[dispatch.kernel] = max(len(weight_indices), max_weight_counts.get(dispatch.kernel, 0))
    prefetch_kernels = {
        kernel: _emit_prefetch_kernel(kernel, shaders[kernel], weight_count, plan.profile.limits)
        for kernel, weight_count in max_weight_counts.items()
    }
    dispatches = []
    for dispatch, weight_indices in zip(plan.dispatches, next_weights, strict=True):
        kernel = prefetch_kernels[dispatch.kernel] if weight_indices else dispatch.kernel
        binding_count = kernel.prefetch_binding_count
        # Layers share one shader, so a dispatch with fewer weights than bindings binds some of them repeatedly.
        buffer_indices = (*dispatch.buffer_indices, *(weight_indices * binding_count)[:binding_count])
        dispatches.append(Dispatch(kernel, buffer_indices, (*dispatch.values, *[None] * binding_count)))
    prefetch_count = sum(dispatch.kernel.prefetch_binding_count > 0 for dispatch in dispatches)
    if not prefetch_count:
        return plan
    rule_counts = {**plan.rule_counts, touch_next_weights.__name__: prefetch_count}
    return replace(plan, dispatches=tuple(dispatches), rule_counts=rule_counts)


def _find_streamed_weights(plan: Plan, previous: Dispatch, dispatch: Dispatch) -> list[int]:
    """Return the buffer indices of the large weights that `dispatch` reads in full and `previous` does not bind."""
    return [
        index
        for index in dispatch.buffer_indices
        if (value := plan.buffers[index].value)
        and value.op is Op.WEIGHT
        and TLB_PAGE_BYTES <= plan.buffers[index].bytes <= 1.01 * dispatch.kernel.stats.memory_bytes
        and index not in previous.buffer_indices
    ]


def _emit_prefetch_kernel(kernel: Kernel, shader: Shader, weight_count: int, limits: DeviceLimits) -> Kernel:
    """Emit `shader` with a prefetch of up to `weight_count` weights, or return `kernel` if `limits` allow none."""
    binding_count = min(weight_count, limits.bindings - len(shader.bindings))
    if (
        not binding_count
        or shader.workgroup_count >= MAX_WORKGROUPS_PER_DIMENSION
        or kernel.stats.shared_bytes + 64 > limits.shared_bytes
    ):
        return kernel
    source, grid, writable = emit_shader(shader, TlbPrefetch(binding_count, MAX_PREFETCH_PAGES, TLB_PAGE_BYTES))
    return replace(kernel, source=source, grid=grid, writable=writable, prefetch_binding_count=binding_count)
