"""The `dtjax` command."""

import os
import sys
from collections.abc import Sequence

import dtjax
from dtjax.base.errors import DtjaxError
from dtjax.cli import flags
from dtjax.cli.commands import COMMANDS

DONE, USER_ERROR, MISSED, INTERRUPTED = 0, 2, 3, 130

_USAGE = """\
usage: dtjax COMMAND [flags]

Moves DefensiveTokens to another checkpoint, tunes them and proves the result.

{commands}

`dtjax COMMAND --help` lists a command's flags.
Exit status: 0 done; 2 bad input; 3 finished, but missed its goal or the usefulness guard."""


def main(arguments: Sequence[str] | None = None) -> int:
    # Only tokenizers come from transformers, so its notice that PyTorch is absent is noise.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # hides the allocator's dump of its pools
    try:
        return _run(*(sys.argv[1:] if arguments is None else arguments))
    except DtjaxError as error:
        print(f"dtjax: {error}", file=sys.stderr)
        return USER_ERROR
    except KeyboardInterrupt:
        print("dtjax: interrupted; the same command resumes", file=sys.stderr)
        return INTERRUPTED


def _run(name: str = "--help", *arguments: str) -> int:
    if name in ("--help", "-h", "help"):
        print(
            _USAGE.format(commands="\n".join(f"  {n:<10}{c.summary}" for n, c in COMMANDS.items()))
        )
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
    result = getattr(dtjax, "run_dry_run" if "command" in keywords else f"run_{name}")(**keywords)
    from dtjax.report import terminal
    from dtjax.runtime import hosts  # JAX and rich would slow --help

    if hosts.is_leader():
        terminal.show(result)
    return DONE if getattr(result, "passed", True) else MISSED
