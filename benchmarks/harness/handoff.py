"""Lets the process of one case leave measurements for the processes of later cases.

asv starts a fork server for each commit, imports the suite in it, and forks it for each case.
The store is a nameless file that this import opens, so only that server's children can reach it,
and it ends with the server: nothing carries over to another commit or run. A value can be taken
once, so a second round measures again. Cases run one at a time, so there is no lock.
"""

import hashlib
import os
import pickle
import struct
import tempfile
from typing import Any

_HEADER = struct.Struct("<?16sQ")  # not yet taken, the key's digest, the value's size
_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115


def _digest(key: object) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


def _find(key: object) -> tuple[int, int] | None:
    wanted, offset = _digest(key), 0
    while header := os.pread(_file.fileno(), _HEADER.size, offset):
        available, digest, size = _HEADER.unpack(header)
        if available and digest == wanted:
            return offset, size
        offset += _HEADER.size + size
    return None


def peek(key: object) -> Any:
    """The value under `key`, or None."""
    if (found := _find(key)) is None:
        return None
    offset, size = found
    return pickle.loads(os.pread(_file.fileno(), size, offset + _HEADER.size))


def take(key: object) -> Any:
    """Removes and returns the value under `key`, or None."""
    value = peek(key)
    if found := _find(key):
        os.pwrite(_file.fileno(), b"\0", found[0])
    return value


def put(key: object, value: object) -> None:
    take(key)
    body = pickle.dumps(value)
    record = _HEADER.pack(True, _digest(key), len(body)) + body
    end = os.fstat(_file.fileno()).st_size
    if os.pwrite(_file.fileno(), record, end) != len(record):
        os.ftruncate(_file.fileno(), end)
        raise OSError(f"no space left in {tempfile.gettempdir()}")
