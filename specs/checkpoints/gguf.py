"""A GGUF checkpoint: one file, or the shards that llama-gguf-split names model-00001-of-00003.gguf."""

import re
from collections.abc import Iterator
from pathlib import Path

from specs.checkpoints.checkpoint import CORRUPT_FILE_SUGGESTION, Checkpoint, CheckpointTensor, index_tensors
from specs.checkpoints.factored import attach_scale
from specs.checkpoints.gguf_header import read_gguf_header
from specs.support.errors import UserError

SHARD_SUFFIX_PATTERN = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def list_shard_names(name: str) -> Iterator[str]:
    """Yield the names of all shards of the split that contains `name`, or `name` itself if it is not split."""
    if match := SHARD_SUFFIX_PATTERN.search(name):
        for shard_number in range(1, int(match[1]) + 1):
            yield f"{name[: match.start()]}-{shard_number:05}-of-{match[1]}.gguf"
    else:
        yield name


def open_gguf(path: Path) -> Checkpoint:
    """Open the whole checkpoint, given the `path` of any of its shards."""
    header = read_gguf_header(path)
    shards = _find_shards(path, header[0].get("split.count", 1))
    headers = [header if shard == path else read_gguf_header(shard) for shard in shards]
    metadata = headers[0][0]  # the other shards contain only split metadata
    tensors = index_tensors(tensor for _, shard_tensors in headers for tensor in shard_tensors)
    if len(shards) > 1 and metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise UserError(
            f"The shards of {shards[0]} contain {len(tensors)} tensors, expected {metadata['split.tensors.count']}. "
            "Download all of them again, from the same split."
        )
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise UserError(f"{shards[0]} has no general.architecture. {CORRUPT_FILE_SUGGESTION}")
    return Checkpoint("gguf", shards[0], architecture, metadata, _apply_nvfp4_scales(tensors))


def _apply_nvfp4_scales(tensors: dict[str, CheckpointTensor]) -> dict[str, CheckpointTensor]:
    """Merge each NVFP4 weight with the tensor of its second-level scale, and drop the scale of its activations."""
    for name in [name for name, tensor in tensors.items() if tensor.format == "NVFP4"]:
        stem = name.removesuffix(".weight")
        tensors.pop(f"{stem}.input_scale", None)
        if (scale := tensors.get(f"{stem}.scale")) and (scaled_tensor := attach_scale(tensors[name], scale)):
            tensors[name] = scaled_tensor
            del tensors[scale.name]
    return tensors


def _find_shards(path: Path, shard_count: object) -> list[Path]:
    if shard_count in (0, 1):  # merging a split leaves a count of 0
        return [path]
    shards = [path.with_name(name) for name in list_shard_names(path.name)]
    if len(shards) != shard_count:
        raise UserError(
            f"{path} is one of {shard_count} shards, but its name has no matching shard suffix. "
            "Restore the shards' original names, with a suffix such as -00001-of-00003.gguf."
        )
    for shard in shards:
        if not shard.is_file():
            raise UserError(f"The shard {shard} is missing. Put all {shard_count} shards in one directory.")
    return shards
