"""Machine code and schedules on disk. An entry is a checksum and the contents; a bad entry is a miss."""

import hashlib

from gradkiln.backends.files import CODE, read_entry, write_entry


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    entry = read_entry(CODE, key)
    checksum, code = entry[:32], entry[32:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    """A key ends in 40 or more hex digits, which is how `eviction.py` knows an entry."""
    write_entry(CODE, key, _checksum(key, code) + code)
