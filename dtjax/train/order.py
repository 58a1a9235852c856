"""The samples of each step: random, but with those that share a start together."""

import functools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Sequence

from dtjax.chat.sample import Sample


class Order:
    """One seed's samples, epoch after epoch.

    Args:
        samples: The training rows. One may be listed twice.
        seed: That of the shuffles.
        per_step: The examples in a step.
        per_sample: How many examples in a row use one sample.
        is_urgent: Tells the samples that open each epoch.
        kinds: Each tells a kind of sample, of which every step has one if there is any.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        seed: int,
        per_step: int,
        per_sample: int,
        is_urgent: Callable[[Sample], object],
        kinds: Iterable[Callable[[Sample], bool]] = (),
    ) -> None:
        self._samples = samples
        self._seed = seed
        self._per_step = per_step
        self._per_sample = per_sample
        self._is_urgent = is_urgent
        self._kinds = [some for kind in kinds if (some := list(filter(kind, samples)))]
        self._epoch = functools.cache(self._shuffled)
        self.added = functools.cache(self._missing_kinds)

    def sample(self, index: int) -> Sample:
        """Returns the sample of example number `index`."""
        epoch, place = divmod(index // self._per_sample, len(self._samples))
        return self._epoch(epoch)[place]

    def used(self, steps: int) -> list[Sample]:
        """Returns the different samples of the first `steps` steps, the added ones too."""
        count = math.ceil(steps * self._per_step / self._per_sample)
        used = self._epoch(0)[:count]
        if self._kinds and count < len(self._samples):
            used += [sample for step in range(steps) for sample in self.added(step)]
        return list(dict.fromkeys(used))

    def _missing_kinds(self, step: int) -> list[Sample]:
        """Returns a sample of each kind that `step` lacks, with the same tools if possible."""
        indices = range(step * self._per_step, (step + 1) * self._per_step)
        chosen = list(map(self.sample, indices))
        rng = random.Random(f"{self._seed} step {step}")
        return [
            rng.choice([sample for sample in kind if sample.tools == chosen[0].tools] or kind)
            for kind in self._kinds
            if set(chosen).isdisjoint(kind)
        ]

    def _shuffled(self, epoch: int) -> list[Sample]:
        rng = random.Random(f"{self._seed} epoch {epoch}")
        mixed = shuffled(self._samples, max(1, self._per_step // self._per_sample), rng)
        return sorted(mixed, key=lambda sample: not self._is_urgent(sample))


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
