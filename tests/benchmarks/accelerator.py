"""Llama-3.1-8B's shape with random weights, so that a GPU or TPU needs no download.

Each library has the device to itself, one after the other. Their weights differ, so their results
are not compared.
"""

import importlib.util
import json
import tempfile
from typing import NamedTuple

import numpy as np

from dtjax.model.config import parse_config
from tests.benchmarks import embedding_tables, limits
from tests.benchmarks.examples import NUM_TOKENS, behind_system_prompt, random_example, random_ids
from tests.benchmarks.harness import Worker
from tests.benchmarks.sides import DtjaxSide, Outcome, PeerSide, Search
from tests.benchmarks.table import Table
from tests.shapes import LLAMA_8B_JSON

_TINY_JSON = LLAMA_8B_JSON | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
_EXAMPLES = 16  # in a step
_PROMPT_TOKENS = 144
_ANSWER_TOKENS = 16
_STOP_IDS = [0]  # random weights all but never choose it


class _Row(NamedTuple):
    title: str
    function: str  # of both `dtjax_work` and `peer_torch`
    arguments: tuple
    library: str
    search: Search


def _rows(config, options):
    rng = np.random.default_rng(0)
    vocab_size = config.vocab_size
    tokens = rng.standard_normal((NUM_TOKENS, config.width), np.float32)
    step = [
        random_example(rng, _PROMPT_TOKENS, _ANSWER_TOKENS, vocab_size) for _ in range(_EXAMPLES)
    ]
    system_tokens = options.sizes.system_tokens
    shared = behind_system_prompt([step], random_ids(rng, system_tokens, vocab_size))
    num_prompts = options.sizes.rows if options.tiny else 256
    new_tokens = options.sizes.new_tokens
    prompts = [random_ids(rng, _PROMPT_TOKENS, vocab_size) for _ in range(num_prompts)]
    return [
        _Row(
            f"1 step of {_EXAMPLES} examples of {_PROMPT_TOKENS + _ANSWER_TOKENS} tokens",
            "train",
            ([step], tokens),
            "PEFT",
            Search(first_batch=_EXAMPLES, largest_batch=_EXAMPLES, dtype_sample=None),
        ),
        _Row(
            f"the same behind {system_tokens:,} shared tokens",
            "train",
            (shared, tokens),
            "PEFT",
            Search(first_batch=4, largest_batch=4, dtype_sample=None),  # 8 overfill 80 GB
        ),
        _Row(
            f"{num_prompts} answers of {new_tokens} tokens to prompts of {_PROMPT_TOKENS}",
            "answer",
            (prompts, new_tokens, _STOP_IDS),
            "transformers",
            Search(first_batch=num_prompts, largest_batch=num_prompts, dtype_sample=None),
        ),
    ]


def compare(options):
    """Training, answers and a transfer on JAX's default device, beside PyTorch if it is there."""
    raw_config = _TINY_JSON if options.tiny else LLAMA_8B_JSON
    config = parse_config(raw_config, "Llama")
    rows = _rows(config, options)
    with Worker(cpu_only=False) as worker:
        config = worker.call("random_weights.device_config", config, options.dtype)
        outcomes = [_dtjax_outcome(worker, config, options, row) for row in rows]
        transfer = _transfer_outcome(worker, config)
        platform = worker.call("dtjax_inputs.platform")

    table = Table(cpu_only=False)
    title = f"transfer from disk, {config.vocab_size:,} x {config.width}, compilation included"
    # The first row measures the device's limits, so it comes while no weights are there.
    table.add(title, transfer, limits.transfer_cost(config.vocab_size, config.width, config.dtype))
    has_peer = platform != "tpu" and importlib.util.find_spec("peft")
    with Worker(cpu_only=False) as worker:
        for row, outcome in zip(rows, outcomes, strict=True):
            if has_peer:
                factory = f"peer_torch.{row.function}"
                model = json.dumps(raw_config)
                side = PeerSide(row.library, worker, factory, model, row.arguments, row.search)
                side.turn()  # searches, and warms the device's kernels up
                outcome = outcome._replace(peer=side.turn(), peer_name=side.name)
            table.add(row.title, outcome, _cost(config, row, outcome.dtjax.output))
    print("\nGB are the host's memory, not the device's.")


def _dtjax_outcome(worker, config, options, row):
    factory = f"dtjax_work.{row.function}"
    side = DtjaxSide("dtjax", worker, factory, config, options.dtype, *row.arguments)
    run = side.turn()
    if row.function == "train":
        _, gradients = run.output
        assert np.isfinite(gradients).all()
    first_seconds = side.first_run.seconds
    print(f"- {row.title}: {run.seconds:.3f} s, and {first_seconds:.1f} s at first", flush=True)
    return Outcome(run, None, "", side.first_run.compile_seconds)


def _transfer_outcome(worker, config):
    with tempfile.TemporaryDirectory() as folder:
        pair = embedding_tables.write_pair(folder, config.vocab_size, config.width)
        run = worker.run("dtjax_commands.transfer", *pair)
    print(f"- transfer: {run.seconds:.1f} s\n", flush=True)
    return Outcome(run, None, "", run.compile_seconds)


def _cost(config, row, output):
    inputs = row.arguments[0]
    if row.function == "train":
        return limits.training_cost(config, inputs, NUM_TOKENS)
    return limits.answering_cost(config, inputs, output)
