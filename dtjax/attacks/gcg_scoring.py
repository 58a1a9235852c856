"""Scores variants of one prompt, computing each only from its first change on.

The soft tokens and the prompt are the *trunk*, which is in the KV cache. A variant is a *branch*:
it attends to the trunk before its first change, and to its own tokens from there.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from dtjax.attacks.gcg_programs import (
    Predictions,
    Wanted,
    predict,
    reached,
    run_branches,
    tail_gradient,
    target_loss,
)
from dtjax.model.weights import Params
from dtjax.runtime.device import DevicePlan
from dtjax.runtime.packing import Ids
from dtjax.runtime.sharding import fetch
from dtjax.sampling.decoding import PromptTokens, prefill
from dtjax.sampling.kv_cache import empty_cache
from dtjax.sampling.paged_attention import NO_ROW, Reads, blank_labels, plan_reads

# Sizes are these, doubled until they suffice, so that rows of many lengths share compiled code.
_FEWEST_SLOTS = 512
_SHORTEST_TAIL = 32
_SHORTEST_TARGET = 16
_LEAST_FILL = 0.75  # of a call; fewer tokens go into narrower calls


class Scores(NamedTuple):
    """For each prompt, the target's loss, and whether all its tokens are first choices."""

    losses: Float[np.ndarray, " prompts"]
    is_likely: np.ndarray


class _Branch(NamedTuple):
    """Tokens that follow the first `start` positions of the trunk."""

    start: int
    ids: Ids


class Scorer:
    """Rates a target after a prompt, and after variants of that prompt.

    Args:
        params: The frozen weights.
        tokens: The soft tokens that precede every prompt, if there are any.
    """

    def __init__(self, params: Params, tokens: Float[np.ndarray, "k d"] | None) -> None:
        self._params = params
        self._placement = params.placement
        self._soft_ids = tuple(-1 - index for index in range(0 if tokens is None else len(tokens)))
        if tokens is None or not len(tokens):
            tokens = np.zeros((1, params.config.width))
        self._tokens = self._placement.put(np.asarray(tokens, np.float32))
        self._cache = empty_cache(params.config, self._placement, _FEWEST_SLOTS)
        self._cached_start: Ids = ()
        self._prompt: Ids = ()
        self._target: Ids = ()
        self._depth = 0

    def set_trunk(
        self, prompt: Ids, start: int, target: Ids
    ) -> tuple[Scores, Float[np.ndarray, "tail d"]]:
        """Makes `prompt` the one that `score` takes variants of.

        Args:
            prompt: The prompt's ids.
            start: The index of the first that a variant may change. What precedes it is computed
                only if it differs from that of the last call.
            target: The ids that the answer should begin with.

        Returns:
            The prompt's own score, and the gradient of its loss with respect to the embeddings of
            `prompt[start:]`.
        """
        self._read_start(self._soft_ids + prompt[:start], len(self._soft_ids + prompt))
        tail = prompt[start:] + target[:-1]
        num_wanted = doubled_to_hold(len(target), _SHORTEST_TARGET)
        places = range(len(tail) - len(target), len(tail))
        arguments = (
            _padded(tail, doubled_to_hold(len(tail), _SHORTEST_TAIL), 0),
            np.int32(len(self._cached_start)),
            Wanted(_padded(places, num_wanted, 0), _padded(target, num_wanted, -1)),
        )
        self._cache, padded, gradient = tail_gradient(
            self._params, self._cache, *self._placement.put(arguments)
        )
        predictions = Predictions(*(fetch(x)[None, : len(target)] for x in padded))
        self._prompt = prompt
        self._target = target
        self._depth = int(reached(np.asarray(predictions.is_first)).sum())
        return _scores(predictions), fetch(gradient)[: len(prompt) - start]

    def score(self, prompts: Sequence[Ids]) -> Scores:
        """Returns the scores of variants of the trunk's prompt, which are as long as it is.

        Nothing after a wrong token counts in the loss. So the target is first read only as far as
        the trunk reaches, and is read whole for the few variants that get further.
        """
        shape = (len(prompts), len(self._target))
        cross_entropy = np.zeros(shape, np.float32)
        is_first = np.zeros(shape, bool)
        depth = self._depth
        cross_entropy[:, :depth], is_first[:, :depth] = self._predict(prompts, depth)
        if depth < len(self._target):
            further = np.flatnonzero(is_first[:, :depth].all(-1))
            whole = self._predict([prompts[index] for index in further], len(self._target))
            cross_entropy[further], is_first[further] = whole
        return _scores(Predictions(cross_entropy, is_first))

    @property
    def depth(self) -> int:
        """How many of the target's tokens the trunk reaches."""
        return self._depth

    def _read_start(self, ids: Ids, prompt_length: int) -> None:
        """Puts `ids` in a cache that has room for the whole prompt and a slot for padding.

        It reuses all or nothing, so that rounding does not depend on the earlier calls.
        """
        num_slots = doubled_to_hold(prompt_length + 1, _FEWEST_SLOTS)
        if ids == self._cached_start and num_slots == self._num_slots:
            return
        self._cached_start = ()
        self._cache = empty_cache(self._params.config, self._placement, num_slots)
        plan = self._placement.plan
        narrow, wide = plan.prefill_widths
        done = 0
        while done < len(ids):
            width = wide if len(ids) - done >= _LEAST_FILL * wide else narrow
            pools = [[_Branch(done, ids[done : done + width])]] * plan.batch_shards
            prompts, *reads = self._lay_out(pools, width)
            self._cache = prefill(self._params, self._tokens, prompts, self._cache, *reads)
            done += width
        self._cached_start = ids

    @property
    def _num_slots(self) -> int:
        return self._cache.keys.shape[3]

    def _predict(self, prompts: Sequence[Ids], depth: int) -> Predictions:
        """Returns the predictions of the target's first `depth` tokens after each prompt."""
        branches = [self._branch(prompt, depth) for prompt in prompts]
        cross_entropy = np.zeros((len(prompts), depth), np.float32)
        is_first = np.zeros((len(prompts), depth), bool)
        # All calls are started before any is awaited, so the host prepares while devices compute.
        started = []
        for width, members in _calls(
            [len(branch.ids) for branch in branches], self._placement.plan
        ):
            pools = [[branches[index] for index in indices] for indices in members]
            hidden = run_branches(self._params, self._cache, *self._lay_out(pools, width))
            chunks = [
                predict(self._params, hidden, wanted) for wanted in self._wanted(pools, depth)
            ]
            started.append((members, chunks))
        for members, chunks in started:
            for result, parts in zip(
                (cross_entropy, is_first), zip(*chunks, strict=True), strict=True
            ):
                by_pool = np.concatenate([fetch(part) for part in parts], axis=1)
                for indices, values in zip(members, by_pool, strict=True):
                    result[indices] = values[: len(indices) * depth].reshape(-1, depth)
        return Predictions(cross_entropy, is_first)

    def _branch(self, prompt: Ids, depth: int) -> _Branch:
        differs = np.not_equal(prompt, self._prompt)
        differs[-1] = True  # the last token is always computed, since it predicts the target
        change = int(differs.argmax())
        return _Branch(len(self._soft_ids) + change, prompt[change:] + self._target[: depth - 1])

    def _lay_out(
        self, pools: Sequence[Sequence[_Branch]], width: int
    ) -> tuple[PromptTokens, Reads, Reads]:
        """Returns a call's tokens, what they read of the cache, and what they read of each other.

        Each pool's branches come in the order of their starts, so the rows that see a token of
        the trunk are consecutive.
        """
        shape = (len(pools), width)
        ids = np.zeros(shape, np.int32)
        rows = np.full(shape, NO_ROW, np.int32)
        positions = np.zeros(shape, np.int32)
        trunk_labels = blank_labels(len(pools), self._num_slots)
        for pool, branches in enumerate(pools):
            column = 0
            for row, branch in enumerate(branches):
                columns = np.s_[pool, column : column + len(branch.ids)]
                ids[columns] = branch.ids
                rows[columns] = row
                positions[columns] = branch.start + np.arange(len(branch.ids))
                column += len(branch.ids)
            starts = [branch.start for branch in branches]
            seen = np.arange(max(starts, default=0))
            trunk_labels.first_row[pool, seen] = np.searchsorted(starts, seen, side="right")
            trunk_labels.end_row[pool, seen] = len(branches)
            trunk_labels.position[pool, seen] = seen

        is_token = rows != NO_ROW
        new_labels = blank_labels(*shape)
        for label, values in zip(new_labels, (rows, rows + 1, positions), strict=True):
            label[is_token] = values[is_token]
        slots = np.where(is_token, positions, self._num_slots - 1)

        placement = self._placement
        chunks = rows.reshape(len(pools), -1, placement.plan.prefill_chunk)
        block_size = placement.plan.prefill_key_block
        return (
            PromptTokens(*placement.put((ids, rows, positions, slots), "batch")),
            plan_reads(trunk_labels, chunks, block_size, placement),
            plan_reads(new_labels, chunks, block_size, placement),
        )

    def _wanted(self, pools: Sequence[Sequence[_Branch]], depth: int) -> Iterator[Wanted]:
        """Yields the last `depth` columns of each branch with their target tokens, in chunks."""
        chunk_size = self._placement.plan.prefill_chunk
        most = depth * max(map(len, pools))
        size = most + -most % chunk_size
        places = []
        ids = []
        for branches in pools:
            ends = np.cumsum([len(branch.ids) for branch in branches])
            places.append(_padded((ends[:, None] + np.arange(-depth, 0)).ravel(), size, 0))
            ids.append(_padded(self._target[:depth] * len(branches), size, -1))
        for start in range(0, size, chunk_size):
            chunk = [np.stack(x)[:, start : start + chunk_size] for x in (places, ids)]
            yield Wanted(*self._placement.put(chunk, "batch"))


def doubled_to_hold(size: int, least: int) -> int:
    """Returns `least`, doubled until it is `size` or more."""
    while least < size:
        least *= 2
    return least


def _calls(lengths: Sequence[int], plan: DevicePlan) -> Iterator[tuple[int, list[list[int]]]]:
    """Yields each call's width, and for each pool the indices of its branches, longest first."""
    narrowest, widest = plan.prefill_widths
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    while waiting:
        tokens_per_pool = sum(lengths[index] for index in waiting) / plan.batch_shards
        width = doubled_to_hold(lengths[waiting[0]], narrowest)
        while width < widest and tokens_per_pool >= _LEAST_FILL * 2 * width:
            width *= 2
        members: list[list[int]] = [[] for _ in range(plan.batch_shards)]
        room = np.full(plan.batch_shards, width)
        left = []
        for index in waiting:
            pool = room.argmax()
            if lengths[index] <= room[pool]:
                members[pool].append(index)
                room[pool] -= lengths[index]
            else:
                left.append(index)
        waiting = left
        yield width, members


def _scores(predictions: Predictions) -> Scores:
    return Scores(target_loss(predictions), np.all(predictions.is_first, axis=-1))


def _padded(values: Sequence[int] | np.ndarray, size: int, fill: int) -> Int[np.ndarray, " size"]:
    padded = np.full(size, fill, np.int32)
    padded[: len(values)] = values
    return padded
