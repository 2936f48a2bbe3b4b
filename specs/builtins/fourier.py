"""The discrete Fourier transforms, with the arguments of `numpy.fft`."""

import math
from collections.abc import Sequence
from typing import Any

from specs.builtins.arguments import as_array, as_axes, as_tuple, normalize_index, require_integer
from specs.builtins.complex_numbers import as_complex_array
from specs.builtins.windows import pad_axis
from specs.ir import builders
from specs.ir.builders import elementwise
from specs.ir.complex_arrays import ComplexArray
from specs.ir.graph import Node
from specs.ir.opcodes import Op
from specs.support.errors import UserError

MAX_TRANSFORM_LENGTH = 1 << 26  # Bluestein's algorithm needs the square of an index to be exact in float64
# The exponent of the length that divides a forward transform. That of the inverse is 1 minus this.
_NORM_EXPONENTS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def fft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> ComplexArray:
    """The discrete Fourier transform along an axis, cropped or padded with zeros to length `n`."""
    return _transform(as_complex_array(a), n, axis, norm, is_inverse=False)


def ifft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> ComplexArray:
    """The inverse of `fft`."""
    return _transform(as_complex_array(a), n, axis, norm, is_inverse=True)


def rfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> ComplexArray:
    """The first `n // 2 + 1` terms of the transform of real values."""
    x = as_array(a)
    axis = normalize_index(axis, len(x.shape), "axis")
    length = _validate_length(x.shape[axis] if n is None else n)
    if length % 2:
        return _resize_axis(fft(x, length, axis, norm), axis, length // 2 + 1)
    rows = _move_axis(_resize_axis(as_complex_array(x), axis, length), axis, -1).real
    pairs = ComplexArray.from_interleaved(builders.reshape(rows, (*rows.shape[:-1], length // 2, 2)))
    spectrum = pairs.transform().map(lambda part: pad_axis(part, len(x.shape) - 1, 0, 1, mode="wrap"))
    scale = _get_scale(length, norm, is_inverse=False) / 2
    half_spectrum = _combine_mirrored_terms(spectrum, range(length // 2 + 1), -1).scale(scale)
    return _move_axis(_zero_imaginary_ends(half_spectrum, length), -1, axis)


def irfft(a: Any, n: Any = None, axis: Any = -1, norm: Any = None) -> Node:
    """The inverse of `rfft`. Give `n` for an odd length."""
    half_spectrum = as_complex_array(a)
    axis, last_axis = normalize_index(axis, len(half_spectrum.shape), "axis"), len(half_spectrum.shape) - 1
    length = _validate_length(2 * (half_spectrum.shape[axis] - 1) if n is None else n)
    term_count = length // 2 + 1
    half_spectrum = _zero_imaginary_ends(_move_axis(_resize_axis(half_spectrum, axis, term_count), axis, -1), length)
    if length % 2:
        mirrored = half_spectrum.map(lambda part: pad_axis(part, last_axis, 0, length - term_count, mode="symmetric"))
        signs = elementwise(Op.WHERE, elementwise(Op.LESS, builders.iota(length), term_count), 1.0, -1.0)
        spectrum = ComplexArray(mirrored.real, elementwise(Op.MULTIPLY, mirrored.imag, signs))
        rows = spectrum.transform(is_inverse=True).real
    else:
        # Reversing the terms makes the transform an inverse one, whose result needs no conjugation.
        pairs = _combine_mirrored_terms(half_spectrum, range(length // 2, 0, -1), 1).transform()
        rows = builders.reshape(pairs.interleave(), (*half_spectrum.shape[:-1], length))
    return builders.move_axis(elementwise(Op.MULTIPLY, rows, _get_scale(length, norm, is_inverse=True)), -1, axis)


def _zero_imaginary_ends(half_spectrum: ComplexArray, length: int) -> ComplexArray:
    """Make the terms 0 and `length / 2` of a real signal's transform exactly real: they are their own conjugates."""
    imag = half_spectrum.imag
    for frequency in (0,) if length % 2 else (0, length // 2):
        imag = elementwise(
            Op.WHERE, elementwise(Op.EQUAL, builders.iota(half_spectrum.shape[-1]), frequency), 0.0, imag
        )
    return ComplexArray(half_spectrum.real, imag)


def _combine_mirrored_terms(x: ComplexArray, frequencies: range, sign: int) -> ComplexArray:
    """Convert between the transform of `2 * m` real values and that of their `m` pairs, as complex values.

    `x` has the terms 0 to `m`. A `sign` of -1 gives twice the real transform, and 1 gives twice that of the pairs.
    """
    axis, pair_count = len(x.shape) - 1, x.shape[-1] - 1
    terms = x.map(lambda part: builders.slice_axis(part, axis, frequencies))
    mirrored = x.map(lambda part: builders.slice_axis(part, axis, range(pair_count, -1, -1)))
    mirrored = mirrored.map(lambda part: builders.slice_axis(part, axis, frequencies))
    indices = builders.slice_axis(builders.iota(pair_count + 1), 0, frequencies)
    angles = elementwise(Op.MULTIPLY, indices, sign * math.pi / pair_count)
    twiddles = ComplexArray.from_angle(angles).multiply(ComplexArray.from_parts(0, sign))
    odd = ComplexArray(
        elementwise(Op.SUBTRACT, terms.real, mirrored.real), elementwise(Op.ADD, terms.imag, mirrored.imag)
    ).multiply(twiddles)
    return ComplexArray(
        elementwise(Op.ADD, elementwise(Op.ADD, terms.real, mirrored.real), odd.real),
        elementwise(Op.ADD, elementwise(Op.SUBTRACT, terms.imag, mirrored.imag), odd.imag),
    )


def fft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> ComplexArray:
    """`fft` along two axes, with the lengths `s`."""
    first_axis_args, last_axis_args = _pair_lengths_with_axes(a, s, axes)
    return fft(fft(a, *last_axis_args, norm=norm), *first_axis_args, norm=norm)


def ifft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> ComplexArray:
    """The inverse of `fft2`."""
    first_axis_args, last_axis_args = _pair_lengths_with_axes(a, s, axes)
    return ifft(ifft(a, *first_axis_args, norm=norm), *last_axis_args, norm=norm)


def rfft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> ComplexArray:
    """`rfft` along the second of two axes, then `fft` along the first."""
    first_axis_args, last_axis_args = _pair_lengths_with_axes(a, s, axes)
    return fft(rfft(a, *last_axis_args, norm=norm), *first_axis_args, norm=norm)


def irfft2(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Node:
    """The inverse of `rfft2`."""
    first_axis_args, last_axis_args = _pair_lengths_with_axes(a, s, axes)
    return irfft(ifft(a, *first_axis_args, norm=norm), *last_axis_args, norm=norm)


def _pair_lengths_with_axes(a: Any, s: Any, axes: Any) -> Sequence[tuple[Any, int]]:
    """Return the length and the axis of each transform. A length of None is the default, and -1 that of the input."""
    shape = as_complex_array(a).shape
    axis_indices, lengths = as_axes(axes, len(shape)), (None, None) if s is None else as_tuple(s)
    if len(axis_indices) != 2 or len(lengths) != 2:
        raise UserError(f"s and axes must have 2 entries each, got {len(lengths)} and {len(axis_indices)}")
    return [(shape[axis] if length == -1 else length, axis) for length, axis in zip(lengths, axis_indices, strict=True)]


def _validate_length(n: Any) -> int:
    if not 1 <= require_integer(n, "the transform length") <= MAX_TRANSFORM_LENGTH:
        raise UserError(f"the transform length must be from 1 to {MAX_TRANSFORM_LENGTH:,}, got {n:,}")
    return int(n)


def _resize_axis(x: ComplexArray, axis: int, length: int) -> ComplexArray:
    """Crop `axis` of `x` to `length`, or pad it with zeros."""
    kept_length = min(length, x.shape[axis])
    return x.map(
        lambda part: pad_axis(builders.slice_axis(part, axis, range(kept_length)), axis, 0, length - kept_length)
    )


def _move_axis(x: ComplexArray, source: int, destination: int) -> ComplexArray:
    return x.map(lambda part: builders.move_axis(part, source, destination))


def _get_scale(length: int, norm: Any, *, is_inverse: bool) -> float:
    if not isinstance(norm, str | None) or norm not in _NORM_EXPONENTS:
        raise UserError(f"norm must be 'backward', 'ortho' or 'forward', got {builders.describe_value(norm)}")
    return float(length ** -(1 - _NORM_EXPONENTS[norm] if is_inverse else _NORM_EXPONENTS[norm]))


def _transform(x: ComplexArray, n: Any, axis: Any, norm: Any, *, is_inverse: bool) -> ComplexArray:
    axis = normalize_index(axis, len(x.shape), "axis")
    length = _validate_length(x.shape[axis] if n is None else n)
    spectrum = _move_axis(_resize_axis(x, axis, length), axis, -1).transform(is_inverse=is_inverse)
    scale = _get_scale(length, norm, is_inverse=is_inverse)
    return _move_axis(spectrum if scale == 1 else spectrum.scale(scale), -1, axis)
