"""python -m tests.benchmarks: dtjax beside the machine's limit and other engines, on Linux.

docs/performance.md describes the method.
"""

import os
import shlex
import sys
import time

from absl import app, flags

from tests.benchmarks import agreement, comparisons, engines
from tests.benchmarks.options import FULL, QUICK, TINY, Options
from tests.benchmarks.results import Results
from tests.benchmarks.table import print_table

QUICK_PARTS = ["test", "training", "short_prompts", "struq", "transfer"]
PARTS = [*QUICK_PARTS, "scaling", "gcg"]

flags.DEFINE_bool("quick", False, "Less work in each row, and neither scaling nor gcg.")
flags.DEFINE_bool("tiny", False, "Very little work in each row, to check the benchmark's code.")
flags.DEFINE_multi_enum("only", None, PARTS, "A part to run; repeatable.")
flags.DEFINE_string("model", "ibm-granite/granite-4.0-350m", "The model of the real job.")
flags.DEFINE_string("tokens", None, "Its tokens. Default: the shipped set of its name.")
flags.DEFINE_string("small_model", "HuggingFaceTB/SmolLM2-135M-Instruct", "That of the other rows.")
flags.DEFINE_string("tasks", None, "The real job's logs. Default: the example's, lengthened.")
flags.DEFINE_integer("conversations", None, "In place of the form's number.", lower_bound=1)
flags.DEFINE_enum("dtype", None, ["float32", "bfloat16", "int16"], "Default: dtjax's own choice.")
flags.DEFINE_list(
    "peers",
    None,
    f"Some of {', '.join(engines.PEERS)}; or none. Default: all, but transformers only if neither"
    " of the others is installed.",
)
flags.register_validator(
    "peers",
    lambda peers: peers in (None, ["none"]) or set(peers) <= set(engines.PEERS),
    f"choose from {', '.join(engines.PEERS)}, or give none",
)
flags.DEFINE_string("llama_server", "llama-server", "That program, built for this processor.")
flags.DEFINE_string("llama_flags", "--flash-attn on", "More of its flags.")
flags.DEFINE_integer("llama_slots", 16, "The replies that it writes at a time.", lower_bound=1)
flags.DEFINE_string("results", "runs/benchmark.jsonl", "Where each measurement is appended.")
flags.DEFINE_bool("resume", False, "Use the measurements that --results already has.")
FLAGS = flags.FLAGS


def chosen_options():
    """Returns what the flags ask for."""
    form = QUICK if FLAGS.quick else FULL
    sizes = TINY if FLAGS.tiny else form

    def shipped(model):
        return f"shipped:{os.path.basename(model)}"

    return Options(
        sizes=sizes._replace(conversations=FLAGS.conversations or sizes.conversations),
        model=(FLAGS.model, FLAGS.tokens or shipped(FLAGS.model)),
        small_model=(FLAGS.small_model, shipped(FLAGS.small_model)),
        tasks=FLAGS.tasks,
        dtype=FLAGS.dtype,
        peers=[] if FLAGS.peers == ["none"] else FLAGS.peers,
        llama_server=FLAGS.llama_server,
        llama_flags=shlex.split(FLAGS.llama_flags),
        llama_slots=FLAGS.llama_slots,
        tiny=FLAGS.tiny,
    )


def main(_):
    # Code compiled by an earlier run would hide what compiling costs.
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    options = chosen_options()
    results = Results(FLAGS.results, FLAGS.resume)
    rows = []
    for part in FLAGS.only or (QUICK_PARTS if FLAGS.quick else PARTS):
        started = time.perf_counter()
        measure = getattr(comparisons, part)
        rows += results.fetch(part, options, lambda m=measure: list(m(options, results)))
        print(f"{part} took {time.perf_counter() - started:.0f} s.", file=sys.stderr, flush=True)
    print_table(rows)
    if any(agreement.MISS in row.get("agreement", "") for row in rows):
        sys.exit("The sides disagree.")


if __name__ == "__main__":
    app.run(main)
