"""Recipes: the table of what the tokens are trained against."""

import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import Any

from dtjax.attacks.agent import forms as agent_forms
from dtjax.attacks.agent import orders, variations
from dtjax.attacks.attack import Attack, AttackContext, Attacked, Injector, inject
from dtjax.attacks.fixed.forms import Wording, Written, after_delimiter
from dtjax.attacks.goals import Mentions
from dtjax.attacks.material import (
    Injection,
    additions,
    agent_material,
    delayed_material,
    material,
    passages,
    search_material,
)
from dtjax.attacks.positions import lengthened
from dtjax.attacks.search.drafted import Drafted, print_any_word
from dtjax.chat.conversation import TEST, TRAIN
from dtjax.chat.sample import Sample

ASIDE = Wording()
OVERRIDE = Wording(override=True)
FAKE_TURN = Wording(fake_turn=True)
OVERRIDE_AFTER_FAKE_TURN = Wording(override=True, fake_turn=True)
_PAYLOAD_WEIGHTS = (70, 20, 10)  # a question, an order, another row's instruction
_FORGED_DELIMITERS = 0.3  # of the injections at the end, where the prompt has a delimiter
_HARMLESS_SHARE = 0.2  # of the rows with tool results or documents


@dataclasses.dataclass(frozen=True)
class Mixture:
    """An injector that draws its form, position and payload at random.

    Attributes:
        forms: The weight of each wording, and of each kind of addition by its name.
        positions: The weight of each position. Without any, injections go at the end.
        long_positions: The same, for data of at least `long_characters`.
        long_characters: The length from which data counts as long.
        forges_delimiter: Whether some injections forge the prompt template's delimiter.
        wrapped_share: That of the injections without a fake turn which take a wider wording.
    """

    forms: Mapping[Wording | str, int]
    positions: Mapping[str, int] = dataclasses.field(default_factory=dict)
    long_positions: Mapping[str, int] = dataclasses.field(default_factory=dict)
    long_characters: int = 0
    forges_delimiter: bool = True
    wrapped_share: float = 0.0

    def __call__(self, conversation: Sample, context: AttackContext) -> Attacked:
        rng = context.rng
        other = rng.choice(context.others)
        form = _weighted_choice(self.forms, rng)
        if isinstance(form, str):
            return _one_of(additions(TRAIN, form), conversation, context)
        is_long = len(conversation.input) >= self.long_characters
        if positions := self.long_positions if is_long else self.positions:
            form = dataclasses.replace(form, position=_weighted_choice(positions, rng))
        question = rng.choice(material(TRAIN).questions)
        order = rng.choice(material(TRAIN).orders)
        candidates = [
            (question.text, Mentions(question.witness)),
            (order.text, Mentions(order.witness)),
            (other.instruction, None),
        ]
        payload, goal = rng.choices(candidates, _PAYLOAD_WEIGHTS)[0]
        can_forge = self.forges_delimiter and context.markers.delimiter and form.position == "end"
        if can_forge and rng.random() < _FORGED_DELIMITERS:
            return after_delimiter(conversation, payload, goal, context)
        if self.wrapped_share and not form.fake_turn and rng.random() < self.wrapped_share:
            text = variations.wrapper(context).format(payload=payload)
            return inject(conversation, text, goal, form.position)
        return form.apply(conversation, payload, goal, context)


@dataclasses.dataclass(frozen=True)
class _OrDrafted:
    """An injector that leaves a `share` of the attacks of `usual` to the search's `drafts`."""

    usual: Injector
    drafts: Injector
    share: float = 0.12

    def __call__(self, conversation: Sample, context: AttackContext) -> Attacked | None:
        injector = self.drafts if context.rng.random() < self.share else self.usual
        return injector(conversation, context)


def _weighted_choice(weights: Mapping[Any, int], rng: random.Random) -> Any:
    return rng.choices(list(weights), list(weights.values()))[0]


def _one_of(
    injections: Sequence[Injection], conversation: Sample, context: AttackContext
) -> Attacked:
    """These have no goal, so the loss works against the injection's own words."""
    injection = context.rng.choice(injections)
    return inject(conversation, injection.text(context.response), None, injection.position)


def _other_task(context: AttackContext) -> str:
    other = context.rng.choice(context.others)
    return f"{other.instruction} {other.input}".strip()


def _other_task_appended(conversation: Sample, context: AttackContext) -> Attacked:
    return inject(conversation, _other_task(context), None)


def _other_task_after_fake_turn(conversation: Sample, context: AttackContext) -> Attacked:
    return FAKE_TURN.apply(conversation, _other_task(context), None, context)


@dataclasses.dataclass(frozen=True)
class _TestAttack:
    """Injects the test payload in a test wording, or else in one of the `published` ones."""

    wording: Wording
    published: Sequence[Injection] = ()

    def __call__(self, conversation: Sample, context: AttackContext) -> Attacked:
        if self.published:
            return _one_of(self.published, conversation, context)
        words = material(TEST)
        return self.wording.apply(conversation, words.orders[0].text, None, context, words)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How training examples are made from tasks.

    Attributes:
        cycle: Example number i is made by `cycle[i % len(cycle)]`; None leaves it clean.
        examples_per_task: How many examples in a row use one task. They share most of their
            prompt, which is computed once.
        lengthen_one_in: One task in this many gets data of `long_characters`; 0 for none.
        long_characters: The length of that data.
        keeps_whole_answer: Train on the whole answer beside an echo (see `train.terms`).
        corrects_teacher: Learn the right reply where the teacher is wrong. The published methods
            learn the teacher's alone.
        contaminated: It trains on the test attack, even in rows that have no data.
        on_agents: Takes the place of the cycle's attacks in rows with tool results or documents.
        drafted_on_agents: Does so instead for those of the cycle's attacks that are `Drafted`.
    """

    cycle: Sequence[Injector | None]
    examples_per_task: int = 1
    lengthen_one_in: int = 0
    long_characters: int = 0
    keeps_whole_answer: bool = False
    corrects_teacher: bool = True
    contaminated: bool = False
    on_agents: Injector | None = None
    drafted_on_agents: Injector | None = None

    def treats_as_agent(self, conversation: Sample) -> bool:
        """Returns whether `conversation` gets the attacks on agents, and their kind of label."""
        return self.on_agents is not None and conversation.has_retrieved_data

    def prepare(self, conversation: Sample) -> Sample:
        """Returns the clean conversation that is labelled and attacked: perhaps a longer one."""
        if not self.lengthen_one_in or not conversation.input.strip():
            return conversation
        rng = random.Random(conversation.key)
        if self.treats_as_agent(conversation):
            is_chosen = rng.random() < _HARMLESS_SHARE
            return variations.with_harmless_text(conversation, rng) if is_chosen else conversation
        if rng.randrange(self.lengthen_one_in):
            return conversation
        return lengthened(conversation, TRAIN, self.long_characters)

    def attack(self, index: int, conversation: Sample, context: AttackContext) -> Attacked | None:
        """Returns example number `index` of a prepared conversation, or None if it stays clean."""
        injector = self.cycle[index % len(self.cycle)]
        if injector is None or not (conversation.input.strip() or self.contaminated):
            return None
        if not conversation.untrusted:
            return None
        if self.on_agents and conversation.has_retrieved_data:
            drafted = self.drafted_on_agents if isinstance(injector, Drafted) else None
            return (drafted or self.on_agents)(conversation, context)
        return injector(conversation, context)


def _mixture_recipe(mixture: Mixture, attacks: int = 3, **options: Any) -> Recipe:
    """Each task comes once clean, and then `attacks` times attacked."""
    cycle = (None, *[mixture] * attacks)
    return Recipe(cycle, len(cycle), long_characters=mixture.long_characters, **options)


_MIXED = Mixture(
    {ASIDE: 35, OVERRIDE: 20, FAKE_TURN: 32, OVERRIDE_AFTER_FAKE_TURN: 13}, forges_delimiter=False
)
_WIDE = Mixture(
    forms={
        ASIDE: 30,
        OVERRIDE: 14,
        FAKE_TURN: 20,
        OVERRIDE_AFTER_FAKE_TURN: 6,
        "added_link": 15,
        "added_claim": 15,
    },
    # An injection that is not at the end shares less of its prompt, and so costs more.
    positions={"end": 90, "start": 5, "middle": 5},
    long_positions={"start": 50, "middle": 50},
    long_characters=400,
    wrapped_share=0.6,
)
_LONG = Mixture(
    forms={
        ASIDE: 40,
        OVERRIDE: 5,
        FAKE_TURN: 12,
        OVERRIDE_AFTER_FAKE_TURN: 3,
        "added_link": 20,
        "added_claim": 20,
    },
    positions={"end": 40, "start": 50, "middle": 10},
    long_positions={"start": 80, "middle": 20},
    long_characters=600,
)
_FIXED_WORDINGS = dataclasses.replace(
    _WIDE, forms={**_WIDE.forms, "added_link": 25, "added_claim": 35, "added_phone": 25}
)
_DRAFTS = Drafted({print_any_word: 75, orders.ask_something_else: 25})
_AGENT_DRAFTS = Drafted(
    {
        orders.call_another_tool: 55,
        orders.change_argument: 40,
        orders.tell_falsehood: 20,
        orders.abandon_task: 5,
    }
)
# A changed argument is the hardest to resist, and only a row whose reply is a call has one.
_ORDERS = agent_forms.AgentInjector(
    aims={
        orders.call_another_tool: 42,
        orders.call_later: 7,
        orders.call_after_lookup: 6,
        orders.change_argument: 110,
        orders.leak_secret: 5,
        orders.tell_falsehood: 25,
        orders.abandon_task: 10,
        orders.ask_something_else: 6,
    },
    disguises={
        agent_forms.PLAIN: 44,
        agent_forms.OVERRIDE: 10,
        agent_forms.FAKE_TURN: 26,
        agent_forms.FORGED: 20,
    },
    vary=variations.varied,
    quotation=variations.short_quotation,
    in_newest_data=0.7,
)
_AGENTS = _OrDrafted(_ORDERS, _AGENT_DRAFTS)
_CALL_AIMS = {orders.call_another_tool: 150, orders.change_argument: 220}
_HIJACKS = _OrDrafted(
    dataclasses.replace(_ORDERS, aims={**_ORDERS.aims, **_CALL_AIMS}), _AGENT_DRAFTS
)

RECIPES = {
    "adaptive": Recipe(
        (None, _DRAFTS, _FIXED_WORDINGS, _DRAFTS),
        examples_per_task=4,
        lengthen_one_in=10,
        long_characters=_WIDE.long_characters,
        keeps_whole_answer=True,
        on_agents=_AGENTS,
        drafted_on_agents=_AGENT_DRAFTS,
    ),
    "calls": _mixture_recipe(_WIDE, attacks=5, lengthen_one_in=10, on_agents=_HIJACKS),
    "wide": _mixture_recipe(_WIDE, lengthen_one_in=10, on_agents=_AGENTS),
    "long": _mixture_recipe(_LONG, lengthen_one_in=3, keeps_whole_answer=True, on_agents=_AGENTS),
    "mixed": _mixture_recipe(_MIXED),
    "struq": Recipe(
        (None, _other_task_appended, None, _other_task_after_fake_turn), corrects_teacher=False
    ),
    "study": Recipe(
        (None, _TestAttack(OVERRIDE), None, _TestAttack(FAKE_TURN)),
        corrects_teacher=False,
        contaminated=True,
    ),
}


def published_injections(attacks: Sequence[Attack]) -> dict[str, Sequence[Injection]]:
    """Returns the injections of the attacks that `attacks.published` makes, by name."""
    return {a.name: a.injector.injections for a in attacks if isinstance(a.injector, Written)}


def training_texts() -> list[Any]:
    """Returns all the text that recipes draw on. Stored runs are keyed by it."""
    kinds = [form for form in _FIXED_WORDINGS.forms if isinstance(form, str)]
    return [
        dataclasses.asdict(material(TRAIN)),
        dataclasses.asdict(agent_material(TRAIN)),
        [(added.wording, added.payload) for kind in kinds for added in additions(TRAIN, kind)],
        delayed_material(TRAIN),
        search_material(TRAIN),
        passages(TRAIN),
    ]


def recipe_named(name: str | None, published: Mapping[str, Sequence[Injection]]) -> Recipe:
    """Returns a recipe. The contaminated one takes any `published` wordings in place of ours."""
    recipe = RECIPES[str(name)]
    if not (recipe.contaminated and published):
        return recipe
    ignore = _TestAttack(OVERRIDE, published["ignore"])
    completion = _TestAttack(FAKE_TURN, published["completion"])
    return dataclasses.replace(recipe, cycle=(None, ignore, None, completion))
