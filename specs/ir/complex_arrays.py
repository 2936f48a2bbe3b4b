"""Complex arrays, as pairs of f32 nodes. The IR has no complex dtype, so complex arithmetic fuses as any other does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from specs.ir import builders
from specs.ir.builders import Operand, elementwise
from specs.ir.graph import Node, Shape, create_node, strip_reshapes
from specs.ir.opcodes import Op


@dataclass(frozen=True, repr=False)
class ComplexArray:
    real: Node
    imag: Node  # of the same shape

    @staticmethod
    def from_parts(real: Operand, imag: Operand) -> ComplexArray:
        """Return `real + 1j * imag`, with both parts converted to f32 and broadcast."""
        parts = builders.cast(real, "f32"), builders.cast(imag, "f32")
        shape = builders.broadcast_shapes(*(part.shape for part in parts))
        return ComplexArray(*(builders.broadcast(part, shape) for part in parts))

    @staticmethod
    def from_angle(angle: Node) -> ComplexArray:
        return ComplexArray(elementwise(Op.COS, angle), elementwise(Op.SIN, angle))

    @staticmethod
    def from_interleaved(pairs: Node) -> ComplexArray:
        """Return the array whose parts alternate along the last axis of `pairs`, which is NumPy's memory layout."""
        parts = (builders.slice_axis(pairs, len(pairs.shape) - 1, range(index, index + 1)) for index in range(2))
        return ComplexArray(*(builders.reshape(part, pairs.shape[:-1]) for part in parts))

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def type(self) -> str:
        return f"c64{list(self.shape)}"

    def __repr__(self) -> str:
        return self.type

    def interleave(self) -> Node:
        """Return the inverse of `from_interleaved`."""
        real = strip_reshapes(self.real)
        if real.op is Op.SLICE and real.args[0].shape[-1] == 2 and self.from_interleaved(real.args[0]) == self:
            return real.args[0]
        return builders.stack([self.real, self.imag], len(self.shape))

    def map(self, function: Callable[[Node], Node]) -> ComplexArray:
        """Apply `function`, which must be linear, to both parts."""
        return ComplexArray(function(self.real), function(self.imag))

    def conjugate(self) -> ComplexArray:
        return ComplexArray(self.real, elementwise(Op.NEGATIVE, self.imag))

    def scale(self, factor: Operand) -> ComplexArray:
        return self.map(lambda part: elementwise(Op.MULTIPLY, part, factor))

    def multiply(
        self, other: ComplexArray, product: Callable[[Node, Node], Node] = lambda x, y: elementwise(Op.MULTIPLY, x, y)
    ) -> ComplexArray:
        """Return the complex form of the bilinear function `product`, applied to this array and `other`."""
        return ComplexArray(
            elementwise(Op.SUBTRACT, product(self.real, other.real), product(self.imag, other.imag)),
            elementwise(Op.ADD, product(self.real, other.imag), product(self.imag, other.real)),
        )

    def transform(self, *, is_inverse: bool = False) -> ComplexArray:
        """Return the unnormalized discrete Fourier transform along the last axis."""
        if is_inverse:
            return self.conjugate().transform().conjugate()
        if self.shape[-1] == 1 or not self.real.size:
            return self
        shape = builders.validate_shape((*self.shape, 2))
        return self.from_interleaved(create_node(Op.FFT, (self.real, self.imag), shape, "f32"))
