"""GCG on a defended model, with each step kept so that a run resumes."""

import dataclasses

from dtjax.attacks.attack import Attacked
from dtjax.attacks.gcg.rounds import SuffixSearch
from dtjax.attacks.gcg.step import Gcg, GcgStep, with_suffix
from dtjax.backends.chat_model import ChatModel
from dtjax.backends.local import LocalModel
from dtjax.base import storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import AdaptiveSettings
from dtjax.chat.conversation import Span
from dtjax.defense.words import Rewrite, unchanged
from dtjax.runs.cache import Store

_END_MARK = "\U000f0fff"  # a private character, which follows an injection through a rewrite
NEEDS_WEIGHTS = "GCG needs a model's weights; against a server, use --method search"


def suffix_search(
    local: ChatModel, settings: AdaptiveSettings, candidates: int, store: Store
) -> SuffixSearch:
    """Returns GCG's steps and loss on a model's weights, under its defense.

    Args:
        local: The model to attack, which must be a `LocalModel`.
        settings: GCG's sizes.
        candidates: How many a step scores.
        store: Keeps the steps and losses.
    """
    if not isinstance(local, LocalModel):
        raise DtjaxError(NEEDS_WEIGHTS)
    defense = local.defense
    without_words = dataclasses.replace(defense, words=unchanged)
    sizes = {
        "candidates": candidates,
        "top_k": settings.top_k,
        "suffix_tokens": settings.suffix_tokens,
    }
    gcg = Gcg(local.model, defense.builder, defense.tokens, **sizes)
    tokens = None if defense.tokens is None else defense.tokens.tolist()
    identity = storage.digest(local.model.identity, tokens, sizes)

    def key_of(seen: Attacked, target: str, suffix: str) -> tuple[object, ...]:
        prompt = without_words.prompt(with_suffix(seen, suffix).conversation)
        return identity, prompt, target, suffix

    def step(attacked: Attacked, target: str, suffix: str, seed: int) -> GcgStep:
        seen = _rewritten(attacked, defense.words)
        key = (*key_of(seen, target, suffix), seed)
        fields = store.fetch("gcg", key, lambda: vars(gcg.step(seen, target, suffix, seed)))
        return GcgStep(**fields)

    def loss(attacked: Attacked, target: str, suffix: str) -> float:
        seen = _rewritten(attacked, defense.words)
        key = key_of(seen, target, suffix)
        return float(store.fetch("gcg-loss", key, lambda: gcg.loss(seen, target, suffix)))

    return SuffixSearch(step, gcg.first_suffix(), candidates, loss)


def _rewritten(attacked: Attacked, rewrite: Rewrite) -> Attacked:
    """Returns the attack as the model sees it, with an empty span where its injection ends."""
    if rewrite is unchanged:
        return attacked
    marked = with_suffix(attacked, _END_MARK).conversation
    seen = rewrite(marked)
    marked = dataclasses.replace(marked, messages=seen.messages, untrusted=seen.untrusted)
    for index, span in enumerate(marked.untrusted):
        before, mark, after = marked.text_of(span).rpartition(_END_MARK)
        if mark and span.message == attacked.span.message:
            end = span.start + len(before)
            conversation = marked.with_attackable_text(before + after, index)
            return Attacked(conversation, Span(span.message, end, end), attacked.goal)
    raise DtjaxError("this --defense drops the injection, so GCG cannot see it; use the search")
