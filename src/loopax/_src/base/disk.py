"""Keeps what has been compiled in the folder of JAX's persistent cache. See docs/export.md.

An entry is a file named after its key. It holds a checksum of the key and the data, and then the data, so a
file that is damaged, cut short or misplaced is a miss. It appears by a rename, so no reader sees half of it.
"""

import contextlib
import functools
import hashlib
import os
import sys
import time
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path

import jax
import llvmlite
import numpy as np

MOST_BYTES = 2**29
_LEAST_BYTES = 2**16  # an entry counts as at least this, which keeps the folder quick to list
_CHECKSUM_BYTES = 32

_PACKAGE = Path(__file__).parents[2]
_IMPORTED = time.time()


def folder() -> Path | None:
    """None if nothing is to be kept."""
    config = jax.config.values
    given = os.fspath(config["jax_compilation_cache_dir"] or "")
    is_on = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_max_size"] != 0
    return Path(given, "loopax") if is_on and given and "://" not in given and _compiler() else None


@functools.cache
def _compiler() -> bytes | None:
    """Stands for the code that compiles. None if the files may no longer be what was imported."""
    digest = hashlib.sha256(ascii((sys.version, llvmlite.__version__, np.__version__)).encode())
    try:
        files = sorted(_PACKAGE.rglob("*.py"))
        for file in files:
            digest.update(hashlib.sha256(file.read_bytes()).digest())
            if file.stat().st_ctime > _IMPORTED:
                return None
    except OSError:
        return None
    return digest.digest() if files else None


def kept(key: bytes, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, or has given before for this key."""
    if (where := folder()) is None:
        return make()
    name = hashlib.sha256((_compiler() or b"") + key).hexdigest()
    if (data := _read(where / name)) is None:
        data = make()
        with contextlib.suppress(OSError):  # the folder may be read-only, or the disk full
            _write(where / name, data)
    return data


def _checksum(file: Path, packed: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + packed).digest()


def _read(file: Path) -> bytes | None:
    try:
        entry = file.read_bytes()
    except OSError:
        return None
    if entry[:_CHECKSUM_BYTES] != _checksum(file, packed := entry[_CHECKSUM_BYTES:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(file)  # it is now the last to be evicted
    return zlib.decompress(packed)


def _write(file: Path, data: bytes) -> None:
    packed, given = zlib.compress(data, 1), jax.config.values["jax_compilation_cache_max_size"]
    most = given if given > 0 else MOST_BYTES
    if _CHECKSUM_BYTES + len(packed) > most:
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(uuid.uuid4().hex)  # if it is left behind, it is evicted like any entry
    try:
        draft.write_bytes(_checksum(file, packed) + packed)
        draft.replace(file)
    finally:
        _evict(file.parent, most)


def _evict(where: Path, most: int) -> None:
    """Deletes the entries that were used longest ago."""
    entries = []
    for entry in os.scandir(where):
        with contextlib.suppress(OSError):  # another process may be evicting too
            status = entry.stat()
            entries.append((status.st_mtime_ns, max(status.st_size, _LEAST_BYTES), entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > most:
            with contextlib.suppress(OSError):
                os.unlink(path)
