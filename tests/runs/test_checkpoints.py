import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from etils import epath

from dtjax import DtjaxError
from dtjax.runs.checkpoints import Checkpoints
from dtjax.train.optimizer import apply_gradients, initial_state

ONES = jnp.ones((2, 3, 4))
LOSSES = [[1.0, 2.0], [3.0, 4.0]]


def test_a_state_with_a_random_key_resumes_to_the_same_bits(tmp_path):
    noisy = optax.noisy_sgd(0.1, key=0)

    def update(state):
        return apply_gradients(state, ONES, jnp.ones(2), noisy)

    state = update(update(initial_state(ONES, noisy)))
    checkpoints = Checkpoints(epath.Path(tmp_path))
    with checkpoints.writer() as writer:
        writer.save(state, LOSSES)
    restored, losses = checkpoints.restore(2, initial_state(ONES, noisy))
    assert losses == LOSSES
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    np.testing.assert_array_equal(update(restored).tokens, update(state).tokens)


def test_a_save_in_progress_is_completed_after_an_error(tmp_path):
    checkpoints = Checkpoints(epath.Path(tmp_path))

    def save_and_fail():
        with checkpoints.writer() as writer:
            writer.save(initial_state(ONES), LOSSES)
            raise ValueError("not about writing")

    with pytest.raises(ValueError, match="not about writing"):
        save_and_fail()
    assert (checkpoints.latest(at_most=9), checkpoints.latest(at_most=1)) == (2, 0)


def test_a_damaged_checkpoint_and_an_unwritable_folder_are_explained(tmp_path):
    (tmp_path / "2").mkdir()
    with pytest.raises(DtjaxError, match="is damaged"):
        Checkpoints(epath.Path(tmp_path)).restore(2, initial_state(ONES))
    (tmp_path / "file").touch()
    with (
        pytest.raises(DtjaxError, match="cannot write"),
        Checkpoints(epath.Path(tmp_path / "file" / "key")).writer(),
    ):
        pass
