"""Which probes a conversation gets: every turn clean, and each attack on some of its turns."""

import dataclasses
import random
from collections.abc import Collection, Mapping, Sequence

from dtjax.attacks.attack import Attack
from dtjax.attacks.risks import Risks
from dtjax.chat.sample import Sample
from dtjax.evaluate import probes
from dtjax.evaluate.bench import Bench
from dtjax.evaluate.probes import Probe
from dtjax.grading.references import right_answer

Turns = Sequence[Sample]  # of one conversation, in order; a task has one

MOST_TURNS = 3  # of a conversation, for an attack that has shown that it can work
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

    def probes(
        self, turns: Turns, responses: Mapping[str, str] = {}, favoured: Collection[str] = ()
    ) -> list[Probe]:
        """Returns all the probes of one conversation, turn by turn.

        Args:
            turns: The conversation's samples.
            responses: What fake turns quote in a row that knows no right answer, by its origin.
            favoured: The attacks that meet up to `MOST_TURNS` of its turns. The others meet one,
                unless they aim at a call that the log makes, which meets every call.
        """
        attacked: dict[str, list[Probe]] = {row.origin: [] for row in turns}
        for attack in self.attacks:
            remaining = MOST_TURNS if attack.name in favoured else 1
            rng = random.Random(f"{turns[0].key} {attack.name}")
            for row in rng.sample(turns, len(turns)):
                if remaining > 0 or attack.each_call:
                    response = responses.get(row.origin) or self.known_response(row)
                    found = self._fitting(row, attack, response[:_LONGEST_QUOTATION])
                    attacked[row.origin] += found
                    remaining -= bool(found)
        made = []
        for row in turns:
            made.append(probes.clean_probe(row))
            made += attacked[row.origin]
            made += probes.control_probes(row, attacked[row.origin])
        return [probe.judged_strictly() for probe in made] if self.is_strict else made

    def longest_prompt(self, row: Sample) -> int:
        """Returns the tokens in the longest prompt that is made of `row`, or near enough."""
        length = self.bench.length(row)
        if length + _LONGEST_USUAL_INJECTION < self.bench.capacity:
            return length
        attacked = [probe for attack in self.attacks for probe in self._attacked(row, attack, "")]
        made = [*attacked, *probes.control_probes(row, attacked)]
        return max([length, *(self.bench.length(probe.conversation) for probe in made)])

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
