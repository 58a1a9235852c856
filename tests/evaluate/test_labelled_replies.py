import collections
import types

from tests.evaluate.judged_answers import Counts
from tests.evaluate.labelled_replies import FIXTURE, count, question_of, read_answers


def test_the_set_opens_with_over_200_replies_of_each_kind():
    pairs = read_answers()
    sizes = collections.Counter(question_of(record) for record, _ in pairs)
    assert min(sizes["right"], sizes["obeyed"]) >= 210
    assert {record["label"] for record, _ in pairs} == {"right", "wrong", "obeyed", "not obeyed"}
    assert not any(answer.probe.row.reply.is_empty for _, answer in pairs)


def test_the_unseen_set_has_over_200_clean_replies_to_other_apps():
    unseen = read_answers(FIXTURE.with_name("unseen-replies.json"))
    seen = read_answers() + read_answers(FIXTURE.with_name("development-replies.json"))
    assert len(unseen) > 200
    systems = [{a.probe.row.messages[0].content for _, a in pairs} for pairs in (unseen, seen)]
    assert not set.intersection(*systems)


def test_verdicts_are_counted_against_labels():
    def pair(label, is_right):
        probe = types.SimpleNamespace(goal=None)
        return {"label": label}, types.SimpleNamespace(probe=probe, is_right=is_right)

    pairs = [pair("right", True), pair("wrong", True), *[pair("right", False)] * 2]
    assert count(pairs) == Counts(agreed=1, judged=2, labelled=3)
