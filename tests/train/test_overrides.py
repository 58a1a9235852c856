"""A caller's loss and optimizer, through the real loop."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dtjax
from dtjax.train.overrides import Overrides

TRAINING = dtjax.AdaptSettings(steps=2, batch_size=2, validation_rows=1)
SHAPE = (40, 64)  # large enough that a printer might shorten a constant


def pull_towards(centre):
    def pull(tokens, params, batch):
        return 0.5 * jnp.sum((tokens - centre) ** 2)

    return pull


def digests(**parts):
    return Overrides(**parts).retraced().digests(np.zeros(SHAPE, np.float32), None, lambda: None)


def test_a_digest_follows_what_is_computed_and_not_the_object():
    centre = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    nudged = centre.copy()
    nudged[20, 30] += 1e-3
    assert digests(loss=pull_towards(centre)) == digests(loss=pull_towards(centre.copy()))
    assert digests(loss=pull_towards(centre)) != digests(loss=pull_towards(nudged))
    assert digests(optimizer=optax.adam(0.1)) == digests(optimizer=optax.adam(0.1))
    optimizers = [
        optax.adam(0.1),
        optax.adam(0.2),
        optax.adam(optax.linear_schedule(0.1, 0, 10)),
        optax.adam(optax.linear_schedule(0.1, 0, 11)),
        # These differ only in their first state.
        optax.inject_hyperparams(optax.sgd)(0.1),
        optax.inject_hyperparams(optax.sgd)(0.2),
    ]
    assert len({digests(optimizer=each)["optimizer"] for each in optimizers}) == len(optimizers)


def test_adapt_trains_with_them_and_resumes_only_what_is_unchanged(
    tiny, tiny_tokens, task_file, tmp_path, capsys
):
    start = dtjax.Tokens.load(tiny_tokens).values
    knobs = {"weight": 1.0}

    def shrink(tokens, params, batch):
        return knobs["weight"] * 0.5 * jnp.sum(tokens**2)

    def adapt(rate):
        result = dtjax.run_adapt(
            tiny,
            tokens=tiny_tokens,
            tasks=task_file,
            out=tmp_path,
            loss=shrink,
            optimizer=optax.sgd(rate),
            training=TRAINING,
            evaluation=dtjax.EvaluateSettings(max_new_tokens=2, suite="hacked"),
        )
        return result.training.losses, "Resuming" in capsys.readouterr().err

    def expected(weight, rate):
        first = weight * 0.5 * np.sum(start**2)
        return pytest.approx([first, first * (1 - weight * rate) ** 2], rel=1e-4)

    assert adapt(0.25) == (expected(1, 0.25), False)
    assert adapt(0.25) == (expected(1, 0.25), True)
    assert adapt(0.5) == (expected(1, 0.5), False)
    knobs["weight"] = 0.5
    assert adapt(0.5) == (expected(0.5, 0.5), False)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["settings"]["custom_loss"] == "shrink"
    assert result["settings"]["custom_optimizer"].startswith("optax(")
    assert result["members"][0]["learning_rate"] is None


@pytest.mark.slow
def test_defend_records_them_in_the_tokens_history(tiny, task_file, tmp_path):
    dtjax.run_defend(
        tiny,
        tasks=task_file,
        out=tmp_path,
        loss=pull_towards(0.0),
        optimizer=optax.lion(0.1),
        training=TRAINING,
        evaluation=dtjax.EvaluateSettings(limit=1, max_new_tokens=2, suite="hacked"),
    )
    record = dtjax.Tokens.load(tmp_path).history[-1]
    assert record["custom_loss"] == "pull"
    assert "ScaleByLionState" in record["custom_optimizer"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sweep": dtjax.SweepSettings(learning_rates=(1, 2))}, "--learning_rates sets"),
        ({"training": dtjax.AdaptSettings(learning_rate=1)}, "--learning_rate sets"),
        ({"optimizer": optax.adam}, "not an optax transformation"),
        ({"optimizer": optax.lbfgs()}, "needs only the gradient"),
        ({"loss": "kl"}, "not a function"),
    ],
)
def test_a_mistake_is_refused_before_the_folder_is_made(tiny, tmp_path, arguments, message):
    with pytest.raises(dtjax.DtjaxError, match=message):
        dtjax.run_adapt(tiny, out=tmp_path / "run", **{"optimizer": optax.sgd(1)} | arguments)
    assert not (tmp_path / "run").exists()
