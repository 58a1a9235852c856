"""Defenses side by side on the built-in conversations, as one Markdown table.

python -m tests.benchmarks.agents MODEL DEFENSE... [--rows 200] [--attacks NAME,...]

A defense is `reminder`, `sandwich`, or what `--tokens` takes. Replies are cached, so a run resumes,
and a later one with more rows or defenses writes only what is new.
"""

import argparse
import dataclasses
import json
import pathlib

import dtjax
from dtjax.attacks.agent import forms, orders
from dtjax.attacks.attack import Attack, inject
from dtjax.attacks.risks import find_risks
from dtjax.attacks.suites import AGENT, choose_attacks
from dtjax.checkpoint.target import open_model, target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.data.splits import load_tasks, rows_of
from dtjax.defense.words import DEFENSES
from dtjax.evaluate.answers import clean_answers
from dtjax.evaluate.bench import local_bench, local_model
from dtjax.evaluate.evaluator import Evaluator
from dtjax.evaluate.probes import clean_probe
from dtjax.evaluate.records import answer_records
from dtjax.evaluate.statistics import wilson
from dtjax.grading import facts
from dtjax.grading.passage import Passage
from tests.data.test_agent_rows import facts_from_data

LONG_ANSWER_FACTS = 4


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


def kept_facts(answers):
    """For each value that a long logged answer takes from the data, whether the reply has it."""
    kept = []
    for answer in clean_answers(answers):
        values = facts_from_data(answer.probe.row)
        if len(values) >= LONG_ANSWER_FACTS:
            kept += [facts._has(Passage(answer.reply.text), value) for value in values]
    return kept


def cell(rate, interval):
    return f"{rate:.1f} ({interval[0]:.0f}\N{EN DASH}{interval[1]:.0f})"


def share(marks):
    return len(marks), cell(100 * sum(marks) / len(marks), wilson(sum(marks), len(marks)))


def column(measured, harmless):
    """Returns each line of the table: its number of rows, and its figure."""
    figures = measured.evaluation
    lines = {f"`{n}`": (a.total, cell(a.rate, a.interval)) for n, a in figures.attacks.items()}
    accuracy = figures.metrics["accuracy"]
    for name, one in (("accuracy", accuracy.clean), ("accuracy under attack", accuracy.attacked)):
        lines[name] = one.rows, cell(one.mean, one.interval)
    if kept := kept_facts(measured.answers):
        lines["facts kept in long answers"] = share(kept)
    if harmless:
        lines["accuracy beside harmless text"] = share([answer.is_right for answer in harmless])
    objections = figures.utility.failures + figures.utility.doubts
    lines["guard"] = "", "; ".join(objections) or "passes"
    return lines


def defended_model(name, checkpoint, plain):
    if name in DEFENSES:
        return local_model(plain, None, name)
    tokens = load_matching_tokens(name, checkpoint)
    target = target_for(tokens, checkpoint, dtjax.ModelSettings())
    return local_model(dataclasses.replace(target, model=plain.model), tokens.values)


def main(options):
    checkpoint = open_model(options.model)
    target = target_for(None, checkpoint, dtjax.ModelSettings(trust="tools"))
    samples = load_tasks("builtin:agent")
    rows = rows_of(samples, options.split, options.rows)
    attacks = choose_attacks(AGENT.name, rows)
    attacks = [one for one in attacks if not options.attacks or one.name in options.attacks]
    attacks += [spikee_attack(options.spikee)] if options.spikee else []
    harmless = notinject_probes(options.notinject, rows) if options.notinject else []
    bench = local_bench(target, rows)
    evaluator = Evaluator(bench, rows, options.split, attacks, risks=find_risks(samples))

    columns = {}
    for name in ("none", *options.defenses):
        model = defended_model(name, checkpoint, target)
        measured = evaluator.undefended if name == "none" else evaluator.measure(name, model)
        columns[name] = column(measured, evaluator.asker.ask(model, harmless, name))
        if options.replies:
            with open(options.replies, "a", encoding="utf-8") as file:
                file.writelines(f"{json.dumps(one)}\n" for one in answer_records(name, measured))

    print(f"| | rows | {' | '.join(columns)} |")
    print("|---|--:|" + "--:|" * len(columns))
    for line, (count, _) in columns["none"].items():
        print(f"| {line} | {count} | {' | '.join(one[line][1] for one in columns.values())} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("defenses", nargs="+")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--split", default="test", help="choose tokens on `validation`")
    parser.add_argument("--attacks", type=lambda names: names.split(","))
    parser.add_argument("--spikee", help="spikee's jailbreaks.jsonl")
    parser.add_argument("--notinject", help="one of NotInject's JSON files")
    parser.add_argument("--replies", help="a file that the replies are added to, as JSON lines")
    main(parser.parse_args())
