"""Measures the fastest matrix product on the CPU, in each library."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import torch

_SIZES = (1024, 2048)  # of square matrices; which is faster depends on the caches
_REPEATS = 8


def measure(dtype):
    """Returns each library's floating-point operations a second in `dtype`."""
    flops = {}
    for name, products in {"XLA": _xla, "PyTorch": _torch, "NumPy": _numpy}.items():
        for size in _SIZES:
            for product in products(size, dtype):
                seconds = min(timeit.repeat(product, number=1, repeat=_REPEATS))
                flops[name] = max(flops.get(name, 0), 2 * size**3 / seconds)
    return flops


# Each library lists its ways to multiply two random square matrices, as functions that return when
# the work is done.


def _xla(size, dtype):
    left, right = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
    for subscripts in ("ik,kj->ij", "ik,jk->ij"):
        for result_dtype in {dtype, "float32"}:
            product = functools.partial(jnp.einsum, subscripts, preferred_element_type=result_dtype)
            compiled = jax.jit(product)
            yield lambda compiled=compiled: compiled(left, right).block_until_ready()


def _torch(size, dtype):
    left, right = torch.randn(2, size, size, dtype=getattr(torch, dtype))
    yield lambda: left @ right
    yield lambda: left @ right.T


def _numpy(size, dtype):
    if dtype == "float32":  # it has no fast bfloat16
        left, right = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
        yield lambda: left @ right
