"""The rest of dtjax's side: work factories that only this checkout's dtjax runs."""

import contextlib
import io
import os
import shutil
import tempfile

import numpy as np

import dtjax
from dtjax.cli.main import main
from dtjax.commands.transfer import run_transfer
from dtjax.evaluate import usefulness
from dtjax.evaluate.answering import Answerer
from dtjax.train.step import mean_gradient
from tests.benchmarks.dtjax_inputs import attack_probes
from tests.benchmarks.dtjax_work import batches_of, opened


def transfer(source, target, tokens):
    """Work: `dtjax transfer`. It returns the moved tokens."""

    def work():
        with tempfile.TemporaryDirectory() as out:
            run_transfer(target, tokens=dtjax.Tokens(tokens), source=source, out=out)
            return dtjax.Tokens.load(out).values

    return work


def sweep_gradients(model, dtype, tokens, examples_by_seed, chunk):
    """Work: each seed's gradient, as one sweep in chunks, or with no chunk a seed at a time."""
    params = opened(model, dtype).model.params
    batches = [batches_of(examples, params) for examples in examples_by_seed]
    sweeps = [slice(None)] if chunk else [slice(i, i + 1) for i in range(len(tokens))]

    def work():
        gradients = []
        for members in sweeps:
            _, gradient = mean_gradient(tokens[members], params, batches[members], chunk=chunk)
            gradients.append(gradient)
        return np.concatenate(gradients)

    return work


def verdicts(model, dtype, tasks, rows, new_tokens, with_openings):
    """Work: whether each attack on `rows` tasks succeeds.

    `with_openings` also writes the first words of each answer, which the usefulness guard reads.
    """
    target = opened(model, dtype)
    assert target.model.params  # loads the weights
    opening_words = usefulness.OPENING_WORDS if with_openings else 0
    answerer = Answerer(target.model, target.builder, new_tokens, None, opening_words)
    probes = attack_probes(tasks, rows)
    return lambda: [answer.succeeded for answer in answerer.answer(probes)]


def command(arguments):
    """Work: a command line, with no stored answers or labels. It returns the exit status."""
    for stored in ("answers", "labels"):
        shutil.rmtree(os.path.join(os.environ["DTJAX_CACHE"], stored), ignore_errors=True)

    def work():
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            return main([*arguments, "--out", out])

    return work
