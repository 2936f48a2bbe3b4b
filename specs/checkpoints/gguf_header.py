"""GGUF header parser. It replaces `gguf.GGUFReader`, which takes seconds to create an array per string."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from specs.checkpoints.checkpoint import CORRUPT_FILE_SUGGESTION, CheckpointTensor
from specs.support.errors import UserError

GGUF_MAGIC = b"GGUF"
SUPPORTED_VERSIONS = (2, 3)  # version 1 had 32-bit counts

# At least twice the values of real models, yet low enough that a corrupt count costs little time and memory.
MAX_HEADER_BYTES = 32 << 20
MAX_ENTRIES = 1 << 16
MAX_ARRAY_ITEMS = 1 << 21  # summed over all arrays
MAX_ARRAY_DEPTH = 8
MAX_DIMENSIONS = 4  # ggml's own limit

STRUCT_FORMAT_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


def read_gguf_header(path: Path) -> tuple[dict[str, Any], list[CheckpointTensor]]:
    """Return the metadata and tensors of the GGUF file at `path`."""
    with path.open("rb") as file:
        if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise UserError(
                f"{path} is not a GGUF file. Give a .gguf file, a Hugging Face directory or a hub id. "
                "If it came from a git clone, run 'git lfs pull'."
            )
        length = min(path.stat().st_size, MAX_HEADER_BYTES)
        with mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as data:
            try:
                return parse_header(path, data)
            except (struct.error, OverflowError):
                cause = "truncated" if length < MAX_HEADER_BYTES else f"longer than {MAX_HEADER_BYTES >> 20} MiB"
                raise UserError(f"{path}: the header is {cause}. {CORRUPT_FILE_SUGGESTION}") from None


def parse_header(path: Path, data: mmap.mmap | bytes) -> tuple[dict[str, Any], list[CheckpointTensor]]:
    """Parse the first bytes of the GGUF file `path`. Raise `struct.error` if `data` ends inside the header."""
    return _HeaderParser(path, data).read_header()


class _HeaderParser:
    """A cursor over the header bytes. Reading past the end raises `struct.error`."""

    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self.path = path
        self.data = data
        self.position = len(GGUF_MAGIC)
        self.remaining_item_count, self.remaining_array_count = MAX_ARRAY_ITEMS, MAX_ENTRIES

    def create_corruption_error(self, cause: str) -> UserError:
        return UserError(f"{self.path}: {cause}. {CORRUPT_FILE_SUGGESTION}")

    def read_header(self) -> tuple[dict[str, Any], list[CheckpointTensor]]:
        (version,) = self.unpack_values("I")
        if version not in SUPPORTED_VERSIONS:
            description = "big-endian" if version and version & 0xFFFF == 0 else f"version {version}"
            raise UserError(
                f"{self.path} is a {description} GGUF file. Convert the model to little-endian version 2 or 3."
            )
        tensor_count, key_count = self.unpack_values("QQ")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self.create_corruption_error(f"the header claims {tensor_count:,} tensors and {key_count:,} keys")
        metadata = self.read_metadata(key_count)
        entries = [self.read_tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment <= 0 or alignment & (alignment - 1):
            raise self.create_corruption_error(f"general.alignment must be a power of two, got {alignment!r:.40}")
        if any(offset % alignment for *_, offset in entries):
            raise self.create_corruption_error(f"a tensor does not start at a multiple of {alignment} bytes")
        data_start = self.position + -self.position % alignment
        return metadata, [
            CheckpointTensor(
                name,
                shape,
                ggml_type.name,
                self.path,
                data_start + offset,
                self.compute_tensor_bytes(name, shape, ggml_type),
            )
            for name, shape, ggml_type, offset in entries
        ]

    def read_metadata(self, key_count: int) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            (key,) = self.read_strings(1)
            if key in metadata:
                raise self.create_corruption_error(f"the key {key[:80]!r} appears twice")
            (value_type,) = self.unpack_values("I")
            (metadata[key],) = self.read_values(value_type, 1, depth=0)
        return metadata

    def read_tensor_entry(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        (name,) = self.read_strings(1)
        (rank,) = self.unpack_values("I")
        if rank > MAX_DIMENSIONS:
            raise self.create_corruption_error(f"tensor {name[:80]!r} claims {rank:,} dimensions")
        shape = self.unpack_values(f"{rank}Q")[::-1]  # ggml lists the fastest dimension first
        ggml_type, offset = self.unpack_values("IQ")
        if ggml_type not in GGML_QUANT_SIZES:
            raise UserError(
                f"{self.path}: tensor {name[:80]!r} has the unknown type {ggml_type}. "
                "Upgrade the gguf package, or use another quantization of the model."
            )
        return name, shape, GGMLQuantizationType(ggml_type), offset

    def compute_tensor_bytes(self, name: str, shape: tuple[int, ...], ggml_type: GGMLQuantizationType) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[ggml_type]
        if (shape[-1] if shape else 1) % block_values:
            raise self.create_corruption_error(
                f"the rows of tensor {name[:80]!r} are not whole {ggml_type.name} blocks"
            )
        return math.prod(shape) // block_values * block_bytes

    def read_values(self, value_type: int, value_count: int, depth: int) -> list[Any]:
        if value_type in STRUCT_FORMAT_CODES:
            return list(self.unpack_values(f"{value_count}{STRUCT_FORMAT_CODES[value_type]}"))
        if value_type == GGUFValueType.STRING:
            return self.read_strings(value_count)
        if value_type == GGUFValueType.ARRAY:
            return [self.read_array(depth + 1) for _ in range(value_count)]
        raise self.create_corruption_error(f"a value has the unknown type {value_type}")

    def read_array(self, depth: int) -> list[Any]:
        if depth > MAX_ARRAY_DEPTH:
            raise self.create_corruption_error(f"arrays are nested more than {MAX_ARRAY_DEPTH} deep")
        value_type, item_count = self.unpack_values("IQ")
        self.remaining_item_count -= item_count
        self.remaining_array_count -= item_count * (value_type == GGUFValueType.ARRAY)
        if min(self.remaining_item_count, self.remaining_array_count) < 0:
            raise self.create_corruption_error(f"an array claims {item_count:,} items")
        return self.read_values(value_type, item_count, depth)

    def read_strings(self, string_count: int) -> list[str]:
        # A vocabulary has about 400,000 strings, so this loop accesses only local variables.
        data, end, read_length = self.data, self.position, struct.Struct("<Q").unpack_from
        limit = len(data)
        strings = []
        for _ in range(string_count):
            start = end + 8
            end = start + read_length(data, end)[0]
            if end > limit:
                raise struct.error
            strings.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return strings

    def unpack_values(self, format_codes: str) -> tuple[Any, ...]:
        layout = struct.Struct("<" + format_codes)
        values = layout.unpack_from(self.data, self.position)
        self.position += layout.size
        return values
