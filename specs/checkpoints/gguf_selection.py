"""Selection of a model among a repository's GGUF files, excluding auxiliary files such as adapters."""

import re
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Any

from specs.checkpoints.gguf import SHARD_SUFFIX_PATTERN, list_shard_names

DEFAULT_QUANTIZATION = "Q4_K_M"
AUXILIARY_WORDS = frozenset({"mtp", "draft", "eagle", "eagle3", "dflash", "dspark", "lora", "adapter", "imatrix"})
AUXILIARY_TYPES = {"adapter": "an adapter", "imatrix": "an importance matrix", "mmproj": "a multimodal projector"}
_QUANTIZATION_PATTERN = re.compile(
    r"(?<![a-z0-9])(?:[it]?q\d|b?f(?:16|32)|fp16|[a-z]{2}fp4)(?:_[a-z0-9]+)*(?![a-z0-9])", re.I
)


def list_models(files: Collection[str], repo: str) -> list[str]:
    """Return the first shard of each model, based on file names.

    Shorter names come first, so that Q4_K_M selects X-Q4_K_M before X-UD-Q4_K_M.
    """
    first_shards = {next(list_shard_names(name), name) for name in files if name.endswith(".gguf")}
    repo_words = _split_words(repo.rpartition("/")[2])
    models = [name for name in first_shards if not _has_auxiliary_name(name, repo_words)]
    # Inside a name, such a word can also describe a complete model: X-MTP-Q8_0, X-LoRA-merged-Q8_0. It marks an
    # auxiliary file if other models lack it. X-imatrix-Q4_K_M is a model that was quantized with an importance matrix.
    marker_words = AUXILIARY_WORDS - {"imatrix", *repo_words}
    models = [name for name in models if marker_words.isdisjoint(_split_words(name))] or models
    return sorted(models, key=lambda name: (has_auxiliary_word(name), len(_get_stem(name)), name))


def has_auxiliary_word(name: str) -> bool:
    """Return whether the file `name` contains one of AUXILIARY_WORDS, and so may not be a model."""
    return not AUXILIARY_WORDS.isdisjoint(_split_words(name))


def filter_by_quantization(models: list[str], quantization: str) -> list[str]:
    """Return the `models` whose file name, or else directory, has the label `quantization`.

    Only whole words match: F16 is not BF16, and Q6_K is not Q6_K_L.
    """
    pattern = re.compile(rf"(?<![a-z0-9]){re.escape(quantization)}(?![a-z0-9_])", re.IGNORECASE)
    file_name_matches = [name for name in models if pattern.search(_get_stem(name))]
    unlabelled_models = [
        name for name in models if name not in file_name_matches and not _QUANTIZATION_PATTERN.search(_get_stem(name))
    ]
    return file_name_matches + [name for name in unlabelled_models if pattern.search(name.rpartition("/")[0])]


def get_quantization_label(name: str) -> str:
    """Return the text after `org/repo:` that selects the file `name`."""
    labels = _QUANTIZATION_PATTERN.findall(SHARD_SUFFIX_PATTERN.sub(".gguf", name))
    return str(labels[-1]) if labels else name


def strip_quantization_label(name: str) -> str:
    return _QUANTIZATION_PATTERN.sub("", name)


def describe_auxiliary_file(metadata: Mapping[str, Any], tensor_names: Collection[str]) -> str | None:
    """Return the kind of auxiliary file that a GGUF header describes, such as "an adapter", or None for a model."""
    if kind := AUXILIARY_TYPES.get(str(metadata.get("general.type"))):
        return kind
    if any(key.startswith("clip.has_") for key in metadata):  # older projectors have no general.type
        return AUXILIARY_TYPES["mmproj"]
    has_all_tensors = metadata.get("split.tensors.count", len(tensor_names)) == len(tensor_names)
    layers = {name.split(".")[1] for name in tensor_names if name.startswith("blk.")}
    if has_all_tensors and "0" not in layers and any(".nextn." in name for name in tensor_names):
        return "a draft head for speculative decoding"
    return None


def _has_auxiliary_name(name: str, repo_words: list[str]) -> bool:
    *directories, file_name = name.lower().split("/")
    words = _split_words(file_name)
    return (
        "mmproj" in name.lower()
        or (words[0] in AUXILIARY_WORDS and words[:1] != repo_words[:1])
        or not (AUXILIARY_WORDS - {"imatrix"}).isdisjoint(directories)
        or ("imatrix" in words and not _QUANTIZATION_PATTERN.search(name))
    )


def _split_words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def _get_stem(name: str) -> str:
    return PurePosixPath(SHARD_SUFFIX_PATTERN.sub(".gguf", name)).stem
