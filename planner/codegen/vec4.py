"""Computes and stores four consecutive elements at a time, which a GPU needs to reach its memory bandwidth."""

from collections.abc import Sequence
from typing import NamedTuple

from planner.codegen.expression_emitter import ExpressionEmitter
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.shader import get_element_type
from planner.codegen.templating import render_macro
from specs.ir.graph import Node
from specs.support.integers import ceil_div


class Vec4Access(NamedTuple):
    """Four consecutive elements of a `row_count` x `row_length` array. A row's last vec4 may extend past its end."""

    row_count: int
    row_length: int
    row_index: IndexExpression
    vec4_index: str  # within the row, and below `vec4s_per_row`

    @property
    def vec4s_per_row(self) -> int:
        return ceil_div(self.row_length, 4)

    @property
    def element_indices(self) -> list[IndexExpression]:
        first_index = self.row_index.multiply(self.row_length).add(
            IndexExpression.from_variable(self.vec4_index, self.vec4s_per_row).multiply(4)
        )
        return [first_index.add(min(component, self.row_length - 1)) for component in range(4)]

    @property
    def predicates(self) -> list[str]:
        """For each element, the condition that it lies within its row."""
        tail_length = self.row_length % 4 or 4
        return [
            "true" if component < tail_length else f"{self.vec4_index} != {self.vec4s_per_row - 1}u"
            for component in range(4)
        ]

    def emit_value(self, emitter: ExpressionEmitter, node: Node) -> str:
        """Return the four elements of `node` as a vec4 of its buffer's element type."""
        values = [
            emitter.emit_predicated(node, *element)
            for element in zip(self.element_indices, self.predicates, strict=True)
        ]
        words = [f"i32({value})" for value in values] if node.dtype == "bool" else values
        return f"vec4<{get_element_type(node)}>({', '.join(words)})"

    def emit_store(self, emitter: ExpressionEmitter, node: Node) -> str:
        """Return the store statements for the caller to insert. Elements past the end go to the buffer's padding."""
        shader, value = emitter.shader, emitter.emit_let(node, self.emit_value(emitter, node))
        if self.row_count == 1 or self.row_length % 4 == 0:
            return f"{shader.bind_vector_output(node, 4)}[{self.element_indices[0].divmod(4)[0]}] = {value};"
        return render_macro("codegen/vec4", "store_components", shader.bind_buffer(node), self, value)


def bind_template_results(
    emitter: ExpressionEmitter, indices: Sequence[IndexExpression], values: Sequence[str]
) -> None:
    """Make the epilogue read `values` as the elements of the group's template op at `indices`."""
    value_by_index = dict(zip(reversed(indices), reversed(values), strict=True))
    emitter.shader.shared_memory_readers[emitter.shader.group.template_ops[0]] = value_by_index.__getitem__


def emit_output_stores(emitter: ExpressionEmitter, index: IndexExpression, value: str) -> str:
    """Return statements that store every output at `index`, where the template op's result is `value`."""
    shader = emitter.shader
    bind_template_results(emitter, [index], [value])
    for node in shader.group.outputs:
        result = emitter.emit_value(node, index)
        emitter.lines.append(f"{shader.bind_buffer(node)}[{index}] = {get_element_type(node)}({result});")
    return emitter.get_source()
