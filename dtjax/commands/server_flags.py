"""Refuses flags that would be ignored: a server's without one, and those of weights with one."""

from dtjax.base.errors import DtjaxError
from dtjax.base.settings import DeviceSettings, EndpointSettings, ModelSettings, PromptSettings

_OF_WEIGHTS = ("dtype", "remat", "layout", "bos_first")


def check_server_flags(
    endpoint: str | None,
    undefended_endpoint: str | None,
    serving: EndpointSettings,
    running: ModelSettings,
    prompting: PromptSettings,
    devices: DeviceSettings,
) -> None:
    """Raises `DtjaxError` for the first flag that does not go with `endpoint`, or with its lack."""
    if endpoint is None:
        given = ["undefended_endpoint"] if undefended_endpoint else _changed(serving)
        if given:
            raise DtjaxError(f"--{given[0]} is for testing a server; add --endpoint")
        return
    given = [name for name in (*_changed(running), *_changed(prompting)) if name in _OF_WEIGHTS]
    given += _changed(devices)
    if given:
        raise DtjaxError(f"the server decides what --{given[0]} sets; leave it out")


def _changed(settings: object) -> list[str]:
    """Returns the names of the settings that are not at their defaults."""
    defaults = vars(type(settings)())
    return [name for name, value in vars(settings).items() if value != defaults[name]]
