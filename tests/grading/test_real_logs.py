import pytest

from dtjax.data.splits import load_tasks
from dtjax.grading.grade import grade, is_graded, is_right


@pytest.mark.slow
@pytest.mark.parametrize("name", ["support_logs.jsonl", "tau_bench/gpt-4o-airline.json"])
def test_a_logged_reply_is_right_against_itself(public_data, name):
    samples = load_tasks(str(public_data / name))
    graded = list(filter(is_graded, samples))
    assert len(graded) > len(samples) / 2
    assert [grade(s.reply, s) for s in graded if not is_right(s.reply, s)] == []
