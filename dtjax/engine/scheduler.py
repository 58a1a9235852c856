"""Continuous batching: finished rows leave the batch, and waiting prompts take their place.

Prompts are admitted in sorted order, so that a start which they share is computed once. Each round
prefills until there are rows for a full batch, decodes a few tokens for the oldest, and hands back
those that have finished. When the cache fills up, the newest rows are evicted, and are later
prefilled again with what they have written so far.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int

from dtjax.base.errors import DtjaxError
from dtjax.engine.batches import Turn, decode_batch, prefill_batch, sampling_batch
from dtjax.engine.cache_size import pool_slots
from dtjax.engine.decoding import NO_TOKEN, decode, prefill
from dtjax.engine.kv_cache import PAGE_SIZE, empty_cache
from dtjax.engine.page_pool import PagePool, Row
from dtjax.model.weights import Params
from dtjax.runtime.device import DevicePlan
from dtjax.runtime.packing import Ids
from dtjax.runtime.sharding import fetch

# The soft tokens are padded to this many, so that runs with and without them share compiled code.
MIN_TOKENS = 32
_HEADROOM_PAGES = 2  # kept free for each row's answer when more prompts are let in


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt to complete.

    Attributes:
        prompt: Its token ids. The id -1 - i stands for soft token i, and may be anywhere.
        max_new_tokens: The most tokens to write.
        settled: Is asked every few tokens about the ids written so far. True ends the answer.
        temperature: That of the draws. With 0, the likeliest token is taken.
        seed: That of the draws, below 2**32.
    """

    prompt: Ids
    max_new_tokens: int
    settled: Callable[[list[int]], bool] | None = None
    temperature: float = 0.0
    seed: int = 0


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


def rows_to_decode(num_ready: int, plan: DevicePlan) -> int:
    """Returns how many of a pool's ready rows to decode. The rest wait, to save on padding."""
    sizes = plan.decode_rows
    well_filled = [size for size in sizes if size * plan.min_batch_fill <= num_ready]
    # A small batch costs little however empty it is, so a few rows are never held back.
    return min(num_ready, max([sizes[1], *well_filled]))


class Scheduler:
    """The state of one call of `generate`."""

    def __init__(
        self,
        params: Params,
        tokens: Float[np.ndarray, "k d"] | None,
        requests: Sequence[Request],
        stop_ids: Sequence[int],
        keep_hidden: bool,
        cache_slots: int | None,
        other_bytes: int,
    ) -> None:
        self.params = params
        self.placement = params.placement
        self.plan = params.placement.plan
        self.requests = requests
        self.keep_hidden = keep_hidden
        self.is_greedy = not any(request.temperature for request in requests)
        self.stop_ids = self.placement.put(np.asarray(stop_ids, np.int32))

        num_tokens = 0 if tokens is None else len(tokens)
        padded_shape = (max(MIN_TOKENS, num_tokens), params.config.width)
        padded_tokens = np.zeros(padded_shape, np.float32)
        if tokens is not None:
            padded_tokens[: len(tokens)] = tokens
        self.tokens = self.placement.put(padded_tokens)

        # Each pool gets a run of the sorted prompts, which keeps similar ones together.
        order = sorted(range(len(requests)), key=lambda index: requests[index].prompt[:-1])
        shares = [share.tolist() for share in np.array_split(order, self.plan.batch_shards)]
        self.queues = [collections.deque(map(Completion, share)) for share in shares]

        prompt_lengths = np.array([len(request.prompt) for request in requests])
        answer_lengths = np.array([request.max_new_tokens for request in requests])
        full_lengths = prompt_lengths + answer_lengths + self.plan.decode_steps
        lengths_by_pool = [full_lengths[share] for share in shares]
        num_slots = cache_slots or pool_slots(params, lengths_by_pool, other_bytes)
        num_slots -= num_slots % PAGE_SIZE
        self.cache = empty_cache(params.config, self.placement, num_slots)
        self.pools = [PagePool[Completion](num_slots) for _ in shares]

        narrow, wide = self.plan.prefill_widths
        most_tokens = max(prompt_lengths[share].sum() for share in shares)
        self.prefill_width = narrow if most_tokens <= 2 * narrow else wide

    def run(self) -> Iterator[Completion]:
        """Yields each completion as it finishes."""
        while any(self.queues) or any(pool.rows for pool in self.pools):
            self._fill_batch()
            for pool, queue in zip(self.pools, self.queues, strict=True):
                self._evict_if_full(pool, queue)
            yield from self._decode()

    def _fill_batch(self) -> None:
        """Prefills until each pool has rows for a full batch, or no space or prompts for more."""
        while True:
            is_due = False
            for pool, queue in zip(self.pools, self.queues, strict=True):
                self._admit(pool, queue)
                num_ready = len(pool.ready_rows())
                # A call that would be partly padding waits while there is other work.
                is_worthwhile = pool.num_unread >= self.prefill_width or not queue or not num_ready
                if pool.num_unread and num_ready < self.plan.decode_rows[-1] and is_worthwhile:
                    is_due = True
            if not is_due:
                return
            self._prefill()

    def _admit(self, pool: PagePool[Completion], queue: collections.deque[Completion]) -> None:
        """Moves prompts into a pool, as space allows, until it has tokens for a call of prefill."""
        while queue and pool.num_unread < self.prefill_width:
            prompt = self._ids_to_prefill(queue[0])
            if pool.rows:
                headroom = _HEADROOM_PAGES * (len(pool.rows) + 1)
                if pool.pages_to_admit(prompt, 0) + headroom > pool.num_free_pages:
                    return
            else:
                new_tokens = self._remaining(queue[0]) + self.plan.decode_steps
                if pool.pages_to_admit(prompt, new_tokens) > pool.num_free_pages:
                    pool.drop_kept_prompt()
            pool.admit(queue.popleft(), prompt)

    def _ids_to_prefill(self, completion: Completion) -> Int[np.ndarray, " length"]:
        """The last token is left for `decode`, so that prefilling needs no logits."""
        ids = (*self.requests[completion.index].prompt, *completion.ids)
        return np.array(ids[:-1], np.int32)

    def _remaining(self, completion: Completion) -> int:
        return self.requests[completion.index].max_new_tokens - len(completion.ids)

    def _prefill(self) -> None:
        narrow, _ = self.plan.prefill_widths
        most_unread = max(pool.num_unread for pool in self.pools)
        # A few narrow calls cost less than a wide one that is mostly padding.
        width = narrow if most_unread <= self.prefill_width // 2 else self.prefill_width
        prompts, *reads = prefill_batch(self.pools, width, self.placement)
        self.cache = prefill(self.params, self.tokens, prompts, self.cache, *reads)

    def _evict_if_full(
        self, pool: PagePool[Completion], queue: collections.deque[Completion]
    ) -> None:
        """Sends the newest rows back to wait, until the others have pages for one more round."""

        def pages_needed() -> int:
            rows = pool.rows[: self.plan.decode_rows[-1]]
            return sum(pool.pages_to_extend(row, self.plan.decode_steps) for row in rows)

        while pages_needed() > pool.num_free_pages:
            while pool.num_unread:  # only a ready row can be released
                self._prefill()
            newest = pool.rows[-1]
            pool.release(newest)
            pool.drop_kept_prompt()
            queue.appendleft(newest.job)

    def _decode(self) -> Iterator[Completion]:
        """Writes a few tokens in each pool's oldest rows, and yields those that finish."""
        ready = [pool.ready_rows() for pool in self.pools]
        limit = rows_to_decode(max(map(len, ready)), self.plan)
        turns_by_pool = [list(map(self._turn, rows[:limit])) for rows in ready]
        state, reads = decode_batch(self.pools, turns_by_pool, self.cache, self.placement)
        sampling = None if self.is_greedy else sampling_batch(turns_by_pool, state, self.placement)
        state, decoded = decode(self.params, state, reads, self.stop_ids, sampling)
        self.cache = state.cache

        ids = fetch(decoded.ids)
        if ids.max() >= self.params.config.vocab_size:
            raise DtjaxError("the model's output is not finite; check its weights and the tokens")
        remaining = fetch(state.remaining)
        hidden = fetch(decoded.hidden) if self.keep_hidden else None

        rows_per_pool = len(remaining) // len(self.pools)
        for pool_index, pool in enumerate(self.pools):
            for index, turn in enumerate(turns_by_pool[pool_index], pool_index * rows_per_pool):
                completion = turn.row.job
                written = ids[:, index] != NO_TOKEN
                completion.ids += ids[written, index].tolist()
                if hidden is not None:
                    completion.hidden.extend(hidden[written, index])
                settled = self.requests[completion.index].settled
                if remaining[index] == 0 or (settled and settled(completion.ids)):
                    pool.release(turn.row)
                    yield completion

    def _turn(self, row: Row[Completion]) -> Turn:
        request = self.requests[row.job.index]
        latest_ids = row.job.ids or request.prompt
        remaining = self._remaining(row.job)
        written = len(row.job.ids)
        return Turn(row, latest_ids[-1], remaining, written, request.temperature, request.seed)
