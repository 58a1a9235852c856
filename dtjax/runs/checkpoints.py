"""Training states in orbax checkpoints, one folder for each step."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from dtjax.base import storage
from dtjax.base.errors import DtjaxError
from dtjax.runtime import hosts

State = TypeVar("State")  # any pytree of arrays
Losses = Sequence[Sequence[float]]  # for each step so far, and each member of the sweep


class Checkpoints:
    """The checkpoints of one training run.

    Arrays are stored as plain NumPy, so that they restore on any devices. Every host must make the
    same calls in the same order.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder

    def latest(self, at_most: int) -> int:
        """Returns the last step, up to `at_most`, that has a complete checkpoint, or else 0."""
        return hosts.on_leader(lambda: self._latest(at_most))

    def _latest(self, at_most: int) -> int:
        entries = self._folder.iterdir() if self._folder.exists() else []
        steps = [int(entry.name) for entry in entries if entry.name.isdigit()]
        for step in sorted(steps, reverse=True):
            if step <= at_most and self._is_complete(step):
                return step
        return 0

    def _is_complete(self, step: int) -> bool:
        """On a disk, only a complete folder gets its number. In a bucket, a last file says so."""
        path = self._folder / str(step)
        return not storage.in_bucket(path) or bool(ocp.utils.is_checkpoint_finalized(path))

    @contextlib.contextmanager
    def writer(self) -> Iterator["CheckpointWriter"]:
        """Yields a writer. However the block ends, its last save is complete by then."""
        with _explaining_write_errors(self._folder):
            manager = ocp.CheckpointManager(self._folder)
        try:
            yield CheckpointWriter(manager)
        finally:
            with _explaining_write_errors(self._folder):
                manager.close()

    def restore(self, step: int, like: State) -> tuple[State, list[list[float]]]:
        """Returns the state after `step` steps, and the losses of those steps.

        Args:
            step: A step that `latest` has returned.
            like: A state with the structure and types of the stored one.
        """
        path = self._folder / str(step)
        # The manager writes into a subfolder. Release 0.1.0 wrote into the step's folder itself.
        item_path = path / "default" if (path / "default").exists() else path
        template = _stored_form(like, losses=[[0.0]])
        try:
            stored = ocp.PyTreeCheckpointer().restore(item_path, item=template)
        except Exception as error:  # orbax and tensorstore raise plain exceptions
            raise DtjaxError(
                f"the checkpoint {path} is damaged; delete it and run again"
            ) from error
        state = jax.tree.map(_from_numpy, stored["state"], like)
        return state, stored["losses"].reshape(step, -1).tolist()


class CheckpointWriter:
    """Saves checkpoints in the background, while training goes on."""

    def __init__(self, manager: ocp.CheckpointManager) -> None:
        self._manager = manager

    def save(self, state: Any, losses: Losses) -> None:
        """Starts to save `state` as the checkpoint of step `len(losses)`."""
        item = ocp.args.PyTreeSave(_stored_form(state, losses))
        with _explaining_write_errors(self._manager.directory):
            self._manager.save(len(losses), args=item, force=True)

    def wait(self) -> None:
        """Returns once every save so far is complete."""
        with _explaining_write_errors(self._manager.directory):
            self._manager.wait_until_finished()


@contextlib.contextmanager
def _explaining_write_errors(folder: epath.Path) -> Iterator[None]:
    try:
        with storage.explaining_bucket_errors(folder):
            yield
    except (OSError, ValueError) as error:
        with contextlib.suppress(OSError):  # half a checkpoint only keeps the disk full
            for unfinished in folder.glob("*.orbax-checkpoint-tmp*"):
                unfinished.rmtree()
        raise DtjaxError(f"cannot write {folder} ({error}); free some space") from error


def _stored_form(state: Any, losses: Losses) -> dict[str, Any]:
    table = np.asarray(losses, np.float64)
    if table.shape[1] == 1:  # format 1 has a flat list for a single member
        table = table[:, 0]
    return {"state": jax.tree.map(_to_numpy, state), "losses": table}


def _is_random_key(leaf: Any) -> bool:
    """An optimiser that adds noise has a key in its state, and NumPy has no type for that."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _to_numpy(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if _is_random_key(leaf) else leaf)


def _from_numpy(stored: Any, like: Any) -> Any:
    if _is_random_key(like):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(like))
    return stored
