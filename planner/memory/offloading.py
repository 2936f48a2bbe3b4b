"""Weight offloading: keeps some of a plan's weights in host memory, so that the rest fits on the device.

A kernel that reads a small part of an offloaded weight, such as a gather, reads it from host memory (zero-copy). For
any other kernel the weight is first copied to a staging buffer, because the bus is fastest for contiguous transfers and
a matmul with many rows reads each weight many times. An integrated GPU has no bus, and reads all of them in place.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache

from planner.kernels.runtime.weight_fetch import create_fetch_kernel
from planner.plan.errors import MemoryLimitError
from planner.plan.physical_plan import Buffer, Dispatch, Kernel, Plan

# Device memory reserved for uploads and, once weights are offloaded, for the model's smaller plans.
MIN_RESERVED_BYTES = 64 << 10
MAX_RESERVED_BYTES = 64 << 20
MIN_OFFLOAD_BYTES = 64 << 10  # smaller weights do not justify a fetch dispatch
ZERO_COPY_SLOWDOWN = 1.25  # bus time of a kernel's scattered reads, relative to a contiguous copy


def offload_weights(plan: Plan, weight_keys: Collection[object]) -> Plan:
    """Return `plan` with the weight buffers whose keys are in `weight_keys` moved to host memory."""
    offloaded_indices = (
        {index for index, buffer in enumerate(plan.buffers) if buffer.key in weight_keys} if weight_keys else set()
    )
    if not offloaded_indices:
        return plan
    buffers = [
        buffer._replace(kind="host") if index in offloaded_indices else buffer
        for index, buffer in enumerate(plan.buffers)
    ]
    first_staging_index = len(buffers)
    buffers += [Buffer("scratch", size) for size in _compute_staging_sizes(plan, offloaded_indices)]
    add_bus_time, get_fetch_kernel = cache(_add_bus_time), cache(lambda size: create_fetch_kernel(size, plan.profile))
    dispatches: list[Dispatch] = []
    start_indices: list[int] = []
    for dispatch in plan.dispatches:
        start_indices.append(len(dispatches))
        staging_indices = {
            index: first_staging_index + slot
            for slot, index in enumerate(_find_fetched_weights(plan, dispatch, offloaded_indices))
        }
        dispatches += [
            Dispatch(get_fetch_kernel(buffers[index].bytes), (index, staging_index), (buffers[index].value, None))
            for index, staging_index in staging_indices.items()
        ]
        zero_copy_bytes = (plan.profile.device_type != "integrated") * sum(
            read_bytes
            for index, read_bytes in _estimate_weight_reads(plan, dispatch)
            if index in offloaded_indices and index not in staging_indices
        )
        kernel = add_bus_time(dispatch.kernel, ZERO_COPY_SLOWDOWN * zero_copy_bytes / plan.profile.link.bandwidth)
        binding_count = len(dispatch.buffer_indices) - dispatch.kernel.prefetch_binding_count
        buffer_indices = (
            *(staging_indices.get(index, index) for index in dispatch.buffer_indices[:binding_count]),
            *dispatch.buffer_indices[binding_count:],
        )
        dispatches.append(Dispatch(kernel, buffer_indices, dispatch.values))
    start_indices.append(len(dispatches))

    def remap_range(indices: range) -> range:
        """Return the new range of the dispatches at `indices`, including their fetch dispatches."""
        return range(start_indices[indices.start], start_indices[indices.stop])

    return replace(
        plan,
        buffers=tuple(buffers),
        dispatches=tuple(dispatches),
        loops=tuple(loop._replace(dispatch_indices=remap_range(loop.dispatch_indices)) for loop in plan.loops),
        fusion_groups=tuple(
            group._replace(dispatch_indices=remap_range(group.dispatch_indices)) for group in plan.fusion_groups
        ),
    )


def select_weights_to_offload(
    plan: Plan, limit_bytes: int, offloaded_keys: Collection[object] = ()
) -> frozenset[object]:
    """Return `offloaded_keys` plus the keys of the weights to offload so that `plan` fits in `limit_bytes`.

    Prefer the weights with the least transfer time per byte freed and, among equals, the smallest, which keeps the
    staging buffers small. Raise `MemoryLimitError` if offloading every candidate is not enough.
    """
    transfer_fractions: dict[int, float] = {}
    for dispatch, run_count in zip(plan.dispatches, plan.run_counts, strict=True):
        for index, read_bytes in _estimate_weight_reads(plan, dispatch):
            transfer_fractions[index] = transfer_fractions.get(index, 0) + run_count * min(
                1, ZERO_COPY_SLOWDOWN * read_bytes / plan.buffers[index].bytes
            )
    offloaded_indices = {index for index in transfer_fractions if plan.buffers[index].key in offloaded_keys}
    candidate_indices = [
        index
        for index in transfer_fractions
        if index not in offloaded_indices and plan.buffers[index].bytes >= MIN_OFFLOAD_BYTES
    ]
    candidate_indices.sort(
        key=lambda index: (round(transfer_fractions[index], 2), plan.buffers[index].bytes), reverse=True
    )
    device_bytes = plan.device_bytes - sum(plan.buffers[index].bytes for index in offloaded_indices)
    reserved_bytes = MIN_RESERVED_BYTES + min(MAX_RESERVED_BYTES, max(0, limit_bytes) // 50)
    device_bytes += reserved_bytes
    while (
        device_bytes > limit_bytes or device_bytes + sum(_compute_staging_sizes(plan, offloaded_indices)) > limit_bytes
    ):
        if not candidate_indices:
            memory_usage = offload_weights(
                plan, {plan.buffers[index].key for index in offloaded_indices}
            ).get_memory_usage()
            raise MemoryLimitError(
                {**memory_usage, "scratch": memory_usage["scratch"] + reserved_bytes}, max(0, limit_bytes)
            )
        offloaded_indices.add(index := candidate_indices.pop())
        device_bytes -= plan.buffers[index].bytes
    return frozenset([*offloaded_keys, *(plan.buffers[index].key for index in offloaded_indices)])


def fit_to_memory_limit(plan: Plan, limit_bytes: int | None, offloaded_keys: Collection[object] = ()) -> Plan:
    """Return `plan` with `offloaded_keys` offloaded, and as many more weights as `limit_bytes` requires."""
    current_plan = offload_weights(plan, offloaded_keys)
    if limit_bytes is None or current_plan.device_bytes + MIN_RESERVED_BYTES <= limit_bytes:
        return current_plan
    return offload_weights(plan, select_weights_to_offload(plan, limit_bytes, offloaded_keys))


def _estimate_weight_reads(plan: Plan, dispatch: Dispatch) -> Iterator[tuple[int, float]]:
    """Yield the buffer index of each weight of `dispatch`, with the bytes that its kernel reads from it."""
    buffer_indices = dispatch.buffer_indices[: len(dispatch.buffer_indices) - dispatch.kernel.prefetch_binding_count]
    sizes = {index: plan.buffers[index].bytes for index in buffer_indices if plan.buffers[index].kind == "weights"}
    stats = dispatch.kernel.stats
    for index, size in sizes.items():
        yield index, size * min(1, stats.memory_bytes / sum(sizes.values())) * stats.weight_read_count


def _find_fetched_weights(plan: Plan, dispatch: Dispatch, offloaded_indices: Collection[int]) -> list[int]:
    """Return the indices of the offloaded buffers that are copied before `dispatch`, by descending size."""
    if plan.profile.device_type == "integrated":
        return []
    fetched_indices = [
        index
        for index, read_bytes in _estimate_weight_reads(plan, dispatch)
        if index in offloaded_indices and ZERO_COPY_SLOWDOWN * read_bytes > plan.buffers[index].bytes
    ]
    return sorted(fetched_indices, key=lambda index: -plan.buffers[index].bytes)


def _compute_staging_sizes(plan: Plan, offloaded_indices: Collection[int]) -> list[int]:
    """Return the size in bytes of each staging buffer. All dispatches share these buffers."""
    sizes: dict[int, int] = {}
    for dispatch in plan.dispatches:
        for slot, index in enumerate(_find_fetched_weights(plan, dispatch, offloaded_indices)):
            sizes[slot] = max(sizes.get(slot, 0), plan.buffers[index].bytes)
    return list(sizes.values())


def _add_bus_time(kernel: Kernel, bus_us: float) -> Kernel:
    """Return `kernel` with an estimate that includes `bus_us` of zero-copy reads."""
    estimate = kernel.estimate
    bus_bound_estimate = estimate._replace(
        total_us=max(estimate.total_us, estimate.launch_us + bus_us), memory_us=max(estimate.memory_us, bus_us)
    )
    return replace(kernel, estimate=bus_bound_estimate) if bus_us else kernel
