"""Row dependence analysis: for each value, the rows on which one output row depends.

It applies the axis rules from the results back to the inputs. This one analysis decides whether a language model's
tokens are independent, whether an array can run in row chunks or be padded, and which rows a kernel can skip.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from specs.ir import loops
from specs.ir.attributes import LoopResultAttributes, LoopVariableAttributes
from specs.ir.axis_rules import RowAxis, map_operand_axes
from specs.ir.graph import Node, sort_topologically
from specs.ir.interval_analysis import Interval, IntervalAnalysis
from specs.ir.opcodes import Op

Demand = tuple[Node, RowAxis | None]  # a value, and its row axis; None if each row of the results reads all of it
# Returns the operand demands of a node, overriding its axis rule, or None to apply the rule.
DemandOverride = Callable[[Node, RowAxis | None], Sequence[Demand] | None]


def is_symbolic(value: float, prime: int) -> bool:
    """Return whether `value` is proportional to the size that `prime` represents."""
    return value != 0 and value % prime == 0


class _RowIndex(NamedTuple):
    """An index that equals `row * row_stride + k * period + offset`, for some integer k."""

    row_stride: int
    period: int
    offset: Interval
    terms: tuple[Demand, ...] = ()  # the data from which k and the offset are computed
    arithmetic: tuple[Demand, ...] = ()  # the nodes that compute the index from the row number


class RowAnalysis:
    def __init__(self, results: Iterable[Demand], row_count: int, override: DemandOverride | None = None) -> None:
        pending = list(results)
        self.nodes = sort_topologically(node for node, _ in pending)
        self.row_count = row_count
        self.row_axes: dict[Node, set[RowAxis]] = defaultdict(set)
        # The values that are read whole, each with the demands of its users. A result has none.
        self.whole_reads: dict[Node, set[Demand]] = defaultdict(
            set, {node: set() for node, row_axis in pending if not row_axis}
        )
        self.mixing_nodes: set[Node] = set()  # their row axis has no axis rule
        self.positional_nodes: set[Node] = set()  # constants that differ by row, such as `arange(T)`
        self._loops = {
            variable: node
            for node in self.nodes
            if node.op is Op.LOOP
            for variable in loops.get_loop_operands(node).variables
        }
        visited: set[Demand] = set()
        while pending:
            node, row_axis = demand = pending.pop()
            if demand in visited:
                continue
            visited.add(demand)
            if row_axis:
                self.row_axes[node].add(row_axis)
            demands = override(node, row_axis) if override else None
            for operand, operand_axis in self._get_demands(node, row_axis) if demands is None else demands:
                pending.append((operand, operand_axis))
                if operand_axis is None:
                    self.whole_reads[operand].add(demand)

    def get_row_axis(self, node: Node) -> RowAxis | None:
        """Return the row axis of `node` if all its users read it by rows, and along that axis."""
        axes = self.row_axes.get(node, ())
        return next(iter(axes)) if len(axes) == 1 and node not in self.whole_reads else None

    def has_leading_rows(self, node: Node) -> bool:
        """Return whether the first rows of the results read only a proportional prefix of `node`."""
        row_axis = self.get_row_axis(node)
        return row_axis is not None and row_axis.is_leading(node.shape, self.row_count)

    def _get_demands(self, node: Node, row_axis: RowAxis | None) -> Sequence[Demand]:
        """Return the demands on the operands of `node`, and record it if it is positional or mixes rows."""
        if node.op in (Op.LOOP_VARIABLE, Op.LOOP_RESULT):
            assert isinstance(node.attributes, LoopVariableAttributes | LoopResultAttributes)
            loop, index = node.args[0] if node.args else self._loops[node], node.attributes.variable_index
            return [(values[index], row_axis) for values in loops.get_loop_operands(loop)]
        if not node.args:
            if row_axis and node.op is not Op.INPUT:
                self.positional_nodes.add(node)
            return []
        operand_axes = map_operand_axes(node, row_axis, self.row_count) if row_axis else None
        if operand_axes is None:
            if row_axis:
                self.mixing_nodes.add(node)
            return [(operand, None) for operand in node.args]
        if node.op is Op.GATHER and operand_axes[1] and (demands := self._match_own_row_gather(node, operand_axes[1])):
            return demands
        return list(zip(node.args, operand_axes, strict=True))

    @cached_property
    def _intervals(self) -> IntervalAnalysis:
        return IntervalAnalysis(self.nodes, {})

    def _match_own_row_gather(self, gather: Node, index_axis: RowAxis) -> list[Demand] | None:
        """Return the demands of a gather in which each row reads its own row of the table, like `x[arange(T), j]`."""
        table, indices = gather.args
        length = table.shape[gather.axis]
        if length % self.row_count:
            return None
        index = self._decompose_index(indices, index_axis)
        period = index.row_stride * self.row_count
        if not period or length % period or index.period % period or (length == period and index.period):
            return None
        if not Interval(0, index.row_stride - 1).contains(index.offset):
            return None
        for node, row_axis in index.arithmetic:
            if row_axis:
                self.row_axes[node].add(row_axis)
        return [(table, RowAxis(gather.axis, index.row_stride)), *index.terms]

    def _decompose_index(self, node: Node, row_axis: RowAxis | None) -> _RowIndex:
        """Return the index array `node` as an affine function of the row number along `row_axis`."""
        operand_axes = map_operand_axes(node, row_axis, self.row_count) if row_axis and node.args else None
        operands = list(zip(node.args, operand_axes or [None] * len(node.args), strict=True))
        index = None
        if node.op is Op.IOTA and row_axis:
            period = row_axis.run_length * self.row_count
            index = _RowIndex(row_axis.run_length, period * (node.size > period), Interval(0, row_axis.run_length - 1))
        elif operand_axes and node.op in (Op.RESHAPE, Op.BROADCAST, Op.TRANSPOSE):
            index = self._decompose_index(*operands[0])
        elif operand_axes and node.op is Op.ADD:
            index = _add_indices(self._decompose_index(*operands[0]), self._decompose_index(*operands[1]))
        elif node.op is Op.MULTIPLY and node.args[1].op is Op.LITERAL and node.args[1].literal_value > 0:
            index = self._scale_index(self._decompose_index(*operands[0]), int(node.args[1].literal_value))
        if index is None or not (index.row_stride or index.period):
            return _RowIndex(0, 0, self._intervals.get_interval(node), ((node, row_axis),))
        return index._replace(arithmetic=(*index.arithmetic, (node, row_axis)))

    def _scale_index(self, index: _RowIndex, factor: int) -> _RowIndex:
        if not index.row_stride and factor % self.row_count == 0:
            return index._replace(period=factor, offset=Interval(0, 0))
        offset = Interval(index.offset.low * factor, index.offset.high * factor)
        return index._replace(row_stride=index.row_stride * factor, period=index.period * factor, offset=offset)


def _add_indices(first: _RowIndex, second: _RowIndex) -> _RowIndex:
    return _RowIndex(
        first.row_stride + second.row_stride,
        math.gcd(first.period, second.period),
        Interval(first.offset.low + second.offset.low, first.offset.high + second.offset.high),
        first.terms + second.terms,
        first.arithmetic + second.arithmetic,
    )
