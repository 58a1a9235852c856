"""The order of the samples in an epoch: random, but with those that share a start together."""

import random
from collections.abc import Callable, Hashable, Iterable, Sequence

from dtjax.chat.sample import Sample


def shuffled(samples: Sequence[Sample], step_size: int, rng: random.Random) -> list[Sample]:
    """Returns `samples` in a random order that lets a step compute a shared start once.

    Each run of `step_size` samples has the same tools, and turns of one conversation, where it can.
    """
    mixed = rng.sample(samples, len(samples))
    logs = _grouped(mixed, lambda sample: sample.log_id or id(sample))
    if len(logs) == len(samples) and not any(sample.is_agentic for sample in samples):
        return mixed
    by_log = [sample for turns in logs for sample in turns]
    runs = [
        group[start : start + step_size]
        for group in _grouped(by_log, lambda sample: sample.tools)
        for start in range(0, len(group), step_size)
    ]
    rng.shuffle(runs)
    runs.sort(key=len, reverse=True)  # a short run would put all later ones astride two steps
    return [sample for run in runs for sample in run]


def _grouped(samples: Iterable[Sample], key: Callable[[Sample], Hashable]) -> list[list[Sample]]:
    groups: dict[Hashable, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(key(sample), []).append(sample)
    return list(groups.values())
