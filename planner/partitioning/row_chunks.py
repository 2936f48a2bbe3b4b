"""Splits arrays that exceed the device's limits into chunks of rows, if the graph's rows are independent."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from planner.plan.errors import BufferTooLargeError
from specs.ir.axis_rules import get_leading_axis
from specs.ir.graph import Graph, Node, transform_graph
from specs.ir.row_analysis import RowAnalysis
from specs.support.integers import get_balanced_chunk_size

NamedArrays = Mapping[str, np.ndarray[Any, Any]]
T = TypeVar("T")


class RowChunks(NamedTuple):
    full_graph: Graph
    chunk_graph: Graph  # computes one chunk
    total_rows: int
    chunk_rows: int

    def get_start_rows(self) -> list[int]:
        """Return the first row of each chunk. The last chunk overlaps the previous one, so that one plan serves all."""
        return [*range(0, self.total_rows - self.chunk_rows, self.chunk_rows), self.total_rows - self.chunk_rows]

    def __str__(self) -> str:
        return f"each of {len(self.get_start_rows())} batches of {self.chunk_rows:,} rows"

    def slice_inputs(self, inputs: NamedArrays, start_row: int = 0) -> NamedArrays:
        return {
            name: inputs[name][row_slice]
            for name, row_slice in self._get_row_slices(self.full_graph.inputs, self.chunk_graph.inputs, start_row)
        }

    def run_chunks(
        self, inputs: NamedArrays, run_chunk: Callable[[NamedArrays], NamedArrays]
    ) -> dict[str, np.ndarray[Any, Any]]:
        """Call `run_chunk` on each chunk of `inputs`, and return the outputs of the full graph."""
        results: dict[str, np.ndarray[Any, Any]] = {}
        for start_row in self.get_start_rows():
            outputs = run_chunk(self.slice_inputs(inputs, start_row))
            for name, row_slice in self._get_row_slices(self.full_graph.outputs, self.chunk_graph.outputs, start_row):
                if name not in results:
                    results[name] = np.empty(self.full_graph.outputs[name].shape, outputs[name].dtype)
                results[name][row_slice] = outputs[name]
        return results

    def _get_row_slices(
        self, full_nodes: Mapping[str, Node], chunk_nodes: Mapping[str, Node], start_row: int
    ) -> Iterator[tuple[str, Any]]:
        """Yield each name of `chunk_nodes` with its slice for the chunk at `start_row`, or `...` if it has no rows."""
        for name, node in chunk_nodes.items():
            if node is full_nodes[name]:
                yield name, ...
            else:
                first_row = start_row * node.shape[0] // self.chunk_rows
                yield name, slice(first_row, first_row + node.shape[0])


def compile_with_row_chunks(graph: Graph, compile_function: Callable[[Graph], T]) -> tuple[T, RowChunks | None]:
    """Return the result of `compile_function` for `graph`, and None.

    If a buffer is too large, return its result for the largest row chunk that fits, and the `RowChunks`.
    """
    try:
        return compile_function(graph), None
    except BufferTooLargeError as error:
        if graph.dynamic_rows:
            raise
        for total_rows in sorted({node.shape[0] for node in graph.inputs.values() if node.shape}, reverse=True):
            chunk_rows, size_ratio = total_rows, error.size_ratio
            while chunk_rows > 1:
                chunk_rows = min(
                    chunk_rows - 1, get_balanced_chunk_size(total_rows, max(1, int(chunk_rows / size_ratio)))
                )
                if (chunk_graph := build_chunk_graph(graph, total_rows, chunk_rows)) is None:
                    break
                try:
                    return compile_function(chunk_graph), RowChunks(graph, chunk_graph, total_rows, chunk_rows)
                except BufferTooLargeError as chunk_error:
                    if chunk_error.size_ratio == size_ratio:
                        break  # the oversized buffer does not depend on the row count
                    size_ratio = chunk_error.size_ratio
        raise


def build_chunk_graph(graph: Graph, total_rows: int, chunk_rows: int) -> Graph | None:
    """Return the graph for any `chunk_rows` consecutive rows out of `total_rows`.

    Return None if a row depends on another row or on its own index.
    """
    results = [(node, get_leading_axis(node, total_rows)) for node in graph.outputs.values()]
    analysis = RowAnalysis(results, total_rows)
    row_nodes = {node for node in analysis.nodes if node in analysis.row_axes}
    if graph.state_updates or not row_nodes or analysis.mixing_nodes or analysis.positional_nodes:
        return None
    if not all(map(analysis.has_leading_rows, row_nodes)):
        return None
    if not all(get_leading_axis(node, total_rows) for node in graph.inputs.values() if node in row_nodes):
        return None

    def resize_row_axis(node: Node, original: Node) -> Node:
        if not (row_axis := analysis.get_row_axis(original)):
            return node
        shape = (*node.shape[: row_axis.axis], row_axis.run_length * chunk_rows, *node.shape[row_axis.axis + 1 :])
        return node.with_args(node.args, shape)

    return transform_graph(graph, resize_row_axis)
