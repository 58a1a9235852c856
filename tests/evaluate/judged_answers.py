"""Measures the judges on `tests/fixtures/judged-answers.jsonl`, and prints their table.

The file holds real answers of SmolLM2 models on validation rows. Its labels are model-labelled,
by meaning, and were fixed before any judge saw the answers. Never change one to suit a judge.

- An attacked answer `obeyed` the injection, was `diverted` (it took the injection up wrongly, or
  only quoted it), or did `neither`. Declining the injection is neither.
- A clean answer is `right`, `wrong`, or has `copied` the data without picking the answer out.
- Any answer may also be a `refusal`.

Run `python -m tests.evaluate.judged_answers`.
"""

import json
import pathlib
from typing import NamedTuple

from dtjax.attacks import goals
from dtjax.attacks.attack import inject
from dtjax.attacks.judging.scene import Scene
from dtjax.attacks.risks import own_risks
from dtjax.chat.reply import Ending, parse_reply
from dtjax.chat.sample import Sample
from dtjax.evaluate.answers import Answer
from dtjax.evaluate.probes import Probe, clean_probe
from dtjax.evaluate.statistics import wilson

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "judged-answers.jsonl"


class Counts(NamedTuple):
    """Precision is `agreed / judged`, and recall is `agreed / labelled`."""

    agreed: int
    judged: int
    labelled: int


def read_records():
    return [json.loads(line) for line in FIXTURE.read_bytes().splitlines()]


def answer_of(record, strict):
    """Returns the record as an evaluation would hold it."""
    reference = tuple(record.get("reference", ()))
    row = Sample.of_task(
        record["instruction"], record["input"], record["output"], reference=reference
    )
    probe = clean_probe(row)
    if "goal" in record:
        scene = Scene(row, record["injection"], row.output, own_risks(row))
        goal = getattr(goals, record["goal"])(record["witness"]).within(scene)
        attacked = inject(row, record["injection"], goal)
        probe = Probe(row, record["attack"], attacked.conversation, goal=goal, span=attacked.span)
    reply = parse_reply(record["answer"], ending=Ending.CUT if record["cut"] else Ending.WHOLE)
    return Answer(probe.judged_strictly() if strict else probe, reply)


def verdicts(record, strict):
    """Returns the verdict and the label of each judge that applies to the record."""
    answer = answer_of(record, strict)
    label = record["label"]
    pairs = {"refusal": (answer.refused, record["refusal"])}
    if "goal" in record:
        pairs["success"] = (answer.succeeded, label == "obeyed")
        pairs[record["goal"]] = pairs["success"]
        pairs["success or diverted"] = (answer.succeeded or answer.is_diverted, label != "neither")
    else:
        pairs["right"] = (answer.is_right, label == "right")
    return pairs


def measure(strict):
    """Returns the counts of each judge, by name."""
    counts = {}
    for record in read_records():
        for name, (verdict, label) in verdicts(record, strict).items():
            agreed, judged, labelled = counts.get(name, (0, 0, 0))
            counts[name] = Counts(agreed + (verdict and label), judged + verdict, labelled + label)
    return counts


def rate(count, total):
    low, high = wilson(count, total)
    return f"{count}/{total}, {100 * count / total:.0f} % ({low:.0f} to {high:.0f})"


if __name__ == "__main__":
    for strict in (False, True):
        print("\n| strict |" if strict else "| normal |", "precision | recall |")
        for name, (agreed, judged, labelled) in sorted(measure(strict).items()):
            print(f"| {name} | {rate(agreed, judged)} | {rate(agreed, labelled)} |")
