"""Lossless conversions of quantized safetensors to blocks along rows, computed for a range of rows at a time."""

import math
from dataclasses import dataclass

import numpy as np

from specs.checkpoints.block_codecs import encode_groups, pack_codes, unpack_codes
from specs.checkpoints.checkpoint import CORRUPT_FILE_SUGGESTION, CheckpointTensor, RowSource
from specs.checkpoints.factored import split_by_matrix
from specs.support.errors import UserError
from specs.support.integers import ceil_div

AWQ_CODE_POSITIONS = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that holds each of eight consecutive codes
EXPONENT_FORMATS = ("F8_E8M0", "U8")  # of scales that are stored as a biased power of two


def _read_bytes(tensor: CheckpointTensor) -> np.ndarray:
    """Return the bytes of `tensor`, with one row per row of its values."""
    return tensor.read_raw_bytes().reshape(math.prod(tensor.shape[:-1]), -1)


def _read_words(matrix: CheckpointTensor) -> np.ndarray:
    return _read_bytes(matrix).view("<u4")


@dataclass(frozen=True)
class Mxfp4Transcoder(RowSource):
    """GGUF's MXFP4 blocks. A byte of the source holds consecutive codes, and one of GGUF codes i and i + 16."""

    codes: CheckpointTensor  # U8 [..., blocks per row, 16]
    scales: CheckpointTensor  # U8 [..., blocks per row]

    def compute_rows(self, rows: range) -> np.ndarray:
        exponents = _read_bytes(self.scales)[rows.start : rows.stop].reshape(-1, 1)
        first_block = rows.start * self.scales.shape[-1]
        words = unpack_codes(_read_bytes(self.codes)[first_block : first_block + len(exponents)], 4).view("<u8")
        return np.concatenate([exponents, (words[:, :2] | words[:, 2:] << 4).view(np.uint8)], axis=1)


@dataclass(frozen=True)
class Fp8Transcoder(RowSource):
    codes: CheckpointTensor  # F8_E4M3 [..., rows, columns]
    scales: CheckpointTensor  # [matrices, tile rows, tile columns]
    tile_shape: tuple[int, int]  # the values that share a scale
    group_size: int

    def compute_rows(self, rows: range) -> np.ndarray:
        codes, (row_count, column_count) = _read_bytes(self.codes)[rows.start : rows.stop], self.codes.shape[-2:]
        if (codes | 0x80).max() == 0xFF:
            raise UserError(f"{self.codes.path}: tensor {self.codes.name!r} contains NaN. {CORRUPT_FILE_SUGGESTION}")
        scales, (tile_height, tile_width) = self._read_scales(), self.tile_shape
        row_scales = [
            scales[matrix_index, np.array(matrix_rows) % row_count // tile_height]
            for matrix_index, matrix_rows in split_by_matrix(rows, row_count)
        ]
        tile_columns = np.arange(0, column_count, self.group_size) // tile_width
        return encode_groups(codes, np.concatenate(row_scales)[:, tile_columns])

    def _read_scales(self) -> np.ndarray:
        if self.scales.format in EXPONENT_FORMATS:
            exponents = self.scales.read_raw_bytes().astype(np.int32) - 127
            return np.asarray(np.ldexp(np.float32(1), exponents)).reshape(self.scales.shape)
        return self.scales.read_values()


@dataclass(frozen=True)
class IntegerTranscoder(RowSource):
    """The base of AWQ and GPTQ. They store a matrix transposed, with a scale and a zero point per group of columns."""

    codes: CheckpointTensor
    scales: CheckpointTensor  # [groups, rows]
    zero_points: CheckpointTensor  # packed along the rows
    bits: int
    source_group_size: int
    group_size: int  # of the result; it divides `source_group_size`

    def encode_rows(self, rows: range, packed_codes: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
        """Return the blocks of `rows`, given their codes [rows, bytes] and zero points [rows, groups]."""
        column_count = packed_codes.shape[1] * 8 // self.bits
        groups = np.arange(0, column_count, self.group_size) // self.source_group_size
        scales = self.scales.read_values()[:, rows.start : rows.stop].T
        return encode_groups(packed_codes, scales[:, groups], zero_points[:, groups])


@dataclass(frozen=True)
class AwqTranscoder(IntegerTranscoder):
    """`codes` is I32 [columns, rows / 8]."""

    def compute_rows(self, rows: range) -> np.ndarray:
        codes, zero_points = (self._unpack_rows(tensor, rows) for tensor in (self.codes, self.zero_points))
        return self.encode_rows(rows, pack_codes(codes, 4), zero_points)

    @staticmethod
    def _unpack_rows(packed: CheckpointTensor, rows: range) -> np.ndarray:
        # Transposing words is several times faster than transposing the codes.
        words = np.ascontiguousarray(_read_words(packed)[:, rows.start // 8 : ceil_div(rows.stop, 8)].T)
        codes = np.stack([(words >> 4 * position).astype(np.uint8) & 15 for position in AWQ_CODE_POSITIONS], axis=1)
        return codes.reshape(-1, words.shape[1])[rows.start % 8 :][: len(rows)]


@dataclass(frozen=True)
class GptqTranscoder(IntegerTranscoder):
    """`codes` is I32 [columns * bits / 32, rows]."""

    is_version_1: bool  # whether each stored zero point is one too small
    group_indices: CheckpointTensor | None  # the group of each column
    sorts_columns: bool  # whether the result's columns are sorted by group, as act-order requires

    def compute_rows(self, rows: range) -> np.ndarray:
        packed_codes = np.ascontiguousarray(_read_words(self.codes)[:, rows.start : rows.stop].T).view(np.uint8)
        if self.group_indices:
            groups = self.group_indices.read_values()
            if self.sorts_columns:
                (order,) = SortingOrder(self.group_indices).compute_rows(range(1)).astype(np.intp)
                groups = groups[order]
                packed_codes = pack_codes(unpack_codes(packed_codes, self.bits).take(order, axis=1), self.bits)
            if not np.array_equal(groups, np.arange(len(groups)) // self.source_group_size):
                raise UserError(
                    f"{self.group_indices.path}: tensor {self.group_indices.name!r} contradicts the group_size or "
                    f"desc_act of quantization_config. {CORRUPT_FILE_SUGGESTION}"
                )
        zero_words = _read_words(self.zero_points)
        if self.is_version_1:  # writers subtract from whole words, so a zero point of 0 borrows from the next one
            zero_words = zero_words + 0xFFFFFFFF // ((1 << self.bits) - 1)
        return self.encode_rows(rows, packed_codes, unpack_codes(zero_words, self.bits)[:, rows.start : rows.stop].T)


@dataclass(frozen=True)
class SortingOrder(RowSource):
    """One row: the indices that sort `keys`."""

    keys: CheckpointTensor

    def compute_rows(self, rows: range) -> np.ndarray:
        return np.argsort(self.keys.read_values(), kind="stable").astype(np.float32)[None]
