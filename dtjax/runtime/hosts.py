"""Agreement between the hosts of one run.

All hosts run the same program in step. Whatever could differ between them, such as what is on
disk, is settled by the first host, called the leader.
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
    """Connects to the other hosts, if `settings` ask for it. Call it before using any device."""
    if not (settings.distributed or settings.coordinator) or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would catch SIGTERM
    address = settings.coordinator
    is_loopback = address and address.startswith(("127.", "localhost:"))
    try:
        jax.distributed.initialize(
            address,
            settings.num_processes,
            settings.process_id,
            cluster_detection_method="deactivate" if address else None,
            coordinator_bind_address=address if is_loopback else None,
        )
    except (RuntimeError, ValueError) as error:
        raise DtjaxError(
            f"cannot join the other hosts ({error}); outside Cloud TPU and Slurm, give"
            " --coordinator, --num_processes and --process_id"
        ) from error


def is_leader() -> bool:
    """Returns whether this is the first host, or the only one."""
    return jax.process_index() == 0


def anyone(condition: bool) -> bool:
    """Returns whether `condition` is true on any host. All hosts must call it together."""
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(np.array(condition)).any())


def on_leader(action: Callable[[], T]) -> T:
    """Runs `action` on the leader alone. All hosts must call it together.

    Returns:
        On every host, the action's result, which must be a JSON value.

    Raises:
        DtjaxError: On every host, if the action raised one.
    """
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
    """Returns the leader's message on every host, padded with spaces."""
    # Sizes are powers of two, since each size compiles.
    size = max(_SMALLEST_MESSAGE, 2 ** len(message).bit_length())
    size = int(multihost_utils.broadcast_one_to_all(np.int32(size)))
    words = np.frombuffer(message.ljust(size), np.int32)
    return np.asarray(multihost_utils.broadcast_one_to_all(words), np.int32).tobytes()
