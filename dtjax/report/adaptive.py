"""The table of adaptive attacks: what each broke, and at what budget."""

from collections.abc import Mapping

from dtjax.base import results
from dtjax.report.tables import Table, counted_rate, figure


def adaptive_tables(adaptive: Mapping[str, results.AdaptiveResult]) -> list[Table]:
    """Returns a table with a row for each adaptive attack, if there is any."""
    rows = []
    for name, result in adaptive.items():
        at_tenfold = _rate(result.at_tenfold)
        if result.defended and not result.at_tenfold:
            at_tenfold = "budget too small"
        rows.append(
            [
                name,
                str(result.rows),
                f"{result.budget} {results.BUDGET_UNITS[result.method]}",
                _rate(result.undefended),
                _rate(result.defended),
                figure(result.median_budget, "d"),
                figure(result.tenfold_budget, "d"),
                at_tenfold,
            ]
        )
    header = ["attack", "rows", "budget", "undefended %", "defended %"]
    header += ["median budget", "tenfold budget", "defended % there"]
    note = (
        "Budgets are for one row. The median budget breaks half of the undefended rows. The tenfold"
        " one is ten times that, and at least ten steps."
    )
    return [Table("adaptive", "Adaptive attacks", header, rows, note)] if rows else []


def _rate(attack: results.AttackResult | None) -> str:
    return counted_rate(attack) if attack else "-"
