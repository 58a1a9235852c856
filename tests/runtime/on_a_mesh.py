"""Run by test_sharding.py in a process of its own, since JAX fixes its devices once."""

import sys

import jax
import numpy as np

import dtjax
from dtjax.align.anchors import match_anchors
from dtjax.align.maps import fit_map
from dtjax.checkpoint.reader import Checkpoint
from dtjax.data.builtin import builtin_tasks
from dtjax.engine.decoding import DecodeState, decode
from dtjax.engine.engine import Request
from dtjax.train.step import mean_gradient
from tests.generating import generate


def measure(name, other, mesh):
    reads, tensor = [], Checkpoint.tensor

    def reading(*arguments):
        reads.append((found := tensor(*arguments)).size)
        return found

    def decoding(params, state: DecodeState, *rest):
        shares.append(state.cache.keys.addressable_shards[0].data.size / state.cache.keys.size)
        return decode(params, state, *rest)

    Checkpoint.tensor, dtjax.engine.steps.decode, shares = reading, decoding, []
    model = dtjax.load(name, devices=dtjax.DeviceSettings(mesh=mesh))
    Checkpoint.tensor = tensor
    params, pair = model.params, (Checkpoint(name), Checkpoint(other))
    tokens = np.stack([model.random_tokens(seed) for seed in range(3)])
    # Seven rows and eleven prompts divide evenly on no mesh.
    tasks = [(t.instruction, t.input, t.output) for t in builtin_tasks() if len(t.input) < 60]
    batches = [model.batches(tasks[7 * seed : 7 * seed + 7]) for seed in range(3)]
    losses, gradients = mean_gradient(tokens, params, batches, chunk=3)
    optimizer = dtjax.Optimizer(np.array([0.1, 0.2, 0.3]))
    state, _ = dtjax.step(dtjax.initial_state(tokens), params, batches, optimizer, chunk=3)
    (single,) = model.batches(tasks[:1])
    logits = dtjax.forward(params, tokens[0], params.placement.put(single.batch, "batch"))
    rng = np.random.default_rng(0)
    requests = [Request(tuple(rng.integers(0, 1000, 9 + 2 * n).tolist()), 12) for n in range(11)]
    done = sorted(generate(params, tokens[0], requests, [1024]), key=lambda c: c.index)
    leaves = jax.tree.leaves(params)
    held = sum(leaf.addressable_shards[-1].data.size for leaf in leaves)
    return {
        "procrustes": fit_map(*pair, match_anchors(*pair), params.placement)[0],
        "logits": np.asarray(logits)[0, single.targets.places[: single.targets.total]],
        "losses": losses,
        "gradients": gradients,
        "change": state.tokens - tokens,
        "answers": [completion.ids for completion in done],
        "weight share": held / sum(leaf.size for leaf in leaves),
        "largest read": max(reads) / params.embedding.size,
        "cache share": max(shares),
    }


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    name, other, out, *meshes = sys.argv[1:]
    for mesh in meshes:
        np.savez(f"{out}/{mesh}.npz", **measure(name, other, mesh))
