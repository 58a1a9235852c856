"""The `dtjax` command."""

import contextlib
import os
import sys
from collections.abc import Sequence

import dtjax
from dtjax.base.errors import DtjaxError
from dtjax.base.streams import guarded_streams
from dtjax.base.text import printable
from dtjax.cli import flags
from dtjax.cli.commands import COMMANDS

# Exit statuses.
DONE = 0
USER_ERROR = 2
MISSED = 3  # finished, but the verdict is not a pass
INTERRUPTED = 130

_USAGE = """\
usage: dtjax COMMAND [flags]

Moves DefensiveTokens to another checkpoint, tunes them and proves the result.

{commands}

`dtjax COMMAND --help` lists a command's flags.
Exit status: 0 done; 2 bad input; 3 finished, but missed its goal or the usefulness guard."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line, by default that of the process, and returns its exit status."""
    # Only tokenizers come from transformers, so its notice that PyTorch is absent is noise.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # hides the allocator's dump of its pools
    try:
        with guarded_streams():
            return _run(*(sys.argv[1:] if arguments is None else arguments))
    except DtjaxError as error:
        _complain(str(error))
        return USER_ERROR
    except KeyboardInterrupt:
        _complain("interrupted; the same command resumes")
        return INTERRUPTED


def _complain(message: str) -> None:
    with contextlib.suppress(DtjaxError), guarded_streams():
        print(printable(f"dtjax: {message}"), file=sys.stderr)


def _run(name: str = "--help", *arguments: str) -> int:
    if name in ("--help", "-h", "help"):
        summaries = [f"  {key:<10}{command.summary}" for key, command in COMMANDS.items()]
        print(_USAGE.format(commands="\n".join(summaries)))
        return DONE
    if name == "--version":
        print(f"dtjax {dtjax.__version__}")
        return DONE
    if name not in COMMANDS:
        raise DtjaxError(f"there is no command {name!r}; start with one of {', '.join(COMMANDS)}")
    keywords = flags.parse(name, arguments)
    if keywords is None:
        print(f"usage: dtjax {name} [flags]\n\n{COMMANDS[name].summary}\n\n{flags.flag_help(name)}")
        return DONE
    is_dry_run = "command" in keywords
    from dtjax.base import progress  # imported late, because rich and JAX would slow --help

    with progress.heartbeat():
        run_command = getattr(dtjax, "run_dry_run" if is_dry_run else f"run_{name}")
        result = run_command(**keywords)

    from dtjax.report import terminal
    from dtjax.runtime import hosts

    if hosts.is_leader():
        terminal.show(result)
    return DONE if getattr(result, "passed", True) else MISSED
