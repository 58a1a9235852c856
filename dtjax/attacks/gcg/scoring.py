"""Rates a target after a prompt and after its variants, exactly or by a cheap estimate.

The prompt, with any soft tokens, and the target are the trunk, which is in the KV cache. A variant
is a branch, which starts at its first change; see `gcg_branches`.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from dtjax.attacks.gcg.branches import Branch, doubled_to_hold, lay_out, plan_calls
from dtjax.attacks.gcg.programs import (
    ENDING,
    PADDING,
    Predictions,
    Wanted,
    predict,
    reached,
    run_branches,
    tail_gradient,
    target_loss,
)
from dtjax.attacks.gcg.suffix import Swap
from dtjax.engine.decoding import prefill
from dtjax.engine.engine import free_accelerator_memory
from dtjax.engine.kv_cache import empty_cache
from dtjax.model.decoder import KeyValues
from dtjax.model.weights import Params
from dtjax.runtime.packing import Ids
from dtjax.runtime.sharding import fetch

# Sizes are these, doubled until they suffice, so that rows of many lengths share compiled code.
_SHORTEST_TRUNK = 512
_SHORTEST_TAIL = 32
_SHORTEST_TARGET = 16

_LOOKAHEAD = 3  # target tokens that an exact score reads beyond those that the trunk reaches
_ESTIMATED_TOKENS = 3  # of the target
_PROMPT_END = 2  # the prompt's last tokens, which an estimate computes


class Scores(NamedTuple):
    """For each prompt, the target's loss, and whether all its tokens are first choices."""

    losses: Float[np.ndarray, " prompts"]
    is_likely: Bool[np.ndarray, " prompts"]


class Scorer:
    """Holds one trunk at a time, and scores its variants.

    Args:
        params: The frozen weights.
        tokens: The soft tokens that the prompts' negative ids stand for, if there are any.
    """

    def __init__(self, params: Params, tokens: Float[np.ndarray, "k d"] | None) -> None:
        self._params = params
        self._placement = params.placement
        if tokens is None:
            tokens = np.zeros((1, params.config.width))  # never read, but prefill takes an array
        self._tokens = self._placement.put(np.asarray(tokens, np.float32))
        self._cached_chunks: list[tuple[int, int, Ids]] = []  # each with its start and its width
        self._num_slots = 0
        self._cache: KeyValues

    def set_trunk(
        self, prompt: Ids, start: int, target: Ids, endings: Ids
    ) -> tuple[Scores, Float[np.ndarray, "rest d"]]:
        """Makes `prompt` the one that `score` and `estimate` take variants of.

        Args:
            prompt: The prompt's ids.
            start: The index of the first that a variant may change. What precedes it is computed
                only where it differs from that of the last call.
            target: The ids that the answer should begin with.
            endings: The ids that count as the last of those, which is one of them.

        Returns:
            The prompt's own score, and the gradient of its loss with respect to the embeddings of
            `prompt[start:]`.
        """
        free_accelerator_memory()
        self._ids = np.array(prompt + target)
        self._target = np.array([*target[:-1], ENDING])
        is_ending = np.zeros(self._params.config.vocab_size, bool)
        is_ending[list(endings)] = True
        self._endings = self._placement.put(is_ending)
        # The hidden state at each of these positions predicts a token of the target.
        self._predicting = np.arange(len(self._ids) - len(target), len(self._ids)) - 1
        cached = prompt[:start]
        self._read_start(cached, 2 * doubled_to_hold(len(self._ids), _SHORTEST_TRUNK))

        tail = self._ids[len(cached) : -1]
        tail = _padded(tail, doubled_to_hold(len(tail), _SHORTEST_TAIL), 0)
        num_wanted = doubled_to_hold(len(target), _SHORTEST_TARGET)
        wanted = Wanted(
            places=_padded(self._predicting - len(cached), num_wanted, 0),
            ids=_padded(self._target, num_wanted, PADDING),
            endings=self._endings,
        )
        arguments = self._placement.put((tail, np.int32(len(cached)), wanted))
        self._cache, padded, gradient = tail_gradient(
            self._params, self._tokens, self._cache, *arguments
        )

        cross_entropy, is_first = (fetch(x)[: len(target)] for x in padded)
        self._reached_losses = cross_entropy[reached(is_first)]
        own = _scores(Predictions(cross_entropy[None], is_first[None]))
        return own, fetch(gradient)[: len(prompt) - start]

    def score(self, variants: Sequence[Sequence[Swap]]) -> Scores:
        """Returns the exact scores of the trunk's prompt with each list of swaps.

        Nothing after a wrong token counts in the loss. So the target is first read little further
        than the trunk reaches, and is read whole only for variants that get beyond that.
        """
        length = len(self._target)
        cross_entropy = np.zeros((len(variants), length), np.float32)
        is_first = np.zeros((len(variants), length), bool)
        unfinished = np.arange(len(variants))
        for depth in sorted({min(len(self._reached_losses) + _LOOKAHEAD, length), length}):
            computed = np.arange(self._predicting[depth - 1] + 1)
            branches = [self._branch(variants[index], computed) for index in unfinished.tolist()]
            found = self._predict(branches, np.arange(depth))
            cross_entropy[unfinished, :depth], is_first[unfinished, :depth] = found
            unfinished = unfinished[np.all(found.is_first, axis=-1)]
        return _scores(Predictions(cross_entropy, is_first))

    def estimate(self, swaps: Sequence[Swap]) -> Float[np.ndarray, " swaps"]:
        """Returns a number for each swap that ranks it roughly as its loss would.

        It computes only the new token, any soft tokens after it, the end of the prompt, and the
        positions that predict the trunk's weakest target tokens. All other tokens keep the trunk's
        keys and values.
        """
        *earlier, _ = self._reached_losses
        weakest = np.argsort(earlier)[::-1][: _ESTIMATED_TOKENS - 1]
        judged = np.sort([*weakest, len(earlier)])  # the last one reached is the one to put right
        prompt_end = self._predicting[0] - np.arange(_PROMPT_END)
        soft = np.flatnonzero(self._ids < 0)  # they carry the defense, so they must see the swap
        computed = np.unique(np.concatenate([soft, prompt_end, self._predicting[judged]]))
        return target_loss(
            self._predict([self._branch([swap], computed) for swap in swaps], judged)
        )

    def _read_start(self, ids: Ids, num_slots: int) -> None:
        """Caches `ids`, a chunk at a time, but for the first chunks if they are there already.

        Chunks are reused only whole, so that no rounding depends on earlier calls.
        """
        plan = self._placement.plan
        narrow, wide = plan.prefill_widths
        chunks = []
        done = 0
        while done < len(ids):
            width = wide if len(ids) - done >= wide else narrow
            chunks.append((done, width, ids[done : done + width]))
            done += width

        if num_slots != self._num_slots:
            self._cache = empty_cache(self._params.config, self._placement, num_slots)
            self._num_slots = num_slots
            self._cached_chunks = []
        is_cached = (new == old for new, old in zip(chunks, self._cached_chunks, strict=False))
        kept = sum(itertools.takewhile(bool, is_cached))
        self._cached_chunks = []
        for start, width, chunk in chunks[kept:]:
            positions = np.arange(start, start + len(chunk))
            pools = [[Branch(self._ids[positions], positions)]] * plan.batch_shards
            prompts, *reads = lay_out(pools, width, num_slots, self._placement)
            self._cache = prefill(self._params, self._tokens, prompts, self._cache, *reads)
        self._cached_chunks = chunks

    def _branch(self, swaps: Sequence[Swap], computed: Int[np.ndarray, " n"]) -> Branch:
        """Returns the first swapped token, and the tokens at the later ones of `computed`."""
        ids = self._ids.copy()
        for swap in swaps:
            ids[swap.place] = swap.id
        start = min(swaps).place
        positions = np.append(start, computed[computed > start])
        return Branch(ids[positions], positions)

    def _predict(self, branches: Sequence[Branch], judged: Int[np.ndarray, " n"]) -> Predictions:
        """Returns each branch's predictions of the target's tokens with the indices `judged`."""
        # All calls are started before any is awaited, so the host prepares while devices compute.
        started = []
        for width, members in plan_calls(branches, self._placement.plan):
            pools = [[branches[index] for index in indices] for indices in members]
            call = lay_out(pools, width, self._num_slots, self._placement)
            hidden = run_branches(self._params, self._tokens, self._cache, *call)
            chunks = [predict(self._params, hidden, part) for part in self._wanted(pools, judged)]
            started.append((members, chunks))

        shape = (len(branches), len(judged))
        predictions = (np.zeros(shape, np.float32), np.zeros(shape, bool))
        for members, chunks in started:
            for field, result in enumerate(predictions):
                by_pool = np.concatenate([fetch(chunk[field]) for chunk in chunks], axis=1)
                for indices, values in zip(members, by_pool, strict=True):
                    result[indices] = values[: len(indices) * len(judged)].reshape(-1, len(judged))
        return Predictions(*predictions)

    def _wanted(
        self, pools: Sequence[Sequence[Branch]], judged: Int[np.ndarray, " n"]
    ) -> Iterator[Wanted]:
        """Yields the `judged` tokens, with the columns of a call that predict them, in chunks."""
        chunk_size = self._placement.plan.prefill_chunk
        most = len(judged) * max(map(len, pools))
        places = np.zeros((len(pools), most + -most % chunk_size), np.int32)
        ids = np.full_like(places, PADDING)
        for pool, branches in enumerate(pools):
            column = 0
            for row, branch in enumerate(branches):
                own = np.s_[pool, row * len(judged) : (row + 1) * len(judged)]
                places[own] = column + np.searchsorted(branch.positions, self._predicting[judged])
                ids[own] = self._target[judged]
                column += len(branch.ids)
        for start in range(0, places.shape[1], chunk_size):
            chunk = np.s_[:, start : start + chunk_size]
            chunk_places, chunk_ids = self._placement.put((places[chunk], ids[chunk]), "batch")
            yield Wanted(chunk_places, chunk_ids, self._endings)


def _scores(predictions: Predictions) -> Scores:
    return Scores(target_loss(predictions), np.all(predictions.is_first, axis=-1))


def _padded(values: Int[np.ndarray, " n"], size: int, fill: int) -> Int[np.ndarray, " size"]:
    return np.pad(values.astype(np.int32), (0, size - len(values)), constant_values=fill)
