"""Runs the compiled functions on the pools' rows, and brings back what they chose."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from dtjax.base.errors import DtjaxError
from dtjax.engine.batches import Turn, decode_batch, piece_order, prefill_batch, sampling_batch
from dtjax.engine.decoding import NO_TOKEN, check_drafts, decode, prefill
from dtjax.engine.page_pool import PagePool, Piece, Row
from dtjax.engine.prefixes import Vector, common_length
from dtjax.model.decoder import KeyValues
from dtjax.model.weights import Params
from dtjax.runtime.sharding import fetch

# The soft tokens are padded to this many, so that runs with and without them share compiled code.
MIN_TOKENS = 32

Drafts = dict[Row[Any], list[int]]


@dataclasses.dataclass
class PagedCache:
    """The keys and values on the devices, and the host's record of each pool of them."""

    key_values: KeyValues
    pools: list[PagePool[Any]]

    @property
    def num_slots(self) -> int:
        """The size of each pool."""
        return self.pools[0].num_slots


class Output(NamedTuple):
    """The tokens that a step chose for one row, and the hidden states that chose them."""

    pool: PagePool[Any]
    row: Row[Any]
    ids: Vector
    hidden: Float[np.ndarray, "n d"]


class Steps:
    """The work on the devices in one call of `Engine.generate`.

    Args:
        params: The frozen weights.
        cache: The cache, which each step updates.
        tokens: The soft tokens; there may be none.
        stop_ids: The tokens that end an answer.
        keep_hidden: Whether to fetch hidden states. Otherwise those of an `Output` have no width.
        count: Is told how many tokens each step computes.
    """

    def __init__(
        self,
        params: Params,
        cache: PagedCache,
        tokens: Float[np.ndarray, "k d"],
        stop_ids: Sequence[int],
        keep_hidden: bool,
        count: Callable[[int], None],
    ) -> None:
        self.params = params
        self.placement = params.placement
        self.cache = cache
        self.stop_ids = stop_ids
        self.keep_hidden = keep_hidden
        self._count = count
        self._stop_ids = self.placement.put(np.asarray(stop_ids, np.int32))
        num_missing = max(0, MIN_TOKENS - len(tokens))
        self._tokens = self.placement.put(np.pad(tokens, [(0, num_missing), (0, 0)]))

    def prefill(self, width: int) -> None:
        """Reads up to `width` of each pool's unread tokens into the cache."""
        pieces = [sorted(pool.take_unread(width), key=piece_order) for pool in self.cache.pools]
        prompts, *reads = prefill_batch(pieces, width, self.cache.num_slots, self.placement)
        key_values = self.cache.key_values
        self.cache.key_values = prefill(self.params, self._tokens, prompts, key_values, *reads)
        self._count_pieces(pieces)

    def decode(self, turns_by_pool: list[list[Turn]], is_greedy: bool) -> list[Output]:
        """Chooses a few tokens for each row, one after another."""
        pools = self.cache.pools
        state, reads = decode_batch(pools, turns_by_pool, self.cache.key_values, self.placement)
        width = len(state.rows) // len(pools)
        sampling = None if is_greedy else sampling_batch(turns_by_pool, width, self.placement)
        state, decoded = decode(self.params, state, reads, self._stop_ids, self._tokens, sampling)
        self.cache.key_values = state.cache
        ids, hidden = self._fetch(decoded.ids, decoded.hidden)
        self._count(int(np.count_nonzero(ids != NO_TOKEN)))

        outputs = []
        rows_per_pool = ids.shape[1] // len(pools)
        for pool_index, pool in enumerate(pools):
            for index, turn in enumerate(turns_by_pool[pool_index], pool_index * rows_per_pool):
                own = np.s_[ids[:, index] != NO_TOKEN, index]
                outputs.append(Output(pool, turn.row, ids[own], hidden[own]))
        return outputs

    def check(
        self, turns_by_pool: list[list[Turn]], drafts: Drafts, is_greedy: bool
    ) -> list[Output]:
        """Chooses for each row as much of its draft as is right, and one token more."""
        pieces = [
            [_extended(pool, turn, drafts[turn.row]) for turn in turns]
            for pool, turns in zip(self.cache.pools, turns_by_pool, strict=True)
        ]
        width = self.placement.plan.draft_width
        batch, *reads = prefill_batch(pieces, width, self.cache.num_slots, self.placement)
        sampling = None
        if not is_greedy:
            columns = [_by_column(turns, drafts) for turns in turns_by_pool]
            sampling = sampling_batch(columns, width, self.placement)
        key_values = self.cache.key_values
        checked = check_drafts(self.params, self._tokens, batch, key_values, *reads, sampling)
        self.cache.key_values, *chosen = checked
        ids, hidden = self._fetch(*chosen)
        self._count_pieces(pieces)

        outputs = []
        for index, pool in enumerate(self.cache.pools):
            column = 0
            for turn in turns_by_pool[index]:
                draft = np.array(drafts[turn.row])
                num_right = common_length(draft, ids[index, column:])
                pool.retract(turn.row, len(draft) - num_right)
                own = np.s_[index, column : column + num_right + 1]
                outputs.append(Output(pool, turn.row, ids[own], hidden[own]))
                column += 1 + len(draft)
        return outputs

    def _fetch(
        self, ids: Int[Array, "a b"], hidden: Float[Array, "a b d"]
    ) -> tuple[Int[np.ndarray, "a b"], Float[np.ndarray, "a b d"]]:
        fetched_ids = fetch(ids)
        if fetched_ids.max() >= self.params.config.vocab_size:
            raise DtjaxError("the model's output is not finite; check its weights and the tokens")
        return fetched_ids, fetch(hidden) if self.keep_hidden else np.zeros((*ids.shape, 0))

    def _count_pieces(self, pieces_by_pool: list[list[Piece]]) -> None:
        self._count(sum(len(piece.ids) for pieces in pieces_by_pool for piece in pieces))


def _by_column(turns: list[Turn], drafts: Drafts) -> list[Turn]:
    """Returns a turn for each token that checking the drafts chooses."""
    return [
        turn._replace(written=turn.written + offset)
        for turn in turns
        for offset in range(1 + len(drafts[turn.row]))
    ]


def _extended(pool: PagePool[Any], turn: Turn, draft: list[int]) -> Piece:
    """Gives slots to a row's latest token and its draft."""
    ids = np.array([turn.last_id, *draft])
    pool.extend(turn.row, len(ids))
    return Piece(ids, turn.row.path)
