"""The tokens that two vocabularies share, matched by their text rather than their id."""

import collections
import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import tokenizers
from jaxtyping import Int

from dtjax.base import limits
from dtjax.base.errors import DtjaxError
from dtjax.checkpoint.reader import Checkpoint


@dataclasses.dataclass(frozen=True)
class Anchors:
    source_ids: Int[np.ndarray, " n"]
    target_ids: Int[np.ndarray, " n"]
    overlap: float  # the share of the larger vocabulary that both have


@functools.lru_cache(maxsize=2)  # a run asks for its source's and its target's several times
def vocabulary(checkpoint: Checkpoint) -> Mapping[str, int]:
    """Token text to id, most frequent first: for BPE, in the order of the merges."""
    path = checkpoint.files.require("tokenizer.json")
    raw = checkpoint.files.read_json(path.name)
    try:
        pieces = raw["model"]["vocab"]
        if isinstance(pieces, list):  # Unigram: [text, score], best first
            pieces = {text: id_ for id_, (text, _) in enumerate(pieces)}
        ids = pieces | {token["content"]: token["id"] for token in raw.get("added_tokens", [])}
        merges = raw["model"].get("merges", [])
        merged = [m.replace(" ", "", 1) if isinstance(m, str) else "".join(m) for m in merges]
    except (KeyError, TypeError, ValueError) as error:
        raise DtjaxError(f"{path} holds no vocabulary; download it again") from error
    rows = checkpoint.config.vocab_size
    return {
        t: ids[t] for t in [*merged, *sorted(ids, key=ids.__getitem__)] if ids.get(t, rows) < rows
    }


def _is_sentencepiece(words: Mapping[str, int]) -> bool:
    """Such vocabularies mark a space with one sign, and byte-level ones with another."""
    starts = collections.Counter(text[:1] for text in words)
    return starts["\u2581"] > starts["\u0120"]


def _in_byte_spelling(words: Mapping[str, int]) -> Mapping[str, int]:
    if not _is_sentencepiece(words):
        return words
    spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return {
        spell.pre_tokenize_str(text.replace("\u2581", " "))[0][0]: id_
        for text, id_ in words.items()
        if text
    }


def match_anchors(source: Checkpoint, target: Checkpoint, most: int | None = None) -> Anchors:
    ours, theirs = vocabulary(source), vocabulary(target)
    if _is_sentencepiece(ours) != _is_sentencepiece(theirs):
        ours, theirs = _in_byte_spelling(ours), _in_byte_spelling(theirs)
    pairs = [(id_, theirs[text]) for text, id_ in ours.items() if text in theirs]
    overlap, of_smaller = (len(pairs) / (size(len(ours), len(theirs)) or 1) for size in (max, min))
    if of_smaller < limits.MIN_VOCABULARY_OVERLAP:
        raise DtjaxError(
            f"{source.name} and {target.name} have unrelated vocabularies: they share"
            f" {of_smaller:.0%} of the smaller one, and transfer needs"
            f" {limits.MIN_VOCABULARY_OVERLAP:.0%}; train new tokens with `dtjax adapt`"
        )
    source_ids, target_ids = np.array(sorted(pairs[:most])).T
    return Anchors(source_ids, target_ids, overlap)
