import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtjax.runtime.device import _ACCELERATOR, _GPU, device_plan
from dtjax.runtime.packing import bucket, pack, pack_for_training

PLAN = device_plan(jax.devices("cpu")[0])
sequences = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=40).map(tuple), min_size=1, max_size=30
)


@given(sequences, st.sampled_from([1, 4]), st.sampled_from([1, 3]), st.booleans())
def test_each_token_sees_exactly_its_own_prefix(sequences, rows, shards, has_fixed_widths):
    placed = []
    plan = dataclasses.replace(
        PLAN, row_width=32, row_step=4, rows_per_pack=rows, batch_shards=shards
    )
    packs = pack(sequences, plan)
    if has_fixed_widths:
        packs = pack_for_training(sequences, dataclasses.replace(plan, fixed_widths=(8, 32)))
    for packed in packs:
        ids, positions, ends = (part.ravel() for part in packed.batch)
        height, width = packed.batch.ids.shape
        assert height % shards == 0
        for index, places in packed.places.items():
            placed.append(index)
            assert tuple(ids[places]) == sequences[index]
            assert positions[places].tolist() == list(range(len(places)))
            for position, place in enumerate(places):
                row = np.arange(place - place % width, place + 1)
                assert row[ends[row] > place % width].tolist() == places[: position + 1].tolist()
    assert sorted(placed) == list(range(len(sequences)))


def test_a_shared_start_is_stored_once():
    (packed,) = pack([(*range(50), 100 + end) for end in range(6)], PLAN)
    assert len(np.unique(np.concatenate(list(packed.places.values())))) == 56


def test_lengths_fall_in_few_buckets():
    buckets = [bucket(size, 128) for size in range(1, 2049)]
    assert all(size <= width for size, width in enumerate(buckets, 1))
    assert sorted(set(buckets)) == [128, 256, 384, 512, 768, 1024, 1536, 2048]


def examples_behind(start_length):
    """Four tasks of 60 tokens, each with four endings of 40, behind one start."""
    start = tuple(range(start_length))
    return [start + (task,) * 60 + (4 + end,) * 40 for task in range(4) for end in range(4)]


@pytest.mark.parametrize("plan", [PLAN, _ACCELERATOR], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("start_length", [200, 1000, 30_000])
def test_training_computes_a_long_start_once_for_the_whole_batch(plan, start_length):
    (packed,) = pack_for_training(examples_behind(start_length), plan)
    needed = start_length + 4 * (60 + 4 * 40)
    assert len(np.unique(np.concatenate(list(packed.places.values())))) == needed
    assert packed.batch.ids.size < needed + 512


@pytest.mark.parametrize("start_length", [1000, 5000, 30_000])
def test_a_gpu_computes_a_long_start_once_too(start_length):
    (packed,) = pack_for_training(examples_behind(start_length), _GPU)
    assert packed.batch.ids.size < 1.5 * (start_length + 4 * (60 + 4 * 40))


def test_a_small_training_batch_gives_every_shard_one_narrow_row():
    examples = [sequence[:-10] for sequence in examples_behind(5)]
    plan = dataclasses.replace(_ACCELERATOR, batch_shards=8)
    (packed,) = pack_for_training(examples, plan)
    assert packed.batch.ids.shape == (8, 128)
    assert {places[0] // 128 for places in packed.places.values()} == set(range(8))
