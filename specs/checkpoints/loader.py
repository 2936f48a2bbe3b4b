"""Opens a checkpoint from a file path, a directory path or a hub id."""

from pathlib import Path

from specs.checkpoints.checkpoint import Checkpoint, CheckpointValidator
from specs.checkpoints.gguf import open_gguf
from specs.checkpoints.hub_reference import parse_hub_reference
from specs.checkpoints.huggingface import open_huggingface_directory
from specs.support.errors import UserError, suggest_name


def open_checkpoint(source: str | Path, validate_download: CheckpointValidator | None = None) -> Checkpoint:
    """Open a GGUF file (any shard), a Hugging Face directory, a hub id or a hub URL.

    `validate_download` receives a hub model's metadata before its weights are downloaded.
    """
    try:
        # Symlinks are not resolved, since the hub cache links to blobs with different names.
        path = _resolve_local_path(source, validate_download).absolute()
        if path.is_dir():
            return open_huggingface_directory(path)
        if not path.is_file():
            raise UserError(f"{path} is a pipe or a device. Save the model to a file first.")
        if path.suffix == ".safetensors":
            return open_huggingface_directory(path.parent, path)
        return open_gguf(path)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or source}: {error.strerror}. Check the path and its permissions."
        ) from None


def _resolve_local_path(source: str | Path, validate_download: CheckpointValidator | None) -> Path:
    """Return the local path of `source`, downloading it if it is a hub reference."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if isinstance(source, str) and (reference := parse_hub_reference(source)):
        from specs.checkpoints.hub.resolver import fetch_model

        return fetch_model(reference, validate_download)
    sibling_names = [entry.name for entry in path.parent.glob("*") if path.suffix and entry.suffix == path.suffix]
    raise UserError(
        f"No such file or directory: {source}.{suggest_name(path.name, sibling_names)} "
        "Give a GGUF file, a Hugging Face directory, or a hub id such as org/repo."
    )
