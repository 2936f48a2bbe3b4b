"""The hub client's cache, and a record of the file listings that gpuplan has resolved each revision to."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from huggingface_hub import constants

from specs.checkpoints.hub_reference import HubReference
from specs.checkpoints.json_files import read_optional_json
from specs.support.errors import UserError
from specs.support.files import write_atomically

_COMMIT_HASH = re.compile(r"[0-9a-f]+")


class Snapshot(NamedTuple):
    directory: Path
    cached_files: set[str]
    listed_files: set[str] | None  # all files of the commit; None if another program cached it


def find_snapshots(reference: HubReference) -> Iterator[Snapshot]:
    """Yield the snapshot that the revision points to, and then those it pointed to before, newest first."""
    repo_directory, listings = _get_repo_directory(reference), _read_listings(reference)
    ref_path = repo_directory / "refs" / reference.revision
    current_commit = ref_path.read_text().strip() if ref_path.is_file() else reference.revision
    for commit in filter(_COMMIT_HASH.fullmatch, dict.fromkeys([current_commit, *reversed(listings)])):
        directory = repo_directory / "snapshots" / commit
        cached_files = {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}
        yield Snapshot(directory, cached_files, listings.get(commit))


def record_snapshot(reference: HubReference, commit: str, files: Collection[str]) -> None:
    """Point the revision at `commit`. The client does not, since the files were downloaded by commit hash."""
    listings = _read_listings(reference)
    listings[commit] = listings.pop(commit, set(files)).intersection(files)  # excluded files stay excluded
    with suppress(OSError):  # a shared cache may be read-only
        _write_cache_file(_get_listings_path(reference), json.dumps(listings, default=sorted))
        if reference.revision != commit:
            _write_cache_file(_get_repo_directory(reference) / "refs" / reference.revision, commit)


def _get_repo_directory(reference: HubReference) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{reference.repo.replace('/', '--')}"


def _get_listings_path(reference: HubReference) -> Path:
    return _get_repo_directory(reference) / ".gpuplan" / f"{quote(reference.revision, safe='')}.json"


def _read_listings(reference: HubReference) -> dict[str, set[str]]:
    """Return the files of each commit, oldest commit first. A damaged record counts as absent."""
    try:
        return {
            commit: set(map(str, files)) for commit, files in read_optional_json(_get_listings_path(reference)).items()
        }
    except (UserError, OSError, TypeError):
        return {}


def _write_cache_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.encode())
