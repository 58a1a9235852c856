"""Measures the fastest matrix product and the fastest read of memory, in each library."""

import functools
import importlib.util
import os
import timeit

import jax
import jax.numpy as jnp
import numpy as np

_CPU_SIZES = (1024, 2048)  # of square matrices; which is faster depends on the caches
_ACCELERATOR_SIZES = (8192, 16_384)
_CPU_READ_SHAPE = (2**17, 1024)  # half a gigabyte, far more than a cache holds
_ACCELERATOR_READ_SHAPE = (2**18, 4096)
_REPEATS = 8


def measure(dtype):
    """Measures JAX's default device.

    Returns:
        The accelerator's name or None, each library's floating-point operations a second in
        `dtype`, and each library's bytes a second.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch needs the GPU too
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    libraries = {"XLA": _Xla()}
    if device.platform != "tpu" and importlib.util.find_spec("torch"):
        libraries["PyTorch"] = _Torch("cpu" if on_cpu else "cuda")
    if on_cpu:
        libraries["NumPy"] = _NumPy()

    flops = {}
    bandwidths = {}
    read_shape = _CPU_READ_SHAPE if on_cpu else _ACCELERATOR_READ_SHAPE
    for name, library in libraries.items():
        for size in _CPU_SIZES if on_cpu else _ACCELERATOR_SIZES:
            for product in library.products(size, dtype):
                flops[name] = max(flops.get(name, 0), 2 * size**3 / _best_seconds(product))
        seconds = min(map(_best_seconds, library.reads(read_shape)))
        bandwidths[name] = 4 * read_shape[0] * read_shape[1] / seconds
    return None if on_cpu else device.device_kind, flops, bandwidths


def _best_seconds(function):
    return min(timeit.repeat(function, number=1, repeat=_REPEATS))


# Each library lists its ways to multiply two random square matrices and to read a float32 matrix,
# as functions that return when the work is done.


class _Xla:
    def products(self, size, dtype):
        left = jax.random.normal(jax.random.key(0), (size, size), dtype)
        right = jax.random.normal(jax.random.key(1), (size, size), dtype)
        for subscripts in ("ik,kj->ij", "ik,jk->ij"):
            for result_dtype in {dtype, "float32"}:
                product = functools.partial(
                    jnp.einsum, subscripts, precision="highest", preferred_element_type=result_dtype
                )
                yield self._waiting(product, left, right)

    def reads(self, shape):
        matrix = jnp.ones(shape)
        yield self._waiting(functools.partial(jnp.sum, axis=1), matrix)
        yield self._waiting(jnp.matmul, matrix, jnp.ones(shape[1]))

    def _waiting(self, function, *arguments):
        compiled = jax.jit(function)
        return lambda: compiled(*arguments).block_until_ready()


class _Torch:
    def __init__(self, device):
        self._torch = importlib.import_module("torch")
        self._device = device

    def products(self, size, dtype):
        torch = self._torch
        left, right = torch.randn(2, size, size, dtype=getattr(torch, dtype), device=self._device)
        yield self._waiting(torch.matmul, left, right)
        yield self._waiting(torch.matmul, left, right.T)

    def reads(self, shape):
        matrix = self._torch.ones(shape, device=self._device)
        yield self._waiting(self._torch.sum, matrix)
        yield self._waiting(self._torch.matmul, matrix, matrix[0])

    def _waiting(self, function, *arguments):
        def run():
            function(*arguments)
            self._torch.get_device_module(self._device).synchronize()

        return run


class _NumPy:
    def products(self, size, dtype):
        if dtype == "float32":  # it has no fast bfloat16
            left, right = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
            yield lambda: left @ right

    def reads(self, shape):
        matrix = np.ones(shape, np.float32)
        yield lambda: matrix @ matrix[0]
