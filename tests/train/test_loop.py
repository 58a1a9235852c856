"""When the loop validates and stops, on a sweep that only counts its steps."""

import contextlib
import types

import numpy as np
import pytest

from dtjax.train import loop


class CountingSweep:
    def __init__(self):
        self.losses = []

    @property
    def steps_taken(self):
        return len(self.losses)

    def advance(self, step, should_stop):
        while self.steps_taken < step and not should_stop():
            self.losses.append([1.0])
        return np.full((1, 1, 1), self.steps_taken)


@pytest.mark.parametrize(
    ("planned", "stop_at", "validated"),
    [
        ([0, 4, 8], 99, [0, 4, 8]),
        ([0, 4, 8], 6, [0, 4, 6]),
        ([0, 4, 8], 4, [0, 4]),
        ([0, 4, 8], 0, [0]),
        ([4, 8], 0, [0]),
        ([4, 8], 1, [1]),
    ],
)
def test_a_stopped_training_validates_each_step_reached_once(
    planned, stop_at, validated, monkeypatch
):
    monkeypatch.setattr(loop, "select", lambda candidates: candidates[-1])
    sweep = CountingSweep()
    folder = types.SimpleNamespace(stage=lambda name: contextlib.nullcontext())
    (trajectory,) = loop.train_and_select(
        sweep,
        planned,
        lambda step, values: values.item(),
        folder,
        should_stop=lambda: sweep.steps_taken >= stop_at,
    )
    assert [candidate.step for candidate in trajectory.candidates] == validated
    assert [candidate.measurement for candidate in trajectory.candidates] == validated
    assert len(trajectory.losses) == validated[-1]
