"""The one exception that callers are expected to catch."""


class DtjaxError(Exception):
    """A problem that the user can fix. The message is one line: the cause, then the cure."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))
