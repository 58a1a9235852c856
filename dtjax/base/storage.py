"""Atomic files and content digests."""

import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from typing import Any

import fsspec.config
from etils import epath

from dtjax.base.errors import DtjaxError

Path = str | os.PathLike[str]  # a file, a folder or a Hub id, as the user names it

# gcsfs would keep each listing for ever, and so miss what other hosts and tensorstore write.
fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False


def cache_root() -> epath.Path:
    """Returns the folder of the user's cache: `$DTJAX_CACHE`, else `~/.cache/dtjax`."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return epath.Path(os.environ.get("DTJAX_CACHE") or os.path.join(shared, "dtjax"))


def digest(*parts: Any) -> str:
    """Returns a hash of JSON-like values that is the same in every process."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def in_bucket(path: Path) -> bool:
    """Returns whether `path` is an address such as `gs://BUCKET/NAME`, and not on a disk."""
    return "://" in os.fspath(path)


@contextlib.contextmanager
def explaining_bucket_errors(path: Path) -> Iterator[None]:
    """Turns a failure in the `with` block into a `DtjaxError`, if `path` is in a bucket."""
    try:
        yield
    except Exception as error:  # of gcsfs's errors, only some are an OSError
        if isinstance(error, DtjaxError) or not in_bucket(path):
            raise
        reason = "not found" if isinstance(error, FileNotFoundError) else str(error)
        raise DtjaxError(
            f"cannot use {path} ({' '.join(reason.split())}); check the name, the connection and"
            " this account's access to the bucket"
        ) from error


def write_bytes(path: epath.Path, content: bytes) -> None:
    """Writes a file atomically: a process that dies leaves the old file or the whole new one."""
    if in_bucket(path):  # an object appears whole, and renaming one would be a copy
        with explaining_bucket_errors(path):
            path.write_bytes(content)
        return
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
        with explaining_bucket_errors(path):
            if path.stat().length <= limit:
                return path.read_bytes()
    except OSError as error:
        raise DtjaxError(f"cannot read {what} {path} ({error.strerror}); check the path") from error
    raise DtjaxError(f"{what} {path} is over the limit of {limit >> 20} MiB; shorten it")
