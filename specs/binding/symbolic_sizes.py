"""Binds a spec with one size left symbolic.

The symbol is represented by a prime that divides no constant of the spec, so an integer or a dimension is a multiple
of the symbol exactly if it is a multiple of that prime. The evaluator admits only the operations that have the same
meaning at every size, which makes the resulting graph valid for all of them.
"""

import ast
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from specs.binding.blocks import Scope
from specs.binding.evaluator import Evaluator
from specs.builtins.indexing import expand_ellipsis
from specs.ir.batch_metadata import BatchShape
from specs.ir.complex_arrays import ComplexArray
from specs.ir.graph import Graph, Node, ScoreFunction, sort_topologically
from specs.ir.opcodes import Op
from specs.ir.row_analysis import is_symbolic
from specs.support.errors import UserError

MIN_PRIME = 67  # larger than the lengths at which builtins choose another lowering
MAX_SYMBOLIC_POSITIONS = 1 << 30  # the indices of a score block must be in range for this many
# Only a language model's errors are shown. Any other spec falls back to a plan for each size.
SIZE_DEPENDENCE = "the expression depends on the token count of a step; use the input `positions: i32[T]`, or `context`"
ROW_MIXING = "cross-token dependency within a step, which would give incorrect results in generation"
STATE_SUGGESTION = "tokens may interact only in attention(q, cache(k), cache(v)), recent(...) or recurrence(...)"

_SHAPE_FUNCTIONS = ("zeros", "ones", "reshape", "broadcast_to", "len_")


class ConstantRecorder(Evaluator):
    """Records every number and dimension of a binding in which the symbol is 1."""

    def __init__(self, batch: BatchShape | None) -> None:
        super().__init__(batch)
        self._constants: set[float] = set()

    def _visit(self, tree: ast.expr, scope: Scope) -> Any:
        value = super()._visit(tree, scope)
        for item in _flatten_value(value):
            self._constants.update(item.shape if isinstance(item, Node) else [item] * isinstance(item, int | float))
        return value

    def choose_prime(self, graph: Graph) -> int:
        """Return the first prime >= MIN_PRIME that divides no recorded constant and no literal or size in `graph`."""
        constants = self._constants | {
            node.literal_value if node.op is Op.LITERAL else node.size for node in graph.list_nodes()
        }
        primes = (n for n in itertools.count(MIN_PRIME) if all(n % divisor for divisor in range(2, n)))
        return next(prime for prime in primes if all(constant % prime for constant in constants - {0}))


class SymbolicEvaluator(Evaluator):
    """Raises UserError for a use of the symbol whose meaning changes with its value, such as `T - 1` or `T == 6`."""

    def __init__(self, batch: BatchShape | None, prime: int, *, allows_prefixes: bool = False) -> None:
        """`prime` represents the symbol. `allows_prefixes` permits `table[:T]`, and index 0 of a symbolic axis."""
        super().__init__(batch)
        self._prime = prime
        self._allows_prefixes = allows_prefixes
        self._validated_nodes: set[Node] = set()
        self._metadata = batch and batch.create_input_node()

    def _is_symbolic(self, value: Any) -> bool:
        return type(value) is int and is_symbolic(value, self._prime)

    def _has_symbol(self, value: Any) -> bool:
        return any(map(self._is_symbolic, _flatten_value(value)))

    def _visit(self, tree: ast.expr, scope: Scope) -> Any:
        value = super()._visit(tree, scope)
        arrays = [item for item in _flatten_value(value) if isinstance(item, Node)]
        for node in sort_topologically(arrays, self._validated_nodes.__contains__):
            self._validate_shape(node)
            self._validated_nodes.add(node)
        return value

    def _validate_shape(self, node: Node) -> None:
        """Reject a length such as `T + 1` or `T * T`, which the prime cannot represent."""
        changes_length = node.op in (Op.SLICE, Op.PAD, Op.WINDOW, Op.CONCATENATE) and self._metadata not in node.args
        loses_symbol = changes_length and node.size % self._prime and any(self._is_symbolic(x.size) for x in node.args)
        is_prefix = self._allows_prefixes and node.op is Op.SLICE
        if (loses_symbol and not is_prefix) or (node.args and node.size and node.size % self._prime**2 == 0):
            raise UserError(f"{ROW_MIXING}; {STATE_SUGGESTION}")

    def _trace_score_function(
        self, score: Any, mask: Any, sinks: Any, score_shape: tuple[int, int, int]
    ) -> tuple[ScoreFunction | None, list[Node]]:
        head_count, query_count, key_count = score_shape
        if not self._allows_prefixes:  # with prefixes, the caller binds each size that it runs
            query_count, key_count = (
                MAX_SYMBOLIC_POSITIONS if self._is_symbolic(count) else count for count in (query_count, key_count)
            )
        return super()._trace_score_function(score, mask, sinks, (head_count, query_count, key_count))

    def _evaluate_condition(self, value: Any) -> bool:
        _require_size_generic(not self._is_symbolic(value))
        return super()._evaluate_condition(value)

    def _apply_operator(self, operator: ast.AST, *operands: Any) -> Any:
        result = super()._apply_operator(operator, *operands)
        if self._has_symbol(operands):
            _require_size_generic(self._is_size_generic(operator, operands, result))
        return result

    def _is_size_generic(self, operator: ast.AST, operands: Sequence[Any], result: Any) -> bool:
        """Return whether `operator` on `operands` has the same meaning for every value of the symbol."""
        if isinstance(result, Node | ComplexArray):
            return not isinstance(operator, ast.Pow)  # the symbol becomes a LITERAL, a multiple of the prime
        if isinstance(result, tuple) or isinstance(operator, ast.USub):
            return True
        if len(operands) != 2 or any(type(operand) is not int for operand in operands):
            return False
        left, right = operands
        match operator:
            case ast.Mult():
                return self._is_symbolic(left) != self._is_symbolic(right)
            case ast.Add() | ast.Sub():
                return bool(left % self._prime == 0 == right % self._prime)
            case ast.FloorDiv() | ast.Mod():
                return self._is_symbolic(left) and left % right == 0
        return False

    def _apply_comparison(self, operator: ast.cmpop, left: Any, right: Any) -> Any:
        result = super()._apply_comparison(operator, left, right)
        if not isinstance(result, Node) and self._has_symbol((left, right)) and None not in (left, right):
            symbol_masks = [[self._is_symbolic(item) for item in _flatten_value(operand)] for operand in (left, right)]
            _require_size_generic(symbol_masks[0] == symbol_masks[1] and not isinstance(operator, ast.In | ast.NotIn))
        return result

    def _apply_subscript(self, value: Any, parts: tuple[Any, ...]) -> Any:
        if not isinstance(value, Node):
            _require_size_generic(not self._has_symbol(parts))
            return super()._apply_subscript(value, parts)
        axis_parts = [part for part in expand_ellipsis(parts, value) if part is not None]
        for part, length in zip(axis_parts, value.shape, strict=True):
            if isinstance(part, slice) and self._is_symbolic(length):
                self._validate_symbolic_axis_slice(part)
            elif self._has_symbol(part):
                is_prefix = isinstance(part, slice) and part == slice(None, part.stop) and 0 < part.stop <= length
                _require_size_generic(self._allows_prefixes and is_prefix)
            elif self._allows_prefixes and self._is_symbolic(length):
                _require_size_generic(part == 0)
        return super()._apply_subscript(value, parts)

    def _validate_symbolic_axis_slice(self, part: slice) -> None:
        """Reject constant slice bounds on a symbolic axis, except for a start offset smaller than the stride."""
        step = 1 if part.step is None else part.step
        is_offset = part.start is None or self._is_symbolic(part.start) or part.start in range(max(0, step))
        if self._is_symbolic(step) or not is_offset or not (part.stop is None or self._is_symbolic(part.stop)):
            raise UserError(f"{ROW_MIXING}; {STATE_SUGGESTION}")

    def _call_builtin(self, function: Callable[..., Any], values: list[Any], keywords: Mapping[str, Any]) -> Any:
        name = function.__name__
        arguments = {"repeat": values[:2], "iterate": values[:2]}.get(name, values)
        is_shape_argument = name in _SHAPE_FUNCTIONS or (name == "arange" and len(values) + len(keywords) == 1)
        _require_size_generic(is_shape_argument or not self._has_symbol((*arguments, *keywords.values())))
        return super()._call_builtin(function, values, keywords)


def bind_with_prime(
    build_graph: Callable[[int, Evaluator], Graph],
    get_batch: Callable[[int], BatchShape | None],
    *,
    allows_prefixes: bool = False,
) -> tuple[Graph, int]:
    """Return the graph in which a prime represents the symbol, and that prime. Both callbacks take its value."""
    recorder = ConstantRecorder(get_batch(1))
    prime = recorder.choose_prime(build_graph(1, recorder))
    return build_graph(prime, SymbolicEvaluator(get_batch(prime), prime, allows_prefixes=allows_prefixes)), prime


def _require_size_generic(is_size_generic: bool) -> None:
    if not is_size_generic:
        raise UserError(SIZE_DEPENDENCE)


def _flatten_value(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    elif isinstance(value, ComplexArray):
        value = value.real, value.imag
    if isinstance(value, tuple):
        for item in value:
            yield from _flatten_value(item)
    else:
        yield value
