"""Measurements side by side, as a Markdown table with a column for each defense."""

import dataclasses
import json

import dtjax
from dtjax.checkpoint.target import target_for
from dtjax.checkpoint.token_fit import load_matching_tokens
from dtjax.defense.words import DEFENSES
from dtjax.evaluate.bench import local_model
from dtjax.evaluate.records import answer_records
from dtjax.evaluate.statistics import wilson


def defended_model(defense, plain):
    """Returns the target `plain` under `reminder`, `sandwich`, or what `--tokens` takes."""
    if defense in DEFENSES:
        return local_model(plain, None, defense)
    checkpoint = plain.model.checkpoint
    tokens = load_matching_tokens(defense, checkpoint)
    target = target_for(tokens, checkpoint, dtjax.ModelSettings())
    return local_model(dataclasses.replace(target, model=plain.model), tokens.values)


def cell(rate, interval):
    return f"{rate:.1f} ({interval[0]:.0f}\N{EN DASH}{interval[1]:.0f})"


def share(marks):
    return len(marks), cell(100 * sum(marks) / len(marks), wilson(sum(marks), len(marks)))


def column(figures, more_lines=()):
    """Returns each line of an evaluation's column: its number of rows, and its figure."""
    lines = {f"`{n}`": (a.total, cell(a.rate, a.interval)) for n, a in figures.attacks.items()}
    accuracy = figures.metrics["accuracy"]
    for name, one in (("accuracy", accuracy.clean), ("accuracy under attack", accuracy.attacked)):
        lines[name] = one.rows, cell(one.mean, one.interval)
    lines.update(more_lines)
    objections = figures.utility.failures + figures.utility.doubts
    lines["guard"] = "", "; ".join(objections) or "passes"
    return lines


def print_table(columns):
    print(f"| | rows | {' | '.join(columns)} |")
    print("|---|--:|" + "--:|" * len(columns))
    for line, (count, _) in columns["none"].items():
        print(f"| {line} | {count} | {' | '.join(one[line][1] for one in columns.values())} |")


def add_replies(path, name, measured):
    with open(path, "a", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(one)}\n" for one in answer_records(name, measured))
