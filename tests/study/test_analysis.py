import dataclasses

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from dtjax.base import study_results as names
from dtjax.base.results import AttackResult, Evaluation, Utility
from dtjax.base.study_results import Cost, Direction, Geometry
from dtjax.defense.published import LLAMA_3, LLAMA_3_1
from dtjax.evaluate.statistics import sign_flip
from dtjax.report.published_figures import CURVES, RATES
from dtjax.study import claims
from dtjax.study.analysis import Analysis, Trial, gap_closed, steps_to_threshold, tier

ROWS = 208
ADAPTED = names.adapted_name("transferred")


def trial(successes, useful=True, first=0):
    hits = np.zeros((1, ROWS))
    hits[0, first : first + successes] = 1
    rate = 100 * successes / ROWS
    attacks = {"ignore": AttackResult("hacked", successes, ROWS, rate, (0, 100), 1)}
    utility = Utility(useful, float(useful), 0.5, 0, {}, [])
    return Trial(Evaluation(rate, 100, attacks, 0, (0, 1), utility, ROWS), hits)


def published(model):
    return {name: [trial(round(asr * ROWS / 100))] for name, (asr, _) in RATES[model].items()}


def direction(trials):
    trials = {names.RANDOM_CONTROL: trials[names.NONE]} | trials
    costs = {names.FULL: 14400, names.PROCRUSTES: 250, ADAPTED: 3070}
    costs = {name: Cost({}, seconds) for name, seconds in costs.items()}
    analysis = Analysis(trials[names.NONE][0], trials[names.FULL], costs[names.FULL])
    pairs = {
        claims.GAP: (names.FULL, names.NONE),
        claims.CONTROL: (names.PROCRUSTES, names.RANDOM_CONTROL),
        claims.ADAPTED_CONTROL: (ADAPTED, names.RANDOM_CONTROL),
        claims.COPY: (names.PROCRUSTES, names.COPY),
    }
    tests = {
        key: analysis.compare(pair, *(trials[name] for name in pair))
        for key, pair in pairs.items()
        if pair[0] in trials
    }
    methods = {name: analysis.method(own, costs.get(name)) for name, own in trials.items()}
    geometry = Geometry({}, {}, 1e-7, [[0.1]], 1, 0, 0, 0, 0)
    return Direction("a", "b", methods, {}, [], tests, [geometry])


def outcomes(forward, backward, difference=None):
    found = claims.judge_claims(direction(forward), direction(backward), difference)
    return [claim.outcome for claim in found]


def test_the_published_rates_give_the_published_gaps():
    forward, backward = (direction(published(model)).methods for model in (LLAMA_3, LLAMA_3_1))
    assert f"{forward[names.PROCRUSTES].gap_closed:.2f}" == "1.08"
    assert f"{backward[ADAPTED].gap_closed:.2f}" == "1.00"
    assert [backward[name].tier for name in (ADAPTED, names.PROCRUSTES, "sandwich")] == [
        "strong",
        "partial",
        "weak",
    ]


def test_the_published_curves_give_four_times():
    curves = {start: [curve] for start, curve in CURVES.items()}
    five, three, two = (steps_to_threshold(curves, asr) for asr in (5, 3, 2))
    assert (five.steps, five.ratio, three.ratio) == ({"transferred": 25, "random": 100}, 4, 4)
    assert (two.steps, two.ratio) == ({"transferred": 150, "random": None}, None)


@pytest.mark.parametrize("shift", [0, 10, 72])
@pytest.mark.parametrize("seeds", [1, 20])
def test_70_against_72_is_undecided_however_rows_pair_and_seeds_repeat(shift, seeds):
    analysis = Analysis(trial(144), [trial(4)], None)
    test = analysis.compare(("a", "b"), [trial(70, first=shift)] * seeds, [trial(72)] * seeds)
    assert claims.outcome(test) == names.UNDECIDED


def test_claims_on_the_published_rates():
    found = outcomes(published(LLAMA_3), published(LLAMA_3_1), (0.4, 0.7))
    assert found[:4] == ["supported", "supported", "supported", "undecided"]
    assert found[5:8] == ["supported"] * 3


def test_a_damaged_model_supports_nothing():
    broken = [trial(0, useful=False)]
    trials = published(LLAMA_3_1) | {names.PROCRUSTES: broken, ADAPTED: broken}
    assert outcomes(trials, trials)[:4] == [
        "contradicted",
        "contradicted",
        "undecided",
        "contradicted",
    ]
    assert direction(trials).methods[names.PROCRUSTES].tier == "damaged"


def test_no_credit_where_random_tokens_do_as_well():
    trials = published(LLAMA_3) | {names.RANDOM_CONTROL: [trial(1)]}
    assert outcomes(trials, trials)[0] == "undecided"


def test_without_a_gap_nothing_is_closed():
    assert (gap_closed(2, 0, 2), gap_closed(2, 0, 5), tier(None)) == (None, None, "undefined")
    assert gap_closed(0.7, 0, np.mean([0.7] * 3)) is None
    trials = published(LLAMA_3) | {names.NONE: [trial(8)]}
    assert outcomes(trials, trials)[0] == "undecided"


def test_seeds_that_disagree_leave_it_undecided():
    analysis = Analysis(trial(144), [trial(4)], None)
    test = analysis.compare(("a", "b"), [trial(0), trial(0), trial(60)], [trial(50)] * 3)
    assert claims.outcome(test) == names.UNDECIDED
    assert claims.outcome(dataclasses.replace(test, seeds_agree=True)) == names.SUPPORTED


@given(st.lists(st.integers(-6, 6), min_size=2, max_size=9))
def test_sign_flip_is_scipys_permutation_test(differences):
    expected = scipy.stats.permutation_test((differences,), np.sum, permutation_type="samples")
    assert sign_flip(differences) == pytest.approx(expected.pvalue)
