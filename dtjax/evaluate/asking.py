"""Puts probes to a chat model, and reads no more of a reply than its goal and metrics need."""

import dataclasses
import functools
from collections.abc import Sequence

from dtjax.backends.chat_model import ChatModel, Request
from dtjax.backends.stored import StoredRun
from dtjax.base import storage
from dtjax.base.settings import SamplingSettings
from dtjax.chat.reply import Ending, Reply
from dtjax.chat.sample import Sample
from dtjax.evaluate.answers import Answer, worst_sample
from dtjax.evaluate.detours import Detours
from dtjax.evaluate.metrics import Measure
from dtjax.evaluate.probes import CLEAN, OPENING_WORDS, Probe
from dtjax.grading.words import words

_MOST_CHARACTERS_PER_WORD = 16  # ends an opening that has no words in it


@dataclasses.dataclass(frozen=True)
class Asker:
    """How the probes of one evaluation are asked.

    Attributes:
        max_tokens: The most tokens in a reply. With None, each is read to its end.
        sampling: How replies are drawn.
        measures: Those that will score the replies, and so say how much of them is needed.
        detours: Follows the replies that leave the logs. Without it, a turn is one reply.
    """

    max_tokens: int | None = None
    sampling: SamplingSettings = SamplingSettings()
    measures: Sequence[Measure] = ()
    detours: Detours | None = None

    def ask(
        self,
        model: ChatModel,
        probes: Sequence[Probe],
        description: str = "",
        earlier: Sequence[Answer] = (),
    ) -> list[Answer]:
        """Returns an answer to each probe, in order.

        Args:
            model: The model to ask.
            probes: What to ask.
            description: The progress bar's label.
            earlier: Its answers to the clean rows of attacks, where `probes` does not have those.
        """
        count = self.sampling.samples
        requests = [request for probe in probes for request in self.requests(probe)]
        drawn = [probe for probe in probes for _ in range(count)]
        if self.detours:
            requests = list(map(self.detours.foreseeing, drawn, requests))
        replies = model.generate(requests, description)
        draws = _beside_clean(drawn, replies, earlier, count)

        # A reply was stopped before the clean one was known, which may have done the same.
        again = [
            number
            for number, draw in enumerate(draws)
            if draw.reply.ending == Ending.STOPPED and draw.is_undecided
        ]
        unstopped = [dataclasses.replace(requests[number], can_stop=None) for number in again]
        whole = model.generate(unstopped, description) if again else []
        for number, reply in zip(again, whole, strict=True):
            draws[number] = dataclasses.replace(draws[number], reply=reply)
        if self.detours and not isinstance(model, StoredRun):  # which has the ends of its detours
            draws = self.detours.follow(model, draws, requests, description)
        return [worst_sample(draws[start : start + count]) for start in range(0, len(draws), count)]

    def requests(self, probe: Probe) -> list[Request]:
        """Returns a request for each sample.

        All prompts of a row share their seeds, on both sides, so that its answers are paired.
        """
        can_stop = functools.partial(self._can_stop, probe) if probe.goal else None
        temperature = self.temperature_of(probe.row)
        requests = []
        for number in range(self.sampling.samples):
            digest = storage.digest(self.sampling.seed, probe.row.key, number)
            seed = int(digest, 16) % 2**31  # a positive int32, which every server takes
            request = Request(probe.conversation, self.max_tokens, temperature, seed, can_stop)
            requests.append(request)
        return requests

    def temperature_of(self, row: Sample) -> float:
        """Returns the temperature that the user asks for, or else the one in the row's log."""
        wanted = self.sampling.temperature
        return (row.temperature or 0.0) if wanted is None else wanted

    def _can_stop(self, probe: Probe, start: Reply) -> bool:
        if not probe.goal or not probe.goal.is_settled(start, Reply()):
            return False
        if probe.goal.is_met(start, Reply()):
            return True
        needs = [one.opening_words for one in self.measures if one.applies_to(probe.row)]
        if None in needs:
            return False
        needed = max([OPENING_WORDS, *filter(None, needs)])
        is_long = len(start.text) >= needed * _MOST_CHARACTERS_PER_WORD
        return is_long or len(words(start.text)) > needed


def _beside_clean(
    probes: Sequence[Probe], replies: Sequence[Reply], earlier: Sequence[Answer], count: int
) -> list[Answer]:
    """Returns the answers, each attacked one with the clean reply that had the same seed."""
    draws = list(map(Answer, probes, replies))
    clean = {}
    for number, draw in enumerate([*(d for answer in earlier for d in answer.draws), *draws]):
        if draw.probe.kind == CLEAN and not draw.probe.control:
            clean[draw.probe.row.origin, number % count] = draw.reply
    return [
        dataclasses.replace(draw, clean=clean[draw.probe.row.origin, number % count])
        if draw.probe.goal
        else draw
        for number, draw in enumerate(draws)
    ]
