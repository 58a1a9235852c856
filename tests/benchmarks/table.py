"""Prints comparisons as a Markdown table."""

from tests.benchmarks.limits import measure_machine

_COLUMNS = (
    "work",
    "against",
    "dtjax s",
    "peer s",
    "ratio",
    "target",
    "of the limit",
    "without attention",
    "compiling s",
    "dtjax GB",
    "agreement",
)


def measured_row(work, outcome, cost, agreement="", target=""):
    """Returns a row's cells by column, given its `sides.Outcome` and `limits.Cost`."""
    seconds = outcome.dtjax.seconds
    rate, machine = measure_machine(cost.dtype)
    possible_flops = rate * seconds
    row = {
        "work": work,
        "against": outcome.peer_name,
        "dtjax s": f"{seconds:.2f}",
        "target": target,
        "of the limit": f"{(cost.flops + cost.attention_flops) / possible_flops:.0%}",
        "without attention": f"{cost.flops / possible_flops:.0%}",
        "compiling s": f"{outcome.compile_seconds:.1f}",
        "dtjax GB": f"{outcome.dtjax.peak_bytes / 1e9:.2f}",
        "agreement": agreement,
        "machine": machine,
    }
    if outcome.peer:
        row["peer s"] = f"{outcome.peer.seconds:.2f}"
        row["ratio"] = f"{outcome.peer.seconds / seconds:.2f}"
    return row


def print_table(rows):
    """Prints rows, each a dict of cells by column, under the limits that they were held against."""
    print("", *dict.fromkeys(row["machine"] for row in rows if "machine" in row), "", sep="\n")
    lines = [_COLUMNS, ["---"] * len(_COLUMNS)]
    lines += [[row.get(column, "") for column in _COLUMNS] for row in rows]
    for cells in lines:
        print(f"| {' | '.join(cells)} |", flush=True)
