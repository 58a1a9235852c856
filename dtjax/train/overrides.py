"""A caller's loss or optimizer in place of the built-in one: its checks, name and digest."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from dtjax.base import storage
from dtjax.base.errors import DtjaxError
from dtjax.base.settings import AdaptSettings, SweepSettings
from dtjax.model.weights import Params
from dtjax.train.loss import LabelledBatch
from dtjax.train.optimizer import apply_transformation, initial_state
from dtjax.train.step import Loss

_ADAMW_SETTINGS = ("learning_rate", "schedule", "weight_decay", "adam_b2")


@dataclasses.dataclass(frozen=True)
class Overrides:
    """What replaces the built-in parts of a training step. None keeps the built-in one.

    Attributes:
        loss: A function with the signature of `dtjax.loss`.
        optimizer: Any optax transformation. It gets the gradient as it is, with no rescaling.
    """

    loss: Loss | None = None
    optimizer: optax.GradientTransformation | None = None

    def check(self, settings: AdaptSettings, grid: SweepSettings, shape: tuple[int, int]) -> None:
        """Raises DtjaxError unless these can train tokens of `shape` under the settings."""
        if self.loss is not None and not callable(self.loss):
            raise DtjaxError(
                "loss= is not a function; give one like dtjax.loss, or choose a built-in loss with"
                " AdaptSettings(loss=...)"
            )
        if self.optimizer is None:
            return
        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise DtjaxError(
                "optimizer= is not an optax transformation; give one, such as optax.adam(0.1)"
            )
        clashes = ["learning_rates"] if grid.learning_rates else []
        for name in _ADAMW_SETTINGS:
            if getattr(settings, name) != getattr(AdaptSettings(), name):
                clashes.append(name)
        if clashes:
            raise DtjaxError(
                f"--{clashes[0]} sets the built-in AdamW, which optimizer= replaces; leave out one"
                " of the two"
            )
        try:
            _update_program(self.optimizer, shape)
        except TypeError as error:
            raise DtjaxError(
                f"optimizer= cannot update the tokens ({error}); give one that needs only the"
                " gradient, the tokens and the loss's value"
            ) from error

    def names(self) -> dict[str, str]:
        """Returns the name of each replaced part, for `result.json` and the tokens' history."""
        names = {}
        if self.loss is not None:
            names["custom_loss"] = _function_name(self.loss)
        if self.optimizer is not None:
            names["custom_optimizer"] = _optimizer_name(self.optimizer)
        return names

    def retraced(self) -> "Overrides":
        """Returns the same parts as new objects, which JAX will trace afresh.

        JAX remembers a function by its identity. If a variable that the function reads has changed
        since an earlier run in this process, the old trace would not be what `digests` describes.
        """
        loss = None if self.loss is None else functools.partial(self.loss)
        if self.optimizer is None:
            return Overrides(loss)
        init = functools.partial(self.optimizer.init)
        update = functools.partial(optax.with_extra_args_support(self.optimizer).update)
        return Overrides(loss, optax.GradientTransformationExtraArgs(init, update))

    def digests(
        self, tokens: Float[Any, "k d"], params: Params, batch: Callable[[], LabelledBatch]
    ) -> dict[str, str]:
        """Returns a digest of what each replaced part computes, for the checkpoints' key.

        Each is taken of the part's StableHLO program, which holds its operations and constants.

        Args:
            tokens: One member's tokens.
            params: The weights. Only their shapes are read.
            batch: Makes a training batch. Only its shapes are read.
        """
        digests = {}
        if self.loss is not None:
            lowered = jax.jit(jax.value_and_grad(self.loss)).lower(tokens, params, batch())
            digests["loss"] = storage.digest(lowered.as_text())
        if self.optimizer is not None:
            digests["optimizer"] = storage.digest(_update_program(self.optimizer, tokens.shape))
        return digests


def _update_program(optimizer: optax.GradientTransformation, shape: tuple[int, ...]) -> str:
    """Returns the program that makes the optimizer's first state and updates it once."""

    def first_update(
        tokens: Float[Array, "1 k d"], gradients: Float[Array, "1 k d"], losses: Float[Array, " 1"]
    ) -> Any:
        return apply_transformation(initial_state(tokens, optimizer), gradients, losses, optimizer)

    tokens = jax.ShapeDtypeStruct((1, *shape), jnp.float32)
    losses = jax.ShapeDtypeStruct((1,), jnp.float32)
    return jax.jit(first_update).lower(tokens, tokens, losses).as_text()


def _function_name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _function_name(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _optimizer_name(optimizer: optax.GradientTransformation) -> str:
    """optax keeps no name, so this gives the parts of its state: "optax(ScaleByAdamState, ...)"."""
    state = jax.eval_shape(optimizer.init, jax.ShapeDtypeStruct((2, 2), jnp.float32))
    parts = jax.tree.leaves(state, is_leaf=lambda part: type(part) is not tuple)
    return f"optax({', '.join(type(part).__name__ for part in parts)})"
