"""The cache on disk, which keeps generated code from one process to the next.

What it holds is run, so it reads only files that nobody but this user could have written. An entry
is one file: a checksum of its key and its content, then the content. Whatever is wrong with an
entry or with the folder counts as a miss.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

VARIABLE = "SEMIRING_CACHE_DIR"
MAX_BYTES = 128 << 20
"""The bound on the entries' total size. A kernel takes some tens of kilobytes."""
_OFF = ("", "0", "off")
_SUBFOLDER = "semiring-kernels"
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{16}\.partial)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_TRIMS_PER_FILL = 16
"""Listing the folder is slow, so a process trims it only this often while it writes `MAX_BYTES`."""

_room: dict[Path, int] = {}
"""For each folder, the bytes that this process may write before it trims again."""


def read(key: str | None) -> bytes | None:
    """What any process wrote under this key, which is a SHA-256 in hexadecimal."""
    if key and (path := location()):
        with contextlib.suppress(OSError), _opened(path) as folder:
            return _read(folder, f"{key}.kernel")
    return None


def write(key: str | None, content: bytes) -> None:
    if not key or not (path := location()):
        return
    size = _CHECKSUM_BYTES + len(content)
    with contextlib.suppress(OSError):
        _create(path)
        with _opened(path) as folder:
            _room[path] = _room.get(path, 0) - size
            if _room[path] < 0:
                _room[path] = MAX_BYTES // _TRIMS_PER_FILL
                _trim(folder, MAX_BYTES - _room[path] - size)
            _write(folder, f"{key}.kernel", content)


def location() -> Path | None:
    """The folder of the entries, which may not exist yet, or None if there is no cache."""
    if not hasattr(os, "geteuid"):  # Without owners, no file could be trusted.
        return None
    if (chosen := os.environ.get(VARIABLE)) is not None:
        is_off = chosen.strip().lower() in _OFF
        return None if is_off else Path(os.path.expanduser(chosen), _SUBFOLDER)
    if os.path.isabs(caches := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(caches, _SUBFOLDER)
    if not os.path.isdir(home := os.path.expanduser("~")):
        return None
    return Path(home, "Library/Caches" if sys.platform == "darwin" else ".cache", _SUBFOLDER)


def _create(path: Path) -> None:
    """Make the folder and its missing parents, unless that would be among another user's files.

    Under `sudo` the home folder may be another user's, who could not use a `.cache` made by root.
    """
    if path.is_dir():
        return
    _create(path.parent)
    parent = path.parent.stat()
    if parent.st_uid != os.geteuid() and not parent.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{path.parent} is another user's")
    path.mkdir(stat.S_IRWXU, exist_ok=True)


def _check_private(status: os.stat_result) -> None:
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("another user could have written this")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    """A descriptor of the folder. All access goes through it, so the folder cannot be swapped."""
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _check_private(os.fstat(folder))
        yield folder
    finally:
        os.close(folder)


def _open(folder: int, name: str, mode: str) -> BinaryIO:
    def opener(name: str, flags: int) -> int:
        # Without O_NONBLOCK, a pipe in an entry's place would wait for a writer.
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        return os.open(name, flags, stat.S_IRUSR | stat.S_IWUSR, dir_fd=folder)

    return cast(BinaryIO, open(name, mode, opener=opener))


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _read(folder: int, name: str) -> bytes:
    with _open(folder, name, "rb") as file:
        _check_private(status := os.fstat(file.fileno()))
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            raise OSError(f"{name} is not an entry")
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum != _checksum(name, content):
            raise OSError(f"{name} is damaged")
        with contextlib.suppress(OSError):  # A read-only cache is still of use.
            os.utime(file.fileno())
    return content


def _write(folder: int, name: str, content: bytes) -> None:
    """Write under another name and then rename, so that no reader sees a part of an entry."""
    partial = f"{name}.{os.urandom(8).hex()}.partial"
    try:
        with _open(folder, partial, "xb") as file:
            file.write(_checksum(name, content) + content)
        os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=folder)


def _trim(folder: int, most: int) -> None:
    """Keep at most `most` bytes of entries, those that were used last. Other files are left."""
    entries = []
    for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if stat.S_ISREG(status.st_mode):
                entries.append((status.st_mtime_ns, status.st_size, name))
    total = 0
    for _, size, name in sorted(entries, reverse=True):
        if (total := total + size) > most:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
