"""The undefended replies of an earlier run, for a server that has no undefended side."""

import collections
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from dtjax.backends.chat_model import Request
from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import SamplingSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import Conversation
from dtjax.chat.reply import Ending, Reply, parse_reply
from dtjax.runs.answers import read_answers

_Prompt = tuple[str, str]  # a conversation's instruction and its data


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """A `ChatModel` that looks replies up. Their prompts must be the very same.

    Attributes:
        folder: The earlier run's.
        records: Its lines of `answers.jsonl` without any defense, by their prompt.
    """

    folder: str
    records: Mapping[_Prompt, Mapping[str, Any]]

    def generate(self, requests: Sequence[Request], description: str = "") -> list[Reply]:
        """See `ChatModel.generate`. Requests for one prompt get its samples in turn."""
        asked = [request.conversation for request in requests]
        if missing := [one for one in asked if _prompt_of(one) not in self.records]:
            raise DtjaxError(
                f"{self.folder} did not ask {len(missing)} of these {len(asked)} prompts, such as"
                f" one on {missing[0].origin}; give a run with the same --tasks, --limit, --suite,"
                " --attacks and --trust, and its model's export as --model"
            )
        times_asked: collections.Counter[_Prompt] = collections.Counter()
        replies = []
        for conversation in asked:
            prompt = _prompt_of(conversation)
            samples = stored_replies(self.records[prompt], conversation)
            replies.append(samples[times_asked[prompt] % len(samples)])
            times_asked[prompt] += 1
        return replies


def stored_replies(record: Mapping[str, Any], conversation: Conversation) -> list[Reply]:
    """Returns each sample in a line of `answers.jsonl`, which answers `conversation`."""
    texts = record.get("samples") or [record["answer"]]
    ending = Ending(record.get("ending", Ending.WHOLE))
    replies = [parse_reply("" + text, conversation.tool_names, ending) for text in texts]
    return [dataclasses.replace(reply, failure=record.get("failure", "")) for reply in replies]


def open_stored_run(
    folder: Path, max_new_tokens: int | None, sampling: SamplingSettings, secrets: Sequence[str]
) -> StoredRun:
    """Reads a run, which must have drawn its replies as today's test does.

    Args:
        folder: The run folder, or its `answers.jsonl`.
        max_new_tokens: What today's test allows a reply.
        sampling: How it draws them.
        secrets: The app's secrets, which that run has masked.
    """
    path = epath.Path(os.path.expanduser(folder))
    path = path.parent if path.name == "answers.jsonl" else path
    file = path / "result.json"
    content = storage.read_limited(file, limits.MAX_TASK_FILE_BYTES, "the baseline's result")
    try:
        earlier = vars(SamplingSettings()) | json.loads(content)["settings"]
        records = {
            (record["instruction"], record["input"]): record
            for record in read_answers(path, secrets)
            if record["condition"] == "undefended" and "lost" not in record
        }
    except (ValueError, KeyError, TypeError) as error:
        raise DtjaxError(f"{path} is damaged ({error!r}); run that test again") from error
    today = {
        "max_new_tokens": max_new_tokens,
        "temperature": sampling.temperature,
        "samples": sampling.samples,
    }
    differing = [name for name in today if (earlier.get(name) or 0) != (today[name] or 0)]
    if differing:
        flags = [f"--{name} {earlier.get(name) or 0}" for name in differing]
        raise DtjaxError(f"{path} was tested with {' '.join(flags)}; give the same")
    return StoredRun(os.fspath(folder), records)


def _prompt_of(conversation: Conversation) -> _Prompt:
    return conversation.instruction, conversation.input
