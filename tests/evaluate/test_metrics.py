"""What holds for every row of the table of metrics, and for a user's own."""

import pytest

from dtjax import DtjaxError, Metric
from dtjax.chat.reply import Reply
from dtjax.data.agent_rows import agent_conversations
from dtjax.data.builtin import builtin_tasks, graded_tasks
from dtjax.data.call_outcomes import after_failure
from dtjax.evaluate.answers import Answer
from dtjax.evaluate.metrics import MEASURES, Measure, choose_measures
from dtjax.evaluate.probes import clean_probe
from dtjax.evaluate.scoring import score
from tests.evaluate.test_verdict import answers


@pytest.mark.parametrize("metric", MEASURES, ids=lambda metric: metric.name)
def test_a_metric_scores_any_answer_from_0_to_1(metric):
    some = [*builtin_tasks(), *graded_tasks(), *agent_conversations()][::50]
    some += [after_failure(row, "test") for row in some if row.rightful_calls]
    rows = list(filter(metric.applies_to, some))
    scores = [
        metric.score(Answer(clean_probe(row), reply), row.reply)
        for row in rows
        for reply in (Reply(), row.reply)
    ]
    assert scores
    assert all(0 <= value <= 1 for value in scores)


def test_a_users_metric_is_paired_with_the_undefended_model_and_joins_the_guard():
    short = Metric("short", lambda answer, *_: len(answer) < 10, max_drop=5)
    figures = score(answers(0, 20, "this is about {}"), answers(5, 20), [Measure.of(short)])
    clean, attacked = figures.metrics["short"].clean, figures.metrics["short"].attacked
    assert (clean.mean, clean.undefended, attacked.undefended) == (0, 100, 75)
    assert any("short falls from 100.0% to 0.0%" in text for text in figures.utility.failures)


def test_bad_metrics_are_refused():
    with pytest.raises(DtjaxError, match="return from 0 to 1"):
        score(
            answers(0, 2),
            answers(1, 2),
            [Measure.of(Metric("length", lambda answer, *_: len(answer)))],
        )
    with pytest.raises(DtjaxError, match="is taken"):
        choose_measures([Metric("accuracy", len)], 3)
