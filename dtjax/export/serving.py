"""The commands that serve an export, and that test the server."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from dtjax.chat import in_text
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.trust import TOOLS_POLICY
from dtjax.checkpoint.target import Target
from dtjax.data.agent_rows import AGENT_TASKS
from dtjax.data.splits import is_builtin
from dtjax.model.config import ModelConfig

GGUF_FILE = "model.gguf"
MODELFILE, UNDEFENDED_MODELFILE = "Modelfile", "Modelfile.undefended"

_MOST_CONTEXT = 32_768  # llama.cpp and Ollama set aside memory for all of it when they start
_OWN_TASKS = "TASKS_FILE"  # a card is published, so it does not give the file's path
# vLLM's parser for the calls of a chat template that holds each text. The first that fits wins.
_VLLM_PARSERS = {
    "<parameter=": "qwen3_xml",
    "<tool_call>": "hermes",
    "<|tool_call|>": "granite",
    "[TOOL_CALLS]": "mistral",
    '"parameters": ': "llama3_json",
}


@dataclasses.dataclass(frozen=True)
class ServingNotes:
    """What a card says about its server.

    Attributes:
        commands: Shell commands that start the server.
        test: The command that tests it.
        context: The tokens that llama.cpp and Ollama are given room for.
        takes_tools: Whether requests may have tools.
        lacks_parser: Whether they may, but vLLM's parser for this model's calls is not known.
        has_own_tasks: Whether the user must name their file of rows in `test`.
    """

    commands: tuple[str, ...]
    test: str
    context: int
    takes_tools: bool
    lacks_parser: bool
    has_own_tasks: bool


def serving_notes(
    name: str, export_format: str, target: Target, test_result: Mapping[str, Any] | None
) -> ServingNotes:
    """Returns how to serve an export.

    Args:
        name: The name of the export's folder.
        export_format: "hf", "gguf" or "ollama".
        target: The exported model, with its tokenizer and trust policy.
        test_result: The `result.json` whose figures are on the card, if there is one.
    """
    folder = name if re.fullmatch(r"\w[\w.-]*", name) else "EXPORT_FOLDER"
    context = served_context(target.model.checkpoint.config)
    parser = _vllm_parser(target.builder)
    if export_format == "hf":
        tool_flags = f" --enable-auto-tool-choice --tool-call-parser {parser}" if parser else ""
        commands = [f"vllm serve {folder} --generation-config vllm{tool_flags}"]
        endpoint = "--endpoint http://127.0.0.1:8000/v1"
    elif export_format == "gguf":
        # By default four requests share the context, and all fail once they fill it together.
        room = f"--ctx-size {context} --parallel 1"
        commands = [f"llama-server --model {folder}/{GGUF_FILE} --jinja {room}"]
        endpoint = "--endpoint http://127.0.0.1:8080/v1"
    else:
        commands = [
            f"ollama create {folder} --file {folder}/{MODELFILE}",
            f"ollama create {folder}-undefended --file {folder}/{UNDEFENDED_MODELFILE}",
        ]
        endpoint = (
            f"--endpoint http://127.0.0.1:11434/v1 --served_model {folder}"
            f" --undefended_model {folder}-undefended"
        )
    tasks = _tasks(target.trust, test_result)
    rows = f" --tasks {tasks}" if tasks else ""
    return ServingNotes(
        commands=tuple(commands),
        test=f"dtjax evaluate {endpoint} --model {folder}{rows} --out runs/served",
        context=context,
        takes_tools=takes_tools(target.builder),
        lacks_parser=takes_tools(target.builder) and not parser,
        has_own_tasks=tasks == _OWN_TASKS,
    )


def longest_context(config: ModelConfig) -> int:
    """Returns the most tokens that llama.cpp reads as dtjax does. Its Mistral has no window."""
    if config.window and config.model_type == "mistral":
        return min(config.context_length, config.window)
    return config.context_length


def served_context(config: ModelConfig) -> int:
    """Returns the tokens that llama.cpp and Ollama are told to make room for."""
    return min(longest_context(config), _MOST_CONTEXT)


def takes_tools(builder: PromptBuilder) -> bool:
    """Returns whether an export's requests may have tools."""
    return any(map(in_text.takes_tools, _templates(builder)))


def _templates(builder: PromptBuilder) -> list[str]:
    return [in_text.completed(text, builder.layout) for text in builder.chat_templates.values()]


def _vllm_parser(builder: PromptBuilder) -> str | None:
    if builder.layout == in_text.HERMES:
        return "hermes"
    source = "".join(filter(in_text.takes_tools, _templates(builder)))
    return next((parser for sign, parser in _VLLM_PARSERS.items() if sign in source), None)


def _tasks(policy: str, test_result: Mapping[str, Any] | None) -> str | None:
    """The `--tasks` that repeats the card's test, or else suits the policy; None is the default."""
    if test_result is None:
        return AGENT_TASKS if policy == TOOLS_POLICY else None
    tested = test_result["settings"]["tasks"]
    if not is_builtin(tested):
        return _OWN_TASKS
    if test_result["settings"].get("tools"):
        system = " --system system.txt" if test_result["settings"].get("system") else ""
        return f"{AGENT_TASKS} --tools tools.json{system}"
    return AGENT_TASKS if tested else None
