"""A GGUF file that holds only a model's vision tower, which llama.cpp calls a multimodal projector: `mmproj*.gguf`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.gguf import open_gguf
from specs.checkpoints.gguf_selection import get_quantization_label, strip_quantization_label
from specs.support.errors import UserError

PROJECTOR_WORD = "mmproj"
TENSOR_PREFIXES = ("v.", "mm.")
WIDTH_KEY = "clip.vision.projection_dim"
PREFERRED_FORMATS = ("F16", "BF16", "F32")  # a tower's matmuls are compute-bound, so quantization only loses accuracy


def list_projector_names(model_name: str, names: Iterable[str]) -> list[str]:
    """Return the projector files among `names` that may belong to the file `model_name`, best match first.

    Models of equal width can share a directory, so a file that names a model fits only one whose name has those words.
    """
    model_path = PurePosixPath(model_name)
    directories = [model_path.parent]
    # A repository may keep each quantization in a directory of that name.
    if strip_quantization_label(model_path.parent.name).lower() in ("", "ud-"):
        directories.append(model_path.parent.parent)
    ranks = {}
    for name in names:
        path, words = PurePosixPath(name), _get_model_words(PurePosixPath(name).name)
        is_projector = PROJECTOR_WORD in path.name.lower() and path.suffix == ".gguf"
        if is_projector and path.parent in directories and words <= _get_model_words(model_path.name):
            label = get_quantization_label(path.name).upper()
            ranks[name] = -len(words), (*PREFERRED_FORMATS, label).index(label), name
    return sorted(ranks, key=ranks.__getitem__)


def find_projector_files(model: Checkpoint) -> Iterator[Checkpoint]:
    """Yield the readable projector files beside `model`, best match first."""
    paths = [*model.path.parent.glob("*.gguf"), *model.path.parent.parent.glob("*.gguf")]
    paths_by_name = {path.as_posix(): path for path in paths}
    for name in list_projector_names(model.path.as_posix(), paths_by_name):
        try:
            yield open_gguf(paths_by_name[name])
        except (UserError, OSError):  # a damaged file must not stop the model from reading text
            continue


def merge_projector(model: Checkpoint, projector: Checkpoint) -> Checkpoint | None:
    """Return `model` with the vision tower of `projector`, or None if it belongs to another width or model size."""
    width = model.metadata.get(f"{model.architecture}.embedding_length")
    if projector.metadata.get(WIDTH_KEY) != width:
        return None
    # A family's dense and MoE models can have one width, and the file's name need not tell them apart.
    sizes, projector_sizes = _get_size_labels(model), _get_size_labels(projector)
    if sizes and projector_sizes and sizes.isdisjoint(projector_sizes):
        return None
    metadata = {key: value for key, value in projector.metadata.items() if key.startswith("clip.")}
    tensors = {name: tensor for name, tensor in projector.tensors.items() if name.startswith(TENSOR_PREFIXES)}
    return replace(model, metadata={**model.metadata, **metadata}, tensors={**model.tensors, **tensors})


def list_projector_tensor_names(model: Checkpoint) -> list[str]:
    """Return the names of the tensors that `merge_projector` added to `model`."""
    return [name for name in model.tensors if name.startswith(TENSOR_PREFIXES) and WIDTH_KEY in model.metadata]


def _get_size_labels(checkpoint: Checkpoint) -> set[str]:
    """Return the parameter counts, such as 4b, in the model name that `checkpoint` stores."""
    words = _get_model_words(str(checkpoint.metadata.get("general.name", "")))
    return {word for word in words if re.fullmatch(r"e?[\d.]+[bm]", word)}


def _get_model_words(file_name: str) -> set[str]:
    """Return the words of `file_name` that identify a model. A version such as 3.5 is one word."""
    stem = strip_quantization_label(file_name.removesuffix(".gguf")).lower()
    return set(re.findall(r"(?:[^\W_]|(?<=\d)\.(?=\d))+", stem)) - {PROJECTOR_WORD, "model", "ud"}
