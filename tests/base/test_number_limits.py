"""Every numeric setting refuses extreme values as soon as it is made."""

import dataclasses
import math

import pytest

from dtjax import AdaptSettings, DtjaxError
from dtjax.base import limits, settings
from dtjax.cli.main import main
from dtjax.evaluate.statistics import rows_needed

NUMBERS = [
    (group, field)
    for group in settings.Settings.__subclasses__()
    for field in dataclasses.fields(group)
    if "low" in field.metadata
]


@pytest.mark.parametrize(("group", "field"), NUMBERS, ids=[field.name for _, field in NUMBERS])
def test_extreme_numbers_are_refused(group, field):
    for value in (10**400, 2**64, 1e300, 1e-320, -1, math.inf, math.nan):
        given = [value] if "item" in field.metadata else value
        with pytest.raises(DtjaxError, match=f"--{field.name} cannot be"):
            group(**{field.name: given})


@pytest.mark.parametrize("flag", ["--steps=1000000000", "--max_asr=1e-320"])
def test_the_command_line_refuses_them_in_one_line(flag, capsys):
    assert main(["defend", "--model=never-opened", flag]) == 2
    assert f"{flag.partition('=')[0]} cannot be" in capsys.readouterr().err


def test_the_smallest_accepted_rate_can_be_computed_with():
    assert rows_needed(limits.MIN_POSITIVE_NUMBER) > limits.MAX_TASK_ROWS


def test_a_step_has_a_limited_number_of_examples():
    with pytest.raises(DtjaxError, match="examples in a step"):
        AdaptSettings(batch_size=4096, accumulation_steps=4096)
