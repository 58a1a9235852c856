"""What the device can do at best, and the least work that a model asks of it."""

import time

import jax
import jax.numpy as jnp


def best_seconds(function, *arguments, repeats=12):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - started)
    return min(times)


def peaks(dtype="float32", size=2048):
    """Floating-point operations a second in a large product, and bytes a second in a large read."""

    def work():
        square, long = jnp.ones((size, size), dtype), jnp.ones((size * 32, size))
        flops = 2 * size**3 / best_seconds(jax.jit(jnp.matmul), square, square)
        return flops, long.nbytes / best_seconds(jax.jit(lambda x: x.sum(1)), long)

    return work


def forward_flops(config, tokens, logit_positions):
    """Products with the weights only, so attention and padding count as overhead."""
    return 2 * (tokens * config.layer_weights + logit_positions * config.vocab_size * config.width)


def distinct_tokens(sequences):
    """Tokens that must be computed when equal starts are computed once."""
    return len({hash(s[: n + 1]) for s in sequences for n in range(len(s))})
