"""The results of tau-bench: a trial of a task in each row, with its messages under `traj`."""

from dtjax.data.logs.cells import list_in
from dtjax.data.logs.log import Log, Row

NAME = "tau-bench"
_STOP = "###STOP###"  # with this the simulated user ends the trial, so the agent is not asked again


def recognises(row: Row) -> bool:
    """Returns whether `row` has a trajectory."""
    return "traj" in row


def read(row: Row) -> Log:
    """Returns the trial's conversation. tau-bench does not log the tools' schemas."""
    messages = list_in(row, "traj")
    if messages and messages[-1]["role"] == "user" and _STOP in messages[-1]["content"]:
        messages = messages[:-1]
    return Log(messages, task_id=str(row.get("task_id", "")))
