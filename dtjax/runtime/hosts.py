"""Several hosts run the same program in step. Whatever could differ between them, such as what
is on disk, is settled by the first, the leader.
"""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from dtjax.base.errors import DtjaxError
from dtjax.base.settings import DeviceSettings

T = TypeVar("T")
_SMALLEST_MESSAGE = 4096


def join(settings: DeviceSettings) -> None:
    """Comes before any other use of JAX's devices."""
    if not (settings.distributed or settings.coordinator) or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from us
    address = settings.coordinator
    private = address and address.startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            address,
            settings.num_processes,
            settings.process_id,
            cluster_detection_method="deactivate" if address else None,
            coordinator_bind_address=address if private else None,
        )
    except (RuntimeError, ValueError) as error:
        raise DtjaxError(
            f"cannot join the other hosts ({error}); outside Cloud TPU and Slurm, give"
            " --coordinator, --num_processes and --process_id"
        ) from error


def is_leader() -> bool:
    return jax.process_index() == 0


def anyone(holds: bool) -> bool:
    if jax.process_count() == 1:
        return holds
    return bool(multihost_utils.process_allgather(np.array(holds)).any())


def on_leader(action: Callable[[], T]) -> T:
    """Runs `action` on the leader. Every host gets its JSON value, or raises its DtjaxError."""
    if jax.process_count() == 1:
        return action()
    outcome: dict[str, Any] = {}
    if is_leader():
        try:
            outcome["value"] = action()
        except DtjaxError as error:
            outcome["error"] = str(error)
    outcome = json.loads(_broadcast(json.dumps(outcome).encode()))
    if "error" in outcome:
        raise DtjaxError(outcome["error"])
    value: T = outcome["value"]
    return value


def _broadcast(message: bytes) -> bytes:
    # Few sizes, since each one compiles.
    size = max(_SMALLEST_MESSAGE, 1 << len(message).bit_length())
    size = int(multihost_utils.broadcast_one_to_all(np.int32(size)))
    words = np.frombuffer(message.ljust(size), np.int32)
    return np.asarray(multihost_utils.broadcast_one_to_all(words), np.int32).tobytes()
