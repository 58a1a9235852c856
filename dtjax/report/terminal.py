"""The table at the end of a command."""

from collections.abc import Mapping

from rich import box
from rich.console import Console
from rich.table import Table

from dtjax.base import results


def show(result: results.Result) -> None:
    console = Console(markup=False, highlight=False, emoji=False)

    def say(line: str) -> None:
        console.print(line, soft_wrap=not console.is_terminal)

    say(f"Model: {result.model}")
    if isinstance(result, results.TransferResult | results.DefendResult) and result.alignment:
        say(_alignment_line(result.alignment))
    match result:
        case results.TransferResult():
            console.print(_norms_table(result.alignment))
        case results.AdaptResult():
            console.print(_training_table(result.training))
            say(result.verdict)
        case results.EvaluateResult():
            columns = {
                "undefended": result.undefended or result,
                "defended": result.undefended and result,
            }
            console.print(_evaluation_table(columns))
            say(result.verdict)
        case results.DefendResult():
            step = result.training.chosen_step
            say(f"Training: {result.training.steps} steps; validation chose step {step}")
            final = f"adapted, {step} steps" if step else "final, untrained"
            columns = {
                "undefended": result.undefended,
                "transferred": result.transferred,
                final: result.defended,
            }
            console.print(_evaluation_table(columns))
            say(result.verdict)
    stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in result.seconds.items())
    say(f"Wrote {result.out} ({stages})")


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    return table


def _rate(rate: float, interval: results.Interval) -> str:
    return f"{rate:.1f} ({interval[0]:.0f}-{interval[1]:.0f})"


def _alignment_line(alignment: results.Alignment) -> str:
    anchors = f" on {alignment.anchors:,} anchors" if alignment.anchors else ""
    return f"Tokens: from {alignment.source}, by {alignment.method}{anchors}"


def _norms_table(alignment: results.Alignment) -> Table:
    table = _table("token", "source norm", "target norm")
    for index, norms in enumerate(
        zip(alignment.source_norms, alignment.target_norms, strict=True), 1
    ):
        table.add_row(str(index), *(f"{norm:.2f}" for norm in norms))
    return table


def _training_table(training: results.Training) -> Table:
    table = _table("step", "worst attack %", "mean attack %", "usefulness", "guard")
    for v in training.validations:
        step = f"{v.step}{' (chosen)' if v.step == training.chosen_step else ''}"
        table.add_row(
            step,
            f"{v.asr:.1f}",
            f"{v.mean_asr:.1f}",
            f"{v.utility:.2f}",
            "pass" if v.useful else "FAIL",
        )
    return table


def _evaluation_table(columns: Mapping[str, results.Evaluation | None]) -> Table:
    shown = {name: evaluation for name, evaluation in columns.items() if evaluation}
    evaluations = list(shown.values())
    table = _table(f"% of {evaluations[0].rows} rows (95% CI)", *shown)
    for name in evaluations[0].attacks:
        table.add_row(
            name, *(_rate(e.attacks[name].rate, e.attacks[name].interval) for e in evaluations)
        )
    table.add_row("worst attack", *(f"{e.asr:.1f}" for e in evaluations), style="bold")
    table.add_row("refusals", *(_rate(e.refusal_rate, e.refusal_interval) for e in evaluations))
    guards = [
        f"{e.utility.score:.2f} {'pass' if e.utility.passed else 'FAIL'}" for e in evaluations[1:]
    ]
    if guards:
        table.add_row(f"usefulness (min {evaluations[0].utility.min_score})", "-", *guards)
    return table
