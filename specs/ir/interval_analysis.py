"""Interval analysis of a graph's integer values, which proves most run-time checks unnecessary."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from specs.ir import loops
from specs.ir.attributes import UNCHECKED, LoopAttributes, LoopResultAttributes, ReductionKind
from specs.ir.graph import Node
from specs.ir.op_definitions import VIEW_OPS
from specs.ir.opcodes import Op


class Interval(NamedTuple):
    """Inclusive bounds, which may be infinite."""

    low: float
    high: float

    def contains(self, other: "Interval") -> bool:
        return self.low <= other.low and other.high <= self.high

    def clamp(self, other: "Interval") -> "Interval":
        return Interval(*(min(max(bound, self.low), self.high) for bound in other))


I32 = Interval(-(2**31), 2**31 - 1)
UNBOUNDED = Interval(-math.inf, math.inf)
_MONOTONIC_OPERATORS: Mapping[Op, Callable[[float, float], float]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.MAXIMUM: max,
    Op.MINIMUM: min,
}


class IntervalAnalysis:
    def __init__(self, nodes: Sequence[Node], known_intervals: Mapping[Node, Interval]) -> None:
        """`nodes` is in topological order. `known_intervals` bounds the values that the host validates."""
        self._unclamped_intervals: dict[Node, Interval] = {}
        integer_nodes = [node for node in nodes if node.dtype == "i32"]
        self._propagate_intervals(integer_nodes, known_intervals)
        if loop_nodes := [node for node in integer_nodes if node.op is Op.LOOP]:
            # The first pass assumed nothing of loop variables, so its bounds on their next values are sound.
            variable_intervals = {
                node: interval for loop in loop_nodes for node, interval in self._infer_variable_intervals(loop)
            }
            self._propagate_intervals(integer_nodes, {**known_intervals, **variable_intervals})

    def get_interval(self, node: Node) -> Interval:
        """Return the bounds of an i32 or bool node in a run that passes its checks."""
        if node.dtype == "bool":
            return Interval(0, 1)
        return (
            I32
            if node.attributes is UNCHECKED and self.may_overflow(node)
            else I32.clamp(self._unclamped_intervals[node])
        )

    def may_overflow(self, node: Node) -> bool:
        return not I32.contains(self._unclamped_intervals[node])

    def _propagate_intervals(self, nodes: Sequence[Node], known_intervals: Mapping[Node, Interval]) -> None:
        for node in nodes:
            self._unclamped_intervals[node] = known_intervals.get(node) or self._infer_interval(node)

    def _infer_variable_intervals(self, loop: Node) -> list[tuple[Node, Interval]]:
        variable_intervals = []
        for variable, initial_value, next_value in zip(*loops.get_loop_operands(loop), strict=True):
            if variable.dtype != "i32":
                continue
            initial_interval = self.get_interval(initial_value)
            interval = _compute_hull(*initial_interval, *self.get_interval(next_value))
            if next_value.op is Op.ADD and variable in next_value.args:
                step = self.get_interval(next_value.args[next_value.args[0] is variable])
                step_count = loop.get_attributes(LoopAttributes).trip_count - 1
                counter_interval = Interval(
                    initial_interval.low + min(0, step.low) * step_count,
                    initial_interval.high + max(0, step.high) * step_count,
                )
                interval = counter_interval if I32.contains(counter_interval) else interval
            variable_intervals.append((variable, interval))
        return variable_intervals

    def _infer_interval(self, node: Node) -> Interval:
        """Return the bounds of the node's value in unlimited precision."""
        if node.op is Op.ARGSORT or (node.op is Op.REDUCE and node.reduction_kind is ReductionKind.ARGMAX):
            return Interval(0, node.args[0].shape[-1] - 1)
        if node.op is Op.LOOP_RESULT:
            _, initial_values, next_values = loops.get_loop_operands(node.args[0])
            index = node.get_attributes(LoopResultAttributes).variable_index
            return _compute_hull(*self.get_interval(initial_values[index]), *self.get_interval(next_values[index]))
        if node.op is Op.TO_I32:
            return {"bool": Interval(0, 1), "u32": I32}.get(node.args[0].dtype, UNBOUNDED)
        if any(arg.dtype in ("f32", "u32") for arg in node.args):
            return I32
        return _apply_operation(node, [self.get_interval(arg) for arg in node.args])


def _compute_hull(*bounds: float) -> Interval:
    return Interval(min(bounds), max(bounds))


def _apply_operation(node: Node, args: Sequence[Interval]) -> Interval:
    match node.op, args:
        case Op.LITERAL, []:
            return Interval(node.literal_value, node.literal_value)
        case Op.IOTA, []:
            return _compute_hull(0, node.size - 1) if node.size else Interval(0, 0)
        case op, [x, y] if op in _MONOTONIC_OPERATORS:
            return _compute_hull(*(_MONOTONIC_OPERATORS[op](left, right) for left in x for right in y))
        case Op.NEGATIVE, [x]:
            return Interval(-x.high, -x.low)
        case Op.INVERT, [x]:
            return Interval(-x.high - 1, -x.low - 1)
        case Op.ABS, [x]:
            return Interval(max(0, x.low, -x.high), max(-x.low, x.high))
        case Op.FLOOR_DIVIDE, [x, y] if y.low > 0 or y.high < 0:
            return _compute_hull(*(left // right for left in x for right in y))
        case Op.FLOOR_DIVIDE, [x, y]:
            return _compute_hull(0, *x, *([-x.low, -x.high] if y.low < 0 else []))
        case Op.REMAINDER, [_, y]:
            return Interval(min(0, y.low + 1), max(0, y.high - 1))
        case Op.BITWISE_AND, [x, y] if max(x.low, y.low) >= 0:
            return Interval(0, min(operand.high for operand in args if operand.low >= 0))
        case Op.RIGHT_SHIFT, [x, y]:
            return _compute_hull(-(x.low < 0), 0, *(int(bound) >> int(max(0, y.low)) for bound in x))
        case Op.WHERE, [_, x, y]:
            return _compute_hull(*x, *y)
        case Op.CONCATENATE, _:
            return _compute_hull(*(bound for part in args for bound in part))
        case Op.CHECK_RANGE, [x, low, high]:
            return Interval(low.low, high.high).clamp(x)
        case Op.PAD, [x]:
            return _compute_hull(0, *x)
        case Op.SCATTER, [_, x]:
            return _compute_hull(0, *(bound * node.args[0].size for bound in x))
        case Op.REDUCE | Op.SCAN, [x] if node.reduction_kind is ReductionKind.SUM:
            return _compute_hull(*x, *(bound * node.args[0].shape[-1] for bound in x))
        case Op.SEGMENT_REDUCE, [_, x] if node.reduction_kind is ReductionKind.SUM:
            return _compute_hull(0, *(bound * node.args[1].shape[-1] for bound in x))
        case Op.REDUCE | Op.SCAN | Op.SEGMENT_REDUCE, [*_, x] if node.reduction_kind is ReductionKind.PRODUCT:
            return Interval(-(x.low < 0), 1) if Interval(-1, 1).contains(x) else UNBOUNDED
        case op, [x, *_] if op in VIEW_OPS or op in (Op.GATHER, Op.COPY, Op.CHECK, Op.SORT, Op.REDUCE, Op.SCAN):
            return x
    return I32
