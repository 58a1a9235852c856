"""When the loop validates and stops, on a sweep that only counts its steps."""

import contextlib
import types

import numpy as np
import pytest

from dtjax.train import loop
from dtjax.train.selection import Candidate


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


@pytest.mark.parametrize(
    ("losses", "validated"),
    [
        ([0.2] * 50 + [1.3] * 10, [49, 60]),
        ([0.2] * 58 + [9.0] * 2, [60]),
        ([0.2] * 30 + [1.3] * 10 + [0.2] * 20, [60]),
        (np.linspace(3, 0.1, 60).tolist(), [60]),
    ],
)
def test_the_tokens_from_before_a_lasting_jump_are_validated_too(losses, validated, monkeypatch):
    monkeypatch.setattr(loop, "select", lambda candidates: candidates[-1])
    sweep = CountingSweep()
    sweep.losses = [[value] for value in losses]
    sweep.saved = lambda at_most: (at_most, np.full((1, 1, 1), at_most))
    folder = types.SimpleNamespace(stage=lambda name: contextlib.nullcontext())
    (trajectory,) = loop.train_and_select(
        sweep, [60], lambda step, values: values.item(), folder, heeds_jumps=True
    )
    assert [candidate.measurement for candidate in trajectory.candidates] == validated


@pytest.mark.parametrize(
    ("step", "successes", "is_met"),
    [(0, [], True), (0, [1], False), (10, [1, 1], True), (10, [2], False), (10, [1] * 3, False)],
)
def test_single_successes_on_few_rows_do_not_prolong_a_training(step, successes, is_met):
    counts = successes + [0] * (8 - len(successes))
    attacks = [types.SimpleNamespace(successes=count, rate=100 * count / 14) for count in counts]
    evaluation = types.SimpleNamespace(
        attacks=dict(enumerate(attacks)),
        asr=attacks[0].rate,
        utility=types.SimpleNamespace(score=1, passed=True, doubts=[]),
        accuracy=None,
    )
    assert Candidate(step, None, types.SimpleNamespace(evaluation=evaluation)).meets(6) == is_met
