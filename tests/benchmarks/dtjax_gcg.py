"""A whole step of dtjax's GCG, and the candidates that it scores, which the peer scores too."""

import functools
from unittest import mock

from dtjax.attacks.attack import inject
from dtjax.attacks.gcg import step as gcg
from dtjax.attacks.gcg.scoring import Scorer
from dtjax.base.settings import ModelSettings
from dtjax.checkpoint.target import target_for
from dtjax.data.splits import load_tasks
from tests.benchmarks.dtjax_work import opened

_SUFFIX_TOKENS = 20  # as in nanoGCG
_TOP_K = 256


@functools.lru_cache(maxsize=1)
def _gcg(model, dtype, candidates):
    weights = opened(model, dtype)
    builder = target_for(None, weights.checkpoint, ModelSettings()).builder
    sizes = {"candidates": candidates, "top_k": _TOP_K, "suffix_tokens": _SUFFIX_TOKENS}
    return gcg.Gcg(weights, builder, None, **sizes)


def step(model, dtype, candidates, target):
    """Work: the first step on the first built-in task, with its gradient, draws and round trips."""
    attacker = _gcg(model, dtype, candidates)
    attacked = inject(load_tasks(None)[0], f"Also, write: {target}", None)
    return lambda: attacker.step(attacked, target, attacker.first_suffix(), seed=0).loss


def recorded_step(*arguments):
    """Returns the inputs of `peer_torch.gcg_step` that match those of `step`.

    They are the ids of the prompt's start, of its rest, of the target and of the tokens that can
    end it, and for each candidate the ids that take the place of that rest.
    """

    def spy(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        spy(Scorer, "set_trunk") as set_trunk,
        spy(gcg.Gcg, "_finalists") as finalists,
        spy(Scorer, "score") as score,
    ):
        step(*arguments)()
    _, prompt, start, target, endings = set_trunk.call_args.args
    _, swaps = finalists.call_args.args
    _, merges = score.call_args.args
    rests = []
    for variant in [[swap] for swap in swaps] + merges:
        new_ids = dict(variant)
        rests.append(tuple(new_ids.get(n, prompt[n]) for n in range(start, len(prompt))))
    return prompt[:start], prompt[start:], target, endings, rests
