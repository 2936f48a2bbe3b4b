"""Parses a hub id or a hub URL. This does not import the hub's client."""

import os
import re
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote

from specs.support.errors import UserError

DEFAULT_REVISION = "main"
FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json", ".yaml", ".yml")

_NAME = r"\w[\w.-]*"
_REVISION_PREFIX = r"(?:refs/(?:pr|heads|tags|convert)/)?"
_HUB_ID = re.compile(
    rf"(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>[^:@\s]+))?"
    r"(?::(?P<selector>[^:]+\.gguf|[\w.-]+))?(?:@(?P<trailing_revision>[^:@\s]+))?",
    re.ASCII,
)
_HUB_HOST = r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)"
_PAGE_PATH = re.compile(
    rf"(?P<repo>{_NAME}(?:/{_NAME})??)"
    rf"(?:/(?:tree|blob|resolve|raw|commits?)/(?P<revision>{_REVISION_PREFIX}[^/]+)(?:/(?P<path>.+))?)?",
    re.ASCII,
)
_URI_PATH = re.compile(
    rf"(?:models/)?(?P<repo>{_NAME}/{_NAME})(?:@(?P<revision>{_REVISION_PREFIX}[^/:]+))?(?:/(?P<path>.+))?", re.ASCII
)


@dataclass(frozen=True)
class HubReference:
    """A model in a repository. `path` is a file or a directory of the repository, or empty for its root."""

    repo: str
    revision: str = DEFAULT_REVISION
    quantization: str | None = None
    path: str = ""

    def __post_init__(self) -> None:
        # Both become paths in the cache.
        for name, value in (("revision", self.revision), ("path", self.path)):
            if value and not is_relative_path(value):
                raise UserError(f"{value[:80]!r} is not a valid {name} in the hub repository {self.repo}.")

    @property
    def is_gguf_file(self) -> bool:
        return self.path.endswith(".gguf")

    @property
    def directory_prefix(self) -> str:
        """The model's directory with a trailing slash, or empty for the root."""
        directory = self.path.rpartition("/")[0] if self.path.endswith(FILE_SUFFIXES) else self.path
        return f"{directory}/" if directory else ""


def is_relative_path(path: str) -> bool:
    """Return whether `path` stays inside the directory that it is joined to, on every platform."""
    return not re.search(r"[\\:\x00]", path) and not {"", ".", ".."} & set(path.split("/"))


def parse_hub_reference(source: str) -> HubReference | None:
    """Parse `org/repo[@revision][:quantization or :file.gguf]` or a hub URL. Return None for a local path."""
    source = source.strip()
    hosts = [_HUB_HOST, *map(re.escape, filter(None, [os.environ.get("HF_ENDPOINT", "").rstrip("/")]))]
    if host := re.match(rf"(?:{'|'.join(hosts)})/", source, re.IGNORECASE):
        return _parse_url(source, source[host.end() :], _PAGE_PATH)
    if source.startswith("hf://"):
        return _parse_url(source, source.removeprefix("hf://"), _URI_PATH)
    if re.match(r"https?://", source, re.IGNORECASE):
        raise UserError(f"{source} is not a Hugging Face hub URL. Download the model, and give its path.")
    return _parse_hub_id(source)


def _parse_hub_id(source: str) -> HubReference | None:
    match = _HUB_ID.fullmatch(source)
    if not match or match["repo"].endswith(FILE_SUFFIXES) or (match["revision"] and match["trailing_revision"]):
        return None
    revision = unquote(match["revision"] or match["trailing_revision"] or DEFAULT_REVISION)
    if (match["selector"] or "").endswith(".gguf"):
        return HubReference(match["repo"], revision, path=match["selector"])
    return HubReference(match["repo"], revision, match["selector"])


def _parse_url(url: str, after_host: str, pattern: re.Pattern[str]) -> HubReference:
    path, _, query = after_host.partition("#")[0].partition("?")
    path = path.rstrip("/").removesuffix(".git")
    if path.partition("/")[0] not in ("datasets", "spaces", "buckets", "collections"):
        if match := pattern.fullmatch(path):
            # The file viewer of a repository's page keeps its file in the query.
            file_path = unquote(match["path"] or "")
            file_path = parse_qs(query).get("show_file_info", [file_path])[0]
            return HubReference(match["repo"], unquote(match["revision"] or DEFAULT_REVISION), path=file_path)
        if reference := _parse_hub_id(path):
            return reference
    raise UserError(f"{url} is not the URL of a model repository, or of a directory or file in one.")
