"""Resolves a hub reference to local files: selects the repository's files, and uses the cache or downloads them."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from specs.checkpoints.checkpoint import Checkpoint, CheckpointValidator
from specs.checkpoints.gguf import list_shard_names
from specs.checkpoints.gguf_header import read_gguf_header
from specs.checkpoints.gguf_selection import (
    DEFAULT_QUANTIZATION,
    describe_auxiliary_file,
    filter_by_quantization,
    get_quantization_label,
    has_auxiliary_word,
    list_models,
)
from specs.checkpoints.hub.cache import Snapshot, find_snapshots, record_snapshot
from specs.checkpoints.hub.client import RemoteCommit, describe_failure
from specs.checkpoints.hub_reference import HubReference
from specs.checkpoints.huggingface import (
    CONFIG_FILE,
    METADATA_FILES,
    MODULES_FILE,
    PREPROCESSOR_CONFIG_FILE,
    PROCESSOR_CONFIG_FILE,
    TOKENIZER_FILES,
    WEIGHTS_FILE,
    WEIGHTS_INDEX_FILE,
    get_pooling_config_file,
    read_config,
    read_sentence_transformers_modules,
    read_shard_index,
)
from specs.checkpoints.json_files import read_json
from specs.checkpoints.projector import list_projector_names
from specs.support.errors import UserError, suggest_name


def fetch_model(reference: HubReference, validate: CheckpointValidator | None = None) -> Path:
    """Return a local GGUF file or directory. A cached model is used without a request to the hub.

    `validate` receives the model's metadata before any weights are downloaded.
    """
    offline_fallback = None
    for snapshot in find_snapshots(reference):
        path, is_conclusive = _find_cached_model(reference, snapshot)
        if path and is_conclusive:
            return path
        offline_fallback = offline_fallback or path
    try:
        remote = RemoteCommit(reference)
        download = _download_safetensors if _is_safetensors_selected(reference, remote.files) else _download_gguf
        path = download(reference, remote, validate)
    except UserError:
        raise
    except Exception as error:  # the HTTP library, and so its errors, differ between the client's versions
        if offline_fallback:
            return offline_fallback
        raise UserError(describe_failure(reference, error)) from error
    record_snapshot(reference, remote.commit, remote.files)
    return path


def fetch_projector(reference: HubReference, model_path: Path) -> None:
    """Download the projector file that `reference` lists beside the cached `model_path`, unless one is cached."""
    for directory, cached_files, listed_files in find_snapshots(reference):
        if not model_path.is_relative_to(directory.absolute()):
            continue
        names = list_projector_names(model_path.relative_to(directory.absolute()).as_posix(), listed_files or ())
        if names and cached_files.isdisjoint(names):
            try:
                RemoteCommit(replace(reference, revision=directory.name)).download_file(names[0])
            except Exception as error:  # as in fetch_model
                raise UserError(f"Downloading {names[0]} from {reference.repo} failed.") from error


def _is_safetensors_selected(reference: HubReference, files: Collection[str]) -> bool:
    prefix = reference.directory_prefix
    has_model = prefix + CONFIG_FILE in files and (
        prefix + WEIGHTS_FILE in files or prefix + WEIGHTS_INDEX_FILE in files
    )
    return has_model and not (reference.quantization or reference.is_gguf_file)


def _list_gguf_models(reference: HubReference, files: Collection[str]) -> list[str]:
    return list_models([name for name in files if name.startswith(reference.directory_prefix)], reference.repo)


def _list_gguf_candidates(reference: HubReference, files: Collection[str]) -> list[str]:
    """Return the first shard of each model that matches `reference`, best match first."""
    if reference.is_gguf_file:
        names = [reference.path] if reference.path in files else []
        names = names or [name for name in files if name.endswith(f"/{reference.path}")]
        return [next(list_shard_names(names[0]), names[0])] if len(names) == 1 else []
    models = _list_gguf_models(reference, files)
    matches = filter_by_quantization(models, reference.quantization or DEFAULT_QUANTIZATION)
    return models if len(models) == 1 and not reference.quantization else matches


def _find_cached_model(reference: HubReference, snapshot: Snapshot) -> tuple[Path | None, bool]:
    """Return the model's path in `snapshot` (None unless its weights are cached), and whether to skip the hub."""
    snapshot_directory, cached_files, listed_files = snapshot
    files, prefix = listed_files or cached_files, reference.directory_prefix
    if _is_safetensors_selected(reference, files):
        directory = snapshot_directory / prefix
        shards = (
            read_shard_index(directory / WEIGHTS_INDEX_FILE)
            if prefix + WEIGHTS_INDEX_FILE in cached_files
            else [WEIGHTS_INDEX_FILE]
        )
        required_files = [CONFIG_FILE, *([WEIGHTS_FILE] if prefix + WEIGHTS_FILE in files else shards)]
        if not cached_files.issuperset(prefix + name for name in required_files):
            return None, False
        if listed_files:
            return directory, cached_files >= listed_files.intersection(prefix + name for name in METADATA_FILES)
        return directory, _has_settings_files(directory)
    for name in _list_gguf_candidates(reference, files):
        if not cached_files.issuperset(list_shard_names(name)):
            break
        if reference.is_gguf_file:
            return snapshot_directory / name, bool(listed_files) or reference.path in cached_files
        metadata, tensors = read_gguf_header(snapshot_directory / name)
        if not describe_auxiliary_file(metadata, [tensor.name for tensor in tensors]):
            is_default = prefix + CONFIG_FILE not in files and filter_by_quantization([name], DEFAULT_QUANTIZATION)
            is_exact_match = (reference.quantization or is_default) and not has_auxiliary_word(name)
            return snapshot_directory / name, bool(listed_files or is_exact_match)
    return None, False


def _has_settings_files(directory: Path) -> bool:
    """Return whether the tokenizer, preprocessor and pooling files are cached; other programs may omit them."""
    config = read_json(directory / CONFIG_FILE)
    if "id2label" in config and "vocab_size" not in config and "text_config" not in config:
        return (directory / PREPROCESSOR_CONFIG_FILE).is_file()
    if "vision_config" in config and not any(
        (directory / name).is_file() for name in (PREPROCESSOR_CONFIG_FILE, PROCESSOR_CONFIG_FILE)
    ):
        return False
    required_files = list(TOKENIZER_FILES)
    if (directory / MODULES_FILE).is_file():
        required_files.append(get_pooling_config_file(read_sentence_transformers_modules(directory / MODULES_FILE)))
    elif re.search(
        r"(?<!Head)Model\b", str(config.get("architectures"))
    ):  # a model without a head only outputs embeddings
        return False
    return all((directory / name).is_file() for name in required_files)


def _download_safetensors(reference: HubReference, remote: RemoteCommit, validate: CheckpointValidator | None) -> Path:
    prefix = reference.directory_prefix
    directory = remote.download_file(prefix + CONFIG_FILE).parent
    if validate:
        validate(Checkpoint("hf", directory, *read_config(directory), {}))
    # The weights come last, so that an interrupted download never looks complete.
    for name in METADATA_FILES:
        if name != CONFIG_FILE and prefix + name in remote.files:
            remote.download_file(prefix + name)
    if prefix + MODULES_FILE in remote.files:
        pooling_file = prefix + get_pooling_config_file(read_sentence_transformers_modules(directory / MODULES_FILE))
        if pooling_file in remote.files:
            remote.download_file(pooling_file)
    is_sharded = prefix + WEIGHTS_FILE not in remote.files
    names = read_shard_index(remote.download_file(prefix + WEIGHTS_INDEX_FILE)) if is_sharded else [WEIGHTS_FILE]
    _download_shards(reference, remote, [prefix + name for name in names])
    return directory


def _download_gguf(reference: HubReference, remote: RemoteCommit, validate: CheckpointValidator | None) -> Path:
    """Download the selected model and return its first shard. Remove auxiliary candidates from `remote.files`."""
    while candidates := _list_gguf_candidates(reference, remote.files):
        name = candidates[0]
        _check_shards_exist(reference, remote, list(list_shard_names(name)))
        metadata, tensors = remote.read_gguf_header(name) or read_gguf_header(remote.download_file(name))
        tensors_by_name = {tensor.name: tensor for tensor in tensors}
        if not reference.is_gguf_file and describe_auxiliary_file(metadata, tensors_by_name):
            remote.files.difference_update(list_shard_names(name))
            continue
        if validate:
            validate(
                Checkpoint("gguf", Path(name), str(metadata.get("general.architecture")), metadata, tensors_by_name)
            )
        return _download_shards(reference, remote, list(list_shard_names(name)))
    raise UserError(_describe_missing_model(reference, remote.files))


def _check_shards_exist(reference: HubReference, remote: RemoteCommit, names: list[str]) -> None:
    for name in names:
        if name not in remote.files:
            raise UserError(f"{reference.repo} lacks the shard {name}, so the model is incomplete.")


def _download_shards(reference: HubReference, remote: RemoteCommit, names: list[str]) -> Path:
    """Download the files `names`, and return the local path of the first."""
    _check_shards_exist(reference, remote, names)
    paths = [remote.download_file(name) for name in names]
    return paths[0]


def _describe_missing_model(reference: HubReference, files: Collection[str]) -> str:
    repo, quantization = reference.repo, reference.quantization
    gguf_files = sorted(name for name in files if name.endswith(".gguf"))
    if reference.is_gguf_file:
        if matches := [name for name in gguf_files if name.endswith(f"/{reference.path}")]:
            return f"{repo} has several files named {reference.path}. Give one of: {', '.join(matches)}."
        return f"{repo} has no file {reference.path}.{suggest_name(reference.path, gguf_files)}"
    if models := _list_gguf_models(reference, files):
        labels = ", ".join(sorted(set(map(get_quantization_label, models))))
        return (
            f"{repo} has no {quantization or DEFAULT_QUANTIZATION} file that contains a model. "
            f"Write {repo}:NAME with one of: {labels}, or with a file's name."
        )
    if reference.directory_prefix:
        return f"{repo} has no model in the directory {reference.directory_prefix}."
    if quantization:
        return f"{repo} has no GGUF model. Omit ':{quantization}', or specify a GGUF repository."
    return (
        f"{repo} has neither {WEIGHTS_FILE} nor a GGUF model. "
        "Draft heads, projectors, importance matrices and adapters are not standalone models."
    )
