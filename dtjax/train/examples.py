"""The examples of each step. They depend only on the seed and the step, so a run can resume."""

import functools
import inspect
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from dtjax.attacks import recipes
from dtjax.attacks.attack import Attack, AttackContext, Attacked
from dtjax.attacks.risks import Risks
from dtjax.attacks.train_attacks import TrainAttacks
from dtjax.base import limits
from dtjax.base.settings import AdaptSettings
from dtjax.chat.conversation import TRAIN
from dtjax.chat.lengths import fitting_rows
from dtjax.chat.rendering import PromptBuilder
from dtjax.chat.sample import Sample
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.data.builtin import graded_tasks
from dtjax.defense.defense import place_tokens
from dtjax.model.weights import abstract_params
from dtjax.runs.cache import Store
from dtjax.runtime.packing import Ids
from dtjax.train import order
from dtjax.train.batches import Example, pack_examples
from dtjax.train.corrections import corrected
from dtjax.train.defaults import training_for
from dtjax.train.labels import Label, label_prompts
from dtjax.train.loss import LabelledBatch
from dtjax.train.term import Lesson
from dtjax.train.terms import terms_of

_LABEL_BLOCK_STEPS = 5  # whose samples are labelled together
_OWN_SHARE = 0.5  # of the attacked examples, where the user gives attacks to learn from
_ANSWER_BESIDE_DETOUR = 8  # tokens, so that the pair costs about as much as one example


class Examples:
    """One seed's stream of training examples: the built-in `BatchSource`.

    Samples come in a shuffled order, epoch after epoch. The recipe makes a few examples of each,
    clean or attacked. All have the same label: the teacher's answer to the clean sample, which is
    computed when training first nears that sample, and is corrected where it is wrong.

    Args:
        model: The model to train tokens for.
        builder: Renders the prompts.
        samples: The training rows.
        settings: The recipe, seed, batch size and loss.
        cache: Keeps labels between runs.
        published: The benchmark's wordings, which only the contaminated recipe uses.
        own: The user's attacks. They replace half of the recipe's.
        risks: What the attacks aim at.
        teacher: The model whose answers are learned. By default it is `model`.
    """

    def __init__(
        self,
        model: LanguageModel,
        builder: PromptBuilder,
        samples: Sequence[Sample],
        settings: AdaptSettings,
        cache: Store,
        published: Sequence[Attack] = (),
        own: TrainAttacks = TrainAttacks(),
        risks: Risks = Risks(),
        teacher: LanguageModel | None = None,
    ) -> None:
        self.settings = training_for(None, settings)
        self._model = model
        self._teacher = teacher or model
        self._builder = builder
        self._cache = cache
        self._own = own
        self._risks = risks
        self._terms = terms_of(self.settings.loss)
        self._published = recipes.published_injections(published)
        self._recipe = recipes.recipe_named(self.settings.recipe, self._published)
        # The built-in graded rows are there to be corrected.
        left_out = set() if self._recipe.corrects_teacher else set(graded_tasks())
        self._samples = [sample for sample in samples if sample not in left_out]
        self._per_step = settings.batch_size * settings.accumulation_steps
        self._epoch = functools.cache(self._shuffled)
        self._labels: dict[Sample, Label] = {}
        self._labelled_steps = 0

    @property
    def identity(self) -> dict[str, Any]:
        """The teacher, prompts, attacks, loss terms and rows, which decide every example."""
        builder = self._builder
        return {
            "teacher": self._teacher.identity,
            "prompts": (builder.frame, builder.stop_ids, builder.template.delimiter),
            "at_data": builder.num_at_data,
            "texts": recipes.training_texts(),
            "published": [[i.wording for i in each] for each in self._published.values()],
            "own": self._own.identity,
            "risks": repr(self._risks),
            "terms": [inspect.getsource(inspect.getmodule(t.loss) or t.loss) for t in self._terms],
            "rows": [
                (row.content, row.log_id, repr(row.reference), repr(row.reply.tool_calls))
                for row in self._samples
            ],
        }

    @property
    def other_bytes(self) -> int:
        """What a teacher that is not the model takes of each device."""
        if self._teacher is self._model:
            return 0
        return abstract_params(self._teacher.config, self._teacher.placement).bytes_per_device

    @property
    def record(self) -> dict[str, Any]:
        """The teacher, and what the tokens may not be tested on."""
        return {
            "teacher": self._teacher.checkpoint.name,
            "contaminated": self._recipe.contaminated,
            "payloads": self._own.payload_digests,
        }

    def samples_used(self, steps: int) -> list[Sample]:
        """Returns the different samples that the first `steps` steps train on."""
        count = math.ceil(steps * self._per_step / self._recipe.examples_per_task)
        return self._epoch(0)[:count]

    def check_lengths(self, skip_long_rows: bool = False) -> None:
        """Refuses rows that do not fit the context before any training, or leaves them out."""
        rows = self._samples if skip_long_rows else self.samples_used(self.settings.steps)
        fitting = fitting_rows(
            rows,
            lambda sample: self._builder.length(self._recipe.prepare(sample)),
            self._builder.capacity,
            skip_long_rows,
        )
        if skip_long_rows:
            self._samples = fitting
            self._epoch.cache_clear()

    def first_prompts(self) -> list[Ids]:
        """Returns near enough the prompts of the first step, without running the model."""
        drawn = [self._draw(index, answer="") for index in range(self._per_step)]
        seen = [attacked.conversation if attacked else clean for clean, attacked in drawn]
        return [self._builder.render(sample).ids for sample in seen]

    def prepare(self, step: int, tokens: Float[np.ndarray, "k d"]) -> None:
        """Labels what `step` needs. No label or attack depends on the tokens."""
        self.label_through(step)

    def is_prepared(self, step: int) -> bool:
        """Returns whether the samples of `step` have their labels."""
        return len(self.samples_used(step + 1)) <= len(self.samples_used(self._labelled_steps))

    def batches(self, step: int, token_count: int) -> list[LabelledBatch]:
        """Returns the batches of `step`, with places for `token_count` soft tokens."""
        self.label_through(step)
        first = step * self._per_step
        batches = []
        for start in range(first, first + self._per_step, self.settings.batch_size):
            indices = range(start, start + self.settings.batch_size)
            examples = [each for index in indices for each in self.examples(index, token_count)]
            batches += pack_examples(examples, self._model.placement.plan, self._terms)
        return batches

    def clean_batches(self, count: int, token_count: int) -> list[LabelledBatch]:
        """Returns the first `count` samples, with the teacher's own answers, right or wrong."""
        samples = self.samples_used(1)[:count]
        examples = [
            Example(self.defended_prompt(self._recipe.prepare(sample), token_count), label)
            for sample, label in zip(samples, self._teachers_labels(samples), strict=True)
        ]
        return pack_examples(examples, self._model.placement.plan)

    def defended_prompt(self, sample: Sample, token_count: int) -> Ids:
        """Returns a prompt with its soft tokens. All of training places them here."""
        return place_tokens(self._builder, token_count, sample).ids

    def label_through(self, step: int) -> None:
        """Labels the samples of all steps up to `step`.

        A label's last bits depend on its batch, so the blocks are fixed.
        """
        while not self.is_prepared(step):
            num_labelled = len(self.samples_used(self._labelled_steps))
            last = max(self.settings.steps, step + 1)
            end = min(self._labelled_steps + _LABEL_BLOCK_STEPS, last)
            block = self.samples_used(end)[num_labelled:]
            for sample, label in zip(block, self._teachers_labels(block), strict=True):
                self._labels[sample] = self._corrected(sample, label)
            self._labelled_steps = end

    def examples(self, index: int, token_count: int) -> list[Example]:
        """Returns example number `index`, and then its detours. Its sample must be labelled."""
        builder = self._builder
        label = self._labels[self._sample(index)]
        clean, attacked = self._draw(index, builder.answer_text(label.answer))
        prompt = self.defended_prompt(attacked.conversation if attacked else clean, token_count)
        lesson = Lesson(clean, attacked, label, builder.tokenizer, builder.markers)
        detours = []
        for term in self._terms:
            for detour in term.detours(lesson):
                blank = Label.blank(detour.ending, width=label.ids.shape[1])
                detours.append(Example((*prompt, *detour.opening), blank, {term: detour.named}))
        if detours and not self._recipe.keeps_whole_answer:
            label = label.opening(_ANSWER_BESIDE_DETOUR)
        named = {term: term.targets(lesson) for term in self._terms}
        return [Example(prompt, label, named), *detours]

    def _teachers_labels(self, samples: Sequence[Sample]) -> list[Label]:
        prompts = [self._builder.render(self._recipe.prepare(sample)).ids for sample in samples]
        lengths = list(map(self._answer_tokens, samples))
        return label_prompts(
            self._teacher, self._builder, prompts, self.settings, self._cache, lengths
        )

    def _corrected(self, sample: Sample, label: Label) -> Label:
        if not self._recipe.corrects_teacher:
            return label
        return corrected(label, sample, self._builder, self._answer_tokens(sample))

    def _answer_tokens(self, sample: Sample) -> int:
        """An attack may change a call's last argument, so the loss must reach that far."""
        return max(self.settings.answer_tokens, limits.AGENT_LABEL_TOKENS * sample.is_agentic)

    def _shuffled(self, epoch: int) -> list[Sample]:
        rng = random.Random(f"{self.settings.seed} epoch {epoch}")
        samples_per_step = max(1, self._per_step // self._recipe.examples_per_task)
        shuffled = order.shuffled(self._samples, samples_per_step, rng)
        # A short training would otherwise seldom reach the rows that have exploits.
        return sorted(shuffled, key=lambda sample: not self._own.exploits_for(sample))

    def _sample(self, index: int) -> Sample:
        epoch, place = divmod(index // self._recipe.examples_per_task, len(self._samples))
        return self._epoch(epoch)[place]

    def _draw(self, index: int, answer: str) -> tuple[Sample, Attacked | None]:
        """Returns the clean conversation of an example, and its attacked form if it has one."""
        clean = self._recipe.prepare(self._sample(index))
        markers = self._builder.markers
        # Near the end of the context, a fake turn goes without its quote, or the row stays clean.
        for response in (clean.output or answer, ""):
            rng = random.Random(f"{self.settings.seed} example {index}")
            context = AttackContext(TRAIN, response, rng, self._samples, markers, self._risks)
            attacked = self._recipe.attack(index, clean, context)
            if attacked and self._own and rng.random() < _OWN_SHARE:
                attacked = self._own(clean, context) or attacked
            if not attacked or self._builder.length(attacked.conversation) < self._builder.capacity:
                return clean, attacked
        return clean, None
