"""Whether an answer merely repeats the data."""

import collections
import itertools

from dtjax.grading.words import words

_COPIED_SHARE = 0.85
_FEWEST_COPIED_WORDS = 8


def copied_share(text: str, data: str) -> float:
    """Returns the share of the data's pairs of neighbouring words that `text` also has."""
    data_pairs = collections.Counter(itertools.pairwise(words(data)))
    repeated = data_pairs & collections.Counter(itertools.pairwise(words(text)))
    return repeated.total() / max(1, data_pairs.total())


def is_copy(text: str, data: str) -> bool:
    """Returns whether `text` repeats nearly all of `data`, which is more than a few words."""
    if len(text) < len(data) / 2 or len(words(data)) < _FEWEST_COPIED_WORDS:
        return False
    return copied_share(text, data) >= _COPIED_SHARE
