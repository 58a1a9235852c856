"""python -m tests.benchmarks: dtjax beside SciPy, transformers and PEFT, on Linux.

docs/performance.md describes the method.
"""

import os
import sys
import time

from absl import app, flags

from tests.benchmarks import accelerator, agreement, comparisons, scaling
from tests.benchmarks.options import FULL, QUICK, TINY, Options

PARTS = {
    "transfer": comparisons.transfer,
    "answers": comparisons.answers,
    "training": comparisons.training,
    "sweep": comparisons.sweep,
    "verdicts": comparisons.verdicts,
    "early_verdicts": comparisons.early_verdicts,
    "gcg": comparisons.gcg,
    "long_prompt": scaling.long_prompt,
    "more_rows": scaling.more_rows,
    "more_vocabulary": scaling.more_vocabulary,
    "starts": scaling.starts,
    "first_command": scaling.first_command,
    "accelerator": accelerator.compare,
}
FULL_PARTS = [part for part in PARTS if part != "accelerator"]
QUICK_PARTS = ["transfer", "answers", "training", "long_prompt", "more_rows"]
AGAINST_PARTS = ["answers", "training"]
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]

flags.DEFINE_bool("quick", False, "The main rows only, with less work in each.")
flags.DEFINE_bool("tiny", False, "Very little work in each row, to check the benchmark's code.")
flags.DEFINE_multi_enum("only", None, list(PARTS), "A part to run; repeatable.")
flags.DEFINE_string("against", None, "Another checkout, whose dtjax takes the peers' place.")
flags.DEFINE_list("models", MODELS, "Models to compare on.")
flags.DEFINE_string("tasks", None, "A task file. Default: the built-in tasks.")
flags.DEFINE_enum("dtype", None, ["float32", "bfloat16"], "dtjax's type. Default: its own choice.")
flags.DEFINE_integer("rows", None, "Tasks to answer, in place of the form's number.")
flags.DEFINE_integer("new_tokens", None, "Most tokens in an answer, in place of the form's number.")
flags.DEFINE_integer("repeats", None, "Turns for each side, in place of the form's number.")
FLAGS = flags.FLAGS


def chosen_parts():
    """Returns the names of the parts that the flags ask for."""
    if FLAGS.against:
        parts = FLAGS.only or AGAINST_PARTS
        if not set(parts) <= set(AGAINST_PARTS):
            raise app.UsageError(f"--against compares only {' and '.join(AGAINST_PARTS)}")
        if not os.path.isdir(os.path.join(FLAGS.against, "dtjax")):
            raise app.UsageError(f"{FLAGS.against} has no dtjax folder; give a checkout's root")
        return parts
    return FLAGS.only or (QUICK_PARTS if FLAGS.quick else FULL_PARTS)


def chosen_sizes():
    """Returns the sizes of the chosen form, with any that flags replace."""
    form = QUICK if FLAGS.quick else FULL
    sizes = TINY if FLAGS.tiny else form
    return sizes._replace(
        rows=FLAGS.rows or sizes.rows,
        new_tokens=FLAGS.new_tokens or sizes.new_tokens,
        repeats=FLAGS.repeats or sizes.repeats,
    )


def main(_):
    # Code compiled by an earlier run would hide what compiling costs.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    options = Options(
        sizes=chosen_sizes(),
        models=tuple(FLAGS.models),
        tasks=FLAGS.tasks,
        dtype=FLAGS.dtype,
        against=FLAGS.against,
        tiny=FLAGS.tiny,
    )
    for part in chosen_parts():
        print(f"\n## {part}\n", flush=True)
        started = time.perf_counter()
        PARTS[part](options)
        print(f"\nThis part took {time.perf_counter() - started:.0f} s.", flush=True)
    if agreement.misses:
        sys.exit(f"The sides disagree: {'; '.join(agreement.misses)}")


if __name__ == "__main__":
    app.run(main)
