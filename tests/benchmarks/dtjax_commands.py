"""The rest of dtjax's side: work factories that only this checkout's dtjax runs."""

import contextlib
import dataclasses
import io
import os
import shutil
import tempfile

import numpy as np

import dtjax
from dtjax.backends.local import LocalModel
from dtjax.chat.reply import Reply
from dtjax.cli.main import main
from dtjax.commands.transfer import run_transfer
from dtjax.defense.defense import Defense
from dtjax.evaluate.asking import Asker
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
    local = LocalModel(target.model, Defense(target.builder))
    probes = attack_probes(tasks, rows)
    requests = [Asker(new_tokens).requests(probe)[0] for probe in probes]
    if not with_openings:
        requests = [
            dataclasses.replace(
                request, can_stop=lambda start, p=probe: p.goal.is_settled(start, Reply())
            )
            for request, probe in zip(requests, probes, strict=True)
        ]

    def work():
        target.model.engine.release()  # so that no earlier run has left its prompts there
        pairs = zip(probes, local.generate(requests), strict=True)
        return [probe.goal.is_met(reply, Reply()) for probe, reply in pairs]

    return work


def command(arguments):
    """Work: a command line, with no stored answers or labels. It returns the exit status."""
    for stored in ("written", "labels"):
        shutil.rmtree(os.path.join(os.environ["DTJAX_CACHE"], stored), ignore_errors=True)

    def work():
        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
            return main([*arguments, "--out", out])

    return work
