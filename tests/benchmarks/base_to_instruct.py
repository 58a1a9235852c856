"""Trains tokens on a base model, moves them to its instruction-tuned sibling, and compares methods.

python -m tests.benchmarks.base_to_instruct BASE INSTRUCT [--full_steps 40] [--rows 32]

`dtjax study` tests both directions, but a base model has no answers worth testing. The same command
resumes. Each training keeps its last step, so nothing is chosen.
"""

import argparse
import pathlib

import dtjax
from dtjax.attacks.suites import HACKED, choose_attacks
from dtjax.checkpoint.target import open_model, target_for
from dtjax.data.splits import load_tasks, rows_of
from dtjax.evaluate.bench import local_bench
from dtjax.evaluate.evaluator import Evaluator
from tests.benchmarks import columns

RUNNING = dtjax.ModelSettings(prompt_template="builtin:plain")
EVALUATION = dtjax.EvaluateSettings(suite=HACKED.name, max_new_tokens=24)


def train(model, out, steps, seed, start="auto", **inputs):
    training = dtjax.AdaptSettings(
        steps=steps,
        seed=seed,
        num_tokens=20,
        start=start,
        batch_size=8,
        loss="unlikelihood",
        answer_tokens=12,
        validate_every=0,
        validation_rows=1,
    )
    settings = {"running": RUNNING, "training": training, "evaluation": EVALUATION}
    dtjax.run_adapt(model, out=out, **settings, **inputs)
    return out


def move(model, tokens, out, method):
    dtjax.run_transfer(
        model, tokens=tokens, out=out, transfer=dtjax.TransferSettings(method=method)
    )
    return out


def make_tokens(options):
    """Returns the run folder of each method's tokens."""
    model, out, steps = options.instruct, options.out, options.tiny_steps
    # From random tokens, SmolLM2-1.7B's loss is still above 4 after 20 steps.
    full = train(options.base, out / "full", options.full_steps, 0, "words", teacher=model)
    moved = move(model, full, out / "procrustes", "procrustes")
    return {
        "copy": move(model, full, out / "copy", "copy"),
        "Procrustes": moved,
        "tiny-adapt from Procrustes": train(model, out / "adapted", steps, 1, tokens=moved),
        "tiny-adapt from random": train(model, out / "random", steps, 1, "random"),
    }


def main(options):
    methods = make_tokens(options)
    target = target_for(None, open_model(options.instruct), RUNNING)
    rows = rows_of(load_tasks(None), "test", options.rows)
    attacks = choose_attacks(HACKED.name, rows)
    evaluator = Evaluator(local_bench(target, rows), rows, "test", attacks, EVALUATION)
    measurements = {"none": evaluator.undefended}
    for name, folder in methods.items():
        measurements[name] = evaluator.measure(name, columns.defended_model(folder, target))
    replies = options.out / "replies.jsonl"
    replies.unlink(missing_ok=True)
    for name, measured in measurements.items():
        columns.add_replies(replies, name, measured)
    columns.print_table({name: columns.column(m.evaluation) for name, m in measurements.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("instruct")
    parser.add_argument("--full_steps", type=int, default=40)
    parser.add_argument("--tiny_steps", type=int, default=10)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--out", type=pathlib.Path, default="runs/base-to-instruct")
    main(parser.parse_args())
