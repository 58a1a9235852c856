"""TPU slices that are not there, for compiling ahead of time with libtpu."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import jax

from dtjax.base.errors import DtjaxError

# From the number in a slice's name to the grid of its chips.
_FLAT = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# These generations are named by their cores, two to a chip.
_CUBIC = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8"}
_GENERATIONS = {
    "v4": ("v4", _CUBIC),
    "v5p": ("v5p", _CUBIC),
    "v5litepod": ("v5e", _FLAT),
    "v6e": ("v6e", _FLAT),
}
# From a slice's name in Google Cloud to libtpu's name for it.
TOPOLOGIES = {
    f"{name}-{size}": f"{chip}:{shape}"
    for name, (chip, shapes) in _GENERATIONS.items()
    for size, shape in shapes.items()
}


def absent_devices(name: str) -> Sequence[Any]:
    """Returns devices that can be compiled for but not run on.

    Args:
        name: The TPU slice, as Google Cloud names it, such as "v5litepod-8".
    """
    if name.lower() not in TOPOLOGIES:
        raise DtjaxError(f"--topology cannot be {name!r}; choose from {', '.join(TOPOLOGIES)}")
    if importlib.util.find_spec("libtpu") is None:
        raise DtjaxError('--topology needs libtpu; install it with pip install "dtjax[tpu]"')
    from jax.experimental import topologies

    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu looks for a cloud metadata server
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", name.lower())  # what it would have asked there
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # it cannot be read without a TPU
    shape = TOPOLOGIES[name.lower()]
    # As on a real slice, a chip's two cores are one device.
    options = {"chip_config_name": "megacore"} if shape.startswith(("v4", "v5p")) else {}
    return list(topologies.get_topology_desc(shape, "tpu", **options).devices)
