"""python -m tests.benchmarks: dtjax beside SciPy, transformers and PEFT, on Linux."""

import os
import tempfile

from absl import app, flags

CPU_PARTS = ["transfer", "training", "sweep", "answers", "verdicts", "early_verdicts"]
CPU_PARTS += ["starts", "scaling"]
MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]

flags.DEFINE_multi_enum(
    "only", CPU_PARTS, [*CPU_PARTS, "accelerator"], "A part to run; repeatable."
)
flags.DEFINE_list("models", MODELS, "Models to compare on.")
flags.DEFINE_string("tasks", None, "Real prompts with outputs. Default: the built-in tasks.")
flags.DEFINE_integer("rows", 208, "Tasks to answer; each gives three verdicts.")
flags.DEFINE_integer("new_tokens", 512, "Most tokens in a full answer.")
flags.DEFINE_list("recipes", ["mixed", "struq"], "Recipes that make the training examples.")
flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "dtjax's; peers take their fastest.")
flags.DEFINE_integer("peer_batch", 32, "Batch size of transformers' generate.")
flags.DEFINE_integer("repeats", 3, "Turns for each side, where a turn takes seconds.")
flags.DEFINE_integer("long_repeats", 1, "Turns for each side, where a turn takes minutes.")
flags.DEFINE_bool("tiny", False, "Small tables and a small accelerator model, to check the code.")


def main(_):
    # The parent only builds inputs; its workers get the devices.
    import jax

    from tests.benchmarks.comparisons import Comparisons

    jax.config.update("jax_platforms", "cpu")
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ["BENCHMARK_DTYPE"] = flags.FLAGS.dtype
    comparisons = Comparisons(flags.FLAGS)
    for part in flags.FLAGS.only:
        with tempfile.TemporaryDirectory() as cache:  # every part compiles afresh
            os.environ["DTJAX_CACHE"] = cache
            getattr(comparisons, part)()


if __name__ == "__main__":
    app.run(main)
