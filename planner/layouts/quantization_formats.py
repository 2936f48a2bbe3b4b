"""Quantized weight formats. A new format is one entry of `QUANT_FORMATS`.

All formats share one device layout: blocks of 32 small integer codes, and fields that give each block (or each half
block) a scale and an offset, with value = scale * code - offset. Codes and fields are stored in separate planes, so
that adjacent threads read adjacent bytes. Repacking is lossless. A format with a codebook stores 4-bit indices into it,
and its codes are the codebook's entries. A format with a grid stores one index per 4 or 8 codes: see grids.py.
An FP4 value is stored as a nibble from which its code is cheaper to compute: see `_FP4_CODES`.
FP8 codes are not integers, so kernels read them like F16: eight at a time, and never with int8 activations.

The WGSL that reads a file block may call `read_word(offset)`, which returns the four bytes at that offset.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gguf import quants

from planner.layouts.codebooks import synthesize_bit_formulas
from planner.layouts.grids import Grid
from specs.checkpoints.block_codecs import CODE_BITS, GROUP_SIZES, get_group_bytes, get_group_format

QUANT_BLOCK_SIZE = 32
# By code width: the bits per block in each code plane, and the instructions that unpack a block.
CODE_PLANE_BITS = {1: (32,), 2: (64,), 3: (64, 32), 4: (128,), 5: (128, 32), 6: (128, 64), 8: (128, 128)}
UNPACK_COST = {1: 15, 2: 14, 3: 18, 4: 12, 5: 28, 6: 28, 8: 0}
BIT_TRANSPOSE_COST = 48  # from eight bit planes to bytes
BIT_FORMULA_COST = 3  # of one bit plane of a codebook's entries
FP4_UNPACK_COST = 48
LOOKUP_REGISTERS = 8  # the temporaries of a codebook lookup or of FP4 unpacking
# The code of each stored nibble: its value, plus 13 if most of bit 0, not bit 1 and not bit 3 are set. Less the zero
# point, these are exactly the doubled FP4 (E2M1) values.
_FP4_CODES = [nibble + 13 * (((nibble ^ 0b1010) & 0b1011).bit_count() >= 2) for nibble in range(16)]
FP4_ZERO_POINT = 14


class BlockField(NamedTuple):
    name: str
    bits: int  # a power of two, from 4 to 128
    group_size: int  # the number of weights that share one value of the field
    read_source: str  # the body of a function of `i`, the index in the file's block of the first of those weights


@dataclass(frozen=True)
class QuantFormat:
    name: str
    file_block_size: int
    file_block_bytes: int
    fields: tuple[BlockField, ...]
    # statements that set `scale`, and `offset` if `zero_point` does not give it, from the fields and `block`
    scale_source: str
    scale_cost: int  # instructions in `scale_source`
    code_bits: int = 0  # of a code: 1 to 6 unsigned, or 8 signed; 0 with a grid
    codes_source: str = ""  # an expression of `i`: codes i to i + 3 of the file's block, one in each byte
    grid: Grid | None = None
    has_offset: bool = True
    zero_point: float = 0  # the code that represents 0, if the offset is derived from it
    has_half_block_scales: bool = False  # whether scale and offset are vec2, for each half of a block
    codebook: tuple[int, ...] = ()  # 16 signed bytes
    has_fp4_codes: bool = False
    has_float_codes: bool = False  # whether the codes are FP8 (E4M3), with an f32 scale in the field `d`

    @cached_property
    def planes(self) -> tuple[BlockField, ...]:
        """The planes in buffer order. Those of plain codes have no `read_source`."""
        if self.has_float_codes:
            return (BlockField("codes", 64, 8, ""), *self.fields)
        if self.grid:
            code_planes = self.grid.list_planes()
        else:
            code_planes = list(zip(("codes", "upper"), CODE_PLANE_BITS[self.code_bits], ("", ""), strict=False))
        return (*(BlockField(name, bits, QUANT_BLOCK_SIZE, source) for name, bits, source in code_planes), *self.fields)

    @property
    def table(self) -> bytes:
        """The bytes that precede the planes in a weight's buffer."""
        return self.grid.table if self.grid else b""

    @cached_property
    def codebook_formulas(self) -> list[str]:
        return synthesize_bit_formulas(self.codebook)

    @cached_property
    def block_bytes(self) -> float:
        return sum(plane.bits / 8 * QUANT_BLOCK_SIZE / plane.group_size for plane in self.planes)

    @cached_property
    def block_words(self) -> int:
        """The number of 32-bit registers that the loads of one block fill."""
        return sum(max(1, plane.bits // 32) for plane in self.planes)

    @property
    def unpack_registers(self) -> int:
        return LOOKUP_REGISTERS if self.codebook or self.has_fp4_codes else 0

    @cached_property
    def dequantize_cost(self) -> int:
        if self.codebook:
            unpack_cost = BIT_TRANSPOSE_COST + BIT_FORMULA_COST * len(set(self.codebook_formulas))
        elif self.has_fp4_codes:
            unpack_cost = FP4_UNPACK_COST
        else:
            unpack_cost = self.grid.unpack_cost if self.grid else UNPACK_COST[self.code_bits]
        return unpack_cost + self.scale_cost + 4 * len(self.planes)


def _emit_nibble_read(byte_offset: int) -> str:
    """Return WGSL for the legacy layout: codes 0 to 15 in the low nibbles of 16 bytes, the rest in the high ones."""
    return f"(read_word({byte_offset}u + i % 16u) >> (i / 16u * 4u) & 0x0f0f0f0fu)"


def _emit_fp4_read(nibbles: str) -> str:
    """Return WGSL that translates the four FP4 values of the expression `nibbles` into their stored nibbles."""
    stored_nibbles = [_FP4_CODES.index(value + FP4_ZERO_POINT) for value in quants.MXFP4.kvalues]
    table = sum(nibble << 4 * index for index, nibble in enumerate(stored_nibbles))
    return f"translate_nibbles({nibbles}, vec2({table & 0xFFFFFFFF:#x}u, {table >> 32:#x}u))"


def _emit_k_nibble_read(byte_offset: int) -> str:
    """Return WGSL for the K-quant layout: 32 codes in the low nibbles of 32 bytes, the next 32 in the high ones."""
    return f"read_word({byte_offset}u + i / 64u * 32u + i % 32u) >> (i / 32u % 2u * 4u) & 0x0f0f0f0fu"


def _emit_k_bit_pair_read(byte_offset: int) -> str:
    """Return WGSL that reads two bits per code, where 32 bytes cover 128 codes."""
    return f"(read_word({byte_offset}u + i / 128u * 32u + i % 32u) >> (i / 32u % 4u * 2u) & 0x03030303u)"


def _emit_k_bit_read(byte_offset: int) -> str:
    """Return WGSL that reads one bit per code, where 32 bytes cover 256 codes."""
    return f"(read_word({byte_offset}u + i % 32u) >> (i / 32u) & 0x01010101u)"


def _create_f16_scale_field(byte_offset: int, group_size: int = QUANT_BLOCK_SIZE) -> BlockField:
    return BlockField("d", 16, group_size, f"return read_word({byte_offset}u);")


def _read_grid_entries(quant_class: Any, bias: int = 0) -> np.ndarray:
    """Return the table of `quant_class`, a class of the gguf package, with `bias` added to each value."""
    quant_class.init_grid()
    return np.asarray(quant_class.grid[0, 0] + bias, np.uint8)


# The file packs eight 6-bit scales and minimums in a layout that needs a branch to read. On the device, a byte holds a
# scale and the low 2 bits of its minimum, and the last word holds the minimums' upper bits.
_SIX_BIT_SCALES = BlockField(
    "head",
    128,
    256,
    """let a = read_word(4u); let b = read_word(8u); let c = read_word(12u);
    let scales = vec2(a & 0x3f3f3f3fu, (c & 0x0f0f0f0fu) | (a >> 2u & 0x30303030u));
    let mins = vec2(b & 0x3f3f3f3fu, (c >> 4u & 0x0f0f0f0fu) | (b >> 2u & 0x30303030u));
    let upper = (mins.x >> 2u & 0x0f0f0f0fu) | (mins.y << 2u & 0xf0f0f0f0u);
    return vec4(read_word(0u), scales | ((mins & vec2(0x03030303u)) << vec2(6u)), upper);""",
)
_SIX_BIT_SCALING = """let d = unpack2x16float(head.x);
    let byte = select(head.y, head.z, (block & 4u) != 0u) >> (block % 4u * 8u);
    let upper = head.w >> (block % 4u * 8u + (block & 4u));
    let scale = d.x * f32(byte & 63u);
    let offset = d.y * f32((byte >> 6u & 3u) | (upper << 2u & 60u));"""

_SCALE_AND_MINIMUM = BlockField("d", 32, QUANT_BLOCK_SIZE, "return read_word(0u);")
_MINIMUM_SCALING = "let scale = unpack2x16float(d).x; let offset = -unpack2x16float(d).y;"
# `scales` is a shifted word, on which NVIDIA's compiler can make `unpack4xI8` read the wrong byte.
_BYTE_SCALING = """let biased_scales = (vec2(scales, scales >> 8u) & vec2(255u)) ^ vec2(128u);
    let scale = unpack2x16float(d).x * (vec2<f32>(biased_scales) - 128.0);"""
# The file splits 6-bit scales into 4 and 2 bits, biased by 32. On the device each is a signed byte.
_Q3_K_SCALES = BlockField(
    "scales",
    16,
    QUANT_BLOCK_SIZE,
    """let low = read_word(96u + i / 16u % 8u) >> (i / 128u * 4u) & 0x0f0fu;
    let high = read_word(104u + i / 16u % 4u) >> (i / 64u * 2u) & 0x0303u;
    return ((low | (high << 4u)) + 0x6060u) ^ 0x8080u;""",
)
# The scales are FP8 (E4M3) without a sign, and llama.cpp reads the NaN as 0.
_NVFP4_SCALES = BlockField(
    "scales",
    16,
    QUANT_BLOCK_SIZE,
    """let bytes = unpack4xU8(read_word(i / 16u));
    return pack4xU8(select(bytes, vec4(0u), bytes == vec4(127u)));""",
)
_IQ2_HALF_BLOCK_SCALING = (
    "let scale = unpack2x16float(d).x * (0.125 + 0.25 * vec2<f32>(vec2(steps & 15u, steps >> 4u)));"
)
_IQ1_ENTRIES = _read_grid_entries(quants.IQ1_S, bias=1)
# The file has one nibble of the f16 scale in each of four 16-bit words.
_IQ1_M_SCALE = BlockField(
    "d",
    16,
    256,
    """let low = read_word(48u); let high = read_word(52u);
    return (low >> 12u & 0xfu) | (low >> 24u & 0xf0u) | (high >> 4u & 0xf00u) | (high >> 16u & 0xf000u);""",
)
# A byte of the file is a base-3 fraction, and one digit of consecutive bytes gives consecutive values. On the device,
# four values are the digits of an index.
_TQ1_0_GRID = Grid(
    (np.arange(81)[:, None] // 3 ** np.arange(4) % 3).astype(np.uint8),
    plane_bits=(32, 16, 8),
    index_source="""var offset = i % 32u; var digit = i / 32u;
    if (i >= 160u) { offset = 32u + i % 16u; digit = (i - 160u) / 16u; }
    if (i >= 240u) { offset = 48u; digit = (i - 240u) / 4u; }
    let power = select(0x1b090301u >> (digit % 4u * 8u) & 255u, 81u, digit == 4u);
    let fractions = unpack4xU8(read_word(offset)) * power % 256u;
    return dot(fractions * 3u / 256u, vec4(1u, 3u, 9u, 27u));""",
)

GGUF_FORMATS = {
    quant_format.name: quant_format
    for quant_format in (
        QuantFormat(
            "Q8_0", 32, 34, code_bits=8, codes_source="read_word(2u + i)", fields=(_create_f16_scale_field(0),),
            scale_source="let scale = unpack2x16float(d).x;", scale_cost=3, has_offset=False,
        ),
        QuantFormat(
            "Q4_0", 32, 18, code_bits=4, codes_source=_emit_nibble_read(2), fields=(_create_f16_scale_field(0),),
            scale_source="let scale = unpack2x16float(d).x;", scale_cost=4, zero_point=8,
        ),
        QuantFormat(
            "Q5_0", 32, 22, code_bits=5, fields=(_create_f16_scale_field(0),),
            codes_source=f"{_emit_nibble_read(6)} | (spread_bits(read_word(2u) >> i) << 4u)",
            scale_source="let scale = unpack2x16float(d).x;", scale_cost=4, zero_point=16,
        ),
        QuantFormat(
            "Q4_1", 32, 20, code_bits=4, codes_source=_emit_nibble_read(4), fields=(_SCALE_AND_MINIMUM,),
            scale_source=_MINIMUM_SCALING, scale_cost=3,
        ),
        QuantFormat(
            "Q5_1", 32, 24, code_bits=5,
            codes_source=f"{_emit_nibble_read(8)} | (spread_bits(read_word(4u) >> i) << 4u)",
            fields=(_SCALE_AND_MINIMUM,), scale_source=_MINIMUM_SCALING, scale_cost=3,
        ),
        QuantFormat(
            "Q2_K", 256, 84, code_bits=2, codes_source=_emit_k_bit_pair_read(16),
            fields=(
                BlockField("scales", 16, QUANT_BLOCK_SIZE, "return read_word(i / 16u);"),
                BlockField("d", 32, 256, "return read_word(80u);"),
            ),
            scale_source="""let steps = vec4<f32>((vec4(scales) >> vec4(0u, 8u, 4u, 12u)) & vec4(15u));
            let scale = unpack2x16float(d).x * steps.xy;
            let offset = unpack2x16float(d).y * steps.zw;""",
            scale_cost=16, has_half_block_scales=True,
        ),
        QuantFormat(
            "Q3_K", 256, 110, code_bits=3, codes_source=f"{_emit_k_bit_pair_read(32)} | ({_emit_k_bit_read(0)} << 2u)",
            fields=(_Q3_K_SCALES, _create_f16_scale_field(108, 256)),
            scale_source=_BYTE_SCALING, scale_cost=11, zero_point=4, has_half_block_scales=True,
        ),
        QuantFormat(
            "Q4_K", 256, 144, code_bits=4, codes_source=_emit_k_nibble_read(16),
            fields=(_SIX_BIT_SCALES,), scale_source=_SIX_BIT_SCALING, scale_cost=14,
        ),
        QuantFormat(
            "Q5_K", 256, 176, code_bits=5, codes_source=f"({_emit_k_nibble_read(48)}) | ({_emit_k_bit_read(16)} << 4u)",
            fields=(_SIX_BIT_SCALES,), scale_source=_SIX_BIT_SCALING, scale_cost=14,
        ),
        QuantFormat(
            "Q6_K", 256, 210, code_bits=6,
            codes_source="(read_word(i / 128u * 64u + i % 64u) >> (i / 64u % 2u * 4u) & 0x0f0f0f0fu)"
            f" | ({_emit_k_bit_pair_read(128)} << 4u)",
            fields=(
                BlockField("scales", 16, QUANT_BLOCK_SIZE, "return read_word(192u + i / 16u);"),
                _create_f16_scale_field(208, 256),
            ),
            scale_source=_BYTE_SCALING, scale_cost=11, zero_point=32, has_half_block_scales=True,
        ),
        QuantFormat(
            "IQ4_NL", 32, 18, code_bits=4, codes_source=_emit_nibble_read(2), codebook=quants.IQ4_NL.kvalues,
            fields=(_create_f16_scale_field(0),),
            scale_source="let scale = unpack2x16float(d).x;", scale_cost=3, has_offset=False,
        ),
        QuantFormat(
            "IQ4_XS", 256, 136, code_bits=4, codebook=quants.IQ4_NL.kvalues,
            codes_source="read_word(8u + i / 32u * 16u + i % 16u) >> (i / 16u % 2u * 4u) & 0x0f0f0f0fu",
            fields=(BlockField("head", 64, 256, "return vec4(read_word(0u), read_word(4u), 0u, 0u);"),),
            scale_source="""let steps = (head.y >> (block % 8u * 4u) & 15u) | (head.x >> (block % 8u * 2u + 12u) & 48u);
            let scale = unpack2x16float(head.x).x * (f32(steps) - 32.0);""",
            scale_cost=9, has_offset=False,
        ),
        QuantFormat(  # the scale is 2 ** (e - 128)
            "MXFP4", 32, 17, code_bits=4, codes_source=_emit_fp4_read(_emit_nibble_read(1)), has_fp4_codes=True,
            fields=(BlockField("e", 8, QUANT_BLOCK_SIZE, "return read_word(0u);"),),
            scale_source="let scale = 0.5 * bitcast<f32>(max(e << 23u & 0x7f800000u, 0x00400000u));",
            scale_cost=6, zero_point=FP4_ZERO_POINT,
        ),
        QuantFormat(  # shifted into an f16, an FP8 is 256 times too small; the codes are doubled
            "NVFP4", 64, 36, code_bits=4, has_fp4_codes=True, fields=(_NVFP4_SCALES,),
            codes_source=_emit_fp4_read("read_word(4u + i / 16u * 8u + i % 8u) >> (i / 8u % 2u * 4u) & 0x0f0f0f0fu"),
            scale_source="""let halves = (scales << 7u & 0x3f80u) | (scales << 15u & 0x3f800000u);
            let scale = 128.0 * unpack2x16float(halves);""",
            scale_cost=9, zero_point=FP4_ZERO_POINT, has_half_block_scales=True,
        ),
        QuantFormat(
            "Q1_0", 128, 18, code_bits=1, codes_source="spread_bits(read_word(2u + i / 8u) >> (i % 8u))",
            fields=(_create_f16_scale_field(0, 128),),
            scale_source="let scale = 2.0 * unpack2x16float(d).x;", scale_cost=5, zero_point=0.5,
        ),
        QuantFormat(
            "TQ1_0", 256, 54, grid=_TQ1_0_GRID, fields=(_create_f16_scale_field(52, 256),),
            scale_source="let scale = unpack2x16float(d).x;", scale_cost=3, zero_point=1,
        ),
        QuantFormat(
            "TQ2_0", 256, 66, code_bits=2, codes_source=_emit_k_bit_pair_read(0),
            fields=(_create_f16_scale_field(64, 256),),
            scale_source="let scale = unpack2x16float(d).x;", scale_cost=3, zero_point=1,
        ),
        QuantFormat(  # the last step bit is the sign of a shift by 1/8
            "IQ1_S", 256, 50, fields=(_create_f16_scale_field(0, 256),),
            grid=Grid(
                _IQ1_ENTRIES, plane_bits=(32, 16),
                index_source="return read_split_index(2u + i / 8u, 34u + i / 32u * 2u, i / 8u % 4u * 3u);",
                step_bits=4, steps_source="return read_word(34u + i / 16u) >> 12u;",
            ),
            scale_source="""let scale = unpack2x16float(d).x * f32(steps % 8u * 2u + 1u);
            let offset = scale * select(0.875, 1.125, steps >= 8u);""",
            scale_cost=11,
        ),
        QuantFormat(  # each 8 values have their own shift, so its sign is the last bit of the index; codes are quarters
            "IQ1_M", 256, 56, fields=(_IQ1_M_SCALE,),
            grid=Grid(
                np.concatenate([4 * _IQ1_ENTRIES + 1, 4 * _IQ1_ENTRIES]), plane_bits=(32, 16, 8),
                index_source="return read_split_index(i / 8u, 32u + i / 16u, i / 8u % 2u * 4u);",
                step_bits=6, steps_source="return read_word(48u + i / 64u * 2u) >> (i / 32u % 2u * 6u);",
            ),
            scale_source="let scale = unpack2x16float(d).x * (0.25 + 0.5 * vec2<f32>(vec2(steps & 7u, steps >> 3u)));",
            scale_cost=13, zero_point=4.5, has_half_block_scales=True,
        ),
        QuantFormat(
            "IQ2_XXS", 256, 66, fields=(_create_f16_scale_field(0, 256),),
            grid=Grid(
                _read_grid_entries(quants.IQ2_XXS), plane_bits=(64, 4),
                index_source="return read_word(2u + i / 32u * 8u + i / 8u % 4u);",
                signs_source="return append_parity(read_word(6u + i / 32u * 8u) >> (i / 8u % 4u * 7u));",
                step_bits=4, steps_source="return read_word(6u + i / 4u) >> 28u;",
            ),
            scale_source="let scale = unpack2x16float(d).x * (0.125 + 0.25 * f32(steps));",
            scale_cost=8, has_offset=False,
        ),
        QuantFormat(
            "IQ2_XS", 256, 74, fields=(_create_f16_scale_field(0, 256),),
            grid=Grid(
                _read_grid_entries(quants.IQ2_XS), plane_bits=(64, 4, 8),
                index_source="return read_word(2u + i / 4u);",
                signs_source="return append_parity(read_word(2u + i / 4u) >> 9u);",
                step_bits=8, steps_source="return read_word(66u + i / 32u);",
            ),
            scale_source=_IQ2_HALF_BLOCK_SCALING, scale_cost=13, has_offset=False, has_half_block_scales=True,
        ),
        QuantFormat(
            "IQ2_S", 256, 82, fields=(_create_f16_scale_field(0, 256),),
            grid=Grid(
                _read_grid_entries(quants.IQ2_S), plane_bits=(64, 16),
                index_source="return read_split_index(2u + i / 8u, 66u + i / 32u, i / 8u % 4u * 2u);",
                signs_source="return read_word(34u + i / 8u);",
                step_bits=8, steps_source="return read_word(74u + i / 32u);",
            ),
            scale_source=_IQ2_HALF_BLOCK_SCALING, scale_cost=13, has_offset=False, has_half_block_scales=True,
        ),
        QuantFormat(
            "IQ3_XXS", 256, 98, fields=(_create_f16_scale_field(0, 256),),
            grid=Grid(
                _read_grid_entries(quants.IQ3_XXS), plane_bits=(64, 32, 4),
                index_source="return read_word(2u + i / 4u);",
                signs_source="return append_parity(read_word(66u + i / 32u * 4u) >> (i / 8u % 4u * 7u));",
                step_bits=4, steps_source="return read_word(66u + i / 8u) >> 28u;",
            ),
            scale_source="let scale = unpack2x16float(d).x * (0.25 + 0.5 * f32(steps));",
            scale_cost=8, has_offset=False,
        ),
        QuantFormat(
            "IQ3_S", 256, 110, fields=(_create_f16_scale_field(0, 256),),
            grid=Grid(
                _read_grid_entries(quants.IQ3_S), plane_bits=(64, 32, 16),
                index_source="return read_split_index(2u + i / 4u, 66u + i / 32u, i / 4u % 8u);",
                signs_source="return read_word(74u + i / 8u);",
                step_bits=4, steps_source="return read_word(106u) >> (i / 8u);",
            ),
            scale_source="let scale = unpack2x16float(d).x * f32(2u * steps + 1u);", scale_cost=8, has_offset=False,
        ),
    )
}  # fmt: skip


def _create_group_format(code_type: str, group_size: int) -> QuantFormat:
    """Return a format of quantized safetensors: see specs/checkpoints/block_codecs.py."""
    bits, is_float = CODE_BITS[code_type], code_type == "FP8"
    # The device's 8-bit codes are signed, so 128 is subtracted from them and from the zero point.
    codes_source, zero_point = {
        "INT4": ("spread_nibbles(read_word(4u + i / 2u))", "f32(d & 255u)"),
        "INT8": ("read_word(4u + i) ^ 0x80808080u", "(f32(d & 255u) - 128.0)"),
        "FP8": ("read_word(4u + i)", ""),
    }[code_type]
    return QuantFormat(
        get_group_format(code_type, group_size),
        group_size,
        get_group_bytes(code_type, group_size),
        code_bits=bits,
        codes_source=codes_source,
        has_float_codes=is_float,
        fields=(BlockField("d", 32, group_size, "return read_word(0u);"),),
        scale_source=""
        if is_float
        else f"let scale = bitcast<f32>(d & 0xffffff00u); let offset = scale * {zero_point};",
        scale_cost=5,
    )


QUANT_FORMATS = GGUF_FORMATS | {
    get_group_format(code_type, group_size): _create_group_format(code_type, group_size)
    for code_type in CODE_BITS
    for group_size in GROUP_SIZES
    if group_size >= QUANT_BLOCK_SIZE
}
INTEGER_FORMATS = {name: entry for name, entry in QUANT_FORMATS.items() if not entry.has_float_codes}
