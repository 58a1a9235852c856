"""Replacing a folder's results as a whole, on a disk or in a bucket.

The new files are first written to a hidden subfolder, and then a list of them. Until the list is
there, the old results are untouched. From then on the new ones are whole and only need moving, so
if the process dies, the next one that claims the folder finishes the move.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence

from etils import epath

from dtjax.base import storage

_INCOMING = ".incoming"
_LIST = ".whole.json"
# The lists of files are files that anyone can edit, so only names of this form are ever touched.
_RESULT_FILE = re.compile(r"((tables|figures|members)/)?[^./\\][^/\\]*")


def is_result_name(name: str) -> bool:
    """Tells whether a result may have this name, which then cannot lead out of its folder."""
    return _RESULT_FILE.fullmatch(name) is not None


@contextlib.contextmanager
def replacing(folder: epath.Path, old: Sequence[str], new: Sequence[str]) -> Iterator[epath.Path]:
    """Yields the folder to write the `new` files to. When the block ends, they replace the `old`.

    Args:
        folder: The folder, which the caller has to itself.
        old: The names of the files to delete, in that order, before any new one appears.
        new: The names of the files that the block writes, in the order in which they appear.
    """
    incoming = folder / _INCOMING
    try:
        yield incoming
        storage.write_json(incoming / _LIST, {"old": old, "new": new})
        settle(folder)
    except BaseException:  # also an interrupt, which may come halfway through the move
        settle(folder)
        raise


def settle(folder: epath.Path) -> None:
    """Finishes a replacement whose files were all written, and discards any other."""
    incoming = folder / _INCOMING
    with storage.explaining_bucket_errors(folder):
        if (incoming / _LIST).exists():
            names = json.loads((incoming / _LIST).read_bytes())
            old, new = (list(filter(is_result_name, names[key])) for key in ("old", "new"))
            _move_in(folder, old, new)
            (incoming / _LIST).unlink()
        if incoming.exists():
            incoming.rmtree(missing_ok=True)


def _move_in(folder: epath.Path, old: Sequence[str], new: Sequence[str]) -> None:
    """Deletes `old` and moves `new` into place. Any part of that may have been done before."""
    waiting = [name for name in new if (folder / _INCOMING / name).exists()]
    for name in old:
        if name in waiting or name not in new:
            (folder / name).unlink(missing_ok=True)
    for name in waiting:
        source, target = folder / _INCOMING / name, folder / name
        if storage.in_bucket(folder):  # which cannot rename
            target.write_bytes(source.read_bytes())
        else:
            target.parent.mkdir(exist_ok=True)
            source.replace(target)
