"""Object code on disk. An entry is a checksum and the code; a bad entry is a miss, and so is a bad folder."""

import contextlib
import hashlib
import os
from pathlib import Path

from gradkiln.backends.files import cache_root, write_atomically

# Entries of another format lie in another folder, and are simply compiled again.
_FORMAT = "v1"


def _folder() -> Path:
    return cache_root() / _FORMAT


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(folder: Path) -> bool:
    """Code is only run from a folder that no other user can write to."""
    status = folder.stat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def read(key: str) -> bytes | None:
    try:
        entry = (_folder() / key).read_bytes() if _is_private(_folder()) else b""
    except OSError:
        return None
    checksum, code = entry[:32], entry[32:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(_folder() / key, _checksum(key, code) + code)
