"""The format-independent representation of a checkpoint and its tensors."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gguf
import numpy as np

from specs.checkpoints.block_codecs import BLOCK_DECODERS, decode_blocks
from specs.support.errors import UserError
from specs.support.integers import ceil_div

CORRUPT_FILE_SUGGESTION = "The file is damaged or incomplete: download or convert it again."

# The element types that NumPy reads without conversion. GGUF and safetensors use the same names for them.
NUMPY_DTYPE_BY_FORMAT = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "i1",
    "U64": "<u8",
    "U32": "<u4",
    "U16": "<u2",
    "U8": "u1",
    "BOOL": "?",
}


class FileExtent(NamedTuple):
    """A contiguous byte range of a file."""

    path: Path
    offset: int
    nbytes: int

    def read_bytes(self) -> np.ndarray:
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, (self.nbytes,)))


class RowSource(ABC):
    """Computes a tensor's rows when they are read. A subclass is a frozen dataclass of tensors and plain values."""

    @abstractmethod
    def compute_rows(self, rows: range) -> np.ndarray:
        """Return an array whose bytes are those of `rows`, which count through all leading axes."""

    def create_tensor(
        self, name: str, shape: tuple[int, ...], path: Path, format_name: str = "F32", row_bytes: int | None = None
    ) -> CheckpointTensor:
        """Return the tensor of these rows. A format other than F32 requires `row_bytes`."""
        row_bytes = row_bytes or 4 * shape[-1]
        nbytes = math.prod(shape[:-1]) * row_bytes
        return CheckpointTensor(
            name, shape, format_name, path, 0, nbytes, (ComputedExtent(self, row_bytes, 0, nbytes),)
        )


class ComputedExtent(NamedTuple):
    """A contiguous byte range of the rows of `source`."""

    source: RowSource
    row_bytes: int
    offset: int
    nbytes: int

    def read_bytes(self) -> np.ndarray:
        rows = range(self.offset // self.row_bytes, ceil_div(self.offset + self.nbytes, self.row_bytes))
        data = np.ascontiguousarray(self.source.compute_rows(rows)).reshape(-1).view(np.uint8)
        return data[self.offset % self.row_bytes :][: self.nbytes]


Extent = FileExtent | ComputedExtent


@dataclass(frozen=True)
class CheckpointTensor:
    """The location of a tensor's bytes. `shape` is in NumPy's order, so a matrix is [rows, columns].

    A non-contiguous or computed tensor has `scattered_extents`, and its `offset` is relative to their concatenation.
    """

    name: str
    shape: tuple[int, ...]
    format: str
    path: Path
    offset: int
    nbytes: int
    scattered_extents: tuple[Extent, ...] = ()

    def iterate_extents(self, start: int = 0, stop: int | None = None) -> Iterator[Extent]:
        """Yield the extents of the tensor's bytes from `start` to `stop`."""
        start, stop = self.offset + start, self.offset + (self.nbytes if stop is None else stop)
        for extent in self.scattered_extents or (FileExtent(self.path, 0, stop),):
            if (length := min(stop, extent.nbytes) - max(start, 0)) > 0:
                yield extent._replace(offset=extent.offset + max(start, 0), nbytes=length)
            start, stop = start - extent.nbytes, stop - extent.nbytes

    def iterate_sources(self) -> Iterator[object]:
        """Yield what determines the values: extents of files, and the settings with which they are converted."""
        for extent in self.iterate_extents():
            for source in vars(extent.source).values() if isinstance(extent, ComputedExtent) else [extent]:
                yield from source.iterate_sources() if isinstance(source, CheckpointTensor) else [source]

    def read_raw_bytes(self) -> np.ndarray:
        """Return the stored bytes as a flat array: a read-only memory map if contiguous, otherwise a copy."""
        parts = [extent.read_bytes() for extent in self.iterate_extents()]
        return parts[0] if len(parts) == 1 else np.concatenate([np.frombuffer(b"", np.uint8), *parts])

    def read_rows(self, rows: range) -> np.ndarray:
        """Return the values of the consecutive `rows`, which count through all leading axes, as a float32 matrix."""
        row_bytes = self.nbytes // math.prod(self.shape[:-1])
        offset, nbytes = self.offset + rows.start * row_bytes, len(rows) * row_bytes
        return replace(self, shape=(len(rows), self.shape[-1]), offset=offset, nbytes=nbytes).read_values()

    def slice_axis(self, axis: int, indices: range) -> CheckpointTensor:
        """Return the consecutive `indices` of `axis`, which must not be the last axis, so that blocks stay whole."""
        outer_count = math.prod(self.shape[:axis])
        stride_bytes = self.nbytes // (outer_count * self.shape[axis])
        starts = [(outer_index * self.shape[axis] + indices.start) * stride_bytes for outer_index in range(outer_count)]
        extents = [
            extent for start in starts for extent in self.iterate_extents(start, start + len(indices) * stride_bytes)
        ]
        return self._with_extents(extents, (*self.shape[:axis], len(indices), *self.shape[axis + 1 :]))

    @staticmethod
    def stack(name: str, tensors: Sequence[CheckpointTensor]) -> CheckpointTensor:
        """Stack `tensors` of equal shape and format along a new first axis, without reading them."""
        first_tensor = replace(tensors[0], name=name)
        return first_tensor._with_extents(
            [extent for tensor in tensors for extent in tensor.iterate_extents()], (len(tensors), *first_tensor.shape)
        )

    def _with_extents(self, extents: Sequence[Extent], shape: tuple[int, ...]) -> CheckpointTensor:
        if len(extents) == 1 and isinstance(extents[0], FileExtent):
            return CheckpointTensor(self.name, shape, self.format, *extents[0])
        return CheckpointTensor(
            self.name, shape, self.format, self.path, 0, sum(extent.nbytes for extent in extents), tuple(extents)
        )

    def read_values(self) -> np.ndarray:
        """Return the values as float32. An F32 tensor is not copied, so the result is read-only."""
        if self.format in NUMPY_DTYPE_BY_FORMAT:
            stored_values = self.read_raw_bytes().view(NUMPY_DTYPE_BY_FORMAT[self.format])
            return stored_values.astype(np.float32, copy=False).reshape(self.shape)
        if self.nbytes == 0:
            return np.zeros(self.shape, np.float32)
        if self.format in BLOCK_DECODERS:
            return decode_blocks(self.read_raw_bytes(), self.format).reshape(self.shape)
        try:
            ggml_type = gguf.GGMLQuantizationType[self.format]
            rows = self.read_raw_bytes().reshape(*self.shape[:-1], -1)
            return gguf.dequantize(rows, ggml_type).reshape(self.shape)
        except (KeyError, NotImplementedError):
            raise UserError(
                f"Tensor '{self.name}' of {self.path} is stored as {self.format}, which has no decoder. "
                "Use a BF16, F16 or Q8_0 copy of the model."
            ) from None


@dataclass(frozen=True)
class Checkpoint:
    """A model's metadata and tensors. `path` is the first GGUF shard, or the Hugging Face directory."""

    format: Literal["gguf", "hf"]
    path: Path
    architecture: str
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, CheckpointTensor] = field(repr=False)


# Raises UserError for an unsupported model. Before a download it receives only metadata and possibly tensor entries.
CheckpointValidator = Callable[[Checkpoint], None]


def index_tensors(tensors: Iterable[CheckpointTensor]) -> dict[str, CheckpointTensor]:
    """Return `tensors` by name. Reject duplicate names, overlapping byte ranges and ranges past the end of a file."""
    tensors_by_name: dict[str, CheckpointTensor] = {}
    tensors_by_file: dict[Path, list[CheckpointTensor]] = {}
    for tensor in tensors:
        if tensors_by_name.setdefault(tensor.name, tensor) is not tensor:
            raise _create_corruption_error(tensor, "appears twice")
        tensors_by_file.setdefault(tensor.path, []).append(tensor)
    for path, file_tensors in tensors_by_file.items():
        file_size, end = path.stat().st_size, 0
        for tensor in sorted(file_tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
            if tensor.offset < end:
                raise _create_corruption_error(tensor, f"overlaps another tensor at byte {tensor.offset:,}")
            if (end := tensor.offset + tensor.nbytes) > file_size:
                raise _create_corruption_error(
                    tensor, f"ends at byte {end:,}, past the end of the file ({file_size:,} bytes)"
                )
    return tensors_by_name


def _create_corruption_error(tensor: CheckpointTensor, cause: str) -> UserError:
    return UserError(f"{tensor.path}: tensor {tensor.name[:80]!r} {cause}. {CORRUPT_FILE_SUGGESTION}")
