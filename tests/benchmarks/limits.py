"""The limit of speed: what the machine can do at best, and the least that some work asks of it."""

import functools
import itertools
import pathlib
import re
from typing import NamedTuple

from tests.benchmarks.harness import Worker


@functools.cache
def measure_machine(dtype):
    """Returns the best FLOP/s that any library reaches in a large product, and a description."""
    with Worker() as worker:
        flops = worker.call("peaks.measure", dtype)
    rates = ", ".join(f"{library} {rate / 1e9:,.0f}" for library, rate in flops.items())
    return max(flops.values()), f"{_processor()}. GFLOP/s in {dtype}: {rates}."


def _processor():
    """A virtual machine often hides the model's name, so its family number is given too."""
    text = pathlib.Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    count = int(fields["processor"]) + 1
    name = fields.get("model name", "CPU")
    return f"{count} logical cores of {name} (family {fields.get('cpu family', 'unknown')})"


class Cost(NamedTuple):
    """The least that some work needs. Padding and all but matrix products count as overhead."""

    dtype: str  # of the products
    flops: float  # in products with weights
    attention_flops: float = 0


def transfer_cost(rows, width, dtype):
    """Returns the cost of XᵀY alone, for two tables of this shape, as a plain product."""
    return Cost(dtype, 2 * rows * width**2)


def training_cost(config, steps):
    """Returns the cost of `steps`, each a list of examples."""
    examples = [example for step in steps for example in step]
    # What comes before the first soft token needs one forward pass, for all steps.
    frozen = distinct_positions(
        itertools.takewhile(lambda id_: id_ >= 0, e.prompt) for e in examples
    )
    trained = []
    for step in steps:
        sequences = [(example.prompt + example.answer)[:-1] for example in step]
        trained += distinct_positions(sequences, from_first_soft_token=True)
    num_logits = sum(len(example.answer) for example in examples)
    # The weights are frozen, so going backward repeats each product with them once. It repeats
    # those of attention twice.
    return Cost(
        config.dtype,
        _weight_flops(config, len(frozen) + 2 * len(trained), 2 * num_logits),
        _attention_flops(config, frozen) + 3 * _attention_flops(config, trained),
    )


def answering_cost(config, prompts, answers):
    """Returns the cost of the distinct tokens, with the head only for those that were written."""
    written = set(zip(map(tuple, prompts), map(tuple, answers), strict=True))
    positions = distinct_positions((prompt + answer)[:-1] for prompt, answer in written)
    num_logits = sum(len(answer) for _, answer in written)
    return Cost(
        config.dtype,
        _weight_flops(config, len(positions), num_logits),
        _attention_flops(config, positions),
    )


def gcg_cost(config, start, rest, target, candidates):
    """Returns the cost of a gradient behind a cached `start`, and of rating each candidate.

    That takes at least its new token, the prompt's last, and one position's logits.
    """
    own = range(len(start) + 1, len(start + rest + target))
    num_candidates = len(candidates)
    flops = _weight_flops(config, 2 * (len(own) + num_candidates), 2 * len(target) + num_candidates)
    return Cost(config.dtype, flops, 3 * _attention_flops(config, own))


def _weight_flops(config, num_tokens, num_logits):
    return 2 * (num_tokens * config.layer_weights + num_logits * config.vocab_size * config.width)


def _attention_flops(config, positions):
    """A token at position p, counted from 1, attends to p keys and sums p values."""
    return 4 * config.num_layers * config.num_heads * config.head_dim * sum(positions)


def distinct_positions(sequences, from_first_soft_token=False):
    """Returns the position of each token in the prefix tree of `sequences`."""
    positions = []
    tree = {}
    for sequence in sequences:
        node = tree
        counts = not from_first_soft_token
        for position, token in enumerate(sequence, 1):
            counts |= token < 0
            if counts and token not in node:
                positions.append(position)
            node = node.setdefault(token, {})
    return positions
