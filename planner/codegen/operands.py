"""Matmul and attention operands: the cost of reading one, and the WGSL function that reads it."""

from typing import NamedTuple

from planner.codegen.expression_emitter import ExpressionEmitter
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.shader import ShaderBuilder
from planner.codegen.templating import render_macro
from planner.fusion.groups import FusionGroup
from planner.layouts.quantization_formats import INTEGER_FORMATS, QUANT_BLOCK_SIZE, QUANT_FORMATS, QuantFormat
from planner.layouts.storage import (
    ACTIVATION_QUANT_FORMAT,
    ELEMENT_BYTES,
    find_chunk_source,
    get_quant_format,
    get_storage_format,
    preserves_chunks,
)
from specs.ir.graph import Node, strip_reshapes
from specs.ir.op_definitions import VIEW_OPS
from specs.ir.opcodes import Op
from specs.support.integers import ceil_div

FLOAT_CHUNK_SIZE = 8  # values per chunk of an unquantized operand
HALF_FORMATS = ("F16", "BF16")
FP8_UNPACK_COST = 32
VIEW_COST = 4  # instructions that each view adds to a chunk's address computation


class MatrixOperand(NamedTuple):
    """A matrix that is read one chunk of a row at a time. Equal operands have equal cost."""

    format: str  # a quantized format, int8, or a float format
    in_shared_memory: bool
    chunk_size: int
    loads_per_chunk: int
    words_per_chunk: int
    unpack_cost: int

    @property
    def quant_format(self) -> QuantFormat | None:
        """The format, if chunks unpack to a `Block` of integer codes."""
        return INTEGER_FORMATS.get(self.format)

    @property
    def unpack_function(self) -> str:
        """The WGSL function that converts a loaded chunk to a `Block` or eight floats; empty if none is needed."""
        return (
            f"{self.format}_unpack"
            if self.format in QUANT_FORMATS
            else f"unpack_chunk_{self.format}" * (self.format in HALF_FORMATS)
        )

    def emit_unpack(self, raw: str) -> str:
        return f"{self.unpack_function}({raw})"

    @property
    def chunk_bytes(self) -> float:
        return self.chunk_size * ELEMENT_BYTES[self.format]


def describe_operand(group: FusionGroup, matrix: Node, *, allow_quantized: bool = False) -> MatrixOperand:
    """Return how `group` reads `matrix`. With `allow_quantized`, a quantized weight is read in whole blocks."""
    if allow_quantized and (quant_format := get_quant_format(matrix, group.inputs)):
        return MatrixOperand(
            quant_format.name,
            False,
            QUANT_BLOCK_SIZE,
            len(quant_format.planes),
            quant_format.block_words,
            quant_format.dequantize_cost,
        )
    if matrix.op is Op.QUANTIZE_ACTIVATIONS and matrix is not group.skipped_quantization:
        return MatrixOperand(ACTIVATION_QUANT_FORMAT, group.is_in_shared_memory(matrix), QUANT_BLOCK_SIZE, 3, 12, 2)
    base = matrix
    while (base.op in VIEW_OPS or base.op is Op.QUANTIZE_ACTIVATIONS) and not group.is_in_shared_memory(base):
        base = base.args[0]
    source, in_shared_memory = _find_source(group, matrix, FLOAT_CHUNK_SIZE), group.is_in_shared_memory(base)
    if not in_shared_memory and source is None and (views := _find_vec4_views(group, matrix)):
        return MatrixOperand(
            "F32",
            False,
            FLOAT_CHUNK_SIZE,
            2,
            FLOAT_CHUNK_SIZE,
            2 + VIEW_COST * sum(view.op is not Op.RESHAPE for view in views),
        )
    if in_shared_memory or source is None or (storage_format := get_storage_format(source)) in INTEGER_FORMATS:
        return MatrixOperand(
            "F32",
            in_shared_memory,
            FLOAT_CHUNK_SIZE,
            FLOAT_CHUNK_SIZE,
            FLOAT_CHUNK_SIZE,
            0 if in_shared_memory else 2 * FLOAT_CHUNK_SIZE,
        )
    if storage_format in QUANT_FORMATS:  # two words of FP8 codes, and their scale
        return MatrixOperand(storage_format, False, FLOAT_CHUNK_SIZE, 2, 3, FP8_UNPACK_COST)
    word_count = int(FLOAT_CHUNK_SIZE * ELEMENT_BYTES[storage_format]) // 4
    return MatrixOperand(
        storage_format,
        False,
        FLOAT_CHUNK_SIZE,
        word_count // 4,
        word_count,
        2 + (FLOAT_CHUNK_SIZE if word_count < FLOAT_CHUNK_SIZE else 0),
    )


def _find_source(group: FusionGroup, matrix: Node, chunk_size: int) -> Node | None:
    return find_chunk_source(
        matrix.args[0] if matrix.op is Op.QUANTIZE_ACTIVATIONS else matrix, chunk_size, group.inputs
    )


def _find_vec4_views(group: FusionGroup, matrix: Node) -> list[Node]:
    """Return the views from `matrix` to an f32 buffer if each chunk is two of its vec4s or padding, else []."""
    views = []
    node = matrix.args[0] if matrix.op is Op.QUANTIZE_ACTIVATIONS else matrix
    while node not in group.inputs and node.op in VIEW_OPS and preserves_chunks(node, FLOAT_CHUNK_SIZE):
        views.append(node)
        node = node.args[0]
    return (
        views
        if node in group.inputs and get_storage_format(node) == "F32" and matrix.shape[-1] % FLOAT_CHUNK_SIZE == 0
        else []
    )


def _emit_chunk_index(shader: ShaderBuilder, matrix: Node, chunk_size: int) -> tuple[Node, str, str]:
    """Return the node whose buffer holds `matrix`, and the statements and expression of a chunk's index in it."""
    source, row_length = _find_source(shader.group, matrix, chunk_size), matrix.shape[-1]
    assert source
    start = (
        IndexExpression.from_variable("row", matrix.size // row_length)
        .multiply(row_length)
        .add(IndexExpression.from_variable("chunk", row_length // chunk_size).multiply(chunk_size))
    )
    emitter = ExpressionEmitter(shader)
    chunk_index = emitter.emit_address(matrix, start, source)[0].divmod(chunk_size)[0]
    return source, emitter.get_source(), str(chunk_index)


def emit_chunk_reader(shader: ShaderBuilder, matrix: Node, operand: MatrixOperand, tile_rows: int = 1) -> str:
    """Declare `fn(row, chunk)` and return its name. It only loads, so that a kernel can unpack the chunk later."""
    row_length = matrix.shape[-1]
    chunk_count = ceil_div(row_length, operand.chunk_size)
    name = shader.get_identifier(matrix, "chunk")

    def emit_declaration() -> str:
        if quant_format := QUANT_FORMATS.get(operand.format):
            source, statements, chunk_index = _emit_chunk_index(shader, matrix, operand.chunk_size)
            is_row_aligned = chunk_count % 16 == 0 and source is strip_reshapes(matrix)
            return render_macro(
                "codegen/dequantization",
                "chunk_reader",
                name,
                shader.bind_buffer(source),
                quant_format,
                statements,
                chunk_index,
                is_row_aligned,
            )
        if operand.format == ACTIVATION_QUANT_FORMAT:
            shader.declare_once(
                "ActivationBlock", lambda: render_macro("codegen/activation_quantization", "block_type")
            )
            if operand.in_shared_memory:
                return render_macro(
                    "codegen/activation_quantization",
                    "shared_chunk_reader",
                    name,
                    shader.get_identifier(matrix, "tile"),
                    chunk_count,
                    tile_rows,
                )
            return render_macro(
                "codegen/activation_quantization",
                "chunk_reader",
                name,
                shader.bind_buffer(matrix),
                chunk_count,
                matrix.size // QUANT_BLOCK_SIZE,
            )
        if operand.format in HALF_FORMATS:
            shader.declare_helper(operand.unpack_function)
            source, statements, chunk_index = _emit_chunk_index(shader, matrix, FLOAT_CHUNK_SIZE)
            load = f"{shader.bind_buffer(source)}[{chunk_index}]"
            return render_macro(
                "codegen/shader", "function", f"{name}(row: u32, chunk: u32) -> vec4<u32>", statements, load
            )
        emitter = ExpressionEmitter(shader)
        start = IndexExpression.from_variable("row", matrix.size // row_length).multiply(row_length)
        views = [] if operand.in_shared_memory else _find_vec4_views(shader.group, matrix)
        view_ops = {view.op for view in views}
        if Op.PAD in view_ops and Op.BROADCAST not in view_ops:  # `emit_address` does not support broadcasts
            source = views[-1].args[0]
            source_index, conditions = emitter.emit_address(
                matrix,
                start.add(IndexExpression.from_variable("chunk", chunk_count).multiply(FLOAT_CHUNK_SIZE)),
                source,
            )
            return render_macro(
                "codegen/shader",
                "padded_reader",
                name,
                emitter.get_source(),
                shader.bind_buffer(source),
                source_index.divmod(4)[0],
                conditions,
            )
        values = []
        for offset in range(FLOAT_CHUNK_SIZE):
            # The number of chunks that contain this offset. Elements past the end of the row are zero.
            valid_chunk_count = ceil_div(row_length - offset, FLOAT_CHUNK_SIZE)
            chunk = "chunk" if valid_chunk_count == chunk_count else f"min(chunk, {valid_chunk_count - 1}u)"
            value = (
                emitter.emit_value(
                    matrix,
                    start.add(IndexExpression.from_variable(chunk, valid_chunk_count).multiply(FLOAT_CHUNK_SIZE)).add(
                        offset
                    ),
                )
                if valid_chunk_count
                else "0.0"
            )
            values.append(
                value
                if valid_chunk_count in (0, chunk_count)
                else f"select(0.0, {value}, chunk < {valid_chunk_count}u)"
            )
        return render_macro(
            "codegen/shader",
            "function",
            f"{name}(row: u32, chunk: u32) -> mat2x4<f32>",
            emitter.get_source(),
            f"mat2x4<f32>({', '.join(values)})",
        )

    return shader.declare_once(name, emit_declaration)


def emit_element_reader(shader: ShaderBuilder, array: Node) -> str:
    """Declare `fn(index)`, which returns one element of `array`, and return its name."""
    name = shader.get_identifier(array, "element")

    def emit_declaration() -> str:
        emitter = ExpressionEmitter(shader)
        value = emitter.emit_value(array, IndexExpression.from_variable("index", array.size))
        return render_macro(
            "codegen/shader", "function", f"{name}(index: u32) -> {array.dtype}", emitter.get_source(), value
        )

    return shader.declare_once(name, emit_declaration)
