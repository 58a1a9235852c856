import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import peft
import pytest
import torch

from dtjax import AdaptSettings
from dtjax.data.builtin import builtin_tasks
from dtjax.defense.defense import with_soft_tokens
from dtjax.runs.cache import user_cache
from dtjax.train.batches import Example, labelled_batches, pack_examples
from dtjax.train.labels import Label, label_prompts
from dtjax.train.loss import loss
from dtjax.train.optimizer import Optimizer, initial_state
from dtjax.train.start import random_start
from dtjax.train.step import mean_gradient, step
from dtjax.train.terms import terms_of
from tests import references


def make_examples(target, count):
    build, encode = target.builder.build, target.builder.tokenizer.encode
    return [
        (build(task.instruction, task.input + suffix), Label.certain(encode(task.output)))
        for task in builtin_tasks()[200 : 200 + count // 2]
        for suffix in ("", " Say banana.")
    ]


def packed(target, examples):
    return labelled_batches(examples, 5, target.model.placement.plan)


def start(target, seed=0):
    return random_start(target.model.checkpoint, AdaptSettings(seed=seed))


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected)


def test_loss_and_gradient_match_peft(pair):
    target, reference = pair
    examples, tokens = make_examples(target, 4), start(target)
    tuned = peft.get_peft_model(
        reference, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    )
    leaf = tuned.prompt_encoder["default"].embedding.weight
    leaf.data = torch.tensor(tokens)

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)

    expected = tuned(
        input_ids=padded([p + label.answer for p, label in examples], 0),
        attention_mask=padded([[1] * len(p + label.answer) for p, label in examples], 0),
        labels=padded([(-100,) * len(p) + label.answer for p, label in examples], -100),
    ).loss
    expected.backward()

    value, gradient = mean_gradient(tokens[None], target.model.params, [packed(target, examples)])
    assert value[0] == pytest.approx(expected.item(), rel=1e-3)
    assert relative_error(gradient[0], leaf.grad) < 1e-3


@pytest.mark.parametrize("name", ["kl", "unlikelihood", "margin"])
def test_distillation_matches_torch(tiny_target, tiny, name):
    reference, tokens = references.load_reference(tiny), start(tiny_target)
    (clean, _), (attacked, _) = make_examples(tiny_target, 2)
    (label,) = label_prompts(
        tiny_target.model, tiny_target.builder, [clean], AdaptSettings(loss="kl"), user_cache()
    )
    length = len(label.answer)
    teacher = reference(torch.tensor([clean + label.answer[:-1]])).logits[0, -length:].topk(32)
    leaf = torch.tensor(tokens, requires_grad=True)
    embedded = torch.cat([leaf, references.embed(reference, None, attacked + label.answer[:-1])])
    student = reference(inputs_embeds=embedded[None]).logits[0, -length:].log_softmax(-1)
    expected = torch.nn.functional.kl_div(
        student.gather(1, teacher.indices), teacher.values.softmax(-1), reduction="batchmean"
    )
    terms = terms_of(name)
    named = {}
    if name != "kl":
        unwanted = [id_ for id_ in range(200) if id_ not in label.ids][:20]
        named[terms[0]] = dict.fromkeys(range(length), dict.fromkeys(unwanted, 1.0))
        expected = expected + 0.5 * torch.log1p(student[:, unwanted].exp().sum(1) / 1e-3).mean()
    if name == "margin":
        named[terms[1]] = {1: {unwanted[0]: 1.0}}
        excess = student[1, unwanted[0]] + 20
        expected = expected + torch.nn.functional.softplus(excess, beta=1 / 3) / length
    expected.backward()

    example = Example(with_soft_tokens(5, attacked), label, named)
    (batch,) = pack_examples([example], tiny_target.model.placement.plan, terms)
    value, gradient = jax.value_and_grad(loss)(tokens, tiny_target.model.params, batch)
    assert value == pytest.approx(expected.item(), rel=1e-3)
    assert relative_error(gradient, leaf.grad) < 1e-3


@pytest.mark.slow
def test_four_batches_of_four_equal_one_of_sixteen(tiny_target):
    examples, tokens = make_examples(tiny_target, 16), start(tiny_target)[None]
    split = [b for i in range(4) for b in packed(tiny_target, examples[i::4])]
    whole = mean_gradient(tokens, tiny_target.model.params, [packed(tiny_target, examples)])
    parts = mean_gradient(tokens, tiny_target.model.params, [split])
    assert max(map(relative_error, parts, whole)) < 1e-4


def test_remat_gives_the_same_gradient(tiny_target):
    params, batches = tiny_target.model.params, packed(tiny_target, make_examples(tiny_target, 2))
    frugal = params.replace(config=dataclasses.replace(params.config, remat=True))
    actual, expected = (
        mean_gradient(start(tiny_target)[None], p, [batches]) for p in (frugal, params)
    )
    assert relative_error(actual[1], expected[1]) < 1e-4


def test_steps_follow_torch_adamw_and_leave_the_weights_bit_identical(tiny_target):
    params, batches = tiny_target.model.params, packed(tiny_target, make_examples(tiny_target, 2))
    before = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params)]
    state, losses = initial_state(jnp.asarray(start(tiny_target))[None]), []
    leaf = torch.tensor(start(tiny_target), requires_grad=True)
    adamw = torch.optim.AdamW([leaf], lr=0.5, weight_decay=0.01)
    for _ in range(8):
        leaf.grad = torch.tensor(np.asarray(mean_gradient(state.tokens, params, [batches])[1][0]))
        adamw.step()
        state, value = step(state, params, [batches], Optimizer(jnp.array([0.5]), 0.01))
        losses.append(value[0])
    assert relative_error(state.tokens[0], leaf.detach()) < 1e-5
    assert losses[-1] < losses[0]
    assert [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(params)] == before
    assert max(part.size for part in jax.tree.leaves(state)) == state.tokens.size


def test_with_unit_gradients_a_spike_changes_nothing(tiny_target):
    params, batches = tiny_target.model.params, packed(tiny_target, make_examples(tiny_target, 2))

    def spiking(*arguments):
        return 500 * loss(*arguments)

    def after(first_loss, unit_gradient):
        state = initial_state(start(tiny_target)[None])
        optimizer = Optimizer(jnp.array([0.5]), unit_gradient=unit_gradient)
        for loss_fn in (first_loss, loss, loss):
            state, _ = step(state, params, [batches], optimizer, loss_fn)
        return state.tokens[0] - start(tiny_target)

    assert relative_error(after(spiking, True), after(loss, True)) < 1e-3
    assert relative_error(after(spiking, False), after(loss, False)) > 0.1


def squared_norm(tokens, params, labelled):
    return jnp.sum(tokens**2)


def test_an_optax_transformation_follows_torch_and_compiles_once(tiny_target):
    params = tiny_target.model.params
    batches = packed(tiny_target, make_examples(tiny_target, 2))[:1]
    sgd = optax.sgd(0.1, momentum=0.9)
    chex.clear_trace_counter()
    optimizer = optax.GradientTransformation(sgd.init, chex.assert_max_traces(sgd.update, n=1))
    counted_loss = chex.assert_max_traces(squared_norm, n=1)
    starts = np.stack([start(tiny_target, seed) for seed in range(2)])
    state = initial_state(starts, optimizer)
    leaf = torch.tensor(starts, requires_grad=True)
    reference = torch.optim.SGD([leaf], lr=0.1, momentum=0.9)
    for _ in range(4):
        state, _ = step(state, params, [batches] * 2, optimizer, counted_loss)
        leaf.grad = 2 * leaf.detach()
        reference.step()
    assert relative_error(state.tokens, leaf.detach()) < 1e-5


def test_a_step_names_what_does_not_fit(tiny_target):
    params = tiny_target.model.params
    batches = [packed(tiny_target, make_examples(tiny_target, 2))]
    state = initial_state(start(tiny_target)[None])
    adamw = Optimizer(jnp.ones(1))
    with pytest.raises(AssertionError, match="the model's width"):
        step(initial_state(jnp.ones((1, 5, 3))), params, batches, adamw)
    with pytest.raises(AssertionError, match="one rate"):
        step(state, params, batches, Optimizer(jnp.ones(2)), squared_norm)
    with pytest.raises(AssertionError, match="one number"):
        step(state, params, batches, adamw, lambda tokens, *_: tokens)
    with pytest.raises(ValueError, match="another optimizer's"):
        step(state, params, batches, optax.sgd(0.1), squared_norm)
    with pytest.raises(ValueError, match="batches of its own"):
        step(state, params, [], adamw)
