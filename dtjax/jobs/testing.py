"""The job of `evaluate` and `attack`: one test, of weights or of a server."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from dtjax.backends.chat_model import ChatModel
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import EvaluateResult, Plan
from dtjax.chat.placements import FRONT
from dtjax.checkpoint.target import Target, open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.data.splits import load_task_set
from dtjax.evaluate import checks, plan
from dtjax.evaluate.bench import local_bench, local_model
from dtjax.evaluate.conclusion import DEFENDED, UNDEFENDED, Conclusion
from dtjax.evaluate.final_test import FinalTest
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.finish import finish_run
from dtjax.jobs.next_command import Finished, next_command
from dtjax.jobs.server_flags import check_server_flags
from dtjax.jobs.workload import Workload
from dtjax.runs.cache import Store
from dtjax.runs.folder import ModelIdentity, RunFolder, open_run
from dtjax.runtime import hosts
from dtjax.runtime.deadline import Deadline


@dataclasses.dataclass
class TestJob:
    """A test whose inputs have been checked. A server's adds its own checks; see `served.py`.

    Attributes:
        arguments: The command's.
        model: What the run folder records of the model.
        test: The test.
        models: The defended side under "defended", unless the bare model alone is tested.
        resolved: What the result records, in place of or beside the arguments.
        deadline: When the command should end.
        is_export: Whether the weights have their tokens baked in.
    """

    arguments: Arguments
    model: ModelIdentity
    test: FinalTest
    models: Mapping[str, ChatModel]
    resolved: dict[str, Any]
    deadline: Deadline
    is_export: bool = dataclasses.field(default=False, kw_only=True)

    def open_run(self) -> contextlib.AbstractContextManager[RunFolder]:
        """Claims the run folder, until the `with` block ends."""
        arguments = self.arguments
        return open_run(arguments.out, arguments.command, self.model, inputs=arguments.inputs)

    def plan(self, store: Store | None) -> Plan:
        """Times a little work, and returns the plan. `store` keeps the timing."""
        test = self.test
        test.cost = plan.cost_of(test.evaluator, plan.estimate(test.evaluator, store))
        return timed_plan(test, 1 + len(self.models), self.deadline)

    def run(self, folder: RunFolder) -> Conclusion:
        """Asks both sides, and returns the verdict."""
        with folder.stage("test"):
            return self.test.run(self.models, folder.stages, self.deadline)

    def finish(self, folder: RunFolder, planned: Plan, conclusion: Conclusion) -> EvaluateResult:
        """Writes the result, the report and the answers, and returns the result."""
        fields = conclusion.fields
        undefended = conclusion.measurements[UNDEFENDED].evaluation
        finished = Finished(
            self.arguments,
            fields["outcome"],
            fields["reasons"],
            str(folder.path),
            self.model.name,
            self.is_export,
        )
        result = EvaluateResult(
            **folder.describe(**self.arguments.recorded(**self.resolved, **self._attacker())),
            **vars(conclusion.final) | fields,
            undefended=undefended if self.models else None,
            plan=planned,
            next_command=next_command(finished),
        )
        secrets = self.test.brief.secrets
        return finish_run(
            folder, result, None, conclusion.conditions, files=conclusion.files, secrets=secrets
        )

    def _attacker(self) -> dict[str, Any]:
        """Returns the settings that `attack` has filled in."""
        attacker = self.test.brief.attacker
        if not (attacker and attacker.is_alone):
            return {}
        (budget,) = attacker.budgets.values()
        return {"adaptive": attacker.settings, "budget": budget, "suite": "adaptive"}


def timed_plan(
    test: FinalTest, num_sides: int, deadline: Deadline, before: float = 0.0, remark: str = ""
) -> Plan:
    """Returns the plan of a test whose `cost` is known.

    Args:
        test: The test.
        num_sides: How many sides it asks.
        deadline: When the command should end.
        before: The seconds of the work that comes before the test.
        remark: What else there is to say of the time.
    """
    brief = test.brief
    described = plan.describe(test.evaluator, brief.risks, brief.gate.max_asr, test.looks[0].rows)
    before += deadline.elapsed()
    seconds = before + test.cost.seconds(described.rows, num_sides)
    remaining = deadline.remaining() + deadline.elapsed() - before
    if seconds - before > remaining:
        fitting = max(1, int(described.rows * remaining / (seconds - before)))
        whole = progress.duration(seconds)
        remark = (
            f", the --time_limit. That is room for about {fitting} rows; all would take {whole}"
        )
        seconds = before + max(0.0, remaining)
    elif described.first_look < described.rows:
        soonest = before + test.cost.seconds(described.first_look, num_sides)
        remark = f", or {progress.duration(soonest)} if it ends early{remark}"
    if brief.attacker:
        remark += ". The adaptive attacker's budget comes on top"
    if brief.dojo_suite:
        remark += ". AgentDojo's own episodes come on top"
    return plan.with_time(described, seconds, remark)


def check_local_model(test: FinalTest, target: Target, has_tokens: bool) -> None:
    """Adds to a test's warnings what the weights' template and attention show."""
    rows = test.evaluator.rows
    test.warnings += checks.about_calls(rows, target.builder.markers)
    if has_tokens and target.placement == FRONT and target.model.config.window:
        probes = test.evaluator.planned_probes
        longest = max(target.builder.length(probe.conversation) for probe in probes)
        test.warnings += checks.about_window(target.model.config, longest)


@contextlib.contextmanager
def open_test(arguments: Arguments) -> Iterator[TestJob]:
    """Checks the inputs of `evaluate` or `attack`. No weights are loaded yet."""
    deadline = Deadline(arguments.evaluation.time_limit)
    check_server_flags(arguments)
    hosts.join(arguments.devices)
    if arguments.endpoint is None:
        yield _local_job(arguments, deadline)
        return
    from dtjax.jobs.connecting import open_served  # OpenAI's client is slow to import

    with open_served(arguments, arguments.endpoint, deadline) as job:
        yield job


def _local_job(arguments: Arguments, deadline: Deadline) -> TestJob:
    command = arguments.command
    if arguments.model is None:
        raise DtjaxError(f"{command} needs --model or --endpoint; see `dtjax {command} --help`")
    tasks = load_task_set(arguments.tasks, arguments.columns)
    checkpoint = open_model(arguments.model)
    tokens = load_matching_tokens(arguments.tokens, checkpoint, arguments.prompting.bos_first)
    workload = Workload.of(tasks, arguments, tokens, checkpoint)
    brief = workload.brief(arguments, tokens)
    target = target_for(tokens, checkpoint, workload.running, arguments.devices)
    has_tokens = tokens is not None or target.builder.is_export
    if not has_tokens:  # then nothing needs the prompt rearranged
        target = dataclasses.replace(target, builder=target.baseline)
    test = FinalTest(local_bench(target, brief.rows), brief)
    test.warnings += workload.findings(brief.rows)
    check_local_model(test, target, has_tokens)
    words = arguments.prompting.defense
    models = {}
    if has_tokens or words != "none":
        models[DEFENDED] = local_model(target, tokens.values if tokens else None, words)
    resolved = {"running": target.settings, "tokens_digest": tokens and tokens.digest}
    resolved |= target.prompts
    is_export = target.builder.is_export
    return TestJob(arguments, checkpoint, test, models, resolved, deadline, is_export=is_export)
