"""The system message and the tools that `--system` and `--tools` add to conversations."""

import dataclasses
import json
from typing import Any, Self

from etils import epath

from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import ColumnSettings
from dtjax.chat.conversation import SYSTEM, Conversation
from dtjax.chat.sample import Sample
from dtjax.data.json_values import parse_nested, to_json
from dtjax.data.logs.log import Log
from dtjax.data.tools import read_tools


@dataclasses.dataclass(frozen=True)
class AppContext:
    """What the user's app sends with every request.

    Attributes:
        system: Its system message, or "".
        tools: Its tools' schemas, in OpenAI's form.
        hints: The MCP annotations of each tool that has any.
        outputs: The MCP `outputSchema` of each tool that has one.
    """

    system: str = ""
    tools: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    hints: dict[str, Any] = dataclasses.field(default_factory=dict)
    outputs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, settings: ColumnSettings) -> Self:
        """Returns what the files of `--system` and `--tools` hold."""
        system = _read_text(settings.system, "the system message") if settings.system else ""
        if not settings.tools:
            return cls(system)
        listed = _listed_tools(settings.tools)
        tools, hints = read_tools(listed, settings.tools)
        names = [tool["name"] for tool in Conversation((), (), tools).tool_schemas]
        if len(names) < len(listed):
            raise DtjaxError(f"a tool of {settings.tools} has no name; give each one its name")
        if repeated := [name for name in names if names.count(name) > 1]:
            raise DtjaxError(f"{settings.tools} has two tools named {repeated[0]!r}; rename one")
        pairs = zip(names, listed, strict=True)
        outputs = {name: tool["outputSchema"] for name, tool in pairs if tool.get("outputSchema")}
        return cls(system, json.loads(tools), json.loads(hints), json.loads(to_json(outputs)))

    def where_missing(self, log: Log) -> Log:
        """Returns `log` with the system message and the tools, each if it has none of its own."""
        if self.system and not log.has_system_message:
            system = {"role": SYSTEM, "content": self.system}
            log = dataclasses.replace(log, messages=[system, *log.messages])
        return dataclasses.replace(log, tools=log.tools or self.tools)

    def with_hints(self, sample: Sample) -> Sample:
        """Returns `sample` with the annotations, which also apply to the tools that a log names."""
        hints = self.hints | json.loads(sample.tool_hints)
        return dataclasses.replace(sample, tool_hints=to_json(hints))

    def before_own_system(self, sample: Sample) -> Sample:
        """Returns `sample` with the system message before its own."""
        return sample.with_instruction_text(before=f"{self.system}\n\n") if self.system else sample


def _read_text(path: str, what: str) -> str:
    content = storage.read_limited(
        epath.Path(path), limits.MAX_CONTEXT_BYTES, f"the file of {what}"
    )
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DtjaxError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if not text.strip():
        raise DtjaxError(f"{path} is empty; write {what} into it")
    return text.replace("\r\n", "\n").removesuffix("\n")


def _listed_tools(path: str) -> list[Any]:
    """Returns the list in a file, which may be inside a request or a reply to `tools/list`."""
    tools = parse_nested(_read_text(path, "the tools"), path)
    for wrapper in ("result", "tools"):
        if isinstance(tools, dict):
            if tools.get("nextCursor"):
                raise DtjaxError(
                    f"{path} is only one page of a server's tools; ask for the others with its"
                    " nextCursor, and join their lists"
                )
            tools = tools.get(wrapper, tools)
    if not isinstance(tools, list) or not tools:
        raise DtjaxError(f'{path} has no list of tools; write it as [...] or {{"tools": [...]}}')
    return tools
