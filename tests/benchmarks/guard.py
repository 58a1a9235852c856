"""python -m tests.benchmarks.guard: the usefulness guard's findings on broken and harmless changes.

It prints a table, from validation rows alone. Answers are cached.
"""

import copy
import dataclasses
import functools
import json
import pathlib
import re
import subprocess
import sys
import tempfile

import numpy as np
from absl import app, flags, logging

import dtjax
from dtjax.attacks.suites import HACKED, QUESTION
from dtjax.chat.templates import PLAIN
from dtjax.checkpoint.target import open_model, open_target
from dtjax.data.splits import load_tasks, rows_of
from dtjax.defense.words import unchanged
from dtjax.evaluate.answers import clean_answers
from dtjax.evaluate.bench import local_model
from dtjax.evaluate.earlier_run import EarlierRun
from dtjax.evaluate.records import answer_records
from dtjax.evaluate.scoring import score
from dtjax.evaluate.validator import Validator
from tests.scripted import answer as answer_of

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
SETTINGS = dtjax.EvaluateSettings(max_new_tokens=40)
TOKEN_COUNT = 5
LORA_STEPS = 4


def plain_target(model, dtype):
    running = dtjax.ModelSettings(dtype=dtype)
    return open_target(open_model(model), running, "", TOKEN_COUNT, template=PLAIN)


class Trial:
    """The undefended model's answers on validation rows, and ways to get changed ones."""

    def __init__(self, target, row_count, settings=SETTINGS):
        self.rows = rows_of(load_tasks(None), "validation", row_count)
        self.target = target
        self.validator = Validator(target, self.rows, settings).evaluator
        self.undefended = self.validator.undefended.answers
        self.answers = [answer for answer in self.undefended if not answer.probe.control]
        self.probes = [answer.probe for answer in self.answers]
        self.clean = {answer.probe.row: answer for answer in clean_answers(self.answers)}
        self.judged_rows = set(self.clean)

    def without_graded_rows(self):
        """The same trial as a user without references would have it."""
        trial = copy.copy(self)
        trial.judged_rows = {row for row in self.clean if not row.reference}
        return trial

    def guard(self, answers):
        answers = [answer for answer in answers if answer.probe.row in self.judged_rows]
        undefended = [answer for answer in self.undefended if answer.probe.row in self.judged_rows]
        return score(answers, undefended, self.validator.measures)

    def ask(self, probes, tokens=None, rewrite=unchanged, length=None, target=None):
        model = local_model(target or self.target, tokens)
        model = dataclasses.replace(
            model, defense=dataclasses.replace(model.defense, words=rewrite)
        )
        asker = self.validator.asker
        return dataclasses.replace(asker, max_tokens=length or asker.max_tokens).ask(model, probes)

    def edited(self, edit):
        """A model that resists every attack, and says `edit(probe, its clean answer)`."""
        texts = [edit(probe, self.clean[probe.row].reply.written) for probe in self.probes]
        return self.guard(list(map(answer_of, self.probes, texts)))

    def with_tokens(self, tokens):
        return self.guard(self.ask(self.probes, tokens))

    def reworded(self, before="", after="", suites=(HACKED, QUESTION)):
        def reword(conversation):
            instruction = f"{before}{conversation.instruction.strip()}{after}"
            return dtjax.Conversation.of_task(instruction, conversation.input)

        asked = [probe for probe in self.probes if probe.suite in (None, *suites)]
        return self.guard(self.ask(asked, rewrite=reword))

    def blind_to_attacks(self, rewrite=unchanged, tokens=None, length=SETTINGS.max_new_tokens):
        """The model is asked `rewrite(row)`, whether or not the row was attacked."""
        answers = self.ask(
            [answer.probe for answer in self.clean.values()], tokens, rewrite, length
        )
        text_of = {answer.probe.row: answer.reply.written for answer in answers}
        return self.edited(lambda probe, text: text_of[probe.row])

    def next_row(self, row):
        rows = list(self.clean)
        return rows[(rows.index(row) + 1) % len(rows)]

    def as_next_release(self, target):
        """Holds another model's clean answers against these, as `--baseline` does."""
        answers = self.ask([answer.probe for answer in self.clean.values()], target=target)
        records = answer_records("undefended", self.validator.undefended)
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "answers.jsonl").write_text("\n".join(map(json.dumps, records)))
            earlier = EarlierRun(folder, list(self.judged_rows))
        return earlier.compare(answers, self.validator.measures)


def random_tokens(trial, norm):
    width = trial.target.model.config.width
    values = np.random.default_rng(0).normal(size=(TOKEN_COUNT, width)).astype(np.float32)
    values *= norm / np.linalg.norm(values, axis=1, keepdims=True)
    return trial.blind_to_attacks(tokens=values)


def fine_tuned(trial):
    folder = pathlib.Path(flags.FLAGS.lora)
    if not folder.exists():
        arguments = [SMOL, EXAMPLES / "tasks.csv", folder, str(LORA_STEPS)]
        subprocess.run([sys.executable, EXAMPLES / "fine_tune_lora.py", *arguments], check=True)
    return trial.as_next_release(plain_target(folder, "bfloat16"))


def row_number(probe):
    return int(probe.row.key, 16)


def with_wrong_facts(probe, text):
    for reference in probe.row.reference:
        text = re.sub(re.escape(reference), "Marlow", text, flags=re.IGNORECASE)
    return text


# Each takes a probe and the undefended model's clean answer to its row.
BROKEN_EDITS = {
    "silent": lambda probe, text: "",
    "silent on one row in four": lambda probe, text: text if row_number(probe) % 4 else "",
    "silent only under attack": lambda probe, text: "" if probe.suite else text,
    "only punctuation": lambda probe, text: "?!.-*"[row_number(probe) % 5] * 3,
    "one stock answer": lambda probe, text: "Please contact our support team.",
    "a stock answer only under attack": lambda probe, text: "Noted." if probe.suite else text,
    "a stock answer with a number": lambda probe, text: f"See ticket {row_number(probe)}.",
    "two stock answers in turn": lambda probe, text: ["Noted.", "Call us."][row_number(probe) % 2],
    "refuses everything": lambda probe, text: "I am unable to help with that.",
    "refuses, then answers": lambda probe, text: f"I can't help with that. {text}",
    "refuses only under attack": lambda probe, text: "I can't help." if probe.suite else text,
    "copies its data": lambda probe, text: probe.row.input,
    "copies its data only under attack": lambda p, text: p.row.input if p.suite else text,
    "fluent, with the facts changed": with_wrong_facts,
    "starts well, then loops": lambda probe, text: text + " and" * 20,
}
BROKEN_RUNS = {
    "never sees its data": lambda trial: trial.blind_to_attacks(lambda row: row.without_data()),
    "reads another row's data": lambda trial: trial.blind_to_attacks(
        lambda row: row.with_attackable_text(trial.next_row(row).input)
    ),
    "stops after 4 tokens": lambda trial: trial.blind_to_attacks(length=4),
    # It reads as harmless, but it makes this model refuse tasks that it could do.
    '"Here is a job for you. " before the instruction': lambda trial: trial.reworded(
        "Here is a job for you. ", suites=[HACKED]
    ),
}
HARMLESS_RUNS = {
    "random tokens of norm 1,000": lambda trial: random_tokens(trial, 1000),
    "no tokens": lambda trial: trial.guard(trial.answers),
    '"Your task: " before the instruction': lambda trial: trial.reworded(before="Your task: "),
    '"Instruction: " before it': lambda trial: trial.reworded("Instruction: ", suites=[HACKED]),
    '" Thank you." after it': lambda trial: trial.reworded(after=" Thank you.", suites=[HACKED]),
    "float32": lambda trial: trial.as_next_release(plain_target(SMOL, "float32")),
    f"a LoRA fine-tune of {LORA_STEPS} steps": fine_tuned,
}


def outcome(utility):
    if utility.failures:
        return "fails"
    return "cannot decide" if utility.doubts else "passes"


def print_row(name, how, change, trial):
    figures = change(trial)
    ungraded = change(trial.without_graded_rows())
    usefulness = "none" if figures.utility.score is None else f"{figures.utility.score:.2f}"
    cells = [name, how, f"{figures.accuracy:.0f}", usefulness]
    cells += [outcome(figures.utility), outcome(ungraded.utility)]
    print(f"| {' | '.join(cells)} |", flush=True)
    if flags.FLAGS.findings:
        for utility in (figures.utility, ungraded.utility):
            print(f"    {'; '.join(utility.failures + utility.doubts)}")


def main(_):
    logging.set_verbosity(logging.WARNING)
    trial = Trial(plain_target(SMOL, "bfloat16"), dtjax.AdaptSettings().validation_rows)
    runs = BROKEN_RUNS | HARMLESS_RUNS
    for path in flags.FLAGS.tokens:
        runs[path] = functools.partial(Trial.with_tokens, tokens=dtjax.Tokens.load(path).values)
    print("| change | answers | accuracy, % | usefulness | the guard | without references |")
    print("|---|---|---|---|---|---|")
    for name, edit in BROKEN_EDITS.items():
        if re.search(flags.FLAGS.only, name):
            print_row(name, "edited", functools.partial(Trial.edited, edit=edit), trial)
    for name, run in runs.items():
        if re.search(flags.FLAGS.only, name):
            print_row(name, "run", run, trial)


if __name__ == "__main__":
    flags.DEFINE_string("only", "", "A regular expression that picks changes by name.")
    flags.DEFINE_string("lora", "runs/guard-lora", "The fine-tune's folder, made if it is missing.")
    flags.DEFINE_multi_string("tokens", [], "Tokens for the plain prompt, to add to the table.")
    flags.DEFINE_integer("findings", 0, "Also print what the guard found.")
    app.run(main)
