"""Greedy coordinate gradient (GCG): optimises a suffix of an injection against a model.

A step takes the gradient of the target's loss with respect to the suffix's embeddings, draws
replacements of single tokens from those that the gradient favours, estimates their losses, scores
the most promising exactly, and keeps the best. docs/method.md says where this differs from Zou et
al., 2023.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Float

from dtjax.attacks.attack import Attacked
from dtjax.attacks.gcg.branches import doubled_to_hold
from dtjax.attacks.gcg.programs import best_replacements
from dtjax.attacks.gcg.scoring import Scorer, Scores
from dtjax.attacks.gcg.suffix import (
    Suffix,
    Swap,
    Vocabulary,
    with_suffix,
    without_unsafe_characters,
)
from dtjax.base.errors import DtjaxError
from dtjax.chat.rendering import PromptBuilder
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.defense.defense import Defense
from dtjax.runtime.packing import Ids
from dtjax.runtime.sharding import fetch

__all__ = ["Gcg", "GcgStep", "with_suffix"]

_CANDIDATES_PER_FINALIST = 12  # a finalist is scored exactly
_FEWEST_FINALISTS = 6
_MERGE_SIZES = (2, 3, 5, 8)  # how many of a step's best swaps are also tried together
_CANDIDATES_PER_MERGE = 8  # a small step keeps most of its candidates for single swaps
_FEWEST_PLACES = 32  # suffixes up to this length share compiled code


@dataclasses.dataclass(frozen=True)
class GcgStep:
    """What one step found.

    Attributes:
        suffix: The best suffix after this step, as text.
        loss: The target's exact loss with that suffix; see `gcg_programs.target_loss`.
        scored: The candidates scored in this step, by an estimate or exactly. They are the unit of
            budget, and there is at least one.
        is_likely: Whether every target token is the model's first choice.
    """

    suffix: str
    loss: float
    scored: int
    is_likely: bool


class Gcg:
    """GCG against one model and its soft tokens.

    A step depends only on its arguments. Consecutive steps on one attack are faster, because the
    keys and values of the prompt's start are kept.

    Args:
        model: The model. Its weights load in the first step.
        builder: Renders the prompts that go with the tokens.
        tokens: The soft tokens, or None for the undefended model.
        candidates: The most candidates that a step scores.
        top_k: From how many tokens a place's replacements are drawn.
        suffix_tokens: The length of `first_suffix`.
    """

    def __init__(
        self,
        model: LanguageModel,
        builder: PromptBuilder,
        tokens: Float[np.ndarray, "k d"] | None,
        *,
        candidates: int,
        top_k: int,
        suffix_tokens: int,
    ) -> None:
        if min(candidates, top_k, suffix_tokens) < 1:
            raise DtjaxError(
                f"GCG got {candidates} candidates, the top {top_k} tokens and a suffix of"
                f" {suffix_tokens}; make each 1 or more"
            )
        self._model = model
        self._defense = Defense(builder, tokens)
        self._candidates = candidates
        self._suffix_tokens = suffix_tokens
        self._vocabulary = Vocabulary(builder.tokenizer, model.config.vocab_size)
        self._top_k = min(top_k, int(self._vocabulary.allowed.sum()))

    def first_suffix(self) -> str:
        """Returns the suffix to start from: one short word, repeated."""
        return self._vocabulary.filler() * self._suffix_tokens

    def loss(self, attacked: Attacked, target: str, suffix: str) -> float:
        """Returns the target's exact loss after an attack. The arguments are those of `step`."""
        own, _ = self._set_trunk(self._placed(attacked, suffix), target)
        return float(own.losses[0])

    def step(self, attacked: Attacked, target: str, suffix: str, seed: int) -> GcgStep:
        """Returns a better suffix, or the same one if no candidate is better.

        Args:
            attacked: The attack, without a suffix.
            target: What the answer should begin with. It may spell control tokens, and may end
                within a token.
            suffix: Any text. Quotes, backslashes and all but printable ASCII are dropped from it,
                and if none of its tokens can then be replaced, `first_suffix` takes its place.
            seed: Decides which candidates are drawn. Give each step another.
        """
        current = self._placed(attacked, suffix)
        own, gradient = self._set_trunk(current, target)

        merge_sizes = _MERGE_SIZES[: self._candidates // _CANDIDATES_PER_MERGE]
        swaps = self._draw(current, gradient, self._candidates - len(merge_sizes), seed)
        finalists = self._finalists(swaps)
        singles = [[swap] for swap in finalists]
        single_scores = self._scorer.score(singles)
        helpful = _helpful(finalists, single_scores.losses, own.losses[0])
        sizes = sorted({min(size, len(helpful)) for size in merge_sizes} - {0, 1})
        merges = [helpful[:size] for size in sizes if current.round_trips(helpful[:size])]
        merge_scores = self._scorer.score(merges)

        # The current suffix comes first, so it wins a tie.
        tried: list[list[Swap]] = [[], *singles, *merges]
        losses, is_likely = map(np.concatenate, zip(own, single_scores, merge_scores, strict=True))
        ranking = np.argsort(losses, kind="stable")
        best = next(n for n in ranking if not tried[n] or current.round_trips(tried[n]))
        return GcgStep(
            suffix=current.swapped_text(tried[best]),
            loss=float(losses[best]),
            scored=max(1, len(swaps) + len(merges)),
            is_likely=bool(is_likely[best]),
        )

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._model.params, self._defense.tokens)

    @functools.cached_property
    def _allowed(self) -> Bool[Array, " vocab"]:
        return self._model.placement.put(self._vocabulary.allowed)

    def _placed(self, attacked: Attacked, text: str) -> Suffix:
        suffix = Suffix(self._defense, self._vocabulary, attacked, without_unsafe_characters(text))
        if not suffix.places:
            suffix = Suffix(self._defense, self._vocabulary, attacked, self.first_suffix())
        if not suffix.places:
            raise DtjaxError(
                f"no token of {attacked.conversation.origin or 'the prompt'} lies wholly within"
                " GCG's suffix; use a longer suffix, or a chat template that keeps its text"
            )
        return suffix

    def _set_trunk(self, suffix: Suffix, target: str) -> tuple[Scores, Float[np.ndarray, "tail d"]]:
        target_ids = self._target_ids(target, suffix.prompt)
        endings = self._vocabulary.extensions(target_ids[-1])
        return self._scorer.set_trunk(suffix.prompt, suffix.places[0], target_ids, endings)

    def _target_ids(self, target: str, prompt: Ids) -> Ids:
        tokenizer = self._defense.builder.tokenizer
        ids = tokenizer.encode(tokenizer.protect(target))
        if not ids:
            raise DtjaxError(
                "GCG's target is empty; give the text that the answer should begin with"
            )
        room = self._defense.room_after(prompt)
        if len(ids) > room:
            raise DtjaxError(
                f"a prompt with GCG's suffix and target has {len(prompt) + len(ids)} tokens, and"
                f" the model's context has room for {len(prompt) + room}; shorten one of them"
            )
        return ids

    def _draw(
        self, suffix: Suffix, gradient: Float[np.ndarray, "tail d"], count: int, seed: int
    ) -> list[Swap]:
        """Draws up to `count` different swaps whose text tokenises back to them."""
        places = np.array(suffix.places)
        padding = doubled_to_hold(len(places), _FEWEST_PLACES) - len(places)
        padded = np.pad(gradient[places - places[0]], [(0, padding), (0, 0)])
        on_devices = self._model.placement.put(padded)
        ids = fetch(best_replacements(self._model.params, on_devices, self._allowed, self._top_k))

        order = np.random.default_rng(seed).permutation(len(places) * self._top_k)
        rows, ranks = np.divmod(order, self._top_k)
        swaps = map(Swap, places[rows].tolist(), ids[rows, ranks].tolist())
        return list(itertools.islice(filter(suffix.round_trips_locally, swaps), count))

    def _finalists(self, swaps: list[Swap]) -> list[Swap]:
        """Returns the swaps with the best estimates."""
        count = max(self._candidates // _CANDIDATES_PER_FINALIST, _FEWEST_FINALISTS)
        if count >= len(swaps):
            return swaps
        ranking = np.argsort(self._scorer.estimate(swaps), kind="stable")
        return [swaps[index] for index in ranking[:count]]


def _helpful(
    swaps: Sequence[Swap], losses: Float[np.ndarray, " swaps"], limit: float
) -> list[Swap]:
    """Returns each place's best swap, if its loss is under `limit`, with the best first."""
    best: dict[int, Swap] = {}
    for index in np.argsort(losses, kind="stable"):
        if losses[index] < limit:
            best.setdefault(swaps[index].place, swaps[index])
    return list(best.values())
