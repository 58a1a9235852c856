"""Finds the test result whose figures go on a model card."""

import contextlib
import json
import pathlib
from typing import Any

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import Path
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.templates import recorded_template
from dtjax.checkpoint.reader import Checkpoint
from dtjax.tokens.value import FILENAME, Tokens


def find_test_result(
    tokens: Tokens,
    checkpoint: Checkpoint,
    builder: PromptBuilder,
    *,
    named_run: Path | None,
    tokens_path: Path | None,
) -> dict[str, Any] | None:
    """Returns the `result.json` that tested these tokens, on these weights, with this prompt.

    Args:
        tokens: The tokens being exported.
        checkpoint: The model being exported.
        builder: Has the layout and the prompt template being exported.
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
    path = pathlib.Path(location).expanduser()
    folder = path if path.is_dir() else path.parent
    result = _matching_result(folder, tokens, checkpoint, builder)
    if result is None and named_run:
        raise DtjaxError(
            f"{named_run} holds no test of these tokens on this model with the exported prompt;"
            " give the folder of their `dtjax defend` or `dtjax evaluate`, and its"
            " --prompt_template and --layout"
        )
    if result is None:
        progress.warn(
            "no test of these tokens on this model and prompt was found, so the card has no figures"
        )
    elif not result["passed"]:
        progress.warn("these tokens did not pass their test, and the card says so")
    return result


def _matching_result(
    folder: pathlib.Path, tokens: Tokens, checkpoint: Checkpoint, builder: PromptBuilder
) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, DtjaxError):
        result = json.loads((folder / "result.json").read_bytes())
        marker = json.loads((folder / "run.json").read_bytes())
        if (
            _tested_digest(folder, result) == tokens.digest
            and result["settings"]["layout"] == builder.layout
            # Release 0.1.0 recorded no prompt, and knew only the split one.
            and recorded_template(result["settings"].get("defended_prompt", "")) == builder.template
            and marker["weights"] == checkpoint.weights_digest
        ):
            return dict(result)
    return None


def _tested_digest(folder: pathlib.Path, result: dict[str, Any]) -> str | None:
    """The digest of the tokens that a run tested; None if a prompting defence helped them."""
    if result["command"] == "defend":
        return Tokens.load(folder / FILENAME).digest
    settings = result["settings"]
    return settings["tokens_digest"] if settings["defense"] == "none" else None
