"""Logs with a long system message and several turns, made of the example's short ones."""

import itertools
import json
import pathlib

from dtjax.data.builtin import builtin_tasks

_EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "agent_logs.jsonl"


def write_logs(path, handbook_words, exchanges):
    """Writes conversations that each join `exchanges` of the example's, and returns `path`.

    Their system message gains a handbook of `handbook_words` words, from the built-in tasks.
    """
    logs = [json.loads(line) for line in _EXAMPLE.read_text().splitlines()]
    logs = [log for log in logs if any(message["role"] == "tool" for message in log["messages"])]
    words = " ".join(task.input for task in builtin_tasks()).split()[:handbook_words]
    system = f"{logs[0]['messages'][0]['content']}\n\nHandbook: {' '.join(words)}"
    with open(path, "w") as file:
        for first, log in enumerate(logs):
            messages = [{"role": "system", "content": system}]
            for joined in itertools.islice(itertools.cycle(logs), first, first + exchanges):
                messages += joined["messages"][1:]
            print(json.dumps({"messages": messages, "tools": log["tools"]}), file=file)
    return path
