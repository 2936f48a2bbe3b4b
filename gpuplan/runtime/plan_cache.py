"""The disk cache of plans whose planning time exceeds `MIN_CACHED_PLANNING_MS`."""

import hashlib
import pickle
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cost_models.profile import Profile
from planner import compiler
from planner.plan.physical_plan import Plan
from planner.version import compute_code_digest
from specs.ir.attributes import NameAttributes
from specs.ir.graph import Graph, Node, create_node, sort_topologically
from specs.ir.opcodes import Op
from specs.support.files import get_cache_directory, write_atomically

MIN_CACHED_PLANNING_MS = 100
MAX_CACHED_PLANS = 256


def load_or_compile_plan(graph: Graph, profile: Profile, options: compiler.CompileOptions) -> Plan:
    """Return a plan for execution only: its graph is reduced to inputs and outputs, and it has no fusion groups."""
    path = get_cache_directory() / "plans" / compute_graph_digest(graph, profile, options)
    if cached_plan := _read_plan(path):
        return cached_plan
    plan = compiler.compile_graph(graph, profile, options)
    outputs = {
        name: create_node(Op.INPUT, (), node.shape, node.dtype, NameAttributes(name))
        for name, node in plan.graph.outputs.items()
    }
    dispatches = tuple(dispatch._replace(values=()) for dispatch in plan.dispatches)
    plan = replace(
        plan,
        graph=Graph(plan.graph.inputs, outputs, dynamic_rows=graph.dynamic_rows),
        dispatches=dispatches,
        fusion_groups=(),
        profile=replace(profile, timings={}),
    )
    if plan.planning_ms > MIN_CACHED_PLANNING_MS:
        with suppress(OSError, RecursionError):  # the cache is optional
            _write_plan(path, plan)
    return plan


def _read_plan(path: Path) -> Plan | None:
    """Return the plan at `path`, or None. zlib's checksum detects corruption, and the header a renamed file."""
    with suppress(Exception):  # unpickling data from another library version can raise any exception
        file_name, _, pickled_plan = zlib.decompress(path.read_bytes()).partition(b"\n")
        if file_name == path.name.encode():
            plan: Plan = pickle.loads(pickled_plan)
            return plan
    return None


def _write_plan(path: Path, plan: Plan) -> None:
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    write_atomically(path, zlib.compress(path.name.encode() + b"\n" + pickle.dumps(plan), 1))
    for stale_path in sorted(path.parent.iterdir(), key=lambda entry: entry.stat().st_mtime)[:-MAX_CACHED_PLANS]:
        stale_path.unlink()


def _list_referenced_nodes(node: Node) -> tuple[Node, ...]:
    """Return the operands of `node` and the nodes in its attributes, whose `repr` shows only their op and type."""
    return (*node.args, *_find_nodes(node.attributes))


def _find_nodes(value: object) -> list[Node]:
    if isinstance(value, tuple):
        return [node for item in value for node in _find_nodes(item)]
    return [value] if isinstance(value, Node) else []


def compute_graph_digest(graph: Graph, *settings: object) -> str:
    """Return a digest of `graph`, of the planner's source code, and of the `repr` of `settings`."""
    nodes = sort_topologically(graph.roots, get_dependencies=_list_referenced_nodes)
    node_indices = {node: index for index, node in enumerate(nodes)}
    debug_info = graph.debug_info
    node_records = [
        (
            node.op,
            node.shape,
            node.dtype,
            node.attributes,
            [node_indices[referenced_node] for referenced_node in _list_referenced_nodes(node)],
            node in debug_info and debug_info[node].name,
        )
        for node in nodes
    ]
    interface = (
        graph.inputs,
        graph.dynamic_rows and graph.dynamic_rows.capacity,
        list(graph.outputs),
        [state.name for state in graph.state_updates],
        [node_indices[root] for root in graph.roots],
    )
    return hashlib.sha256(repr((compute_code_digest(), settings, interface, node_records)).encode()).hexdigest()[:32]
