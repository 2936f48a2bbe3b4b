"""Compiles a model's graphs for one device, and keeps the executables in an LRU cache."""

import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from executors.interface import ExecutableProtocol, PageStorage
from executors.locking import synchronized_cached_property
from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from executors.reference.page_storage import ReferencePageStorage
from executors.runtime.executable import Executable
from executors.runtime.page_storage import DevicePageStorage
from executors.runtime.session import Session
from gpuplan.runtime.devices import Device, open_device
from gpuplan.runtime.memory_manager import MemoryManager
from gpuplan.runtime.plan_cache import load_or_compile_plan
from gpuplan.support.console import log_message, show_loading_progress, show_status
from planner.compiler import CompileOptions
from planner.memory.page_pools import PageCounts, resize_page_pools
from planner.partitioning.row_chunks import RowChunks, compile_with_row_chunks
from planner.plan.physical_plan import BufferKind, Plan
from specs.ir.attributes import CacheKind
from specs.ir.graph import Graph
from specs.support.errors import OutOfMemoryError, UserError

MAX_CACHED_EXECUTABLES = 16

EntryKey = tuple[Hashable, int]  # a graph's key and a KV length


class CacheEntry(NamedTuple):
    executable: ExecutableProtocol
    graph: Graph
    plan: Plan | None  # None on NumPy and for pipeline parallelism
    row_chunks: RowChunks | None = None  # set if `executable` computes one chunk of the rows of `graph` per run

    @property
    def device_executable(self) -> Executable:
        """The executable of an entry that has a plan."""
        assert isinstance(self.executable, Executable)
        return self.executable


class CompileRequest(NamedTuple):
    """The arguments of `ExecutableCache.get_or_compile`."""

    graph_key: Hashable
    build_graph: Callable[[], Graph]
    kv_length: int
    purpose: str
    for_array_calls: bool
    show_progress: bool


class _CompiledGraph(NamedTuple):
    """All that an executable needs besides buffers, so that recreating an evicted one neither plans nor compiles."""

    graph: Graph
    plan: Plan | None  # before offloading; None on NumPy
    row_chunks: RowChunks | None = None
    pipelines: Sequence[object] = ()  # referenced so that the device keeps them


class ExecutableCache:
    def __init__(self, device: Device | str | int | None, options: CompileOptions, memory_limit: int | None) -> None:
        self.options = options
        self.max_entry_count = MAX_CACHED_EXECUTABLES
        self.retains_plans = False  # if True, a plan outlives its executable
        self.page_counts: PageCounts = {}  # replaces the pool sizes of each graph
        self.memory_manager = MemoryManager(memory_limit)
        self._device_selector = device
        self._weight_owner: ExecutableCache | None = None
        self._entries: dict[EntryKey, CacheEntry] = {}  # least recently used first
        self._compiled_graphs: dict[EntryKey, _CompiledGraph] = {}
        self._interpreter = ReferenceInterpreter()
        self._reference_storage = ReferencePageStorage(self._interpreter)

    @synchronized_cached_property
    def device(self) -> Device | None:
        """The device, or None for NumPy. It is opened lazily, because planning for a profile needs none."""
        if self._weight_owner:
            return self._weight_owner.device
        selector = self._device_selector
        return selector if isinstance(selector, Device) else open_device(selector)

    def require_device(self, purpose: str) -> Device:
        if self.device is None:
            raise UserError(f"{purpose} needs a GPU adapter, and NumPy has no plan; see `gpuplan devices`")
        return self.device

    @synchronized_cached_property
    def session(self) -> Session:
        if self._weight_owner:
            return self._weight_owner.session.copy_without_state()
        return Session(self.require_device("running a plan").gpu, show_loading_progress)

    @synchronized_cached_property
    def page_storage(self) -> PageStorage:
        return DevicePageStorage(self.session) if self.device else self._reference_storage

    @property
    def device_caches(self) -> Sequence["ExecutableCache"]:
        """The single-device cache of each device that the model may use."""
        return [self]

    @property
    def stage_caches(self) -> Sequence["ExecutableCache"]:
        """The single-device caches that hold the model's pipeline stages, in order."""
        return [self]

    @property
    def split_points(self) -> Sequence[str]:
        """The names of the values at which a graph is split into pipeline stages."""
        return ()

    @property
    def memory_limit(self) -> int | None:
        """The current limit in bytes. A failed allocation lowers it."""
        return self.memory_manager.limit

    def get_or_compile(
        self,
        graph_key: Hashable,
        build_graph: Callable[[], Graph],
        kv_length: int = 0,
        purpose: str = "",
        *,
        for_array_calls: bool = False,
        show_progress: bool = False,
    ) -> CacheEntry:
        """Return the entry for `graph_key` and `kv_length`, compiling `build_graph()` on a miss.

        `purpose` names the graph in messages. With `for_array_calls`, oversized arrays are split into row chunks, and
        input and output buffers are not preallocated.
        """
        return self.get_entry(
            CompileRequest(graph_key, build_graph, kv_length, purpose, for_array_calls, show_progress)
        )

    def get_entry(self, request: CompileRequest) -> CacheEntry:
        key = (request.graph_key, request.kv_length)
        entry = self._entries.pop(key, None)
        if entry is None:
            if len(self._entries) >= self.max_entry_count:
                self._evict_oldest_entry()
            self.compile_without_buffers(request)
            entry = self._create_entry(self._compiled_graphs[key], request.for_array_calls)
        self._entries[key] = entry
        return entry

    def compile_without_buffers(self, request: CompileRequest) -> Plan | None:
        """Return the plan of `request`, with its shaders compiled, or None on NumPy."""
        key = (request.graph_key, request.kv_length)
        if key not in self._compiled_graphs:
            self._store_compiled_graph(key, self._compile_graph(request), request.purpose)
        return self._compiled_graphs[key].plan

    def has_free_memory(self, byte_count: int) -> bool:
        return self.memory_manager.measure_free_bytes((), self.session, byte_count) >= byte_count

    def add_plans(self, graph_key: Hashable, kv_length: int, purpose: str, stage_plans: Sequence[Plan]) -> None:
        """Store the plan of each pipeline stage of a graph, without allocating its buffers."""
        (plan,) = stage_plans
        compiled_graph = _CompiledGraph(plan.graph, plan, None, self._compile_shaders(plan))
        self._store_compiled_graph((graph_key, kv_length), compiled_graph, purpose)

    def get_estimated_us(self, graph_key: Hashable, kv_length: int = 0) -> float | None:
        """Return the estimated time of one run of the stored plan, or None if there is none."""
        compiled_graph = self._compiled_graphs.get((graph_key, kv_length))
        return compiled_graph.plan.estimated_us if compiled_graph and compiled_graph.plan else None

    def get_max_page_count(self, kind: CacheKind) -> int | None:
        """Return the page count at which a buffer of the pool reaches the device's binding limit, if it has one."""
        part_sizes = self.page_storage.get_part_sizes(kind)
        if not (self.device and part_sizes):
            return None
        return self.device.profile.limits.binding_bytes // max(part_sizes) - 1  # one page is for the padding slot

    def count_affordable_pages(self, kind: CacheKind, page_count: int) -> int:
        """Return the size, up to `page_count`, to which the free device memory lets the pool grow."""
        part_sizes, current_count = self.page_storage.get_part_sizes(kind), self.page_counts[kind]
        if not (self.device and part_sizes and page_count > current_count):
            return page_count
        plans = (
            resize_page_pools(compiled_graph.plan, self.page_counts)
            for compiled_graph in self._compiled_graphs.values()
            if compiled_graph.plan
        )
        copy_bytes = max(part_sizes) * (current_count + 1)  # one buffer exists twice while it is copied
        required_bytes = copy_bytes + sum(part_sizes) * (page_count - current_count)
        free_bytes = self.memory_manager.measure_free_bytes(plans, self.session, required_bytes)
        return current_count + max(0, free_bytes - copy_bytes) // sum(part_sizes)

    def grow_page_pool(self, kind: CacheKind, page_count: int) -> None:
        self.page_storage.grow_pool(kind, page_count)
        if self.device:
            added_count = page_count - self.page_counts[kind]
            self.session.upload_budget_bytes -= added_count * sum(self.page_storage.get_part_sizes(kind))
        self.page_counts = {**self.page_counts, kind: page_count}

    def create_sibling(self) -> "ExecutableCache":
        """Return a cache for another entry point of the model, which shares only its device and its weights."""
        if self.memory_limit is not None:
            raise UserError("a spec's other entry points cannot run under a memory limit")
        sibling = ExecutableCache(None, replace(self.options, hints=(), saved_plan=None), None)
        sibling._weight_owner = self
        return sibling

    def create_isolated_executable(self, plan: Plan) -> Executable:
        """Return an uncached executable that shares only weights, so its state and scratch values are private."""
        fitted_plan = self.memory_manager.fit_plan(plan, self.session, self._evict_oldest_entry, shares_scratch=False)
        return self._create_executable(self.session.copy_without_state(), fitted_plan)

    def offload_weights(self, keys: frozenset[object]) -> None:
        """Offload the weights with `keys` to host memory, and drop the executables if any was on the device."""
        if not keys <= self.memory_manager.offloaded_keys:
            self._entries.clear()
            self.memory_manager.offload_weights(keys, self._get_open_session())

    def preview_offloading(self, plan: Plan) -> Plan:
        return self.memory_manager.preview_offloading(plan)

    def get_memory_usage(self) -> Counter[BufferKind]:
        return self.memory_manager.get_memory_usage()

    def discard_graph(self, graph_key: Hashable) -> None:
        """Drop the executable and the plan of a graph that has no KV length, if they exist."""
        self._entries.pop((graph_key, 0), None)
        self._compiled_graphs.pop((graph_key, 0), None)

    def clear_executables(self) -> None:
        """Drop the executables and their plans."""
        self._entries.clear()
        self._compiled_graphs.clear()

    def set_page_counts(self, page_counts: PageCounts) -> None:
        """Set the pool sizes of later executables. No state may exist."""
        self.page_counts = page_counts

    def clear_state(self) -> None:
        """Drop the state buffers and the executables, but keep the plans."""
        self._entries.clear()
        self._interpreter.state.clear()
        if session := self._get_open_session():
            session.clear_state()

    def _get_open_session(self) -> Session | None:
        """Return the session if it exists, without opening the device."""
        return self.session if "session" in vars(self) else None

    def _evict_oldest_entry(self) -> bool:
        """Evict the least recently used entry. Return False if the cache is empty."""
        if not self._entries:
            return False
        del self._entries[next(iter(self._entries))]
        return True

    def _compile_graph(self, request: CompileRequest) -> _CompiledGraph:
        graph = request.build_graph()
        device, options = self.device, replace(self.options, kv_length=request.kv_length)
        if device is None:
            return _CompiledGraph(graph, None)

        def compile_plan(graph: Graph) -> Plan:
            return device.compile_plan(partial(load_or_compile_plan, graph, options=options))

        with show_status(f"Planning and compiling {request.purpose}") if request.show_progress else nullcontext():
            plan, row_chunks = (
                compile_with_row_chunks(graph, compile_plan) if request.for_array_calls else (compile_plan(graph), None)
            )
        return _CompiledGraph(graph, plan, row_chunks, self._compile_shaders(plan))

    def _compile_shaders(self, plan: Plan) -> Sequence[object]:
        return self.session.gpu.compile_shaders(dispatch.kernel.pipeline_key for dispatch in plan.dispatches)

    def _store_compiled_graph(self, key: EntryKey, compiled_graph: _CompiledGraph, purpose: str) -> None:
        for hint, rejection_reason in compiled_graph.plan.hint_reports if compiled_graph.plan else ():
            if rejection_reason:
                log_message(f"Not following {hint}{f' in {purpose}' if purpose else ''}: {rejection_reason}")
        if not self.retains_plans:
            self._compiled_graphs = {cached_key: self._compiled_graphs[cached_key] for cached_key in self._entries}
        self._compiled_graphs[key] = compiled_graph

    def _create_entry(self, compiled_graph: _CompiledGraph, for_array_calls: bool) -> CacheEntry:
        graph, plan, row_chunks, _ = compiled_graph
        if plan is None:
            self._reference_storage.allocate_state(graph, self.page_counts)
            return CacheEntry(ReferenceExecutable(self._interpreter, graph), graph, None)
        plan = resize_page_pools(plan, self.page_counts)
        while True:
            fitted_plan = self.memory_manager.fit_plan(plan, self.session, self._evict_oldest_entry)
            try:
                executable = self._create_executable(self.session, fitted_plan, for_array_calls)
                return CacheEntry(executable, graph, fitted_plan, row_chunks)
            except OutOfMemoryError as error:
                traceback.clear_frames(error.__traceback__)  # they refer to the buffers allocated so far
                self.memory_manager.reduce_limit(error)

    def _create_executable(self, session: Session, plan: Plan, for_array_calls: bool = False) -> Executable:
        executable = session.create_executable(plan)
        if not for_array_calls:
            executable.allocate_resident_buffers()
        self.memory_manager.track_executable(executable)
        return executable
