"""Reader for a Hugging Face directory: config.json, and weights in one or more safetensors files."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from specs.checkpoints.checkpoint import (
    CORRUPT_FILE_SUGGESTION,
    NUMPY_DTYPE_BY_FORMAT,
    Checkpoint,
    CheckpointTensor,
    index_tensors,
)
from specs.checkpoints.hub_reference import is_relative_path
from specs.checkpoints.json_files import (
    MAX_JSON_BYTES,
    parse_json,
    parse_json_object,
    read_bytes_with_limit,
    read_json,
    read_optional_json,
)
from specs.checkpoints.quantization_config import merge_quantized_tensors, read_quantization_settings
from specs.support.errors import UserError

CONFIG_FILE = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX_FILE = "model.safetensors.index.json"
PREPROCESSOR_CONFIG_FILE = "preprocessor_config.json"
PROCESSOR_CONFIG_FILE = "processor_config.json"  # transformers 5 saves the image processor's settings in it
COMPATIBILITY_TOKENIZER_FILE = "tokenizer-compat/tokenizer.json"  # beside a tiktoken vocabulary, as in Qwen4
MODULES_FILE = "modules.json"
SENTENCE_TRANSFORMERS_CONFIG_FILES = ("sentence_bert_config.json", "config_sentence_transformers.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
METADATA_FILES = (
    CONFIG_FILE,
    *TOKENIZER_FILES,
    COMPATIBILITY_TOKENIZER_FILE,
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    GENERATION_CONFIG,
    PREPROCESSOR_CONFIG_FILE,
    PROCESSOR_CONFIG_FILE,
    *SENTENCE_TRANSFORMERS_CONFIG_FILES,
    MODULES_FILE,
)

BYTES_PER_ELEMENT = {name: np.dtype(code).itemsize for name, code in NUMPY_DTYPE_BY_FORMAT.items()} | {
    "BF16": 2,
    "F8_E4M3": 1,
    "F8_E8M0": 1,
}


def open_huggingface_directory(directory: Path, selected_file: Path | None = None) -> Checkpoint:
    """Open the checkpoint in `directory`. `selected_file` is a safetensors file in it that the user specified."""
    if not (directory / CONFIG_FILE).is_file():
        example = min(directory.glob("*.gguf"), default=None)
        suggestion = f"Name one GGUF file, such as {example}." if example else "Give a Hugging Face model's directory."
        raise UserError(f"{directory} has no {CONFIG_FILE}. {suggestion}")
    architecture, config = read_config(directory)
    headers = [read_safetensors(file) for file in _find_weight_files(directory, selected_file)]
    tensors = index_tensors(tensor for _, shard_tensors in headers for tensor in shard_tensors)
    tensors = merge_quantized_tensors(read_quantization_settings(config, directory / CONFIG_FILE), tensors)
    file_metadata = {"safetensors": headers[0][0]} if headers[0][0] else {}
    return Checkpoint(
        "hf", directory, architecture, config | _read_auxiliary_settings(directory) | file_metadata, tensors
    )


def read_config(directory: Path) -> tuple[str, dict[str, Any]]:
    """Return the architecture and the contents of config.json."""
    config = read_json(directory / CONFIG_FILE)
    architecture = config.get("model_type")
    if not isinstance(architecture, str):
        raise UserError(f'{directory / CONFIG_FILE} has no model_type. Add one, such as "model_type": "llama".')
    read_quantization_settings(config, directory / CONFIG_FILE)  # rejects an unsupported method before a download
    return architecture, config


def _read_auxiliary_settings(directory: Path) -> dict[str, Any]:
    """Return the generation, preprocessor and sentence-transformers settings in `directory`, as metadata sections."""
    settings = {}
    if (directory / GENERATION_CONFIG).is_file():
        settings["generation"] = read_json(directory / GENERATION_CONFIG)
    if isinstance(image_settings := read_optional_json(directory / PROCESSOR_CONFIG_FILE).get("image_processor"), dict):
        settings["preprocessor"] = image_settings
    elif (directory / PREPROCESSOR_CONFIG_FILE).is_file():
        settings["preprocessor"] = read_json(directory / PREPROCESSOR_CONFIG_FILE)
    if (directory / MODULES_FILE).is_file():
        settings["sentence_transformers"] = _read_sentence_transformers_settings(directory)
    return settings


def _read_sentence_transformers_settings(directory: Path) -> dict[str, Any]:
    modules = read_sentence_transformers_modules(directory / MODULES_FILE)
    model_settings, pooling = (
        read_optional_json(directory / SENTENCE_TRANSFORMERS_CONFIG_FILES[1]),
        read_optional_json(directory / get_pooling_config_file(modules)),
    )
    # Older releases of the library write a flag for each mode, and newer ones name the modes.
    enabled_modes = [
        key.removeprefix("pooling_mode_")
        for key, is_enabled in pooling.items()
        if "_mode_" in key and is_enabled is True
    ]
    modes = pooling.get("pooling_mode") or enabled_modes or f"unknown without {get_pooling_config_file(modules)}"
    prompts = model_settings.get("prompts")
    prompt = prompts.get(str(model_settings.get("default_prompt_name"))) if isinstance(prompts, dict) else None
    return read_optional_json(directory / SENTENCE_TRANSFORMERS_CONFIG_FILES[0]) | {
        "modules": "+".join(class_name for class_name, _ in modules),
        "pooling": "+".join(map(str, modes)) if isinstance(modes, list) else modes,
        "prompt": prompt,
        "include_prompt": not prompt or pooling.get("include_prompt", True),
    }


def read_sentence_transformers_modules(path: Path) -> list[tuple[str, str]]:
    """Return the class name and directory of each module of a sentence-transformers model."""
    modules = parse_json(read_bytes_with_limit(path), path)
    try:
        return [(module["type"].rpartition(".")[2], str(module["path"])) for module in modules]
    except (TypeError, KeyError, AttributeError):
        raise UserError(
            f"{path} is not a list of modules, each with a type and a path. {CORRUPT_FILE_SUGGESTION}"
        ) from None


def get_pooling_config_file(modules: list[tuple[str, str]]) -> str:
    return f"{Path(dict(modules).get('Pooling', '')).name or '1_Pooling'}/{CONFIG_FILE}"


def list_metadata_files(directory: Path) -> list[str]:
    """Return the names of all files that may hold the settings, tokenizer or templates of the model in `directory`."""
    if not (directory / MODULES_FILE).is_file():
        return list(METADATA_FILES)
    return [*METADATA_FILES, get_pooling_config_file(read_sentence_transformers_modules(directory / MODULES_FILE))]


def read_shard_index(index_path: Path) -> list[str]:
    """Return the names of the files that the safetensors index at `index_path` refers to."""
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UserError(f"{index_path} has no weight_map. {CORRUPT_FILE_SUGGESTION}")
    names = sorted({name if isinstance(name, str) else "" for name in weight_map.values()})
    for name in names:
        if not is_relative_path(name):
            raise UserError(
                f"{index_path} refers to {name[:80]!r}, not to a file in its directory. {CORRUPT_FILE_SUGGESTION}"
            )
    return names


def _find_weight_files(directory: Path, selected_file: Path | None) -> list[Path]:
    if selected_file is None and (directory / WEIGHTS_FILE).is_file():
        return [directory / WEIGHTS_FILE]
    if (directory / WEIGHTS_INDEX_FILE).is_file():
        shards = [directory / name for name in read_shard_index(directory / WEIGHTS_INDEX_FILE)]
        if selected_file is None or selected_file in shards:
            for shard in shards:
                if not shard.is_file():
                    raise UserError(
                        f"The shard {shard} is missing. Download every file that {WEIGHTS_INDEX_FILE} lists."
                    )
            return shards
    files = [selected_file] if selected_file else sorted(directory.glob("*.safetensors"))
    if not files:
        raise UserError(f"{directory} has no .safetensors file. Download the weights, or convert them to safetensors.")
    if len(files) > 1 or "-of-" in files[0].name:
        raise UserError(f"{directory} has no {WEIGHTS_INDEX_FILE} to list the model's shards. Download that file.")
    return files


def read_safetensors(path: Path) -> tuple[Any, list[CheckpointTensor]]:
    """Return the header's `__metadata__` and its tensors."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > path.stat().st_size - 8:
            raise UserError(
                f"{path} is truncated, or is not a safetensors file. "
                "Download it again; in a git clone, run 'git lfs pull'."
            )
        if header_bytes > MAX_JSON_BYTES:
            raise UserError(
                f"the header of {path} is larger than {MAX_JSON_BYTES >> 20} MiB. {CORRUPT_FILE_SUGGESTION}"
            )
        header = parse_json_object(file.read(header_bytes), path)
    metadata = header.pop("__metadata__", None)
    return metadata, [_parse_tensor_entry(name, entry, path, 8 + header_bytes) for name, entry in header.items()]


def _parse_tensor_entry(name: str, entry: object, path: Path, data_start: int) -> CheckpointTensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
            0 <= begin <= end and len(shape) <= 32 and all(type(size) is int and 0 <= size < 2**63 for size in shape)
        ):
            if dtype not in BYTES_PER_ELEMENT or math.prod(shape) * BYTES_PER_ELEMENT[dtype] == end - begin:
                return CheckpointTensor(name, tuple(shape), dtype, path, data_start + begin, end - begin)
    raise UserError(
        f"{path}: tensor {name[:80]!r} has inconsistent dtype, shape and data_offsets. {CORRUPT_FILE_SUGGESTION}"
    )
