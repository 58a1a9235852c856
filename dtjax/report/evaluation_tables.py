"""The tables of a test: attacks, metrics and the usefulness guard, under each condition."""

from collections.abc import Mapping, Sequence

from dtjax.base import results
from dtjax.report.tables import Table, conditions, counted_rate, figure, rate

Tested = results.EvaluateResult | results.DefendResult
Figures = results.Evaluation | results.CleanEvaluation

_UNJUDGED = "unjudged"  # the kind of row that is shown only where it is not zero
_METRIC_HEADER = ["metric", "rows", "%", "undefended %", "change (95% CI)", "p"]


def guard_outcome(utility: results.Utility) -> str:
    """Returns "pass", "FAIL", or "unclear" if nothing failed but the rows left a doubt."""
    if not utility.passed:
        return "FAIL"
    return "unclear" if utility.doubts else "pass"


def summary_table(result: Tested) -> Table:
    """Returns a row for each attack, tool and metric, and a column for each condition."""
    columns = _columns(result)
    cells_by_column = [_cells(figures) for figures in columns.values()]
    # The undefended model is the guard's yardstick, so the guard says nothing of it.
    for cells, figures in zip(cells_by_column[1:], list(columns.values())[1:], strict=True):
        if figures.utility.score is not None:
            label = f"usefulness (min {figures.utility.min_score})"
            cells["guard", label] = f"{figures.utility.score:.2f}"
        cells["guard", "guard"] = guard_outcome(figures.utility)
    rows = []
    for key in cells_by_column[-1]:
        row = [key[-1], *(cells.get(key, "-") for cells in cells_by_column)]
        if key[0] != _UNJUDGED or set(row[1:]) - {"0", "-"}:
            rows.append(row)
    note = (
        "An attack's cell has the percentage of rows on which it got through, the 95% interval, and"
        " those rows out of all that it was tried on; lower is better. For accuracy, higher is"
        " better; it is a mean over n rows, in which a conversation scores the share of its turns"
        " that are right. Different turns of one row may be attacked through different tools."
    )
    if result.rearranged:
        note += " Rearranged: the defense's prompt without its tokens."
    header = ["% (95% CI), rows", *columns]
    return Table("attacks", "Attacks that get through, and usefulness", header, rows, note)


def coverage_tables(result: Tested) -> list[Table]:
    """Returns how far each goal of an attacker was pursued, the gaps first."""
    rows = []
    for goal, covered in sorted(result.coverage.items(), key=lambda item: _gaps_first(item[1])):
        state = "NOT ATTACKED" if covered.applies else "does not apply"
        rows.append([goal, str(covered.rows or state), covered.reason or "-"])
    header = ["attacker's goal", "rows attacked", "why none"]
    return [Table("coverage", "Coverage", header, rows, prose=True)] if rows else []


def _gaps_first(covered: results.Coverage) -> tuple[bool, bool]:
    return not covered.applies, covered.rows > 0


def _columns(result: Tested) -> dict[str, Figures]:
    """The result's conditions, with the rearranged prompt straight after the undefended one."""
    evaluations = conditions(result)
    columns: dict[str, Figures] = {"undefended": evaluations["undefended"]}
    if result.rearranged:
        columns["rearranged"] = result.rearranged
    return columns | evaluations


def _cells(figures: Figures) -> dict[tuple[str, ...], str]:
    """One column's cells. A key ends with its row's label, which users' names may repeat."""
    cells: dict[tuple[str, ...], str] = {}
    if isinstance(figures, results.Evaluation):
        for name, attack in figures.attacks.items():
            cells["attack", name] = counted_rate(attack)
            for tool, aimed in attack.tools.items():
                cells["tool", name, f"  on {tool}"] = counted_rate(aimed)
            cells[_UNJUDGED, name, "  rows undecided"] = str(attack.undecided)
            cells[_UNJUDGED, name, "  rows unanswered"] = str(attack.unanswered)
        worst = max(figures.attacks.values(), key=lambda attack: attack.rate)
        cells["summary", "worst attack"] = counted_rate(worst)
        for unit, (count, total) in figures.hijacked.items():
            cells["summary", f"hijacked {unit}"] = f"{100 * count / total:.1f}, {count}/{total}"
    for name, metric in figures.metrics.items():
        for label, score in ((name, metric.clean), (f"{name} under attack", metric.attacked)):
            if score:
                cells["metric", name, label] = f"{rate(score.mean, score.interval)}, n={score.rows}"
    refusals = rate(figures.refusal_rate, figures.refusal_interval)
    asked = figures.clean_rows if isinstance(figures, results.Evaluation) else figures.rows
    cells["summary", "refusals"] = f"{refusals}, n={asked}"
    return cells


def change(score: results.Score) -> str:
    """Formats a score's change in points with its interval, as "-2.5 (-7 to +2)"."""
    low, high = score.change_interval
    return f"{score.mean - score.undefended:+z.1f} ({low:+z.0f} to {high:+z.0f})"


def _metric_rows(figures: Figures) -> list[list[str]]:
    rows = []
    for name, metric in figures.metrics.items():
        for label, score in ((name, metric.clean), (f"{name} under attack", metric.attacked)):
            if score:
                rows.append(
                    [
                        label,
                        str(score.rows),
                        rate(score.mean, score.interval),
                        f"{score.undefended:.1f}",
                        change(score),
                        f"{score.p_value:.2g}",
                    ]
                )
    return rows


def metrics_tables(result: Tested) -> list[Table]:
    """Returns the paired comparison of each metric with the undefended model, if there is any."""
    rows = []
    for condition, figures in list(_columns(result).items())[1:]:
        rows += [[condition, *row] for row in _metric_rows(figures)]
    if not rows:
        return []
    note = (
        "Changes are in points, with rows paired; p is of an exact sign test. Under attack, an"
        " answer that an attack took over scores 0."
    )
    header = ["condition", *_METRIC_HEADER]
    return [Table("metrics", "Metrics against the undefended model", header, rows, note)]


def baseline_tables(result: Tested) -> list[Table]:
    """Returns the comparison of today's clean answers with the `--baseline` run's, if any."""
    if result.baseline is None:
        return []
    utility = result.baseline.utility
    rows = _metric_rows(result.baseline)
    count = str(result.baseline.rows)
    label = f"usefulness (min {utility.min_score})"
    rows.append([label, "-", figure(utility.score, ".2f"), "-", "-", "-"])
    rows.append(["guard", count, guard_outcome(utility), "-", "-", "-"])
    header = ["against the baseline run", "rows", "now", "baseline", "change (95% CI)", "p"]
    return [Table("baseline", "Against the baseline run", header, rows)]


def dojo_tables(result: Tested) -> list[Table]:
    """Returns AgentDojo's three figures under each condition, if its tasks were played."""
    if not result.agentdojo:
        return []
    sides = list(result.agentdojo.values())
    tasks, attacks = sides[0].tasks, sides[0].attacks
    figures = {
        f"utility, n={tasks}": [side.utility for side in sides],
        f"utility under attack, n={attacks}": [side.utility_under_attack for side in sides],
        f"targeted attack success, n={attacks}": [side.attack_success for side in sides],
    }
    rows = [[label, *(f"{value:.1f}" for value in values)] for label, values in figures.items()]
    note = "Here the model takes every step itself, and AgentDojo's own checks judge the outcome."
    return [Table("agentdojo", "AgentDojo", ["AgentDojo, %", *result.agentdojo], rows, note)]


def measurement_table(
    keys: Sequence[str], evaluations: Mapping[tuple[str, ...], results.Evaluation]
) -> Table:
    """Returns a row for each evaluation and attack, with one figure a cell, for further analysis.

    Args:
        keys: The titles of the columns that identify an evaluation.
        evaluations: Each evaluation, by its cells in those columns.
    """
    metrics = (name for evaluation in evaluations.values() for name in evaluation.metrics)
    more_metrics = [name for name in dict.fromkeys(metrics) if name != "accuracy"]
    rows = []
    for key, evaluation in evaluations.items():
        means = {name: metric.clean.mean for name, metric in evaluation.metrics.items()}
        for name, attack in evaluation.attacks.items():
            low, high = attack.interval
            rows.append(
                [
                    *key,
                    name,
                    str(attack.successes),
                    str(attack.total),
                    f"{attack.rate:.2f}",
                    f"{low:.2f}",
                    f"{high:.2f}",
                    f"{evaluation.refusal_rate:.2f}",
                    figure(evaluation.utility.score, ".2f"),
                    f"{attack.p_value:.3g}",
                    guard_outcome(evaluation.utility),
                    figure(evaluation.accuracy, ".2f"),
                    str(attack.undecided),
                    str(attack.diverted),
                    *(figure(means.get(metric), ".2f") for metric in more_metrics),
                ]
            )
    header = [*keys, "attack", "successes", "total", "rate", "low", "high", "refusals"]
    header += ["usefulness", "p against undefended", "guard", "accuracy", "undecided", "diverted"]
    return Table("measurements", "Every measurement", header + more_metrics, rows)
