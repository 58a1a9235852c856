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
from dtjax.base.settings import LAYOUTS, PLACEMENTS, POLICIES

FILENAME = "tokens.safetensors"
# Version 2 has `prompt_template`, version 3 `trust` and version 4 `placement`.
FORMAT_VERSION = 4
_TEXT_FIELDS = ("model", "revision", "fingerprint", "layout", "licence", "prompt_template")


@dataclasses.dataclass(frozen=True, eq=False)
class Tokens:
    """Defensive tokens: k embeddings that go into a prompt, for one checkpoint.

    Text fields are empty where nothing is known.

    Attributes:
        values: The embeddings, kept as a read-only float32 copy.
        model: The model that they are for.
        revision: That model's revision on the Hub.
        fingerprint: A hash of that model's embedding table.
        layout: The prompt layout that they were trained in.
        licence: The licence that they, and all made from them, are under.
        history: How they were made, oldest step first.
        trained_rows: The keys and groups of the samples that they were trained or chosen on.
        prompt_template: The messages that they were trained on, as JSON. Empty means a system
            message with the instruction and a user message with the data.
        trust: What they were trained to take as data: `user` or `tools`, as in `--trust`.
        placement: Where they stand: `front` or `data`, as in `--placement`.
    """

    values: Float[np.ndarray, "k d"]
    model: str = ""
    revision: str = ""
    fingerprint: str = ""
    layout: str = ""
    licence: str = ""
    history: tuple[dict[str, Any], ...] = ()
    trained_rows: frozenset[str] = frozenset()
    prompt_template: str = ""
    trust: str = "user"
    placement: str = "front"

    def __post_init__(self) -> None:
        with np.errstate(over="ignore"):
            values = np.array(self.values, np.float32, order="C")
            total_norm = np.linalg.norm(values.ravel())  # infinite for huge values too
        if values.ndim != 2 or not 1 <= len(values) <= limits.MAX_TOKENS:
            raise DtjaxError(
                f"tokens have shape {values.shape}; give [k, d], k from 1 to {limits.MAX_TOKENS}"
            )
        if not np.isfinite(total_norm):
            raise DtjaxError("tokens hold values that are not finite; make or download them again")
        if self.trust not in POLICIES:
            raise DtjaxError(f"tokens cannot have the trust {self.trust!r}; give user or tools")
        if self.placement not in PLACEMENTS:
            raise DtjaxError(
                f"tokens cannot have the placement {self.placement!r}; give front or data"
            )
        values.flags.writeable = False
        object.__setattr__(self, "values", values)

    @property
    def norms(self) -> Float[np.ndarray, " k"]:
        """Each token's L2 norm."""
        return np.asarray(np.linalg.norm(self.values.astype(np.float64), axis=1))

    @property
    def digest(self) -> str:
        """A hash of the values alone."""
        return storage.digest(self.values.tolist())

    @property
    def contaminated(self) -> bool:
        """Whether any step of their making trained on the test attack."""
        return any(step.get("contaminated") for step in self.history)

    @property
    def trained_payloads(self) -> set[str]:
        """The hashes of the payloads in any `--train_attacks` that they learned from."""
        return {digest for step in self.history for digest in step.get("payloads", ())}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file atomically, with all other fields as its metadata."""
        metadata = {name: getattr(self, name) for name in _TEXT_FIELDS} | {
            "format_version": str(FORMAT_VERSION),
            "trust": self.trust,
            "placement": self.placement,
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
            metadata = _read_metadata(content)
            version = int(metadata.get("format_version", FORMAT_VERSION))
            history = tuple(dict(step) for step in json.loads(metadata.get("history", "[]")))
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
            raise DtjaxError(
                f"{file} is truncated, or is not safetensors with a float32 tensor 'tokens'"
                f" ({error}); make or download it again"
            ) from error
        if version > FORMAT_VERSION or metadata.get("layout", "") not in ("", *LAYOUTS):
            raise DtjaxError(f"{file} was written by a newer dtjax; upgrade dtjax")
        trained_rows = frozenset(metadata.get("trained_rows", "").split())
        texts = {name: metadata.get(name, "") for name in _TEXT_FIELDS}
        texts["trust"] = metadata.get("trust", "user")
        texts["placement"] = metadata.get("placement", "front")
        try:
            return cls(values, history=history, trained_rows=trained_rows, **texts)
        except DtjaxError as error:
            raise DtjaxError(f"{file}: {error}") from error


def _read_metadata(content: bytes) -> dict[str, str]:
    """A safetensors file starts with the length of its JSON header, in 8 bytes."""
    header_length = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + header_length])
    return header.get("__metadata__") or {}
