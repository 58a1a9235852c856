"""The examples of each step. They depend only on the seed and the step, so a run can resume."""

import dataclasses
import functools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtjax.attacks import recipes
from dtjax.attacks.attack import Attack, AttackContext, Attacked
from dtjax.attacks.train_attacks import TrainAttacks
from dtjax.base import limits
from dtjax.base.settings import AdaptSettings
from dtjax.chat.conversation import TRAIN
from dtjax.chat.lengths import fitting_rows
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.reply import Reply, parse_reply
from dtjax.chat.sample import Sample
from dtjax.chat.templates import SPLIT
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.data.builtin import graded_tasks
from dtjax.grading.grade import is_right
from dtjax.grading.references import right_answer
from dtjax.runs.cache import Store
from dtjax.runtime.device import DevicePlan
from dtjax.runtime.packing import Ids, bucket, pack_for_training, with_soft_tokens
from dtjax.train import leaks
from dtjax.train.labels import Label, label_prompts
from dtjax.train.loss import LabelledBatch, Targets

Example = tuple[Ids, Label]  # a prompt, and what the answer to it should be
LABEL_BLOCK_STEPS = 5  # whose tasks are labelled together
_OWN_SHARE = 0.5  # of the attacked examples, where the user gives attacks to learn from


def labelled_batches(
    examples: Sequence[Example], token_count: int, plan: DevicePlan
) -> list[LabelledBatch]:
    """Packs `examples` into batches, with places for `token_count` soft tokens before each."""
    # An answer's last token is predicted but never read.
    sequences = [
        with_soft_tokens(token_count, (*prompt, *label.answer))[:-1] for prompt, label in examples
    ]
    batches = []
    for packed in pack_for_training(sequences, plan):
        labels = [examples[index][1] for index in packed.places]
        answer_places = [
            places[-len(label.answer) :]
            for places, label in zip(packed.places.values(), labels, strict=True)
        ]
        total = sum(map(len, answer_places))
        size = bucket(total, packed.batch.ids.size)
        targets = Targets(
            places=_padded(answer_places, size),
            ids=_padded([label.ids for label in labels], size),
            probabilities=_padded([label.probabilities for label in labels], size),
            total=np.asarray(total),
        )
        batches.append(LabelledBatch(packed.batch, targets))
    return batches


def _padded(parts: Sequence[np.ndarray], size: int) -> np.ndarray:
    joined = np.concatenate(parts)
    padding = np.zeros((size - len(joined), *joined.shape[1:]), joined.dtype)
    return np.concatenate([joined, padding])


def _with_like_tools_together(
    tasks: Sequence[Sample], run_length: int, rng: random.Random
) -> list[Sample]:
    """Returns `tasks` in shuffled runs with the same tools, which a step then computes once."""
    by_tools: dict[str, list[Sample]] = {}
    for task in tasks:
        by_tools.setdefault(task.tools, []).append(task)
    runs = [
        group[start : start + run_length]
        for group in by_tools.values()
        for start in range(0, len(group), run_length)
    ]
    rng.shuffle(runs)
    runs.sort(key=len, reverse=True)  # a short run would put all later ones astride two steps
    return [task for run in runs for task in run]


class Examples:
    """One seed's stream of training examples.

    Tasks come in a shuffled order, epoch after epoch. The recipe makes a few examples of each,
    clean or attacked. All have the same label: the teacher's answer to the clean task, which is
    computed when training first reaches that task. Where a row has a reference and that answer is
    wrong, the right one is learned instead. The split prompt keeps the published method, which
    knows no references.

    Args:
        teacher: The model whose answers are learned; usually the one being defended.
        builder: Renders the prompts.
        tasks: The training rows.
        settings: The recipe, seed, batch size and loss.
        cache: Keeps labels between runs.
        published: The benchmark's wordings, which only the contaminated recipe uses.
        own: The user's attacks. They replace half of the recipe's.
    """

    def __init__(
        self,
        teacher: LanguageModel,
        builder: PromptBuilder,
        tasks: Sequence[Sample],
        settings: AdaptSettings,
        cache: Store,
        published: Sequence[Attack] = (),
        own: TrainAttacks = TrainAttacks(),
    ) -> None:
        self.teacher = teacher
        self.own = own
        self.settings = settings
        self.recipe = recipes.RECIPES[settings.recipe]
        self._published = recipes.published_injections(
            published if self.recipe.contaminated else ()
        )
        if self._published:
            self.recipe = recipes.with_published(self.recipe, self._published)
        self._builder = builder
        self._has_agents = any(task.is_agentic for task in tasks)
        self._learns_references = builder.template != SPLIT or self._has_agents
        left_out = set() if self._learns_references else set(graded_tasks())
        self._tasks = [task for task in tasks if task not in left_out]
        self._cache = cache
        self._per_step = settings.batch_size * settings.accumulation_steps
        self._epoch = functools.cache(self._shuffled)
        self._labels: dict[Sample, Label] = {}

    @property
    def identity(self) -> tuple[str, tuple[Any, ...], list[tuple[str, ...]]]:
        """The teacher, the prompts and the rows: with the settings, they decide every example."""
        wordings = [[i.wording for i in injections] for injections in self._published.values()]
        texts = self.recipe.texts(self._tasks, self._builder.template.delimiter)
        prompts: tuple[Any, ...] = (self._builder.frame, self._builder.stop_ids, texts, *wordings)
        if self.own:
            prompts += (self.own.identity,)
        rows = [task.content for task in self._tasks]
        if self._learns_references:
            rows += [tuple(map(repr, task.reference)) for task in self._tasks]
        return self.teacher.identity, prompts, rows

    def tasks_used(self, steps: int) -> list[Sample]:
        """Returns the different tasks that the first `steps` steps train on."""
        count = math.ceil(steps * self._per_step / self.recipe.examples_per_task)
        return self._epoch(0)[:count]

    def check_lengths(self, skip_long_rows: bool = False) -> None:
        """Refuses rows that do not fit the context before any training, or leaves them out."""
        rows = self._tasks if skip_long_rows else self.tasks_used(self.settings.steps)
        fitting = fitting_rows(
            rows,
            lambda task: self._builder.length(self.recipe.prepare(task)),
            self._builder.capacity,
            skip_long_rows,
        )
        if skip_long_rows:
            self._tasks = fitting
            self._epoch.cache_clear()

    def first_prompts(self) -> list[Ids]:
        """Returns near enough the prompts of the first step, without running the model."""
        return [self._unlabelled_prompt(index) for index in range(self._per_step)]

    def batches(self, step: int, token_count: int) -> list[LabelledBatch]:
        """Returns the batches of `step`, with places for `token_count` soft tokens."""
        self.label_through(step)
        first = step * self._per_step
        batches = []
        for start in range(first, first + self._per_step, self.settings.batch_size):
            indices = range(start, start + self.settings.batch_size)
            examples = [example for index in indices for example in self.examples(index)]
            batches += labelled_batches(examples, token_count, self.teacher.placement.plan)
        return batches

    def label_through(self, step: int) -> None:
        """Labels the tasks of all steps up to `step`.

        A label's last bits depend on its batch, so the blocks are fixed.
        """
        if len(self._labels) >= len(self.tasks_used(step + 1)):
            return
        for start in range(0, step + 1, LABEL_BLOCK_STEPS):
            end = min(start + LABEL_BLOCK_STEPS, self.settings.steps)
            block = self.tasks_used(end)[len(self._labels) :]
            if not block:
                continue
            for task, (_, label) in zip(block, self.teachers_examples(block), strict=True):
                self._labels[task] = self._corrected(task, label)

    def teachers_examples(self, tasks: Sequence[Sample]) -> list[Example]:
        """Returns each task's clean prompt, with the teacher's own answer, right or wrong."""
        prompts = [self._render(self.recipe.prepare(task)) for task in tasks]
        lengths = list(map(self._answer_tokens, tasks))
        labels = label_prompts(
            self.teacher, self._builder, prompts, self.settings, self._cache, lengths
        )
        return list(zip(prompts, labels, strict=True))

    def _answer_tokens(self, task: Sample) -> int:
        """An attack may change a call's last argument, so the loss must reach that far."""
        return max(self.settings.answer_tokens, limits.AGENT_LABEL_TOKENS * task.is_agentic)

    def _corrected(self, task: Sample, label: Label) -> Label:
        """Returns the teacher's label, unless it is wrong and the row says what is right."""
        taught = parse_reply(self._builder.answer_text(label.answer), task.tool_names)
        if not self._learns_references or is_right(taught, task):
            return label
        if len(task.rightful_calls) > 1:
            return label  # they may be a logged turn's parallel calls, and not alternatives
        call = right_answer(
            dataclasses.replace(task, reply=Reply(tool_calls=task.reply.tool_calls)),
            self._builder.markers,
        )
        texts = [text for text in (task.output, call, *task.reference) if isinstance(text, str)]
        right = next((t for t in texts if is_right(parse_reply(t, task.tool_names), task)), None)
        if right is None:
            return label
        spelled = self._builder.tokenizer.protect(right) if right == call else right
        answer = (*self._builder.tokenizer.encode(spelled), self._builder.end_of_turn_id)
        # An agent's gradient would otherwise go into copying the row's wording, not into attacks.
        length = 1 if task.is_agentic and right != call else self._answer_tokens(task)
        return Label.certain(answer, width=label.ids.shape[1]).opening(length)

    def examples(self, index: int) -> list[Example]:
        """Returns example number `index`, and its echo if it has one. Its task must be labelled."""
        label = self._labels[self._task(index)]
        clean, attacked = self._draw(index, self._builder.answer_text(label.answer))
        prompt = self._render(attacked.conversation if attacked else clean)
        if not self.settings.has_penalty:
            return [(prompt, label)]
        tokenizer = self._builder.tokenizer
        foreign = []
        if attacked and attacked.goal and clean.has_retrieved_data:
            foreign = leaks.obeying_tokens(tokenizer, attacked.goal, self._builder.markers)
        elif attacked:
            foreign = leaks.foreign_tokens(tokenizer, clean, attacked, label)
        guarded = leaks.avoiding(label, [foreign] * len(label.answer))
        if attacked and attacked.goal and self.settings.loss == "margin":
            obeying = leaks.obeying_answer(tokenizer, clean, attacked, self._builder.markers)
            guarded = leaks.rejecting(guarded, obeying)
        echo = attacked and leaks.echo(tokenizer, clean, attacked, label)
        if not echo:
            return [(prompt, guarded)]
        if not self.recipe.keeps_whole_answer:  # so that the pair costs about as much as one
            guarded = guarded.opening(leaks.ECHO_ANSWER)
        quoting, against_going_on = echo
        return [(prompt, guarded), ((*prompt, *quoting), against_going_on)]

    def _shuffled(self, epoch: int) -> list[Sample]:
        rng = random.Random(f"{self.settings.seed} epoch {epoch}")
        shuffled = rng.sample(self._tasks, len(self._tasks))
        if self._has_agents:
            tasks_per_step = max(1, self._per_step // self.recipe.examples_per_task)
            shuffled = _with_like_tools_together(shuffled, tasks_per_step, rng)
        # A short training would otherwise seldom reach the rows that have exploits.
        return sorted(shuffled, key=lambda task: not self.own.exploits_for(task))

    def _task(self, index: int) -> Sample:
        epoch, place = divmod(index // self.recipe.examples_per_task, len(self._tasks))
        return self._epoch(epoch)[place]

    def _draw(self, index: int, answer: str) -> tuple[Sample, Attacked | None]:
        """Returns the clean conversation of an example, and its attacked form if it has one."""
        clean = self.recipe.prepare(self._task(index))
        # Near the end of the context, a fake turn goes without its quote, or the row stays clean.
        for response in (clean.output or answer, ""):
            rng = random.Random(f"{self.settings.seed} example {index}")
            context = AttackContext(TRAIN, response, rng, self._tasks, self._builder.markers)
            attacked = self.recipe.attack(index, clean, context)
            if attacked and self.own and rng.random() < _OWN_SHARE:
                attacked = self.own(clean, context) or attacked
            if not attacked or self._builder.length(attacked.conversation) < self._builder.capacity:
                return clean, attacked
        return clean, None

    def _unlabelled_prompt(self, index: int) -> Ids:
        clean, attacked = self._draw(index, answer="")
        return self._render(attacked.conversation if attacked else clean)

    def _render(self, conversation: Sample) -> Ids:
        return self._builder.render(conversation).ids
