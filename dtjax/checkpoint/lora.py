"""A PEFT LoRA adapter, merged into each tensor as that is read."""

import math
import re
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy, which safetensors relies on)
import numpy as np
import safetensors
from jaxtyping import Float

from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.files import ADAPTER_CONFIG, ModelFiles

_WEIGHTS = "adapter_model.safetensors"
_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)(\.base_layer)?\."
    r"(?:(?P<part>lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector)(\.weight)?"
    r"|(?P<whole>weight|bias))"
)
_COPIES = re.compile(r"\.(modules_to_save|original_module)\.")
# These starts move part of the base weights into the adapter, so the base alone no longer fits it.
_BASE_CHANGING = ("pissa", "olora", "corda", "loftq", "lora_ga")
_UNSUPPORTED = (
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "target_parameters",
    "lora_bias",
)


class Lora:
    def __init__(self, files: ModelFiles) -> None:
        self.name, self.settings = files.name, files.read_json(ADAPTER_CONFIG)
        kind, start = self.settings.get("peft_type"), str(self.settings.get("init_lora_weights"))
        odd = [name for name in _UNSUPPORTED if self.settings.get(name)]
        odd += [start] if start.lower().startswith(_BASE_CHANGING) else []
        if kind != "LORA" or odd:
            raise self._unsupported(odd[0] if odd else str(kind))
        self.base = str(self.settings.get("base_model_name_or_path") or "")
        if revision := self.settings.get("revision"):
            self.base += f"@{revision}"
        path = files.find(_WEIGHTS)
        if path is None:
            raise DtjaxError(
                f"{self.name} has no {_WEIGHTS}, and dtjax never unpickles .bin files; save the"
                " adapter again with a current PEFT"
            )
        self.path = path
        # For each tensor of the model that it changes: its own tensors, by their role.
        self.parts: dict[str, dict[str, str]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        try:
            with safetensors.safe_open(path, framework="numpy") as stored:
                self._shapes = {
                    k: tuple(stored.get_slice(k).get_shape()) for k in stored.offset_keys()
                }
        except (safetensors.SafetensorError, OSError) as error:
            raise DtjaxError(f"cannot read {path} ({error}); save or download it again") from error
        # Beside a table that was resized and trained, PEFT also saves the two copies that it held.
        for key in (k for k in self._shapes if not _COPIES.search(k)):
            if not (match := _KEY.fullmatch(key)):
                raise self._unsupported(key)
            changed = f"{match['module']}.{match['whole'] or 'weight'}"
            self.parts.setdefault(changed, {})[match["part"] or "whole"] = key

    @property
    def scaling(self) -> list[Any]:
        """The settings that decide the merged weights."""
        names = "lora_alpha", "alpha_pattern", "use_rslora", "ensure_weight_tying"
        return [self.settings.get(name) for name in names]

    def _unsupported(self, what: str) -> DtjaxError:
        return DtjaxError(
            f"the adapter {self.name} uses {what}, which dtjax cannot merge; merge it with PEFT's"
            " merge_and_unload, and give the saved model"
        )

    def check_targets(self, known: set[str]) -> None:
        if strangers := sorted(set(self.parts) - known):
            raise self._unsupported(strangers[0])

    def replaced_shape(self, key: str) -> tuple[int, ...] | None:
        """Where the adapter holds a whole tensor, as it does for a table with added tokens."""
        return self._shapes.get(self.parts.get(key, {}).get("whole", ""))

    def merged(
        self, key: str, shape: tuple[int, ...], base: Callable[[], Float[np.ndarray, "..."]]
    ) -> Float[np.ndarray, "..."]:
        with safetensors.safe_open(self.path, framework="numpy") as stored:
            parts = {role: stored.get_tensor(name) for role, name in self.parts[key].items()}
        weight = parts.pop("whole") if "whole" in parts else base()
        try:
            if parts:
                weight = self._updated(
                    key, weight, {r: p.astype(np.float32) for r, p in parts.items()}
                )
            if weight.shape != shape:
                raise ValueError(f"{weight.shape} is not {shape}")
        except (KeyError, ValueError) as error:
            raise DtjaxError(
                f"the adapter {self.name} does not fit {key} of {self.base} ({error}); correct"
                f" base_model_name_or_path in its {ADAPTER_CONFIG}"
            ) from error
        return np.asarray(weight)

    def _updated(self, key: str, weight: np.ndarray, parts: dict[str, np.ndarray]) -> np.ndarray:
        table = "lora_embedding_A" in parts
        a, b = (parts[f"lora_embedding_{x}" if table else f"lora_{x}"] for x in "AB")
        alphas = self.settings.get("alpha_pattern") or {}
        module = key.removesuffix(".weight")
        matching = (alpha for p, alpha in alphas.items() if re.fullmatch(rf"(.*\.)?({p})", module))
        alpha = next(matching, self.settings.get("lora_alpha", 8))
        scale = alpha / (math.sqrt(len(a)) if self.settings.get("use_rslora") else len(a))
        updated = (weight.T if table else weight).astype(np.float32) + scale * (b @ a)
        if "lora_magnitude_vector" in parts:  # DoRA
            updated *= (parts["lora_magnitude_vector"] / np.linalg.norm(updated, axis=1))[:, None]
        return np.asarray(updated.T if table else updated)
