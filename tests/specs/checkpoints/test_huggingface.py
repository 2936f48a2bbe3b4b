import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from specs.checkpoints.loader import open_checkpoint
from specs.support.errors import UserError

CONFIG = {"model_type": "demo", "rope": {"theta": 10.0}}
ARRAYS = {
    "F32": np.arange(6, dtype=np.float32).reshape(2, 3),
    "F16": np.array(1.5, np.float16),
    "I64": np.array([-1, 7]),
    "BOOL": np.array([True, False]),
    "U8": np.zeros((0, 4), np.uint8),
}


@pytest.fixture
def model_directory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def write_shards(model_directory):
    files = {name: f"model-{shard_number:05}-of-00005.safetensors" for shard_number, name in enumerate(ARRAYS, 1)}
    for name, file in files.items():
        save_file({name: ARRAYS[name]}, model_directory / file)
    (model_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return [model_directory / file for file in files.values()]


def write_tensor_entry(model_directory, data, **entry):
    header = json.dumps({"w": entry}).encode()
    (model_directory / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)


def test_reads_config_and_tensors_from_directory(model_directory):
    save_file(ARRAYS, model_directory / "model.safetensors", metadata={"format": "pt"})
    checkpoint = open_checkpoint(model_directory)
    assert (checkpoint.format, checkpoint.architecture) == ("hf", "demo")
    assert checkpoint.metadata == CONFIG | {"safetensors": {"format": "pt"}}
    assert checkpoint.tensors.keys() == ARRAYS.keys()
    for name, tensor in checkpoint.tensors.items():
        assert tensor.format == name
        np.testing.assert_array_equal(tensor.read_values(), ARRAYS[name].astype(np.float32), strict=True)


def test_bf16_is_converted_to_f32(model_directory):
    write_tensor_entry(model_directory, b"\xc0\x3f\x00\xc0", dtype="BF16", shape=[2], data_offsets=[0, 4])
    assert open_checkpoint(model_directory).tensors["w"].read_values().tolist() == [1.5, -2.0]


def test_unsupported_dtype_is_listed_but_unreadable(model_directory):
    write_tensor_entry(model_directory, bytes(2), dtype="F8_E4M3", shape=[2], data_offsets=[0, 2])
    tensor = open_checkpoint(model_directory).tensors["w"]
    with pytest.raises(UserError, match="F8_E4M3"):
        tensor.read_values()


def test_any_shard_opens_the_directory(model_directory):
    shards = write_shards(model_directory)
    save_file({"other": ARRAYS["F32"]}, model_directory / "consolidated.safetensors")
    assert open_checkpoint(shards[2]) == open_checkpoint(model_directory)
    assert open_checkpoint(model_directory).tensors.keys() == ARRAYS.keys()
    assert list(open_checkpoint(model_directory / "consolidated.safetensors").tensors) == ["other"]


@pytest.mark.parametrize("name", ["model-00002-of-00005.safetensors", "model.safetensors.index.json"])
def test_error_names_missing_shard_or_index(model_directory, name):
    write_shards(model_directory)
    (model_directory / name).unlink()
    with pytest.raises(UserError, match=name):
        open_checkpoint(model_directory)


def test_rejects_index_paths_outside_directory(model_directory):
    (model_directory / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../w.safetensors"}}')
    with pytest.raises(UserError, match="not to a file in its directory"):
        open_checkpoint(model_directory)


def test_accepts_byte_order_mark(model_directory):
    write_shards(model_directory)
    (model_directory / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    assert open_checkpoint(model_directory).metadata == CONFIG


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "invalid JSON"), ("[" * 100_000, "invalid JSON"), ("[]", "JSON object"), ("{}", "model_type")],
    ids=["truncated", "deep", "list", "empty"],
)
def test_rejects_invalid_config(model_directory, text, message):
    (model_directory / "config.json").write_text(text)
    with pytest.raises(UserError, match=message):
        open_checkpoint(model_directory)


@pytest.mark.parametrize(
    ("shape", "offsets", "message"),
    [
        ([4], [0, 16], "past the end"),
        ([3], [0, 8], "inconsistent dtype"),
        ([-1, -2], [0, 8], "inconsistent dtype"),
        ([2], [-8, 0], "inconsistent dtype"),
        ("2", [0, 8], "inconsistent dtype"),
    ],
)
def test_rejects_invalid_tensor_entry(model_directory, shape, offsets, message):
    write_tensor_entry(model_directory, bytes(8), dtype="F32", shape=shape, data_offsets=offsets)
    with pytest.raises(UserError, match=message):
        open_checkpoint(model_directory)


def test_rejects_overlapping_tensors(model_directory):
    entries = {
        name: {"dtype": "U8", "shape": [4], "data_offsets": [offset, offset + 4]} for offset, name in enumerate("vw")
    }
    header = json.dumps(entries).encode()
    (model_directory / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(UserError, match="'w' overlaps another tensor"):
        open_checkpoint(model_directory)


@pytest.mark.parametrize(
    ("fragment", "repeat_count", "message"), [(b"[],", 2 << 20, "JSON values"), (b" ", 33 << 20, "32 MiB")]
)
def test_rejects_json_over_limits(model_directory, fragment, repeat_count, message):
    (model_directory / "model.safetensors").write_bytes(
        (len(fragment) * repeat_count).to_bytes(8, "little") + fragment * repeat_count
    )
    for path in (model_directory / "model.safetensors", model_directory / "config.json"):
        with pytest.raises(UserError, match=rf"{path.name}.*{message}"):
            open_checkpoint(model_directory)
        (model_directory / "config.json").write_bytes(fragment * repeat_count)


@pytest.mark.parametrize("data", [b"", b"\xff" * 8, b"version 1 of a git-lfs pointer"])
def test_rejects_non_safetensors_file(model_directory, data):
    (model_directory / "model.safetensors").write_bytes(data)
    with pytest.raises(UserError, match="git lfs pull"):
        open_checkpoint(model_directory)


def test_directory_of_gguf_files_suggests_a_file(tmp_path):
    (tmp_path / "m.gguf").touch()
    with pytest.raises(UserError, match=r"such as .*m\.gguf"):
        open_checkpoint(tmp_path)
