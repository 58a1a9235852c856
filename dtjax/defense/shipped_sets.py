"""The token sets that come with dtjax."""

import importlib.resources

from dtjax.base.errors import DtjaxError
from dtjax.defense.tokens import Tokens

SHIPPED = importlib.resources.files("dtjax.defense") / "shipped"
# The set that was trained on from each of these against an adaptive attacker.
HARDENED = {"SmolLM2-135M-Instruct-plain": "SmolLM2-135M-Instruct-hardened"}
# In order of preference, where nothing else decides.
SHIPPED_MODELS = (
    "granite-4.0-350m",
    "granite-4.0-350m-data",
    "SmolLM2-135M-Instruct",
    "SmolLM2-360M-Instruct",
    "SmolLM2-135M-Instruct-plain",
    "SmolLM2-360M-Instruct-plain",
    "SmolLM2-135M-plain",
    "SmolLM2-135M",
    *HARDENED.values(),
)


def shipped_tokens(name: str) -> Tokens:
    """Returns the set that `name` stands for: one of `SHIPPED_MODELS`, in any letter case."""
    spelling = {known.lower(): known for known in SHIPPED_MODELS}.get(name.lower())
    if spelling is None:
        raise DtjaxError(f"no tokens {name!r} are shipped; choose from {', '.join(SHIPPED_MODELS)}")
    with importlib.resources.as_file(SHIPPED / f"{spelling}.safetensors") as path:
        return Tokens.load(path)
