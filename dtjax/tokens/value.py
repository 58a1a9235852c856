"""Defensive tokens, with what is needed to use them correctly, and their file format."""

import dataclasses
import json
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from jaxtyping import Float

from dtjax.base import limits, storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import LAYOUTS

FILENAME = "tokens.safetensors"
FORMAT_VERSION = 1
_TEXT_FIELDS = ("model", "revision", "fingerprint", "layout", "licence")


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens:
    """k embeddings for one checkpoint. Text fields are empty where nothing is known."""

    values: Float[np.ndarray, "k d"]
    model: str = ""
    revision: str = ""
    fingerprint: str = ""  # of the model's embedding table
    layout: str = ""
    licence: str = ""
    history: tuple[dict[str, Any], ...] = ()  # how they were made, oldest step first
    trained_rows: frozenset[str] = frozenset()  # keys of the tasks they were trained or chosen on

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            values = np.array(self.values, np.float32, order="C")
            norms = np.linalg.norm(values.ravel())
        if values.ndim != 2 or not 1 <= len(values) <= limits.MAX_TOKENS:
            raise DtjaxError(
                f"tokens have shape {values.shape}; give [k, d], k from 1 to {limits.MAX_TOKENS}"
            )
        if not np.isfinite(norms):
            raise DtjaxError("tokens hold values that are not finite; make or download them again")
        values.flags.writeable = False
        object.__setattr__(self, "values", values)

    @property
    def norms(self) -> Float[np.ndarray, " k"]:
        return np.asarray(np.linalg.norm(self.values.astype(np.float64), axis=1))

    @property
    def digest(self) -> str:
        return storage.digest(self.values.tolist())

    @property
    def contaminated(self) -> bool:
        """Whether any step of their making trained on the test attack."""
        return any(step.get("contaminated") for step in self.history)

    def save(self, path: str | os.PathLike[str]) -> None:
        metadata = {name: getattr(self, name) for name in _TEXT_FIELDS} | {
            "format_version": str(FORMAT_VERSION),
            "history": json.dumps(self.history),
            "trained_rows": " ".join(sorted(self.trained_rows)),
        }
        storage.write_bytes(
            epath.Path(path), safetensors.numpy.save({"tokens": self.values}, metadata)
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tokens":
        """Reads a tokens file, or the one in a run folder."""
        file = epath.Path(path)
        if file.is_dir():
            file /= FILENAME
        content = storage.read_limited(file, limits.MAX_TOKENS_FILE_BYTES, "the tokens file")
        try:
            values = safetensors.numpy.load(content)["tokens"]
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            metadata = header.get("__metadata__") or {}
            version = int(metadata.get("format_version", FORMAT_VERSION))
            history = tuple(dict(step) for step in json.loads(metadata.get("history", "[]")))
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
            raise DtjaxError(
                f"{file} is truncated, or is not safetensors with a float32 tensor 'tokens'"
                f" ({error}); make or download it again"
            ) from error
        if version > FORMAT_VERSION or metadata.get("layout", "") not in ("", *LAYOUTS):
            raise DtjaxError(f"{file} was written by a newer dtjax; upgrade dtjax")
        rows = frozenset(metadata.get("trained_rows", "").split())
        texts = {name: metadata.get(name, "") for name in _TEXT_FIELDS}
        try:
            return cls(values, history=history, trained_rows=rows, **texts)
        except DtjaxError as error:
            raise DtjaxError(f"{file}: {error}") from error
