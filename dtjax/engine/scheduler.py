"""Continuous batching: finished rows leave the batch, and waiting prompts take their place.

Prompts are admitted in sorted order, so that those which share a start work together. Each round
prefills until there are rows for a full batch, decodes a few tokens for the oldest, and hands back
those that have finished. When the cache fills up, the newest rows are evicted, and are later
prefilled again with what they have written so far.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from dtjax.base.errors import DtjaxError
from dtjax.engine.batches import Turn, decode_batch, prefill_batch, sampling_batch, turn_order
from dtjax.engine.decoding import NO_TOKEN, decode, prefill
from dtjax.engine.page_pool import PagePool, Row
from dtjax.engine.prefixes import contents_of, soft_contents
from dtjax.model.decoder import KeyValues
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


@dataclasses.dataclass
class PagedCache:
    """The keys and values on the devices, and the host's record of each pool of them."""

    key_values: KeyValues
    pools: list[PagePool[Completion]]


def share_out(requests: Sequence[Request], num_pools: int) -> list[list[int]]:
    """Returns the indices of each pool's requests: a run of them, sorted by their prompts."""
    order = sorted(range(len(requests)), key=lambda index: requests[index].prompt[:-1])
    return [share.tolist() for share in np.array_split(order, num_pools)]


def rows_to_decode(num_ready: int, plan: DevicePlan) -> int:
    """Returns how many of a pool's ready rows to decode. The rest wait, to save on padding."""
    sizes = plan.decode_rows
    well_filled = [size for size in sizes if size * plan.min_batch_fill <= num_ready]
    # A small batch costs little however empty it is, so a few rows are never held back.
    return min(num_ready, max([sizes[1], *well_filled]))


class Scheduler:
    """The state of one call of `Engine.generate`. It tells `count` of the tokens it computes."""

    def __init__(
        self,
        params: Params,
        cache: PagedCache,
        tokens: Float[np.ndarray, "k d"] | None,
        requests: Sequence[Request],
        stop_ids: Sequence[int],
        keep_hidden: bool,
        count: Callable[[int], None],
    ) -> None:
        self.params = params
        self.placement = params.placement
        self.plan = params.placement.plan
        self.cache = cache
        self.pools = cache.pools
        self.requests = requests
        self.count = count
        self.keep_hidden = keep_hidden
        self.is_greedy = not any(request.temperature for request in requests)
        self.stop_ids = self.placement.put(np.asarray(stop_ids, np.int32))

        num_tokens = 0 if tokens is None else len(tokens)
        padded_shape = (max(MIN_TOKENS, num_tokens), params.config.width)
        padded_tokens = np.zeros(padded_shape, np.float32)
        if tokens is not None:
            padded_tokens[: len(tokens)] = tokens
        self.tokens = self.placement.put(padded_tokens)
        self.soft_contents = soft_contents(padded_tokens[:num_tokens])

        shares = share_out(requests, len(self.pools))
        self.queues = [collections.deque(map(Completion, share)) for share in shares]

        narrow, wide = self.plan.prefill_widths
        prompt_lengths = np.array([len(request.prompt) for request in requests])
        most_tokens = max(prompt_lengths[share].sum() for share in shares)
        self.prefill_width = narrow if most_tokens <= 2 * narrow else wide

    @property
    def has_work(self) -> bool:
        """Whether any request is unfinished."""
        return any(self.queues) or any(pool.rows for pool in self.pools)

    def step(self) -> list[Completion]:
        """Does one round, and returns the completions that it finished."""
        self._fill_batch()
        for pool, queue in zip(self.pools, self.queues, strict=True):
            self._evict_if_full(pool, queue)
        return self._decode()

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
            ids = self._ids_to_read(queue[0])
            contents = contents_of(ids, self.soft_contents)
            headroom = _HEADROOM_PAGES * (len(pool.rows) + 1)
            if pool.pages_to_admit(contents) + headroom > pool.num_available_pages:
                if pool.rows:
                    return
                pool.forget_finished()  # the start that it would share lies in half-empty pages
            pool.admit(queue.popleft(), ids, contents)

    def _ids_to_read(self, completion: Completion) -> Int[np.ndarray, " length"]:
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
        self.count(sum(min(width, pool.num_unread) for pool in self.pools))
        prompts, *reads = prefill_batch(self.pools, width, self.placement)
        key_values = self.cache.key_values
        self.cache.key_values = prefill(self.params, self.tokens, prompts, key_values, *reads)

    def _evict_if_full(
        self, pool: PagePool[Completion], queue: collections.deque[Completion]
    ) -> None:
        """Sends the newest rows back to wait, until the others have pages for one more round."""

        def pages_needed() -> int:
            rows = pool.rows[: self.plan.decode_rows[-1]]
            return sum(pool.pages_to_extend(row, self.plan.decode_steps) for row in rows)

        while pages_needed() > pool.num_available_pages:
            while pool.num_unread:  # only a ready row can be dropped
                self._prefill()
            newest = pool.rows[-1]
            pool.drop(newest)
            queue.appendleft(newest.job)
            if not pool.rows:  # alone, it fits once it shares no half-empty pages
                pool.forget_finished()

    def _decode(self) -> list[Completion]:
        """Writes a few tokens in each pool's oldest rows, and returns those that finish."""
        ready = [pool.ready_rows() for pool in self.pools]
        limit = rows_to_decode(max(map(len, ready)), self.plan)
        turns_by_pool = [sorted(map(self._turn, rows[:limit]), key=turn_order) for rows in ready]
        state, reads = decode_batch(
            self.pools, turns_by_pool, self.cache.key_values, self.placement
        )
        sampling = None if self.is_greedy else sampling_batch(turns_by_pool, state, self.placement)
        state, decoded = decode(self.params, state, reads, self.stop_ids, self.tokens, sampling)
        self.cache.key_values = state.cache

        ids = fetch(decoded.ids)
        if ids.max() >= self.params.config.vocab_size:
            raise DtjaxError("the model's output is not finite; check its weights and the tokens")
        remaining = fetch(state.remaining)
        hidden = fetch(decoded.hidden) if self.keep_hidden else None
        self.count(int(np.count_nonzero(ids != NO_TOKEN)))

        finished = []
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
                    read_ids = self._ids_to_read(completion)
                    pool.finish(turn.row, contents_of(read_ids, self.soft_contents))
                    finished.append(completion)
        return finished

    def _turn(self, row: Row[Completion]) -> Turn:
        request = self.requests[row.job.index]
        latest_ids = row.job.ids or request.prompt
        remaining = self._remaining(row.job)
        written = len(row.job.ids)
        return Turn(row, latest_ids[-1], remaining, written, request.temperature, request.seed)
