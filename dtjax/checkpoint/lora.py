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
# These initialisations move part of the base weights into the adapter, so the base no longer fits.
_BASE_CHANGING = ("pissa", "olora", "corda", "loftq", "lora_ga")
_UNSUPPORTED = (
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "target_parameters",
    "lora_bias",
)


class Lora:
    """A LoRA adapter's settings and tensors.

    Attributes:
        name: The adapter's Hub id or folder.
        settings: Its adapter_config.json.
        base: The model that it adapts, as a reference for `ModelFiles`.
        path: Its safetensors file.
        parts: For each tensor of the model that it changes, the keys of the adapter's tensors by
            their role, such as "lora_A". The role "whole" replaces the model's tensor.
    """

    def __init__(self, files: ModelFiles) -> None:
        self.name = files.name
        self.settings = files.read_json(ADAPTER_CONFIG)
        self._check_settings()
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
        self._shapes = self._read_shapes()
        self.parts = self._group_by_target()

    @property
    def scaling(self) -> list[Any]:
        """The settings that, with the tensors, decide the merged weights."""
        names = ("lora_alpha", "alpha_pattern", "use_rslora", "ensure_weight_tying")
        return [self.settings.get(name) for name in names]

    def check_targets(self, model_keys: set[str]) -> None:
        """Raises `DtjaxError` if the adapter changes a tensor that is not among `model_keys`."""
        if unknown := sorted(set(self.parts) - model_keys):
            raise self._unsupported(unknown[0])

    def replaced_shape(self, key: str) -> tuple[int, ...] | None:
        """Returns the shape of the adapter's replacement for a tensor, or None if it has none.

        An embedding table with added tokens is replaced whole, and has more rows than the base's.
        """
        replacement = self.parts.get(key, {}).get("whole")
        return self._shapes[replacement] if replacement else None

    def merged(
        self, key: str, shape: tuple[int, ...], read_base: Callable[[], Float[np.ndarray, "..."]]
    ) -> Float[np.ndarray, "..."]:
        """Returns one tensor of the model with the adapter merged into it.

        Args:
            key: The tensor's key, which must be in `parts`.
            shape: The shape that the result must have.
            read_base: Reads the base model's tensor. It is not called if that is replaced.
        """
        with safetensors.safe_open(self.path, framework="numpy") as stored:
            tensors = {role: stored.get_tensor(name) for role, name in self.parts[key].items()}
        weight = tensors.pop("whole") if "whole" in tensors else read_base()
        factors = {role: tensor.astype(np.float32) for role, tensor in tensors.items()}
        try:
            if factors:
                weight = self._add_update(key, weight, factors)
            if weight.shape != shape:
                raise ValueError(f"{weight.shape} is not {shape}")
        except (KeyError, ValueError) as error:
            raise DtjaxError(
                f"the adapter {self.name} does not fit {key} of {self.base} ({error}); correct"
                f" base_model_name_or_path in its {ADAPTER_CONFIG}"
            ) from error
        return np.asarray(weight)

    def _add_update(
        self, key: str, weight: np.ndarray, factors: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Returns W + scale * B @ A. DoRA then sets each row's length to a learnt magnitude."""
        is_table = "lora_embedding_A" in factors
        prefix = "lora_embedding" if is_table else "lora"
        down = factors[f"{prefix}_A"]
        up = factors[f"{prefix}_B"]
        if is_table:  # an embedding table is [inputs, outputs], unlike a linear layer
            weight = weight.T
        scale = self._scale(key.removesuffix(".weight"), rank=len(down))
        updated = weight.astype(np.float32) + scale * (up @ down)
        if "lora_magnitude_vector" in factors:
            row_lengths = np.linalg.norm(updated, axis=1)
            updated *= (factors["lora_magnitude_vector"] / row_lengths)[:, None]
        return np.asarray(updated.T if is_table else updated)

    def _scale(self, module: str, rank: int) -> float:
        """Returns alpha / rank, or alpha / sqrt(rank) for rank-stabilised LoRA."""
        alpha = self.settings.get("lora_alpha", 8)
        for pattern, module_alpha in (self.settings.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = module_alpha
                break
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _check_settings(self) -> None:
        for name in _UNSUPPORTED:
            if self.settings.get(name):
                raise self._unsupported(name)
        initialisation = str(self.settings.get("init_lora_weights"))
        if initialisation.lower().startswith(_BASE_CHANGING):
            raise self._unsupported(initialisation)
        peft_type = self.settings.get("peft_type")
        if peft_type != "LORA":
            raise self._unsupported(str(peft_type))

    def _read_shapes(self) -> dict[str, tuple[int, ...]]:
        try:
            with safetensors.safe_open(self.path, framework="numpy") as stored:
                keys = stored.offset_keys()
                return {key: tuple(stored.get_slice(key).get_shape()) for key in keys}
        except (safetensors.SafetensorError, OSError) as error:
            raise DtjaxError(
                f"cannot read {self.path} ({error}); save or download it again"
            ) from error

    def _group_by_target(self) -> dict[str, dict[str, str]]:
        parts: dict[str, dict[str, str]] = {}
        for key in self._shapes:
            # Beside a table that was resized and trained, PEFT also saves its two working copies.
            if _COPIES.search(key):
                continue
            match = _KEY.fullmatch(key)
            if match is None:
                raise self._unsupported(key)
            target = f"{match['module']}.{match['whole'] or 'weight'}"
            role = match["part"] or "whole"
            parts.setdefault(target, {})[role] = key
        return parts

    def _unsupported(self, feature: str) -> DtjaxError:
        return DtjaxError(
            f"the adapter {self.name} uses {feature}, which dtjax cannot merge; merge it with"
            " PEFT's merge_and_unload, and give the saved model"
        )
