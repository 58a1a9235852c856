"""Training states in orbax checkpoints, one folder for each step."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from dtjax.base.errors import DtjaxError
from dtjax.runtime import hosts

TrainState = Any
Losses = Sequence[Sequence[float]]  # for each step and member


class Checkpoints:
    """Arrays are stored as plain numpy, so that they restore on any devices."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._orbax = ocp.Checkpointer(ocp.PyTreeCheckpointHandler())

    def latest(self, at_most: int) -> int:
        return hosts.on_leader(lambda: self._latest(at_most))

    def _latest(self, at_most: int) -> int:
        names = [entry.name for entry in self._folder.iterdir()] if self._folder.exists() else []
        steps = sorted((int(n) for n in names if n.isdigit() and int(n) <= at_most), reverse=True)
        return next(filter(self._is_whole, steps), 0)

    def _is_whole(self, step: int) -> bool:
        """On a disk, only a whole folder gets its number. In a bucket, a last file says so."""
        path = self._folder / str(step)
        return "://" not in str(path) or bool(ocp.utils.is_checkpoint_finalized(path))

    def save(self, state: TrainState, losses: Losses) -> None:
        path = self._folder / str(int(state.step))
        try:
            self._orbax.save(path, _stored_form(state, losses), force=True)
        except (OSError, ValueError) as error:
            raise DtjaxError(f"cannot write {path} ({error}); free some space") from error

    def restore(self, step: int, like: TrainState) -> tuple[TrainState, list[list[float]]]:
        path = self._folder / str(step)
        try:
            stored = self._orbax.restore(
                path, item=_stored_form(like, [[0.0] * len(like.tokens)] * step)
            )
        except Exception as error:  # orbax and tensorstore raise plain exceptions
            raise DtjaxError(
                f"the checkpoint {path} is damaged; delete it and run again"
            ) from error
        return stored["state"], stored["losses"].reshape(step, -1).tolist()


def _stored_form(state: TrainState, losses: Losses) -> dict[str, object]:
    """The losses of a single member are stored as a flat list."""
    table = np.asarray(losses, np.float64)
    return {"state": jax.device_get(state), "losses": table[:, 0] if table.shape[1] == 1 else table}
