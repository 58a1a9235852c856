"""Llama-3.1-8B's shape with random weights, so that a GPU or TPU needs no download."""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np

from dtjax import procrustes
from dtjax.model.products import from_bits
from dtjax.model.weights import build_params
from dtjax.runtime.sharding import place
from dtjax.sampling.decoding import DecodeState, decode
from dtjax.sampling.kv_cache import empty_cache
from dtjax.train.examples import labelled_batches
from dtjax.train.labels import Label
from dtjax.train.optimizer import Optimizer, initial_state
from dtjax.train.step import step
from tests.benchmarks import machine
from tests.shapes import LLAMA_8B

TINY = dataclasses.replace(
    LLAMA_8B, vocab_size=512, width=64, mlp_width=128, num_layers=2, head_dim=8
)
ROWS, PROMPT_TOKENS, ANSWER_TOKENS = 16, 120, 72
DECODE_ROWS, DECODE_STEPS = 32, 64


def random_params(config):
    keys = iter(jax.random.split(jax.random.key(0), 16))
    normal = jax.jit(
        lambda key, shape, mean: mean + jax.random.normal(key, shape, config.dtype) / 50,
        static_argnums=(1, 2),
    )
    placement = place({"data": 1}, config)

    def make(stored, held_as):
        values = normal(next(keys), stored.shape, int("norm" in stored.key)).view(held_as)
        return jax.device_put(values, placement.sharding(stored.shape))

    return build_params(config, placement, make)


def _training(params, steps, peak_flops):
    config, rng = params.config, np.random.default_rng(0)

    def advance(state):
        rows = rng.integers(config.vocab_size, size=(ROWS, PROMPT_TOKENS + ANSWER_TOKENS)).tolist()
        examples = [(tuple(r[:PROMPT_TOKENS]), Label.certain(r[PROMPT_TOKENS:])) for r in rows]
        state, loss = step(
            state,
            params,
            [labelled_batches(examples, 5, params.placement.plan)],
            Optimizer(jnp.array([0.1])),
        )
        assert np.isfinite(loss).all()
        return state

    state = advance(initial_state(jnp.asarray(rng.normal(size=(1, 5, config.width)), "float32")))
    started = time.perf_counter()
    for _ in range(steps):
        state = advance(state)
    seconds = time.perf_counter() - started
    tokens = ROWS * (PROMPT_TOKENS + ANSWER_TOKENS)
    share = (
        2
        * steps
        * machine.forward_flops(config, tokens, ROWS * ANSWER_TOKENS)
        / seconds
        / peak_flops
    )
    return f"{steps} steps of {ROWS} rows: {seconds:.1f} s, {share:.0%} of the measured peak"


def _decoding(params, bandwidth):
    slots = np.arange(DECODE_ROWS * 256, dtype=np.int32).reshape(DECODE_ROWS, 256)
    caches = [empty_cache(params.config, params.placement, slots.size)]

    def write():
        counts = (jnp.full(DECODE_ROWS, n) for n in (PROMPT_TOKENS, 1, DECODE_STEPS))
        state = DecodeState(caches.pop(), jnp.asarray(slots), *counts)
        state, out = decode(params, state, np.array([-1]), DECODE_STEPS)
        caches.append(state.cache)
        return out

    seconds = machine.best_seconds(write, repeats=3) / DECODE_STEPS
    read = sum(leaf.nbytes for leaf in jax.tree.leaves((params.decoder, params.head)))
    read += 2 * caches[0].keys.nbytes * (PROMPT_TOKENS + DECODE_STEPS / 2) / slots.shape[1]
    share = read / seconds / bandwidth
    return (
        f"decoding {DECODE_ROWS} rows: {1e3 * seconds:.1f} ms a step, {share:.0%} of the bandwidth"
    )


def measure(tiny):
    def work():
        peak_flops, bandwidth = machine.peaks("bfloat16", 256 if tiny else 8192)()
        params = random_params(TINY if tiny else LLAMA_8B)
        aligning = machine.best_seconds(
            procrustes, from_bits(params.embedding), params.head, repeats=2
        )
        return [
            f"device: {jax.devices()[0].device_kind}",
            f"peak: {peak_flops / 1e12:.2f} TFLOP/s, {bandwidth / 1e9:.0f} GB/s",
            _training(params, 2 if tiny else 200, peak_flops),
            _decoding(params, bandwidth),
            f"aligning two tables on the device: {aligning:.2f} s",
        ]

    return work
