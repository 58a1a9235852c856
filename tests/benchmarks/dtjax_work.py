"""dtjax's training, answering and transfer, through the code that its commands run."""

import dataclasses
import functools
import tempfile

import jax
import numpy as np
import optax

import dtjax
from dtjax.checkpoint.language_model import LanguageModel
from dtjax.checkpoint.target import open_model
from dtjax.commands.transfer import run_transfer
from dtjax.engine.engine import Engine, Request
from dtjax.runtime.device import default_dtype
from dtjax.train.batches import Example, pack_examples
from dtjax.train.labels import Label
from dtjax.train.optimizer import Optimizer, initial_state
from dtjax.train.step import step
from dtjax.train.terms import unlikelihood

_ADAM_B1 = 0.9


@functools.lru_cache(maxsize=1)
def opened(model, dtype):
    """Returns the `LanguageModel` for a Hub id or folder. Without a `dtype`, dtjax chooses one."""
    return LanguageModel(open_model(model), dtjax.ModelSettings(dtype=dtype))


def config(model, dtype):
    """Returns the model's config, with the type in which the peers and the limit multiply."""
    own = opened(model, dtype).config
    return dataclasses.replace(own, dtype=chosen_dtype(own.width))


def chosen_dtype(width):
    """Returns bfloat16 if the processor has instructions that pay at this width, else float32."""
    return default_dtype(jax.devices()[0], width)


def _batches(examples, params):
    """Packs the examples of one step."""
    made = []
    for e in examples:
        named = {place: dict.fromkeys(ids, 1.0) for place, ids in enumerate(e.unwanted)}
        label = Label(e.answer, e.ids, e.probabilities)
        made.append(Example(e.prompt, label, {unlikelihood.TERM: named}))
    terms = [unlikelihood.TERM] if any(e.unwanted for e in examples) else []
    return pack_examples(made, params.placement.plan, terms)


def train(model, dtype, steps, tokens):
    """Work: each of `steps` from the same `tokens`. It returns their losses and gradients."""
    params = opened(model, dtype).params
    start = initial_state(tokens[None])
    optimizer = Optimizer(np.array([0.1], np.float32))

    def work():
        engine = Engine(params)  # empty: in a real run, labelling leaves some starts in it
        losses = []
        gradients = []
        for examples in steps:
            batches = [_batches(examples, params)]
            state, loss = step(start, params, batches, optimizer, engine=engine)
            first_moment = jax.device_get(optax.tree_utils.tree_get(state, "mu"))
            losses.append(float(loss[0]))
            gradients.append(first_moment[0] / (1 - _ADAM_B1))
        return np.array(losses), np.array(gradients)

    return work


def answer(model, dtype, prompts, new_tokens, stop_ids):
    """Work: a greedy answer to each prompt, from an empty cache. It returns their ids."""
    params = opened(model, dtype).params
    requests = [Request(tuple(prompt), new_tokens) for prompt in prompts]

    def work():
        answers = [None] * len(requests)
        for completion in Engine(params).generate(None, requests, stop_ids):
            answers[completion.index] = completion.ids
        return answers

    return work


def transfer(source, target, tokens):
    """Work: `dtjax transfer`. It returns the moved tokens."""

    def work():
        with tempfile.TemporaryDirectory() as out:
            run_transfer(target, tokens=dtjax.Tokens(tokens), source=source, out=out)
            return dtjax.Tokens.load(out).values

    return work
