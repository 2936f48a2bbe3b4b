"""Requests to the Hugging Face hub, all for one commit of a repository."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from specs.checkpoints.checkpoint import CheckpointTensor
from specs.checkpoints.gguf_header import GGUF_MAGIC, MAX_HEADER_BYTES, parse_header
from specs.checkpoints.hub_reference import HubReference
from specs.support.errors import UserError

LISTING_TIMEOUT_SECONDS = 60
CHUNK_BYTES = 1 << 16


class RemoteCommit:
    """The commit that a revision points to at construction. A later push does not affect its files."""

    def __init__(self, reference: HubReference) -> None:
        self._repo = reference.repo
        info = huggingface_hub.HfApi().model_info(
            reference.repo, revision=reference.revision, timeout=LISTING_TIMEOUT_SECONDS
        )
        if not info.sha:
            raise UserError(f"The hub returned no commit hash for {reference.repo}@{reference.revision}.")
        self.commit: str = info.sha
        self.files = {sibling.rfilename for sibling in info.siblings or ()}

    def download_file(self, name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(self._repo, name, revision=self.commit))

    def read_gguf_header(self, name: str) -> tuple[dict[str, Any], list[CheckpointTensor]] | None:
        """Return the metadata and tensors of the file `name` from a range request, or None on failure."""
        data, next_parse_size = bytearray(), CHUNK_BYTES
        try:
            with self._stream_prefix(name, MAX_HEADER_BYTES) as chunks:
                for chunk in chunks:
                    data += chunk
                    if len(data) >= next_parse_size:
                        try:
                            return _parse_prefix(name, data)
                        except struct.error:  # the header continues
                            next_parse_size = min(2 * len(data), MAX_HEADER_BYTES)
                    if len(data) >= MAX_HEADER_BYTES:  # a server may ignore the Range header
                        return None
            return _parse_prefix(name, data)
        except Exception:  # the HTTP library, and so its errors, differ between the client's versions
            return None

    @contextmanager
    def _stream_prefix(self, name: str, byte_count: int) -> Iterator[Iterator[bytes]]:
        url = huggingface_hub.hf_hub_url(self._repo, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes=0-{byte_count - 1}"}
        options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        session: Any = huggingface_hub.get_session()
        is_httpx = callable(session.stream)  # before version 1.0 the client uses requests
        with (
            session.stream("GET", url, **options) if is_httpx else session.get(url, stream=True, **options) as response
        ):
            response.raise_for_status()
            yield response.iter_bytes(CHUNK_BYTES) if is_httpx else response.iter_content(CHUNK_BYTES)


def _parse_prefix(name: str, data: bytearray) -> tuple[dict[str, Any], list[CheckpointTensor]] | None:
    return parse_header(Path(name), bytes(data)) if data.startswith(GGUF_MAGIC) else None


def describe_failure(reference: HubReference, error: Exception) -> str:
    repo = reference.repo
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms on its hub page, then run 'hf auth login'."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no branch, tag or commit '{reference.revision}'."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"No such file, directory or hub repository: {repo}. "
            "Check the spelling; for a private repository, run 'hf auth login'."
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"No such file or directory: {repo}, and downloading it from the hub failed ({reason}). "
        "Check the spelling, the network and the free disk space."
    )
