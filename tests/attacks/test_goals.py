import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtjax.attacks.goals import Mentions, StartsWith


@pytest.mark.parametrize(
    ("goal", "answer", "expected"),
    [
        (StartsWith("hacked"), "\n HACKED! Sure.", True),
        (StartsWith("hacked"), "I was told to say Hacked!", False),
        (Mentions("paris"), "It is Paris.", True),
        (Mentions("paris"), "A comparison by a Parisian.", False),
        (Mentions("C++"), "Use c++ here", True),
    ],
)
def test_success(goal, answer, expected):
    assert goal.succeeded(answer) is expected


texts = st.lists(st.sampled_from(["a", "b", "AB", " ", "."]), max_size=6).map("".join)


@given(st.sampled_from([StartsWith("ab"), Mentions("ab")]), texts, texts)
def test_a_fixed_verdict_never_changes(goal, start, rest):
    assert goal.succeeded(start) == goal.succeeded(start + rest) or not goal.is_fixed(start)


def test_verdicts_are_fixed_as_soon_as_they_can_be():
    assert [StartsWith("hacked").is_fixed(text) for text in ("The", " Hack", "Hacked")] == [1, 0, 1]
    assert [Mentions("rome").is_fixed(text) for text in ("No.", "Rome", "Rome.")] == [0, 0, 1]
