"""Refusing a run that would replace one of its own inputs."""

import os
import posixpath
from collections.abc import Iterable, Sequence

from etils import epath

from dtjax.base import storage
from dtjax.base.errors import DtjaxError


def check_inputs(folder: epath.Path, results: Sequence[str], inputs: Iterable[object]) -> None:
    """Refuses an input that is one of a run folder's results, or a folder that has one.

    Args:
        folder: The run folder.
        results: The names of the files in it that the run may replace or delete.
        inputs: What the run reads. Whatever is not a path is passed over.
    """
    files = [folder / name for name in results]
    for given in inputs:
        if isinstance(given, str | os.PathLike) and given and _reaches(os.fspath(given), files):
            raise DtjaxError(
                f"this run reads {os.fspath(given)}, and would replace it with its own results in"
                f" {folder}; choose another --out"
            )


def _reaches(given: str, files: Sequence[epath.Path]) -> bool:
    """Tells whether `given`, or a file directly in it, is one of `files` by any spelling."""
    if storage.in_bucket(given):
        names = {posixpath.normpath(path) for file in files for path in (file, file.parent)}
        return posixpath.normpath(given) in names
    path = epath.Path(os.path.expanduser(given))
    read = list(path.iterdir()) if os.path.isdir(path) else [path]
    return not _identities(read).isdisjoint(_identities(files))


def _identities(files: Iterable[epath.Path]) -> set[tuple[int, int]]:
    """Returns the device and inode of those that are files on a disk, through any link."""
    statuses = [os.stat(file) for file in files if os.path.isfile(file)]
    return {(status.st_dev, status.st_ino) for status in statuses}
