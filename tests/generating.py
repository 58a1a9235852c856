"""Generation by a fresh engine, with the soft tokens in front of each prompt."""

import dataclasses

from dtjax.defense.defense import with_soft_tokens
from dtjax.engine.engine import Engine


def generate(params, tokens, requests, stop_ids, cache_slots=None, **options):
    count = 0 if tokens is None else len(tokens)
    placed = [dataclasses.replace(r, prompt=with_soft_tokens(count, r.prompt)) for r in requests]
    return Engine(params, cache_slots=cache_slots).generate(tokens, placed, stop_ids, **options)
