"""Pipeline parallelism: runs a model's graphs on several devices, with one stage per device."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cost_models.profile import Profile
from executors.interface import Array, RunFuture
from executors.locking import synchronized_cached_property
from gpuplan.runtime.buckets import get_kv_length_bucket
from gpuplan.runtime.devices import Device
from gpuplan.runtime.executable_cache import CacheEntry, CompileRequest, ExecutableCache
from gpuplan.runtime.plan_cache import load_or_compile_plan
from gpuplan.support.console import log_message
from planner import compiler
from planner.compiler import CompileOptions
from planner.memory.page_pools import PageCounts
from planner.partitioning.pipeline_parallel import DeviceBudget, PlacementDecision, choose_placement, split_graph
from planner.plan.physical_plan import Plan
from specs.ir.graph import Graph
from specs.support.errors import UserError


class PipelineParallelExecutable:
    """Runs the stages sequentially, and passes each stage's outputs to the next through the host."""

    def __init__(self, stages: Sequence[CacheEntry]) -> None:
        self._stages = stages

    def submit(self, inputs: Mapping[str, Array], feed: Mapping[str, tuple[Any, str]] | None = None) -> RunFuture:
        values = {
            **inputs,
            **{name: future.result()[output_name] for name, (future, output_name) in (feed or {}).items()},
        }
        for stage in self._stages[:-1]:
            values |= stage.executable.submit(values).result()
        return self._stages[-1].executable.submit(values)


class PipelineParallelCache(ExecutableCache):
    """Splits all graphs of a model at the same points, because weights and state never move between devices."""

    def __init__(
        self, devices: Sequence[Device | str | int | None], options: CompileOptions, memory_limits: Sequence[int | None]
    ) -> None:
        super().__init__(None, options, None)
        self._device_caches = [
            ExecutableCache(device, options, memory_limit)
            for device, memory_limit in zip(devices, memory_limits, strict=True)
        ]
        # Builds the graph that the split points are chosen for. The default is the first graph that is compiled.
        self.representative_graph_factory: Callable[[], Graph] | None = None
        self._decision: PlacementDecision | None = None
        self._graphs: dict[Hashable, tuple[Graph, list[Graph]]] = {}  # LRU of (graph, stage graphs)

    @property
    def device_caches(self) -> Sequence[ExecutableCache]:
        return self._device_caches

    @synchronized_cached_property
    def profiles(self) -> list[Profile]:
        devices = [cache.require_device("pipeline parallelism") for cache in self.device_caches]
        if len({device.gpu for device in devices}) < len(devices):
            raise UserError(
                "duplicate device in --device; use distinct ones from `gpuplan devices`, as in --device 0,1"
            )
        return [device.profile for device in devices]

    @property
    def device(self) -> Device | None:
        return self.device_caches[self._decision.placement.device_indices[0] if self._decision else 0].device

    def require_device(self, purpose: str) -> Device:
        raise UserError(f"{purpose} works on one device at a time; name one with --device")

    def choose_placement(self, graph: Graph, profiles: Sequence[Profile]) -> PlacementDecision:
        budgets = [
            DeviceBudget(profile, cache.memory_limit)
            for profile, cache in zip(profiles, self.device_caches, strict=True)
        ]
        representative_graph = self.representative_graph_factory() if self.representative_graph_factory else graph
        options = replace(self.options, kv_length=get_kv_length_bucket(0))
        unsplit_plans = [compiler.compile_graph(representative_graph, profile, options) for profile in profiles]
        return choose_placement(
            representative_graph, budgets, unsplit_plans, partial(load_or_compile_plan, options=options)
        )

    @property
    def stage_caches(self) -> Sequence[ExecutableCache]:
        """Empty until the first graph is compiled."""
        return (
            [self.device_caches[index] for index in self._decision.placement.device_indices] if self._decision else []
        )

    @property
    def split_points(self) -> Sequence[str]:
        return self._decision.placement.split_points if self._decision else ()

    def get_entry(self, request: CompileRequest) -> CacheEntry:
        if self._decision is None:
            self._decision = self.choose_placement(request.build_graph(), self.profiles)
            if not self.split_points:
                device_name = self.profiles[self._decision.placement.device_indices[0]].name
                log_message(f"{device_name} is faster alone, so pipeline parallelism is not used.")
            for cache in self.stage_caches:
                cache.retains_plans = self.retains_plans
        stage_caches = self.stage_caches
        for cache in stage_caches:
            cache.max_entry_count = self.max_entry_count
        if not self.split_points:
            return stage_caches[0].get_entry(request)
        if (graphs := self._graphs.pop(request.graph_key, None)) is None:
            graph = request.build_graph()
            graphs = graph, split_graph(graph, self.split_points)
            if len(self._graphs) >= self.max_entry_count and not self.retains_plans:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[request.graph_key] = graph, stages = graphs
        entries = [
            cache.get_entry(request._replace(build_graph=partial(stages.__getitem__, index), for_array_calls=False))
            for index, cache in enumerate(stage_caches[-len(stages) :])
        ]
        return CacheEntry(PipelineParallelExecutable(entries), graph, None)

    def add_plans(self, graph_key: Hashable, kv_length: int, purpose: str, stage_plans: Sequence[Plan]) -> None:
        self._graphs.setdefault(graph_key, (stage_plans[-1].graph, [plan.graph for plan in stage_plans]))
        for cache, plan in zip(self.stage_caches[-len(stage_plans) :], stage_plans, strict=True):
            cache.add_plans(graph_key, kv_length, purpose, [plan])

    def get_estimated_us(self, graph_key: Hashable, kv_length: int = 0) -> float | None:
        times_us = [cache.get_estimated_us(graph_key, kv_length) for cache in self.stage_caches]
        return sum(filter(None, times_us)) if times_us and times_us[-1] is not None else None

    def clear_executables(self) -> None:
        self._graphs.clear()
        for cache in self.device_caches:
            cache.clear_executables()

    def set_page_counts(self, page_counts: PageCounts) -> None:
        self.page_counts = page_counts
        for cache in self.device_caches:
            cache.set_page_counts(page_counts)

    def clear_state(self) -> None:
        for cache in self.device_caches:
            cache.clear_state()
