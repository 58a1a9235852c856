"""Continuous batching: finished rows leave the batch, and waiting prompts take their place.

Prompts are admitted in sorted order, so that those which share a start work together. Each round
prefills until there are rows for a full batch, decodes a few tokens for the oldest, and hands back
those that have finished. When the cache fills up, the newest rows are evicted, and are later
prefilled again with what they have written so far. When only a few rows are left, a round may check
drafts in place of decoding. A follow-up goes to the head of the queue, before the cache forgets the
answer that it follows.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from dtjax.engine.batches import Turn, turn_order
from dtjax.engine.cache_size import SPARE_SLOTS
from dtjax.engine.drafts import Drafter
from dtjax.engine.page_pool import PagePool, Row
from dtjax.engine.prefixes import Contents, contents_of
from dtjax.engine.steps import Drafts, Output, Steps
from dtjax.runtime.device import DevicePlan
from dtjax.runtime.packing import Ids

_HEADROOM_PAGES = 2  # kept free for each row's answer when more prompts are let in
_LEAST_BYTES_FOR_DRAFTS = 2**27  # smaller weights are read too fast for drafts to repay compiling


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt to complete.

    Attributes:
        prompt: Its token ids. The id -1 - i stands for soft token i, and may be anywhere.
        max_new_tokens: The most tokens to write.
        settled: Is asked every few tokens about the ids written so far. True ends the answer.
        temperature: That of the draws. With 0, the likeliest token is taken.
        seed: That of the draws, below 2**32.
        follow_up: Takes the finished answer, and may give a request that goes on from it. One that
            is too long for the call's cache is left out.
    """

    prompt: Ids
    max_new_tokens: int
    settled: Callable[[list[int]], bool] | None = None
    temperature: float = 0.0
    seed: int = 0
    follow_up: Callable[[list[int]], "Request | None"] | None = None


@dataclasses.dataclass(eq=False)
class Completion:
    """What the model wrote for one request.

    Attributes:
        index: The request's place in the list of requests.
        request: That request, or the follow-up that this answers.
        ids: The tokens written, with the stop token if there was one.
        hidden: The final hidden state that chose each token, if those were asked for.
        depth: 0 for the request itself, 1 for its follow-up, 2 for that one's, and so on.
    """

    index: int
    request: Request
    ids: list[int] = dataclasses.field(default_factory=list)
    hidden: list[Float[np.ndarray, " d"]] = dataclasses.field(default_factory=list)
    depth: int = 0


def share_out(requests: Sequence[Request], num_pools: int) -> list[list[int]]:
    """Returns the indices of each pool's requests: a run of them, sorted by their prompts."""
    order = sorted(range(len(requests)), key=lambda index: requests[index].prompt[:-1])
    return [share.tolist() for share in np.array_split(order, num_pools)]


def slots_needed(request: Request, plan: DevicePlan) -> int:
    """Returns the length that a request's row may reach."""
    return len(request.prompt) + request.max_new_tokens + plan.decode_steps


def rows_to_decode(num_ready: int, plan: DevicePlan) -> int:
    """Returns how many of a pool's ready rows to decode. The rest wait, to save on padding."""
    sizes = plan.decode_rows
    well_filled = [size for size in sizes if size * plan.min_batch_fill <= num_ready]
    # A small batch costs little however empty it is, so a few rows are never held back.
    return min(num_ready, max([sizes[1], *well_filled]))


class Scheduler:
    """Decides which rows work next, in one call of `Engine.generate`.

    Args:
        steps: Does the work.
        requests: The prompts.
        soft_contents: What the soft tokens are to the cache.
        drafter: Guesses how answers go on, and is told of each that ends.
        note_sequence: Is told of each sequence that has been computed.
    """

    def __init__(
        self,
        steps: Steps,
        requests: Sequence[Request],
        soft_contents: Contents,
        drafter: Drafter,
        note_sequence: Callable[[Contents], None],
    ) -> None:
        self.steps = steps
        self.plan = steps.placement.plan
        self.pools: list[PagePool[Completion]] = steps.cache.pools
        self.soft_contents = soft_contents
        self.drafter = drafter
        self.note_sequence = note_sequence
        self.is_greedy = not any(request.temperature for request in requests)
        is_large = steps.params.bytes_per_device >= _LEAST_BYTES_FOR_DRAFTS
        self.draft_width = self.plan.draft_width if is_large else 0

        shares = share_out(requests, len(self.pools))
        self.queues = [
            collections.deque(Completion(index, requests[index]) for index in share)
            for share in shares
        ]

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
        ready = [pool.ready_rows() for pool in self.pools]
        limit = rows_to_decode(max(map(len, ready)), self.plan)
        turns_by_pool = [sorted(map(self._turn, rows[:limit]), key=turn_order) for rows in ready]
        if drafts := self._drafts(turns_by_pool):
            outputs = self.steps.check(turns_by_pool, drafts, self.is_greedy)
        else:
            outputs = self.steps.decode(turns_by_pool, self.is_greedy)
        finished = [output for output in outputs if self._record(output)]
        for output in finished:
            self._queue_follow_up(output.pool, output.row.job)
        return [output.row.job for output in finished]

    def _queue_follow_up(self, pool: PagePool[Completion], completion: Completion) -> None:
        follow_up = completion.request.follow_up
        request = follow_up(completion.ids) if follow_up else None
        if request is None or slots_needed(request, self.plan) + SPARE_SLOTS > pool.num_slots:
            return
        self.is_greedy = self.is_greedy and not request.temperature
        queue = self.queues[self.pools.index(pool)]
        queue.appendleft(Completion(completion.index, request, depth=completion.depth + 1))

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
        ids = (*completion.request.prompt, *completion.ids)
        return np.array(ids[:-1], np.int32)

    def _remaining(self, completion: Completion) -> int:
        return completion.request.max_new_tokens - len(completion.ids)

    def _prefill(self) -> None:
        narrow, wide = self.plan.prefill_widths
        most_unread = max(pool.num_unread for pool in self.pools)
        # A few narrow calls cost less than a wide one that is mostly padding.
        is_well_filled = most_unread > wide * self.plan.min_prefill_fill
        self.steps.prefill(self.prefill_width if is_well_filled else narrow)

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

    def _drafts(self, turns_by_pool: list[list[Turn]]) -> Drafts:
        """Returns a draft for each row, or none at all if decoding is likely to be faster."""
        most_rows = max(map(len, turns_by_pool))
        has_space = all(pool.num_available_pages >= most_rows for pool in self.pools)
        if not (0 < 2 * most_rows <= self.draft_width and has_space):
            return {}
        drafts = {}
        for turn in itertools.chain(*turns_by_pool):
            completion = turn.row.job
            ids = (*completion.request.prompt, *completion.ids)
            most = min(self.draft_width // most_rows, max(1, turn.remaining)) - 1
            drafts[turn.row] = self.drafter.draft(ids, most)
        num_drafted = sum(map(len, drafts.values()))
        return drafts if 2 * num_drafted >= len(drafts) else {}

    def _record(self, output: Output) -> bool:
        """Adds tokens to an answer, up to its end. Returns whether it has ended."""
        completion = output.row.job
        has_ended = self._remaining(completion) <= 0
        for index, token in enumerate(output.ids.tolist()):
            if has_ended:
                break
            completion.ids.append(token)
            if self.steps.keep_hidden:
                completion.hidden.append(output.hidden[index])
            has_ended = self._has_ended(completion)
        if has_ended:
            contents = contents_of(self._ids_to_read(completion), self.soft_contents)
            output.pool.finish(output.row, contents)
            self.note_sequence(contents)
            self.drafter.remember(completion.request.prompt, completion.ids)
        return has_ended

    def _has_ended(self, completion: Completion) -> bool:
        if completion.ids[-1] in self.steps.stop_ids or not self._remaining(completion):
            return True
        settled = completion.request.settled
        # It is asked at fixed lengths, so that where an answer ends does not depend on drafts.
        is_due = len(completion.ids) % self.plan.decode_steps == 0
        return bool(settled and is_due and settled(completion.ids))

    def _turn(self, row: Row[Completion]) -> Turn:
        request = row.job.request
        latest_ids = row.job.ids or request.prompt
        remaining = self._remaining(row.job)
        written = len(row.job.ids)
        return Turn(row, latest_ids[-1], remaining, written, request.temperature, request.seed)
