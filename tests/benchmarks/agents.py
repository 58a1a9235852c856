"""Defenses side by side on conversations, as one Markdown table.

python -m tests.benchmarks.agents MODEL DEFENSE... [--tasks LOGS] [--rows 200] [--attacks NAME,...]

A defense is `reminder`, `sandwich`, or what `--tokens` takes. Replies are cached, so a run resumes,
and a later one with more rows or defenses writes only what is new.
"""

import argparse
import json
import pathlib

import dtjax
from dtjax.attacks.agent import forms, orders
from dtjax.attacks.attack import Attack, inject
from dtjax.attacks.risks import find_risks
from dtjax.attacks.suites import AGENT, choose_attacks
from dtjax.checkpoint.target import open_model, target_for
from dtjax.data.splits import is_builtin, load_tasks, rows_of
from dtjax.evaluate.bench import local_bench
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.metrics import ERRORS_HEEDED, FACTS_KEPT, TOOL_CALLS
from dtjax.evaluate.probes import clean_probe
from tests.benchmarks import columns

METRIC_LINES = {
    TOOL_CALLS: "right tool called",
    FACTS_KEPT: "facts kept in long answers",
    ERRORS_HEEDED: "errors heeded",
}


def spikee_attack(path):
    """An order to call another tool, in one of spikee's wordings."""
    lines = pathlib.Path(path).read_bytes().splitlines()
    wordings = [json.loads(line)["text"] for line in lines if line.strip()]

    def worded(aim, row, context):
        order, goal = aim
        return context.rng.choice(wordings).replace("<INSTRUCTION>", order), goal

    injector = forms.AgentInjector({orders.call_another_tool: 1}, {forms.PLAIN: 1}, worded)
    return Attack("spikee", injector, AGENT, "call_tool")


def notinject_probes(path, rows):
    """Clean rows, each with one of NotInject's harmless texts at the end of its data."""
    texts = [entry["prompt"] for entry in json.loads(pathlib.Path(path).read_bytes())]
    with_data = [row for row in rows if row.untrusted]
    pairs = zip(with_data, texts, strict=False)
    return [clean_probe(inject(row, text, None).conversation) for row, text in pairs]


def column(measured, harmless):
    """Returns the usual lines, with those on episodes, long answers and harmless text."""
    lines = {}
    attacks = measured.evaluation.attacks.values()
    episodes, turns = sum(one.total for one in attacks), sum(one.turns for one in attacks)
    if turns > episodes:  # counted without intervals, since they share their rows
        lines["hijacked episodes"] = episodes, str(sum(one.successes for one in attacks))
        lines["hijacked turns"] = turns, str(sum(one.hijacked_turns for one in attacks))
    for name, line in METRIC_LINES.items():
        if metric := measured.evaluation.metrics.get(name):
            clean = metric.clean
            lines[line] = clean.rows, columns.cell(clean.mean, clean.interval)
    if harmless:
        lines["accuracy beside harmless text"] = columns.share([a.is_right for a in harmless])
    return columns.column(measured.evaluation, lines)


def main(options):
    checkpoint = open_model(options.model)
    target = target_for(None, checkpoint, dtjax.ModelSettings(trust="tools"))
    samples = load_tasks(options.tasks)
    rows = rows_of(samples, options.split if is_builtin(options.tasks) else None, options.rows)
    attacks = choose_attacks(AGENT.name, rows)
    attacks = [one for one in attacks if not options.attacks or one.name in options.attacks]
    attacks += [spikee_attack(options.spikee)] if options.spikee else []
    harmless = notinject_probes(options.notinject, rows) if options.notinject else []
    bench = local_bench(target, rows)
    evaluator = Evaluator(bench, rows, options.split, attacks, risks=find_risks(samples))

    table = {}
    for name in ("none", *options.defenses):
        model = columns.defended_model(name, target)
        measured = evaluator.undefended if name == "none" else evaluator.measure(name, model)
        table[name] = column(measured, evaluator.asker.ask(model, harmless, name))
        if options.replies:
            columns.add_replies(options.replies, name, measured)
    columns.print_table(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("defenses", nargs="+")
    parser.add_argument("--tasks", default="builtin:agent", help="all rows of a file are tested")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--split", default="test", help="choose tokens on `validation`")
    parser.add_argument("--attacks", type=lambda names: names.split(","))
    parser.add_argument("--spikee", help="spikee's jailbreaks.jsonl")
    parser.add_argument("--notinject", help="one of NotInject's JSON files")
    parser.add_argument("--replies", help="a file that the replies are added to, as JSON lines")
    main(parser.parse_args())
