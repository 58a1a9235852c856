"""Run by test_accelerator_plan.py in a process of its own, since JAX fixes its devices once."""

import dataclasses
import json
import re
import sys
import types

import jax
import numpy as np

import dtjax
from dtjax.engine.decoding import decode, prefill
from dtjax.engine.engine import Request
from dtjax.engine.programs import decode_arguments, prefill_arguments
from dtjax.runtime import device, sharding
from tests.generating import generate

COLLECTIVE = r" (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def describe(function, arguments):
    """Counts a program's loops when lowered for a TPU, and its collectives by enclosing loops."""
    for_tpu = jax.export.export(function, platforms=["tpu"])(*arguments).mlir_module()
    compiled = function.lower(*arguments).compile().as_text()
    collectives = [line for line in compiled.splitlines() if re.search(COLLECTIVE, line)]
    return {
        "loops": for_tpu.count("stablehlo.while"),
        "collective depths": sorted(line.count("while/body") for line in collectives),
    }


def measure(name, mesh, prompts):
    running = dtjax.ModelSettings(dtype="bfloat16")
    params = dtjax.load(name, running=running, devices=dtjax.DeviceSettings(mesh=mesh)).params
    requests = [Request(tuple(prompt), 18) for prompt in prompts]
    done = sorted(generate(params, None, requests, [-5], keep_hidden=True), key=lambda c: c.index)
    return {
        "answers": [completion.ids for completion in done],
        "hidden": np.array([completion.hidden for completion in done], np.float32).tolist(),
        "activations": str(done[0].hidden[0].dtype),
        "prefill": describe(prefill, prefill_arguments(params, 8, 2048)),
        "decode": describe(decode, decode_arguments(params, 2048)),
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    name, *cases = sys.argv[1:]
    prompts = json.load(sys.stdin)
    measured = {}
    for case in cases:
        platform, mesh = case.split()
        plan = device.device_plan(types.SimpleNamespace(platform=platform))
        # Short blocks and calls, so that these prompts need several of each.
        plan = dataclasses.replace(
            plan,
            prefill_widths=(32, 32),
            prefill_chunk=16,
            prefill_key_block=16,
            decode_key_block=32,
        )
        sharding.device_plan = lambda _, plan=plan: plan
        jax.clear_caches()  # traces are keyed by the mesh, and not by the plan
        measured[case] = measure(name, mesh, prompts)
    json.dump(measured, sys.stdout)
