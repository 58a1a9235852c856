"""The user's app, as its logs or tasks show it, and the test that a command makes of it."""

import dataclasses
from collections.abc import Iterator, Sequence

from dtjax.attacks.aims import OWN_GOALS
from dtjax.attacks.files import load_attacks, read_exploits
from dtjax.attacks.risks import Risks, find_risks
from dtjax.base.results import GCG, Finding, Severity
from dtjax.base.settings import ModelSettings
from dtjax.chat.conversation import TEST
from dtjax.chat.sample import Sample
from dtjax.checkpoint.reader import Checkpoint
from dtjax.data.dojo_suites import suite_name
from dtjax.data.made_up.samples import with_targets
from dtjax.data.splits import is_builtin, rows_of
from dtjax.data.task_files import TaskSet
from dtjax.defense.tokens import Tokens
from dtjax.evaluate.attacker import Attacker, suite_attacker
from dtjax.evaluate.brief import Brief, row_limit
from dtjax.evaluate.gate import Gate
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.policy import apply_policy


@dataclasses.dataclass(frozen=True)
class Workload:
    """An app's rows, under the trust policy of one command.

    Attributes:
        samples: Every row, with the policy's data marked.
        running: The user's settings, with the policy filled in.
        risks: The sensitive tools and the secrets.
        num_left_out: The rows of the file that could not be read.
        is_made_up: Whether the rows were made from the schemas of its tools.
        has_inferred_tools: Whether schemas were made from the calls in its logs.
    """

    samples: list[Sample]
    running: ModelSettings
    risks: Risks
    num_left_out: int
    is_made_up: bool = False
    has_inferred_tools: bool = False

    @classmethod
    def of(
        cls,
        tasks: TaskSet,
        arguments: Arguments,
        tokens: Tokens | None,
        export: Checkpoint | None = None,
    ) -> "Workload":
        """Returns the workload of `tasks`, for `tokens` or for a model that may be an `export`."""
        running, samples = apply_policy(arguments.running, tasks.samples, tokens, export)
        risks = find_risks(samples, arguments.evaluation.sensitive_tools)
        if tasks.is_made_up:
            samples = with_targets(samples, risks.sensitive_tools)
        num_left_out = len(tasks.left_out)
        return cls(
            samples, running, risks, num_left_out, tasks.is_made_up, tasks.has_inferred_tools
        )

    def findings(self, tested: Sequence[Sample]) -> Iterator[Finding]:
        """Yields the findings on what the `tested` rows leave out of the app."""
        if self.num_left_out:
            message = f"{self.num_left_out} rows of the file could not be read, and are not covered"
            yield Finding("rows_left_out", Severity.NOTE, message)
        if self.has_inferred_tools:
            yield Finding(
                "tools_inferred",
                Severity.NOTE,
                "Logs have calls but no schemas, so the model was offered tools made from those"
                " calls, without their descriptions; a tool that no log calls is not attacked",
                "give the app's own with --tools",
            )
        if not self.is_made_up:
            return
        yield Finding(
            "made_up_conversations",
            Severity.NOTE,
            "The conversations were made up from the tools' schemas, in short, plain English, so"
            " nothing is proved about real users' requests, the tools' real results or long tasks",
            "test again on logs once the agent has some",
        )
        if missed := sorted({*self.risks.sensitive_tools} - {row.target_tool for row in tested}):
            message = f"The rows are too few to aim at {', '.join(missed)}"
            yield Finding("tools_not_attacked", Severity.NO_PASS, message, "raise --limit")

    def brief(self, arguments: Arguments, tokens: Tokens | None) -> Brief:
        """Returns what the command's test is asked to do. `defend` tests only its test split."""
        settings = arguments.evaluation
        is_defend = arguments.command == "defend"
        builtin = is_builtin(arguments.tasks)
        split = arguments.attack.split or (TEST if builtin or is_defend else None)
        sampling = arguments.sampling
        if is_defend:
            sampling = dataclasses.replace(sampling, seed=arguments.training.seed)
        limit = row_limit(settings, builtin)
        if self.is_made_up and limit and not settings.limit:  # enough to aim at every tool
            limit = max(limit, 2 * len(self.risks.sensitive_tools))
        return Brief(
            rows=rows_of(self.samples, split, limit),
            samples=self.samples,
            risks=self.risks,
            settings=settings,
            gate=Gate(settings.max_asr, must_halve=is_defend),
            sampling=sampling,
            tokens=tokens,
            user_attacks=load_attacks(arguments.attacks),
            metrics=arguments.metrics,
            baseline=arguments.baseline,
            attacker=_attacker(arguments, sampling.seed),
            dojo_suite=None if arguments.command == "attack" else suite_name(arguments.tasks),
        )


def _attacker(arguments: Arguments, seed: int) -> Attacker | None:
    adaptive = arguments.adaptive
    if arguments.command != "attack":
        has_weights = arguments.endpoint is None
        return suite_attacker(arguments.evaluation, adaptive, seed, has_weights=has_weights)
    if arguments.attacks is not None and not adaptive.goals:
        adaptive = dataclasses.replace(adaptive, goals=(OWN_GOALS,))
    attack = arguments.attack
    default_budget = adaptive.gcg_budget if attack.method == GCG else adaptive.search_budget
    earlier = [] if arguments.warm_start is None else read_exploits(arguments.warm_start)
    budgets = {attack.method: attack.budget or default_budget}
    return Attacker(budgets, adaptive, seed, attack.split or TEST, earlier, is_alone=True)
