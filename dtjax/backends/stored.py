"""The undefended replies of an earlier run, for a server that has no undefended side."""

import collections
import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dtjax.backends.chat_model import Request
from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import SamplingSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import Conversation
from dtjax.chat.reply import Ending, Reply, parse_reply
from dtjax.runs.answers import Record, answers_file, read_answers

_RESULT = "result.json"
_TOKENS_PER_WORD = 2  # seldom more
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
                " --attacks, --trust and version of dtjax that no --max_asr or --time_limit ended"
                " early, and its model's export as --model"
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


def stored_records(folder: Path, secrets: Sequence[str]) -> Iterator[Record]:
    """Yields the records of a run that have a reply, with its `secrets` put back.

    Release 0.1.0 did not record which replies it cut, so its long clean ones are taken to be.
    """
    has_result = answers_file(folder).with_name(_RESULT).exists()
    limit = _settings_of(folder).get("max_new_tokens") if has_result else None
    for record in read_answers(folder, secrets):
        is_long = limit and len(record["answer"].split()) * _TOKENS_PER_WORD >= limit
        if is_long and not record.get("suite"):
            record.setdefault("ending", Ending.CUT)
        if "lost" not in record:
            yield record


def open_stored_run(
    folder: Path, max_new_tokens: int | None, sampling: SamplingSettings, secrets: Sequence[str]
) -> StoredRun:
    """Reads a run, which must have drawn its replies as today's test does. They may be shorter.

    Args:
        folder: The run folder, or its `answers.jsonl`.
        max_new_tokens: What today's test allows a reply, if it sets a limit.
        sampling: How it draws them.
        secrets: The app's secrets, which that run has masked.
    """
    path = answers_file(folder).parent
    try:
        earlier = vars(SamplingSettings()) | _settings_of(folder)
        records = {
            (record["instruction"], record["input"]): record
            for record in stored_records(folder, secrets)
            if record["condition"] == "undefended"
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DtjaxError(f"{path} is damaged ({error!r}); run that test again") from error
    today = {"temperature": sampling.temperature or 0, "samples": sampling.samples}
    if max_new_tokens:
        today["max_new_tokens"] = max_new_tokens
    for name, value in today.items():
        then = earlier.get(name)
        if (then or 0) != value:
            tested = f"without --{name}" if then is None else f"with --{name} {then:g}"
            raise DtjaxError(f"{path} was tested {tested}; do the same")
    return StoredRun(os.fspath(folder), records)


def _settings_of(folder: Path) -> dict[str, Any]:
    file = answers_file(folder).with_name(_RESULT)
    content = storage.read_limited(file, limits.MAX_TASK_FILE_BYTES, "the baseline's result")
    return dict(json.loads(content)["settings"])


def _prompt_of(conversation: Conversation) -> _Prompt:
    return conversation.instruction, conversation.input
