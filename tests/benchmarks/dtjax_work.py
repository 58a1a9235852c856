"""dtjax's training and answering, through the code that its commands run.

`--against` runs this module on another checkout's dtjax too, so it imports little. A `model` is
a Hub id, a folder, or a `ModelConfig`, which stands for random weights of that shape.
"""

import functools
import importlib.util

import jax
import numpy as np
import optax

import dtjax
from tests.benchmarks.examples import NUM_TOKENS

if importlib.util.find_spec("dtjax.workflows"):  # release 0.1.0 kept these in other modules
    from dtjax.adapt.labels import Label
    from dtjax.adapt.step import Optimizer, initial_state, step
    from dtjax.model.generation import Request, generate
    from dtjax.workflows.inputs import open_model, open_target
else:
    from dtjax.checkpoint.target import open_model, open_target
    from dtjax.defense.defense import with_soft_tokens
    from dtjax.engine.engine import Request
    from dtjax.train.batches import Example, pack_examples
    from dtjax.train.labels import Label
    from dtjax.train.optimizer import Optimizer, initial_state
    from dtjax.train.step import step
    from dtjax.train.terms import unlikelihood
    from tests.generating import generate

_ADAM_B1 = 0.9


@functools.lru_cache(maxsize=1)
def opened(model, dtype):
    """Returns the `Target` for a Hub id or folder. Without a `dtype`, dtjax chooses one."""
    return open_target(open_model(model), dtjax.ModelSettings(dtype=dtype), "", NUM_TOKENS)


def _params(model, dtype):
    if isinstance(model, str):
        return opened(model, dtype).model.params
    return importlib.import_module("tests.benchmarks.random_weights").params(model, dtype)


def batches_of(examples, params):
    """Packs the examples of one step."""
    made = []
    for e in examples:
        named = {place: dict.fromkeys(ids, 1.0) for place, ids in enumerate(e.unwanted)}
        label = Label(e.answer, e.ids, e.probabilities)
        prompt = with_soft_tokens(NUM_TOKENS, e.prompt)
        made.append(Example(prompt, label, {unlikelihood.TERM: named}))
    terms = [unlikelihood.TERM] if any(e.unwanted for e in examples) else []
    return pack_examples(made, params.placement.plan, terms)


def train(model, dtype, steps, tokens):
    """Work: each of `steps` from the same `tokens`. It returns their losses and gradients."""
    params = _params(model, dtype)
    start = initial_state(tokens[None])
    optimizer = Optimizer(np.array([0.1], np.float32))

    def work():
        losses = []
        gradients = []
        for examples in steps:
            state, loss = step(start, params, [batches_of(examples, params)], optimizer)
            first_moment = jax.device_get(optax.tree_utils.tree_get(state, "mu"))
            losses.append(float(loss[0]))
            gradients.append(first_moment[0] / (1 - _ADAM_B1))
        return np.array(losses), np.array(gradients)

    return work


def answer(model, dtype, prompts, new_tokens, stop_ids):
    """Work: a greedy answer to each prompt. It returns their ids."""
    params = _params(model, dtype)
    requests = [Request(prompt, new_tokens) for prompt in prompts]

    def work():
        answers = [None] * len(requests)
        for completion in generate(params, None, requests, stop_ids):
            answers[completion.index] = completion.ids
        return answers

    return work
