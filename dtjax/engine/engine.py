"""The weights and one KV cache, for a whole run."""

import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from dtjax.base import tally
from dtjax.base.errors import DtjaxError
from dtjax.engine.cache_size import pool_slots
from dtjax.engine.drafts import Drafter
from dtjax.engine.kv_cache import PAGE_SIZE, empty_cache
from dtjax.engine.page_pool import PagePool
from dtjax.engine.prefixes import Contents, PrefixTree, Vector, soft_contents
from dtjax.engine.scheduler import Completion, Request, Scheduler, share_out, slots_needed
from dtjax.engine.steps import PagedCache, Steps
from dtjax.model.decoder import KeyValues
from dtjax.model.weights import Params
from dtjax.runtime.device import memory_bytes
from dtjax.runtime.packing import Ids, tree_size

__all__ = ["Completion", "Engine", "Request", "free_accelerator_memory"]

_ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    """Completes prompts, and computes a start that they share once, in whichever calls they come.

    Attributes:
        params: The frozen weights.
        other_bytes: What another model's weights take on each device, and the cache may not.
        cache_slots: The size of each pool of the KV cache. By default it suits the device.
        tokens_computed: How many tokens have gone through the model, in prefill and in decoding.
    """

    def __init__(
        self, params: Params, other_bytes: int = 0, cache_slots: int | None = None
    ) -> None:
        self.params = params
        self.other_bytes = other_bytes
        self.cache_slots = cache_slots
        self.tokens_computed = 0
        self._seen = PrefixTree()
        self._cache: PagedCache | None = None
        self._drafter = Drafter()
        _ENGINES.add(self)

    @property
    def tokens_distinct(self) -> int:
        """The least that `tokens_computed` could be: a start that sequences share counts once."""
        return self._seen.size

    def generate(
        self,
        tokens: Float[np.ndarray, "k d"] | None,
        requests: Sequence[Request],
        stop_ids: Sequence[int],
        *,
        keep_hidden: bool = False,
        on_progress: Callable[[int], None] | None = None,
    ) -> Iterator[Completion]:
        """Completes prompts.

        The call has the cache to itself, and hands it back when it has written its last token. So
        a call that fails or is abandoned takes the cache with it, and the next one starts afresh.

        Args:
            tokens: The values of the soft tokens in the prompts, or None if they have none.
            requests: The prompts.
            stop_ids: The tokens that end an answer.
            keep_hidden: Whether to fill in `Completion.hidden`.
            on_progress: Is told of each rise in `tokens_computed`.

        Yields:
            The completion of each request and follow-up, in the order in which they finish.
        """
        if not requests:
            return
        if tokens is None:
            tokens = np.zeros((0, self.params.config.width))
        tokens = np.asarray(tokens, np.float32)
        _check_soft_ids(requests, len(tokens))

        def count(num_tokens: int) -> None:
            self._count(num_tokens)
            if on_progress:
                on_progress(num_tokens)

        soft = soft_contents(tokens)
        cache = self._take_cache(self._lengths_by_pool(requests))
        steps = Steps(self.params, cache, tokens, stop_ids, keep_hidden, count)
        scheduler = Scheduler(steps, requests, soft, self._drafter, self._note_sequence)
        finished = scheduler.step()
        while scheduler.has_work:
            yield from finished
            finished = scheduler.step()
        self._cache = cache
        del cache, steps, scheduler  # a caller that stops here must not pin the memory
        yield from finished

    def read(self, starts: Sequence[Ids]) -> tuple[KeyValues, list[Vector]]:
        """Brings sequences without soft tokens into the cache of an engine on one device.

        Returns:
            The cache, and the slots of each sequence in it. They hold until the next call.
        """
        length = tree_size(list(starts)) + PAGE_SIZE * len(starts)
        cache = self._take_cache([np.array([length])])
        (pool,) = cache.pools
        no_tokens = np.zeros((0, self.params.config.width), np.float32)
        steps = Steps(self.params, cache, no_tokens, (), False, self._count)
        contents = [np.array(start, np.int64) for start in starts]
        if not _admit_all(steps, contents):  # what they would share lies in half-empty pages
            _drain(steps, contents)
            pool.forget_finished()
            _admit_all(steps, contents)
        slots = _drain(steps, contents)
        for start in contents:
            self._note_sequence(start)
        self._cache = cache
        return cache.key_values, slots

    def _count(self, num_tokens: int) -> None:
        self.tokens_computed += num_tokens
        tally.TOKENS["computed"] += num_tokens

    def _note_sequence(self, contents: Contents) -> None:
        tally.TOKENS["distinct"] += self._seen.add(contents)

    def release(self) -> None:
        """Frees the cache's memory. The next call starts with an empty one."""
        self._cache = None

    def _take_cache(self, lengths_by_pool: Sequence[Vector]) -> PagedCache:
        """Takes the cache away from the engine, or makes one if it is missing or too small."""
        cache, self._cache = self._cache, None
        num_slots = self.cache_slots or self._slots_for(lengths_by_pool, cache)
        num_slots -= num_slots % PAGE_SIZE
        if cache and cache.num_slots >= num_slots:
            return cache
        del cache  # before its successor takes memory
        free_accelerator_memory()
        placement = self.params.placement
        pools = [PagePool[Completion](num_slots) for _ in range(placement.plan.batch_shards)]
        return PagedCache(empty_cache(self.params.config, placement, num_slots), pools)

    def _lengths_by_pool(self, requests: Sequence[Request]) -> list[Vector]:
        """Returns the length that each row of each pool may reach."""
        plan = self.params.placement.plan
        lengths = np.array([slots_needed(request, plan) for request in requests])
        return [lengths[share] for share in share_out(requests, plan.batch_shards)]

    def _slots_for(self, lengths_by_pool: Sequence[Vector], cache: PagedCache | None) -> int:
        pools = cache.pools if cache else []
        kept_slots = max((pool.num_slots - pool.num_empty_slots for pool in pools), default=0)
        return pool_slots(self.params, lengths_by_pool, kept_slots, self.other_bytes)


def free_accelerator_memory() -> None:
    """Releases every engine's cache on a GPU or a TPU, for work that needs the memory.

    A CPU keeps its caches: they are small beside the host's memory, and slow to compute again.
    """
    for engine in _ENGINES:
        if memory_bytes(engine.params.placement.device):
            engine.release()


def _admit_all(steps: Steps, sequences: Sequence[Contents]) -> bool:
    """Makes a row of each sequence in turn, and returns whether all of them had space."""
    (pool,) = steps.cache.pools
    for contents in sequences:
        if pool.pages_to_admit(contents) > pool.num_available_pages:
            return False
        pool.admit(None, contents.astype(np.int32), contents)
    return True


def _drain(steps: Steps, sequences: Sequence[Contents]) -> list[Vector]:
    """Prefills and finishes the rows that `_admit_all` made, and returns their slots."""
    (pool,) = steps.cache.pools
    narrow, wide = steps.placement.plan.prefill_widths
    while pool.num_unread:
        steps.prefill(wide if pool.num_unread > narrow else narrow)
    rows = list(pool.rows)
    for row, contents in zip(rows, sequences, strict=False):
        pool.finish(row, contents)
    return [row.path for row in rows]


def _check_soft_ids(requests: Sequence[Request], num_tokens: int) -> None:
    num_needed = -min(min(request.prompt) for request in requests)
    if num_needed > num_tokens:
        raise DtjaxError(
            f"a prompt has a place for soft token {num_needed}, but {num_tokens} were given;"
            " pass the tokens that the prompt was rendered for"
        )
