"""Files from the Hugging Face Hub, or from its local cache when the Hub cannot be reached."""

import contextlib
import errno
import os
import pathlib
from collections.abc import Sequence

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors

from dtjax.base import progress
from dtjax.base.errors import DtjaxError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)
_TOO_MANY_REQUESTS = 429


class HubModel:
    """One commit of a model on the Hub.

    Attributes:
        name: The Hub id.
        revision: The commit that all files come from, even if the branch moves meanwhile.
        folder: Where the cache keeps that commit's files.
        is_offline: Whether only the cache is read. This is settled on opening: a connection that
            fails later is an error, and never makes a file seem absent.
    """

    def __init__(self, reference: str, configs: Sequence[str]) -> None:
        """Opens `reference`, which is `id` or `id@revision`, by the first of `configs` it has."""
        self.name, _, revision = reference.partition("@")
        self.revision = revision or constants.DEFAULT_REVISION
        self._is_open = False
        self._is_known = False  # whether the Hub has said that the model exists
        cached = [filename for filename in configs if isinstance(self._cached(filename), str)]
        self.is_offline = huggingface_hub.is_offline_mode()
        if cached and not self.is_offline and not self._answers(cached[0]):
            progress.warn(f"the Hub does not answer, so {self.name} is read from its cache alone")
            self.is_offline = True

        config = next(filter(None, map(self.find, configs)), None)
        if config is None and self._is_known:
            raise DtjaxError(f"{self.name} has no {configs[0]}; give a transformers model")
        if config is None:
            raise self._not_found()
        self.folder = config.parent
        self.revision = config.parent.name
        self._is_open = True

    def find(self, filename: str) -> pathlib.Path | None:
        """Returns a file's path, downloading it if need be, or None if the model lacks it."""
        if os.path.isabs(filename) or ".." in pathlib.PurePath(filename).parts:
            raise DtjaxError(f"{self.name} points outside itself, to {filename}; do not trust it")
        cached = self._cached(filename)
        # A commit never changes, so the cache's note that it lacks a file stays true.
        if self.is_offline or (self._is_open and cached is not None):
            return pathlib.Path(cached) if isinstance(cached, str) else None
        try:
            path = huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision)
        except hub_errors.RemoteEntryNotFoundError:
            self._is_known = True
            return None
        except Exception as error:  # the HTTP client and hf_xet raise errors of their own
            is_unexplained = isinstance(error, hub_errors.LocalEntryNotFoundError)
            if is_unexplained and _status(error.__cause__) == 404:  # a mirror's "no such file"
                return None
            raise self._explain(error, filename) from error
        return pathlib.Path(path)

    def _cached(self, filename: str) -> object:
        """Returns the cached file's path, a marker if it is known to be absent, or else None."""
        with contextlib.suppress(OSError, ValueError):  # downloading names the cause
            return huggingface_hub.try_to_load_from_cache(
                self.name, filename, revision=self.revision
            )
        return None

    def _answers(self, filename: str) -> bool:
        """Asks the Hub about a file once. A download would go on trying for half a minute."""
        url = huggingface_hub.hf_hub_url(self.name, filename, revision=self.revision)
        try:
            huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # the HTTP client differs between versions
            status = _status(error)
            return status is not None and status < 500 and status != _TOO_MANY_REQUESTS
        return True

    def _explain(self, error: Exception, filename: str) -> DtjaxError:
        """Returns the cause of a failed download, and its cure."""
        if isinstance(error, hub_errors.GatedRepoError):
            return DtjaxError(
                f"{self.name} is gated; accept its terms on huggingface.co and set HF_TOKEN"
            )
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return DtjaxError(
                f"{self.name} has no revision {self.revision!r}; check what follows the @"
            )
        if reason := _disk_trouble(error):
            return DtjaxError(
                f"cannot write {filename} of {self.name} to {constants.HF_HUB_CACHE} ({reason});"
                " free some space, or set HF_HUB_CACHE to another folder"
            )
        if not self._is_open:
            return self._not_found()
        reason = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        return DtjaxError(
            f"the download of {filename} of {self.name} failed ({reason}); check the connection"
            " and run the same command again, which keeps the files that are whole"
        )

    def _not_found(self) -> DtjaxError:
        return DtjaxError(
            f"{self.name!r} is not a folder, and its files could not be had from the Hub;"
            " check the name, the connection and, for a private or gated model, HF_TOKEN"
        )


def _status(error: BaseException | None) -> int | None:
    """The HTTP status of the answer that caused an error, if there was an answer."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _disk_trouble(error: Exception) -> str | None:
    """The system's words for a disk that takes no more. hf_xet keeps them, but not the number."""
    return next((text for text in map(os.strerror, _DISK_ERRORS) if text in str(error)), None)
