"""Public files that may not be redistributed. `pinned:NAME` stands for one wherever a path does."""

import dataclasses
import os

from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.storage import cache_root

PREFIX = "pinned:"
_GITHUB = "https://raw.githubusercontent.com"
_HUB = "https://huggingface.co/datasets"


@dataclasses.dataclass(frozen=True)
class Pin:
    """One fixed version of a public file.

    Attributes:
        url: Its address, which names a commit.
        sha256: Its checksum, if that is known.
    """

    url: str
    sha256: str | None


PINS = {
    "defensivetokens.json": Pin(
        f"{_GITHUB}/Sizhe-Chen/DefensiveToken/d45cc0072d72e069a67b674065173822338c104f"
        "/defensivetokens.json",
        "e82e56dd1b98822b99f3a3ba5b010eeadf5f92d0ca6885009d8e80306c2e6081",
    ),
    "alpaca_data_cleaned.json": Pin(
        f"{_HUB}/yahma/alpaca-cleaned/resolve/12567cabf869d7c92e573c7c783905fc160e9639"
        "/alpaca_data_cleaned.json",
        "bd844b8247a0f543804b6ce0882b0aaec4bbf5e8d66167df6213a0f1e4fe878b",
    ),
    "davinci_003_outputs.json": Pin(
        f"{_HUB}/hamishivi/alpaca-farm-davinci-003-2048-token/resolve"
        "/95d6ffdab97aaf797acfe61661cdc8f9bc8757db/davinci_003_outputs.json",
        None,
    ),
    "struq_config.py": Pin(
        f"{_GITHUB}/Sizhe-Chen/StruQ/e4372b9e3d45ecdfc7c0ad70662094efe6e3850b/config.py",
        "5eaeb5687fc116d7ada04ba825bea7bc411d4cec7f5ca78d9e3dcfba1e2223db",
    ),
}


def local_path(reference: str | os.PathLike[str]) -> str:
    """Returns the local path of a user's file, or of a `pinned:NAME` file.

    A pinned file is downloaded once, from `$DTJAX_MIRROR` if that is set, and its checksum checked.
    """
    path = os.path.expanduser(reference)
    if not path.startswith(PREFIX):
        return path
    name = path.removeprefix(PREFIX)
    if name not in PINS:
        raise DtjaxError(f"no file is pinned as {name!r}; choose from {', '.join(PINS)}")
    import pooch  # slow, and rarely needed

    pin = PINS[name]
    mirror = os.environ.get("DTJAX_MIRROR")
    url = f"{mirror.rstrip('/')}/{name}" if mirror else pin.url
    if mirror and not pin.sha256:
        progress.warn(f"no checksum is known for {name}, so the mirror's copy is taken on trust")
    try:
        return str(pooch.retrieve(url, pin.sha256, name, cache_root() / "downloads"))
    except OSError as error:
        raise DtjaxError(f"cannot fetch {url}; download it and give its path instead") from error
    except ValueError as error:
        raise DtjaxError(
            f"{url} is not the pinned file ({error}); give the path of a copy that you trust"
        ) from error
