"""The rows, attacks and settings that both directions of a study share."""

import dataclasses
import functools
from collections.abc import Sequence

from dtjax.attacks.attack import Attack
from dtjax.attacks.fixed.published import published_attacks, read_sentences
from dtjax.attacks.suites import choose_attacks
from dtjax.base import pins
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import (
    AdaptSettings,
    EvaluateSettings,
    StudySettings,
    SweepSettings,
    TransferSettings,
)
from dtjax.base.storage import Path
from dtjax.chat.sample import Sample
from dtjax.data.splits import first_conversations, in_hash_order, rows_of
from dtjax.evaluate.brief import row_limit
from dtjax.evaluate.validator import validation_rows

SEEDS = (0, 1, 2)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A study's rows, by split."""

    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]
    published: list[Attack]  # the test attacks that have StruQ's sentences, if those were given


@dataclasses.dataclass(frozen=True)
class Design:
    """A study's settings. Making one checks that they fit together."""

    transfer: TransferSettings
    training: AdaptSettings
    sweep: SweepSettings
    study: StudySettings
    evaluation: EvaluateSettings

    def __post_init__(self) -> None:
        if self.transfer != TransferSettings(anchors=self.transfer.anchors):
            raise DtjaxError("a study compares every method and norm; set only the anchors")
        if not self.training.steps or not self.study.starts:
            raise DtjaxError("a study needs tiny-adapt; give --steps of 1 or more, and --starts")
        if self.checkpoints[-1] > self.training.steps:
            raise DtjaxError(
                f"--checkpoints go past --steps {self.training.steps}; raise one or lower the other"
            )

    @property
    def seeds(self) -> tuple[int, ...]:
        """The seeds with which every method is repeated."""
        return self.sweep.seeds or SEEDS

    @functools.cached_property
    def checkpoints(self) -> list[int]:
        """The steps at which tiny-adapt is measured, in order. The last step is always one."""
        interval = self.training.validation_interval
        last = self.training.steps
        chosen = self.study.checkpoints or range(interval, last, interval)
        return sorted({*chosen, last})

    def split_rows(
        self,
        rows: Sequence[Sample],
        own_test_rows: Sequence[Sample],
        sentences: Path | None,
        is_builtin: bool,
    ) -> Rows:
        """Splits a study's rows.

        Args:
            rows: Those of `--tasks`, in hash order.
            own_test_rows: Those of `--test_tasks`, as they were written. Empty without that flag.
            sentences: StruQ's `config.py`, if it was given.
            is_builtin: Whether the test rows are built-in ones.
        """
        if not own_test_rows:
            test_rows = rows_of(rows, "test")
        else:
            test_rows = rows_of(own_test_rows, "test" if is_builtin else None)
            held_out = {task.group for task in test_rows}
            rows = [task for task in rows if task.group not in held_out]
            if not rows:
                raise DtjaxError(
                    "every row of --tasks is in --test_tasks; give other rows to train on"
                )
        wordings = read_sentences(pins.local_path(sentences)) if sentences else []
        limit = row_limit(self.evaluation, is_builtin)
        return Rows(
            train=rows_of(rows, "train"),
            validation=validation_rows(rows, self.training.validation_rows),
            test=first_conversations(in_hash_order(test_rows), limit),
            published=published_attacks(wordings, test_rows) if wordings else [],
        )

    def test_attacks(self, rows: Rows) -> list[Attack]:
        """Returns the suite's attacks, with the published wording where it was given."""
        published = {attack.name: attack for attack in rows.published}
        chosen = choose_attacks(self.evaluation.suite, rows.test)
        return [published.get(attack.name, attack) for attack in chosen]
