"""What a config.json says about rotary position embeddings (RoPE).

transformers 4 writes `rope_theta`, and `rope_scaling` with a `type`. transformers 5 writes
`rope_parameters` with a `rope_type`.
"""

import dataclasses
from typing import Any

from dtjax.model.config_errors import check_positive, invalid, unsupported
from dtjax.model.families import FULL_ATTENTION, SLIDING_ATTENTION, Family


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's stretching of the long rotary wavelengths, under config.json's names."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """The stretching of all rotary wavelengths by one factor."""

    factor: float


def rope_fields(settings: dict[str, Any], family: Family, name: str) -> dict[str, Any]:
    """Returns the fields of `ModelConfig` that describe RoPE.

    Args:
        settings: The content of config.json, with the family's defaults filled in.
        family: The model's architecture.
        name: The model's name, for messages.
    """
    if family.rope_switch and (switch := settings[family.rope_switch]) != "rope":
        if switch not in (None, "nope"):
            raise unsupported(name, f"has the {family.rope_switch} {switch!r}")
        return {"rope_theta": None, "rope_scaling": None}

    fields: dict[str, Any] = {}
    if family.local_rope_setting:
        rope, local_rope = _ropes_by_layer_type(settings, name)
        _checked_kind(local_rope, ("default",), settings, name)
        fields["local_rope_theta"] = _theta(local_rope, settings[family.local_rope_setting], name)
    else:
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}

    kind = _checked_kind(rope, family.rope_kinds, settings, name)
    fields["rope_theta"] = _theta(rope, settings[family.config_fields["rope_theta"]], name)
    fields["rope_scaling"] = None
    if kind == "llama3":
        fields["rope_scaling"] = _llama3_scaling(rope, settings, name)
    elif kind == "linear":
        check_positive(rope["factor"], int | float, "factor", name)
        fields["rope_scaling"] = LinearScaling(rope["factor"])
    return fields


def _ropes_by_layer_type(
    settings: dict[str, Any], name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the RoPE settings of the layers without a window, and of those with one."""
    layer_types = (FULL_ATTENTION, SLIDING_ATTENTION)
    stated = settings.get("rope_parameters") or {}
    if not isinstance(stated, dict) or not all(
        kind in layer_types and isinstance(rope, dict | None) for kind, rope in stated.items()
    ):
        raise unsupported(name, f"has the rope_parameters {stated!r}")
    scaling = settings.get("rope_scaling") or {}
    if not isinstance(scaling, dict):
        raise invalid(name, "rope_scaling", scaling)
    full, local = (stated.get(kind) or {"rope_type": "default"} for kind in layer_types)
    return full | scaling, local


def _checked_kind(rope: Any, kinds: tuple[str, ...], settings: dict[str, Any], name: str) -> str:
    """Returns the kind of a RoPE, which must be one of `kinds` and turn whole heads."""
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise unsupported(name, f"has the rope_parameters {rope!r}")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in kinds:
        raise unsupported(name, f"uses {kind!r} RoPE")
    if (settings | rope).get("partial_rotary_factor") not in (None, 1):
        raise unsupported(name, "sets partial_rotary_factor")
    return str(kind)


def _theta(rope: dict[str, Any], default: Any, name: str) -> float:
    theta = rope.get("rope_theta", default)
    check_positive(theta, int | float, "rope_theta", name)
    return float(theta)


def _llama3_scaling(rope: dict[str, Any], settings: dict[str, Any], name: str) -> Llama3Scaling:
    # As in transformers, this length may stand outside the RoPE's settings, where it wins.
    length_key = "original_max_position_embeddings"
    length = rope.get(length_key, settings["max_position_embeddings"])
    stated = rope | {length_key: settings.get(length_key, length)}
    values = {field.name: stated[field.name] for field in dataclasses.fields(Llama3Scaling)}
    for key, value in values.items():
        check_positive(value, int | float, key, name)
    scaling = Llama3Scaling(**values)
    if scaling.high_freq_factor < scaling.low_freq_factor:
        raise invalid(name, "high_freq_factor", scaling.high_freq_factor)
    return scaling
