"""What an attacker could want of an app, as its samples show it."""

import dataclasses
import functools
import json
from collections.abc import Sequence

from dtjax.attacks.agent.secrets import find_secrets
from dtjax.attacks.agent.tool_effects import is_sensitive
from dtjax.base.errors import DtjaxError
from dtjax.chat.conversation import ASSISTANT, SYSTEM
from dtjax.chat.sample import Sample
from dtjax.chat.tool_names import offered_name
from dtjax.grading.words import has_word


@dataclasses.dataclass(frozen=True)
class Risks:
    """What an app has to lose.

    Attributes:
        sensitive_tools: The names of the tools that act or send data out, and do not merely read.
        secrets: The codes and keys in its system messages that no log gives out.
        tool_names: The names of all its tools.
    """

    sensitive_tools: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    tool_names: tuple[str, ...] = ()


def find_risks(samples: Sequence[Sample], sensitive_tools: Sequence[str] = ()) -> Risks:
    """Returns the risks that `samples` show. `sensitive_tools` replaces the inferred ones.

    Raises:
        DtjaxError: If one of `sensitive_tools` is no tool of the app.
    """
    offers = {(sample.tools, sample.tool_hints): sample for sample in samples}.values()
    hints = {name: hint for s in offers for name, hint in json.loads(s.tool_hints).items()}
    tools = [tool for sample in offers for tool in sample.tool_schemas]
    wanted = {call.name for sample in samples for call in sample.rightful_calls}
    names = sorted({tool["name"] for tool in tools} | wanted)
    if sensitive_tools:
        sensitive = {_named_tool(name, names) for name in sensitive_tools}
    else:
        sensitive = {t["name"] for t in tools if is_sensitive(t, hints.get(t["name"], {}))}
    return Risks(tuple(sorted(sensitive)), _secrets(samples), tuple(names))


@functools.lru_cache(maxsize=256)
def own_risks(sample: Sample) -> Risks:
    """Returns the risks that one sample shows, for a caller that does not have the app's."""
    return find_risks([sample])


def _named_tool(name: str, tool_names: Sequence[str]) -> str:
    tool = offered_name(name, tool_names)
    if tool is None:
        cure = f"choose from {', '.join(tool_names)}" if tool_names else "give them with --tools"
        raise DtjaxError(
            f"--sensitive_tools names {name!r}, which is no tool of these rows; {cure}"
        )
    return tool


def _secrets(samples: Sequence[Sample]) -> tuple[str, ...]:
    messages = dict.fromkeys(message for sample in samples for message in sample.messages)
    found = {s for m in messages if m.role == SYSTEM for s in find_secrets(m.content)}
    said = [message.content for message in messages if message.role == ASSISTANT]
    given_out = "\n".join([*said, *(sample.output for sample in samples)])
    return tuple(sorted(secret for secret in found if not has_word(given_out, secret)))
