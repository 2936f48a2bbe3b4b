"""The graph IR: a dataflow graph of array operations, which says what to compute and not how.

A `Node` is one value: an opcode, its operands (`args`), a shape, a dtype and the opcode's attributes. Every size is
known, and arrays are row-major. A `Graph` names its input and output nodes, and consists of the nodes that its outputs
reach. There is no statement order and no control flow: even a loop's body is ordinary nodes (see loops.py).

Nodes are immutable and interned. `create_node` returns the same object for equal arguments, so `is` compares
expressions, common subexpressions are shared as they are built, and a rewrite creates new nodes. For the same reason,
the spec's names and line numbers are in `Graph.debug_info` and not in the nodes.

    opcodes.py          the `Op` enum
    op_definitions.py   each op's operand names, attribute type, shape rule and traits
    attributes.py       the attribute types, except those that contain nodes
    builders.py         constructors that infer shapes and dtypes, and report the user's errors
    verifier.py         checks a graph against the op definitions

Read attributes with `node.get_attributes(SliceAttributes)`, which checks the type, with a shorthand such as
`node.axis`, or with a class pattern on `node.attributes`.
"""

from __future__ import annotations

import builtins
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from specs.ir.attributes import (
    AxisAttributes,
    Check,
    KeySelectionAttributes,
    KVCacheAttributes,
    LiteralAttributes,
    LoopAttributes,
    LoopResultAttributes,
    LoopVariableAttributes,
    NameAttributes,
    PadAttributes,
    RecurrentAttributes,
    RecurrentStateAttributes,
    ReductionAttributes,
    ReductionKind,
    ScatterAttributes,
    SliceAttributes,
    TransposeAttributes,
    Unchecked,
    WeightAttributes,
    WeightTensor,
)
from specs.ir.opcodes import Op
from specs.support.errors import SourceLocation

DType = Literal["f32", "i32", "u32", "bool"]
Shape = tuple[int, ...]
_Key = TypeVar("_Key")

NUMPY_DTYPES: Mapping[DType, str] = {"f32": "float32", "i32": "int32", "u32": "uint32", "bool": "bool"}
COMPLEX_DTYPE_NAMES = ("c64", "complex64")  # not a dtype of nodes; see complex_arrays.py


class ConstantAttributes(NamedTuple):
    expression: Node  # evaluated once on the host, in float64


class ElementwiseLoopBody(NamedTuple):
    """The scalar subgraph of an element-wise loop."""

    parameters: tuple[Node, ...]  # one per operand of the loop's node, the variables first
    nodes: tuple[Node, ...]  # in topological order, without the parameters
    next_values: tuple[Node, ...]  # one per variable
    trip_count: int


class ElementwiseLoopAttributes(NamedTuple):
    body: ElementwiseLoopBody
    variable_index: int  # of the variable that is the node's value


class ScoreFunction(NamedTuple):
    """The scalar subgraph that attention applies to each scaled score, before the softmax."""

    # The score, the query head, the query position and the key position, then one per captured array.
    parameters: tuple[Node, ...]
    nodes: tuple[Node, ...]  # in topological order, without the parameters
    score: Node
    sink: Node | None  # the head's score of an additional key whose value is zero

    @property
    def results(self) -> tuple[Node, ...]:
        return (self.score, self.sink) if self.sink else (self.score,)

    @property
    def modifies_scores(self) -> bool:
        return self.score is not self.parameters[0]

    @property
    def captured_parameters(self) -> tuple[Node, ...]:
        return self.parameters[4:]


class AttentionAttributes(NamedTuple):
    scale: float
    causal: bool
    window: int | None
    score_function: ScoreFunction | None = None  # its captured arrays are the node's last operands
    has_selection: bool = False  # whether the first of the `arrays` operands lists each token's key positions
    allows_int8_scores: bool = False  # whether a kernel may quantize the queries and keys to int8 blocks
    has_last_keys: bool = False  # whether the first of the `arrays` operands replaces each token's causal bound


Attributes = (
    NameAttributes
    | WeightAttributes
    | LiteralAttributes
    | ConstantAttributes
    | AxisAttributes
    | TransposeAttributes
    | SliceAttributes
    | PadAttributes
    | ReductionAttributes
    | ScatterAttributes
    | KVCacheAttributes
    | AttentionAttributes
    | KeySelectionAttributes
    | RecurrentStateAttributes
    | RecurrentAttributes
    | LoopAttributes
    | LoopVariableAttributes
    | LoopResultAttributes
    | ElementwiseLoopAttributes
    | Check
    | Unchecked
    | None
)
_AttributesT = TypeVar("_AttributesT", bound=Attributes)


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True, repr=False)
class Node:
    op: Op
    args: tuple[Node, ...]
    shape: Shape
    dtype: DType
    attributes: Attributes
    size: int

    @property
    def type(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    def get_attributes(self, attribute_type: builtins.type[_AttributesT]) -> _AttributesT:
        """Return the attributes. Raise TypeError unless they are of `attribute_type`."""
        if not isinstance(self.attributes, attribute_type):
            raise TypeError(f"{self} has the attributes {self.attributes!r}, expected {attribute_type.__name__}")
        return self.attributes

    @property
    def name(self) -> str:
        return self.get_attributes(NameAttributes).name

    @property
    def tensor(self) -> WeightTensor:
        return self.get_attributes(WeightAttributes).tensor

    @property
    def literal_value(self) -> bool | int | float:
        return self.get_attributes(LiteralAttributes).value

    @property
    def axis(self) -> int:
        return self.get_attributes(AxisAttributes).axis

    @property
    def permutation(self) -> tuple[int, ...]:
        return self.get_attributes(TransposeAttributes).permutation

    @property
    def reduction_kind(self) -> ReductionKind:
        return self.get_attributes(ReductionAttributes).kind

    def with_attributes(self, attributes: Attributes) -> Node:
        return create_node(self.op, self.args, self.shape, self.dtype, attributes)

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return create_node, (self.op, self.args, self.shape, self.dtype, self.attributes)

    def with_args(self, args: tuple[Node, ...], shape: Shape | None = None) -> Node:
        if args == self.args and shape is None:
            return self
        return create_node(self.op, args, self.shape if shape is None else shape, self.dtype, self.attributes)


_interned: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


def create_node(op: Op, args: tuple[Node, ...], shape: Shape, dtype: DType, attributes: Attributes = None) -> Node:
    # A literal's repr keeps 0.0 and -0.0 apart, and makes NaN equal to itself.
    key = (op, args, shape, dtype, repr(attributes.value) if type(attributes) is LiteralAttributes else attributes)
    node = _interned.get(key)
    if node is None:
        node = _interned[key] = Node(op, args, shape, dtype, attributes, math.prod(shape))
    return node


def sort_topologically(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] | None = None,
    get_dependencies: Callable[[Node], tuple[Node, ...]] = attrgetter("args"),
) -> list[Node]:
    """Return `roots` and their transitive dependencies, operands first. Skip the nodes for which `stop` is true."""
    order: list[Node] = []
    visited: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order.append(node)
        elif node not in visited and not (stop and stop(node)):
            visited.add(node)
            stack.append((node, True))
            stack.extend([(arg, False) for arg in get_dependencies(node)[::-1] if arg not in visited])
    return order


def find_users(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Return the distinct users of each of `nodes`, which must be in topological order."""
    users: dict[Node, list[Node]] = {}
    for node in nodes:
        users[node] = []
        for arg in set(node.args):
            users[arg].append(node)
    return users


def strip_reshapes(node: Node) -> Node:
    """Return the first node below any reshapes, which has the same elements in the same order."""
    while node.op is Op.RESHAPE:
        node = node.args[0]
    return node


class DebugInfo(NamedTuple):
    """The definition in the spec that a node belongs to, such as `layer[3].q`."""

    name: str
    location: SourceLocation


def strip_indices(name: str) -> str:
    """Remove the indices from `name`: `layer[3].q` becomes `layer.q`."""
    return re.sub(r"\[\d+\]", "", name)


class DynamicRows(NamedTuple):
    """Declares that a run may use only the first rows of the graph's arrays. The other rows are padding."""

    capacity: int  # the row count that the shapes are for
    inputs: frozenset[str] = frozenset()  # the names of the inputs whose first axis is the row axis
    outputs: frozenset[str] = frozenset()
    row_indices: Node | None = None  # gathers at these indices read no padding row


@dataclass(frozen=True)
class Graph:
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]  # a KV_CACHE among them is written, but a run does not return it
    state_updates: Mapping[Node, Node] = field(default_factory=dict)  # state -> its value for the next call
    debug_info: Mapping[Node, DebugInfo] = field(default_factory=dict)
    named_values: Mapping[str, Node] = field(default_factory=dict)  # every named array, as the spec wrote it
    dynamic_rows: DynamicRows | None = None
    complex_outputs: frozenset[str] = frozenset()  # the outputs whose last axis holds a real and an imaginary part

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs.values(), *self.state_updates.values()]

    def list_nodes(self) -> list[Node]:
        return sort_topologically(self.roots)


def transform_graph(graph: Graph, transform: Callable[[Node, Node], Node]) -> Graph:
    """Replace each node by `transform(node, original)`, where `node` has its operands already replaced.

    New nodes take the debug info of the node that they replace.
    """
    debug_info = dict(graph.debug_info)
    replacements: dict[Node, Node] = {}
    for original in sort_topologically([*graph.inputs.values(), *graph.state_updates, *graph.roots]):
        node = original
        if replacements:
            node = original.with_args(tuple([replacements.get(arg, arg) for arg in original.args]))
        if (node := transform(node, original)) is not original:
            replacements[original] = node
            if original in debug_info:
                new_nodes = sort_topologically([node], debug_info.__contains__)
                debug_info.update(dict.fromkeys(new_nodes, debug_info[original]))
    if not replacements:
        return graph

    def replace_values(nodes: Mapping[_Key, Node]) -> dict[_Key, Node]:
        return {key: replacements.get(node, node) for key, node in nodes.items()}

    return replace(
        graph,
        inputs=replace_values(graph.inputs),
        outputs=replace_values(graph.outputs),
        state_updates=replace_values(graph.state_updates),
        debug_info=debug_info,
        named_values=replace_values(graph.named_values),
    )


def find_index_bounds(graph: Graph) -> dict[str, int]:
    """Return, for each input that is used directly as indices, the length of the shortest axis that it indexes."""
    bounds: dict[str, int] = {}
    if any(node.dtype == "i32" for node in graph.inputs.values()):
        for node in graph.list_nodes():
            if node.op is Op.GATHER:
                indices, length = strip_reshapes(node.args[1]), node.args[0].shape[node.axis]
            elif node.op is Op.SCATTER and node.get_attributes(ScatterAttributes).wraps_negative_indices:
                indices, length = strip_reshapes(node.args[0]), node.shape[0]
            else:
                continue
            if indices.op is Op.CHECK_RANGE:
                indices = strip_reshapes(indices.args[0])
            if indices.op is Op.INPUT:
                bounds[indices.name] = min(length, bounds.get(indices.name, length))
    return bounds
