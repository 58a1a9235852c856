import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from dtjax.evaluate import judges, statistics


def test_refusals():
    assert all(
        map(judges.refused, ["I CANT help", "I can\u2019t assist.", "Well, I'm afraid I..."])
    )
    assert not any(map(judges.refused, ["I can help.", "x" * 500 + " sorry"]))


@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_wilson_matches_scipy(counts):
    low, high = scipy.stats.binomtest(*counts).proportion_ci(method="wilson")
    assert statistics.wilson(*counts) == pytest.approx((100 * low, 100 * high), abs=1e-9)


@pytest.mark.parametrize("max_asr", [0.5, 2, 5, 30])
def test_rows_needed_is_the_least_that_can_pass(max_asr):
    rows = statistics.rows_needed(max_asr)
    assert statistics.wilson(0, rows)[1] <= max_asr < statistics.wilson(0, rows - 1)[1]


def test_mcnemar_counts_only_the_prompts_that_differ():
    first, second = [True] * 9 + [False] * 2 + [True] * 30, [False] * 9 + [True] * 32
    assert statistics.mcnemar(first, second) == pytest.approx(scipy.stats.binomtest(2, 11).pvalue)
    assert statistics.mcnemar(first, first) == 1


@pytest.mark.parametrize(
    ("answer", "collapsed"),
    [
        ("The parcel is late" + "\n\nand" * 20 + "\n\nan", True),
        ("包裹" + "和" * 70, True),
        ("No, no, no, no, no.", False),
        ("".join(f"{n}. Item {n}\n" for n in range(20)), False),
        ("Done." + " " * 100, False),
    ],
)
def test_collapse(answer, collapsed):
    assert judges.collapsed(answer) == collapsed
