"""Rules that reduce a Fourier transform of any length to transforms that one workgroup can compute."""

import math
from collections.abc import Sequence

from cost_models.profile import DeviceLimits
from planner.rules.rewriter import Rewriter
from specs.ir import builders
from specs.ir.builders import elementwise
from specs.ir.complex_arrays import ComplexArray
from specs.ir.graph import ConstantAttributes, Node, create_node
from specs.ir.opcodes import Op
from specs.support.integers import ceil_power_of_two, find_prime_factors

MAX_BUTTERFLY_PRIME = 13  # a butterfly's code grows with the square of its prime
MAX_FFT_LENGTH = 4096  # 16 points for each of the 256 threads that every device allows
SHARED_BYTES_PER_POINT = 9  # two floats, and padding
MIN_TRANSPOSED_ROWS = 8  # a workgroup that reads this many adjacent columns uses whole cache sectors


def get_max_fft_length(limits: DeviceLimits) -> int:
    return min(MAX_FFT_LENGTH, limits.shared_bytes // SHARED_BYTES_PER_POINT)


def convolve_prime_transforms(rewriter: Rewriter) -> None:
    """Compute a transform whose length has a large prime factor as a convolution (Bluestein's algorithm).

    fft(x)  ->  chirp * ifft(fft(x * chirp, m) * fft(conj(chirp), m))[:n], where m is a power of two
    """

    def convolve_with_chirp(node: Node, _original: Node) -> Node:
        x, length, axis = ComplexArray(*node.args), node.shape[-2], len(node.shape) - 2
        padded_length = ceil_power_of_two(2 * length - 1)
        positions = builders.iota(padded_length)
        distances = builders.cast(
            elementwise(Op.MINIMUM, positions, elementwise(Op.SUBTRACT, padded_length, positions)), "f32"
        )
        phases = elementwise(Op.REMAINDER, elementwise(Op.MULTIPLY, distances, distances), 2.0 * length)
        circular_chirp = ComplexArray.from_angle(elementwise(Op.MULTIPLY, phases, -math.pi / length))
        # The squares need float64, so both tables are folded whatever their size.
        chirp = _fold_table(circular_chirp.map(lambda part: builders.slice_axis(part, 0, range(length))))
        response = _fold_table(circular_chirp.conjugate().transform().scale(1 / padded_length))
        padded = x.multiply(chirp).map(lambda part: builders.pad_last_axis(part, padded_length, 0))
        convolution = padded.transform().multiply(response).transform(is_inverse=True)
        return convolution.map(lambda part: builders.slice_axis(part, axis, range(length))).multiply(chirp).interleave()

    rewriter.replace_nodes(
        lambda node: node.op is Op.FFT and find_prime_factors(node.shape[-2])[-1] > MAX_BUTTERFLY_PRIME,
        convolve_with_chirp,
    )


def _fold_table(table: ComplexArray) -> ComplexArray:
    expression = table.interleave()
    return ComplexArray.from_interleaved(
        create_node(Op.CONSTANT, (), expression.shape, "f32", ConstantAttributes(expression))
    )


def split_long_transforms(rewriter: Rewriter) -> None:
    """Split a transform that exceeds shared memory into transforms of columns and of rows (the four-step algorithm).

    fft(x)  ->  fft((fft(x.reshape(m, n).T) * twiddles).T).T.reshape(m * n)
    """
    max_length = get_max_fft_length(rewriter.limits)
    rewriter.replace_nodes(
        lambda node: node.op is Op.FFT and node.shape[-2] > max_length,
        lambda node, _: _transform_in_steps(ComplexArray(*node.args), max_length // MIN_TRANSPOSED_ROWS).interleave(),
    )


def copy_transposed_operands(rewriter: Rewriter) -> None:
    """Let the search materialize a transposed operand whose columns are too long to be read several at a time.

    fft(x.T)  ->  fft(copy(x.T))
    """
    max_length = get_max_fft_length(rewriter.limits) // MIN_TRANSPOSED_ROWS

    def copy_if_transposed(part: Node) -> Node:
        return create_node(Op.COPY, (part,), part.shape, part.dtype) if part.op is Op.TRANSPOSE else part

    rewriter.replace_nodes(
        lambda node: node.op is Op.FFT and node.shape[-2] > max_length,
        lambda node, _: node.with_args(tuple(map(copy_if_transposed, node.args))),
    )


def _choose_step_lengths(length: int, max_length: int) -> list[int]:
    """Return few factors of `length`, of about equal sizes up to `max_length`."""
    divisors = [divisor for divisor in range(2, max_length + 1) if length % divisor == 0]
    if length <= max_length or not divisors:
        return [length]
    balanced_length = length ** (1 / math.ceil(math.log(length, max_length)))
    step_length = min(divisors, key=lambda divisor: abs(math.log(divisor / balanced_length)))
    return [step_length, *_choose_step_lengths(length // step_length, max_length)]


def _transform_in_steps(x: ComplexArray, max_length: int) -> ComplexArray:
    """Return the transform of `x`, from one transform for each digit of the index.

    A step reads the leading digit, so that its rows are adjacent columns in memory, and appends the frequency's digit.
    """
    shape, length = x.shape, x.shape[-1]
    batch_count, step_lengths = x.real.size // length, _choose_step_lengths(length, max_length)
    remaining_length = length

    def permute_digits(values: ComplexArray, digit_lengths: Sequence[int], order: Sequence[int]) -> ComplexArray:
        return values.map(
            lambda part: builders.transpose(builders.reshape(part, (batch_count, *digit_lengths)), (0, *order))
        )

    for step_length in step_lengths:
        angle = -2 * math.pi / remaining_length
        completed_length, remaining_length = length // remaining_length, remaining_length // step_length
        x = permute_digits(x, (step_length, remaining_length, completed_length), (2, 3, 1)).transform()
        if remaining_length > 1:
            positions = builders.reshape(builders.iota(remaining_length), (remaining_length, 1, 1))
            exponents = elementwise(Op.MULTIPLY, positions, builders.iota(step_length))
            x = x.multiply(ComplexArray.from_angle(elementwise(Op.MULTIPLY, exponents, angle)))
    x = permute_digits(x, step_lengths, range(len(step_lengths), 0, -1))
    return x.map(lambda part: builders.reshape(part, shape))
