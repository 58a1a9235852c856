"""Loops whose length depends on the data, made cheap under `vmap`."""

import jax
from jaxtyping import Array


@jax.custom_batching.custom_vmap
def max_over_vmap(x: Array) -> Array:
    """Returns `x`, or under `vmap` its maximum over the mapped axis, which all entries then share.

    Under `vmap`, a loop with a bound for each entry copies its whole state in every turn. A loop
    with a shared bound does not. The turns that an entry gains must leave its result as it is.
    """
    return x


@max_over_vmap.def_vmap
def _share_maximum(axis_size: int, in_batched: list[bool], x: Array) -> tuple[Array, bool]:
    del axis_size, in_batched  # the rule is used only where `x` has the axis
    return max_over_vmap(x.max(0)), False
