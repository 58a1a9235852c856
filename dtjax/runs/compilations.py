"""Repairs JAX's compilation cache.

JAX writes an entry in place and never replaces one. An entry that a full disk or a killed process
cut short would therefore be compiled again, with a warning, in every later run.
"""

import contextlib
import functools
import os
import pathlib
import time

from jax._src.compilation_cache import decompress_executable

_STAMP = ".dtjax-checked"  # entries older than this file are known to be whole
_CLOCK_MARGIN_SECONDS = 2  # a file system's clock is coarser than the process's


@functools.cache  # once in a process
def drop_damaged_compilations(folder: str) -> None:
    """Deletes the entries of a local compilation cache that were not written to their end."""
    stamp = pathlib.Path(folder, _STAMP)
    started = time.time() - _CLOCK_MARGIN_SECONDS
    with contextlib.suppress(OSError):  # a cache that is absent or read-only needs no repair
        checked_until = stamp.stat().st_mtime if stamp.exists() else 0
        for entry in stamp.parent.glob("*-cache"):
            if entry.is_file() and entry.stat().st_mtime >= checked_until and _is_damaged(entry):
                entry.unlink(missing_ok=True)
        stamp.touch()
        os.utime(stamp, (started, started))


def _is_damaged(entry: pathlib.Path) -> bool:
    content = entry.read_bytes()
    try:
        return not decompress_executable(content)
    except Exception:  # zlib and each library for zstd raise errors of their own
        return True
