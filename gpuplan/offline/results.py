"""The results file. Rows are appended in request order, so the number of complete lines is the resume position."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from gpuplan.offline.requests import ResultRow
from specs.support.errors import UserError
from specs.support.files import write_atomically

OUTPUT_CONFLICT_SUGGESTION = "choose another --output, or delete it"
RESUME_SUGGESTION = "Run the same command again to resume."
# A resumed job may add other keys to its fingerprint: older records lack them, and a projector may be downloaded later.
REQUIRED_KEYS = ("requests", "weights", "settings")


class ResultsFile(NamedTuple):
    previous_row_count: int  # rows that an earlier run wrote
    last_line_number: int  # the request line number of the last such row
    append_row: Callable[[ResultRow], None]


@contextmanager
def open_results(path: Path, fingerprint: Mapping[str, Any]) -> Iterator[ResultsFile]:
    """Lock `path` and open it for appending.

    `fingerprint` contains everything that determines the rows. It is stored in `<path>.job`, and a job with a
    different fingerprint is rejected.
    """
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file; pass a .jsonl file as --output")
    if not path.parent.is_dir():
        raise UserError(f"the directory {path.parent} does not exist")
    resolved_path = path.resolve()
    lock = FileLock(resolved_path.with_name(f".{resolved_path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another job is writing {path}; wait for it, or choose another --output") from None
    record_path = _get_record_path(resolved_path)
    try:
        _write_or_verify_fingerprint(resolved_path, record_path, json.loads(json.dumps(fingerprint)))
        with resolved_path.open("ab", buffering=0) as file:
            row_count, byte_count, last_row = _scan_complete_rows(resolved_path)
            last_line_number = _parse_line_number(last_row, path)
            file.truncate(byte_count)  # a killed process can leave a partial row
            try:
                yield ResultsFile(row_count, last_line_number, partial(_append_row, file))
            except BaseException:
                if not resolved_path.stat().st_size:
                    file.close()
                    resolved_path.unlink()
                    record_path.unlink()
                raise
    finally:
        lock.release()


def read_recorded_settings(path: Path) -> dict[str, Any] | None:
    """Return the settings of the job that wrote rows to `path`, or None if there is no such job."""
    try:
        record = json.loads(_get_record_path(path.resolve()).read_bytes())
        return dict(record["settings"]) if path.stat().st_size else None
    except (OSError, ValueError, TypeError, KeyError):  # `open_results` reports these
        return None


def _get_record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.job")


def _scan_complete_rows(path: Path) -> tuple[int, int, bytes]:
    """Return the number of complete rows in `path`, their total size in bytes, and the last one."""
    row_count, byte_count, last_row = 0, 0, b'{"line": 0}'
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):
                row_count, byte_count, last_row = row_count + 1, byte_count + len(line), line
    return row_count, byte_count, last_row


def _append_row(file: FileIO, row: ResultRow) -> None:
    """Append `row` to `file`. If the write fails, as on a full disk, remove the partial row."""
    # For a lone surrogate, Python's backslash escape is also a valid JSON escape.
    data = json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    start_offset = file.seek(0, os.SEEK_END)
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        raise UserError(f"cannot write {file.name}: {error.strerror}. {RESUME_SUGGESTION}") from None
    finally:
        if data:
            file.truncate(start_offset)


def _write_or_verify_fingerprint(path: Path, record_path: Path, fingerprint: Mapping[str, Any]) -> None:
    """Write `fingerprint` to `record_path`. If `path` has rows, first verify that it matches the existing record."""
    has_rows = path.exists() and path.stat().st_size
    if not has_rows or _read_matching_fingerprint(path, record_path, fingerprint) != fingerprint:
        write_atomically(record_path, json.dumps(fingerprint, indent=1).encode())


def _read_matching_fingerprint(path: Path, record_path: Path, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fingerprint in `record_path`. Raise UserError if it conflicts with `fingerprint`."""
    try:
        recorded_fingerprint = dict(json.loads(record_path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        raise UserError(f"{path} exists, and was not written by this job; {OUTPUT_CONFLICT_SUGGESTION}") from None
    keys = dict.fromkeys([*REQUIRED_KEYS, *recorded_fingerprint])
    if changed_keys := [key for key in keys if recorded_fingerprint.get(key) != fingerprint.get(key)]:
        raise UserError(
            f"{path} was written by a job with other {' and '.join(changed_keys)}; {OUTPUT_CONFLICT_SUGGESTION}"
        )
    return recorded_fingerprint


def _parse_line_number(row: bytes, path: Path) -> int:
    try:
        return int(json.loads(row)["line"])
    except (ValueError, TypeError, KeyError):
        raise UserError(f"{path} was changed after it was written; {OUTPUT_CONFLICT_SUGGESTION}") from None
