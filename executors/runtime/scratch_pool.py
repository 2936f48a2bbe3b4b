"""Shares scratch buffers among the executables of a session.

Runs are recorded one at a time and execute in order on one queue, and a run writes each scratch value before it reads
it. No kernel may rely on a scratch buffer's initial contents.
"""

from bisect import bisect_left
from weakref import WeakSet

import wgpu

from executors.webgpu.device import Gpu
from planner.plan.physical_plan import Plan

# maximum ratio of a shared buffer's size to the requested size, so that small plans do not keep large buffers alive
MAX_SHARED_SIZE_RATIO = 16


def find_shareable_buffers(plan: Plan) -> list[int]:
    """Return the indices of the buffers of `plan` whose contents are dead after a run, by descending size."""
    private_indices = {*plan.outputs.values(), plan.status_buffer_index}
    indices = [
        index for index, buffer in enumerate(plan.buffers) if buffer.kind == "scratch" and index not in private_indices
    ]
    return sorted(indices, key=lambda index: -plan.buffers[index].bytes)


class ScratchPool:
    """Holds weak references, so a buffer is freed with the last executable that uses it.

    Plans share whole buffers, not ranges of an arena: wgpu rejects a dispatch that binds one buffer both as read-only
    and as writable. Buffers never grow, so plans share the most when the largest is created first.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._buffers: WeakSet[wgpu.GPUBuffer] = WeakSet()

    def find_reusable_buffers(self, plan: Plan) -> dict[int, wgpu.GPUBuffer]:
        """Return a best-fit assignment of distinct pooled buffers to the scratch buffers of `plan`, by buffer index."""
        candidates = sorted(self._buffers, key=lambda buffer: buffer.size)
        reusable_buffers = {}
        for index in find_shareable_buffers(plan):
            size_bytes = plan.buffers[index].bytes
            candidate_index = bisect_left(candidates, size_bytes, key=lambda buffer: buffer.size)
            if (
                candidate_index < len(candidates)
                and candidates[candidate_index].size <= MAX_SHARED_SIZE_RATIO * size_bytes
            ):
                reusable_buffers[index] = candidates.pop(candidate_index)
        return reusable_buffers

    def allocate_buffers(self, plan: Plan) -> dict[int, wgpu.GPUBuffer]:
        """Return all shareable buffers of `plan` by buffer index, creating those that the pool lacks."""
        buffers = self.find_reusable_buffers(plan)
        for index in find_shareable_buffers(plan):
            if index not in buffers:
                buffers[index] = self._gpu.create_buffer(plan.buffers[index].bytes)
        self._buffers.update(buffers.values())
        return buffers
