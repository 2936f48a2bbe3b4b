import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from specs.checkpoints.loader import open_checkpoint
from specs.support.errors import UserError
from tests.support.files.gguf_files import open_gguf_writer

Type = gguf.GGMLQuantizationType
MATRIX = np.random.default_rng(0).standard_normal((3, 64)).astype(np.float32)
ENCODED_TENSORS = {
    ggml_type.name: gguf.quantize(MATRIX, ggml_type) for ggml_type in (Type.F32, Type.F16, Type.BF16, Type.Q8_0)
}


def write_model(path, alignment=None, **options):
    with open_gguf_writer(path, "demo", **options) as writer:
        if alignment:
            writer.add_custom_alignment(alignment)
        writer.add_uint32("demo.layers", 2)
        writer.add_float32("demo.eps", 0.5)
        writer.add_bool("demo.tied", True)
        writer.add_array("demo.words", ["a", "", "žluť"])
        writer.add_array("demo.nested", [[1, 2], [3]])
        for name, encoded in ENCODED_TENSORS.items():
            writer.add_tensor(name, encoded, raw_dtype=Type[name])
    return path


def pack_string(text):
    return struct.pack("<Q", len(text)) + text


def pack_header(tensor_count=0, key_count=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensor_count, key_count)


def pack_file_with_key(value_type, value, name=b"key"):
    return pack_header(key_count=1) + pack_string(name) + struct.pack("<I", value_type) + value


def pack_file_with_tensor(shape, ggml_type, offset=0):
    entry = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, ggml_type, offset)
    return pack_header(tensor_count=1) + pack_string(b"w") + entry + bytes(256)


def test_metadata_has_builtin_python_types(tmp_path):
    checkpoint = open_checkpoint(write_model(tmp_path / "m.gguf"))
    assert (checkpoint.format, checkpoint.architecture) == ("gguf", "demo")
    assert checkpoint.metadata == {
        "general.architecture": "demo",
        "demo.layers": 2,
        "demo.eps": 0.5,
        "demo.tied": True,
        "demo.words": ["a", "", "žluť"],
        "demo.nested": [[1, 2], [3]],
    }
    assert {type(value) for value in checkpoint.metadata.values()} == {str, int, float, bool, list}


@pytest.mark.parametrize("alignment", [None, 256])
@pytest.mark.parametrize("name", ENCODED_TENSORS)
def test_reads_tensor_bytes_and_values(tmp_path, name, alignment):
    tensor = open_checkpoint(write_model(tmp_path / "m.gguf", alignment)).tensors[name]
    assert (tensor.shape, tensor.format) == ((3, 64), name)
    assert tensor.read_raw_bytes().tobytes() == ENCODED_TENSORS[name].tobytes()
    assert not tensor.read_raw_bytes().flags.writeable
    assert tensor.read_values().dtype == np.float32
    np.testing.assert_allclose(tensor.read_values(), MATRIX, atol=0.02)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_opens_sharded_checkpoint_from_any_shard(tmp_path, small_first_shard):
    write_model(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=small_first_shard)
    shards = sorted(tmp_path.iterdir())
    checkpoint = open_checkpoint(shards[-1])
    assert (checkpoint.path, checkpoint.metadata["demo.layers"]) == (shards[0], 2)
    assert {name: tensor.read_raw_bytes().tobytes() for name, tensor in checkpoint.tensors.items()} == {
        name: encoded.tobytes() for name, encoded in ENCODED_TENSORS.items()
    }


def test_reports_missing_or_renamed_shard(tmp_path):
    write_model(tmp_path / "m.gguf", split_max_tensors=2)
    first_shard, second_shard = sorted(tmp_path.iterdir())
    renamed_shard = second_shard.rename(tmp_path / "other.gguf")
    with pytest.raises(UserError, match=f"{second_shard.name} is missing"):
        open_checkpoint(first_shard)
    with pytest.raises(UserError, match="original names"):
        open_checkpoint(renamed_shard)


def test_rejects_every_truncation(tmp_path):
    path = write_model(tmp_path / "m.gguf")
    data = path.read_bytes()
    end = max(tensor.offset + tensor.nbytes for tensor in open_checkpoint(path).tensors.values())
    for length in [*range(500), end - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(UserError, match=r"not a GGUF file|truncated|past the end"):
            open_checkpoint(path)


def test_corrupt_byte_opens_or_raises_user_error(tmp_path):
    path = write_model(tmp_path / "m.gguf")
    data = path.read_bytes()
    rejected_count = 0
    for position in range(450):
        path.write_bytes(data[:position] + b"\xff" + data[position + 1 :])
        try:
            open_checkpoint(path)
        except UserError:
            rejected_count += 1
    assert rejected_count > 200


CORRUPT_FILES = {
    "claims .* tensors": pack_header(tensor_count=1 << 60),
    "claims .* keys": pack_header(key_count=1 << 40),
    "version 1": pack_header(version=1),
    "big-endian": pack_header(version=3 << 24),
    "truncated": pack_file_with_key(8, struct.pack("<Q", (1 << 64) - 1)),
    "array claims": pack_file_with_key(9, struct.pack("<IQ", 8, 1 << 50)),
    "nested": pack_file_with_key(9, struct.pack("<IQ", 9, 1) * 5000),
    "unknown type 77": pack_file_with_key(77, b""),
    "power of two": pack_file_with_key(4, bytes(4), b"general.alignment"),
    "appears twice": pack_header(key_count=2) + 2 * (pack_string(b"key") + bytes(5)),
    "no general.architecture": pack_header(),
    "9 dimensions": pack_file_with_tensor([1] * 9, Type.F32),
    "unknown type 999": pack_file_with_tensor([32], 999),
    "whole Q8_0 blocks": pack_file_with_tensor([33], Type.Q8_0),
    "claims 40,000 items": pack_file_with_key(9, struct.pack("<IQ", 9, 40_000) * 2),
    "multiple of 32": pack_file_with_tensor([1], Type.F32, offset=4),
    "past the end": pack_file_with_tensor([1 << 62, 1 << 62], Type.F32),
}


@pytest.mark.parametrize("message", CORRUPT_FILES)
def test_reports_cause_of_corrupt_header(tmp_path, message):
    (tmp_path / "m.gguf").write_bytes(CORRUPT_FILES[message])
    with pytest.raises(UserError, match=message):
        open_checkpoint(tmp_path / "m.gguf")


def test_rejects_header_over_size_limit(tmp_path):
    with (tmp_path / "m.gguf").open("wb") as file:
        file.write(pack_file_with_key(8, struct.pack("<Q", 100 << 20)))
        file.truncate(200 << 20)
    with pytest.raises(UserError, match="longer than 32 MiB"):
        open_checkpoint(tmp_path / "m.gguf")


def test_local_file_does_not_import_hub_or_tokenizers(tmp_path):
    program = (
        "import sys, specs.checkpoints.loader; specs.checkpoints.loader.open_checkpoint(sys.argv[1]);"
        "print(sys.modules.keys() & {'huggingface_hub', 'tokenizers'})"
    )
    command = [sys.executable, "-c", program, write_model(tmp_path / "m.gguf")]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True).strip() == "set()"
