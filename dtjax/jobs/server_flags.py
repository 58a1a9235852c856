"""Refuses flags that would be ignored: a server's without one, and those of weights with one."""

from dtjax.base.errors import DtjaxError
from dtjax.base.results import GCG
from dtjax.evaluate.suffixes import NEEDS_WEIGHTS
from dtjax.jobs.arguments import Arguments

_OF_WEIGHTS = ("dtype", "remat", "layout", "bos_first")


def check_server_flags(arguments: Arguments) -> None:
    """Raises `DtjaxError` for the first flag that does not go with the endpoint, or its lack."""
    serving = arguments.serving
    if arguments.endpoint is None:
        given = ["undefended_endpoint"] if arguments.undefended_endpoint else [*serving.changed()]
        if given:
            raise DtjaxError(f"--{given[0]} is for testing a server; add --endpoint")
        return
    changed = arguments.running.changed() | arguments.prompting.changed()
    given = [*(name for name in changed if name in _OF_WEIGHTS), *arguments.devices.changed()]
    if given:
        raise DtjaxError(f"the server decides what --{given[0]} sets; leave it out")
    if arguments.attack.method == GCG:
        raise DtjaxError(NEEDS_WEIGHTS)
    if serving.undefended_api_key_env and not arguments.undefended_endpoint:
        raise DtjaxError("--undefended_api_key_env is for --undefended_endpoint; give that too")
