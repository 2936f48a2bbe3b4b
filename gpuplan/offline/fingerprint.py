"""Digests of the inputs that determine a job's rows. Unfinished jobs store them, so a key's digest must not change."""

import codecs
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuplan.api.model import Model
from gpuplan.offline.requests import GENERATION_FIELD_TYPES, RequestLine, parse_request, read_request_lines
from gpuplan.tasks.prompts import URL_PREFIXES
from gpuplan.text.chat_images import extract_images
from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor, FileExtent
from specs.checkpoints.huggingface import list_metadata_files
from specs.checkpoints.projector import list_projector_tensor_names
from specs.support.errors import UserError

TENSOR_SAMPLE_BYTES = 64
FILE_CHUNK_BYTES = 32 << 20  # threads hash a weight file's chunks in parallel

Digests = dict[str, str | None]  # by the name that an error message uses; None for a missing file


def compute_request_digests(path: Path) -> Digests:
    """Return the digests of the requests in `path`, and of the image files that they name."""
    image_paths = dict.fromkeys(source for line in read_request_lines(path) for source in _list_image_paths(line))
    return {
        "requests": _compute_digest(
            b"%d %b" % (line.line_number, line.text.strip()) for line in read_request_lines(path)
        ),
        "image files": _compute_digest(map(_hash_image_file, image_paths)),
    }


def _list_image_paths(line: RequestLine) -> list[str]:
    with suppress(UserError):  # the line's row reports it
        _, sources = extract_images(parse_request(line, {}, GENERATION_FIELD_TYPES).get("messages", ()))
        return [source for source in sources if isinstance(source, str) and not source.startswith(URL_PREFIXES)]
    return []


def _hash_image_file(image_path: str) -> bytes:
    """Return the digest of the regular file at `image_path`, or b"" if it cannot be read."""
    with suppress(OSError, RuntimeError, ValueError):  # `expanduser` raises the last two for an invalid user name
        if (path := Path(image_path).expanduser()).is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return b""


def compute_model_digests(model: Model, load_arguments: Mapping[str, Any]) -> Digests:
    """Return the digests of the files of `model`.

    The entry `weights` covers what no weight file holds: a custom spec's text, params, quantization on load, and an
    adapter's settings.
    """
    spec_parts = [model.spec.path.read_bytes()] if load_arguments.get("spec") else []
    if params := load_arguments.get("params"):
        spec_parts.append(repr(sorted(params.items())).encode())
    checkpoint = model.checkpoint
    tensors = dict(checkpoint.tensors) if checkpoint else {}
    projector_names = list_projector_tensor_names(checkpoint) if checkpoint else []
    projector_tensors = {name: tensors.pop(name) for name in projector_names}
    digests: Digests = {"weights": _compute_digest([*spec_parts, *_iterate_tensor_samples(tensors)])}
    if paths := model.spec.referenced_paths:
        digests["spec files"] = _compute_digest(path.read_text("utf-8-sig").encode() for path in paths)
    if projector_tensors:
        digests["projector weights"] = _compute_digest(_iterate_tensor_samples(projector_tensors))
        digests["contents of the projector file"] = _hash_weight_files(_list_weight_files(projector_tensors))
    return digests | _compute_checkpoint_digests(checkpoint, tensors) if checkpoint else digests


def _compute_checkpoint_digests(checkpoint: Checkpoint, tensors: Mapping[str, CheckpointTensor]) -> Digests:
    """Return the digests of the files that hold `tensors`, the settings, the tokenizer and the chat template."""
    paths = _list_weight_files(tensors)
    if checkpoint.format == "gguf":  # the first shard holds the metadata, and possibly no tensor
        return {"contents of the model's files": _hash_weight_files([checkpoint.path, *paths])}
    return {
        "contents of the weight files": _hash_weight_files(paths),
        **{
            f"contents of {name}": _hash_text_file(checkpoint.path / name)
            for name in list_metadata_files(checkpoint.path)
        },
    }


def _list_weight_files(tensors: Mapping[str, CheckpointTensor]) -> list[Path]:
    """Return the file of each extent of `tensors`, in an order that does not depend on the files' names."""
    sources = (source for _, tensor in sorted(tensors.items()) for source in tensor.iterate_sources())
    return [source.path for source in sources if isinstance(source, FileExtent)]


def _hash_weight_files(paths: Iterable[Path]) -> str:
    chunks = [
        FileExtent(path, offset, min(FILE_CHUNK_BYTES, size - offset))
        for path in dict.fromkeys(paths)
        for size in [path.stat().st_size]
        for offset in range(0, size, FILE_CHUNK_BYTES)
    ]
    with ThreadPoolExecutor() as pool:
        return _compute_digest(pool.map(lambda chunk: hashlib.sha256(chunk.read_bytes().data).digest(), chunks))


def _hash_text_file(path: Path) -> str | None:
    """Return the digest of `path` without its BOM and line endings, or None if it does not exist."""
    return _compute_digest(path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()) if path.is_file() else None


def _iterate_tensor_samples(tensors: Mapping[str, CheckpointTensor]) -> Iterator[bytes]:
    """Yield the metadata and the first bytes of each of `tensors`, ordered by name."""
    for name, tensor in sorted(tensors.items()):
        yield f"{name} {tensor.shape} {tensor.format}".encode()
        for source in tensor.iterate_sources():
            if isinstance(source, FileExtent):
                with source.path.open("rb") as file:
                    file.seek(source.offset)
                    yield file.read(TENSOR_SAMPLE_BYTES)
            else:
                yield repr(source).encode()


def _compute_digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part + b"\n")
    return digest.hexdigest()
