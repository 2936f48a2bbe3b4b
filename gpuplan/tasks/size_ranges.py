"""Selects the plan for an array spec's input shapes.

The first call gets an exact-shape plan. A later row count uses the plan of its range, which is compiled for the next
power of two, if padding provably leaves the outputs unchanged. Otherwise it gets an exact-shape plan too.
"""

import ast
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import NamedTuple

from gpuplan.inputs.arrays import validate_input_shapes
from gpuplan.runtime.executable_cache import CacheEntry, ExecutableCache
from gpuplan.runtime.pipeline_parallel import PipelineParallelCache
from specs.binding.binder import bind_spec, bind_symbolic, infer_sizes
from specs.checkpoints.checkpoint import Checkpoint
from specs.ir.graph import Graph, Shape
from specs.ir.row_padding import pad_rows
from specs.parser.syntax_tree import Spec
from specs.support.errors import UserError
from specs.support.integers import ceil_power_of_two

MAX_CACHED_SHAPES = 64
MIN_RANGE_ELEMENTS = 1 << 14  # of the largest input or output; launching a kernel takes longer than padding this many
MAX_RANGE_BYTES = 256 << 20  # of the largest input or output; above it, padding could exhaust the device's memory

Shapes = tuple[Shape, ...]  # of the inputs, in the spec's order
Sizes = tuple[tuple[str, int], ...]


class _Selection(NamedTuple):
    key: Hashable
    build_graph: Callable[[], Graph]
    row_count: int | None = None  # for the plan of a range


class _SymbolicGraph(NamedTuple):
    graph: Graph
    prime: int  # the placeholder value of the symbolic row count
    row_elements: int  # of the largest input or output

    def get_input_shapes(self, row_count: int) -> Shapes:
        return tuple(
            tuple(length if length % self.prime else length // self.prime * row_count for length in node.shape)
            for node in self.graph.inputs.values()
        )


class GraphSelector:
    def __init__(self, spec: Spec, checkpoint: Checkpoint | None, executable_cache: ExecutableCache) -> None:
        self._spec = spec
        self._checkpoint = checkpoint
        self._executable_cache = executable_cache
        self._first_shapes: Shapes | None = None
        # The position of each size in the shapes, as (input index, axis).
        self._size_positions = {
            name: (input_index, axis)
            for input_index, declaration in enumerate(spec.inputs.values())
            for axis, length in enumerate(declaration.shape)
            if (name := ast.unparse(length.tree)) in spec.size_names
        }
        self._row_size_name = next((name for name, (_, axis) in self._size_positions.items() if axis == 0), None)
        self._get_selection = lru_cache(MAX_CACHED_SHAPES)(self._select_graph)
        self._get_symbolic_graph = lru_cache(MAX_CACHED_SHAPES)(self._bind_symbolic_graph)
        self._get_range_selection = lru_cache(MAX_CACHED_SHAPES)(self._compile_range)

    def select_entry(self, shapes: Shapes) -> tuple[CacheEntry, int | None]:
        """Return the cache entry for `shapes`, and their row count if that entry is a range plan."""
        key, build_graph, row_count = self._get_selection(shapes)
        return self._executable_cache.get_or_compile(key, build_graph, for_array_calls=True), row_count

    def _select_graph(self, shapes: Shapes) -> _Selection:
        if self._first_shapes not in (None, shapes) and (selection := self._select_range(shapes)):
            return selection
        shapes_by_name = dict(zip(self._spec.inputs, shapes, strict=True))
        sizes = infer_sizes(self._spec, shapes_by_name)
        key, build_graph = tuple(sizes.items()), partial(bind_spec, self._spec, self._checkpoint, sizes)
        validate_input_shapes(
            self._executable_cache.get_or_compile(key, build_graph, for_array_calls=True).graph, shapes_by_name
        )
        self._first_shapes = shapes if self._first_shapes is None else self._first_shapes
        return _Selection(key, build_graph)

    def _select_range(self, shapes: Shapes) -> _Selection | None:
        """Return the range plan's selection, or None if `shapes` are invalid or need an exact-shape plan."""
        assert self._first_shapes is not None
        if not self._can_use_ranges() or list(map(len, shapes)) != list(map(len, self._first_shapes)):
            return None
        sizes = {name: shapes[index][axis] for name, (index, axis) in self._size_positions.items()}
        row_count, other_sizes = sizes.pop(str(self._row_size_name)), tuple(sizes.items())
        symbolic_graph = self._get_symbolic_graph(other_sizes)
        if not (row_count and symbolic_graph and symbolic_graph.get_input_shapes(row_count) == shapes):
            return None
        capacity = ceil_power_of_two(max(2, row_count, MIN_RANGE_ELEMENTS // symbolic_graph.row_elements))
        if 4 * capacity * symbolic_graph.row_elements > MAX_RANGE_BYTES:
            return None
        selection = self._get_range_selection(other_sizes, capacity)
        return selection and selection._replace(row_count=row_count)

    def _can_use_ranges(self) -> bool:
        """Return whether range plans are enabled.

        They are disabled for saved plans (exact sizes), memory limits (padding overhead) and pre-padded inputs.
        """
        cache, spec = self._executable_cache, self._spec
        if (
            self._row_size_name is None
            or spec.takes_text_batches
            or spec.is_classifier
            or isinstance(cache, PipelineParallelCache)
        ):
            return False
        return cache.device is not None and cache.memory_limit is None and cache.options.saved_plan is None

    def _bind_symbolic_graph(self, other_sizes: Sizes) -> _SymbolicGraph | None:
        try:
            graph, prime = bind_symbolic(self._spec, self._checkpoint, dict(other_sizes), str(self._row_size_name))
        except UserError:
            return None
        sizes = [node.size for node in (*graph.inputs.values(), *graph.outputs.values()) if node.size % prime == 0]
        return _SymbolicGraph(graph, prime, max([prime, *sizes]) // prime)

    def _compile_range(self, other_sizes: Sizes, capacity: int) -> _Selection | None:
        """Compile the range plan for up to `capacity` rows, and return its selection.

        Return None if padding could change the results, or if the padded arrays exceed the device's limits.
        """
        symbolic_graph = self._get_symbolic_graph(other_sizes)
        assert symbolic_graph
        try:
            if (graph := pad_rows(symbolic_graph.graph, symbolic_graph.prime, capacity)) is None:
                return None
            selection = _Selection((other_sizes, capacity), lambda: graph)
            self._executable_cache.get_or_compile(selection.key, selection.build_graph, for_array_calls=True)
        except UserError:
            return None
        return selection
