import dataclasses
import re
import types
import unittest.mock

import chex
import numpy as np
import pytest

import dtjax
from dtjax.data.builtin import builtin_tasks
from dtjax.model.weights import abstract_params
from dtjax.runs.cache import user_cache
from dtjax.runs.folder import open_run
from dtjax.runtime import device
from dtjax.train import sweep
from dtjax.train.batches import labelled_batches
from dtjax.train.examples import Examples
from dtjax.train.labels import Label
from dtjax.train.loss import loss
from dtjax.train.programs import training_program
from dtjax.train.stacking import batch_bytes, stack_batches
from dtjax.train.start import random_start
from dtjax.train.step import batch_gradients, mean_gradient
from tests.conftest import slow_except


@pytest.fixture(scope="module")
def eight_seeds(tiny_target):
    """Each seed's own start, and its own examples."""
    model, tasks = tiny_target.model, [task for task in builtin_tasks() if len(task.input) < 40]
    seeds = [dtjax.AdaptSettings(seed=seed, steps=1, batch_size=4) for seed in range(8)]
    return np.stack([random_start(model.checkpoint, seed) for seed in seeds]), [
        Examples(model, tiny_target.builder, tasks, seed, user_cache()).batches(0, 5)
        for seed in seeds
    ]


@pytest.mark.parametrize("chunk", slow_except([8, 3], 3))
def test_a_member_has_the_gradient_of_its_seed_alone(tiny_target, eight_seeds, chunk):
    params, (tokens, batches) = tiny_target.model.params, eight_seeds
    assert len({tuple(b.batch.ids.shape for b in seed) for seed in batches}) > 1
    values, gradients = mean_gradient(tokens, params, batches, chunk=chunk)
    for seed in range(8):
        value, gradient = mean_gradient(tokens[seed, None], params, [batches[seed]])
        assert float(values[seed]) == pytest.approx(float(value[0]), rel=1e-4)
        assert np.linalg.norm(gradients[seed] - gradient[0]) < 1e-4 * np.linalg.norm(gradient)


@pytest.mark.slow
def test_eight_seeds_are_traced_once_with_one_copy_of_the_weights(tiny_target, eight_seeds):
    params, (tokens, batches) = tiny_target.model.params, eight_seeds
    widest = [seed[:1] for seed in batches]
    chex.clear_trace_counter()
    seen = []

    @chex.assert_max_traces(n=1)
    def counted_loss(member_tokens, weights, labelled):
        seen.append(member_tokens.shape)
        return loss(member_tokens, weights, labelled)

    for _ in range(2):
        mean_gradient(tokens, params, widest, counted_loss, chunk=8)
    assert seen == [tokens.shape[1:]]
    (stack,) = stack_batches(widest, 8)
    # A width that nothing else has marks the weights in the program's text.
    marked = abstract_params(dataclasses.replace(params.config, mlp_width=77), params.placement)
    text = batch_gradients.lower(tokens, marked, stack.labelled).as_text()
    assert set(re.findall(r"<([\dx]*)77x32xf32>", text)) == {"", "1x", "2x"}  # of two layers


@pytest.mark.parametrize(("chunk", "stack_sizes"), [(7, [4, 4]), (3, [3, 3, 3]), (16, [8])])
def test_members_are_stacked_evenly(tiny_target, chunk, stack_sizes):
    model = tiny_target.model
    batches = labelled_batches([((1, 2), Label.certain([1]))], 5, model.placement.plan)
    tokens = np.zeros((8, 5, model.config.width), np.float32)
    seen = []

    def no_gradients(tokens, *_):
        seen.append(len(tokens))
        return np.zeros(len(tokens), np.float32), tokens

    with unittest.mock.patch("dtjax.train.step.batch_gradients", no_gradients):
        mean_gradient(tokens, model.params, [batches] * 8, chunk=chunk)
    assert seen == stack_sizes


def test_one_members_overflow_stays_its_own(tiny_target, eight_seeds):
    tokens, batches = eight_seeds
    broken = np.concatenate([tokens[:7], np.full_like(tokens[:1], np.nan)])
    values, gradients = mean_gradient(broken, tiny_target.model.params, batches, chunk=8)
    assert np.isfinite(values).tolist() == [True] * 7 + [False]
    assert np.isfinite(gradients[:7]).all()


@pytest.mark.slow
def test_adapt_with_seeds_gives_each_seeds_own_run(tiny, task_file, tmp_path):
    training = dtjax.AdaptSettings(steps=2, batch_size=4, validation_rows=2)

    def adapt(name, **settings):
        quick = dtjax.EvaluateSettings(max_new_tokens=4)
        return dtjax.run_adapt(
            tiny, tasks=task_file, out=tmp_path / name, evaluation=quick, **settings
        )

    grid = dtjax.SweepSettings(seeds=[0, 1], learning_rates=[0.1, 1], sweep_chunk=4)
    together = adapt("all", training=training, sweep=grid)
    alone = adapt("one", training=dataclasses.replace(training, seed=1, learning_rate=1))
    assert len(together.members) == 4
    (member,) = (m for m in together.members if m.name == "seed-1-rate-1")
    assert member.training.losses == pytest.approx(alone.training.losses, rel=1e-3)
    best = tmp_path / "all" / "members" / f"{together.members[0].name}.safetensors"
    assert best.read_bytes()[-640:] == (tmp_path / "all" / "tokens.safetensors").read_bytes()[-640:]


@pytest.mark.slow
@pytest.mark.parametrize("larger", [{"vocab_size": 100_000}, {"num_heads": 64, "head_dim": 2}])
def test_the_memory_estimate_covers_logits_and_attention_scores(tiny_target, larger):
    model = tiny_target.model
    params = abstract_params(dataclasses.replace(model.config, **larger), model.placement)
    (lowered,) = training_program(params, dtjax.AdaptSettings(), 1, 1).parts
    needed = lowered.compile().memory_analysis().temp_size_in_bytes
    estimate = batch_bytes(params, model.placement.plan.training_width)
    assert 0.8 * needed < estimate < 10 * needed


def test_a_teacher_leaves_memory_for_fewer_batches(tiny_target, eight_seeds, monkeypatch):
    model = tiny_target.model
    batches = eight_seeds[1]
    one_batch = batch_bytes(model.params, sweep.largest_batch(batches))
    monkeypatch.setattr(device, "_CPU", dataclasses.replace(device._CPU, max_stack_size=16))
    monkeypatch.setattr(device, "memory_bytes", lambda _: 17 * one_batch)
    vocab_size = 4 * one_batch // (4 * model.config.width)  # two tables, each as four batches
    config = dataclasses.replace(model.config, vocab_size=vocab_size, tied_head=False)

    def chunk_beside(teacher):
        arguments = (tiny_target.builder, [], dtjax.AdaptSettings(), user_cache())
        examples = Examples(model, *arguments, teacher=teacher)
        member = sweep.Member(eight_seeds[0][0], dtjax.AdaptSettings(), examples)
        return sweep.Sweep(model, [member], None, None)._affordable_chunk(batches)

    assert chunk_beside(model) == 8
    assert chunk_beside(types.SimpleNamespace(config=config, placement=model.placement)) == 4


def test_the_next_step_is_packed_before_the_losses_are_read(tiny_target, monkeypatch):
    model = tiny_target.model
    settings = dtjax.AdaptSettings(steps=4)
    events = []
    examples = unittest.mock.Mock()
    examples.is_prepared = lambda index: index != 2
    examples.batches = lambda index, count: events.append(f"pack {index}") or [index]

    def take_step(state, params, batches, *rest):
        events.append(f"start {batches[0][0]}")
        return state, np.zeros(1)

    monkeypatch.setattr(sweep, "take_step", take_step)
    monkeypatch.setattr(sweep, "_check_finite", lambda *_: events.append("wait"))
    member = sweep.Member(random_start(model.checkpoint, settings), settings, examples)
    training = sweep.Sweep(model, [member], None, chunk=1)
    for _ in range(3):
        training._take_step()
    # Step 2 needs new labels, so it is not packed ahead.
    assert ", ".join(events) == (
        "pack 0, start 0, pack 1, wait, start 1, wait, pack 2, start 2, pack 3, wait"
    )


class OneLesson:
    """A source of batches that notes the tokens which each step begins with."""

    identity = "one lesson"
    other_bytes = 0

    def __init__(self, plan):
        self.plan = plan
        self.seen = []

    def prepare(self, step, tokens, remember):
        self.seen.append(tokens)

    def is_prepared(self, step):
        return False

    def batches(self, step, token_count):
        return labelled_batches([((1, 2), Label.certain([3]))], token_count, self.plan)


def test_any_source_trains_sees_the_latest_tokens_and_can_be_stopped(tiny_target, tmp_path):
    model = tiny_target.model
    settings = dtjax.AdaptSettings(steps=9, learning_rate=0.1)
    source = OneLesson(model.placement.plan)
    member = sweep.Member(random_start(model.checkpoint, settings), settings, source)
    with open_run(tmp_path, "adapt", model.checkpoint) as folder:
        training = sweep.Sweep(model, [member], folder, chunk=1)
        (after_two,) = training.advance(2)
        stopped = training.advance(9, should_stop=lambda: training.steps_taken == 3)
        resumed = sweep.Sweep(model, [member], folder, chunk=1)
        np.testing.assert_equal(resumed.advance(9, should_stop=lambda: True), stopped)
    assert resumed.steps_taken == 3
    np.testing.assert_equal(training.saved(at_most=2), (2, [after_two]))
    np.testing.assert_equal(source.seen[::2], [member.start, after_two])
    assert training.losses[-1] < training.losses[0]
