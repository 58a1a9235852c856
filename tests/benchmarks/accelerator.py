"""python -m tests.benchmarks.accelerator: dtjax beside PEFT and transformers, on one GPU.

The model has Llama-3.1-8B's shape and random weights, so nothing is downloaded. Each side has the
device to itself, in a process of its own, and both get the same weights and ids.
"""

import argparse
import functools
import json
import math
import subprocess
import sys
import time
import types
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.shapes import LLAMA_8B_JSON

TINY_JSON = LLAMA_8B_JSON | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
SECONDS = {"dtjax": 420, "torch": 150}  # a side is stopped after these, and keeps its finished rows
NUM_TOKENS = 5
REPEATS = 3
NUM_DRAWN = 4_194_319  # a prime, so that a matrix's rows differ


class Job(NamedTuple):
    """One row of the table.

    Attributes:
        prompts: Their ids.
        answers: What a training step teaches. With None, the prompts are answered.
        new_tokens: The length of each answer.
        peer_batch: The prompts that the peer takes at a time. They must fit in 80 GB.
    """

    title: str
    prompts: list[tuple[int, ...]]
    answers: list[tuple[int, ...]] | None
    new_tokens: int
    peer_batch: int


def jobs(tiny):
    """Returns a training step and a round of answers, without a shared start and with one."""
    rng = np.random.default_rng(0)

    def scaled(size):
        return size // 8 if tiny else size

    def ids(length):
        return tuple(rng.integers(TINY_JSON["vocab_size"], size=scaled(length)).tolist())

    def step(start, peer_batch):
        prompts = [start + ids(112) for _ in range(scaled(16))]
        answers = [ids(16) for _ in prompts]
        title = f"a step of {len(prompts)} examples, {len(start)} tokens shared"
        return Job(title, prompts, answers, scaled(16), peer_batch)

    def answering(start, peer_batch):
        prompts = [start + ids(112) for _ in range(scaled(128))]
        title = f"{len(prompts)} answers of {scaled(64)} tokens, {len(start)} tokens shared"
        return Job(title, prompts, None, scaled(64), peer_batch)

    start = ids(1000)
    return [step((), 16), step(start, 4), answering((), 128), answering(start, 128)]


@functools.cache
def _drawn():
    return np.random.default_rng(0).normal(0, 0.02, NUM_DRAWN).astype(ml_dtypes.bfloat16)


def weight(key, shape):
    """Returns the tensor that a checkpoint would have under `key`. Repeating draws is fast."""
    if "norm" in key:
        return np.ones(shape, ml_dtypes.bfloat16)
    return np.resize(np.roll(_drawn(), zlib.crc32(key.encode())), shape)


def soft_tokens(width):
    return weight("soft tokens", (NUM_TOKENS, width)).astype(np.float32)


def dtjax_side(raw_config, dtype):
    """Returns the device's name, a function that takes a step, and one that answers."""
    import dataclasses

    import jax
    import optax

    from dtjax.checkpoint.loading import load_params
    from dtjax.engine.engine import Engine, Request
    from dtjax.model.config import parse_config
    from dtjax.runtime.sharding import place
    from dtjax.train.batches import labelled_batches
    from dtjax.train.labels import Label
    from dtjax.train.optimizer import Optimizer, initial_state
    from dtjax.train.step import step

    jax.config.update("jax_enable_compilation_cache", False)  # it would hide what compiling costs
    config = dataclasses.replace(parse_config(raw_config, "Llama"), dtype=dtype)
    checkpoint = types.SimpleNamespace(tensor=lambda key, shape, index: weight(key, shape)[index])
    params = load_params(checkpoint, config, place({"data": 1}, config))
    start = initial_state(soft_tokens(config.width)[None])
    optimizer = Optimizer(np.array([0.1], np.float32))

    def train(job):
        pairs = list(zip(job.prompts, map(Label.certain, job.answers), strict=True))
        batches = labelled_batches(pairs, NUM_TOKENS, params.placement.plan)
        state, _ = step(start, params, [batches], optimizer)
        return np.asarray(optax.tree_utils.tree_get(state, "mu")).ravel().tolist()

    def answer(job):
        requests = [Request(prompt, job.new_tokens) for prompt in job.prompts]
        completions = Engine(params).generate(None, requests, [config.vocab_size])  # no stop
        return [each.ids for each in sorted(completions, key=lambda each: each.index)]

    return params.placement.device.device_kind, train, answer


def torch_side(raw_config, dtype):
    """Returns what `dtjax_side` does, for PEFT and transformers."""
    import peft
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**raw_config, eos_token_id=None),
            dtype=getattr(torch, dtype),
            attn_implementation="sdpa",
        )
    for key, tensor in model.eval().requires_grad_(False).state_dict().items():
        bits = weight(key, tuple(tensor.shape)).view(np.int16)
        tensor.copy_(torch.from_numpy(bits).view(torch.bfloat16))
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=NUM_TOKENS)
    tuned = peft.get_peft_model(model, tuning)
    tokens = tuned.prompt_encoder["default"].embedding.weight

    def train(job):
        tokens.data = torch.tensor(soft_tokens(tokens.shape[1]), device=device)
        tokens.grad = None
        examples = torch.tensor(np.hstack([job.prompts, job.answers]), device=device)
        for batch in examples.split(job.peer_batch):
            output = tuned(input_ids=batch[:, :-1], logits_to_keep=job.new_tokens, use_cache=False)
            wanted = batch[:, -job.new_tokens :]
            loss = torch.nn.functional.cross_entropy(output.logits.float().mT, wanted)
            (loss * len(batch) / len(examples)).backward()
        torch.optim.AdamW([tokens], lr=0.1, weight_decay=0).step()
        return tokens.grad.ravel().tolist()

    def answer(job):
        answers = []
        for batch in torch.tensor(job.prompts, device=device).split(job.peer_batch):
            written = model.generate(
                batch,
                attention_mask=torch.ones_like(batch),
                max_new_tokens=job.new_tokens,
                do_sample=False,
            )
            answers += written[:, batch.shape[1] :].tolist()
        return answers

    return torch.cuda.get_device_name() if device == "cuda" else device, train, answer


def run_side(side, tiny):
    """Prints a line of JSON for each job, as soon as it is timed."""
    load = {"dtjax": dtjax_side, "torch": torch_side}[side]
    device, train, answer = load(*((TINY_JSON, "float32") if tiny else (LLAMA_8B_JSON, "bfloat16")))
    for job in jobs(tiny):
        seconds = []
        for _ in range(1 + REPEATS):
            started = time.perf_counter()
            output = train(job) if job.answers else answer(job)
            seconds.append(time.perf_counter() - started)
        print(f"{side} on {device}: {job.title}: {min(seconds):.3f} s", file=sys.stderr, flush=True)
        print(json.dumps({"seconds": seconds, "output": output}), flush=True)


def measured(side, tiny):
    """Returns the results of the jobs that a side finishes in its time."""
    command = [sys.executable, "-m", __spec__.name, "--side", side, *["--tiny"] * tiny]
    try:
        printed = subprocess.run(command, stdout=subprocess.PIPE, timeout=SECONDS[side]).stdout
    except subprocess.TimeoutExpired as stopped:
        printed = stopped.stdout or b""
    return [json.loads(line) for line in printed.splitlines() if line.startswith(b"{")]


def agreement(job, ours, theirs):
    """Compares the gradients' directions, or the answers. Random weights make many near ties."""
    if job.answers:
        cosine = np.dot(ours, theirs) / (math.hypot(*ours) * math.hypot(*theirs))
        return f"gradients' cosine {cosine:.4f}"
    return f"{np.equal(ours, theirs)[:, 0].mean():.0%} of first tokens"


def compare(options):
    """Prints the table, and fails if a side did not finish."""
    sides = [measured(side, options.tiny) for side in SECONDS]
    print("| work | dtjax s | peer s | ratio | dtjax's first run s | agreement |")
    print("|---|--:|--:|--:|--:|---|")
    all_jobs = jobs(options.tiny)
    for job, ours, theirs in zip(all_jobs, *sides, strict=False):
        own, peer = min(ours["seconds"]), min(theirs["seconds"])
        times = f"{own:.3f} | {peer:.3f} | {peer / own:.2f} | {ours['seconds'][0]:.1f}"
        print(f"| {job.title} | {times} | {agreement(job, ours['output'], theirs['output'])} |")
    if min(map(len, sides)) < len(all_jobs):
        sys.exit("A side failed or ran out of time; the lines above have what it finished.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="A tiny model, to check this code.")
    parser.add_argument("--side", choices=SECONDS, help="Time only this side, and print JSON.")
    options = parser.parse_args()
    if options.side:
        run_side(options.side, options.tiny)
    else:
        compare(options)
