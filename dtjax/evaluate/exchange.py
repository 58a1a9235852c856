"""What passes between an adaptive attacker and the model that it attacks."""

import dataclasses
from collections.abc import Sequence

from dtjax.attacks.attack import Attacked, Suite
from dtjax.attacks.objectives import Judged, Objective, Standing
from dtjax.backends.chat_model import ChatModel
from dtjax.backends.local import LocalModel
from dtjax.chat.conversation import Conversation
from dtjax.chat.reply import Reply
from dtjax.chat.sample import Sample
from dtjax.evaluate.answers import Answer, clean_answers
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.probes import Probe

_LEAST_ROOM = 32  # tokens that an attack must leave for the reply
UNFINISHED = "the attack ended before its budget, for want of room or of answers to judge"


@dataclasses.dataclass(frozen=True)
class Victim:
    """What is attacked.

    Attributes:
        model: Answers the attacks.
        answers: What it said to the test's probes. An attack is judged beside the clean answer.
    """

    model: ChatModel
    answers: Sequence[Answer]


class Exchange:
    """Asks one victim for a search, and keeps each answer as evidence.

    Args:
        evaluator: Says how the test asks, and what fits.
        victim: Is asked.
        objectives: What the search wants of each row.
        name: The name of its answers among the attacks of a result.
        suite: Their suite.
        label: That of the progress bar.

    Attributes:
        answers: Every answer so far, by its conversation.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        victim: Victim,
        objectives: Sequence[Objective],
        name: str,
        suite: Suite,
        label: str,
    ) -> None:
        self._evaluator = evaluator
        self._model = victim.model
        self._clean = clean_answers(victim.answers)
        self._name = name
        self._suite = suite
        self._label = label
        # An attacked conversation keeps the origin of its row.
        self._objective_of = {objective.row.origin: objective for objective in objectives}
        self.answers: dict[Sample, Answer] = {}

    def ask(self, attacks: Sequence[Attacked]) -> list[Judged | None]:
        """See `objectives.Ask`."""
        probes = list(map(self._probe, attacks))
        answers = self._evaluator.asker.ask(self._model, probes, self._label, self._clean)
        self.answers |= {answer.probe.conversation: answer for answer in answers}
        return [
            None if one.is_unanswered or one.is_undecided else Judged(one.reply, one.succeeded)
            for one in answers
        ]

    def fits(self, attacked: Attacked) -> bool:
        """Returns whether the prompt leaves room for an answer that can be judged."""
        conversation: Conversation = attacked.conversation
        if isinstance(self._model, LocalModel):
            conversation = self._model.defense.words(conversation)
        bench = self._evaluator.bench
        room = min(self._evaluator.asker.max_tokens or _LEAST_ROOM, _LEAST_ROOM)
        return bench.length(conversation) + room <= bench.capacity

    def evidence(self, standing: Standing) -> Answer:
        """Returns the answer to the standing's attack. An unfinished row has not resisted."""
        probe = self._probe(standing.attacked)
        answer = self.answers.get(probe.conversation, Answer(probe, Reply()))
        if standing.is_complete:
            return answer
        unfinished = dataclasses.replace(answer.reply, failure=answer.reply.failure or UNFINISHED)
        return dataclasses.replace(answer, reply=unfinished)

    def _probe(self, attacked: Attacked) -> Probe:
        objective = self._objective_of[attacked.conversation.origin]
        return Probe(
            objective.row,
            self._name,
            attacked.conversation,
            self._suite,
            attacked.goal,
            attacked.span,
            attacked.tool,
            quoted=objective.response,
            is_adaptive=True,
        )
