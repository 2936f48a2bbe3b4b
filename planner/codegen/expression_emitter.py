"""Generates the WGSL statements that compute individual elements of a fusion group's nodes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from planner.codegen.index_arithmetic import IndexExpression, get_row_major_strides
from planner.codegen.shader import ShaderBuilder, get_element_type
from planner.codegen.templating import render_macro
from planner.fusion.nodes import ELEMENTWISE_LOOP_UNROLL
from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.layouts.storage import get_storage_format
from specs.ir.attributes import PadAttributes, SliceAttributes
from specs.ir.graph import DType, ElementwiseLoopAttributes, Node, Shape
from specs.ir.op_definitions import STREAMING_OPS
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import get_check

_MAX_INLINE_TERM_LENGTH = 32  # in characters; a longer index term is assigned to a local variable

_EXPRESSIONS = {
    **{op: f"{op}({{0}})" for op in (Op.EXP, Op.SQRT, Op.FLOOR, Op.CEIL, Op.ABS)},
    Op.NEGATIVE: "-({0})",
    Op.ADD: "{0} + {1}",
    Op.SUBTRACT: "{0} - {1}",
    Op.MULTIPLY: "{0} * {1}",
    Op.DIVIDE: "{0} / {1}",
    Op.LESS: "({0}) < {1}",
    Op.LESS_EQUAL: "{0} <= {1}",
    Op.GREATER: "{0} > {1}",
    Op.GREATER_EQUAL: "{0} >= {1}",
    Op.EQUAL: "{0} == {1}",
    Op.NOT_EQUAL: "!({0} == {1})",
    Op.BITWISE_AND: "{0} & {1}",
    Op.BITWISE_OR: "{0} | {1}",
    Op.BITWISE_XOR: "{0} ^ {1}",
    Op.INVERT: "~{0}",
    Op.WHERE: "select({2}, {1}, {0})",
    Op.TO_F32: "f32({0})",
    Op.TO_I32: "i32({0})",
    Op.TO_U32: "u32({0})",
    Op.TO_BOOL: "bool({0})",
    Op.CHECK: "({0})",
    Op.CHECK_RANGE: "min(max({0}, {1}), {2})",
}
_TYPED_EXPRESSIONS = {
    (Op.INVERT, "bool"): "!{0}",
    (Op.BITWISE_XOR, "bool"): "{0} != {1}",
    (Op.NEGATIVE, "u32"): "0u - {0}",
    **{(Op.MAXIMUM, dtype): "max({0}, {1})" for dtype in ("i32", "u32")},
    **{(Op.MINIMUM, dtype): "min({0}, {1})" for dtype in ("i32", "u32")},
}


def emit_operation(shader: ShaderBuilder, op: Op, dtype: DType, args: Sequence[str]) -> str:
    """Return the expression of an element-wise operation whose result has type `dtype`."""
    if pattern := _TYPED_EXPRESSIONS.get((op, dtype)) or _EXPRESSIONS.get(op):
        return pattern.format(*args)
    return f"{shader.declare_math(f'{op}_{dtype}')}({', '.join(args)})"


def emit_literal(shader: ShaderBuilder, value: float, dtype: DType) -> str:
    if dtype == "bool":
        return str(bool(value)).lower()
    if dtype == "u32":
        return f"{value}u"
    if dtype == "i32":
        return f"{value}i" if value >= 0 else f"i32({value})"
    with np.errstate(over="ignore"):
        f32_value = np.float32(value)
    if not np.isfinite(f32_value):
        return f"{shader.declare_helper('from_bits')}({f32_value.view(np.uint32):#x}u)"
    return f"({f32_value!s}f)" if np.signbit(f32_value) else f"{f32_value!s}f"


def _emit_unpadded_coordinate(coordinate: str, pad_before: int, length: int, mode: str) -> str:
    """Return WGSL that maps `coordinate` of a padded axis to the source axis. Constant padding clamps it."""
    if mode in ("constant", "edge") or length == 1:
        return f"clamp({coordinate}, {pad_before}u, {pad_before + length - 1}u) - {pad_before}u"
    period = {"wrap": length, "reflect": 2 * length - 2, "symmetric": 2 * length}[mode]
    phase = f"({coordinate} + {-pad_before % period}u) % {period}u"
    return phase if mode == "wrap" else f"min({phase}, {period - (mode == 'symmetric')}u - {phase})"


class PrefetchedLoad(NamedTuple):
    name: str
    wgsl_type: str
    expression: str  # valid outside the block that uses the load


class ExpressionEmitter:
    """Emits one block of statements, with common subexpression elimination."""

    def __init__(
        self, shader: ShaderBuilder, prefetched_loads: list[PrefetchedLoad] | None = None, unroll_index: int = 0
    ) -> None:
        """If `prefetched_loads` is given, append to it the loads whose indices depend on no value of the block.

        `unroll_index` is the position of the block in an unrolled loop, and appears in the names of those loads.
        """
        self.shader = shader
        self.lines: list[str] = []
        self._prefetched_loads = prefetched_loads
        self._unroll_index = unroll_index
        self._cache: dict[object, str] = {}
        self._predicate = "true"

    def get_source(self) -> str:
        return "\n".join(self.lines)

    def emit_value(self, node: Node, index: IndexExpression) -> str:
        """Return the WGSL expression of the element of `node` at `index`, emitting the statements that it needs."""
        key = node, index, self._predicate
        if key not in self._cache:
            if node in self.shader.shared_memory_readers:
                result = self.emit_let(node, self.shader.shared_memory_readers[node](index))
            else:
                result = self.emit_op(node, index) if node in self.shader.members else self._emit_load(node, index)
            self._cache[key] = result
        return self._cache[key]

    def emit_predicated(self, node: Node, index: IndexExpression, predicate: str) -> str:
        """Like `emit_value`, but the element's run-time checks fail only where `predicate` holds."""
        self._predicate = predicate if self.shader.has_checks else "true"
        result = self.emit_value(node, index)
        self._predicate = "true"
        return result

    def emit_let(self, name_hint: Node | str, expression: str) -> str:
        """Return the name of a local variable that holds `expression`. Its first use declares it after `name_hint`."""
        if expression not in self._cache:
            name = self._cache[expression] = self.shader.create_identifier(name_hint)
            self.lines.append(f"let {name} = {expression};")
        return self._cache[expression]

    def emit_op(self, node: Node, index: IndexExpression) -> str:
        """Return the expression of `node` at `index`, computed from its arguments even if it is in shared memory."""
        match node.op:
            case Op.LITERAL:
                return emit_literal(self.shader, node.literal_value, node.dtype)
            case Op.IOTA:
                return self.emit_let("position", f"{node.dtype}({index})")
            case Op.RESHAPE | Op.COPY | Op.QUANTIZE_ACTIVATIONS:
                return self.emit_value(node.args[0], index)
            case Op.BROADCAST:
                return self._emit_broadcast(node.args[0], node.shape, index)
            case Op.TRANSPOSE | Op.SLICE | Op.WINDOW | Op.GATHER:
                return self.emit_value(node.args[0], self._emit_view_index(node, index))
            case Op.PAD:
                operand_index, in_bounds = self._emit_pad_index(node, index)
                value = self.emit_value(node.args[0], operand_index)
                return self.emit_let(node, f"select({node.dtype}(), {value}, {in_bounds})") if in_bounds else value
            case Op.CONCATENATE:
                return self._emit_concatenate(node, index)
            case Op.ELEMENTWISE_LOOP:
                return self._emit_elementwise_loop(node, index)
        args = [self._emit_broadcast(arg, node.shape, index) for arg in node.args]
        if all(arg.op is Op.LITERAL for arg in node.args):
            args[0] = self.emit_let(node, args[0])  # the compiler rejects constant expressions such as log(0)
        if node.op is Op.WHERE:
            args[0] += self._emit_nan_guard(node, args)
        result = self.emit_let(
            node, self._emit_identity(node, args) or emit_operation(self.shader, node.op, node.dtype, args)
        )
        if check := get_check(node):
            failure = self.shader.declare_check(check)
            self.lines.append(
                render_macro(
                    "codegen/runtime_checks", "record_failure", failure, node.op, args, result, self._predicate
                )
            )
        return result

    def _emit_nan_guard(self, node: Node, args: Sequence[str]) -> str:
        """Return a suffix for the condition of the `where` op `node`, or "" if it needs none.

        The suffix keeps `where(x < y, x, y)` from compiling to `min`, which treats NaN differently.
        """
        condition, *branches = node.args
        if node.dtype != "f32" or condition.op not in (Op.LESS, Op.LESS_EQUAL, Op.GREATER, Op.GREATER_EQUAL):
            return ""
        compared_operands = [text for branch, text in zip(branches, args[1:], strict=True) if branch in condition.args]
        if len(compared_operands) < 2:
            return ""
        self.shader.declare_math("float_bits")
        return "".join(f" & !is_nan({text})" for text in compared_operands)

    def _emit_identity(self, node: Node, args: Sequence[str]) -> str | None:
        """Return `x != x`, `x - x` or `x * 0` as a test of the bits of x, or None if `node` is none of these.

        Compilers fold these expressions as if x were always finite.
        """
        if len(args) != 2 or node.args[0].dtype != "f32":
            return None
        is_zero = [arg.op is Op.LITERAL and arg.literal_value == 0 for arg in node.args]
        is_reflexive = args[0] == args[1]
        if is_reflexive and node.op in (Op.NOT_EQUAL, Op.EQUAL, Op.LESS_EQUAL, Op.GREATER_EQUAL):
            pattern = "is_nan({0})" if node.op is Op.NOT_EQUAL else "!is_nan({0})"
        elif is_reflexive and node.op is Op.SUBTRACT:
            pattern = "nan_unless_finite({0}, 0.0)"
        elif node.op is Op.MULTIPLY and any(is_zero):
            pattern = "nan_unless_finite({1}, {0} * {1})" if is_zero[0] else "nan_unless_finite({0}, {0} * {1})"
        else:
            return None
        self.shader.declare_math("float_bits")
        return pattern.format(*args)

    def emit_address(self, node: Node, index: IndexExpression, source: Node) -> tuple[IndexExpression, list[str]]:
        """Return the index into `source` of an element of its view `node`, and its non-padding conditions."""
        conditions = []
        while node is not source:
            if node.op is Op.PAD:
                index, in_bounds = self._emit_pad_index(node, index)
                conditions += [in_bounds] if in_bounds else []
            elif node.op not in (Op.RESHAPE, Op.QUANTIZE_ACTIVATIONS):
                index = self._emit_view_index(node, index)
            node = node.args[0]
        return index, conditions

    def _emit_pad_index(self, node: Node, index: IndexExpression) -> tuple[IndexExpression, str | None]:
        """Return the operand index of a pad's element and, if it may be a zero, the condition that it is not."""
        axis, pad_before, mode = node.get_attributes(PadAttributes)
        length, inner_size = node.args[0].shape[axis], math.prod(node.shape[axis + 1 :])
        quotient, inner_index = index.divmod(inner_size)
        outer_index, axis_index = quotient.divmod(node.shape[axis])
        in_bounds = None
        if pad_before <= axis_index.constant and axis_index.max_value < pad_before + length:
            axis_index = axis_index.add(-pad_before)
        else:
            padded_coordinate = self.emit_let("coord", str(axis_index))
            if mode == "constant":  # the unsigned difference wraps around, so one comparison tests both bounds
                in_bounds = self.emit_let("in_bounds", f"{padded_coordinate} - {pad_before}u < {length}u")
            axis_index = IndexExpression.from_local(
                self.emit_let("coord", _emit_unpadded_coordinate(padded_coordinate, pad_before, length, mode)), length
            )
        return self._bind_long_terms(
            outer_index.multiply(length).add(axis_index).multiply(inner_size).add(inner_index)
        ), in_bounds

    def _emit_view_index(self, node: Node, index: IndexExpression) -> IndexExpression:
        """Return the operand index of the element at `index` of a transpose, slice, window or gather."""
        strides = get_row_major_strides(node.args[0].shape)
        if node.op is Op.GATHER:
            index = self._emit_gather_index(node, index)
        elif node.op is Op.TRANSPOSE:
            index = index.apply_strides(node.shape, [strides[axis] for axis in node.permutation])
        elif node.op is Op.WINDOW:
            index = index.apply_strides(node.shape, [*strides[: node.axis + 1], *strides[node.axis :]])
        else:
            starts, steps = (
                [value * stride for value, stride in zip(values, strides, strict=True)]
                for values in node.get_attributes(SliceAttributes)
            )
            index = index.apply_strides(node.shape, steps, sum(starts))
        return self._bind_long_terms(index)

    def _bind_long_terms(self, index: IndexExpression) -> IndexExpression:
        """Return `index` with each long term replaced by a local variable."""
        terms = [
            term._replace(text=self.emit_let("ix", term.text)) if len(term.text) > _MAX_INLINE_TERM_LENGTH else term
            for term in index.terms
        ]
        return IndexExpression(tuple(terms), index.constant)

    def _emit_buffer_read(self, node: Node, buffer: str, indices: Sequence[IndexExpression], wgsl_type: str) -> str:
        """Return a variable that holds `buffer` subscripted by `indices`, prefetched if the indices can be hoisted."""
        expression = buffer + "".join(f"[{index}]" for index in indices)
        if self._prefetched_loads is not None and expression not in self._cache:
            hoisted_indices = [index.format_hoisted() for index in indices]
            if None not in hoisted_indices:
                name = self._cache[expression] = f"{self.shader.create_identifier(node)}_prefetch{self._unroll_index}"
                subscripts = "".join(f"[{index}]" for index in hoisted_indices)
                self._prefetched_loads.append(PrefetchedLoad(name, wgsl_type, buffer + subscripts))
        return self.emit_let(node, expression)

    def _emit_broadcast(self, arg: Node, shape: Shape, index: IndexExpression) -> str:
        """Return the element at `index` of `arg` broadcast to `shape`."""
        if arg.size != math.prod(shape):
            strides = [
                stride if length > 1 else 0
                for length, stride in zip(arg.shape, get_row_major_strides(arg.shape), strict=True)
            ]
            index = self._bind_long_terms(index.apply_strides(shape, [0] * (len(shape) - len(strides)) + strides))
        return self.emit_value(arg, index)

    def _emit_gather_index(self, node: Node, index: IndexExpression) -> IndexExpression:
        """Return the table index that the gather `node` reads for its element at `index`."""
        table, ids = node.args
        length, inner_size = table.shape[node.axis], math.prod(table.shape[node.axis + 1 :])
        quotient, inner_index = index.divmod(inner_size)
        outer_index, ids_index = quotient.divmod(ids.size)
        bounds = [arg.literal_value for arg in ids.args[1:]] if ids.op is Op.CHECK_RANGE else None
        is_clamped = bounds == [-length, length - 1]
        normalize_index = self.shader.declare_helper("wrap_index" if is_clamped else "normalize_index")
        row_id = self.emit_value(ids, self._bind_long_terms(ids_index))
        row = self.emit_let("row", f"{normalize_index}({row_id}, {length}i)")
        return (
            outer_index.multiply(length)
            .add(IndexExpression.from_local(row, length))
            .multiply(inner_size)
            .add(inner_index)
        )

    @property
    def _can_read_past_end(self) -> bool:
        shader = self.shader
        return (
            not shader.shared_memory_readers
            and not shader.has_checks
            and all(node.op in STREAMING_OPS for node in shader.group.template_ops)
        )

    def _emit_concatenate(self, node: Node, index: IndexExpression) -> str:
        inner_size = math.prod(node.shape[node.axis + 1 :])
        quotient, inner_index = index.divmod(inner_size)
        outer_index, axis_index = quotient.divmod(node.shape[node.axis])
        first_operand, padding_operand = node.args[0], node.args[-1]
        is_constant_padding = (
            len(node.args) == 2 and padding_operand.op is Op.BROADCAST and padding_operand.args[0].op is Op.LITERAL
        )
        if (
            is_constant_padding
            and first_operand.size > padding_operand.size
            and axis_index.terms
            and self._can_read_past_end
        ):
            # Without a branch, loads stay vectorized and overlap. A load past the end of a buffer is harmless.
            length = first_operand.shape[node.axis]
            value = self.emit_value(
                first_operand, outer_index.multiply(length).add(axis_index).multiply(inner_size).add(inner_index)
            )
            return self.emit_let(
                node,
                f"select({self.emit_value(padding_operand, IndexExpression())}, {value}, {axis_index} < {length}u)",
            )
        result = self.shader.create_identifier(node)
        self.lines.append(f"var {result} = {node.dtype}();")
        start = 0
        for operand in node.args:
            length = operand.shape[node.axis]

            def emit_assignment(coordinate: IndexExpression, operand: Node = operand, length: int = length) -> None:
                part_index = self._bind_long_terms(
                    outer_index.multiply(length).add(coordinate).multiply(inner_size).add(inner_index)
                )
                self.lines.append(f"{result} = {self.emit_value(operand, part_index)};")

            if start <= axis_index.constant and axis_index.max_value < start + length:
                emit_assignment(axis_index.add(-start))
            elif axis_index.constant < start + length and axis_index.max_value >= start:
                # The unsigned difference wraps around, so one comparison tests both bounds.
                part_index = self.emit_let("coord", f"{axis_index} - {start}u")
                self.emit_guarded(
                    f"{part_index} < {length}u",
                    lambda part_index=part_index, length=length: emit_assignment(
                        IndexExpression.from_local(part_index, length)
                    ),  # type: ignore[misc]
                )
            start += length
        return result

    def _emit_elementwise_loop(self, node: Node, index: IndexExpression) -> str:
        """Return the variable that holds the result of the loop `node`. A body's state variables share one loop."""
        shader, (body, state_index) = self.shader, node.get_attributes(ElementwiseLoopAttributes)
        key = (body, node.args, node.shape, index, self._predicate)
        if (key, state_index) not in self._cache:
            args = [self._emit_broadcast(arg, node.shape, index) for arg in node.args]
            state_names = [shader.create_identifier("state") for _ in body.next_values]
            shader.members.update(body.nodes)
            body_emitter = ExpressionEmitter(shader)
            parameter_bindings = zip(body.parameters, [*state_names, *args[len(state_names) :]], strict=True)
            body_emitter._predicate = self._predicate
            body_emitter._cache = {
                (parameter, IndexExpression(), self._predicate): text for parameter, text in parameter_bindings
            }
            next_names = [
                body_emitter.emit_let("next", f"({body_emitter.emit_value(next_value, IndexExpression())})")
                for next_value in body.next_values
            ]
            state = list(
                zip(state_names, args, next_names, [next_value.dtype for next_value in body.next_values], strict=False)
            )
            self.lines.append(
                render_macro(
                    "codegen/stage_emitter",
                    "elementwise_loop",
                    state,
                    body_emitter.get_source(),
                    body.trip_count,
                    ELEMENTWISE_LOOP_UNROLL,
                )
            )
            self._cache |= {(key, variable_index): name for variable_index, name in enumerate(state_names)}
        return self._cache[key, state_index]

    def emit_guarded(self, condition: str, emit_body: Callable[[], None]) -> None:
        """Wrap the statements of `emit_body` in a branch on `condition`. Their locals go out of scope after it."""
        outer_cache = dict(self._cache)
        self.lines.append(f"if ({condition}) {{")
        emit_body()
        self.lines.append("}")
        self._cache = outer_cache

    def _emit_load(self, node: Node, index: IndexExpression) -> str:
        """Return the expression that loads `node` at `index`. Constant components of one vec4 share a load."""
        buffer, storage_format = self.shader.bind_buffer(node), get_storage_format(node)
        if storage_format in QUANT_FORMATS:
            reader = self.shader.declare_once(
                f"{buffer}_value",
                lambda: render_macro("codegen/dequantization", "element_reader", buffer, QUANT_FORMATS[storage_format]),
            )
            return self.emit_let(node, f"{reader}({index})")
        word_index, half_index = index.divmod(2 if storage_format in ("F16", "BF16") else 1)
        vec4_index, component = word_index.divmod(4)
        element_type = get_element_type(node)
        if component.terms:
            loaded_word = self._emit_buffer_read(node, buffer, (vec4_index, component), element_type)
        else:
            vec4 = self._emit_buffer_read(node, buffer, (vec4_index,), f"vec4<{element_type}>")
            loaded_word = f"{vec4}.{'xyzw'[component.constant]}"
        if storage_format in ("F16", "BF16"):
            unpack_function = (
                "unpack2x16float" if storage_format == "F16" else self.shader.declare_helper("unpack_bf16")
            )
            return f"{self.emit_let(node, f'{unpack_function}({loaded_word})')}[{half_index}]"
        return f"bool({loaded_word})" if node.dtype == "bool" else loaded_word
