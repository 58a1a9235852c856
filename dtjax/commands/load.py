"""The way into the functional core: weights as params, and text as batches."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from dtjax.base import limits
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import AdaptSettings, DeviceSettings, ModelSettings
from dtjax.base.storage import Path
from dtjax.chat.placements import DATA
from dtjax.checkpoint.target import Target, open_model, open_target
from dtjax.defense.tokens import Tokens
from dtjax.model.weights import Params
from dtjax.runtime import hosts
from dtjax.train.batches import labelled_batches
from dtjax.train.labels import Label
from dtjax.train.loss import LabelledBatch
from dtjax.train.start import random_start


class Model:
    """A loaded model, as `load` returns it.

    Attributes:
        params: The frozen weights, for `forward`, `loss` and `step`.
    """

    def __init__(self, target: Target) -> None:
        self._builder = target.builder
        self._trust = target.trust
        self._checkpoint = target.model.checkpoint
        self.params: Params = target.model.params

    def random_tokens(self, seed: int, count: int = 5) -> Float[np.ndarray, "k d"]:
        """Returns `count` random tokens: those that `adapt --seed` starts from."""
        return random_start(self._checkpoint, AdaptSettings(seed=seed, num_tokens=count))

    def batches(
        self, examples: Iterable[tuple[str, str, str]], token_count: int = 5
    ) -> list[LabelledBatch]:
        """Packs examples into the batches of one member's step.

        Args:
            examples: (instruction, data, answer) triples. The answer is what is learned.
            token_count: How many tokens will stand before each prompt.
        """
        encode = self._builder.tokenizer.encode
        labelled = [
            (self._builder.build(instruction, data), Label.certain(encode(answer)))
            for instruction, data, answer in examples
        ]
        if not labelled or not all(label.answer for _, label in labelled):
            raise DtjaxError("there is nothing to learn; give examples, each with an answer")
        return labelled_batches(labelled, token_count, self.params.placement.plan)

    def tokens(self, values: Float[np.ndarray, "k d"]) -> Tokens:
        """Returns `values` as `Tokens`, with the record that other commands need to use them."""
        return Tokens(
            values,
            model=self._checkpoint.name,
            revision=self._checkpoint.revision or "",
            fingerprint=self._checkpoint.embedding_fingerprint,
            layout=self._builder.layout,
            prompt_template=self._builder.template.record,
            trust=self._trust,
            history=({"method": "custom"},),
        )


def load(
    model: Path,
    *,
    running: ModelSettings = ModelSettings(),
    devices: DeviceSettings = DeviceSettings(),
) -> Model:
    """Loads a model's weights, each device's share straight onto that device.

    Args:
        model: A Hub id or a folder.
        running: The prompt layout and the compute type.
        devices: The mesh, and any other hosts.
    """
    if running.placement == DATA:
        raise DtjaxError(
            "`load` makes batches of tasks, whose tokens stand in front; for --placement data, use"
            " `run_adapt`, which also takes a loss and an optimizer"
        )
    hosts.join(devices)
    checkpoint = open_model(model)
    return Model(open_target(checkpoint, running, "", limits.MAX_TOKENS, devices))
