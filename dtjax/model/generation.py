"""Keeps the decoder busy: finished rows leave the batch and waiting prompts take their place."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from dtjax.base.errors import DtjaxError
from dtjax.model.batch import Ids, Pack, pack, with_soft_tokens
from dtjax.model.decoding import NO_TOKEN, SPARE_SLOT, DecodeState, decode, empty_cache, prefill
from dtjax.model.device import cache_budget_bytes, device_plan
from dtjax.model.weights import Params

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
        self.plan = device_plan()
        self.stop_ids = np.asarray(stop_ids, np.int32)
        self.token_count = 0 if tokens is None else len(tokens)
        # Padded, so that runs with and without tokens share their compiled code.
        padded = np.zeros((max(8, self.token_count), params.config.width), np.float32)
        if tokens is not None:
            padded[: len(tokens)] = tokens
        self.tokens = jnp.asarray(padded)
        needs = [self.token_count + len(r.prompt) + r.max_new_tokens for r in requests]
        self.max_length = max(1024, 1 << (max(needs) + self.plan.decode_steps).bit_length())
        self.waiting = self._pack([Completion(index) for index in range(len(requests))])
        largest_pack = max(packed.batch.ids.size for packed, _ in self.waiting)
        self.slot_count = cache_slots or max(
            self._affordable_slots(sum(needs)), largest_pack + self.max_length
        )
        self.cache = empty_cache(params.config, self.slot_count)
        # How many rows use each slot: prompts that start alike share theirs.
        self.users = np.zeros(self.slot_count, np.int32)
        self.users[SPARE_SLOT] = 1
        self.live: dict[Completion, Int[np.ndarray, " length"]] = {}

    def run(self) -> Iterator[Completion]:
        while self.waiting or self.live:
            while self.waiting and self._has_room(self.waiting[0][0]):
                self._admit(*self.waiting.popleft())
            yield from self._decode(self._choose_rows())

    def _affordable_slots(self, needed: int) -> int:
        if needed < _SMALL_CACHE_SLOTS:
            return _SMALL_CACHE_SLOTS
        c = self.params.config
        slot_bytes = 2 * c.layers * c.kv_heads * c.head_dim * self.params.embedding.dtype.itemsize
        budget = cache_budget_bytes(self.params.nbytes)
        return min(budget // slot_bytes, self.plan.decode_rows[-1] * _SLOTS_PER_ROW)

    def _pack(self, rows: list[Completion]) -> collections.deque[tuple[Pack, list[Completion]]]:
        # The last token is left for `decode`, so that prefilling needs no logits.
        sequences = [
            with_soft_tokens(self.token_count, (*self.requests[row.index].prompt, *row.ids))[:-1]
            for row in rows
        ]
        packs = pack(sequences, self.plan)
        return collections.deque((packed, rows) for packed in packs)

    def _free_slots(self) -> Int[np.ndarray, " free"]:
        return np.flatnonzero(self.users == 0)

    def _has_room(self, packed: Pack) -> bool:
        wanted = packed.batch.ids.size + _HEADROOM * len(self.live)
        return not self.live or (
            len(self.live) < self.plan.decode_rows[-1] and len(self._free_slots()) >= wanted
        )

    def _admit(self, packed: Pack, rows: list[Completion]) -> None:
        used = np.unique(np.concatenate(list(packed.places.values())))
        slots = np.full(packed.batch.ids.size, SPARE_SLOT, np.int32)
        slots[used] = self._free_slots()[: len(used)]
        self.cache = prefill(self.params, self.tokens, packed.batch, self.cache, slots)
        for member, places in packed.places.items():
            self.live[rows[member]] = slots[places]
            self.users[slots[places]] += 1

    def _release(self, row: Completion) -> None:
        self.users[self.live.pop(row)] -= 1

    def _choose_rows(self) -> list[Completion]:
        """The oldest rows: as many as fill a compiled batch size well and have room to grow."""
        sizes, steps = self.plan.decode_rows, self.plan.decode_steps
        evicted = []
        while len(self._free_slots()) < steps * min(len(self.live), sizes[-1]):
            evicted.append(next(reversed(self.live)))
            self._release(evicted[-1])
        self.waiting.extend(self._pack(evicted))
        size = max((s for s in sizes if s <= 1.4 * len(self.live)), default=0)
        return list(self.live)[: max(size, sizes[1])]

    def _decode(self, rows: list[Completion]) -> Iterator[Completion]:
        steps = self.plan.decode_steps
        size = next(size for size in self.plan.decode_rows if size >= len(rows))
        rows.sort(key=lambda row: -len(self.live[row]))  # rows of like length attend together
        slots = np.full((size, self.max_length), SPARE_SLOT, np.int32)
        lengths, last_ids, remaining = np.zeros((3, size), np.int32)
        fresh = self._free_slots()[: steps * len(rows)].reshape(-1, steps)
        self.users[fresh] += 1
        for i, row in enumerate(rows):
            request = self.requests[row.index]
            lengths[i], last_ids[i] = len(self.live[row]), (row.ids or request.prompt)[-1]
            remaining[i] = request.max_new_tokens - len(row.ids)
            self.live[row] = np.concatenate([self.live[row], fresh[i]])
            slots[i, : lengths[i] + steps] = self.live[row]
        state = DecodeState(self.cache, *jax.device_put((slots, lengths, last_ids, remaining)))
        state, out = decode(self.params, state, self.stop_ids, steps)
        self.cache = state.cache
        ids, remaining = jax.device_get((out.ids, state.remaining))
        if ids.max() >= self.params.config.vocab_size:
            raise DtjaxError("the model's output is not finite; check its weights and the tokens")
        for i, row in enumerate(rows):
            written = ids[:, i] != NO_TOKEN
            row.ids += ids[written, i].tolist()
            if self.keep_hidden:
                row.hidden.extend(np.asarray(out.hidden)[written, i])
            settled = self.requests[row.index].settled
            if not remaining[i] or (settled and settled(row.ids)):
                self._release(row)
                yield row
