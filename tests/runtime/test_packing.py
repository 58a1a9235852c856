import dataclasses

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dtjax.runtime.device import device_plan
from dtjax.runtime.packing import bucket, pack

PLAN = device_plan(jax.devices("cpu")[0])
sequences = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=40).map(tuple), min_size=1, max_size=30
)


@given(sequences, st.sampled_from([1, 4]), st.sampled_from([1, 3]))
def test_each_token_sees_exactly_its_own_prefix(sequences, rows, shards):
    placed = []
    plan = dataclasses.replace(
        PLAN, row_width=32, row_step=4, rows_per_pack=rows, batch_shards=shards
    )
    for packed in pack(sequences, plan):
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
