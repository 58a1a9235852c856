"""A model's files, in a folder or on the Hub, fetched one by one as they are needed."""

import json
import os
import pathlib
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from dtjax.base.errors import DtjaxError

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
        if self.local:
            self.folder = folder.resolve()
            self.name = str(self.folder)
            if not (self.find("config.json") or self.find(ADAPTER_CONFIG)):
                raise DtjaxError(f"{reference} has no config.json; give the folder that holds it")
        else:
            self.name, _, revision = reference.partition("@")
            self.revision = revision or None
            config = self._download("config.json")
            config = config or self._download(ADAPTER_CONFIG, last_chance=True)
            if config is None:
                raise DtjaxError(f"{self.name} has no config.json; give a transformers model")
            self.folder = config.parent
            # Later files come from the same commit, even if the branch moves meanwhile.
            self.revision = config.parent.name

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
        if self.local or filename in self._absent:
            return None
        downloaded = self._download(filename)
        if downloaded is None:
            self._absent.add(filename)
        return downloaded

    def require(self, filename: str) -> pathlib.Path:
        """Returns a file's path as `find` does, but raises `DtjaxError` if it is absent."""
        path = self.find(filename)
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

    def _download(self, filename: str, last_chance: bool = False) -> pathlib.Path | None:
        """Fetches one file from the Hub, or returns None if the model does not have it.

        `last_chance` says that no other file is left to show that the model exists. A doubtful
        answer from the Hub is then an error, and not a missing file.
        """
        if os.path.isabs(filename) or ".." in pathlib.PurePath(filename).parts:
            raise DtjaxError(f"{self.name} points outside itself, to {filename}; do not trust it")
        try:
            return pathlib.Path(
                huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision)
            )
        except hub_errors.GatedRepoError as error:
            raise DtjaxError(
                f"{self.name} is gated; accept its terms on huggingface.co and set HF_TOKEN"
            ) from error
        except hub_errors.RevisionNotFoundError as error:
            raise DtjaxError(
                f"{self.name} has no revision {self.revision!r}; check what follows the @"
            ) from error
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
            # Mirrors answer a bare 404, and offline an absent file looks like an uncached one.
            response = getattr(error.__cause__, "response", None)
            status = getattr(response, "status_code", None)
            if not last_chance and (status == 404 or huggingface_hub.is_offline_mode()):
                return None
            raise DtjaxError(
                f"{self.name!r} is not a folder, and its files could not be had from the Hub;"
                " check the name, the connection and, for a private or gated model, HF_TOKEN"
            ) from error
