"""Standard output and error that cannot end a run, whatever is at their other end."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

from dtjax.base.errors import DtjaxError


class _Guarded:
    """A text stream that escapes what it cannot encode, and is discarded once a write fails.

    Attributes:
        failure: The error of the first write that failed, if one did.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        with self._discarding_on_failure():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._discarding_on_failure():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            # Python flushes the stream again at exit, and would change the status if that failed.
            _point_at_null(self._stream.fileno())


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """Guards `sys.stdout` and `sys.stderr` in a `with` block.

    Output that has no reader any more is dropped, as is any progress that cannot be written.

    Raises:
        DtjaxError: At the end, if standard output failed in another way, as on a full disk.
    """
    for descriptor in (1, 2):
        try:
            os.fstat(descriptor)
        except OSError:  # the next file to be opened would take its number, and get XLA's logs
            _point_at_null(descriptor)
    stdout = _Guarded(sys.stdout or os.fdopen(1, "w", closefd=False))
    stderr = _Guarded(sys.stderr or os.fdopen(2, "w", closefd=False))
    with (
        contextlib.redirect_stdout(cast(TextIO, stdout)),
        contextlib.redirect_stderr(cast(TextIO, stderr)),
    ):
        try:
            yield
        finally:
            stdout.flush()
            stderr.flush()
    if stdout.failure and not isinstance(stdout.failure, BrokenPipeError):
        raise DtjaxError(
            f"cannot write to standard output ({stdout.failure.strerror}); send it elsewhere"
        )


def _point_at_null(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
