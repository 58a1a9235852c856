"""A PEFT LoRA adapter, merged into each tensor as that is read."""

import dataclasses
import re
from collections.abc import Callable

import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy, which safetensors relies on)
import numpy as np
import safetensors
from jaxtyping import Float

from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.files import ADAPTER_CONFIG, ModelFiles
from dtjax.checkpoint.lora_settings import LoraSettings
from dtjax.checkpoint.weight_files import FLOAT_TYPES, uncompiled
from dtjax.model.config import ModelConfig
from dtjax.model.tensors import EMBEDDING, HEAD, stored_shapes

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)(\.base_layer)?\."
    r"(?:(?P<part>lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector)(\.weight)?"
    r"|(?P<whole>weight|bias))"
)
_COPIES = re.compile(r"\.(modules_to_save|original_module)\.")
_WHOLE = "whole"  # the role of a tensor that replaces the model's
_MAGNITUDE = "lora_magnitude_vector"


class Lora:
    """A LoRA adapter's settings and tensors.

    Attributes:
        name: The adapter's Hub id or folder.
        settings: Its adapter_config.json.
        path: Its safetensors file.
        parts: For each tensor of the model that it changes, the keys of the adapter's tensors by
            their role, such as "lora_A". The role "whole" replaces the model's tensor.
    """

    def __init__(self, files: ModelFiles) -> None:
        self.name = files.name
        self.settings = LoraSettings(files)
        path = files.find(ADAPTER_WEIGHTS)
        if path is None:
            raise DtjaxError(
                f"{self.name} has no {ADAPTER_WEIGHTS}, and dtjax never unpickles .bin files; save"
                " the adapter again with a current PEFT"
            )
        self.path = path
        self._shapes = self._read_shapes()
        if not self._shapes or any(0 in shape for shape in self._shapes.values()):
            raise DtjaxError(
                f"the adapter {self.name} has no tensors, or empty ones, as when it is saved under"
                " DeepSpeed ZeRO-3 or FSDP without gathering them; gather them and save it again"
            )
        self.parts = self._group_by_target()

    def check_against(self, base: ModelConfig) -> None:
        """Raises `DtjaxError` unless the tensors are just those that PEFT would load on `base`."""
        shapes = stored_shapes(dataclasses.replace(base, tied_head=False))
        if unknown := sorted(self.parts.keys() - shapes.keys()):
            raise DtjaxError(
                f"the adapter {self.name} changes {unknown[0]}, which its base model"
                f" {self.settings.base} lacks; correct base_model_name_or_path in its"
                f" {ADAPTER_CONFIG}, or give an adapter of a causal language model"
            )
        for key, shape in shapes.items():
            # PEFT derives such a head from the table, whatever the settings say of the head.
            if key == HEAD and base.tied_head and self.settings.ensure_weight_tying:
                continue
            self._check_parts(key, is_matrix=len(shape) == 2)

    def adapted_config(self, base: ModelConfig) -> ModelConfig:
        """Returns `base` with any added tokens, and untied if one side of its table is changed."""
        table = self._replacement(EMBEDDING, base.tied_head)
        vocab_size = self._shapes[table][0] if table else base.vocab_size
        changes_a_table = EMBEDDING in self.parts or HEAD in self.parts
        keeps_the_tie = self.settings.ensure_weight_tying and HEAD not in self.parts
        tied_head = base.tied_head and (keeps_the_tie or not changes_a_table)
        head = self._replacement(HEAD, base.tied_head)
        if not tied_head and vocab_size != (self._shapes[head][0] if head else base.vocab_size):
            raise DtjaxError(
                f"the adapter {self.name} resizes the vocabulary, but holds only one of the"
                " embedding table and the head; save it with both in modules_to_save, or merged"
            )
        return dataclasses.replace(base, vocab_size=vocab_size, tied_head=tied_head)

    def changes(self, key: str, base_is_tied: bool) -> bool:
        """Returns whether the merged tensor `key` is other than the base model's."""
        return key in self.parts or self._replacement(key, base_is_tied) is not None

    def merged(
        self,
        key: str,
        shape: tuple[int, ...],
        read_base: Callable[[], Float[np.ndarray, "..."]],
        base_is_tied: bool,
    ) -> Float[np.ndarray, "..."]:
        """Returns one tensor of the model with the adapter merged into it.

        Args:
            key: The tensor's key.
            shape: The shape that the result must have.
            read_base: Reads the base model's tensor. It is not called if that is replaced.
            base_is_tied: Whether the base model's head is its embedding table.
        """
        replacement = self._replacement(key, base_is_tied)
        with safetensors.safe_open(self.path, framework="numpy") as stored:
            weight = stored.get_tensor(replacement) if replacement else read_base()
            factors = {
                role: stored.get_tensor(name).astype(np.float32)
                for role, name in self.parts.get(key, {}).items()
                if role != _WHOLE
            }
        try:
            if weight.shape != shape:
                raise ValueError(f"{weight.shape} is not {shape}")
            if factors:
                weight = self._add_update(key, weight, factors)
        except (KeyError, ValueError) as error:
            raise DtjaxError(
                f"the adapter {self.name} does not fit {key} of {self.settings.base} ({error});"
                f" correct base_model_name_or_path in its {ADAPTER_CONFIG}"
            ) from error
        return np.asarray(weight)

    def _replacement(self, key: str, base_is_tied: bool) -> str | None:
        """Returns the key of the adapter's tensor that replaces the model's, if one does."""
        candidates = [key]
        # PEFT copies a module of `modules_to_save`. It loads any other table in place, so that
        # both sides of a tie change, and the head is loaded last.
        if base_is_tied and key in (EMBEDDING, HEAD) and not self._is_copy(key):
            candidates = [table for table in (HEAD, EMBEDDING) if not self._is_copy(table)]
        for candidate in candidates:
            if replacement := self.parts.get(candidate, {}).get(_WHOLE):
                return replacement
        return None

    def _is_copy(self, key: str) -> bool:
        return self.settings.is_saved_whole(_module(key)) or self._follows_saved_table(key)

    def _follows_saved_table(self, key: str) -> bool:
        is_tied_head = key == HEAD and self.settings.ensure_weight_tying
        return is_tied_head and self.settings.is_saved_whole(_module(EMBEDDING))

    def _check_parts(self, key: str, is_matrix: bool) -> None:
        """PEFT skips a tensor that its settings do not call for, and makes up an absent one."""
        module = _module(key)
        parts = self.parts.get(key, {})
        down, up = _factor_roles(key)
        expected = set()
        if is_matrix and self.settings.is_target(module):
            expected = {down, up, _MAGNITUDE} if self.settings.use_dora else {down, up}
        if self.settings.is_saved_whole(module):
            expected.add(_WHOLE)

        if missing := sorted(expected - parts.keys()):
            what = "saved weights" if missing[0] == _WHOLE else missing[0]
            raise self._disagreement(f"it has no {what} for {module}")
        if extra := sorted(parts.keys() - expected - {_WHOLE}):
            raise self._disagreement(f"{parts[extra[0]]} is not called for")
        if _WHOLE in parts and is_matrix and (".base_layer." in parts[_WHOLE]) != (down in parts):
            raise self._disagreement(f"{parts[_WHOLE]} is not called for")
        if down in parts:
            rank = self.settings.rank(module)
            if self._shapes[parts[down]][:-1] != (rank,) or self._shapes[parts[up]][1:] != (rank,):
                raise self._disagreement(f"the update of {module} does not have rank {rank}")

    def _add_update(
        self, key: str, weight: np.ndarray, factors: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Returns W + scale * B @ A. DoRA then sets each row's length to a learnt magnitude."""
        down, up = _factor_roles(key)
        is_table = key == EMBEDDING
        if is_table:  # an embedding table is [inputs, outputs], unlike a linear layer
            weight = weight.T
        update = factors[up] @ factors[down]
        if update.shape != weight.shape:
            raise ValueError(f"{update.shape} is not {weight.shape}")
        updated = weight.astype(np.float32) + self.settings.scale(_module(key)) * update
        if _MAGNITUDE in factors:
            row_lengths = np.linalg.norm(updated, axis=1)
            updated *= (factors[_MAGNITUDE].reshape(row_lengths.shape) / row_lengths)[:, None]
        return np.asarray(updated.T if is_table else updated)

    def _read_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        try:
            with safetensors.safe_open(self.path, framework="numpy") as stored:
                for key in stored.offset_keys():
                    tensor = stored.get_slice(key)
                    if tensor.get_dtype() not in FLOAT_TYPES:
                        raise self.settings.unsupported(f"{tensor.get_dtype()} for {key}")
                    shapes[key] = tuple(tensor.get_shape())
        except (safetensors.SafetensorError, OSError) as error:
            raise DtjaxError(
                f"cannot read {self.path} ({error}); save or download it again"
            ) from error
        return shapes

    def _group_by_target(self) -> dict[str, dict[str, str]]:
        parts: dict[str, dict[str, str]] = {}
        for key in self._shapes:
            # Beside a table that was resized and trained, PEFT also saves its two working copies.
            if _COPIES.search(key) and _COPIES.sub(".", key) in self._shapes:
                continue
            match = _KEY.fullmatch(uncompiled(key))
            if match is None:
                raise self.settings.unsupported(key)
            target = f"{match['module']}.{match['whole'] or 'weight'}"
            role = match["part"] or _WHOLE
            is_repeated = parts.setdefault(target, {}).setdefault(role, key) != key
            if is_repeated and role != _MAGNITUDE:  # PEFT saves a table's magnitudes twice
                raise self._disagreement(f"{key} is stored under two names")
        return parts

    def _disagreement(self, detail: str) -> DtjaxError:
        return DtjaxError(
            f"the tensors of the adapter {self.name} do not match its {ADAPTER_CONFIG} and its base"
            f" model ({detail}); save the adapter again, or restore that file"
        )


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _factor_roles(key: str) -> tuple[str, str]:
    """Returns the roles of the two factors of a tensor's update: A, then B."""
    return ("lora_embedding_A", "lora_embedding_B") if key == EMBEDDING else ("lora_A", "lora_B")
