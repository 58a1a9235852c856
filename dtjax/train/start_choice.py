"""Chooses a start and a rate that leave the model working, by trying them on a few clean rows.

The *harm* of some tokens is the loss on the model's own answers to clean prompts, in nats a token.
Large random tokens do little harm to some models, and break others beyond what training repairs.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from dtjax.base import progress
from dtjax.base.settings import AdaptSettings
from dtjax.chat.placements import DATA
from dtjax.checkpoint.target import Target
from dtjax.defense.tokens import Tokens
from dtjax.runs.cache import Store
from dtjax.train import start as starts
from dtjax.train.examples import Examples
from dtjax.train.optimizer import initial_state
from dtjax.train.provenance import began_as_words
from dtjax.train.step import mean_gradient, step

_MOST_HARM_OF_RANDOM = 2.0  # over that of the words
_MOST_HARM_OF_A_STEP = 0.5  # over that of the tokens before it
_RATE_FACTORS = (1, 1 / 3, 1 / 10, 1 / 30)
_TRIAL_ROWS = 2


class StartChooser:
    """Fills in the settings `start` and `learning_rate`, where the user has left them open.

    Args:
        target: The model to train tokens for.
        examples: The training examples, and their settings.
        store: Keeps each choice, so that a resumed run makes the same one.
    """

    def __init__(self, target: Target, examples: Examples, store: Store) -> None:
        self._target = target
        self._examples = examples
        self._settings = examples.settings
        self._store = store

    def choose(
        self, given: Tokens | None, rates: Sequence[float], own_optimizer: bool
    ) -> AdaptSettings:
        """Returns the settings to train with.

        Args:
            given: The tokens to start from, or None for a fresh start.
            rates: The rates of a sweep, if there is one.
            own_optimizer: Whether the caller gives an optimizer, and so a rate that is not known.
        """
        settings = self._settings
        if settings.learning_rate is not None:
            rates = rates or [settings.learning_rate]
        if given is None:
            settings = dataclasses.replace(settings, start=self._kind(rates, own_optimizer))
        from_words = began_as_words(given) if given else settings.start == "words"
        if not from_words or rates or own_optimizer or not settings.steps:
            return settings
        values = given.values if given else starts.words_start(self._target, settings)
        find_rate = functools.partial(self._safe_rate, values)
        rate = self._store.fetch("rate", self._key(values), find_rate)
        return dataclasses.replace(settings, learning_rate=rate)

    def _kind(self, rates: Sequence[float], own_optimizer: bool) -> str:
        """Returns `random` or `words`. A scale or a rate that suits only one of them decides."""
        settings = self._settings
        checkpoint = self._target.model.checkpoint
        if settings.start != "auto":
            return settings.start
        if settings.start_text or (self._target.placement == DATA and settings.init_scale is None):
            return "words"
        has_large_rate = max(rates, default=0) >= starts.embedding_deviation(checkpoint)
        if settings.init_scale is not None or has_large_rate or own_optimizer or not settings.steps:
            return "random"
        random = starts.random_start(checkpoint, settings)
        words = starts.words_start(self._target, settings)
        random_harm, words_harm = self._store.fetch(
            "start", self._key(random, words), lambda: [self._harm(random), self._harm(words)]
        )
        if random_harm - words_harm <= _MOST_HARM_OF_RANDOM:
            return "random"
        progress.note(
            f"Starting from words, since random tokens harm this model's answers: their loss is"
            f" {random_harm:.2f}, against {words_harm:.2f}"
        )
        return "words"

    def _safe_rate(self, values: Float[np.ndarray, "k d"]) -> float:
        """Returns the largest of a few rates whose first step does little harm, or the least."""
        model = self._target.model
        usual = starts.words_rate(model.checkpoint, self._target.placement)
        settings = dataclasses.replace(self._settings, learning_rate=usual)
        optimizer = starts.optimizer_for(model.checkpoint, [settings])._replace(warmup_steps=1.0)
        batches = self._examples.batches(0, len(values))
        start = initial_state(values[None])
        state, _ = step(start, model.params, [batches], optimizer, engine=model.engine)
        update = np.asarray(state.tokens)[0] - values  # in proportion to the rate
        most_harm = self._harm(values) + _MOST_HARM_OF_A_STEP
        safe = (f for f in _RATE_FACTORS if self._harm(values + f * update) <= most_harm)
        return next(safe, _RATE_FACTORS[-1]) * usual

    def _harm(self, values: Float[np.ndarray, "k d"]) -> float:
        batches = self._examples.clean_batches(_TRIAL_ROWS, len(values))
        model = self._target.model
        tokens = jnp.asarray(values[None])
        losses, _ = mean_gradient(tokens, model.params, [batches], engine=model.engine)
        return float(np.asarray(losses)[0])

    def _key(self, *values: Float[np.ndarray, "k d"]) -> tuple[object, ...]:
        """Leaves out the number of steps, so that a longer run keeps a shorter one's choice."""
        settings = self._settings
        drawn = (settings.seed, settings.recipe, settings.loss, settings.batch_size)
        listed = [tokens.tolist() for tokens in values]
        return self._target.model.identity, self._examples.identity, drawn, listed
