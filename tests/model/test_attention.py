"""Attention in blocks against attention with a whole mask, and what it costs as rows widen."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dtjax.model.attention import Windows, packed_attention
from dtjax.model.weights import abstract_params
from dtjax.runtime.device import device_plan
from dtjax.runtime.packing import empty_batch, pack
from dtjax.train.batches import labelled_batches
from dtjax.train.labels import Label
from dtjax.train.loss import loss

CPU = device_plan(jax.devices("cpu")[0])
WIDTH = 44  # no multiple of a block


def random_segment_ends(rng):
    """Two rows of different trees, each followed by padding."""
    ends = empty_batch(2, WIDTH).segment_ends
    plan = dataclasses.replace(CPU, row_width=WIDTH, row_step=WIDTH // 2)
    for row in ends:
        sequences = [tuple(rng.integers(2, size=rng.integers(1, 20))) for _ in range(6)]
        packed = pack(sequences, plan)[0].batch.segment_ends[0]
        row[: len(packed)] = packed
    return ends


def random_operands(rng):
    queries = rng.normal(size=(2, WIDTH, 2, 3, 8)).astype(np.float32)
    keys, values = rng.normal(size=(2, 2, WIDTH, 2, 8)).astype(np.float32)
    return queries, keys, values


def ancestors(ends):
    columns = jnp.arange(ends.shape[1])
    return (columns <= columns[:, None]) & (columns[:, None] < ends[:, None])


def with_a_whole_mask(ends, queries, keys, values, window=WIDTH):
    mask = ancestors(ends)
    mask &= jnp.cumsum(mask[..., ::-1], axis=-1)[..., ::-1] <= window  # the last few of them
    flat = queries.reshape(*queries.shape[:2], -1, queries.shape[-1])
    output = jax.nn.dot_product_attention(flat, keys, values, mask=mask[:, None], scale=1.0)
    return output.reshape(queries.shape)


def in_blocks(block, dtype="float32", window=WIDTH, static=False):
    plan = dataclasses.replace(CPU, query_block=block, static_loops=static)

    def attend(ends, *operands):
        positions = ancestors(ends).sum(-1) - 1
        windows = Windows((WIDTH, window), positions) if window < WIDTH else None
        return packed_attention(ends, plan, dtype, windows)(*operands, 1, plan)

    return attend


def output_and_gradients(attend, ends, operands):
    output, pull_back = jax.vjp(lambda *operands: attend(ends, *operands), *operands)
    return output, *pull_back(jnp.cos(operands[0]))


@pytest.mark.parametrize(
    ("block", "dtype", "window", "static", "tolerance"),
    [
        (8, "float32", WIDTH, False, 1e-5),
        (64, "float32", WIDTH, False, 1e-5),
        (8, "bfloat16", WIDTH, False, 2e-2),
        (8, "float32", 5, False, 1e-5),
        pytest.param(8, "float32", 5, True, 1e-5, marks=pytest.mark.slow),
    ],
)
def test_blocks_give_the_output_and_gradients_of_a_whole_mask(
    block, dtype, window, static, tolerance
):
    rng = np.random.default_rng(0)
    cases = [(random_segment_ends(rng), random_operands(rng)) for _ in range(8)]
    ends, operands = jax.tree.map(lambda *leaves: np.stack(leaves), *cases)
    # Under vmap, as in a sweep, the cases share one list of blocks to visit.
    run = jax.jit(jax.vmap(output_and_gradients, (None, 0, 0)), static_argnums=0)
    actual = run(in_blocks(block, dtype, window, static), ends, operands)
    expected = run(functools.partial(with_a_whole_mask, window=window), ends, operands)
    for found, wanted in zip(actual, expected, strict=True):
        assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)


def test_a_block_that_no_query_sees_is_not_read():
    """A shared start, then two branches. Masking alone would let the first one's NaN through."""
    ends = np.repeat([WIDTH, 24, 24, WIDTH, WIDTH, WIDTH], 8)[None, :WIDTH].repeat(2, 0)
    queries, keys, values = random_operands(np.random.default_rng(0))
    expected = with_a_whole_mask(ends, queries, keys, values)
    values[:, 8:24] = np.nan
    actual = in_blocks(8)(ends, queries, keys, values)
    np.testing.assert_allclose(actual[:, 24:], expected[:, 24:], atol=1e-5)


@pytest.mark.parametrize(("window", "first_clean"), [(9, 16), (10, 24)])
def test_a_block_is_read_only_while_it_is_in_the_window(window, first_clean):
    ends = np.full((2, WIDTH), WIDTH)
    queries, keys, values = random_operands(np.random.default_rng(0))
    expected = with_a_whole_mask(ends, queries, keys, values, window)
    values[:, :8] = np.nan
    actual = in_blocks(8, window=window)(ends, queries, keys, values)
    assert np.isnan(actual[:, :first_clean]).all()
    np.testing.assert_allclose(actual[:, first_clean:], expected[:, first_clean:], atol=1e-5)


@pytest.mark.slow
def test_training_takes_linear_memory_and_a_program_of_one_size(tiny_target):
    model = tiny_target.model
    params = abstract_params(model.config, model.placement)
    tokens = np.zeros((5, model.config.width), np.float32)

    def lowered(length):
        example = ((1,) * (length - 5), Label.certain([1]))
        (labelled,) = labelled_batches([example], 5, model.placement.plan)
        return jax.jit(jax.grad(loss)).lower(tokens, params, labelled)

    short = lowered(4096)
    long = lowered(32_768)
    assert long.as_text().count("\n") == short.as_text().count("\n")
    # One byte for each pair of columns would be 1,074 MB.
    assert long.compile().memory_analysis().temp_size_in_bytes < 200e6
