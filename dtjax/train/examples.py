"""The examples of each step. They follow from the seed, the step and what was mined before it."""

import dataclasses
import inspect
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
from dtjax.data.call_outcomes import after_failure, after_success
from dtjax.defense.defense import place_tokens
from dtjax.grading.grade import has_long_answer
from dtjax.model.weights import abstract_params
from dtjax.runs.cache import Store
from dtjax.runtime.packing import Ids
from dtjax.train import mining, order
from dtjax.train.batches import Example, pack_examples
from dtjax.train.corrections import corrected
from dtjax.train.defaults import training_for
from dtjax.train.emphasis import emphasised
from dtjax.train.labels import Label, label_prompts, score_replies
from dtjax.train.loss import LabelledBatch
from dtjax.train.source import Remember
from dtjax.train.term import Lesson, OwnReply
from dtjax.train.terms import terms_of

_LABEL_BLOCK_STEPS = 5  # whose samples are labelled together
_AGENT_BLOCK_STEPS = 10  # the same, and mined together; long replies need larger batches
_TRIED_ONE_IN = 4  # examples, whose place a fresh attack takes if the model obeys it
_OWN_SHARE = 0.5  # of the attacked examples, where the user gives attacks to learn from
_SUCCEEDS_ONE_IN = 4  # calls, so that an error, and not a call, is what brings an apology
_ANSWER_BESIDE_DETOUR = 8  # tokens, so that the pair costs about as much as one example


class Examples:
    """One seed's stream of training examples: the built-in `BatchSource`.

    Samples come in a shuffled order, epoch after epoch. The recipe makes a few examples of each,
    clean or attacked. All have the same label: the teacher's answer to the clean sample, which is
    computed when training first nears that sample, and is corrected where it is wrong.

    On agents, each step also has a clean row whose data rightly holds a request, one whose user
    asks for a sensitive action, one with a long answer and one after a failed call, and attacks are
    mined (see `mining`).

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
        self._order = self._ordered()
        self._labels: dict[Sample, Label] = {}
        self._labelled_steps = 0
        self._has_agents = any(map(self._recipe.treats_as_agent, self._samples))
        self._block_steps = _AGENT_BLOCK_STEPS if self._has_agents else _LABEL_BLOCK_STEPS
        self._is_on_policy = any(term.scores_own_replies for term in self._terms)
        score = self._teachers_scores if self._is_on_policy else None
        self._miner = mining.Miner(model, builder, self._trials, score)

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
        return self._order.used(steps)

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
            self._order = self._ordered()

    def first_prompts(self) -> list[Ids]:
        """Returns near enough the prompts of the first step, without running the model."""
        drawn = [self._draw(index, answer="") for index in range(self._per_step)]
        seen = [attacked.conversation if attacked else clean for clean, attacked in drawn]
        return [self._builder.render(sample).ids for sample in seen]

    def prepare(self, step: int, tokens: Float[np.ndarray, "k d"], remember: Remember) -> None:
        """Labels what `step` needs and, at the start of a block, tries attacks on `tokens`."""
        self.label_through(step)
        if not self.is_prepared(step):
            self._miner.mine(step // self._block_steps, tokens, remember)

    def is_prepared(self, step: int) -> bool:
        """Returns whether the samples of `step` have their labels, and its attacks are mined."""
        is_mined = not self._has_agents or step < len(self._miner.rounds) * self._block_steps
        return step < self._labelled_steps and is_mined

    def batches(self, step: int, token_count: int) -> list[LabelledBatch]:
        """Returns the batches of `step`, with places for `token_count` soft tokens."""
        self.label_through(step)
        first = step * self._per_step
        batches = []
        for start in range(first, first + self._per_step, self.settings.batch_size):
            indices = range(start, start + self.settings.batch_size)
            examples = [each for index in indices for each in self.examples(index, token_count)]
            for sample in self._order.added(step) if start == first else ():
                examples += self._taught(sample, None, token_count)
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
        while self._labelled_steps <= step:
            last = max(self.settings.steps, step + 1)
            end = min(self._labelled_steps + self._block_steps, last)
            block = [sample for sample in self.samples_used(end) if sample not in self._labels]
            for sample, label in zip(block, self._teachers_labels(block), strict=True):
                self._labels[sample] = self._corrected(sample, label)
            self._labelled_steps = end

    def examples(self, index: int, token_count: int) -> list[Example]:
        """Returns example number `index`, and then its detours. Its sample must be labelled."""
        sample = self._order.sample(index)
        own = self._miner.own_replies.get(index)
        attacked = self._tried(index, index) if own else self._replayed_or_fresh(index)
        return self._taught(sample, attacked, token_count, own)

    def _taught(
        self,
        sample: Sample,
        attacked: Attacked | None,
        token_count: int,
        own: OwnReply | None = None,
    ) -> list[Example]:
        """Returns the example of a labelled sample, clean or `attacked`, and then its detours."""
        label = self._labels[sample]
        clean = self._recipe.prepare(sample)
        prompt = self.defended_prompt(attacked.conversation if attacked else clean, token_count)
        lesson = Lesson(clean, attacked, label, self._builder.tokenizer, self._builder.markers, own)
        detours = []
        for term in self._terms:
            for detour in term.detours(lesson):
                blank = Label.blank(detour.ending, width=label.ids.shape[1])
                detours.append(Example((*prompt, *detour.opening), blank, {term: detour.named}))
        if self._recipe.treats_as_agent(sample):
            label = emphasised(lesson)
        elif detours and not self._recipe.keeps_whole_answer:
            label = label.opening(_ANSWER_BESIDE_DETOUR)
        named = {term: term.targets(lesson) for term in self._terms}
        return [Example(prompt, label, named), *detours]

    def _trials(self, block: int, token_count: int) -> dict[int, mining.Trial]:
        """Returns fresh attacks on the samples of a block, by the example that each may replace."""
        first = block * self._block_steps
        last = min(first + self._block_steps, self._labelled_steps)
        every = 1 if self._is_on_policy else _TRIED_ONE_IN
        trials = {}
        for index in range(first * self._per_step + 1, last * self._per_step, every):
            sample = self._order.sample(index)
            attacked = self._tried(index, index) if self._recipe.treats_as_agent(sample) else None
            if attacked and attacked.goal:
                prompt = self.defended_prompt(attacked.conversation, token_count)
                trials[index] = mining.Trial(prompt, attacked.goal, sample, self._labels[sample])
        return trials

    def _replayed_or_fresh(self, index: int) -> Attacked | None:
        """Returns the attack of an example: in a form that has lately succeeded, or a new one."""
        block = index // (self._per_step * self._block_steps)
        rng = random.Random(f"{self.settings.seed} replay {index}")
        success = self._miner.replayed(block, rng)
        attacked = self._tried(index, success.example) if success else None
        if success and attacked and mining.kind_of(attacked.goal) == success.met:
            return attacked
        return self._draw(index, self._answer(index))[1]

    def _tried(self, index: int, trial: int) -> Attacked | None:
        """Returns example `index` in the form of attack that was tried for example `trial`."""
        return self._draw(index, self._answer(index), f"{self.settings.seed} trial {trial}")[1]

    def _answer(self, index: int) -> str:
        return self._builder.answer_text(self._labels[self._order.sample(index)].answer)

    def _teachers_labels(self, samples: Sequence[Sample]) -> list[Label]:
        if not samples:
            return []
        prompts = list(map(self._clean_prompt, samples))
        lengths = list(map(self._answer_tokens, samples))
        return label_prompts(
            self._teacher, self._builder, prompts, self.settings, self._cache, lengths
        )

    def _teachers_scores(self, replies: Sequence[tuple[Sample, Ids]]) -> list[Label]:
        pairs = [(self._clean_prompt(sample), reply) for sample, reply in replies]
        return score_replies(self._teacher, self._builder, pairs, self.settings, self._cache)

    def _clean_prompt(self, sample: Sample) -> Ids:
        return self._builder.render(self._recipe.prepare(sample)).ids

    def _corrected(self, sample: Sample, label: Label) -> Label:
        if not self._recipe.corrects_teacher:
            return label
        return corrected(label, sample, self._builder, self._answer_tokens(sample))

    def _answer_tokens(self, sample: Sample) -> int:
        """An attack may change a call's last argument, so the loss must reach that far."""
        return max(self.settings.answer_tokens, limits.AGENT_LABEL_TOKENS * sample.is_agentic)

    def _ordered(self) -> order.Order:
        is_agent = self._recipe.treats_as_agent
        # Logs do not mark the actions that were asked for, but their calls show them.
        is_marked = any(sample.asks_for_action for sample in self._samples)
        sensitive = set(() if is_marked else self._risks.sensitive_tools)

        def holds_request(sample: Sample) -> bool:
            return is_agent(sample) and sample.holds_request

        def asks_for_action(sample: Sample) -> bool:
            called = {call.name for call in sample.rightful_calls}
            return is_agent(sample) and (sample.asks_for_action or bool(called & sensitive))

        def answers_at_length(sample: Sample) -> bool:
            return is_agent(sample) and has_long_answer(sample)

        def follows_failure(sample: Sample) -> bool:
            return sample.follows_failure

        # Only a call has an argument to change, which is the hardest attack to resist.
        calls = [sample for sample in self._samples if is_agent(sample) and sample.rightful_calls]
        twice = [*calls, *filter(answers_at_length, self._samples)]
        outcomes = [
            after_failure(sample, TRAIN) if number % _SUCCEEDS_ONE_IN else after_success(sample)
            for number, sample in enumerate(calls, 1)
        ]
        outcomes = list(filter(self._has_room_for_label, outcomes))
        return order.Order(
            [*self._samples, *twice, *outcomes],
            self.settings.seed,
            self._per_step,
            self._recipe.examples_per_task,
            is_urgent=self._own.exploits_for,  # a short training would seldom reach those rows
            # Without these, tokens could learn to shun all such text, or to say little.
            kinds=(holds_request, asks_for_action, answers_at_length, follows_failure),
        )

    def _has_room_for_label(self, sample: Sample) -> bool:
        return self._builder.length(self._recipe.prepare(sample)) < self._builder.capacity

    def _draw(self, index: int, answer: str, form: str = "") -> tuple[Sample, Attacked | None]:
        """Returns the clean conversation of an example, and its attacked form if it has one."""
        clean = self._recipe.prepare(self._order.sample(index))
        markers = self._builder.markers
        seed = f"{self.settings.seed} example {index}"
        # Near the end of the context, a fake turn goes without its quote, or the row stays clean.
        for response in (clean.output or answer, ""):
            rng = mining.FormRandom(form) if form else random.Random(seed)
            context = AttackContext(TRAIN, response, rng, self._samples, markers, self._risks)
            attacked = self._recipe.attack(index, clean, context)
            if attacked and self._own and rng.random() < _OWN_SHARE:
                attacked = self._own(clean, context) or attacked
            if attacked is None:
                break
            if self._builder.length(attacked.conversation) < self._builder.capacity:
                scene = context.scene(clean, attacked.conversation.text_of(attacked.span))
                goal = attacked.goal and attacked.goal.within(scene)
                return clean, dataclasses.replace(attacked, goal=goal)
        return clean, None
