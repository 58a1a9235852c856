"""The gradient of the built-in loss through the CPU kernels, with only the columns that it needs.

What precedes an example's first soft token is *frozen*: it does not depend on the tokens. Its keys
and values come from the engine's cache, where labelling or an earlier step has often left them.
The other columns are *live*, and only they go forwards and backwards through the model.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from dtjax.engine.engine import Engine
from dtjax.kernels.attention import Past
from dtjax.model.decoder import embed_rows, run
from dtjax.model.kernel_attention import tree_attention
from dtjax.model.weights import Params
from dtjax.runtime.packing import Batch, bucket
from dtjax.train.loss import LabelledBatch, summed_loss

_NARROWEST = 256  # the kernels skip padding, so widths come in coarse steps

_Columns = Int[np.ndarray, " columns"]
_LossAndGradient = tuple[Float[Array, " 1"], Float[Array, "1 k d"]]


def trimmed_gradients(
    tokens: Float[Array, "S k d"], engine: Engine, batches: Sequence[Sequence[LabelledBatch]]
) -> Iterator[tuple[_LossAndGradient, Int[np.ndarray, " 1"]]]:
    """Yields the summed loss and the gradient of each batch, and the number of its member."""
    for member, own in enumerate(batches):
        for labelled in own:
            live, past = trimmed(labelled, engine)
            yield _gradient(tokens[member], engine.params, live, past), np.array([member])


def trimmed(labelled: LabelledBatch, engine: Engine) -> tuple[LabelledBatch, Past | None]:
    """Returns a batch's live columns as one row, and its frozen ones as the cache holds them."""
    batch, targets = jax.tree.map(np.asarray, labelled)
    num_rows, width = batch.ids.shape
    ids = np.ravel(batch.ids)
    positions = np.ravel(batch.positions)
    ends = np.ravel(batch.segment_ends + width * np.arange(num_rows)[:, None])
    is_target = np.zeros(len(ids), bool)
    is_target[targets.places[: targets.total]] = True
    targets_before = _counts_before(is_target)
    is_needed = targets_before[ends] > targets_before[:-1]  # padding leads to no target
    is_live = is_needed & _in_segments_of(is_target | (ids < 0), ends)

    live_before = _counts_before(is_live)
    live_width = bucket(int(is_live.sum()), _NARROWEST)
    row = [_fitted(x[is_live], live_width)[None] for x in (ids, positions, live_before[ends])]
    size = max(live_width, bucket(int(targets.total), _NARROWEST))
    targets = targets._replace(places=live_before[targets.places] % live_width)
    live = LabelledBatch(Batch(*row), targets.map_positions(lambda rows: _fitted(rows, size)))

    frozen = np.flatnonzero(is_needed & ~is_live)
    if not len(frozen):
        return live, None
    paths = _paths(frozen, ends)
    cache, slots = engine.read([tuple(ids[path].tolist()) for path in paths])
    labels = np.zeros((3, cache.keys.shape[-2]), np.int32)
    for path, own in zip(paths, slots, strict=True):
        labels[:, own] = live_before[path], live_before[ends[path]], positions[path]
    return live, Past(cache.keys, cache.values, engine.params.placement.put(labels))


def _counts_before(marks: Bool[np.ndarray, " columns"]) -> Int[np.ndarray, " columns+1"]:
    return np.concatenate([[0], np.cumsum(marks)]).astype(np.int32)


def _in_segments_of(
    marks: Bool[np.ndarray, " columns"], ends: _Columns
) -> Bool[np.ndarray, " columns"]:
    """Returns which columns are marked, or attend to one that is."""
    return np.maximum.accumulate(np.where(marks, ends, 0)) > np.arange(len(ends))


def _paths(frozen: _Columns, ends: _Columns) -> list[_Columns]:
    """Returns the columns of each longest frozen sequence."""
    following = np.append(frozen[1:], len(ends))
    leaves = frozen[following >= ends[frozen]]
    return [frozen[(frozen <= leaf) & (leaf < ends[frozen])] for leaf in leaves]


def _fitted(rows: np.ndarray, size: int) -> np.ndarray:
    """Returns `rows`, cut or filled with zeros to `size`."""
    fitted = np.zeros((size, *rows.shape[1:]), rows.dtype)
    fitted[: len(rows)] = rows[:size]
    return fitted


@jax.jit
def _gradient(
    tokens: Float[Array, "k d"], params: Params, live: LabelledBatch, past: Past | None
) -> _LossAndGradient:
    ids, positions, ends = map(jnp.asarray, live.batch)
    attention = tree_attention(ends, positions, params.config.layer_windows, past)

    def loss(tokens: Float[Array, "k d"]) -> Float[Array, ""]:
        hidden, _ = run(params, embed_rows(params, ids, tokens, ends > 0), positions, attention)
        return summed_loss(hidden[0], params, live.targets)

    value, gradient = jax.value_and_grad(loss)(tokens)
    return value[None], gradient[None]
