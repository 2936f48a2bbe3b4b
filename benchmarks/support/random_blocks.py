"""Random blocks in each weight format, with magnitudes similar to trained weights."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from specs.support.integers import ceil_div

# Per block type: the byte offset of each f16 scale, and its value for weights of about 0.02.
BLOCK_SCALES = {
    Type.Q4_0: {0: 0.004},
    Type.Q4_1: {0: 0.004, 2: -0.03},
    Type.Q5_0: {0: 0.002},
    Type.Q5_1: {0: 0.002, 2: -0.031},
    Type.Q8_0: {0: 0.0003},
    Type.Q2_K: {80: 0.001, 82: 0.0015},
    Type.Q3_K: {108: 0.00045},
    Type.Q4_K: {0: 0.0001, 2: 0.00075},
    Type.Q5_K: {0: 0.00005, 2: 0.000775},
    Type.Q6_K: {208: 0.000015},
    Type.IQ4_NL: {0: 0.0003},
    Type.IQ4_XS: {0: 0.000016},
    Type.Q1_0: {0: 0.02},
    Type.TQ1_0: {52: 0.025},
    Type.TQ2_0: {64: 0.016},
    Type.IQ1_S: {0: 0.0027},
    **{ggml_type: {0: 0.0004} for ggml_type in (Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S)},
    **{ggml_type: {0: 0.00014} for ggml_type in (Type.IQ3_XXS, Type.IQ3_S)},
}
# The quantized values of these types have a nonzero mean, so their scales get a random sign.
NONZERO_MEAN_TYPES = (Type.Q4_0, Type.Q5_0, Type.IQ4_NL, Type.TQ2_0)
# The leading bytes of the types whose scales are 8-bit floats.
BYTE_SCALES = {Type.MXFP4: (120,), Type.NVFP4: (4, 4, 4, 4)}
IQ1_M_SCALE = 0.0027


def generate_random_blocks(rng: np.random.Generator, value_count: int, ggml_type: Type) -> np.ndarray:
    """Return `value_count` random values encoded as `ggml_type`, one block per row."""
    if ggml_type == Type.F16:  # sampling from a table is several times faster than rounding each value to f16
        table = rng.normal(0, 0.02, 1 << 16).astype(np.float16)
        return table[rng.integers(len(table), size=value_count, dtype=np.uint16)]
    values_per_block, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    nbytes = value_count // values_per_block * block_bytes
    words = rng.bit_generator.random_raw(ceil_div(nbytes, 8))
    blocks = words.view(np.uint8)[:nbytes].reshape(-1, block_bytes)
    if scale_bytes := BYTE_SCALES.get(ggml_type):
        blocks[:, : len(scale_bytes)] = scale_bytes
        return blocks
    half_words = blocks.view(np.uint16)
    if ggml_type == Type.IQ1_M:  # its scale is in the high nibbles of the last four words
        scale_nibbles = np.float16(IQ1_M_SCALE).view(np.uint16) << np.array([12, 8, 4, 0], np.uint16) & 0xF000
        half_words[:, -4:] = half_words[:, -4:] & 0x0FFF | scale_nibbles
        return blocks
    signs = half_words[:, 0] & 0x8000 if ggml_type in NONZERO_MEAN_TYPES else 0
    for offset, scale in BLOCK_SCALES[ggml_type].items():
        half_words[:, offset // 2] = np.float16(scale).view(np.uint16) | signs
    return blocks
