"""Continuous batching: finished rows leave the batch, and waiting prompts take their place.

Each round prefills as many waiting prompts as the cache has space for, decodes a few tokens for
the oldest rows, and hands back those that have finished. When the cache fills up, the newest rows
are evicted, and are later prefilled again with what they have written so far.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from dtjax.base.errors import DtjaxError
from dtjax.model.weights import Params
from dtjax.runtime.device import cache_budget_bytes
from dtjax.runtime.packing import Ids, Pack, pack, with_soft_tokens
from dtjax.runtime.sharding import fetch
from dtjax.sampling.decoding import NO_TOKEN, DecodeState, decode, prefill
from dtjax.sampling.kv_cache import SPARE_SLOT, empty_cache
from dtjax.sampling.slot_pool import SlotPool

# The soft tokens and each row's list of slots are padded to at least these sizes, so that most
# runs, with tokens or without, share their compiled code.
MIN_TOKENS = 8
MIN_LENGTH = 1024
_SMALL_CACHE_SLOTS = 2048  # the size of the cache when all requests together need less
_SLOTS_PER_ROW = 512  # a cache larger than this for each row of the batch would stay empty
_HEADROOM = 48  # slots kept free for each active row when more prompts are let in
_MAX_PADDING = 1.4  # a batch is at most this many times larger than the number of active rows


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt to complete.

    Attributes:
        prompt: Its token ids, without the soft tokens.
        max_new_tokens: The most tokens to write.
        settled: Is asked every few tokens about the ids written so far. True ends the answer.
    """

    prompt: Ids
    max_new_tokens: int
    settled: Callable[[list[int]], bool] | None = None


@dataclasses.dataclass(eq=False)
class Completion:
    """What the model wrote for one request.

    Attributes:
        index: The request's place in the list of requests.
        ids: The tokens written, with the stop token if there was one.
        hidden: The final hidden state that chose each token, if those were asked for.
    """

    index: int
    ids: list[int] = dataclasses.field(default_factory=list)
    hidden: list[Float[np.ndarray, " d"]] = dataclasses.field(default_factory=list)


def generate(
    params: Params,
    tokens: Float[np.ndarray, "k d"] | None,
    requests: Sequence[Request],
    stop_ids: Sequence[int],
    *,
    keep_hidden: bool = False,
    cache_slots: int | None = None,
) -> Iterator[Completion]:
    """Completes prompts by greedy decoding.

    Args:
        params: The frozen weights.
        tokens: The soft tokens to put before every prompt, or None.
        requests: The prompts.
        stop_ids: The tokens that end an answer.
        keep_hidden: Whether to fill in `Completion.hidden`.
        cache_slots: The size of each pool of the KV cache. By default it suits the device.

    Yields:
        The completion of each request, in the order in which they finish.
    """
    if requests:
        yield from _Scheduler(params, tokens, requests, stop_ids, keep_hidden, cache_slots).run()


def affordable_slots(params: Params) -> int:
    """Returns how many slots each pool of the cache may have, in the memory that is left."""
    config = params.config
    placement = params.placement
    heads_per_device = config.num_kv_heads // placement.shards("heads", config.num_kv_heads)
    numbers_per_slot = 2 * config.num_layers * heads_per_device * config.head_dim
    slot_bytes = numbers_per_slot * placement.plan.activation_bytes(config.dtype)
    budget = cache_budget_bytes(placement.device, params.bytes_per_device)
    useful_slots = placement.plan.decode_rows[-1] * _SLOTS_PER_ROW
    return min(budget // slot_bytes, useful_slots)


class _Waiting(NamedTuple):
    """Packed prompts that have not been prefilled."""

    pack: Pack
    rows: list[Completion]  # the keys of `pack.places` are indices into this list


class _Scheduled(NamedTuple):
    """A row in one call of `decode`."""

    row: Completion
    pool: SlotPool[Completion]
    batch_index: int


class _Scheduler:
    """The state of one call of `generate`. A row is a completion that is being written."""

    def __init__(
        self,
        params: Params,
        tokens: Float[np.ndarray, "k d"] | None,
        requests: Sequence[Request],
        stop_ids: Sequence[int],
        keep_hidden: bool,
        cache_slots: int | None,
    ) -> None:
        self.params = params
        self.placement = params.placement
        self.plan = params.placement.plan
        self.requests = requests
        self.keep_hidden = keep_hidden
        self.stop_ids = self.placement.put(np.asarray(stop_ids, np.int32))

        self.num_tokens = 0 if tokens is None else len(tokens)
        padded_shape = (max(MIN_TOKENS, self.num_tokens), params.config.width)
        padded_tokens = np.zeros(padded_shape, np.float32)
        if tokens is not None:
            padded_tokens[: len(tokens)] = tokens
        self.tokens = self.placement.put(padded_tokens)

        full_lengths = [
            self.num_tokens + len(request.prompt) + request.max_new_tokens for request in requests
        ]
        longest = max(full_lengths) + self.plan.decode_steps
        self.max_length = max(MIN_LENGTH, 2 ** longest.bit_length())

        self.waiting: collections.deque[_Waiting] = collections.deque()
        self._enqueue([Completion(index) for index in range(len(requests))])
        num_slots = cache_slots or self._default_slots(sum(full_lengths))
        self.cache = empty_cache(params.config, self.placement, num_slots)
        self.pools = [SlotPool[Completion](num_slots) for _ in range(self.plan.batch_shards)]

    def run(self) -> Iterator[Completion]:
        """Yields each completion as it finishes."""
        while self.waiting or any(pool.num_rows for pool in self.pools):
            while self.waiting and self._can_admit(self.waiting[0].pack):
                self._prefill(self.waiting.popleft())
            self._evict_if_full()
            yield from self._decode(self._choose_rows())

    def _default_slots(self, total_length: int) -> int:
        """Sizes a pool: as memory allows, but always enough for one pack and one whole row."""
        if total_length < _SMALL_CACHE_SLOTS:
            preferred = _SMALL_CACHE_SLOTS
        else:
            preferred = affordable_slots(self.params)
        largest_pack = max(waiting.pack.batch.ids.size for waiting in self.waiting)
        return max(preferred, largest_pack // self.plan.batch_shards + self.max_length)

    def _enqueue(self, rows: list[Completion]) -> None:
        """Packs the rows' prompts, with whatever they have written, and makes them wait."""
        sequences = []
        for row in rows:
            ids = (*self.requests[row.index].prompt, *row.ids)
            # The last token is left for `decode`, so that prefilling needs no logits.
            sequences.append(with_soft_tokens(self.num_tokens, ids)[:-1])
        self.waiting.extend(_Waiting(packed, rows) for packed in pack(sequences, self.plan))

    def _can_admit(self, packed: Pack) -> bool:
        """Whether every pool has space for its share of a pack. An empty pool always has."""
        slots_per_pool = packed.batch.ids.size // len(self.pools)
        for pool in self.pools:
            if not pool.num_rows:
                continue
            if pool.num_rows >= self.plan.decode_rows[-1]:
                return False
            if len(pool.free_slots()) < slots_per_pool + _HEADROOM * pool.num_rows:
                return False
        return True

    def _prefill(self, waiting: _Waiting) -> None:
        """Gives a slot to each token of a pack, reads it, and adds its rows to the pools."""
        packed = waiting.pack
        is_token = np.zeros(packed.batch.ids.size, bool)  # as opposed to padding
        is_token[np.concatenate(list(packed.places.values()))] = True
        is_token = is_token.reshape(len(self.pools), -1)

        slots_by_pool = np.full(is_token.shape, SPARE_SLOT, np.int32)
        for index, pool in enumerate(self.pools):
            needed = is_token[index].sum()
            slots_by_pool[index, is_token[index]] = pool.free_slots()[:needed]
        slots = slots_by_pool.ravel()

        batch = self.placement.put(packed.batch, "batch")
        device_slots = self.placement.put(slots, "batch")
        self.cache = prefill(self.params, self.tokens, batch, self.cache, device_slots)

        columns_per_pool = slots_by_pool.shape[1]
        for index, places in packed.places.items():
            pool = self.pools[places[0] // columns_per_pool]
            pool.extend(waiting.rows[index], slots[places])

    def _evict_if_full(self) -> None:
        """Sends the newest rows back to wait, until the others have slots for one more round."""
        largest_batch = self.plan.decode_rows[-1]
        steps = self.plan.decode_steps
        evicted = []
        for pool in self.pools:
            while len(pool.free_slots()) < steps * min(pool.num_rows, largest_batch):
                newest = pool.rows[-1]
                pool.release(newest)
                evicted.append(newest)
        self._enqueue(evicted)

    def _choose_rows(self) -> list[list[Completion]]:
        """Returns each pool's oldest rows: as many as fill a compiled batch size well."""
        batch_sizes = self.plan.decode_rows
        most_rows = max(pool.num_rows for pool in self.pools)
        well_filled = [size for size in batch_sizes if size <= _MAX_PADDING * most_rows]
        # A small batch costs little however empty it is, so a few rows are never held back.
        limit = max([batch_sizes[1], *well_filled])
        return [pool.rows[:limit] for pool in self.pools]

    def _decode(self, rows_by_pool: list[list[Completion]]) -> Iterator[Completion]:
        """Writes a few tokens in the given rows, and yields those that finish."""
        state, schedule = self._build_batch(rows_by_pool)
        state, decoded = decode(self.params, state, self.stop_ids, self.plan.decode_steps)
        self.cache = state.cache

        ids = fetch(decoded.ids)
        if ids.max() >= self.params.config.vocab_size:
            raise DtjaxError("the model's output is not finite; check its weights and the tokens")
        remaining = fetch(state.remaining)
        hidden = fetch(decoded.hidden) if self.keep_hidden else None

        for row, pool, index in schedule:
            written = ids[:, index] != NO_TOKEN
            row.ids += ids[written, index].tolist()
            if hidden is not None:
                row.hidden.extend(hidden[written, index])
            settled = self.requests[row.index].settled
            if remaining[index] == 0 or (settled and settled(row.ids)):
                pool.release(row)
                yield row

    def _build_batch(
        self, rows_by_pool: list[list[Completion]]
    ) -> tuple[DecodeState, list[_Scheduled]]:
        """Reserves slots for the rows' next tokens, and pads the rows to a compiled batch size."""
        steps = self.plan.decode_steps
        most_rows = max(len(rows) for rows in rows_by_pool)
        pool_batch_size = min(size for size in self.plan.decode_rows if size >= most_rows)
        batch_size = pool_batch_size * len(self.pools)

        slot_table = np.full((batch_size, self.max_length), SPARE_SLOT, np.int32)
        lengths = np.zeros(batch_size, np.int32)
        last_ids = np.zeros(batch_size, np.int32)
        remaining = np.zeros(batch_size, np.int32)
        schedule = []
        for pool_index, pool in enumerate(self.pools):
            # Attention takes neighbouring rows together, so they should be of like length.
            rows = sorted(rows_by_pool[pool_index], key=lambda row: -len(pool.slots_of(row)))
            new_slots = pool.free_slots()[: steps * len(rows)].reshape(-1, steps)
            for offset, row in enumerate(rows):
                index = pool_index * pool_batch_size + offset
                request = self.requests[row.index]
                length = len(pool.slots_of(row))
                pool.extend(row, new_slots[offset])
                slot_table[index, : length + steps] = pool.slots_of(row)
                lengths[index] = length
                last_ids[index] = row.ids[-1] if row.ids else request.prompt[-1]
                remaining[index] = request.max_new_tokens - len(row.ids)
                schedule.append(_Scheduled(row, pool, index))

        on_device = self.placement.put((slot_table, lengths, last_ids, remaining), "batch")
        return DecodeState(self.cache, *on_device), schedule
