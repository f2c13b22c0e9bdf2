"""Keys for the cache on disk. Each covers all that its entry depends on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from pathlib import Path

from contract.backends.cpu import host
from contract.backends.llvm import compiler


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _of_sources(paths: Iterable[Path]) -> str | None:
    """A hash of these files, or None if they cannot be read, as in a frozen application."""
    try:
        return digest(*(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths))
    except OSError:
        return None


# This is read at import, since an upgrade may replace the files under a running process.
_COMPILER = _of_sources(Path(module.__file__ or "") for module in (compiler, host))


def of_machine_code(text: str) -> str | None:
    """The key of a module's machine code. Its text has all the arithmetic, and no address."""
    return _COMPILER and digest("machine code", _COMPILER, host.description(), text)
