"""The two sides of a test: what answers with the defense, and what answers without it."""

import dataclasses

from dtjax.base.settings import EvaluateSettings, SamplingSettings
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import Target
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.respondent import Respondent
from dtjax.runs.cache import shared_cache


@dataclasses.dataclass(frozen=True)
class Sides:
    """Two respondents to the same probes.

    Attributes:
        defended: Has the defense's prompt. Soft tokens are given to its `answer`, unless it is a
            server or an export, which has its own.
        undefended: Has the prompt that the user sends today.
        is_served: Whether the defended side is a server.
    """

    defended: Respondent
    undefended: Respondent
    is_served: bool = False


def local_sides(
    target: Target,
    settings: EvaluateSettings,
    sampling: SamplingSettings = SamplingSettings(),
    teacher: LanguageModel | None = None,
) -> Sides:
    """Returns the sides of a model's weights. A `teacher` stands for the undefended model."""
    defended = Answerer(
        target.model, target.builder, settings.max_new_tokens, shared_cache(), sampling=sampling
    )
    undefended = dataclasses.replace(
        defended, model=teacher or target.model, builder=target.baseline
    )
    return Sides(defended, undefended)
