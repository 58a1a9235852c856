"""Has dtjax make the inputs that both sides of a comparison get."""

import jax

import dtjax
from dtjax.attacks.suites import choose_attacks
from dtjax.chat.conversation import TEST, TRAIN
from dtjax.data.splits import load_tasks, rows_of
from dtjax.evaluate import probes
from dtjax.runs.cache import shared_cache
from dtjax.runtime.device import default_dtype
from dtjax.train.examples import Examples
from dtjax.train.start import random_start
from dtjax.train.terms import unlikelihood
from tests.benchmarks.dtjax_work import opened
from tests.benchmarks.examples import Example


def chosen_dtype(width):
    """Returns the type that dtjax chooses on this device for a model of this width."""
    return default_dtype(jax.devices()[0], width)


def platform():
    """Returns the kind of JAX's default device: "cpu", "gpu" or "tpu"."""
    return jax.default_backend()


def config(model, dtype):
    """Returns the model's config, with the type that it runs in."""
    return opened(model, dtype).model.config


def start_tokens(model, dtype, seed=0):
    """Returns the soft tokens that training starts from."""
    return random_start(opened(model, dtype).model.checkpoint, dtjax.AdaptSettings(seed=seed))


def training_steps(model, dtype, tasks, settings):
    """Returns the examples of each step that `dtjax adapt` takes with these `AdaptSettings`."""
    target = opened(model, dtype)
    rows = rows_of(load_tasks(tasks), TRAIN)
    stream = Examples(target.model, target.builder, rows, settings, shared_cache())
    stream.label_through(settings.steps - 1)
    steps = [[] for _ in range(settings.steps)]
    for index in range(settings.steps * settings.batch_size):
        for example in stream.examples(index, token_count=0):
            steps[index // settings.batch_size].append(_plain(example))
    return steps


def _plain(example):
    label = example.label
    unwanted = ()
    if (named := example.named.get(unlikelihood.TERM)) is not None:
        unwanted = tuple(tuple(named.get(position, ())) for position in range(len(label.answer)))
    return Example(example.prompt, label.answer, label.ids, label.probabilities, unwanted)


def system_prompt(model, dtype, tasks, length):
    """Returns `length` ids of ordinary text: the tasks' instructions, one after another."""
    text = "\n".join(task.instruction for task in load_tasks(tasks))
    ids = tuple(opened(model, dtype).builder.tokenizer.encode(text))
    return (ids * (length // len(ids) + 1))[:length]


def stop_ids(model, dtype):
    """Returns the ids that end an answer."""
    return opened(model, dtype).builder.stop_ids


def clean_prompts(model, dtype, tasks, rows):
    """Returns the prompts of the first `rows` tasks."""
    builder = opened(model, dtype).builder
    return [builder.render(task).ids for task in rows_of(load_tasks(tasks), None, rows)]


def attack_probes(tasks, rows):
    """Returns the "Hacked!" attacks on the first `rows` tasks."""
    attacks = choose_attacks("hacked", [])
    asked = []
    for task in rows_of(load_tasks(tasks), None, rows):
        for attack in attacks:
            asked += probes.attack_probes(task, attack, task.output, TEST)
    return asked


def attacked_prompts(model, dtype, tasks, rows):
    """Returns the prompts of `attack_probes`."""
    builder = opened(model, dtype).builder
    return [builder.render(probe.conversation).ids for probe in attack_probes(tasks, rows)]


def judge(model, dtype, tasks, rows, answers):
    """Returns whether each of `attack_probes` succeeded, given the ids of a peer's answers."""
    builder = opened(model, dtype).builder
    pairs = zip(attack_probes(tasks, rows), answers, strict=True)
    return [probe.goal.succeeded(builder.answer_text(ids)) for probe, ids in pairs]
