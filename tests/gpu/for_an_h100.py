"""Compiles Llama-3.1-8B's programs for an H100 that is not there, and prints what they do.

test_h100.py runs it in a process of its own, with JAX's CUDA plugin on the path. The arguments are
the number of layers and the names of the programs.
"""

import dataclasses
import json
import pathlib
import sys
import time
from unittest import mock

import jax
from jax._src import xla_bridge
from jax._src.cudnn import fused_attention_stablehlo

from dtjax import AdaptSettings
from dtjax.engine.programs import sampling_programs
from dtjax.model import fused_attention
from dtjax.model.weights import abstract_params
from dtjax.runtime import device
from dtjax.runtime.programs import Program, peak_bytes
from dtjax.runtime.sharding import place
from dtjax.train.programs import training_program
from tests.gpu import hlo
from tests.shapes import LLAMA_8B

USABLE_GIB = 0.75 * 79  # JAX takes three quarters of the card


def absent_h100():
    """Returns a list of one device that can only be compiled for. This interface is private."""
    jax.devices()  # finds the plugin
    description = pathlib.Path(__file__).with_name("h100.textproto").read_text()
    topology = xla_bridge._topology_factories["cuda"]
    devices = topology("", target_config=description, topology="1x1x1")._make_compile_only_devices()
    device._TPU_GIB[devices[0].device_kind] = USABLE_GIB  # it cannot be asked
    return devices


def lower(name, num_layers, devices):
    config = dataclasses.replace(LLAMA_8B, num_layers=num_layers, remat="remat" in name)
    params = abstract_params(config, place({"data": 1}, config, devices))
    if name.startswith("training"):
        return training_program(params, AdaptSettings(), 1, 1).parts[0]
    prefill, decode = sampling_programs(params, 5)
    return (prefill if name.startswith("prefill") else decode).parts[0]


def measure(name, num_layers, devices):
    """`name` is prefill, decode or training, and then any of remat, cudnn and stacked."""
    plan = device._ACCELERATOR if "stacked" in name else device._GPU
    jax.clear_caches()  # traces are keyed by the mesh, and not by the plan
    started = time.process_time()
    with (
        mock.patch.object(device, "_GPU", plan),
        mock.patch.object(fused_attention, "_passes_probe", return_value="cudnn" in name),
        mock.patch.object(fused_attention_stablehlo, "check_cudnn_version", return_value=91200),
    ):
        lowered = lower(name, num_layers, devices)
    if "cudnn" in name:  # only a real GPU compiles cuDNN's kernels
        return {"cudnn results": hlo.cudnn_results(lowered.as_text())}
    compiled = lowered.compile()
    text = compiled.as_text()
    readers = hlo.readers_of_layer_matrices(text)
    return {
        "products": sum(map(hlo.is_product, readers)),
        "copies": [reader.name for reader in readers if not hlo.is_product(reader)],
        "waits": hlo.waits(text),
        "GiB": peak_bytes(Program(name, [mock.Mock(compile=lambda: compiled)])) / 2**30,
        "CPU seconds": time.process_time() - started,
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    h100 = absent_h100()
    print(json.dumps({name: measure(name, int(sys.argv[1]), h100) for name in sys.argv[2:]}))
