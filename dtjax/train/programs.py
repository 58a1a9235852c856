"""A training step at its largest shapes, for a dry run."""

from typing import Any

from dtjax.base.settings import AdaptSettings
from dtjax.model.weights import Params
from dtjax.runtime.programs import Program, abstract_pack
from dtjax.train.defaults import training_for
from dtjax.train.labels import KEPT_TOKENS, distils
from dtjax.train.loss import LabelledBatch, Targets, TermTargets
from dtjax.train.stacking import max_stack_size
from dtjax.train.step import batch_gradients
from dtjax.train.terms import terms_of


def training_program(
    params: Params, settings: AdaptSettings, num_members: int, chunk: int | None
) -> Program:
    """Returns the gradient of full packs in which every position has a target.

    Args:
        params: The weights, which need no values.
        settings: The loss and the number of soft tokens.
        num_members: How many runs the sweep trains together.
        chunk: The user's limit on the batches in one call, if any.
    """
    placement = params.placement
    pack_tokens = abstract_pack(placement, 1).ids.size
    stack_size = min(num_members, chunk or max_stack_size(params, pack_tokens))

    def ids_and_weights(width: int) -> list[Any]:
        shape = (stack_size, pack_tokens, width)
        return [placement.abstract(shape, "int32"), placement.abstract(shape, "float32")]

    ids, probabilities = ids_and_weights(KEPT_TOKENS if distils(settings) else 1)
    terms = terms_of(training_for(None, settings).loss)
    targets = Targets(
        places=placement.abstract((stack_size, pack_tokens), "int32"),
        ids=ids,
        probabilities=probabilities,
        total=placement.abstract((stack_size,), "int32"),
        terms=tuple(TermTargets(term.loss, *ids_and_weights(term.width)) for term in terms),
    )
    stack = LabelledBatch(abstract_pack(placement, stack_size), targets)
    tokens = placement.abstract(
        (stack_size, settings.fresh_count(), params.config.width), "float32"
    )
    sweep_name = f"sweep of {num_members}, {stack_size} at a time"
    name = "training step" if num_members == 1 else sweep_name
    return Program(name, [batch_gradients.lower(tokens, params, stack)])
