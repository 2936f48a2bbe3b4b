"""Finds a checkpoint's bundled spec."""

from __future__ import annotations

import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

from specs.parser.spec_parser import parse_checkpoint_mappings, read_spec
from specs.parser.syntax_tree import MODEL_SPECS_DIRECTORY, CheckpointMapping, Spec
from specs.parser.yaml_loader import read_yaml_document
from specs.support.errors import UserError

if TYPE_CHECKING:
    from specs.checkpoints.checkpoint import Checkpoint

__all__ = ["MODEL_SPECS_DIRECTORY", "find_bundled_spec", "validate_architecture"]


def find_bundled_spec(checkpoint: Checkpoint) -> Spec:
    """Return the bundled spec for `checkpoint`. If several match, prefer the one with the most required names."""
    for path, mapping in sorted(_find_mappings(checkpoint).items(), key=lambda pair: -len(pair[1].required_names)):
        if all(_has_name(checkpoint, mapping, name) for name in mapping.required_names):
            return read_spec(path)
    raise _create_architecture_error(checkpoint)


def validate_architecture(checkpoint: Checkpoint) -> None:
    """Raise UserError unless a bundled spec has the checkpoint's architecture. This needs only the metadata."""
    if not _find_mappings(checkpoint):
        raise _create_architecture_error(checkpoint)


def _find_mappings(checkpoint: Checkpoint) -> dict[Path, CheckpointMapping]:
    """Return the mappings of the bundled specs for the checkpoint's architecture, which must be a complete model."""
    from specs.checkpoints.gguf_selection import describe_auxiliary_file

    if checkpoint.format == "gguf" and (kind := describe_auxiliary_file(checkpoint.metadata, checkpoint.tensors)):
        raise UserError(f"{checkpoint.path} is {kind}, not a model. Pass the base model's GGUF file.")
    # Parsing every file is slow, and most do not mention the architecture.
    paths = [
        path
        for path in sorted(MODEL_SPECS_DIRECTORY.glob("*.yaml"))
        if checkpoint.architecture in path.read_text("utf-8")
    ]
    mappings = {path: _read_mapping(path, checkpoint.format) for path in paths}
    return {path: mapping for path, mapping in mappings.items() if checkpoint.architecture in mapping.architectures}


def _has_name(checkpoint: Checkpoint, mapping: CheckpointMapping, name: str) -> bool:
    """Return whether `name` is a metadata key, or a tensor name pattern that matches with or without a prefix."""
    return name in checkpoint.metadata or any(
        fnmatch.filter(checkpoint.tensors, prefix + name) for prefix in ("", *mapping.prefixes)
    )


def _read_mapping(path: Path, file_format: str) -> CheckpointMapping:
    return parse_checkpoint_mappings(read_yaml_document(path).as_mapping("a spec")["checkpoint"]).get(
        file_format, CheckpointMapping()
    )


def _create_architecture_error(checkpoint: Checkpoint) -> UserError:
    architectures = {
        name
        for path in MODEL_SPECS_DIRECTORY.glob("*.yaml")
        for name in _read_mapping(path, checkpoint.format).architectures
    }
    return UserError(
        f"no bundled spec describes the architecture '{checkpoint.architecture}' (supported: "
        f"{', '.join(sorted(architectures))}). Write one, starting from a file in {MODEL_SPECS_DIRECTORY}, "
        "and pass it with --spec."
    )
