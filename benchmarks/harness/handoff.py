"""Lets the process of one case leave measurements for the processes of later cases.

asv starts a fork server for each commit, imports the suite in it, and forks it for each case.
The store is in nameless files that this import opens, so only that server's children reach it,
and it ends with the server: nothing carries over to another commit or run. A value can be taken
once, so a second round measures again. Cases run one at a time, so there is no lock.
"""

import hashlib
import os
import pickle
import struct
import tempfile
from typing import Any

_ENTRY = struct.Struct("<?16sQQ")  # not yet taken, the key's digest, the value's offset and size
_index = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
_values = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115


def _digest(key: object) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).digest()


def _append(file: int, content: bytes) -> int:
    end = os.fstat(file).st_size
    if os.pwrite(file, content, end) != len(content):
        os.ftruncate(file, end)
        raise OSError(f"no space left in {tempfile.gettempdir()}")
    return end


def _read(key: object, remove: bool) -> Any:
    entries = os.pread(_index.fileno(), os.fstat(_index.fileno()).st_size, 0)
    if (place := entries.find(b"\1" + _digest(key))) < 0:
        return None
    if remove:
        os.pwrite(_index.fileno(), b"\0", place)
    _, _, offset, size = _ENTRY.unpack_from(entries, place)
    return pickle.loads(os.pread(_values.fileno(), size, offset))


def peek(key: object) -> Any:
    """The value under `key`, or None."""
    return _read(key, remove=False)


def take(key: object) -> Any:
    """Removes and returns the value under `key`, or None."""
    return _read(key, remove=True)


def put(key: object, value: object) -> None:
    take(key)
    body = pickle.dumps(value)
    offset = _append(_values.fileno(), body)
    _append(_index.fileno(), _ENTRY.pack(True, _digest(key), offset, len(body)))
