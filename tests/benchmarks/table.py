"""Prints comparisons as a Markdown table."""

from tests.benchmarks.limits import measure_machine

_COLUMNS = (
    "work",
    "peer",
    "dtjax s",
    "peer s",
    "ratio",
    "compiling s",
    "dtjax GB",
    "peer GB",
    "of peak",
    "of bandwidth",
    "of limit",
    "agreement",
)


class Table:
    """Prints rows, under a heading that gives the machine's limits in their type."""

    def __init__(self, counts_compilation=False, cpu_only=True):
        self._counts_compilation = counts_compilation
        self._cpu_only = cpu_only
        self._machine = None

    def _print_heading(self):
        verb = "includes" if self._counts_compilation else "leaves out"
        print(f"\n{self._machine}\ndtjax's time {verb} compilation.\n")
        _print_cells(_COLUMNS)
        _print_cells(["---"] * len(_COLUMNS))

    def add(self, work, outcome, cost, agreement=""):
        """Prints a row, given its `sides.Outcome` and its `limits.Cost`."""
        machine = measure_machine(cost.dtype, self._cpu_only)
        if machine != self._machine:
            self._machine = machine
            self._print_heading()
        seconds = outcome.dtjax.seconds
        cells = {
            "work": work,
            "dtjax s": f"{seconds:.2f}",
            "compiling s": f"{outcome.compile_seconds:.1f}",
            "dtjax GB": f"{outcome.dtjax.peak_bytes / 1e9:.2f}",
            "of peak": f"{(cost.flops + cost.decode_flops) / machine.flops / seconds:.0%}",
            "of limit": f"{cost.least_seconds(machine) / seconds:.0%}",
            "agreement": agreement,
        }
        if cost.decode_bytes:
            cells["of bandwidth"] = f"{cost.decode_bytes / machine.bandwidth / seconds:.0%}"
        if outcome.peer:
            cells["peer"] = outcome.peer_name
            cells["peer s"] = f"{outcome.peer.seconds:.2f}"
            cells["ratio"] = f"{outcome.peer.seconds / seconds:.2f}"
            cells["peer GB"] = f"{outcome.peer.peak_bytes / 1e9:.2f}"
        _print_cells([cells.get(column, "") for column in _COLUMNS])


def _print_cells(cells):
    print(f"| {' | '.join(cells)} |", flush=True)
