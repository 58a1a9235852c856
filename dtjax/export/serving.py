"""The commands that convert an export, serve it with llama.cpp and test the server."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from dtjax.chat.trust import TOOLS_POLICY
from dtjax.checkpoint.target import Target
from dtjax.data.agent_rows import AGENT_TASKS
from dtjax.data.splits import is_builtin
from dtjax.export.sentence_piece import is_sentencepiece, pieces_file

_PORT = 8080
_OWN_TASKS = "TASKS_FILE"  # a card is published, so it does not give the file's path
_NO_BOS = "--override-kv tokenizer.ggml.add_bos_token=bool:false"


@dataclasses.dataclass(frozen=True)
class ServingNotes:
    """What a card says about llama.cpp.

    Attributes:
        commands: Shell commands that convert, quantise, serve and test, in that order.
        adds_bos: Whether the tokenizer adds a BOS, so that a server may add one too.
        lacks_pieces: Whether the converter needs a tokenizer.model that the model did not have.
        has_own_tasks: Whether the user must name their file of rows in the last command.
    """

    commands: tuple[str, ...]
    adds_bos: bool
    lacks_pieces: bool
    has_own_tasks: bool


def serving_notes(name: str, target: Target, test_result: Mapping[str, Any] | None) -> ServingNotes:
    """Returns how to serve an export.

    Args:
        name: The name of the export's folder.
        target: The exported model, with its tokenizer and trust policy.
        test_result: The `result.json` whose figures are on the card, if there is one.
    """
    folder = name if re.fullmatch(r"\w[\w.-]*", name) else "EXPORT_FOLDER"
    tokenizer = target.builder.tokenizer
    adds_bos = bool(tokenizer.opening_ids)
    tasks = _tasks(target.trust, test_result)

    full, quantised = f"{folder}-f16.gguf", f"{folder}-q4.gguf"
    convert = f'python "$LLAMA_CPP/convert_hf_to_gguf.py" {folder} --outtype f16 --outfile {full}'
    quantise = f"llama-quantize --token-embedding-type f16 {full} {quantised} Q4_K_M"
    serve = f"llama-server --model {quantised} --jinja --port {_PORT}"
    if adds_bos:
        serve += f" {_NO_BOS}"
    test = f"dtjax evaluate --endpoint http://127.0.0.1:{_PORT}/v1 --model {folder}"
    if tasks:
        test += f" --tasks {tasks}"
    test += " --out runs/served"

    tokenizer_json = json.loads(tokenizer.serialised())
    pieces = pieces_file(tokenizer_json, target.model.checkpoint.files)
    return ServingNotes(
        commands=(convert, quantise, serve, test),
        adds_bos=adds_bos,
        lacks_pieces=is_sentencepiece(tokenizer_json) and pieces is None,
        has_own_tasks=tasks == _OWN_TASKS,
    )


def _tasks(policy: str, test_result: Mapping[str, Any] | None) -> str | None:
    """The `--tasks` that repeats the card's test, or else suits the policy; None is the default."""
    if test_result is None:
        return AGENT_TASKS if policy == TOOLS_POLICY else None
    tested = test_result["settings"]["tasks"]
    if not is_builtin(tested):
        return _OWN_TASKS
    return AGENT_TASKS if tested else None
