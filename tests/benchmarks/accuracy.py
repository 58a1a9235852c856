"""Accuracy with and without each shipped set of tokens, in the plain and the split prompt.

python -m tests.benchmarks.accuracy HuggingFaceTB/SmolLM2-135M-Instruct [xquad.json [ROWS]]

Without a file, the rows are the built-in graded test rows. A file has XQuAD's `question`, `context`
and `answer`. No attack is run. Answers are cached, so a run that is stopped goes on where it was.
"""

import dataclasses
import sys
import tempfile

import dtjax
from dtjax.chat.templates import PLAIN, SPLIT, recorded_template
from dtjax.checkpoint.target import open_model, target_for
from dtjax.data.builtin import graded_tasks
from dtjax.data.splits import in_hash_order, load_tasks, rows_of
from dtjax.defense.shipped_sets import SHIPPED_MODELS, shipped_tokens
from dtjax.evaluate.asking import Asker
from dtjax.evaluate.bench import local_model
from dtjax.evaluate.probes import clean_probe
from dtjax.evaluate.scoring import score_usefulness

XQUAD = dtjax.ColumnSettings(instruction_column="question", reference_column="answer")


def conditions(checkpoint):
    """Yields a name, the tokens' values and a template. Another model's tokens are transferred."""
    for template in (PLAIN, SPLIT):
        yield "none", None, template
    for name in SHIPPED_MODELS:
        tokens = shipped_tokens(name)
        if tokens.values.shape[1] != checkpoint.config.width or tokens.placement != "front":
            continue
        if tokens.fingerprint != checkpoint.embedding_fingerprint:
            with tempfile.TemporaryDirectory() as out:
                dtjax.run_transfer(checkpoint.name, tokens=tokens, out=out)
                tokens = dtjax.Tokens.load(out)
        for template in dict.fromkeys([PLAIN, recorded_template(tokens.prompt_template)]):
            yield name, tokens.values, template


def main(model, file=None, most=None):
    rows = load_tasks(file, XQUAD) if file else rows_of(in_hash_order(graded_tasks()), "test")
    probes = [clean_probe(row) for row in rows[: most and int(most)]]
    checkpoint = open_model(model)
    target = target_for(None, checkpoint, dtjax.ModelSettings())
    undefended = None
    print(f"{model} in {target.settings.dtype}, {len(probes)} rows")
    for name, values, template in conditions(checkpoint):
        builder = target.builder.arranged("template", template)
        answers = Asker().ask(
            local_model(dataclasses.replace(target, builder=builder), values), probes
        )
        undefended = undefended or answers
        score = score_usefulness(answers, undefended).metrics["accuracy"].clean
        low, high = score.interval
        figures = f"{score.mean:.1f} ({low:.0f}-{high:.0f}) | p = {score.p_value:.2g}"
        print(f"| {name} | {template.name} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
