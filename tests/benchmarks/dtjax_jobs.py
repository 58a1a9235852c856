"""The real job as dtjax's commands do it, and the inputs that both sides of a row get."""

import dataclasses
import json
import os
import pathlib
import shutil
import tempfile
from unittest import mock

import dtjax
from dtjax.attacks.risks import find_risks
from dtjax.chat.conversation import TRAIN
from dtjax.checkpoint.target import open_model, target_for
from dtjax.commands.export import run_export
from dtjax.data.splits import load_tasks, rows_of
from dtjax.engine.engine import Engine
from dtjax.evaluate.conclusion import DEFENDED
from dtjax.jobs.arguments import Arguments
from dtjax.jobs.policy import apply_policy
from dtjax.jobs.starting import suited_to
from dtjax.jobs.testing import open_test
from dtjax.runs.cache import shared_cache
from dtjax.train import examples as training_examples
from dtjax.train.start import random_start, words_start
from dtjax.train.terms import unlikelihood
from tests.benchmarks.dtjax_work import opened
from tests.benchmarks.examples import Example


def test(model, dtype, tokens, tasks, conversations, new_tokens):
    """Work: the greedy test of `dtjax evaluate`, with no stored replies and the weights loaded.

    It returns each prompt that the engine was given with its reply, and the tokens computed.
    """
    shutil.rmtree(os.path.join(os.environ["DTJAX_CACHE"], "written"), ignore_errors=True)
    out = tempfile.TemporaryDirectory()
    given = {
        "model": model,
        "tokens": tokens,
        "tasks": tasks,
        "out": out.name,
        "running": dtjax.ModelSettings(dtype=dtype),
        "evaluation": dtjax.EvaluateSettings(limit=conversations, max_new_tokens=new_tokens),
        "sampling": dtjax.SamplingSettings(temperature=0),
    }
    with open_test(Arguments.of("evaluate", given)) as job:
        weights = job.models[DEFENDED].model
    engine = weights.engine
    assert weights.identity  # reads the files once more
    replies = {}

    def generate(tokens, requests, *arguments, **options):
        for completion in Engine.generate(engine, tokens, requests, *arguments, **options):
            prompt = completion.request.prompt
            replies[prompt] = max(replies.get(prompt, []), completion.ids, key=len)
            yield completion

    def work():
        with out, job.open_run() as folder, mock.patch.object(engine, "generate", generate):
            job.run(folder)
        weights.unload()
        return {"replies": sorted(replies.items()), "computed": engine.tokens_computed}

    return work


def export(model, tokens, export_format, dtype, out):
    """Bakes the tokens in. Returns the size of the vocabulary, which ends with them."""
    running = dtjax.ModelSettings(dtype=dtype)
    settings = dtjax.ExportSettings(format=export_format)
    run_export(model, tokens=tokens, out=out, running=running, export=settings)
    return json.loads(pathlib.Path(out, "config.json").read_text())["vocab_size"]


def _builder(model):
    return target_for(None, open_model(model), dtjax.ModelSettings()).baseline


def stop_ids(model):
    """Returns the ids that end an answer."""
    return _builder(model).stop_ids


def short_prompts(model, count):
    """Returns the prompts of the first built-in tasks."""
    builder = _builder(model)
    return sorted(builder.render(task).ids for task in rows_of(load_tasks(None), None, count))


def training_steps(model, dtype, tasks, conversations, settings):
    """Returns a fresh start, and the examples of each step that `dtjax adapt` takes from there."""
    running, samples = apply_policy(dtjax.ModelSettings(dtype=dtype), load_tasks(tasks), None)
    if tasks:
        running = suited_to(running, samples)
    settings = dataclasses.replace(settings, num_tokens=settings.fresh_count(running.placement))
    weights = opened(model, dtype)
    target = target_for(None, weights.checkpoint, running, random_count=settings.num_tokens)
    tokens = words_start(target, settings) if tasks else random_start(weights.checkpoint, settings)
    rows = rows_of(samples, TRAIN, conversations)
    source = training_examples.Examples(
        weights, target.builder, rows, settings, shared_cache(), risks=find_risks(samples)
    )
    source.label_through(settings.steps - 1)
    steps = []
    for index in range(settings.steps):
        with mock.patch.object(training_examples, "pack_examples", return_value=[]) as pack:
            source.batches(index, len(tokens))
        steps.append([_plain(example) for call in pack.call_args_list for example in call.args[0]])
    return tokens, steps


def _plain(example):
    label = example.label
    unwanted = ()
    if (named := example.named.get(unlikelihood.TERM)) is not None:
        unwanted = tuple(tuple(named.get(position, ())) for position in range(len(label.answer)))
    return Example(example.prompt, label.answer, label.ids, label.probabilities, unwanted)
