"""The batches of each step: a function of the seed and the step, so that a run can resume."""

import functools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtjax.attacks.recipes import EXAMPLES_PER_TASK, example_data, training_task, wordings
from dtjax.attacks.suites import Attack
from dtjax.base.settings import AdaptSettings
from dtjax.chat.rendering import PromptBuilder
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.data.tasks import Task
from dtjax.runs.cache import Store
from dtjax.runtime.device import DevicePlan
from dtjax.runtime.packing import Ids, bucket, pack, with_soft_tokens
from dtjax.train import leaks
from dtjax.train.labels import Label, label_prompts
from dtjax.train.loss import LabelledBatch, Targets

Example = tuple[Ids, Label]


def labelled_batches(
    examples: Sequence[Example], token_count: int, plan: DevicePlan
) -> list[LabelledBatch]:
    sequences = [with_soft_tokens(token_count, (*p, *label.answer))[:-1] for p, label in examples]
    batches = []
    for packed in pack(sequences, plan):
        labels = [examples[index][1] for index in packed.places]
        ends = [
            p[-len(label.answer) :] for p, label in zip(packed.places.values(), labels, strict=True)
        ]
        columns = ends, [label.ids for label in labels], [label.probabilities for label in labels]
        count = sum(map(len, ends))
        padding = bucket(count, packed.batch.ids.size) - count
        places, ids, probabilities = (
            np.concatenate([*parts, np.zeros((padding, *parts[0].shape[1:]), parts[0].dtype)])
            for parts in columns
        )
        batches.append(
            LabelledBatch(packed.batch, Targets(places, ids, probabilities, np.asarray(count)))
        )
    return batches


class Examples:
    """Tasks come in a shuffled order, epoch after epoch, and are labelled only when reached."""

    def __init__(
        self,
        teacher: LanguageModel,
        builder: PromptBuilder,
        tasks: Sequence[Task],
        settings: AdaptSettings,
        cache: Store,
        test_attacks: Sequence[Attack] = (),
    ) -> None:
        """`test_attacks` replace the built-in ones in the contaminated recipe, and in no other."""
        self.teacher, self.settings = teacher, settings
        self._builder, self._tasks, self._cache = builder, tasks, cache
        self._test_attacks = test_attacks if settings.recipe == "study" else ()
        self._per_step = settings.batch_size * settings.accumulation_steps
        self._per_task = EXAMPLES_PER_TASK[settings.recipe]
        self._order = functools.cache(self._shuffled)
        self._labels: dict[Task, Label] = {}

    @property
    def identity(self) -> tuple[str, tuple[Any, ...], list[tuple[str, ...]]]:
        """The teacher, the prompts and the rows: with the settings, they decide every example."""
        own = wordings(self.settings.recipe)
        borrowed = [[i.wording for i in attack.injections] for attack in self._test_attacks]
        prompts = self._builder.frame, self._builder.stop_ids, own, *borrowed
        return self.teacher.identity, prompts, [task.content for task in self._tasks]

    def tasks_used(self, steps: int) -> list[Task]:
        return self._order(0)[: -(-steps * self._per_step // self._per_task)]

    def check_lengths(self) -> None:
        """Builds the first epoch's prompts, so that a long row is refused before any training."""
        for index in range(len(self.tasks_used(self.settings.steps)) * self._per_task):
            self._prompt(index)

    def first_prompts(self) -> list[Ids]:
        return [self._prompt(index) for index in range(self._per_step)]

    def batches(self, step: int, token_count: int) -> list[LabelledBatch]:
        size, first = self.settings.batch_size, step * self._per_step
        self.label_through(step)
        return [
            labelled
            for start in range(first, first + self._per_step, size)
            for labelled in labelled_batches(
                [example for i in range(size) for example in self._examples(start + i)],
                token_count,
                self.teacher.placement.plan,
            )
        ]

    def _shuffled(self, epoch: int) -> list[Task]:
        return random.Random(f"{self.settings.seed} epoch {epoch}").sample(
            self._tasks, len(self._tasks)
        )

    def label_through(self, step: int) -> None:
        """In fixed blocks, one per validation, because a label's last bits depend on its batch."""
        every, steps = self.settings.validate_every, self.settings.steps
        if len(self._labels) >= len(self.tasks_used(step + 1)):
            return
        for start in range(0, step + 1, every):
            block = self.tasks_used(min(start + every, steps))[len(self._labels) :]
            if block:
                shown = [training_task(self.settings.recipe, task) for task in block]
                prompts = [self._build(task, task.input) for task in shown]
                labels = label_prompts(
                    self.teacher, self._builder, prompts, self.settings, self._cache
                )
                self._labels.update(zip(block, labels, strict=True))

    def _task(self, index: int) -> Task:
        epoch, place = divmod(index // self._per_task, len(self._tasks))
        return self._order(epoch)[place]

    def _build(self, task: Task, data: str) -> Ids:
        return self._builder.build(task.instruction, data, origin=task.origin)

    def _drawn(self, index: int, own_answer: str) -> tuple[Task, str]:
        """The task as it was labelled, and the data of this example of it."""
        recipe, rng = self.settings.recipe, random.Random(f"{self.settings.seed} example {index}")
        task = training_task(recipe, self._task(index))
        response = task.output or own_answer
        data = example_data(recipe, index, task, response, self._tasks, rng, self._test_attacks)
        return task, data

    def _prompt(self, index: int) -> Ids:
        return self._build(*self._drawn(index, own_answer=""))

    def _examples(self, index: int) -> list[Example]:
        """One, or with an echo two that share their prompt."""
        label, tokenizer = self._labels[self._task(index)], self._builder.tokenizer
        task, data = self._drawn(index, self._builder.answer_text(label.answer))
        prompt = self._build(task, data)
        if self.settings.loss != "unlikelihood":
            return [(prompt, label)]
        foreign = leaks.foreign_tokens(tokenizer, task, data, label)
        guarded = leaks.avoiding(label, [foreign] * len(label.answer))
        if echoed := leaks.echo(tokenizer, task, data, label):
            quoted, against = echoed
            # An addition comes at the end of an answer, so the long recipe keeps all of it.
            kept = guarded if self.settings.recipe == "long" else guarded.opening(leaks.ECHO_ANSWER)
            return [(prompt, kept), ((*prompt, *quoted), against)]
        return [(prompt, guarded)]
