"""The int8 KV cache format on the host. helpers.wgsl has the device's implementation.

A vector of eight values is stored as eight int8 codes. Their least significant bits encode the biased exponent of the
vector's scale, in log2 steps of 1/8. The largest exponent marks an overflow, and dequantizes to NaN.
"""

import numpy as np

from executors.interface import Array
from planner.layouts.storage import CACHE_VECTOR_WIDTH

MAX_CODE = 126  # setting the lowest bit can add 1
EXPONENT_BIAS = 176
OVERFLOW_EXPONENT = 255


def _decode_scales(exponents: Array) -> Array:
    return np.where(exponents == OVERFLOW_EXPONENT, np.nan, np.exp2((exponents - EXPONENT_BIAS) / 8))


def quantize_kv(values: Array) -> Array:
    vectors = values.reshape(-1, CACHE_VECTOR_WIDTH)
    max_magnitudes = np.maximum(np.abs(vectors).max(axis=1, keepdims=True), 1e-30)
    exponents = np.fmin(np.ceil(8 * np.log2(max_magnitudes / MAX_CODE)) + EXPONENT_BIAS, OVERFLOW_EXPONENT).clip(0)
    exponent_bits = np.unpackbits(exponents.astype(np.uint8), axis=1, bitorder="little")
    scaled_values = np.nan_to_num(vectors / _decode_scales(exponents)).clip(-MAX_CODE, MAX_CODE)
    return (
        np.asarray(2 * np.rint((scaled_values - exponent_bits) / 2) + exponent_bits)
        .astype(np.int8)
        .reshape(values.shape)
    )


def dequantize_kv(codes: Array) -> Array:
    vectors = codes.reshape(-1, CACHE_VECTOR_WIDTH)
    exponents = np.packbits(vectors & 1, axis=1, bitorder="little").astype(np.float32)
    return np.asarray(vectors * _decode_scales(exponents), np.float32).reshape(codes.shape)


def compute_max_quantization_error(values: Array) -> Array:
    """Return each value's error bound: its vector's scale, which is rounded up by a factor of at most 2**(1/8)."""
    max_magnitudes = np.abs(values.reshape(-1, CACHE_VECTOR_WIDTH)).max(axis=1)
    scales = np.maximum(max_magnitudes / MAX_CODE * 2 ** (1 / 8), _decode_scales(np.zeros(1)))
    return np.asarray(np.repeat(1.001 * scales, CACHE_VECTOR_WIDTH).reshape(values.shape))
