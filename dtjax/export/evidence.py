"""Finds the test result whose figures go on a model card."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.masking import is_masking_of
from dtjax.base.storage import Path
from dtjax.chat.placements import FRONT
from dtjax.chat.templates import SPLIT
from dtjax.chat.trust import USER_POLICY
from dtjax.checkpoint.target import Target
from dtjax.defense.tokens import FILENAME, Tokens

_FOLDERS = re.compile(r"(?<![\w/:])(?:~|\.\.?)?/(?:[^\s/]+/)+")  # the start of a path


def find_test_result(
    tokens: Tokens,
    target: Target,
    *,
    named_run: Path | None,
    tokens_path: Path | None,
) -> dict[str, Any] | None:
    """Returns the `result.json` that tested these tokens, with these weights, prompt and policy.

    Args:
        tokens: The tokens being exported.
        target: The model, layout, prompt template and trust policy being exported.
        named_run: The run folder that the user gave as `--result`, if any.
        tokens_path: Where the tokens were read from, which is searched if no run is named.

    Returns:
        The parsed file, or None if no run is named and none is found.

    Raises:
        DtjaxError: `named_run` holds no such test.
    """
    location = named_run or tokens_path
    if location is None:
        return None
    path = epath.Path(os.path.expanduser(location))
    folder = path if path.is_dir() else path.parent
    result = _matching_result(folder, tokens, target)
    if result is None and named_run:
        raise DtjaxError(
            f"{named_run} holds no test of these tokens on this model with the exported prompt and"
            f" --trust {target.trust}; give the folder of their `dtjax defend` or `dtjax evaluate`,"
            " and its --prompt_template, --layout and --trust"
        )
    if result is None:
        progress.warn(
            f"no test of these tokens on this model and prompt, with --trust {target.trust}, was"
            " found, so the card has no figures"
        )
    elif not result["passed"]:
        progress.warn("these tokens did not pass their test, and the card says so")
    return result


def tested_prompt(result: Mapping[str, Any]) -> str:
    """Returns the prompt template of a test as JSON, with the secrets in it masked."""
    # Release 0.1.0 recorded no prompt or policy, and knew only `split` and `user`.
    return str(result["settings"].get("defended_prompt") or SPLIT.to_json())


def without_paths(text: str, settings: Mapping[str, Any]) -> str:
    """Returns `text` with each path cut to its last name, be it in a test's `settings` or not."""
    given = [value for value in settings.values() if isinstance(value, str) and os.sep in value]
    for path in sorted(given, key=len, reverse=True):
        text = text.replace(path, os.path.basename(path.rstrip(os.sep)))
    return _FOLDERS.sub("", text)


def _matching_result(folder: epath.Path, tokens: Tokens, target: Target) -> dict[str, Any] | None:
    builder = target.builder
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, DtjaxError):
        result = json.loads((folder / "result.json").read_bytes())
        marker = json.loads((folder / "run.json").read_bytes())
        if (
            _tested_digest(folder, result) == tokens.digest
            and result["settings"]["layout"] == builder.layout
            and is_masking_of(tested_prompt(result), builder.template.to_json())
            and result["settings"].get("trust", USER_POLICY) == target.trust
            and result["settings"].get("placement", FRONT) == target.placement
            and marker["weights"] == target.model.checkpoint.weights_digest
        ):
            return dict(result)
    return None


def _tested_digest(folder: epath.Path, result: dict[str, Any]) -> str | None:
    """The digest of the tokens that a run tested; None if a prompting defense helped them."""
    if result["command"] == "defend":
        return Tokens.load(folder / FILENAME).digest
    settings = result["settings"]
    return settings["tokens_digest"] if settings["defense"] == "none" else None
