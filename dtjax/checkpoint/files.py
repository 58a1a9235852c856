"""A model's files, in a folder or on the Hub, fetched one by one as they are needed."""

import json
import pathlib
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.hub import HubModel

ADAPTER_CONFIG = "adapter_config.json"


class ModelFiles:
    """The files of a model or an adapter.

    Attributes:
        name: The Hub id, or the folder's absolute path.
        local: Whether the files are in a folder of the user's.
        folder: Where the files are, or where they are downloaded to.
        revision: The Hub commit that all files come from; None for a local folder.
    """

    def __init__(self, reference: str) -> None:
        """Opens `reference`, which is a folder, a Hub id, or `id@revision`."""
        folder = pathlib.Path(reference).expanduser()
        self.local = bool(reference) and folder.is_dir()
        self.revision: str | None = None
        self._absent: set[str] = set()
        self._hub: HubModel | None = None
        if self.local:
            self.folder = folder.resolve()
            self.name = str(self.folder)
            if not (self.find("config.json") or self.find(ADAPTER_CONFIG)):
                raise DtjaxError(f"{reference} has no config.json; give the folder that holds it")
        else:
            self._hub = HubModel(reference, ("config.json", ADAPTER_CONFIG))
            self.name = self._hub.name
            self.folder = self._hub.folder
            self.revision = self._hub.revision

    @property
    def is_offline(self) -> bool:
        """Whether a file that is not found may merely be missing from the Hub's cache."""
        return self._hub is not None and self._hub.is_offline

    @classmethod
    def gathered(cls, name: str, paths: Mapping[str, pathlib.Path]) -> "ModelFiles":
        """Returns files from several places as one model's, in a temporary folder of links.

        Args:
            name: What messages call the model.
            paths: Where each file is, by its name in the model. One must be config.json.
        """
        folder = tempfile.mkdtemp(prefix="dtjax-")
        for filename, path in paths.items():
            link = pathlib.Path(folder, filename)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(path)
        files = cls(folder)
        files.name = name
        weakref.finalize(files, shutil.rmtree, folder, ignore_errors=True)
        return files

    def find(self, filename: str) -> pathlib.Path | None:
        """Returns a file's path, downloading it if need be, or None if there is no such file."""
        path = self.folder / filename
        if path.is_file():
            return path
        if self._hub is None or filename in self._absent:
            return None
        downloaded = self._hub.find(filename)
        if downloaded is None:
            self._absent.add(filename)
        return downloaded

    def require(self, filename: str) -> pathlib.Path:
        """Returns a file's path as `find` does, but raises `DtjaxError` if it is absent."""
        path = self.find(filename)
        if path is None and self.is_offline:
            raise DtjaxError(
                f"{filename} of {self.name} is not in the cache, and the Hub is out of reach;"
                " connect to it, without HF_HUB_OFFLINE, and run again"
            )
        if path is None:
            raise DtjaxError(f"{self.name} lacks {filename}; download or save the model again")
        return path

    def read_json(self, filename: str) -> dict[str, Any]:
        """Returns the JSON object in a file, or an empty one if the file is absent."""
        path = self.find(filename)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError, RecursionError) as error:
            raise DtjaxError(f"cannot read {path} ({error}); restore that file") from error
        if not isinstance(content, dict):
            raise DtjaxError(f"{path} does not hold a JSON object; restore that file")
        return content
