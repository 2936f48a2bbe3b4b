"""Accounts for the device memory of a model's executables, and offloads weights to stay within a limit."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from weakref import WeakSet

from executors.runtime.bindings import BufferMap
from executors.runtime.executable import Executable
from executors.runtime.session import Session
from executors.webgpu.device import Gpu
from gpuplan.support.console import log_message
from planner.memory.offloading import (
    MIN_RESERVED_BYTES,
    fit_to_memory_limit,
    offload_weights,
    select_weights_to_offload,
)
from planner.plan.physical_plan import Buffer, BufferKind, Plan
from specs.support.errors import OutOfMemoryError
from specs.support.formatting import format_bytes
from specs.support.integers import ceil_div

OOM_BACKOFF_FACTOR = 0.9  # after a failed allocation, the limit becomes this fraction of the allocated bytes
MAX_PROBE_RESERVE_BYTES = 512 << 20  # left free for the scratch buffers of later plans
MIN_PROBE_BLOCK_COUNT = 16


class MemoryManager:
    def __init__(self, limit: int | None) -> None:
        self.limit = limit  # in bytes
        self.offloaded_keys: frozenset[object] = frozenset()  # of the weights in host memory
        self._executables: WeakSet[Executable] = WeakSet()  # includes evicted ones that a caller still references

    def track_executable(self, executable: Executable) -> None:
        self._executables.add(executable)

    def get_memory_usage(self) -> Counter[BufferKind]:
        """Return the bytes of all live executables by buffer kind, counting shared buffers once."""
        bytes_by_kind: Counter[BufferKind] = Counter()
        for buffer in self._get_live_allocations().values():
            bytes_by_kind[buffer.kind] += buffer.bytes
        return bytes_by_kind

    def preview_offloading(self, plan: Plan) -> Plan:
        """Return `plan` with the offloading that it would run with, without allocating anything."""
        return fit_to_memory_limit(plan, self.limit, self.offloaded_keys)

    def reduce_limit(self, error: OutOfMemoryError) -> None:
        """Set the limit below the bytes that were allocated when `error` occurred."""
        self.limit = int(OOM_BACKOFF_FACTOR * min(error.allocated_bytes, self.limit or math.inf))
        log_message(f"{error}; replanning with a memory limit of {format_bytes(self.limit)}.")

    def offload_weights(self, keys: frozenset[object], session: Session | None) -> None:
        """Keep the weights with `keys` in host memory from now on, and evict their device buffers from `session`."""
        if session:
            session.evict_weights(keys - self.offloaded_keys)
        self.offloaded_keys |= keys

    def fit_plan(
        self, plan: Plan, session: Session, evict_executable: Callable[[], bool], *, shares_scratch: bool = True
    ) -> Plan:
        """Free memory until `plan` fits in `session`, and return it with its weights offloaded.

        Call `evict_executable` until it returns False, and only then offload more weights.
        """
        fitted_plan = offload_weights(plan, self.offloaded_keys)
        if self.limit is None:
            return fitted_plan
        has_collected_garbage = False
        while True:
            required_bytes = self._get_required_bytes(fitted_plan, session, shares_scratch)
            if required_bytes + MIN_RESERVED_BYTES <= self.limit:
                break
            if evict_executable():
                continue
            if self._executables and not has_collected_garbage:
                gc.collect()  # a reference cycle, such as a traceback's, may hold an evicted executable
                has_collected_garbage = True
                continue
            plan_limit = self.limit - (required_bytes - fitted_plan.device_bytes)
            self.offload_weights(select_weights_to_offload(plan, plan_limit, self.offloaded_keys), session)
            fitted_plan = offload_weights(plan, self.offloaded_keys)
        loaded_keys = session.persistent_bytes.keys()
        new_host_bytes = sum(
            buffer.bytes for buffer in fitted_plan.buffers if buffer.kind == "host" and buffer.key not in loaded_keys
        )
        if new_host_bytes:
            log_message(
                f"Offloading {format_bytes(new_host_bytes)} of weights to host memory, which is slower to read."
            )
        session.upload_budget_bytes = self.limit - required_bytes
        return fitted_plan

    def measure_free_bytes(self, plans: Iterable[Plan], session: Session, max_bytes: int) -> int:
        """Return the device bytes, up to `max_bytes`, that can be allocated so that each of `plans` can still run."""
        if self.limit is None:
            return _probe_free_bytes(session.gpu, max_bytes)
        required_bytes = max(
            (self._get_required_bytes(offload_weights(plan, self.offloaded_keys), session, True) for plan in plans),
            default=0,
        )
        return min(max_bytes, self.limit - MIN_RESERVED_BYTES - required_bytes)

    def _get_required_bytes(self, plan: Plan, session: Session, shares_scratch: bool) -> int:
        """Return the device bytes that would be allocated after creating an executable for `plan`."""
        bytes_by_key = {key: size for key, size in session.persistent_bytes.items() if key not in self.offloaded_keys}
        reusable_buffers = session.scratch_pool.find_reusable_buffers(plan) if shares_scratch else {}
        for allocations in (_get_allocations(plan, reusable_buffers, None), self._get_live_allocations()):
            bytes_by_key |= {key: buffer.bytes for key, buffer in allocations.items() if buffer.kind != "host"}
        return sum(bytes_by_key.values())

    def _get_live_allocations(self) -> dict[object, Buffer]:
        allocations: dict[object, Buffer] = {}
        for executable in self._executables:
            allocations |= _get_allocations(executable.plan, executable.fixed_buffers, id(executable))
        return allocations


def _probe_free_bytes(gpu: Gpu, max_bytes: int) -> int:
    """Return the bytes, up to `max_bytes`, that `gpu` can allocate besides a reserve. wgpu reports no memory size."""
    reserved_bytes = min(MAX_PROBE_RESERVE_BYTES, int((1 - OOM_BACKOFF_FACTOR) * gpu.allocated_bytes))
    block_bytes = min(gpu.limits.binding_bytes, ceil_div(max_bytes + reserved_bytes, MIN_PROBE_BLOCK_COUNT))
    blocks: list[object] = []
    with suppress(OutOfMemoryError):
        while len(blocks) * block_bytes < max_bytes + reserved_bytes:
            blocks.append(gpu.create_buffer(block_bytes))
    free_bytes = len(blocks) * block_bytes - reserved_bytes
    blocks.clear()  # the error's traceback keeps this frame alive
    return min(max_bytes, free_bytes)


def _get_allocations(plan: Plan, device_buffers: BufferMap, owner_id: int | None) -> dict[object, Buffer]:
    """Return the buffers of `plan` under keys that are equal across plans exactly when the memory is shared."""
    allocations: dict[object, Buffer] = {}
    for index, buffer in enumerate(plan.buffers):
        if buffer.kind == "scratch" and index in device_buffers:
            allocations[device_buffers[index]] = buffer._replace(bytes=device_buffers[index].size)
        elif buffer.kind == "state" and index in device_buffers:  # a page pool may have grown
            allocations[buffer.key] = buffer._replace(bytes=device_buffers[index].size)
        else:
            allocations[buffer.key or (owner_id, index)] = buffer
    return allocations
