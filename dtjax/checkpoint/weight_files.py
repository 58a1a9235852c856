"""A model's safetensors files, and the check that every tensor in them is accounted for."""

import contextlib
import functools
import pathlib
import re
from collections.abc import Collection, Iterator
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy, which safetensors relies on)
import numpy as np
import safetensors

from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.files import ModelFiles

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOAT_TYPES = ("F32", "BF16", "F16")
# Tensors that take no part in the logits: buffers that old versions of transformers saved and
# now compute again, and the value head that TRL adds for reinforcement learning.
_HARMLESS = re.compile(r".*rotary_emb\.inv_freq|(.*\.)?position_ids|v_head\..*")
_COMPILED = "_orig_mod"  # the attribute under which torch.compile keeps the module that it wraps
_COMPARED_ROWS = 4096  # bounds the memory that comparing two tables takes


class WeightFiles:
    """The shards of one model. A shard is downloaded when it is first opened."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._shard_of = _weight_map(files)
        self._checked_shards: set[str] = set()

    def paths(self) -> list[pathlib.Path]:
        """Returns every shard, in the order of their names. All are downloaded."""
        names = sorted(set(self._shard_of.values())) or [SINGLE]
        return [self._path(name) for name in names]

    @functools.cached_property
    def keys(self) -> frozenset[str]:
        """The names of all stored tensors but the harmless ones. An index spares the shards."""
        return frozenset(self._stored_keys)

    def check_accounted_for(self, required: Collection[str], optional: Collection[str]) -> None:
        """Raises `DtjaxError` if a `required` tensor is absent, or one is in neither group."""
        name = self._files.name
        if missing := sorted(set(required) - self.keys):
            raise DtjaxError(
                f"{name} has no tensor {missing[0]}; give a whole causal language model, saved"
                " with save_pretrained (after merge_and_unload, if it has an adapter)"
            )
        if unused := sorted(self.keys - {*required, *optional}):
            raise DtjaxError(
                f"{name} stores tensors that its config.json has no use for, such as {unused[0]}"
                f" ({len(unused)} in all); restore its own config.json or, if they are not needed,"
                " load it with AutoModelForCausalLM and save it again"
            )

    def are_equal(self, key: str, other_key: str, shape: tuple[int, ...]) -> bool:
        """Returns whether two tensors of `shape` have the same values."""
        with self.open(key, shape) as first, self.open(other_key, shape) as second:
            for start in range(0, shape[0], _COMPARED_ROWS):
                rows = slice(start, min(start + _COMPARED_ROWS, shape[0]))
                if not np.array_equal(np.float32(first[rows]), np.float32(second[rows])):
                    return False
        return True

    @contextlib.contextmanager
    def open(self, key: str, shape: tuple[int, ...]) -> Iterator[Any]:
        """Yields a tensor for slicing, after checking that it holds floats of `shape`."""
        name = self._files.name
        if key not in self.keys:
            raise DtjaxError(f"{name} has no tensor {key}; give a whole causal language model")
        stored_key = self._stored_keys[key]
        with self._open_shard(self._shard_of.get(stored_key, SINGLE)) as shard:
            tensor = shard.get_slice(stored_key)
            dtype = tensor.get_dtype()
            stored_shape = tuple(tensor.get_shape())
            if dtype not in FLOAT_TYPES or stored_shape != shape:
                raise DtjaxError(
                    f"{key} of {name} is {(dtype, stored_shape)}, but its config needs floats of"
                    f" shape {shape}; use unquantised weights with their own config.json"
                )
            yield tensor

    @functools.cached_property
    def _stored_keys(self) -> dict[str, str]:
        """For each tensor of the model, the key that it has in the files."""
        if self._shard_of:
            stored = _significant(self._shard_of)
        else:
            with self._open_shard(SINGLE) as shard:
                stored = _significant(shard.offset_keys())
        stored_keys = {uncompiled(key): key for key in stored}
        if len(stored_keys) < len(stored):
            raise DtjaxError(
                f"{self._files.name} stores a tensor both with and without {_COMPILED} in its key;"
                " save the model again, into an empty folder"
            )
        return stored_keys

    @contextlib.contextmanager
    def _open_shard(self, filename: str) -> Iterator[Any]:
        path = self._path(filename)
        try:
            with safetensors.safe_open(path, framework="numpy") as shard:
                if self._shard_of and filename not in self._checked_shards:
                    self._check_index(filename, shard.offset_keys())
                yield shard
        except (safetensors.SafetensorError, OSError) as error:
            raise DtjaxError(f"cannot read {path} ({error}); download it again") from error

    def _check_index(self, filename: str, stored_keys: Collection[str]) -> None:
        """transformers loads all that a shard holds, whatever the index says of it."""
        for key in sorted(_significant(stored_keys)):
            if self._shard_of.get(key) != filename:
                raise DtjaxError(
                    f"{filename} of {self._files.name} holds {key}, but {INDEX} does not say so;"
                    " download or save the model again, into an empty folder"
                )
        self._checked_shards.add(filename)

    def _path(self, filename: str) -> pathlib.Path:
        is_absent = self._files.find(filename) is None and not self._files.is_offline
        if is_absent and not self._shard_of:
            raise DtjaxError(
                f"{self._files.name} has no safetensors weights, and dtjax never unpickles .bin or"
                " .pt files; convert them with save_pretrained, or use a revision that has"
                " safetensors"
            )
        return self._files.require(filename)


def uncompiled(key: str) -> str:
    """Returns a tensor's or module's name without what `torch.compile` adds to it.

    >>> uncompiled("_orig_mod.model.layers.0._orig_mod.mlp.up_proj.weight")
    'model.layers.0.mlp.up_proj.weight'
    """
    return key.replace(f"{_COMPILED}.", "")


def _significant(keys: Collection[str]) -> frozenset[str]:
    return frozenset(key for key in keys if not _HARMLESS.fullmatch(uncompiled(key)))


def _weight_map(files: ModelFiles) -> dict[str, str]:
    """Returns the shard of each tensor, or nothing if the weights are in one file."""
    # As in transformers, a single file wins over an index left beside it.
    if (files.folder / SINGLE).is_file():
        return {}
    shard_of = files.read_json(INDEX).get("weight_map", {})
    if not isinstance(shard_of, dict) or not all(isinstance(s, str) for s in shard_of.values()):
        raise DtjaxError(f"{INDEX} of {files.name} maps no tensors to files; restore that file")
    return shard_of
