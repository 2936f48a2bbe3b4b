"""Evaluates expressions into graph nodes, expanding blocks and attaching debug info to each node."""

import ast
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from specs.binding import suggestions
from specs.binding.blocks import (
    Closure,
    Scope,
    bind_arguments,
    create_scope_entries,
    has_index_parameter,
    is_callable,
    partial,
)
from specs.binding.limits import ExpansionLimiter
from specs.binding.loop_builder import LoopBuilder, State
from specs.builtins import operators, recurrent, registry
from specs.builtins.arguments import as_array, as_tuple
from specs.builtins.arithmetic import apply_elementwise
from specs.builtins.attention import CachedValue, build_attention
from specs.builtins.complex_numbers import as_real_or_complex_array
from specs.builtins.encoder_cache import EncoderCache
from specs.builtins.score_functions import trace_score_function
from specs.ir import builders
from specs.ir.batch_metadata import BatchShape
from specs.ir.complex_arrays import ComplexArray
from specs.ir.graph import DebugInfo, Node, ScoreFunction, sort_topologically
from specs.ir.opcodes import Op
from specs.parser.expressions import Expression
from specs.support.errors import SourceLocation, SpecError, UserError

MAX_CALL_DEPTH = 32


class Evaluator:
    def __init__(self, batch: BatchShape | None) -> None:
        self.debug_info: dict[Node, DebugInfo] = {}
        self.named_values: dict[str, Node] = {}
        self.batch = batch
        self.encoder_caches: list[EncoderCache] = []
        self.expansion_limiter = ExpansionLimiter()
        self._state_count = 0
        self._call_depth = 0
        self._is_in_score_block = False
        self._loop_builder = LoopBuilder()
        self._library_results: dict[Hashable, Any] = {}
        self._current_definition: DebugInfo | None = None

    def get_builtins(self) -> dict[str, Any]:
        stateful_functions = (self.cache, self.encoder_cache, self.recent, self.recurrence)
        functions = (self.repeat, self.iterate, partial, self.attention, *stateful_functions)
        methods = {function.__name__: function for function in functions}
        return create_scope_entries({**registry.BUILTIN_CONSTANTS, **registry.BUILTIN_FUNCTIONS, **methods})

    def evaluate_definition(self, name: str, expression: Expression, scope: Scope) -> Any:
        """Evaluate a line of the user's spec, and attribute the nodes that it creates to `name`."""
        outer_definition, self._current_definition = self._current_definition, DebugInfo(name, expression.location)
        value = self.evaluate(expression, scope)
        self._attach_debug_info(value)
        self._current_definition = outer_definition
        if isinstance(value, Node):
            self.named_values[name] = value
        elif isinstance(value, ComplexArray):
            self.named_values |= {f"{name}.real": value.real, f"{name}.imag": value.imag}
        return value

    def create_output_node(self, name: str, value: Any, location: SourceLocation) -> Node:
        """Convert `value` to an output array, and attach debug info to the nodes that the conversion creates."""
        array = as_real_or_complex_array(value)
        node = builders.validate_buffer_size(array.interleave() if isinstance(array, ComplexArray) else array)
        self.debug_info.update(
            dict.fromkeys(sort_topologically([node], self.debug_info.__contains__), DebugInfo(name, location))
        )
        return node

    def evaluate(self, expression: Expression, scope: Scope) -> Any:
        try:
            return self._visit(expression.tree, scope)
        except SpecError as error:
            raise error.with_caller(expression.location) from None
        except UserError as error:
            raise SpecError(str(error), expression.location) from None
        except RecursionError:
            raise SpecError("blocks and expressions are nested too deeply", expression.location) from None

    def repeat(self, block: Any, times: Any, start: Any) -> Any:
        """Run `x = block(x, i)` for each i below `times`, from x = `start`."""
        has_index = has_index_parameter("repeat", block, times)
        for index in range(times):
            start = self._call_block(block, [start, index] if has_index else [start], {}, index)
        return start

    def iterate(self, block: Any, times: Any, start: Any, until: Any = None) -> Any:
        """As `repeat`, but in a [loop on the device](arrays.md#iteration), which ends early once `until(x)` holds."""
        has_index = has_index_parameter("iterate", block, times)
        if until is not None and not isinstance(until, Closure):
            raise UserError(f"iterate: until must be a block name, got {builders.describe_value(until)}")
        initial_state = [as_real_or_complex_array(value) for value in as_tuple(start)]

        def pack_state(state: State) -> Any:
            return tuple(state) if isinstance(start, tuple) else state[0]

        def evaluate_body(state: State, index: Node | None) -> State:
            result = self._call_block(block, [pack_state(state), index] if index else [pack_state(state)], {})
            if isinstance(start, tuple) and (not isinstance(result, tuple) or len(result) != len(start)):
                raise UserError(
                    f"iterate: {block.block.name} must return a list of {len(start)} values, to match start"
                )
            return [*map(as_real_or_complex_array, result if isinstance(start, tuple) else [result])]

        def evaluate_condition(state: State) -> Node | None:
            return as_array(self._call_block(until, [pack_state(state)], {})) if until else None

        state_count, named_values = self._state_count, self.named_values
        self.named_values = {}  # the block's definitions have a different value in each iteration
        state = self._loop_builder.build_loop(
            evaluate_body, initial_state, times, evaluate_condition if until else None, has_index
        )
        self.named_values = named_values
        if self._state_count != state_count:
            raise UserError("iterate(...) cannot allocate a KV cache or recurrent state per iteration; use repeat(...)")
        return pack_state(state)

    def attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        scale: Any = None,
        window: Any = None,
        causal: Any = None,
        lengths: Any = None,
        score: Any = None,
        mask: Any = None,
        sinks: Any = None,
        selected: Any = None,
        bidirectional_images: Any = False,
    ) -> Node:
        """`softmax(q·k * scale) @ v`, on [tokens, heads, size] arrays or a batch of them. Heads may share k and v."""
        score_tracer = functools.partial(self._trace_score_function, score, mask, sinks)
        return build_attention(q, k, v, scale, window, causal, lengths, selected, bidirectional_images, score_tracer)

    def _trace_score_function(
        self, score: Any, mask: Any, sinks: Any, score_shape: tuple[int, int, int]
    ) -> tuple[ScoreFunction | None, list[Node]]:
        return trace_score_function(self._call_score_block, score, mask, sinks, score_shape)

    def _call_score_block(self, block: Any, parameters: list[Node]) -> Any:
        if not isinstance(block, Closure):
            raise UserError(f"attention: score and mask must be blocks, got {builders.describe_value(block)}")
        if self._is_in_score_block:
            raise UserError("a score or mask block cannot call attention with another such block")
        named_values, self.named_values = self.named_values, {}  # the block's definitions differ for each score
        self._is_in_score_block = True
        result = self._call_block(block, [*parameters], {})
        self.named_values, self._is_in_score_block = named_values, False
        return result

    def cache(self, x: Any) -> CachedValue:
        """Append x, one row per token, to a KV cache. Attention reads all cached rows of the sequence."""
        rows, (batch, cache_index) = as_array(x), self._allocate_state("cache")
        if rows.shape[:1] != (batch.token_count,):
            raise UserError(f"cache(...) requires x to have one row for each token, got {rows.type}")
        return CachedValue(rows, cache_index, batch)

    def encoder_cache(self, x: Any) -> EncoderCache:
        """Compute x once per request, from the [encoder](#encoder-decoders)'s outputs. Attention reads all its rows."""
        rows, (batch, cache_index) = as_array(x), self._allocate_state("encoder_cache")
        if not batch.encoder_length:
            raise UserError(
                "encoder_cache(...) needs the param max_encoder_length, and an input that the entry point 'encoder' "
                "has as an output"
            )
        if len(rows.shape) != 3:
            raise UserError(f"encoder_cache(...) requires [rows, heads, size], got {rows.type}")
        self._attach_debug_info(rows)
        self.encoder_caches.append(EncoderCache(rows, cache_index, batch))
        return self.encoder_caches[-1]

    def recent(self, x: Any, n: Any) -> Node:
        """A causal window of n rows per token, along a new last axis. The sequence is left-padded with zeros."""
        return recurrent.build_recent(x, n, *self._allocate_state("recent"))

    def recurrence(self, q: Any, k: Any, v: Any, decay: Any = 1, rate: Any = None) -> Node:
        """`q @ S`, with the per-head state update `S = decay * S + outer(k, v)`. `rate` enables the delta rule."""
        return recurrent.build_recurrence(q, k, v, decay, rate, *self._allocate_state("recurrence"))

    def _allocate_state(self, function_name: str) -> tuple[BatchShape, int]:
        """Return the batch shape, and the index of a new KV cache or recurrent state."""
        if self.batch is None:
            raise UserError(f"{function_name}(...) needs a language model: the input `tokens` and the output `logits`")
        self._state_count += 1
        return self.batch, self._state_count

    def _attach_debug_info(self, value: Any) -> None:
        if isinstance(value, Node):
            if self._current_definition and value not in self.debug_info:
                new_nodes = sort_topologically([value], self.debug_info.__contains__)
                self.expansion_limiter.count_steps(len(new_nodes))
                self.debug_info.update(dict.fromkeys(new_nodes, self._current_definition))
        elif isinstance(value, ComplexArray):
            self._attach_debug_info((value.real, value.imag))
        elif isinstance(value, CachedValue):
            self._attach_debug_info(value.rows)
        elif isinstance(value, tuple):
            for element in value:
                self._attach_debug_info(element)

    def _visit(self, tree: ast.expr, scope: Scope) -> Any:
        self.expansion_limiter.count_steps(1)
        # Half of all subexpressions are names, so they bypass the slower `match`.
        value = _look_up_name(tree.id, scope) if type(tree) is ast.Name else self._evaluate_compound(tree, scope)
        if type(value) is tuple:
            self.expansion_limiter.count_list(value)
        return value

    def _evaluate_compound(self, tree: ast.expr, scope: Scope) -> Any:
        match tree:
            case ast.BinOp():
                if type(tree.op) is ast.Pow:
                    self.expansion_limiter.count_call("power")
                return self._apply_operator(tree.op, self._visit(tree.left, scope), self._visit(tree.right, scope))
            case ast.Constant():
                return tree.value
            case ast.Call():
                values = [self._visit(arg, scope) for arg in tree.args]
                keywords = {str(keyword.arg): self._visit(keyword.value, scope) for keyword in tree.keywords}
                return self._evaluate_call(tree.func, values, keywords, scope)
            case ast.Subscript():
                index_trees = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
                subscripts = tuple([self._visit(subscript, scope) for subscript in index_trees])
                for subscript in subscripts:
                    if isinstance(subscript, Node | tuple):
                        self.expansion_limiter.count_call("gather")
                if isinstance(tree.value, ast.Name) and len(subscripts) == 1 and type(subscripts[0]) is int:
                    # Indexing a per-layer list does not count a step for each of its elements.
                    return self._evaluate_subscript(_look_up_name(tree.value.id, scope), subscripts)
                return self._evaluate_subscript(self._visit(tree.value, scope), subscripts)
            case ast.Tuple() | ast.List():
                return tuple([self._visit(element, scope) for element in tree.elts])
            case ast.Attribute():
                _reject_module_prefix(tree, scope)
                return operators.evaluate_attribute(self._visit(tree.value, scope), tree.attr)
            case ast.Slice():
                return slice(*[bound and self._visit(bound, scope) for bound in (tree.lower, tree.upper, tree.step)])
            case ast.IfExp():
                return self._visit(
                    tree.body if self._evaluate_condition(self._visit(tree.test, scope)) else tree.orelse, scope
                )
            case ast.Compare():
                self.expansion_limiter.count_steps(2 * len(tree.ops))
                values = [self._visit(operand, scope) for operand in (tree.left, *tree.comparators)]
                result = self._apply_comparison(tree.ops[0], values[0], values[1])
                for index, comparison in enumerate(tree.ops[1:], 1):
                    result = apply_elementwise(
                        Op.BITWISE_AND, result, self._apply_comparison(comparison, *values[index : index + 2])
                    )
                return result
            case ast.UnaryOp(ast.Not()):
                return not self._evaluate_condition(self._visit(tree.operand, scope))
            case ast.UnaryOp(ast.UAdd()):
                return self._visit(tree.operand, scope)
            case ast.UnaryOp():
                return self._apply_operator(tree.op, self._visit(tree.operand, scope))
            case ast.BoolOp():
                for operand in tree.values[:-1]:
                    if self._evaluate_condition(value := self._visit(operand, scope)) == isinstance(tree.op, ast.Or):
                        return value
                return self._visit(tree.values[-1], scope)
        raise AssertionError(f"the parser accepted the unsupported AST node {tree}")

    def _evaluate_subscript(self, value: Any, parts: tuple[Any, ...]) -> Any:
        if isinstance(value, ComplexArray):
            return value.map(lambda part: self._apply_subscript(part, parts))
        return self._apply_subscript(value, parts)

    def _evaluate_condition(self, value: Any) -> bool:
        return operators.as_static_bool(value)

    # SymbolicEvaluator overrides the next four methods, to validate each use of a symbolic size.

    def _apply_operator(self, operator: ast.AST, *operands: Any) -> Any:
        return operators.evaluate_operator(operator, *operands)

    def _apply_comparison(self, operator: ast.cmpop, left: Any, right: Any) -> Any:
        return operators.evaluate_comparison(operator, left, right)

    def _apply_subscript(self, value: Any, parts: tuple[Any, ...]) -> Any:
        return operators.evaluate_subscript(value, parts)

    def _call_builtin(self, function: Callable[..., Any], values: list[Any], keywords: Mapping[str, Any]) -> Any:
        return function(*values, **keywords)

    def _evaluate_call(self, callee: ast.expr, values: list[Any], keywords: Mapping[str, Any], scope: Scope) -> Any:
        target: Any
        if isinstance(callee, ast.Attribute):
            _reject_module_prefix(callee, scope)
            if callee.attr not in registry.ARRAY_METHODS:
                self._visit(callee.value, scope)
                raise UserError(
                    f"an array has no method '{callee.attr}'.{suggestions.suggest_for_unknown_method(callee.attr)}"
                )
            if callee.attr in ("reshape", "transpose") and len(values) > 1:
                values = [tuple(values)]
            target, values = registry.BUILTIN_FUNCTIONS[callee.attr], [self._visit(callee.value, scope), *values]
        elif isinstance(callee, ast.Name):
            target = _look_up_name(callee.id, scope)
            if not is_callable(target):
                target = scope.get(f"{callee.id}()", target)
        else:
            target = self._visit(callee, scope)
        if isinstance(target, Closure):
            return self._call_block(target, values, keywords)
        if not callable(target):
            raise UserError(f"'{ast.unparse(callee)}' is {builders.describe_value(target)}, not a function or a block")
        registry.check_call_arguments(target, len(values), tuple(keywords))
        self.expansion_limiter.count_call(target.__name__, (*values, *keywords.values()))
        return self._call_builtin(target, values, keywords)

    def _call_block(
        self, closure: Closure, values: list[Any], keywords: Mapping[str, Any], index: int | None = None
    ) -> Any:
        """Evaluate a block. A library block is evaluated once for equal arrays and numbers, such as position tables."""
        named_values = [*enumerate(values), *closure.bound_arguments.items(), *keywords.items()]
        if not closure.is_bundled or not all(isinstance(value, Node | int | float) for _, value in named_values):
            return self._evaluate_block(closure, values, keywords, index)
        # A repr keeps 1, 1.0 and true apart.
        key = (closure, *((name, value if isinstance(value, Node) else repr(value)) for name, value in named_values))
        if key in self._library_results:
            self.expansion_limiter.count_steps(1)
            return self._library_results[key]
        allocations = self._state_count, self._loop_builder.latest_scope
        result = self._evaluate_block(closure, values, keywords, index)
        if allocations == (self._state_count, self._loop_builder.latest_scope):
            self._library_results[key] = result
        return result

    def _evaluate_block(
        self, closure: Closure, values: list[Any], keywords: Mapping[str, Any], index: int | None
    ) -> Any:
        block = closure.block
        if self._call_depth == MAX_CALL_DEPTH:
            raise UserError(f"calls to block '{block.name}' are nested more than {MAX_CALL_DEPTH} deep")
        self.expansion_limiter.count_steps(1)
        arguments = bind_arguments(block, values, {**closure.bound_arguments, **keywords})
        scope = closure.scope.new_child(arguments)
        defaults = {name: default for name, default in block.parameters.items() if default and name not in arguments}
        self._call_depth += 1
        if closure.is_bundled or self._current_definition is None:
            # The user did not write these lines, so nodes and errors belong to the calling line.
            try:
                for name, expression in defaults.items():
                    scope[name] = self._visit(expression.tree, closure.scope)
                for name, expression in block.body.items():
                    scope[name] = self._visit(expression.tree, scope)
                result = self._visit(block.result.tree, scope)
            except SpecError:
                raise
            except UserError as error:
                raise UserError(f"in {block.name}(...): {error}") from None
        else:
            self._attach_debug_info(tuple(arguments.values()))
            scope.update({name: self.evaluate(expression, closure.scope) for name, expression in defaults.items()})
            path = self._current_definition.name
            if index is not None:
                path = f"{path[: path.rfind('.') + 1]}{block.name}[{index}]"
            for name, expression in block.body.items():
                scope[name] = self.evaluate_definition(f"{path}.{name}", expression, scope)
            result = self.evaluate_definition(path, block.result, scope)
        self._call_depth -= 1
        return result


def _look_up_name(name: str, scope: Scope) -> Any:
    for names in scope.maps:
        if name in names:
            return names[name]
    raise UserError(f"'{name}' is not defined.{suggestions.suggest_for_unknown_name(name, scope)}")


def _reject_module_prefix(tree: ast.Attribute, scope: Scope) -> None:
    if (
        isinstance(tree.value, ast.Name)
        and tree.value.id in suggestions.PYTHON_MODULE_NAMES
        and tree.value.id not in scope
    ):
        _look_up_name(tree.attr, scope)
        raise UserError(f"module prefixes are not supported; write {tree.attr} with no '{tree.value.id}.' prefix")
