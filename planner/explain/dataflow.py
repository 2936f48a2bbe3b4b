"""A plan's dataflow graph in the spec's names, grouped by kernel, with repeated layers folded into one."""

from dataclasses import dataclass, field
from typing import NamedTuple

from planner.explain.kernel_contents import (
    attribute_definitions,
    get_computed_names,
    strip_data_movement,
)
from planner.explain.summary import PlanSummary, ReportRow
from planner.layouts.storage import get_storage_format
from planner.plan.physical_plan import DispatchGroup
from specs.ir import loops
from specs.ir.graph import Graph, Node, strip_indices
from specs.ir.op_definitions import UPLOADED_OPS
from specs.ir.opcodes import Op
from specs.support.formatting import format_count


@dataclass(eq=False)
class DataflowValue:
    """A definition, or the part of it that one kernel computes."""

    name: str
    type: str
    is_partial: bool = False
    storage_formats: set[str] = field(default_factory=set)  # the formats in which its kernel materializes it
    # formats by name and shape
    weight_formats: dict[tuple[str, tuple[int, ...]], set[str]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"part of {self.name}" if self.is_partial else self.name

    @property
    def storage_label(self) -> str:
        return ", ".join(sorted(self.storage_formats))

    @property
    def weight_labels(self) -> list[str]:
        return [
            f"{name} {'/'.join(sorted(formats))}{list(shape)}" for (name, shape), formats in self.weight_formats.items()
        ]


@dataclass(eq=False)
class KernelCluster:
    """The kernels that do the main work of the same definitions. The cluster of the inputs has no kernels."""

    rows: list[ReportRow] = field(default_factory=list)
    values: dict[str, DataflowValue] = field(default_factory=dict)
    run_count: int = 0
    time_fraction: float = 0

    @property
    def heading(self) -> str:
        values = self.values.values()
        return ", ".join([value.name for value in values if not value.is_partial] or [value.label for value in values])

    @property
    def label(self) -> str:
        if not self.rows:
            return "inputs"
        variants = " + ".join(dict.fromkeys(row.kernel.variant for row in self.rows))
        row_ids = ", ".join(str(row.id) for row in self.rows)
        return f"{variants} · step{'s' * (len(self.rows) > 1)} {row_ids}"

    @property
    def cost_label(self) -> str:
        return f"{format_count(self.run_count, 'run')} · {self.time_fraction:.0%}" if self.rows else ""


class DataflowGraph(NamedTuple):
    clusters: list[KernelCluster]  # in order of first execution
    edges: list[tuple[DataflowValue, DataflowValue]]


def build_dataflow_graph(report: PlanSummary) -> DataflowGraph:
    graph = report.plan.graph
    row_by_dispatch = {index: row for row in report.rows for index in row.dispatch_indices}
    declared_nodes = [
        node for node in (*graph.inputs.values(), *graph.state_updates) if _get_node_name(node, graph) == node.name
    ]
    metadata_nodes = _find_batch_metadata_nodes(graph, declared_nodes)
    value_by_node = {node: DataflowValue(node.name, node.type) for node in declared_nodes}
    clusters: dict[object, KernelCluster] = (
        {None: KernelCluster(values={value.name: value for value in value_by_node.values()})} if value_by_node else {}
    )
    loop_sources = _find_loop_sources(graph)
    edges: dict[tuple[DataflowValue, DataflowValue], None] = {}
    for group, definitions in attribute_definitions(report.plan):
        names = [(strip_indices(name), is_main) for name, is_main in definitions.items()]
        cluster = clusters.setdefault(
            frozenset([(name, is_main) for name, is_main in names if is_main] or names), KernelCluster()
        )
        cluster.run_count += report.plan.run_counts[group.dispatch_indices[0]]
        for row in (row_by_dispatch[index] for index in group.dispatch_indices):
            if row not in cluster.rows:
                cluster.rows.append(row)
                cluster.time_fraction += report.get_time_fraction(row)
        computed_names = get_computed_names(group, graph)
        last_nodes = {name: node for node, name in computed_names.items()}
        for name, (folded_name, _) in zip(definitions, names, strict=True):
            result_node = graph.named_values.get(name, last_nodes[name])
            if all(node.size < result_node.size for node in computed_names if computed_names[node] == name):
                result_node = last_nodes[name]  # only some of its rows are computed
            cluster.values.setdefault(
                folded_name, DataflowValue(folded_name, result_node.type, is_partial=(folded_name, True) not in names)
            )
        for node, name in computed_names.items():
            value = cluster.values[strip_indices(name)]
            for source in (
                strip_data_movement(loop_sources.get(arg, arg)) for arg in map(strip_data_movement, node.args)
            ):
                if source.op in UPLOADED_OPS:
                    weight_name = strip_indices(_get_node_name(source, graph)) if source.op is Op.WEIGHT else "constant"
                    value.weight_formats.setdefault((weight_name, source.shape), set()).add(get_storage_format(source))
                elif source not in metadata_nodes and value_by_node.get(source, value) is not value:
                    edges[value_by_node[source], value] = None
            value_by_node[strip_data_movement(node)] = value
        _record_storage_formats(group, value_by_node)
    return DataflowGraph(list(clusters.values()), list(edges))


def _find_loop_sources(graph: Graph) -> dict[Node, Node]:
    """Map each loop variable to its initial value, and each loop result to its next value, as edge sources."""
    sources: dict[Node, Node] = {}
    for node in graph.list_nodes():
        if node.op is Op.LOOP:
            variables, initial_values, next_values = loops.get_loop_operands(node)
            sources |= zip((*variables, *loops.create_loop_results(node)), (*initial_values, *next_values), strict=True)
    return sources


def _get_node_name(node: Node, graph: Graph) -> str:
    return graph.debug_info[node].name if node in graph.debug_info else str(node.op)


def _find_batch_metadata_nodes(graph: Graph, declared_nodes: list[Node]) -> set[Node]:
    """Return the nodes that depend only on batch metadata. Every layer reads them, so their edges are omitted."""
    declared_dependents, metadata_dependents = set(declared_nodes), set(graph.inputs.values()) - set(declared_nodes)
    for node in graph.list_nodes():
        for dependents in (declared_dependents, metadata_dependents):
            if not dependents.isdisjoint(node.args):
                dependents.add(node)
    return metadata_dependents - declared_dependents


def _record_storage_formats(group: DispatchGroup, value_by_node: dict[Node, DataflowValue]) -> None:
    for node in group.outputs:
        if value := value_by_node.get(strip_data_movement(node)):
            value.storage_formats.add(get_storage_format(node).lower() + " cache" * (node.op is Op.KV_CACHE))
