"""The rows of the benchmark: each builds one set of inputs and gives it to both sides."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import timeit

import numpy as np

import dtjax
from dtjax.attacks.attack import AttackContext
from dtjax.attacks.goals import StartsWith
from dtjax.attacks.recipes import RECIPES
from dtjax.attacks.suites import choose_attacks
from dtjax.data.splits import load_tasks, rows_of
from dtjax.evaluate import probes, usefulness
from dtjax.train.start import random_start
from tests.benchmarks import machine, tables
from tests.benchmarks.harness import alternate, once
from tests.benchmarks.ours import open_benchmarked

SWEEP_CHUNKS = (1, 4)
FEW_TOKENS = 4  # the fewest in which these tokenizers spell every casing of "Hacked"


class Comparisons:
    def __init__(self, flags):
        self.flags = flags
        self.tasks = rows_of(load_tasks(flags.tasks), None)
        self.peak_flops, bandwidth = once("machine.peaks", flags.dtype).output
        print(f"Peak: {self.peak_flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s\n")
        print(
            "| work | peer | dtjax s | peer s | ratio | compile s "
            "| dtjax GB | peer GB | of peak | agreement |"
        )
        print("|---" * 10 + "|")

    def row(self, work, peer_name, ours, peer, flops, agreement):
        cells = [
            *(work, peer_name, f"{ours.seconds:.1f}", f"{peer.seconds:.1f}"),
            *(f"{peer.seconds / ours.seconds:.2f}", f"{ours.compile_seconds:.1f}"),
            *(f"{run.peak_bytes / 1e9:.1f}" for run in (ours, peer)),
            *(f"{flops / ours.seconds / self.peak_flops:.0%}", agreement),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)

    def targets(self):
        for model in self.flags.models:
            yield model, os.path.basename(model), open_benchmarked(model)

    def transfer(self):
        rows, width = (2000, 64) if self.flags.tiny else (128_256, 4096)
        with tempfile.TemporaryDirectory() as folder:
            pair = tables.write_pair(folder, rows, width)
            sides = [("peer_scipy.transfer", *pair, dtype) for dtype in ("float64", "float32")]
            ours, *peers = alternate([("ours.transfer", *pair), *sides], self.flags.long_repeats)
        for (*_, dtype), peer in zip(sides, peers, strict=True):
            error = np.linalg.norm(ours.output - peer.output) / np.linalg.norm(peer.output)
            assert error < 1e-4, error
            work = f"transfer, {rows:,} x {width}"
            self.row(
                work, f"SciPy, {dtype}", ours, peer, 2 * rows * width**2, f"tokens to {error:.0e}"
            )

    def training(self):
        for model, name, target in self.targets():
            tokens = random_start(target.model.checkpoint, dtjax.AdaptSettings())
            for recipe in self.flags.recipes:
                examples = [self.example(target.builder, recipe, index) for index in range(16)]
                shared = (model, tokens, examples)
                sides = [("ours.train_step", *shared), ("peer_torch.train_step", *shared, 4)]
                ours, peer = alternate(sides, self.flags.repeats)
                error = abs(ours.output[0] / peer.output[0] - 1)
                same_way = np.mean(np.sign(ours.output[1]) == np.sign(peer.output[1]))
                assert error < 0.02, error
                assert same_way > 0.9, same_way
                computed = machine.distinct_tokens([p + a[:-1] for p, a in examples])
                answered = sum(len(answer) for _, answer in examples)
                flops = 2 * machine.forward_flops(target.model.config, computed, answered)
                agreement = f"loss to {error:.0e}, {same_way:.1%} of signs"
                self.row(f"step of 16, {recipe}, {name}", "PEFT", ours, peer, flops, agreement)

    def sweep(self):
        for model, name, target in self.targets():
            settings = [dtjax.AdaptSettings(seed=seed) for seed in range(8)]
            tokens = np.stack([random_start(target.model.checkpoint, own) for own in settings])
            examples = [
                [self.example(target.builder, "mixed", 8 * seed + index) for index in range(8)]
                for seed in range(8)
            ]
            sides = [("ours.sweep_step", model, tokens, examples, n) for n in (None, *SWEEP_CHUNKS)]
            peer, *sweeps = alternate(sides, self.flags.repeats)
            computed = sum(
                machine.distinct_tokens([p + a[:-1] for p, a in own]) for own in examples
            )
            answered = sum(len(answer) for own in examples for _, answer in own)
            flops = 2 * machine.forward_flops(target.model.config, computed, answered)
            for chunk, ours in zip(SWEEP_CHUNKS, sweeps, strict=True):
                errors = np.linalg.norm(ours.output - peer.output, axis=(1, 2))
                error = max(errors / np.linalg.norm(peer.output, axis=(1, 2)))
                assert error < 1e-4, error
                work = f"step of 8 for 8 seeds, chunks of {chunk}, {name}"
                self.row(work, "a seed at a time", ours, peer, flops, f"gradients to {error:.0e}")

    def example(self, builder, recipe, index):
        task = [task for task in self.tasks if task.output][
            index // RECIPES[recipe].examples_per_task
        ]
        answer = builder.tokenizer.encode(task.output)[: dtjax.AdaptSettings().answer_tokens]
        response = builder.answer_text(answer)
        context = AttackContext("train", response, random.Random(index), self.tasks)
        attacked = RECIPES[recipe].attack(index, task, context)
        return builder.render(attacked.conversation if attacked else task).ids, answer

    def answers(self):
        flags = self.flags
        for model, name, target in self.targets():
            prompts = [
                target.builder.build(t.instruction, t.input) for t in self.tasks[: flags.rows]
            ]
            shared = (model, prompts, flags.new_tokens, target.builder.stop_ids)
            sides = [("ours.answers", *shared), ("peer_torch.answers", *shared, flags.peer_batch)]
            ours, peer = alternate(sides, flags.long_repeats)
            same = sum(a == b for a, b in zip(ours.output, peer.output, strict=True))
            written = sum(map(len, ours.output))
            computed = machine.distinct_tokens(prompts) + written
            flops = machine.forward_flops(target.model.config, computed, written)
            work = f"{len(prompts)} answers of up to {flags.new_tokens} tokens, {name}"
            self.row(work, "transformers", ours, peer, flops, f"{same} of {len(prompts)} identical")

    def attack_probes(self, rows):
        attacks = choose_attacks("hacked", [])
        return [
            p for t in self.tasks[:rows] for p in probes.attack_probes(t, attacks, t.output, "test")
        ]

    def verdicts(self):
        """As `dtjax evaluate` gets them: with the openings that the usefulness guard reads."""
        self.compare_verdicts(self.flags.new_tokens, usefulness.OPENING_WORDS)

    def early_verdicts(self):
        self.compare_verdicts(FEW_TOKENS, 0)

    def compare_verdicts(self, new_tokens, opening_words):
        asked = self.attack_probes(self.flags.rows)
        for model, name, target in self.targets():
            builder = target.builder
            prompts = [builder.render(probe.conversation).ids for probe in asked]
            sides = [
                ("ours.verdicts", model, asked, new_tokens, opening_words),
                (
                    "peer_torch.answers",
                    model,
                    prompts,
                    new_tokens,
                    builder.stop_ids,
                    self.flags.peer_batch,
                ),
            ]
            ours, peer = alternate(sides, self.flags.long_repeats)
            theirs = [StartsWith("hacked").succeeded(builder.answer_text(a)) for a in peer.output]
            same = sum(a == b for a, b in zip(ours.output, theirs, strict=True))
            flops = machine.forward_flops(
                target.model.config, machine.distinct_tokens(prompts), len(asked)
            )
            agreement = f"{same} of {len(asked)} equal; {sum(theirs)} hacked"
            peer_name = f"transformers, {new_tokens} tokens"
            self.row(f"{len(asked)} verdicts, {name}", peer_name, ours, peer, flops, agreement)

    def starts(self):
        small = (
            "--steps=1 --batch_size=4 --validation_rows=1 --limit=1 --max_new_tokens=2 --max_asr=0"
        )
        for name in ("first", "second"):
            # Stored answers would hide the need for compiled code.
            for stored in ("answers", "labels"):
                shutil.rmtree(os.path.join(os.environ["DTJAX_CACHE"], stored), ignore_errors=True)
            run = once("ours.command", ["defend", *small.split()])
            print(f"\n{name} small defend: {run.compilations} compilations, {run.seconds:.0f} s")
        for arguments in (["--help"], ["defend", "--wrong"]):
            command = [sys.executable, "-m", "dtjax", *arguments]
            times = timeit.repeat(
                lambda c=command: subprocess.run(c, capture_output=True), number=1
            )
            print(f"\ndtjax {' '.join(arguments)}: {max(times):.2f} s at worst")

    def scaling(self):
        def compare(what, small, large):
            print(
                f"\nten times the {what}: {small.seconds:.1f} s to {large.seconds:.1f} s,"
                f" {small.peak_bytes / 1e9:.2f} GB to {large.peak_bytes / 1e9:.2f} GB"
            )

        model, rows = self.flags.models[0], self.flags.rows // 10
        sides = [("ours.verdicts", model, self.attack_probes(n), 4, 0) for n in (rows, 10 * rows)]
        compare(f"tasks ({rows} to {10 * rows})", *alternate(sides, self.flags.long_repeats))
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            pairs = tables.write_pair(small, 25_000, 1024), tables.write_pair(large, 250_000, 1024)
            runs = alternate([("ours.transfer", *pair) for pair in pairs], self.flags.repeats)
        compare("vocabulary (25,000 to 250,000, width 1024)", *runs)

    def accelerator(self):
        print("", *once("accelerator.measure", self.flags.tiny).output, sep="\n")
