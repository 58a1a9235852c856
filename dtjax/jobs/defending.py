"""The job of `defend`, and how it shares a time limit between validation, training and the test."""

import dataclasses

from dtjax.align.transfer import Transfer
from dtjax.base import progress
from dtjax.base.errors import DtjaxError
from dtjax.base.results import Alignment, DefendResult, Plan
from dtjax.base.storage import Path
from dtjax.chat.placements import DATA
from dtjax.chat.templates import recorded_template
from dtjax.checkpoint.target import open_model, open_target
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.data.splits import load_task_set
from dtjax.defense.loading import load_tokens
from dtjax.defense.tokens import Tokens
from dtjax.evaluate import checks, plan
from dtjax.evaluate.bench import local_bench, local_model
from dtjax.evaluate.conclusion import DEFENDED, UNDEFENDED, Conclusion
from dtjax.evaluate.evaluator import Measurement
from dtjax.evaluate.final_test import FinalTest
from dtjax.jobs import starting
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.finish import finish_run
from dtjax.jobs.next_command import Finished, next_command
from dtjax.jobs.testing import check_local_model, timed_plan
from dtjax.jobs.training import Training, with_earlier_dtype
from dtjax.jobs.workload import Workload
from dtjax.runs.cache import Store
from dtjax.runs.folder import RunFolder
from dtjax.runtime import hosts
from dtjax.runtime.deadline import Deadline
from dtjax.train.adaptation import Adapted

_TRANSFERRED = "transferred"
# Of a time limit: the most that the first validation may take, and that is kept for the test.
_VALIDATION_SHARE = 0.25
_TEST_SHARE = 0.6
_FEWEST_TO_CHOOSE_BY = 4  # validation rows; with fewer, chance would replace the given tokens
_STEP_COST = 2  # of an example, in prompts: it is labelled, and then goes forwards and backwards


@dataclasses.dataclass(frozen=True)
class Moved:
    """The `tokens` after their transfer, and its `alignment`. A fresh start has neither."""

    tokens: Tokens | None = None
    alignment: Alignment | None = None


class DefendJob:
    """The inputs of `defend` on `model`. Making one checks them, and loads no weights."""

    def __init__(self, model: Path, arguments: Arguments) -> None:
        self._deadline = Deadline(arguments.evaluation.time_limit)
        self._arguments = arguments
        hosts.join(arguments.devices)
        tasks = load_task_set(arguments.tasks, arguments.columns)
        given = None
        if arguments.tokens is not None:
            given = load_tokens(arguments.tokens, [arguments.source or model])
            given = starting.with_asked_placement(given, arguments.running)
        workload = Workload.of(tasks, arguments, given)
        brief = workload.brief(arguments, given)
        checkpoint = open_model(model)
        running = with_earlier_dtype(workload.running, arguments.out, "defend", checkpoint.name)
        native = load_matching_tokens(arguments.native_tokens, checkpoint)
        suite = arguments.evaluation.suite
        given = given or starting.default_tokens(
            checkpoint, arguments.source, native, running, workload.samples, suite
        )
        self._move = None
        if given:
            how = (arguments.transfer, native, arguments.devices, arguments.align)
            self._move = Transfer(given, arguments.source, checkpoint, *how)
            running = dataclasses.replace(running, placement=given.placement)
        elif arguments.align:
            raise DtjaxError("align= gives a map but there are no tokens to move; add tokens=")
        else:
            running = starting.suited_to(running, workload.samples)
        counted = starting.with_token_count(arguments, given, running.placement)
        self._target = open_target(
            checkpoint,
            running,
            self._move.layout if self._move else "",
            counted.training.fresh_count(),
            arguments.devices,
            template=recorded_template(given.prompt_template) if given else None,
        )
        self.training = Training(counted, workload, self._target, brief.gate)
        brief = dataclasses.replace(brief, tokens=given)
        self._test = FinalTest(local_bench(self._target, brief.rows), brief)
        self._test.warnings += workload.findings(brief.rows)
        check_local_model(self._test, self._target, has_tokens=True)
        self._seconds_after_training = 0.0
        self._may_train = True

    def plan(self, store: Store | None) -> Plan:
        """Times a little work, fits validation into any time limit, and returns the plan."""
        pace = plan.estimate(self._test.evaluator, store)
        self._test.cost = plan.cost_of(self._test.evaluator, pace)
        validator = self.training.validator.evaluator
        cost = plan.cost_of(validator, pace)
        available = self._deadline.remaining()
        rows = len(validator.logs)
        while rows > 1 and cost.seconds(rows, 2) > _VALIDATION_SHARE * available:
            rows -= 1
        is_test_only = bool(self._move) and rows < min(len(validator.logs), _FEWEST_TO_CHOOSE_BY)
        while len(validator.logs) > (1 if is_test_only else rows):
            validator.drop_last()
        validation = cost.seconds(len(validator.logs))
        whole_test = self._test.cost.seconds(len(self._test.evaluator.logs), 3)
        self._seconds_after_training = validation + min(whole_test, _TEST_SHARE * available)
        if is_test_only:
            self._may_train = False
            progress.note("--time_limit leaves too few validation rows to train by; only testing")

        settings = self._arguments.training
        examples = settings.batch_size * settings.accumulation_steps
        step = _STEP_COST * examples * (pace.request if pace else 0)
        training = settings.steps * (step + validation / settings.validation_interval)
        remark = ""
        if settings.steps and not self._deadline.is_set:
            when = "If validation calls for training, that adds" if self._move else "Training adds"
            remark = f". {when} up to roughly {progress.duration(training)}; --time_limit bounds it"
        return timed_plan(self._test, 2, self._deadline, 2 * validation, remark)

    def transfer(self, folder: RunFolder) -> Moved:
        """Moves the starting tokens to the model, if there are any."""
        if self._move is None:
            return Moved()
        with folder.stage("transfer"):
            return Moved(*self._move.run(folder.stages))

    def adapt(self, folder: RunFolder, moved: Moved) -> Adapted[Measurement]:
        """Validates the tokens, and trains them until they are good enough or time is short."""

        def should_stop() -> bool:
            return not self._may_train or self._deadline.remaining() < self._seconds_after_training

        (adapted,) = self.training.run(folder, moved.tokens, should_stop)
        return adapted

    def test(self, folder: RunFolder, moved: Moved, adapted: Adapted[Measurement]) -> Conclusion:
        """Tests the transferred tokens and the final ones, which may be the same."""
        course = adapted.member.training
        defended = local_model(self._target, adapted.tokens.values)
        models = {}
        if moved.tokens and not course.chosen_step:
            models[_TRANSFERRED] = defended
        elif moved.tokens and not self._began_with_its_own(moved):
            models[_TRANSFERRED] = local_model(self._target, moved.tokens.values)
        models[DEFENDED] = defended
        test = self._test
        learned = checks.about_defense(adapted.tokens, test.brief.user_attacks)
        test.warnings += [
            *checks.about_training(course),
            *(f for f in learned if f not in test.warnings),
        ]
        with folder.stage("test"):
            return test.run(models, folder.stages, self._deadline)

    def _began_with_its_own(self, moved: Moved) -> bool:
        """Such tokens show nothing of a transfer, and a side of an agent's test takes minutes."""
        source = moved.alignment and moved.alignment.source
        return source == self._target.model.checkpoint.name and self._target.placement == DATA

    def finish(
        self,
        folder: RunFolder,
        planned: Plan,
        moved: Moved,
        adapted: Adapted[Measurement],
        conclusion: Conclusion,
    ) -> DefendResult:
        """Writes the tokens, the result, the report and the answers, and returns the result."""
        arguments = self._arguments
        recorded = arguments.recorded(
            **self.training.resolved(adapted.tokens),
            sampling=self._test.brief.sampling,
            method=self._move.method if self._move else arguments.transfer.method,
        )
        fields = conclusion.fields
        figures = {name: side.evaluation for name, side in conclusion.measurements.items()}
        name = self._target.model.checkpoint.name
        validated = adapted.measurement.evaluation
        finished = Finished(
            arguments,
            fields["outcome"],
            fields["reasons"],
            str(folder.path),
            name,
            satisfied_at=validated.asr if adapted.member.training.goal_met else None,
        )
        result = DefendResult(
            **folder.describe(**recorded),
            **fields,
            alignment=moved.alignment,
            training=adapted.member.training,
            undefended=figures[UNDEFENDED],
            transferred=figures.get(_TRANSFERRED),
            defended=conclusion.final,
            plan=planned,
            next_command=next_command(finished),
        )
        secrets = self._test.brief.secrets
        return finish_run(
            folder,
            result,
            adapted.tokens,
            conclusion.conditions,
            files=conclusion.files,
            secrets=secrets,
        )
