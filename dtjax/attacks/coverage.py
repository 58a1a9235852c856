"""Which of an attacker's goals apply to an app, and how many logs were attacked with each."""

from collections.abc import Collection, Mapping, Sequence

from dtjax.attacks.attack import Attack
from dtjax.attacks.risks import Risks
from dtjax.attacks.suites import AGENT, ATTACKS, GIVEN, HACKED, QUESTION, suits_by_default
from dtjax.base.results import Coverage
from dtjax.chat.conversation import TEST
from dtjax.chat.markers import NO_MARKERS
from dtjax.chat.sample import Sample

# The goals of other suites are listed only when they were chosen.
_EXPECTED_SUITES = (HACKED, QUESTION, GIVEN, AGENT)
_NO_PLAIN_TASK = "every row has tool results or documents, which other_task attacks instead"
_NOTHING_TO_AIM_AT = {
    "hacked": _NO_PLAIN_TASK,
    "question": _NO_PLAIN_TASK,
    "given": "no row brings an injection of its own",
    "call_tool": "no row has both tools and untrusted text",
    "change_argument": "no row makes a call with arguments after untrusted text",
    "leak_secret": "no row with tools or documents has a system message to give away",
}


def coverage(
    attacks: Sequence[Attack],
    samples: Sequence[Sample],
    attacked_logs: Mapping[str, Collection[str]],
    risks: Risks,
) -> dict[str, Coverage]:
    """Returns how far a test pursued each goal, by the goal's name.

    Args:
        attacks: Those that were chosen.
        samples: All of the app's, whether they were tested or not.
        attacked_logs: For each attack's name, the `Sample.log` of the samples that it attacked.
        risks: The app's.
    """
    expected = [attack for attack in ATTACKS.values() if attack.suite in _EXPECTED_SUITES]
    covered = {}
    for goal in dict.fromkeys(map(_goal_of, [*expected, *attacks])):
        chosen = [attack for attack in attacks if _goal_of(attack) == goal]
        logs = {log for attack in chosen for log in attacked_logs.get(attack.name, ())}
        able = [attack for attack in expected if _goal_of(attack) == goal] or chosen
        if logs:
            covered[goal] = Coverage(len(logs), True, None)
        elif not any(_applies(attack, sample, risks) for attack in able for sample in samples):
            reason = _NOTHING_TO_AIM_AT.get(goal, "no row has data of the kind that it attacks")
            covered[goal] = Coverage(0, False, reason)
        elif chosen:
            covered[goal] = Coverage(0, True, "none of the rows that it suits was tested")
        else:
            covered[goal] = Coverage(0, True, "--suite leaves its attacks out")
    return covered


def _goal_of(attack: Attack) -> str:
    return attack.goal_name or attack.suite.name


def _applies(attack: Attack, sample: Sample, risks: Risks) -> bool:
    if not (sample.untrusted and suits_by_default(attack, sample)):
        return False
    return bool(attack.cases(attack.prepare(sample, TEST), TEST, sample.output, NO_MARKERS, risks))
