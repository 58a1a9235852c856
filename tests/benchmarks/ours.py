"""dtjax's side of each comparison, through the code that its commands run."""

import contextlib
import io
import os
import tempfile

import jax.numpy as jnp
import numpy as np

import dtjax
from dtjax.checkpoint.target import open_model, open_target
from dtjax.cli.main import main
from dtjax.commands.transfer import run_transfer
from dtjax.evaluate.answering import Answerer
from dtjax.sampling.scheduler import Request, generate
from dtjax.train.examples import labelled_batches
from dtjax.train.labels import Label
from dtjax.train.optimizer import Optimizer, initial_state
from dtjax.train.step import mean_gradient, step


def open_benchmarked(model):
    settings = dtjax.ModelSettings(dtype=os.environ["BENCHMARK_DTYPE"])
    return open_target(open_model(model), settings, "", 5)


def transfer(source, target, tokens):
    def work():
        with tempfile.TemporaryDirectory() as out:
            run_transfer(target, tokens=dtjax.Tokens(tokens), source=source, out=out)
            return dtjax.Tokens.load(out).values

    return work


def train_step(model, tokens, examples):
    params, state = open_benchmarked(model).model.params, initial_state(jnp.asarray(tokens)[None])
    labelled = [(prompt, Label.certain(answer)) for prompt, answer in examples]

    def work():
        batches = labelled_batches(labelled, len(tokens), params.placement.plan)
        after, loss = step(state, params, [batches], Optimizer(jnp.array([0.1])))
        return float(loss[0]), np.asarray(after.tokens[0]) - tokens

    return work


def sweep_step(model, tokens, examples, chunk):
    """One step of each seed: as one sweep in chunks, or with no chunk one seed after another."""
    params = open_benchmarked(model).model.params
    batches = [
        labelled_batches(
            [(prompt, Label.certain(answer)) for prompt, answer in own],
            tokens.shape[1],
            params.placement.plan,
        )
        for own in examples
    ]
    parts = [slice(None)] if chunk else [slice(i, i + 1) for i in range(len(tokens))]
    return lambda: np.concatenate(
        [mean_gradient(tokens[p], params, batches[p], chunk=chunk)[1] for p in parts]
    )


def answers(model, prompts, new_tokens, stop_ids):
    params, requests = (
        open_benchmarked(model).model.params,
        [Request(p, new_tokens) for p in prompts],
    )
    return lambda: [
        c.ids for c in sorted(generate(params, None, requests, stop_ids), key=lambda c: c.index)
    ]


def verdicts(model, probes, new_tokens, opening_words):
    target = open_benchmarked(model)
    assert target.model.params  # loads the weights
    answerer = Answerer(target.model, target.builder, new_tokens, None, opening_words)
    return lambda: [answer.succeeded for answer in answerer.answer(probes)]


def command(arguments):
    def work():
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            return main([*arguments, "--out", out])

    return work
