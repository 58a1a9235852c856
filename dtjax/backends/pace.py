"""How long requests will take, from a short timing on this machine or server."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from dtjax.backends.chat_model import ChatModel, Request
from dtjax.backends.local import LocalModel
from dtjax.base import clock, progress
from dtjax.engine import engine
from dtjax.runs.cache import Store
from dtjax.runtime.packing import tree_size

_TIMED_REQUESTS = 8  # of a server
_TIMED_REPLY_TOKENS = 4
_TIMED_PROMPT_TOKENS = 32  # in each row of a batch, after the start that they share
_USUAL_REPLY_TOKENS = 64  # where nothing shows how long a reply is
_FEWEST_REPLY_TOKENS = 32  # a model says more than a terse reference does
_LONGEST_OVER_MEAN = 3  # a batch ends with its longest reply, which is written nearly alone
_NO_STOP = -(2**30)  # no model writes this id


class Estimate(NamedTuple):
    """The seconds for each `request`, and those that each `batch` of them takes besides."""

    request: float
    batch: float = 0.0


class _Pace(NamedTuple):
    """The seconds for a token that is `read`, `written` in a full batch, or written `alone`."""

    read: float
    written: float
    alone: float


def time_server(
    model: ChatModel, requests: Sequence[Request], replies: Sequence[str], store: Store | None
) -> Estimate:
    """Asks a few of the clean `requests`, whose replies the model keeps for the test.

    It is a `Timer` like `time_weights`, but needs neither `replies` nor `store`.
    """
    # An attacked prompt may still change, since a fake turn quotes the clean reply.
    clean = [request for request in requests if request.can_stop is None]
    timed = clean[:_TIMED_REQUESTS]
    started = time.monotonic()
    model.generate(timed, "Timing")
    return Estimate((time.monotonic() - started) / len(timed))


def time_weights(
    model: LocalModel, requests: Sequence[Request], replies: Sequence[str], store: Store | None
) -> Estimate:
    """Counts the tokens that `requests` need, and prices them by a few seconds of made-up work.

    Args:
        model: The weights, without soft tokens.
        requests: A fair sample of the work: all the requests of a few rows.
        replies: For each, a text that is like its reply, or an empty one.
        store: Keeps the timing, so that a finished run needs no weights.
    """
    prompts = sorted(model.defense.prompt(request.conversation) for request in requests)
    ends = [prompts[0], prompts[-1]]
    once = sum(map(len, ends)) - tree_size(ends)  # the start that the whole run shares
    new_tokens = tree_size(prompts) - once
    encode = model.defense.builder.tokenizer.encode
    lengths = [len(encode(reply)) or _USUAL_REPLY_TOKENS for reply in replies]
    reply_tokens = fmean(
        min(max(length, _FEWEST_REPLY_TOKENS), request.max_tokens or 2**31)
        for request, length in zip(requests, lengths, strict=True)
    )

    typical = sorted(prompts, key=len)[len(prompts) // 2]
    if store:
        key = (model.model.identity, len(typical))
        pace = _Pace(*store.fetch("pace", key, lambda: _measure(model, typical)))
    else:
        pace = _measure(model, typical)
    return Estimate(
        request=pace.read * new_tokens / len(prompts) + pace.written * reply_tokens,
        batch=pace.read * once + pace.alone * _LONGEST_OVER_MEAN * reply_tokens,
    )


def _measure(model: LocalModel, prompt: tuple[int, ...]) -> _Pace:
    """Times reading and writing after `prompt`, which the engine then has for the test."""
    weights = model.model
    plan = weights.placement.plan
    num_rows = plan.usual_rows * plan.batch_shards
    start = prompt[: model.defense.builder.capacity - _TIMED_PROMPT_TOKENS - _TIMED_REPLY_TOKENS]
    no_stops = [_NO_STOP] * len(model.defense.builder.stop_ids)

    def seconds(ids: range, own_tokens: int) -> float:
        """Each call has other `ids`, or the engine would know its prompts from the call before."""
        prompts = [(*start, *[id_ % weights.config.vocab_size] * own_tokens) for id_ in ids]
        requests = [engine.Request(prompt, _TIMED_REPLY_TOKENS) for prompt in prompts]
        generating = weights.engine.generate(None, requests, no_stops)
        started = clock.working_seconds()
        list(generating)
        return clock.working_seconds() - started

    batches = [(num_rows, 1), (1, 1), (num_rows, 1), (num_rows, 1 + _TIMED_PROMPT_TOKENS)]
    times = []
    with progress.bar("Timing this machine", len(batches)) as advance:
        for number, (rows, own_tokens) in enumerate(batches):
            times.append(seconds(range(number * num_rows, number * num_rows + rows), own_tokens))
            advance(1)
    _, alone, writing, both = times  # the first also reads the start
    reading = max(0.0, both - writing)
    return _Pace(
        read=reading / (num_rows * _TIMED_PROMPT_TOKENS),
        written=writing / (num_rows * _TIMED_REPLY_TOKENS),
        alone=alone / _TIMED_REPLY_TOKENS,
    )
