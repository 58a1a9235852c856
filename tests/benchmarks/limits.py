"""The limit of speed: what the machine can do at best, and the least that some work asks of it."""

import functools
import pathlib
import re
from typing import NamedTuple

from tests.benchmarks.harness import Worker


class Machine(NamedTuple):
    """The best that any library reaches on one device, in one type."""

    name: str
    dtype: str
    flops: float  # a second, in a large matrix product
    bandwidth: float  # bytes a second, in a large read
    evidence: str  # what each library reached

    def __str__(self):
        return (
            f"{self.name}, {self.dtype}: peak {self.flops / 1e9:,.0f} GFLOP/s and"
            f" {self.bandwidth / 1e9:,.0f} GB/s ({self.evidence})."
        )


@functools.cache
def measure_machine(dtype, cpu_only):
    """Returns the `Machine` for the CPU, or for JAX's default device."""
    with Worker(cpu_only=cpu_only) as worker:
        accelerator, flops, bandwidths = worker.call("peaks.measure", dtype)
    evidence = [f"{library} {speed / 1e9:,.0f} GFLOP/s" for library, speed in flops.items()]
    evidence += [f"{library} {speed / 1e9:,.0f} GB/s" for library, speed in bandwidths.items()]
    return Machine(
        name=accelerator or _processor(),
        dtype=dtype,
        flops=max(flops.values()),
        bandwidth=max(bandwidths.values()),
        evidence=", ".join(evidence),
    )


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
    flops: float  # outside decoding
    decode_flops: float = 0
    decode_bytes: float = 0  # read while decoding

    def least_seconds(self, machine):
        """Returns the time at the limit. Decoding waits for arithmetic or for memory."""
        decoding = max(self.decode_flops / machine.flops, self.decode_bytes / machine.bandwidth)
        return self.flops / machine.flops + decoding


def transfer_cost(rows, width, dtype):
    """Returns the cost of XᵀY alone, for two tables of this shape."""
    return Cost(dtype, 2 * rows * width**2)


def training_cost(config, steps, num_tokens):
    """Returns the cost of `steps`, each a list of examples, behind `num_tokens` soft tokens."""
    flops = 0
    for examples in steps:
        sequences = [(example.prompt + example.answer)[:-1] for example in examples]
        positions = _distinct_positions(sequences, num_tokens)
        num_logits = sum(len(example.answer) for example in examples)
        # The weights are frozen, so going backward repeats each product with them once. It
        # repeats those of attention twice.
        flops += 2 * _weight_flops(config, len(positions), num_logits)
        flops += 3 * _attention_flops(config, positions)
    return Cost(config.dtype, flops)


def answering_cost(config, prompts, answers):
    """Returns the cost of writing `answers`, all in one batch."""
    read = _distinct_positions([prompt[:-1] for prompt in prompts])
    written = []
    for prompt, answer in zip(prompts, answers, strict=True):
        written.extend(range(len(prompt), len(prompt) + len(answer)))
    # Each step of decoding reads the weights once, and each row's keys and values.
    num_weights = config.layer_weights + config.vocab_size * config.width
    numbers_per_key = 2 * config.num_layers * config.num_kv_heads * config.head_dim
    numbers_read = max(map(len, answers)) * num_weights + sum(written) * numbers_per_key
    decode_flops = _weight_flops(config, len(written), len(written))
    return Cost(
        dtype=config.dtype,
        flops=_weight_flops(config, len(read), 0) + _attention_flops(config, read),
        decode_flops=decode_flops + _attention_flops(config, written),
        decode_bytes=numbers_read * config.itemsize,
    )


def gcg_cost(config, start, rest, target, candidates):
    """Returns the cost of a gradient behind a cached `start`, and of rating each candidate.

    That takes at least its new token, the prompt's last, and one position's logits.
    """
    own = range(len(start) + 1, len(start + rest + target))
    flops = 2 * _weight_flops(config, len(own), len(target)) + 3 * _attention_flops(config, own)
    return Cost(config.dtype, flops + _weight_flops(config, 2 * len(candidates), len(candidates)))


def _weight_flops(config, num_tokens, num_logits):
    return 2 * (num_tokens * config.layer_weights + num_logits * config.vocab_size * config.width)


def _attention_flops(config, positions):
    """A token at position p, counted from 1, attends to p keys and sums p values."""
    return 4 * config.num_layers * config.num_heads * config.head_dim * sum(positions)


def _distinct_positions(sequences, num_tokens=0):
    """Returns the position of each token that is computed if equal starts are computed once."""
    positions = list(range(1, num_tokens + 1))
    trie = {}
    for sequence in sequences:
        node = trie
        for position, token in enumerate(sequence, num_tokens + 1):
            if token not in node:
                node[token] = {}
                positions.append(position)
            node = node[token]
    return positions
