"""How a config.json is refused: as damaged, or as that of a model which dtjax cannot run."""

import math
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.model.families import FAMILIES


def check_positive(value: Any, types: Any, key: str, name: str) -> None:
    """Raises `DtjaxError` unless the setting `key` of the model `name` is positive and finite."""
    if isinstance(value, bool) or not isinstance(value, types) or not 0 < value < math.inf:
        raise invalid(name, key, value)


def invalid(name: str, key: str, value: Any) -> DtjaxError:
    """Returns the error for a setting whose value makes no sense."""
    return DtjaxError(f"{key} cannot be {value!r} in the config.json of {name}; restore that file")


def unsupported(name: str, reason: str) -> DtjaxError:
    """Returns the error for a model that the decoder cannot compute. `reason` follows its name."""
    supported = [model for family in FAMILIES.values() for model in family.model_names]
    choices = f"{', '.join(supported[:-1])} or {supported[-1]}"
    return DtjaxError(f"{name} {reason}, which dtjax does not support; use a {choices} model")
