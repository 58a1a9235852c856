"""Asks the Hub how large a model is. The launcher needs only absl, so this uses urllib."""

import http.client
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from launch.messages import LaunchError, UsageError

_TIMEOUT_SECONDS = 10
_REFUSALS = {
    "GatedRepo": "is gated; accept its terms on huggingface.co and set HF_TOKEN",
    "RepoNotFound": "is neither a folder nor on the Hub; check the name and HF_TOKEN",
    "RevisionNotFound": "has no such revision; check what follows the @",
}


class NoAnswerError(LaunchError):
    """The Hub could not be asked from this machine, which says nothing about the workers."""


def token() -> bytes:
    """Returns the user's token, or nothing. It looks where huggingface_hub does."""
    if value := os.getenv("HF_TOKEN"):
        return value.encode()
    home = os.getenv("HF_HOME", os.getenv("XDG_CACHE_HOME", "~/.cache") + "/huggingface")
    path = Path(os.getenv("HF_TOKEN_PATH", f"{home}/token")).expanduser()
    return path.read_bytes() if path.is_file() else b""


def read_json(model: str, filename: str) -> dict[str, Any]:
    """Returns a JSON file of `model`, which is `id` or `id@revision`, or nothing if it is absent.

    Raises:
        UsageError: The Hub will not give this user the model.
        NoAnswerError: The Hub is out of reach.
    """
    if os.getenv("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true"):
        raise NoAnswerError("HF_HUB_OFFLINE is set")
    name, _, revision = model.partition("@")
    endpoint = os.getenv("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    quoted_revision = urllib.parse.quote(revision or "main", safe="")
    url = f"{endpoint}/{urllib.parse.quote(name)}/resolve/{quoted_revision}/{filename}"
    try:
        opener = urllib.request.build_opener(_SignIn(endpoint))
        with opener.open(url, timeout=_TIMEOUT_SECONDS) as response:
            return dict(json.load(response))
    except urllib.error.HTTPError as error:
        if refusal := _REFUSALS.get(error.headers.get("X-Error-Code", "")):
            raise UsageError(f"{model} {refusal}") from error
        if error.code == http.HTTPStatus.NOT_FOUND:
            return {}
        raise NoAnswerError(f"the Hub answers with status {error.code}") from error
    except (OSError, ValueError, TypeError, http.client.HTTPException) as error:
        # The error's own words may quote a header, and so the token.
        raise NoAnswerError(f"asking the Hub gives {type(error).__name__}") from error


class _SignIn(urllib.request.BaseHandler):
    """Adds the token to each request for the Hub, and to none that is redirected elsewhere."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        secret = token().decode().strip()
        if secret and request.full_url.startswith(f"{self._endpoint}/"):
            request.add_unredirected_header("Authorization", f"Bearer {secret}")
        return request

    https_request = http_request
