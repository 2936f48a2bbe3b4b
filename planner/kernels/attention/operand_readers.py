"""Declares the WGSL functions and bindings through which an attention kernel reads its operands."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from planner.codegen.expression_emitter import ExpressionEmitter, emit_literal
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.operands import MatrixOperand, describe_operand, emit_chunk_reader, emit_element_reader
from planner.codegen.shader import ShaderBuilder
from planner.codegen.templating import render_macro
from planner.layouts.storage import CACHE_VECTOR_WIDTH, get_storage_format
from specs.ir.graph import AttentionAttributes, Node
from specs.ir.op_definitions import CACHE_OPS, get_captured_arrays, get_last_keys, get_operands, get_selection

_METADATA_OPERANDS = ("lengths", "positions", "sequence_indices", "page_table")


class KVOperand(NamedTuple):
    """The template's view of the keys or the values."""

    cache_binding: str | None
    reader: str | None  # the chunk reader, if there is no KV cache
    appended_row: str | None  # the workgroup array with the current token's row, if this kernel appends it
    unpack_function: str
    row_vectors: int

    def emit_load(self, row: str, vector_index: str) -> str:
        """Return the expression of eight packed values. A `row` is one KV head of one token."""
        if self.cache_binding:
            return f"{self.cache_binding}[{row} * {self.row_vectors}u + {vector_index}]"
        return f"{self.reader}({row}, {vector_index})"


class AttentionReaders(NamedTuple):
    query: MatrixOperand
    read_query: str  # `fn(token * heads + head, vector)`
    scale: str  # for the queries; without `modify_score`, it also converts scores to base 2
    keys: KVOperand
    values: KVOperand
    metadata: Mapping[str, str]  # the element readers of the index operands and of `selection` or `last_keys`
    modify_score: str | None  # `fn(score, head, query position, key position)`, with a result in base 2
    sink_score: str | None  # `fn(head)`, with a result in base 2


def declare_readers(shader: ShaderBuilder, node: Node) -> AttentionReaders:
    """Declare what reads the operands of the attention op `node`. The prologue must have been emitted."""
    attributes, query_operand = node.get_attributes(AttentionAttributes), describe_operand(shader.group, node.args[0])
    function = attributes.score_function
    modifies_scores = function is not None and function.modifies_scores
    metadata = declare_metadata_readers(shader, node)
    if selection := get_selection(node, node.args):
        metadata["selection"] = emit_element_reader(shader, selection)
    if last_keys := get_last_keys(node, node.args):
        metadata["last_keys"] = emit_element_reader(shader, last_keys)
    return AttentionReaders(
        query=query_operand,
        read_query=emit_chunk_reader(shader, node.args[0], query_operand),
        scale=emit_literal(shader, attributes.scale * (1 if modifies_scores else math.log2(math.e)), "f32"),
        keys=create_kv_operand(shader, node.args[1]),
        values=create_kv_operand(shader, node.args[2]),
        metadata=metadata,
        modify_score=_declare_result(shader, node, "modify_score", function.score)
        if function and modifies_scores
        else None,
        sink_score=_declare_result(shader, node, "sink_score", function.sink) if function and function.sink else None,
    )


def declare_metadata_readers(shader: ShaderBuilder, node: Node) -> dict[str, str]:
    operands = get_operands(node)
    return {name: emit_element_reader(shader, operands[name]) for name in _METADATA_OPERANDS if name in operands}


def create_kv_operand(shader: ShaderBuilder, node: Node) -> KVOperand:
    row_vectors = node.shape[-1] // CACHE_VECTOR_WIDTH
    if node.op not in CACHE_OPS:
        operand = describe_operand(shader.group, node)
        return KVOperand(None, emit_chunk_reader(shader, node, operand), None, operand.unpack_function, row_vectors)
    appended_row = shader.get_identifier(node, "tile") if shader.group.is_in_shared_memory(node) else None
    storage_format = get_storage_format(node)
    unpack_function = "" if storage_format == "F32" else shader.declare_helper(f"unpack_chunk_{storage_format}")
    return KVOperand(shader.bind_buffer(node), None, appended_row, unpack_function, row_vectors)


class _ScoreFunctionEmitter(ExpressionEmitter):
    """Emits the score function of an attention op, with its parameters bound to WGSL arguments and to operands."""

    def __init__(self, shader: ShaderBuilder, node: Node) -> None:
        super().__init__(shader)
        function = node.get_attributes(AttentionAttributes).score_function
        assert function
        shader.members.update(function.nodes)
        self._arguments = dict(zip(function.parameters, ("score", "i32(head)", "i32(query)", "i32(key)"), strict=False))
        self._operands = dict(zip(function.captured_parameters, get_captured_arrays(node, node.args), strict=True))

    def emit_value(self, node: Node, index: IndexExpression) -> str:
        return self._arguments.get(node) or super().emit_value(self._operands.get(node, node), index)


def _declare_result(shader: ShaderBuilder, node: Node, name: str, result: Node) -> str:
    """Declare the macro `name` of common.wgsl, which returns `result` of the score function of `node`."""
    emitter = _ScoreFunctionEmitter(shader, node)
    value = emitter.emit_value(result, IndexExpression())
    return shader.declare_once(
        name, lambda: render_macro("kernels/attention/common", name, emitter.get_source(), value)
    )
