"""Stores cached pages as files, so that prefixes outlast the process. Several processes may share the directory.

A file appears by an atomic rename and carries a checksum, so neither a kill nor a power failure leaves a wrong page.
"""

import os
import re
import secrets
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from executors.interface import Array
from specs.ir.attributes import CacheKind
from specs.support.errors import UserError

SUBDIRECTORY_NAME = "gpuplan-prefixes-1"  # ends with the version of the file format
FILE_NAME_PATTERN = re.compile(r"([a-z]+)-(\d+)-[0-9a-f]{64}(\.[0-9a-f]+\.tmp)?")
CHECKSUM_BYTES = 4
EVICTION_FRACTION = 1 / 16  # of the size limit, which each scan of the directory leaves free


class PageKey(NamedTuple):
    kind: CacheKind
    length: int  # of the prefix that ends in the page
    digest: bytes  # of the model and that prefix

    @property
    def file_name(self) -> str:
        return f"{self.kind.value}-{self.length}-{self.digest.hex()}"


class PrefixDirectory:
    """Any thread may read, and one may write. A file's modification time is that of its last use."""

    def __init__(self, parent_path: Path, max_bytes: int) -> None:
        self.path = parent_path.expanduser().absolute() / SUBDIRECTORY_NAME
        self.snapshot_lengths: set[int] = set()  # of the recurrent states that the last scan found
        self._max_bytes = max_bytes
        self._free_bytes = 0
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self.path.mkdir(exist_ok=True, mode=0o700)
            status = self.path.lstat()
            if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
                raise UserError(f"the prefix cache {self.path} must be a directory that only you can access (mode 700)")
            self._evict_files(0)
        except OSError as error:
            raise UserError(f"cannot use {parent_path} for the prefix cache: {error.strerror}") from None

    def has_page(self, key: PageKey) -> bool:
        return os.access(self.path / key.file_name, os.R_OK)

    def read_page(self, key: PageKey) -> Array | None:
        """Return the page, or None if its file is missing or damaged. A damaged file is deleted."""
        path = self.path / key.file_name
        with suppress(OSError):
            data = np.fromfile(path, np.uint8)
            if data[-CHECKSUM_BYTES:].tobytes() == _compute_checksum(key, data[:-CHECKSUM_BYTES]):
                return data[:-CHECKSUM_BYTES]
            path.unlink()
        return None

    def touch_page(self, key: PageKey) -> bool:
        """Mark the page as the most recently used one, and return False if it has no file."""
        try:
            os.utime(self.path / key.file_name, ns=(time.time_ns(),) * 2)
        except FileNotFoundError:
            return False
        return True

    def write_page(self, key: PageKey, page: Array) -> None:
        file_bytes = page.size + CHECKSUM_BYTES
        if file_bytes > self._max_bytes:
            return
        if file_bytes > self._free_bytes:
            self._evict_files(file_bytes)
        temporary_path = self.path / f"{key.file_name}.{secrets.token_hex(8)}.tmp"
        try:
            with open(temporary_path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(page.data)
                file.write(_compute_checksum(key, page))
            temporary_path.replace(self.path / key.file_name)
        finally:
            temporary_path.unlink(missing_ok=True)
        self._free_bytes -= file_bytes

    def _evict_files(self, required_bytes: int) -> None:
        """Delete the least recently used files. Those that a killed writer left go the same way."""
        files, snapshot_lengths = [], set()
        for path in self.path.iterdir():
            if match := FILE_NAME_PATTERN.fullmatch(path.name):
                with suppress(FileNotFoundError):  # another process deleted it
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path))
                if match[1] == CacheKind.RECURRENT.value:
                    snapshot_lengths.add(int(match[2]))
        reserved_bytes = max(required_bytes, int(EVICTION_FRACTION * self._max_bytes))
        excess_bytes = sum(size for _, size, _ in files) + reserved_bytes - self._max_bytes
        for _, size, path in sorted(files):
            if excess_bytes <= 0:
                break
            path.unlink(missing_ok=True)
            excess_bytes -= size
        self.snapshot_lengths, self._free_bytes = snapshot_lengths, reserved_bytes


def _compute_checksum(key: PageKey, page: Array) -> bytes:
    """Return the CRC-32 of the file name of `key` and the data of `page`, so that a renamed file is invalid."""
    return zlib.crc32(page.data, zlib.crc32(key.file_name.encode())).to_bytes(CHECKSUM_BYTES, "little")
