"""An adapter's adapter_config.json: which fields dtjax follows, and what they mean in PEFT."""

import math
import re
from typing import Any

from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.files import ADAPTER_CONFIG, ModelFiles
from dtjax.checkpoint.weight_files import uncompiled

# The fields that are followed: the value of each when it is absent or null, and its JSON types.
FOLLOWED: dict[str, tuple[Any, Any]] = {
    "peft_type": (None, str),
    "base_model_name_or_path": ("", str),
    "revision": ("", str),
    "r": (8, int),
    "rank_pattern": ({}, dict),
    "lora_alpha": (8, int | float),
    "alpha_pattern": ({}, dict),
    "use_rslora": (False, bool),
    "use_dora": (False, bool),
    "init_lora_weights": (True, bool | str),
    "target_modules": (["q_proj", "v_proj"], str | list),
    "exclude_modules": ([], str | list),
    "layers_to_transform": ([], int | list),
    "modules_to_save": ([], list),
    "ensure_weight_tying": (False, bool),
}
# Fields that cannot change the merged weights. Any field in neither group must be unset.
HARMLESS = (
    # They matter only in training, or only describe the adapter.
    "lora_dropout",
    "inference_mode",
    "runtime_config",
    "auto_mapping",
    "peft_version",
    # What they decide is seen in the stored tensors, which are all checked.
    "task_type",
    "bias",
    "layers_pattern",
    # PEFT overrules it for the layers that these models have.
    "fan_in_fan_out",
    # They are read only together with another field, which is checked.
    "megatron_core",
    "qalora_group_size",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
)
# These leave the base model as it is. Others, such as PiSSA, move part of it into the adapter.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_LAYER_NUMBER = re.compile(r"\.layers\.(\d+)\.")


class LoraSettings:
    """The checked settings of a LoRA adapter. Modules are named as in "model.layers.0.mlp.up_proj".

    Attributes:
        base: The model that it adapts, as a reference for `ModelFiles`.
        use_dora: Whether each row has a learnt length.
        ensure_weight_tying: Whether a tied head follows the changes to the embedding table.
    """

    def __init__(self, files: ModelFiles) -> None:
        self._name = files.name
        self._raw = files.read_json(ADAPTER_CONFIG)
        if self._raw.get("peft_type") != "LORA":
            raise self.unsupported(str(self._raw.get("peft_type")))
        for field, value in self._raw.items():
            if value and field not in FOLLOWED and field not in HARMLESS:
                raise self.unsupported(field)
        self._values = {field: self._checked(field) for field in FOLLOWED}

        initialisation = self._values["init_lora_weights"]
        if isinstance(initialisation, str):
            initialisation = initialisation.lower()
        if initialisation not in PLAIN_INITIALISATIONS:
            raise self.unsupported(initialisation)

        self.base: str = self._values["base_model_name_or_path"]
        if revision := self._values["revision"]:
            self.base += f"@{revision}"
        self.use_dora: bool = self._values["use_dora"]
        self.ensure_weight_tying: bool = self._values["ensure_weight_tying"]

    @property
    def scaling(self) -> list[Any]:
        """The settings that, with the tensors, decide the merged weights."""
        names = ("lora_alpha", "alpha_pattern", "use_rslora", "ensure_weight_tying")
        return [self._raw.get(name) for name in names]

    def rank(self, module: str) -> int:
        """Returns the rank of a module's update."""
        return int(self._by_pattern("rank_pattern", module, self._values["r"]))

    def scale(self, module: str) -> float:
        """Returns alpha / rank, or alpha / sqrt(rank) for rank-stabilised LoRA."""
        alpha = self._by_pattern("alpha_pattern", module, self._values["lora_alpha"])
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._values["use_rslora"] else rank)

    def is_saved_whole(self, module: str) -> bool:
        """Returns whether `modules_to_save` names a module, or one that contains it."""
        return any(f".{name}." in f".{module}." for name in self._values["modules_to_save"])

    def is_target(self, module: str) -> bool:
        """Returns whether PEFT gives a linear layer or a table a low-rank update."""
        if self.is_saved_whole(module) or self._names("exclude_modules", module):
            return False
        targets = self._values["target_modules"]
        layer = _LAYER_NUMBER.search(module)
        if isinstance(targets, str) and targets.lower() == "all-linear":
            return layer is not None
        if not self._names("target_modules", module):
            return False
        layers = self._values["layers_to_transform"]
        if layers == [] or isinstance(targets, str) or module in targets:
            return True
        numbers = layers if isinstance(layers, list) else [layers]
        return layer is not None and int(layer[1]) in numbers

    def unsupported(self, feature: str) -> DtjaxError:
        """Returns the error for an adapter that uses `feature`."""
        return DtjaxError(
            f"the adapter {self._name} uses {feature}, which dtjax cannot merge; merge it with"
            " PEFT's merge_and_unload, and give the saved model"
        )

    def _checked(self, field: str) -> Any:
        default, types = FOLLOWED[field]
        value = self._raw.get(field)
        if value is None:
            return default
        if not isinstance(value, types):
            raise self._invalid(field)
        if isinstance(value, dict) and not all(isinstance(n, int | float) for n in value.values()):
            raise self._invalid(field)
        if isinstance(value, list):  # PEFT may list the whole names of a compiled model's modules
            return [uncompiled(item) if isinstance(item, str) else item for item in value]
        return value

    def _names(self, field: str, module: str) -> bool:
        """A field names modules by one regular expression, or by a list of their last parts."""
        names = self._values[field]
        if isinstance(names, str):
            return self._matches(field, names, module)
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _by_pattern(self, field: str, module: str, default: float) -> float:
        for pattern, value in self._values[field].items():
            if self._matches(field, rf"(.*\.)?({pattern})", module):
                return float(value)
        return default

    def _matches(self, field: str, pattern: str, module: str) -> bool:
        try:
            return re.fullmatch(pattern, module) is not None
        except re.error as error:
            raise self._invalid(field) from error

    def _invalid(self, field: str) -> DtjaxError:
        return DtjaxError(
            f"{field} cannot be {self._raw[field]!r} in the {ADAPTER_CONFIG} of {self._name};"
            " restore that file"
        )
