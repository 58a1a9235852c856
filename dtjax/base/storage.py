"""Atomic files and content digests."""

import contextlib
import hashlib
import json
import os
import uuid
from typing import Any

from etils import epath

from dtjax.base.errors import DtjaxError

Path = str | os.PathLike[str]  # a file, a folder or a Hub id, as the user names it


def cache_root() -> epath.Path:
    """Returns the folder of the user's cache: `$DTJAX_CACHE`, else `~/.cache/dtjax`."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return epath.Path(os.environ.get("DTJAX_CACHE") or os.path.join(shared, "dtjax"))


def digest(*parts: Any) -> str:
    """Returns a hash of JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def write_bytes(path: epath.Path, content: bytes) -> None:
    """Writes a file atomically: a process that dies leaves the old file or the whole new one."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise DtjaxError(
            f"cannot write {path} ({error.strerror}); free some space or choose another folder"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)


def write_json(path: epath.Path, value: Any) -> None:
    """Writes `value` as JSON, atomically. NaN and infinity are refused."""
    write_bytes(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def read_limited(path: epath.Path, limit: int, what: str) -> bytes:
    """Returns the content of a user's file, or refuses it unread if it is too large.

    Args:
        path: The file.
        limit: The most bytes that it may have.
        what: How an error names it, such as "the tokens file".
    """
    try:
        if path.stat().length > limit:
            raise DtjaxError(f"{what} {path} is over the limit of {limit >> 20} MiB; shorten it")
        return path.read_bytes()
    except OSError as error:
        raise DtjaxError(f"cannot read {what} {path} ({error.strerror}); check the path") from error
