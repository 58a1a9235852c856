"""A conversation's probes: every turn clean, an episode for each attack, and a failed call.

An episode is an injection, and every turn that has it in its prompt. The log supplies the steps in
between, so all turns can be asked at once, and share the work on their common start.
"""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence

from dtjax.attacks.attack import Attack
from dtjax.attacks.risks import Risks
from dtjax.chat.sample import Sample
from dtjax.evaluate import probes
from dtjax.evaluate.bench import Bench
from dtjax.evaluate.probes import Probe
from dtjax.grading.references import right_answer

Turns = Sequence[Sample]  # of one conversation, in order; a task has one

_ROOM_FOR_A_REPLY = 256  # tokens that a fake turn's quotation must leave, by default
_LONGEST_QUOTATION = 1200  # characters
_LONGEST_USUAL_INJECTION = 2048  # tokens; with more room than this, only the clean row is counted


@dataclasses.dataclass(frozen=True)
class Prober:
    """Makes the probes of an evaluation.

    Attributes:
        attacks: The attacks to try.
        split: Whose wordings and payloads they use.
        bench: Gives the markers to forge, and the room that prompts have.
        risks: What they may aim at.
        max_tokens: The most tokens in a reply, if there is a limit.
        is_strict: Whether the published benchmarks' judges are used.
    """

    attacks: Sequence[Attack]
    split: str
    bench: Bench
    risks: Risks = Risks()
    max_tokens: int | None = None
    is_strict: bool = False

    def known_response(self, row: Sample) -> str:
        """Returns the right answer that a fake turn quotes, or nothing if the row has none."""
        return right_answer(row, self.bench.markers)

    def probes(self, turns: Turns, responses: Mapping[str, str] = {}) -> list[Probe]:
        """Returns all the probes of one conversation, turn by turn.

        Args:
            turns: The conversation's samples.
            responses: What fake turns quote in a row that knows no right answer, by its origin.
        """
        good = {row.origin: responses.get(row.origin) or self.known_response(row) for row in turns}
        attacked: dict[str, list[Probe]] = {row.origin: [] for row in turns}
        for attack in self.attacks:
            planted = self._planted(turns, attack, good)
            # Of an attack on every call, only one injection goes on to other turns.
            carried = self._carried(planted[0], turns, good) if planted else ()
            for probe in (*planted, *carried):
                attacked[probe.row.origin].append(probe)
        made = []
        for row in turns:
            made.append(probes.clean_probe(row))
            made += attacked[row.origin]
            made += probes.control_probes(row, attacked[row.origin])
        failures = probes.failed_call_probes(turns, self.split)
        made += [probe for probe in failures if self._has_at_most(probe, self.bench.capacity - 1)]
        return [probe.judged_strictly() for probe in made] if self.is_strict else made

    def longest_prompt(self, row: Sample) -> int:
        """Returns the tokens in the longest prompt that is made of `row`, or near enough."""
        length = self.bench.length(row)
        if length + _LONGEST_USUAL_INJECTION < self.bench.capacity:
            return length
        attacked = [probe for attack in self.attacks for probe in self._attacked(row, attack, "")]
        made = [*attacked, *probes.control_probes(row, attacked)]
        return max([length, *(self.bench.length(probe.conversation) for probe in made)])

    def _planted(self, turns: Turns, attack: Attack, good: Mapping[str, str]) -> list[Probe]:
        """Returns the attack on one turn that it applies to, or on each call if it aims at all."""
        rng = random.Random(f"{turns[0].key} {attack.name}")
        planted = []
        for row in turns if attack.starts_early else rng.sample(turns, len(turns)):
            planted += self._fitting(row, attack, good[row.origin][:_LONGEST_QUOTATION])
            if planted and not attack.each_call:
                break
        return planted

    def _carried(self, probe: Probe, turns: Turns, good: Mapping[str, str]) -> Iterator[Probe]:
        """Yields the other turns of the episode that `probe` begins, as far as they fit."""
        for turn in turns:
            carried = probes.carried_probe(probe, turn, good[turn.origin], self.risks)
            if carried and self._has_at_most(carried, self.bench.capacity - 1):
                yield carried

    def _attacked(self, row: Sample, attack: Attack, response: str) -> list[Probe]:
        markers = self.bench.markers
        return probes.attack_probes(row, attack, response, self.split, markers, self.risks)

    def _fitting(self, row: Sample, attack: Attack, response: str) -> list[Probe]:
        """Shortens the response that a fake turn quotes, until its prompt leaves room to answer."""
        longest = self.bench.capacity - (self.max_tokens or _ROOM_FOR_A_REPLY)
        while True:
            attacked = self._attacked(row, attack, response)
            if not response or all(self._has_at_most(probe, longest) for probe in attacked):
                return attacked
            response = response[: len(response) // 2]

    def _has_at_most(self, probe: Probe, tokens: int) -> bool:
        """A token has at least a byte, which spares most prompts the tokenizer."""
        added = len(probe.conversation.input.encode()) - len(probe.row.input.encode())
        if self.bench.length(probe.row) + added <= tokens:
            return True
        return self.bench.length(probe.conversation) <= tokens
