"""Builds a graph loop from the body function of `iterate`."""

from collections.abc import Callable, Iterable, Sequence

from specs.builtins.complex_numbers import as_complex_array
from specs.ir import builders, loops
from specs.ir.attributes import UNCHECKED, LoopAttributes
from specs.ir.builders import elementwise
from specs.ir.complex_arrays import ComplexArray
from specs.ir.graph import Node
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import require
from specs.support.errors import UserError

State = list[Node | ComplexArray]
LoopBody = Callable[[State, Node | None], State]  # maps the state and the iteration index to the next state
StopCondition = Callable[[State], Node | None]


class LoopBuilder:
    """Allocates the loop scopes of one graph; see specs/ir/loops.py."""

    def __init__(self) -> None:
        self.latest_scope = 0

    def build_loop(
        self, body: LoopBody, start: State, times: int | Node, until: StopCondition | None, has_index: bool
    ) -> State:
        """Return the loop's results. `start` is promoted to the shapes and dtypes that `body` returns."""
        trip_count, is_conditional = _get_max_trip_count(times), until is not None or isinstance(times, Node)
        # The iteration index and the stop flag are the last variables.
        initial_controls = [builders.as_node(0)] * (has_index or is_conditional)
        initial_controls += [builders.as_node(False)] * is_conditional
        for _ in range(3 * len(start) + 2):
            entry_scope = self.latest_scope = self.latest_scope + 2
            initial_values = [*_flatten_state(start), *initial_controls]
            variables = loops.create_loop_variables(initial_values, entry_scope)
            # An empty array needs no variable, having only one value.
            values = [
                variable if variable.size else value for variable, value in zip(variables, initial_values, strict=True)
            ]
            state = _unflatten_state(values, start)
            index = variables[-len(initial_controls)] if initial_controls else None
            # The condition comes first, so that it precedes the scopes of the body's own loops.
            is_stopped = _build_stop_condition(index, times, until and until(state)) if is_conditional else None
            next_state = body(state, index if has_index else None)
            promoted_start = list(map(_promote_value, start, next_state))
            if promoted_start == start:
                break
            start = promoted_start
        else:
            raise UserError(f"iterate: the block must preserve the shape, but {start[0].type} grows in every iteration")
        self.latest_scope += 2
        next_values = _flatten_state(map(_promote_value, next_state, start))
        if not (trip_count and any(value.size for value in next_values)):
            return start
        if is_stopped and index:
            next_values = [elementwise(Op.WHERE, is_stopped, *pair) for pair in zip(values, next_values, strict=False)]
            next_index = elementwise(Op.ADD, index, elementwise(Op.INVERT, is_stopped))
            next_values += [next_index.with_attributes(UNCHECKED), is_stopped]
        elif index:
            next_values.append(elementwise(Op.ADD, index, 1))
        non_empty_operands = [
            triple for triple in zip(variables, initial_values, next_values, strict=True) if triple[0].size
        ]
        for variable, _, _ in non_empty_operands:
            builders.validate_buffer_size(variable)
        operands = loops.LoopOperands(*zip(*non_empty_operands, strict=True))
        loop = loops.create_loop(operands, LoopAttributes(entry_scope, self.latest_scope, trip_count, is_conditional))
        results = iter(loops.create_loop_results(loop))
        return _unflatten_state([next(results) if value.size else value for value in initial_values], start)


def _get_max_trip_count(times: int | Node) -> int:
    if isinstance(times, Node):
        if times.type != "i32[]":
            raise UserError(f"iterate: times must be an integer or an i32 scalar, got {times.type}")
        return loops.MAX_LOOP_TRIP_COUNT
    if times > loops.MAX_LOOP_TRIP_COUNT:
        raise UserError(f"iterate: times must be at most {loops.MAX_LOOP_TRIP_COUNT:,}, got {times:,}")
    return times


def _build_stop_condition(index: Node | None, times: int | Node, until_value: Node | None) -> Node:
    assert index
    if isinstance(times, Node):
        times = require(times, elementwise(Op.GREATER_EQUAL, times, 0), "iterate: times must be 0 or more")
    is_exhausted = elementwise(Op.GREATER_EQUAL, index, times)
    if until_value is None:
        return is_exhausted
    if until_value.type != "bool[]":
        raise UserError(f"iterate: until must return a bool scalar, got {until_value.type}; reduce it with all or any")
    return elementwise(Op.BITWISE_OR, is_exhausted, until_value)


def _promote_value(value: Node | ComplexArray, other: Node | ComplexArray) -> Node | ComplexArray:
    if isinstance(value, Node) and isinstance(other, Node):
        return loops.promote_to_common_type(value, other)
    return as_complex_array(value).map(lambda part: loops.promote_to_common_type(part, as_complex_array(other).real))


def _flatten_state(state: Iterable[Node | ComplexArray]) -> list[Node]:
    return [node for value in state for node in ([value] if isinstance(value, Node) else [value.real, value.imag])]


def _unflatten_state(nodes: Sequence[Node], template: State) -> State:
    """Group the first of `nodes` into values, which are complex where those of `template` are."""
    parts = iter(nodes)
    return [next(parts) if isinstance(value, Node) else ComplexArray(next(parts), next(parts)) for value in template]
