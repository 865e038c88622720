"""A file that remembers one value under one key."""

import contextlib
import hashlib
from pathlib import Path


def recall(path: Path, key: bytes) -> bytes | None:
    try:
        check, _, value = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    return value if check == _check(key, value) else None


def remember(path: Path, key: bytes, value: bytes) -> None:
    with contextlib.suppress(OSError):  # a full or read-only cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_check(key, value) + b"\n" + value)


def _check(key: bytes, value: bytes) -> bytes:
    """It covers the value too, so a file that was cut short or edited is only a miss."""
    return hashlib.sha256(hashlib.sha256(key).digest() + value).hexdigest().encode()
