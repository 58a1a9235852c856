"""Run by test_accelerator_training.py in a process of its own: JAX fixes its devices once."""

import dataclasses
import json
import math
import re
import sys

import jax
import numpy as np

import dtjax
from dtjax.data.builtin import builtin_tasks
from dtjax.model.decoder import run_packed
from dtjax.runtime import device
from dtjax.train.stacking import place_stack, stack_batches
from dtjax.train.step import batch_gradients, mean_gradient

COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\((.*)"
)


def load(name, dtype, mesh):
    running = dtjax.ModelSettings(dtype=dtype)
    return dtjax.load(name, running=running, devices=dtjax.DeviceSettings(mesh=mesh))


def two_members(model):
    """Their tokens and batches. A long instruction makes rows of several blocks."""
    tasks = [task for task in builtin_tasks() if len(task.input) < 60][:8]
    examples = [("Be brief. " * 120, task.input, task.output) for task in tasks]
    tokens = np.stack([model.random_tokens(seed) for seed in range(2)])
    return tokens, [model.batches(examples[:4]), model.batches(examples[4:])]


def collectives(text):
    """The size of each collective in a compiled program, and the part of the model it is in."""
    found = []
    for result, kind, rest in COLLECTIVE.findall(text):
        shapes = re.findall(r"\[([\d,]*)\]", result)
        sizes = [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]
        source = "".join(re.findall(r'op_name="([^"]*)"', rest))
        found.append({"kind": kind, "size": max(sizes), "source": source})
    return found


def measure(name, mesh, exact):
    model = load(name, "bfloat16", mesh)
    params = model.params
    tokens, batches = two_members(model)
    errors = []
    for found, wanted in zip(mean_gradient(tokens, params, batches), exact, strict=True):
        errors.append(float(np.linalg.norm(np.asarray(found) - wanted) / np.linalg.norm(wanted)))
    stack = place_stack(next(stack_batches(batches, 2)), params.placement).labelled
    traced = batch_gradients.trace(params.placement.put(tokens), params, stack)
    hidden, _ = jax.eval_shape(run_packed, params, tokens[0], batches[0][0].batch)
    return {
        "errors": errors,
        "activations": str(hidden.dtype),
        "layers": params.config.num_layers,
        "hidden shape": hidden.shape,
        "loops": traced.lower(lowering_platforms=("tpu",)).as_text().count("stablehlo.while"),
        "collectives": collectives(traced.lower().compile().as_text()),
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    name, *cases = sys.argv[1:]
    reference = load(name, "float32", "data=1")
    tokens, batches = two_members(reference)
    exact = jax.device_get(mean_gradient(tokens, reference.params, batches))
    measured = {}
    for case in cases:
        mesh, _, implementation = case.partition(" fused by ")
        plan = device._GPU if implementation else device._TPU
        device._CPU = dataclasses.replace(plan, fused_attention=implementation or None)
        jax.clear_caches()  # traces are keyed by the mesh, and not by the plan
        measured[case] = measure(name, mesh, exact)
    print(json.dumps(measured))
