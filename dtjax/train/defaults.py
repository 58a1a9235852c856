"""The recipe and the loss of a training that names none."""

import dataclasses

from dtjax.attacks.suites import ADAPTIVE
from dtjax.base.settings import AdaptSettings
from dtjax.train.terms import terms_of


def training_for(suite: str | None, training: AdaptSettings) -> AdaptSettings:
    """Returns `training` with a recipe and a loss: its own, or else those that suit `suite`."""
    recipe, loss = ("adaptive", "margin") if suite == ADAPTIVE else ("wide", "preference")
    loss = training.loss or loss
    terms_of(loss)  # refuses an unknown name before any work is done
    return dataclasses.replace(training, recipe=training.recipe or recipe, loss=loss)
