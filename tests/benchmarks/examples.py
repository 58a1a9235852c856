"""Training examples as plain values, which every side can read, and made-up ones."""

from typing import NamedTuple

import numpy as np

NUM_TOKENS = 5  # soft tokens, as dtjax has by default


class Example(NamedTuple):
    """A prompt's ids, the fields of its `Label`, and the ids to avoid at each position."""

    prompt: tuple[int, ...]
    answer: tuple[int, ...]
    ids: np.ndarray
    probabilities: np.ndarray
    unwanted: tuple[tuple[int, ...], ...] = ()


def random_ids(rng, length, vocab_size):
    """Returns `length` random token ids."""
    return tuple(rng.integers(vocab_size, size=length).tolist())


def random_example(rng, prompt_length, answer_length, vocab_size):
    """Returns an example of random tokens, labelled for cross-entropy."""
    answer = random_ids(rng, answer_length, vocab_size)
    ids = np.array(answer, np.int32)[:, None]
    prompt = random_ids(rng, prompt_length, vocab_size)
    return Example(prompt, answer, ids, np.ones(ids.shape, np.float32))


def common_start(sequences):
    """Returns the longest start that all `sequences` share."""
    start = []
    for column in zip(*sequences, strict=False):
        if len(set(column)) > 1:
            break
        start.append(column[0])
    return tuple(start)


def behind_system_prompt(steps, system_ids):
    """Returns `steps` with `system_ids` put into each prompt, after the template's header."""
    header = common_start([example.prompt for step in steps for example in step])

    def lengthened(example):
        return example._replace(prompt=header + system_ids + example.prompt[len(header) :])

    return [list(map(lengthened, step)) for step in steps]
