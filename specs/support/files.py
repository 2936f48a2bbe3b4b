"""The cache directory, and atomic file writes."""

import os
import secrets
import shutil
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    return Path(os.environ.get("GPUPLAN_CACHE") or platformdirs.user_cache_dir("gpuplan"))


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` to `path`. Readers see the old or the new content, even after a kill or with concurrent writers."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
            path.write_bytes(data)
        else:
            _replace_file(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # report `path`, not the temporary file


def _replace_file(path: Path, data: bytes) -> None:
    temporary_path = path.with_name(f".gpuplan-{secrets.token_hex(8)}")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.write(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
