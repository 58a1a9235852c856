"""What the launcher tells its user. Standard output is kept for logs and printed commands."""

import sys


class LaunchError(Exception):
    """A failure, whose message is one line: "cause; cure"."""


class GcloudError(LaunchError):
    """A call failed, perhaps only this time."""


class UsageError(LaunchError):
    """The user's mistake."""


class PreemptedError(LaunchError):
    """The job was cut short from outside, and can resume."""


def say(text: str) -> None:
    """Prints one line on standard error."""
    print(f"launch: {text}", file=sys.stderr, flush=True)
