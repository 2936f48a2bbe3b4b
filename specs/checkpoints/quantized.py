"""A tensor that is quantized in chunks when it is read, so that no quantized copy is stored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import gguf
import numpy as np

from specs.checkpoints.checkpoint import CheckpointTensor, Extent

QUANTIZATION_BLOCK_SIZE = 32
QUANTIZATION_CHUNK_SIZE = 1 << 17  # values; keeps NumPy's temporaries in the CPU cache, which doubles the speed


def slice_flat(tensor: CheckpointTensor, start: int, stop: int) -> CheckpointTensor:
    """Return the flat range of values from `start` to `stop`, which must be aligned to blocks."""
    start_byte, stop_byte = (index * tensor.nbytes // (math.prod(tensor.shape) or 1) for index in (start, stop))
    return replace(tensor, shape=(stop - start,), offset=tensor.offset + start_byte, nbytes=stop_byte - start_byte)


@dataclass(frozen=True)
class LazyQuantizedTensor(CheckpointTensor):
    """A quantized view of `source`. `offset` is a byte offset into the quantized form of the whole `source`."""

    source: CheckpointTensor = field(kw_only=True)
    is_transposed: bool = field(kw_only=True)  # a transposed tensor has no extents, so it cannot be sliced

    @staticmethod
    def from_tensor(source: CheckpointTensor, format_name: str, transposed: bool = False) -> LazyQuantizedTensor:
        shape = source.shape[::-1] if transposed else source.shape
        nbytes = math.prod(shape) // QUANTIZATION_BLOCK_SIZE * _get_block_bytes(format_name)
        return LazyQuantizedTensor(
            source.name, shape, format_name, source.path, 0, nbytes, source=source, is_transposed=transposed
        )

    def read_raw_bytes(self) -> np.ndarray:
        start, stop = self._get_value_index(0), self._get_value_index(self.nbytes)
        transposed_values = self.source.read_values().T.reshape(-1) if self.is_transposed else None
        chunks = [np.empty(0, np.uint8)]
        for chunk_start in range(start, stop, QUANTIZATION_CHUNK_SIZE):
            chunk_stop = min(stop, chunk_start + QUANTIZATION_CHUNK_SIZE)
            values = (
                slice_flat(self.source, chunk_start, chunk_stop).read_values()
                if transposed_values is None
                else transposed_values[chunk_start:chunk_stop]
            )
            with np.errstate(all="ignore"):
                chunks.append(gguf.quantize(values, gguf.GGMLQuantizationType[self.format]))
        return np.concatenate(chunks)

    def iterate_extents(self, start: int = 0, stop: int | None = None) -> Iterator[Extent]:
        """Yield the corresponding extents of `source`, so that slicing and stacking apply to the source tensor."""
        start_index, stop_index = (
            self._get_value_index(start),
            self._get_value_index(self.nbytes if stop is None else stop),
        )
        return slice_flat(self.source, start_index, stop_index).iterate_extents()

    def _with_extents(self, extents: Sequence[Extent], shape: tuple[int, ...]) -> CheckpointTensor:
        return LazyQuantizedTensor.from_tensor(
            replace(self.source, name=self.name)._with_extents(extents, shape), self.format
        )

    def _get_value_index(self, byte_offset: int) -> int:
        """Return the index in `source` of the first value of the block at `byte_offset`."""
        return (self.offset + byte_offset) // _get_block_bytes(self.format) * QUANTIZATION_BLOCK_SIZE


def _get_block_bytes(format_name: str) -> int:
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format_name]][1]
