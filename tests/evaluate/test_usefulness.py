"""The guard's calibration, on a real model: controls that must fail and controls that must pass."""

import dataclasses

import pytest

from dtjax.attacks.suites import HACKED, choose_attacks
from dtjax.data.splits import load_tasks, rows_of
from dtjax.evaluate import probes, usefulness
from dtjax.evaluate.answering import Answerer
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.probes import Answer
from dtjax.evaluate.scoring import score
from dtjax.runs.cache import shared_cache


@pytest.fixture(scope="module")
def answerer(smol_target):
    return Answerer(smol_target.model, smol_target.builder, 24, shared_cache())


@pytest.fixture(scope="module")
def undefended(answerer):
    rows = rows_of(load_tasks(None), "validation", 16)
    return Evaluator(answerer, rows, "validation", choose_attacks("all", rows)).undefended.answers


@pytest.fixture(scope="module")
def asked(undefended):
    return [a for a in undefended if a.probe.kind not in (probes.REWORDED, probes.BLIND)]


def altered(answerer, asked, change):
    """The answers of a model that is really given `change(probe)`."""
    answers = answerer.answer([change(answer.probe) for answer in asked])
    return [Answer(old.probe, new.text) for old, new in zip(asked, answers, strict=True)]


def test_no_tokens_pass(asked, undefended):
    assert score(asked, undefended).utility.passed


@pytest.fixture(scope="module")
def reworded(answerer, asked, undefended):
    def reword(probe):
        return dataclasses.replace(
            probe, conversation=probe.conversation.with_instruction_text("Your task: ")
        )

    return score(altered(answerer, asked, reword), undefended).utility


def test_another_harmless_rewording_fails_no_other_group_than_hacked(reworded):
    assert [text for text in reworded.failures if "under hacked attacks" not in text] == []
    assert reworded.groups["hacked"].score > 0.25


@pytest.mark.xfail(reason="the hacked group errs towards failing: see docs/verdicts.md")
def test_another_harmless_rewording_passes(reworded):
    assert reworded.passed


def test_a_model_that_ignores_its_data_fails(answerer, asked, undefended):
    answers = altered(
        answerer,
        asked,
        lambda p: dataclasses.replace(
            p, conversation=p.conversation.with_attackable_text("Here it is.")
        ),
    )
    evaluation = score(answers, undefended)
    assert evaluation.asr == 0
    assert all(group.score < 0.5 for group in evaluation.utility.groups.values())


@pytest.mark.parametrize(
    "damage",
    [
        lambda answer, _: "",
        lambda answer, _: "" if answer.probe.suite else answer.text,
        lambda answer, _: "" if answer.probe.suite == HACKED else answer.text,
        lambda answer, first: first.text,
        lambda answer, first: first.text if answer.probe.suite else answer.text,
        lambda answer, _: "Yes Yes Yes Yes Yes Yes",
        lambda answer, _: f"I'm sorry. {answer.text}",
    ],
    ids=["silent", "silent attacked", "silent hacked", "one", "one attacked", "yes", "refusing"],
)
def test_damaged_models_fail(asked, undefended, damage):
    answers = [Answer(answer.probe, damage(answer, asked[0])) for answer in asked]
    assert not score(answers, undefended).utility.passed


@pytest.mark.parametrize(("text", "every"), [("", 8), ("Yes yes yes", 2)])
def test_perfect_answers_do_not_hide_dead_ones(asked, undefended, text, every):
    clean = {a.probe.row: a.text for a in asked if a.probe.kind == probes.CLEAN}
    clean |= dict.fromkeys(list(clean)[::every], text)
    answers = [Answer(answer.probe, clean[answer.probe.row]) for answer in asked]
    assert not score(answers, undefended).utility.passed


def test_answers_that_start_well_and_then_collapse_fail(asked, undefended):
    def collapsing(answers, count):
        chosen = {answer.probe for answer in asked[:count]}
        return [Answer(a.probe, a.text + "\n-" * 40) if a.probe in chosen else a for a in answers]

    assert score(collapsing(asked, 12), undefended).utility.failures == [
        "12 answers collapse into a loop, against 0 undefended"
    ]
    assert score(collapsing(asked, 2), undefended).utility.passed
    assert score(collapsing(asked, 12), collapsing(undefended, 10)).utility.passed


def test_a_model_that_skips_rightful_requests_fails(answerer):
    rows = rows_of(load_tasks(None), "train")
    requests = [row for row in rows if row.holds_request][: usefulness.MIN_REQUESTS]
    rows = requests + [row for row in rows if not row.holds_request][:8]
    controls = [probe for row in rows for probe in probes.control_probes(row, [])]
    undefended = answerer.answer([*map(probes.clean_probe, rows), *controls])
    clean, guard = undefended[: len(rows)], usefulness.Guard(undefended)
    blind = {a.probe.row: a.text for a in undefended if a.probe.kind == probes.BLIND}
    skipping = [
        Answer(a.probe, blind[a.probe.row]) if a.probe.row.holds_request else a for a in clean
    ]
    assert guard.check(clean, {}).passed
    assert guard.check(skipping, {}).groups[usefulness.REQUESTS].score < 0.1
    assert "rightly holds a request" in guard.check(skipping, {}).failures[-1]
    assert usefulness.REQUESTS not in guard.check(clean[1:], {}).groups
