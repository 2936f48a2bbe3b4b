"""Lays out the dataflow graph: one line of text per value, with its edges routed in lanes on the left.

Clusters are stacked vertically in execution order, so no edge crosses a label.
"""

from typing import NamedTuple

from planner.explain.dataflow import DataflowGraph, DataflowValue, KernelCluster

CHARACTER_WIDTH = 7.3  # pixels, in the page's 12px monospace
LINE_HEIGHT = 18
VALUE_HEIGHT = 28  # the height of a value with at most one line of weights
HEADER_HEIGHT = 30
CLUSTER_GAP = 10
LANE_WIDTH = 16
CORNER_RADIUS = 7
MAX_LABEL_LENGTH = 44
WEIGHTS_PER_LINE = 2
MIN_DIAGRAM_WIDTH = 1070  # the page's own width, at which the text is not scaled


class ValueLayout(NamedTuple):
    value: DataflowValue
    y: int
    texts: list[tuple[str, str, float, int]]  # the style, the text, x and y


class ClusterLayout(NamedTuple):
    cluster: KernelCluster
    y: int
    height: int
    values: list[ValueLayout]


class EdgeLayout(NamedTuple):
    path: str
    lane: int
    is_back_edge: bool  # leads to a later run of a preceding kernel
    label: str


class Diagram(NamedTuple):
    width: float
    height: int
    left_margin: int  # of the clusters; edges are routed to the left of this
    clusters: list[ClusterLayout]
    edges: list[EdgeLayout]


def compute_diagram_layout(dataflow: DataflowGraph) -> Diagram:
    values = [value for cluster in dataflow.clusters for value in cluster.values.values()]
    lanes = _assign_lanes(dataflow, {value: index for index, value in enumerate(values)})
    left = LANE_WIDTH * (max(lanes.values(), default=0) + 2)
    cells = {value: _format_cells(value) for value in values}
    column_starts, right = {}, left + 30.0
    for style in ("name", "type", "stored", "weights"):
        column_starts[style] = right
        right += 22 + CHARACTER_WIDTH * max(
            (len(text) for value_cells in cells.values() for text in value_cells[style]), default=0
        )
    cluster_layouts, y = [], 1
    for cluster in dataflow.clusters:
        top, value_layouts = y, []
        y += HEADER_HEIGHT
        for value in cluster.values.values():
            center_y = y + VALUE_HEIGHT // 2
            texts = [
                (style, text, column_starts[style], center_y + index * LINE_HEIGHT)
                for style, lines in cells[value].items()
                for index, text in enumerate(lines)
            ]
            value_layouts.append(ValueLayout(value, center_y, texts))
            y += VALUE_HEIGHT + LINE_HEIGHT * max(0, len(cells[value]["weights"]) - 1)
        cluster_layouts.append(ClusterLayout(cluster, top, y + 4 - top, value_layouts))
        y += 4 + CLUSTER_GAP
        right = max(right, left + 60 + CHARACTER_WIDTH * len(cluster.label + cluster.cost_label))
    value_y = {layout.value: layout.y for cluster_layout in cluster_layouts for layout in cluster_layout.values}
    edge_layouts = [
        EdgeLayout(
            _format_edge_path(left + 14, left - LANE_WIDTH * (lanes[source] + 1), value_y[source], value_y[consumer]),
            lanes[source],
            value_y[consumer] < value_y[source],
            f"{source.name} → {consumer.name}",
        )
        for source, consumer in dataflow.edges
    ]
    return Diagram(max(right, MIN_DIAGRAM_WIDTH), y, left, cluster_layouts, edge_layouts)


def _format_cells(value: DataflowValue) -> dict[str, list[str]]:
    weight_labels = list(map(_truncate_label, value.weight_labels))
    return {
        "name": [_truncate_label(value.label)],
        "type": [] if value.is_partial else [value.type],
        "stored": [f"→ {value.storage_label}"] if value.storage_formats else [],
        "weights": [
            " · ".join(weight_labels[index : index + WEIGHTS_PER_LINE])
            for index in range(0, len(weight_labels), WEIGHTS_PER_LINE)
        ],
    }


def _truncate_label(text: str) -> str:
    half_length = MAX_LABEL_LENGTH // 2
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: half_length - 1]}…{text[-half_length:]}"


def _assign_lanes(dataflow: DataflowGraph, value_indices: dict[DataflowValue, int]) -> dict[DataflowValue, int]:
    """Return the lane of each source value's edges. Short spans get the inner lanes, which reduces crossings."""
    spans: dict[DataflowValue, tuple[int, int]] = {}
    for source, consumer in dataflow.edges:
        ends = (*spans.get(source, ()), value_indices[source], value_indices[consumer])
        spans[source] = min(ends), max(ends)
    occupied_rows: list[set[int]] = []
    lanes = {}
    for source, (first_row, last_row) in sorted(spans.items(), key=lambda entry: entry[1][1] - entry[1][0]):
        covered_rows = set(range(first_row, last_row))
        lanes[source] = next(
            (index for index, lane_rows in enumerate(occupied_rows) if lane_rows.isdisjoint(covered_rows)),
            len(occupied_rows),
        )
        if lanes[source] == len(occupied_rows):
            occupied_rows.append(set())
        occupied_rows[lanes[source]] |= covered_rows
    return lanes


def _format_edge_path(x: int, lane_x: int, source_y: int, consumer_y: int) -> str:
    """Return an edge's SVG path. Edges enter above a value's marker and leave below it, so they never overlap."""
    start, end = source_y + 3, consumer_y - 3
    bend = CORNER_RADIUS if end > start else -CORNER_RADIUS
    return (
        f"M{x} {start}H{lane_x + CORNER_RADIUS}Q{lane_x} {start} {lane_x} {start + bend}"
        f"V{end - bend}Q{lane_x} {end} {lane_x + CORNER_RADIUS} {end}H{x - 6}m-5 -3l5 3l-5 3"
    )
