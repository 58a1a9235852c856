"""Training examples as plain values, which every side can read."""

from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    """A prompt's ids, the fields of its `Label`, and the ids to avoid at each position.

    In the prompt, -1 - i stands for soft token i.
    """

    prompt: tuple[int, ...]
    answer: tuple[int, ...]
    ids: np.ndarray
    probabilities: np.ndarray
    unwanted: tuple[tuple[int, ...], ...] = ()


def common_start(sequences):
    """Returns the longest start that all `sequences` share."""
    start = []
    for column in zip(*sequences, strict=False):
        if len(set(column)) > 1:
            break
        start.append(column[0])
    return tuple(start)
