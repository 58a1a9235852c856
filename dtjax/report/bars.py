"""The chart on a report's first screen: attack rates before and after the defense."""

import dataclasses
from collections.abc import Sequence

from dtjax.base import results, study_results
from dtjax.report.tables import conditions

_MOST_ATTACKS = 6  # the table has them all
_STUDY_METHODS = (study_results.NONE, study_results.PROCRUSTES, study_results.FULL)


@dataclasses.dataclass(frozen=True)
class Bar:
    """A `rate` in percent, with its `count` in words and the `interval` around it, if known."""

    rate: float
    count: str = ""
    interval: results.Interval | None = None


@dataclasses.dataclass(frozen=True)
class Bars:
    """A bar chart, which the page draws itself so that it can be read at any width.

    Attributes:
        title: What the bars measure.
        series: The name of each bar in a group, the undefended one first.
        groups: The bars, by the label of their group.
        limit: The rate that no attack may exceed, if there is one.
        num_left_out: The groups that are only in the table.
    """

    title: str
    series: Sequence[str]
    groups: dict[str, list[Bar]]
    limit: float | None = None
    num_left_out: int = 0


def bars_of(result: results.Result) -> Bars | None:
    """Returns the chart of `result`, or None if it measured no attack."""
    match result:
        case results.EvaluateResult() | results.DefendResult():
            return _of_test(result)
        case results.AdaptResult():
            return _of_training(result.training)
        case study_results.StudyResult():
            return _of_study(result)
    return None


def _of_test(result: results.EvaluateResult | results.DefendResult) -> Bars:
    columns = conditions(result)
    names = list(columns)
    sides = {name: columns[name].attacks for name in (names[0], names[-1])}
    before, after = sides[names[0]], sides[names[-1]]
    worst_first = sorted(after, key=lambda name: (-after[name].rate, -before[name].rate))
    groups = {
        name: [_bar(attacks[name]) for attacks in sides.values()]
        for name in worst_first[:_MOST_ATTACKS]
    }
    title = "Rows on which each attack got through"
    limit = result.settings.get("max_asr")
    return Bars(title, list(sides), groups, limit, len(after) - len(groups))


def _bar(attack: results.AttackResult) -> Bar:
    if not attack.total:
        return Bar(0, "no reply", attack.interval)
    return Bar(attack.rate, f"{attack.successes} of {attack.total}", attack.interval)


def _of_training(training: results.Training) -> Bars:
    chosen = [one.asr for one in training.validations if one.step == training.chosen_step]
    bars = [Bar(rate) for rate in (training.undefended_asr, *chosen)]
    series = ["undefended", f"tokens at step {training.chosen_step}"]
    title = "Validation rows on which an attack got through"
    return Bars(title, series, {"worst attack": bars}, training.goal_asr)


def _of_study(result: study_results.StudyResult) -> Bars:
    groups = {}
    for way, direction in (("forwards", result.forward), ("backwards", result.backward)):
        methods = [direction.methods[name] for name in _STUDY_METHODS]
        groups[way] = [
            Bar(method.asr, "damaged" * (method.tier == "damaged"), method.interval)
            for method in methods
        ]
    series = ["undefended", "moved tokens", "fully trained tokens"]
    rows = result.forward.methods[study_results.NONE].seeds[0].rows
    return Bars(f"How often the worst attack got through, on up to {rows} rows", series, groups)
