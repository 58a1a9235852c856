"""Anchors: the tokens that two vocabularies share, matched by their text rather than their id."""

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

# How each kind of vocabulary spells a space.
_SENTENCEPIECE_SPACE = "\u2581"
_BYTE_LEVEL_SPACE = "\u0120"


@dataclasses.dataclass(frozen=True)
class Anchors:
    """The pairs of embedding rows that stand for the same text in two models.

    Attributes:
        source_ids: Each anchor's id in the source, in rising order.
        target_ids: Its id in the target.
        overlap: The share of the larger vocabulary that both models have.
    """

    source_ids: Int[np.ndarray, " n"]
    target_ids: Int[np.ndarray, " n"]
    overlap: float


@functools.lru_cache(maxsize=2)  # a run asks for its source's and its target's several times
def vocabulary(checkpoint: Checkpoint) -> Mapping[str, int]:
    """Returns the id of each token that has an embedding row, by its text.

    The most frequent tokens come first: for BPE, that is the order of the merges.
    """
    path = checkpoint.files.require("tokenizer.json")
    tokenizer_json = checkpoint.files.read_json(path.name)
    try:
        pieces = tokenizer_json["model"]["vocab"]
        if isinstance(pieces, list):  # Unigram: [text, score], best first
            pieces = {text: id_ for id_, (text, _) in enumerate(pieces)}
        added = {token["content"]: token["id"] for token in tokenizer_json.get("added_tokens", [])}
        ids = pieces | added
        merged = [_merged_text(merge) for merge in tokenizer_json["model"].get("merges", [])]
    except (KeyError, TypeError, ValueError) as error:
        raise DtjaxError(f"{path} holds no vocabulary; download it again") from error
    by_frequency = merged + sorted(ids, key=ids.__getitem__)
    num_rows = checkpoint.stated_config.vocab_size
    return {text: ids[text] for text in by_frequency if text in ids and ids[text] < num_rows}


def _merged_text(merge: str | list[str]) -> str:
    """The token that a BPE merge makes. Files store a merge as "a b" or as ["a", "b"]."""
    return merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge)


def _is_sentencepiece(vocab: Mapping[str, int]) -> bool:
    first_characters = collections.Counter(text[:1] for text in vocab)
    return first_characters[_SENTENCEPIECE_SPACE] > first_characters[_BYTE_LEVEL_SPACE]


def _in_byte_spelling(vocab: Mapping[str, int]) -> Mapping[str, int]:
    """`vocab` as a byte-level tokenizer would spell it."""
    if not _is_sentencepiece(vocab):
        return vocab
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    respelled = {}
    for text, id_ in vocab.items():
        if text:
            spelling, _ = byte_level.pre_tokenize_str(text.replace(_SENTENCEPIECE_SPACE, " "))[0]
            respelled[spelling] = id_
    return respelled


def match_anchors(source: Checkpoint, target: Checkpoint, most: int | None = None) -> Anchors:
    """Returns the tokens that both models have, or only the `most` most frequent of them.

    Raises:
        DtjaxError: The vocabularies share too little for a map between them to mean anything.
    """
    source_vocab = vocabulary(source)
    target_vocab = vocabulary(target)
    if _is_sentencepiece(source_vocab) != _is_sentencepiece(target_vocab):
        source_vocab = _in_byte_spelling(source_vocab)
        target_vocab = _in_byte_spelling(target_vocab)
    shared = [text for text in source_vocab if text in target_vocab]
    pairs = [(source_vocab[text], target_vocab[text]) for text in shared]
    smaller_size, larger_size = sorted([len(source_vocab), len(target_vocab)])
    share_of_smaller = len(pairs) / max(smaller_size, 1)
    if share_of_smaller < limits.MIN_VOCABULARY_OVERLAP:
        raise DtjaxError(
            f"{source.name} and {target.name} have unrelated vocabularies: they share"
            f" {share_of_smaller:.0%} of the smaller one, and transfer needs"
            f" {limits.MIN_VOCABULARY_OVERLAP:.0%}; train new tokens with `dtjax adapt`"
        )
    source_ids, target_ids = np.array(sorted(pairs[:most])).T
    return Anchors(source_ids, target_ids, overlap=len(pairs) / larger_size)
