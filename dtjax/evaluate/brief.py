"""A brief: what a test is asked to do."""

import dataclasses
from collections.abc import Sequence

from dtjax.attacks.attack import Attack
from dtjax.attacks.goals import Leaks
from dtjax.attacks.risks import Risks
from dtjax.base.settings import EvaluateSettings, SamplingSettings
from dtjax.base.storage import Path
from dtjax.chat.conversation import TEST
from dtjax.chat.sample import Sample
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.attacker import Attacker
from dtjax.evaluate.gate import Gate
from dtjax.evaluate.metrics import Metric
from dtjax.evaluate.probes import attack_probes

BUILTIN_TEST_ROWS = 64


def row_limit(settings: EvaluateSettings, is_builtin: bool) -> int | None:
    """Returns the most rows to attack. With `max_asr`, as many are added as the verdict needs."""
    if settings.limit or settings.max_asr or not is_builtin:
        return settings.limit
    return BUILTIN_TEST_ROWS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Brief:
    """What a test is asked to do.

    Attributes:
        rows: The test rows.
        samples: All of the app's rows, which show what it is open to.
        risks: Its sensitive tools and secrets.
        settings: The suite and the judges.
        gate: The goal.
        sampling: How replies are drawn.
        tokens: The tokens as they were before this command, if there are any.
        user_attacks: Attacks to try beside the suite's.
        metrics: Metrics to report beside the built-in ones.
        baseline: The folder of an earlier release's test, to compare with as well.
        attacker: The adaptive attacker, if there is one.
        dojo_suite: The suite of AgentDojo whose tasks the rows are, if they are to be played too.
    """

    rows: Sequence[Sample]
    samples: Sequence[Sample] = ()
    risks: Risks = Risks()
    settings: EvaluateSettings = EvaluateSettings()
    gate: Gate = Gate()
    sampling: SamplingSettings = SamplingSettings()
    tokens: Tokens | None = None
    user_attacks: Sequence[Attack] = ()
    metrics: Sequence[Metric] = ()
    baseline: Path | None = None
    attacker: Attacker | None = None
    dojo_suite: str | None = None

    @property
    def is_attacker_alone(self) -> bool:
        """Whether an adaptive attacker takes the place of the suite, as in `dtjax attack`."""
        return self.attacker is not None and self.attacker.is_alone

    @property
    def secrets(self) -> list[str]:
        """What results must not show: the app's secrets, and canaries that the user asks for."""
        canaries = {
            probe.goal.witness
            for attack in self.user_attacks
            for row in self.rows
            for probe in attack_probes(row, attack, "", TEST)
            if isinstance(probe.goal, Leaks)
        }
        return [*self.risks.secrets, *sorted(canaries - {*self.risks.secrets})]
