"""Keeps the decoder busy: finished rows leave the batch and waiting prompts take their place."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from dtjax.base.errors import DtjaxError
from dtjax.model.kv_cache import empty_cache
from dtjax.model.weights import Params
from dtjax.runtime.device import cache_budget_bytes
from dtjax.runtime.packing import Ids, Pack, pack, with_soft_tokens
from dtjax.runtime.sharding import fetch
from dtjax.sampling.decoding import NO_TOKEN, SPARE_SLOT, DecodeState, decode, prefill

# Shapes are padded to these, so that most runs, with tokens or without, share their compiled code.
MIN_TOKENS, MIN_LENGTH = 8, 1024
_SMALL_CACHE_SLOTS = 2048
_SLOTS_PER_ROW = 512  # a cache larger than this for each row of the batch would stay empty
_HEADROOM = 48  # slots kept free for each live row when more prompts are let in


@dataclasses.dataclass(frozen=True)
class Request:
    prompt: Ids
    max_new_tokens: int
    # Asked about the ids written so far; True ends the row early.
    settled: Callable[[list[int]], bool] | None = None


@dataclasses.dataclass(eq=False)
class Completion:
    index: int  # of its request
    ids: list[int] = dataclasses.field(default_factory=list)  # with the stop token, if any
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
    """Yields the greedy completion of each request, in the order in which they finish."""
    if requests:
        yield from _Scheduler(params, tokens, requests, stop_ids, keep_hidden, cache_slots).run()


def affordable_slots(params: Params) -> int:
    """In each pool of the cache."""
    c, placement = params.config, params.placement
    heads = c.num_kv_heads // placement.shards("heads", c.num_kv_heads)
    slot_bytes = 2 * c.num_layers * heads * c.head_dim * placement.plan.activation_bytes(c.dtype)
    budget = cache_budget_bytes(placement.device, params.bytes_per_device)
    return min(budget // slot_bytes, placement.plan.decode_rows[-1] * _SLOTS_PER_ROW)


class _Pool:
    """One shard's slots, and the rows that are decoded there."""

    def __init__(self, slots: int) -> None:
        # How many rows use each slot: prompts that start alike share theirs.
        self._users = np.zeros(slots, np.int32)
        self._users[SPARE_SLOT] = 1
        self.live: dict[Completion, Int[np.ndarray, " length"]] = {}  # the oldest first

    def free_slots(self) -> Int[np.ndarray, " free"]:
        return np.flatnonzero(self._users == 0)

    def extend(self, row: Completion, slots: Int[np.ndarray, " n"]) -> None:
        self.live[row] = np.concatenate([self.live.get(row, slots[:0]), slots])
        self._users[slots] += 1

    def release(self, row: Completion) -> Completion:
        self._users[self.live.pop(row)] -= 1
        return row


class _Scheduler:
    def __init__(
        self,
        params: Params,
        tokens: Float[np.ndarray, "k d"] | None,
        requests: Sequence[Request],
        stop_ids: Sequence[int],
        keep_hidden: bool,
        cache_slots: int | None,
    ) -> None:
        self.params, self.requests, self.keep_hidden = params, requests, keep_hidden
        self.plan, self.put = params.placement.plan, params.placement.put
        self.token_count = 0 if tokens is None else len(tokens)
        padded = np.zeros((max(MIN_TOKENS, self.token_count), params.config.width), np.float32)
        if tokens is not None:
            padded[: len(tokens)] = tokens
        self.tokens, self.stop_ids = self.put((padded, np.asarray(stop_ids, np.int32)))
        needs = [self.token_count + len(r.prompt) + r.max_new_tokens for r in requests]
        self.max_length = max(MIN_LENGTH, 1 << (max(needs) + self.plan.decode_steps).bit_length())
        self.waiting = self._pack([Completion(index) for index in range(len(requests))])
        largest = max(packed.batch.ids.size for packed, _ in self.waiting) // self.plan.batch_shards
        wanted = _SMALL_CACHE_SLOTS if sum(needs) < _SMALL_CACHE_SLOTS else affordable_slots(params)
        slots = cache_slots or max(wanted, largest + self.max_length)
        self.cache = empty_cache(params.config, params.placement, slots)
        self.pools = [_Pool(slots) for _ in range(self.plan.batch_shards)]

    def run(self) -> Iterator[Completion]:
        while self.waiting or any(pool.live for pool in self.pools):
            while self.waiting and self._has_room(self.waiting[0][0]):
                self._admit(*self.waiting.popleft())
            yield from self._decode(self._choose_rows())

    def _pack(self, rows: list[Completion]) -> collections.deque[tuple[Pack, list[Completion]]]:
        # The last token is left for `decode`, so that prefilling needs no logits.
        sequences = [
            with_soft_tokens(self.token_count, (*self.requests[row.index].prompt, *row.ids))[:-1]
            for row in rows
        ]
        packs = pack(sequences, self.plan)
        return collections.deque((packed, rows) for packed in packs)

    def _has_room(self, packed: Pack) -> bool:
        columns = packed.batch.ids.size // len(self.pools)
        return all(
            not pool.live
            or (
                len(pool.live) < self.plan.decode_rows[-1]
                and len(pool.free_slots()) >= columns + _HEADROOM * len(pool.live)
            )
            for pool in self.pools
        )

    def _admit(self, packed: Pack, rows: list[Completion]) -> None:
        used = np.zeros(packed.batch.ids.size, bool)
        used[np.concatenate(list(packed.places.values()))] = True
        slots, count = np.full(len(used), SPARE_SLOT, np.int32), len(self.pools)
        for pool, own, own_used in zip(
            self.pools, np.split(slots, count), np.split(used, count), strict=True
        ):
            own[own_used] = pool.free_slots()[: own_used.sum()]
        batch, columns = self.put((packed.batch, slots), "batch")
        self.cache = prefill(self.params, self.tokens, batch, self.cache, columns)
        for member, places in packed.places.items():
            self.pools[places[0] * count // len(slots)].extend(rows[member], slots[places])

    def _choose_rows(self) -> list[list[Completion]]:
        """Each pool's oldest: as many as fill a compiled batch size well and have room to grow."""
        sizes, steps = self.plan.decode_rows, self.plan.decode_steps
        evicted = []
        for pool in self.pools:
            while len(pool.free_slots()) < steps * min(len(pool.live), sizes[-1]):
                evicted.append(pool.release(next(reversed(pool.live))))
        self.waiting.extend(self._pack(evicted))
        most = max(len(pool.live) for pool in self.pools)
        size = max((s for s in sizes if s <= 1.4 * most), default=0)
        return [list(pool.live)[: max(size, sizes[1])] for pool in self.pools]

    def _decode(self, chosen: list[list[Completion]]) -> Iterator[Completion]:
        steps = self.plan.decode_steps
        size = next(size for size in self.plan.decode_rows if size >= max(map(len, chosen)))
        slots = np.full((size * len(self.pools), self.max_length), SPARE_SLOT, np.int32)
        lengths, last_ids, remaining = np.zeros((3, len(slots)), np.int32)
        seated = {}
        for number, (pool, rows) in enumerate(zip(self.pools, chosen, strict=True)):
            rows.sort(key=lambda row: -len(pool.live[row]))  # rows of like length attend together
            fresh = pool.free_slots()[: steps * len(rows)].reshape(-1, steps)
            for i, (row, own) in enumerate(zip(rows, fresh, strict=True), number * size):
                request = self.requests[row.index]
                lengths[i], last_ids[i] = len(pool.live[row]), (row.ids or request.prompt)[-1]
                remaining[i] = request.max_new_tokens - len(row.ids)
                pool.extend(row, own)
                slots[i, : lengths[i] + steps], seated[i] = pool.live[row], (pool, row)
        state = DecodeState(self.cache, *self.put((slots, lengths, last_ids, remaining), "batch"))
        state, out = decode(self.params, state, self.stop_ids, steps)
        self.cache, ids, remaining = state.cache, fetch(out.ids), fetch(state.remaining)
        if ids.max() >= self.params.config.vocab_size:
            raise DtjaxError("the model's output is not finite; check its weights and the tokens")
        hidden = fetch(out.hidden) if self.keep_hidden else None
        for i, (pool, row) in seated.items():
            written = ids[:, i] != NO_TOKEN
            row.ids += ids[written, i].tolist()
            if hidden is not None:
                row.hidden.extend(hidden[written, i])
            settled = self.requests[row.index].settled
            if not remaining[i] or (settled and settled(row.ids)):
                yield pool.release(row)
